"""Kernel PCA, Fisher, CCA and ICA, against scikit-learn and their linear counterparts."""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from sklearn import decomposition
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import kerneljax as kj
from tests.helpers import KEY, close, differences, normal, padded, regression, scratch_bytes
from tests.zoo import COMPONENTS

X, NEW = normal(60, 3) * [1, 2, 0.5] + 1, normal(5, 3, seed=1)
RBF = lambda: kj.RBF.from_gamma(0.2)
NAMES = np.array(["b", "c", "a"])[np.digitize(X[:, 0] + X[:, 2] + normal(60, seed=2), [1, 2.5])]


def close_up_to_signs(actual, expected, tolerance):
    close(actual * np.sign(np.sum(np.asarray(actual) * expected, axis=0)), expected, tolerance)


@pytest.mark.parametrize("n", [60, 400])
def test_pca_is_scikit_learns(n, dtype):
    data, tolerance = normal(n, 3) * [1, 2, 0.5], 1e-4 if dtype == "float32" else 1e-8
    peer = decomposition.KernelPCA(4, kernel="rbf", gamma=0.2, eigen_solver="dense").fit(data)
    pca = kj.KernelPCA(RBF(), 4, kj.Lanczos(max_bytes=0)).fit(data)
    close(pca.eigenvalues, peer.eigenvalues_, tolerance)
    close(pca.eigenvectors, peer.eigenvectors_, tolerance)
    close(pca.embedding, peer.transform(data), tolerance)
    close(pca.transform(NEW), peer.transform(NEW), tolerance)


def test_pca_is_zero_beyond_the_rank(dtype):
    pca = kj.KernelPCA(RBF(), 15).fit(np.tile(X[:10], (6, 1)))
    for result in (pca.eigenvalues[None], pca.embedding, pca(NEW)):
        assert np.all(result[:, 9:] == 0)
        assert np.all(np.abs(result[:, :9]).max(axis=0) > 1e-3)
    assert not kj.KernelPCA(RBF(), 15).fit(np.ones((60, 3)))(NEW).any()


@pytest.mark.float32
def test_variation_that_float32_loses_is_refused():
    for model in (kj.KernelPCA(RBF(), 15), kj.KernelKMeans(RBF()), kj.DiffusionMap(RBF())):
        with pytest.raises(kj.NumericalError, match="x64"):
            model.fit(1e-3 * X)


@pytest.mark.slow
def test_weights_count_as_copies():
    counts = 1 + np.arange(30) % 3
    counts[:4] = 0, 3, 3, 1
    weighted = kj.KernelPCA(RBF(), 4).fit(X[:30], sample_weight=counts)
    close(weighted.embedding[1:], weighted(X[1:30]))
    close(weighted(NEW), kj.KernelPCA(RBF(), 4).fit(np.repeat(X[:30], counts, axis=0))(NEW))


@pytest.mark.slow
def test_pca_on_features_is_linear_pca_of_them():
    phi = kj.nystrom_features(RBF(), X, 20, key=KEY)
    peer = decomposition.PCA(4).fit(np.asarray(phi(X)))
    close_up_to_signs(kj.KernelPCA(phi, 4).fit(X)(NEW), peer.transform(np.asarray(phi(NEW))), 1e-8)


def test_pre_images_are_mikas_fixed_points():
    pca = kj.KernelPCA(RBF(), 4).fit(X)
    Z = np.asarray(pca(NEW))
    found = np.asarray(pca.pre_image(Z))
    pull = (Z @ pca.function.weights.T + 1 / 60) * RBF()(found, X)
    close(found, pull @ X / pull.sum(axis=1, keepdims=True), 1e-4)
    with pytest.raises(ValueError, match=r"Z has shape \(5, 3\) but .* \(60, 4\)"):
        pca.pre_image(NEW)


@pytest.mark.slow
def test_linear_pre_images_and_their_gradient_are_the_reconstruction():
    peer, pca = decomposition.PCA(2).fit(X), kj.KernelPCA(kj.Linear(), 2).fit(1e4 * X)
    close(pca.pre_image(pca(1e4 * NEW)), 1e4 * peer.inverse_transform(peer.transform(NEW)), 1e-5)
    jacobian = jax.jacrev(lambda x: pca.pre_image(pca(x[None]))[0])(NEW[0])
    close(jacobian, peer.components_.T @ peer.components_, 1e-6)


@pytest.mark.slow
def test_strings_are_embedded_and_clustered():
    words = ["banana", "ananas", "bandana", "kernels", "kennels", "colonels"]
    items, kernel = kj.encode_strings(words), kj.Spectrum(2) + 0.1
    pca = kj.KernelPCA(kernel, 5).fit(items)
    H = np.eye(6) - 1 / 6
    close(pca.embedding @ pca.embedding.T, H @ kernel(items) @ H)
    assert pca.nearest(pca(kj.encode_strings(["kennels"]))).tolist() == [4]
    with pytest.raises(TypeError, match="nearest"):
        pca.pre_image(pca.embedding)
    for model in (kj.KernelKMeans, kj.SpectralClustering):
        assert model(kernel).fit(items).labels.tolist() == [0, 0, 0, 1, 1, 1]
    assert kj.KernelFisher(kernel).fit(items, list("fffkkk")).predict(items[2:4]).tolist() == [
        "f",
        "k",
    ]


@pytest.mark.slow
def test_gradient_by_the_sweep_is_right_and_in_linear_memory():
    data = normal(1100, 3)

    def f(x, data=data, solver=kj.Lanczos()):  # noqa: B008
        return kj.KernelPCA(kj.RBF(x[0]), 2, solver).fit(data * np.array([1, 2, 3]))(NEW).sum()

    close(jax.grad(f)(np.array([1.7])), differences(f, [1.7]), 1e-6)
    large = jax.ShapeDtypeStruct((30_000, 3), float)
    assert scratch_bytes(jax.grad(f), np.ones(1), large, kj.Lanczos(max_bytes=0)) < 30_000**2 / 3


@pytest.mark.parametrize("labels", [NAMES, NAMES == "a"], ids=["three", "two"])
def test_linear_fisher_is_linear_discriminant_analysis(labels):
    peer = LinearDiscriminantAnalysis(solver="eigen").fit(X, labels)
    f = kj.KernelFisher(kj.Linear(), 1e-5).fit(X, labels)
    close(f.predict_proba(NEW), peer.predict_proba(NEW), 1e-5)
    assert f.predict(X).tolist() == peer.predict(X).tolist()
    close_up_to_signs(f.transform(NEW), peer.transform(NEW) - peer.transform(X).mean(axis=0), 1e-5)


@pytest.mark.float32
@pytest.mark.parametrize("on_features", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_fisher_solves_its_eigenproblem(on_features):
    means = np.stack([X[NAMES == name].mean(axis=0) for name in NAMES])  # noqa: SIM300
    between, within = (part.T @ part for part in (means - X.mean(axis=0), X - means))
    ratios, V = scipy.linalg.eigh(between, within + 7 * np.eye(3))
    phi = kj.nystrom_features(kj.Linear(), X, 3, key=KEY) if on_features else kj.Linear()
    f = kj.KernelFisher(phi, 7.0, n_components=3).fit(X, NAMES)
    close(f.eigenvalues, ratios[::-1], 1e-4)
    close_up_to_signs(f.transform(NEW), (NEW - X.mean(0)) @ V[:, ::-1] * [1, 1, 0] * 60**0.5, 1e-3)


@pytest.mark.slow
def test_fisher_is_tuned_and_survives_a_class_without_rows():
    model = kj.KernelFisher(kj.RBF(0.2), 0.3)
    assert kj.tune(model, X, NAMES).loss < 0.9 * model.loss(X, NAMES)
    wider = model.fit(X, NAMES, classes=list("abcd")).predict_proba(X)
    close(wider, np.c_[model.fit(X, NAMES).predict_proba(X), np.zeros(60)])


def test_linear_cca_is_the_classical_one():
    Y = X[:, :2] @ [[1, 2], [0, 1]] + 2 * normal(60, 2, seed=3)
    Qx, Qy = (np.linalg.qr(view - view.mean(axis=0))[0] for view in (X, Y))
    U, correlations, Vt = np.linalg.svd(Qx.T @ Qy, full_matrices=False)
    cca = kj.KernelCCA(kj.Linear(), kj.Linear(), 3, penalty=1e-4).fit(X, Y)
    close(cca.correlations, np.r_[correlations, 0], 1e-5)
    expected = np.c_[np.r_[Qx @ U, Qy @ Vt.T] * 60**0.5, np.zeros(120)]
    close_up_to_signs(np.concatenate(cca.transform(X, Y)), expected, 1e-5)


@pytest.mark.float32
@pytest.mark.slow
@pytest.mark.parametrize("deviation", [10, 1e4])
def test_linear_cca_in_float32_takes_any_units(deviation):
    Y = X[:, :2] @ [[1, 2], [0, 1]] + 2 * normal(60, 2, seed=3)
    Qx, Qy = (np.linalg.qr(view - view.mean(axis=0))[0] for view in (X, Y))
    U, correlations, _ = np.linalg.svd(Qx.T @ Qy, full_matrices=False)
    cca = kj.KernelCCA(kj.Linear(), kj.Linear(), 3).fit(deviation * (X + 5), deviation * Y)
    close(cca.correlations, np.r_[correlations, 0], 1e-3)
    close_up_to_signs(cca.x(deviation * (X + 5))[:, :2], Qx @ U * 60**0.5, 1e-3)


@pytest.mark.float32
@pytest.mark.parametrize("on_features", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_cca_is_the_singular_values_of_two_smoothers(on_features):
    y, H = X[:, 0] ** 2 + normal(60, seed=3), np.eye(60) - 1 / 60
    kernel = kj.nystrom_features(RBF(), X, 20, key=KEY).as_kernel() if on_features else RBF()
    grams = [H @ np.asarray(K) @ H for K in (kernel(X), kj.RBF(3.0)(y))]
    Rx, Ry = (np.linalg.solve(K + 0.3 * np.eye(60), K) for K in grams)
    U, correlations, _ = np.linalg.svd(Rx @ Ry)
    cca = kj.KernelCCA(kernel, kj.RBF(3.0), penalty=0.3).fit(X, y)
    close(cca.correlations, correlations[:2], 1e-4)
    close_up_to_signs(cca.x(X), Rx @ U[:, :2] / (Rx @ U[:, :2]).std(axis=0), 1e-3)


@pytest.mark.slow
def test_cca_in_float32_is_right_or_refused_in_every_component():
    y = X[:, 0] ** 2 + normal(60, seed=3)

    def variates(variance, length):
        cca = kj.KernelCCA(variance * kj.RBF(length), kj.RBF(3.0), 4, 0.3).fit(X, y)
        return np.asarray(cca.x(NEW)), np.asarray(cca.correlations)

    problems = [(variance, length) for variance in (2.0, 50.0, 3e3) for length in (2.0, 20.0, 90.0)]
    for problem, (exact, correlations) in [(problem, variates(*problem)) for problem in problems]:
        with jax.enable_x64(False):
            try:
                found, _ = variates(*problem)
            except kj.NumericalError:
                assert problem[0] > 1e3
                continue
        is_live = found.any(axis=0)
        assert np.all(correlations[~is_live] < 0.01)
        close_up_to_signs(found[:, is_live], exact[:, is_live], 0.01)


@pytest.mark.slow
def test_ica_has_right_second_derivatives():
    rng = np.random.default_rng(0)
    mixed = np.c_[rng.uniform(-1, 1, 120), rng.laplace(size=120)] @ [[2, 1], [0.5, 1.5]]

    def f(x):
        ica = kj.KernelICA(kj.RBF(x[0]), n_features=6).fit(mixed + x[1] * normal(120, 2) / 10)
        return (ica.unmixing * np.array([[1, 2], [3, -1]])).sum()

    both, x = jax.jit(jax.jacfwd(lambda x: (jax.grad(f)(x),) * 2, has_aux=True)), np.array([1.6, 0])
    close(both(x)[0], differences(lambda x: both(x)[1], x, 1e-3), 1e-4)


@pytest.mark.float32
def test_ica_unmixes_sources_that_are_not_gaussian():
    rng = np.random.default_rng(0)
    # The last has the kurtosis and the skewness of a Gaussian.
    sparse = rng.choice([-1, 0, 1], 1000, p=[1 / 6, 2 / 3, 1 / 6]) + 0.1 * rng.normal(size=1000)
    S = np.c_[rng.uniform(size=1000), rng.laplace(size=1000), sparse]
    mixed = S @ normal(3, 4, seed=5) * [1, 1e3, 1, 1e-2] + 3
    ica = kj.KernelICA(kj.RBF(0.9)).fit(mixed)
    sources = np.asarray(ica(mixed))
    assert np.abs(np.corrcoef(S.T, sources[:, :3].T)[:3, 3:]).max(axis=1).min() > 0.99
    close(np.cov(sources.T, bias=True), np.diag([1, 1, 1, 0]), 1e-3)
    close(sources @ ica.mixing.T + ica.mean, mixed, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPONENTS)
def test_a_masked_batch_has_right_gradients_and_fails_member_by_member(name):
    (rows, mask), (y, _) = map(padded, regression(21))
    f = lambda scale, rows: COMPONENTS[name](kj.RBF(scale), rows, y, mask)
    batch = np.stack([rows, rows, np.nan_to_num(rows, nan=7), rows])
    batch[3, 5] = np.nan
    # A minimum is found only to the root of the rounding, which a short step would magnify.
    step, tolerance = (1e-3, 1e-3) if name == "ica" else (1e-5, 1e-6)
    scales = 0.8 + step * np.array([-1, 1, 0, 0])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(f)))(scales, batch)
    close(slopes[2], (values[1] - values[0]) / (2 * step), tolerance)
    close(values[2], COMPONENTS[name](kj.RBF(0.8), *regression(21), None), 1e-6)
    assert np.isnan([values[3], slopes[3]]).all()


def test_bad_input_is_named():
    table = pd.DataFrame(X, columns=list("abc"))
    pca = kj.KernelPCA(RBF(), 4).fit(table)
    for call, error, message in [
        (lambda: pca(table[list("cba")]), ValueError, "columns"),
        (lambda: pca(X[:, :2]), ValueError, r"\(60, 2\).*\(60, 3\)"),
        (lambda: kj.KernelPCA(RBF(), 0), ValueError, "n_components"),
        (lambda: kj.KernelPCA(RBF(), solver=kj.CG()), TypeError, "Lanczos"),
        (lambda: kj.KernelPCA(RBF()).fit(padded(X)[0]), ValueError, "NaN"),
        (lambda: kj.KernelPCA(RBF(), 4).fit(X, mask=np.zeros(60)), kj.NumericalError, "too few"),
        (lambda: kj.KernelPCA(RBF(), 2, kj.Eigh(max_bytes=99)).fit(X), MemoryError, "Lanczos"),
        (lambda: kj.KernelCCA(RBF(), RBF()).fit(X, NEW), ValueError, r"\(5, 3\).*\(60, 3\)"),
        (lambda: kj.KernelCCA(RBF(), None), TypeError, "kernel_y"),
        (lambda: kj.KernelFisher(RBF()).fit(X, np.ones(60)), ValueError, "one class"),
        (lambda: kj.KernelICA(RBF()).fit({"a": X}), TypeError, "array"),
    ]:
        with pytest.raises(error, match=message):
            call()
