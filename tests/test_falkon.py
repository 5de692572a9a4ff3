import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge

import kerneljax as kj
from kerneljax.linalg import platform
from tests.helpers import KEY, check_transforms, close, normal, padded, regression, scratch_bytes

X, y = regression(1000, 3)
Y, WEIGHTS, NEW = np.c_[y, X[:, 1] ** 2], np.linspace(0, 3, 1000), normal(9, 3, seed=4)


def ridge(fit_intercept=True, **options):
    solver = kj.Falkon(**{"n_centers": 40, "tol": 1e-10, **options})
    return kj.KernelRidge(kj.RBF.from_gamma(0.4), 0.3, fit_intercept, solver)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_agrees_with_scikit_learn_on_the_same_centres(fit_intercept):
    f = ridge(fit_intercept).fit(X, Y, sample_weight=WEIGHTS, key=KEY)
    features = Nystroem(gamma=0.4, n_components=40).fit(np.asarray(f.X)).transform
    peer = Ridge(0.3, fit_intercept=fit_intercept).fit(features(X), Y, WEIGHTS)
    close(f(NEW), peer.predict(features(NEW)), 1e-8)
    assert len(np.unique(f.X, axis=0)) == 40


def test_with_all_rows_as_centres_it_is_kernel_ridge():
    (padded_X, mask), padded_y = padded(X[:30]), padded(y[:30])[0]
    exact = ridge().replace(solver=kj.Cholesky())
    f = ridge().fit(padded_X, padded_y, mask=mask)
    close(f(NEW), exact.fit(X[:30], y[:30])(NEW), 1e-8)
    assert f.info.steps <= 2
    close(ridge().loss(padded_X, padded_y, mask=mask), exact.loss(X[:30], y[:30]), 1e-8)


def test_memory_mapped_rows_give_the_same_fit(tmp_path):
    mask = np.arange(1000) % 7 > 0
    np.save(tmp_path / "X.npy", np.where(mask[:, None], X, np.nan))
    stored, model = np.load(tmp_path / "X.npy", mmap_mode="r"), ridge(chunk_bytes=24 * 400)
    f = model.fit(stored, Y, sample_weight=WEIGHTS, mask=mask, key=KEY)
    close(f(NEW), ridge().fit(X, Y, sample_weight=WEIGHTS * mask, key=KEY)(NEW), 1e-8)
    with pytest.raises(ValueError, match=r"X\[0:400\] has NaN"):
        model.fit(stored, Y)
    with pytest.raises(ValueError, match=r"y has shape \(999,\) but X has shape \(1000, 3\)"):
        model.fit(stored, y[1:])


@pytest.mark.float32
@pytest.mark.parametrize("penalty", [1.0, 1e-2])
def test_float32_is_right_when_the_centres_are_nearly_dependent(penalty):
    x = np.linspace(0, 10, 20_000, dtype=np.float32)
    targets = np.sin(x) + 0.1 * normal(20_000).astype(np.float32) + 500
    model = lambda: kj.KernelRidge(kj.RBF(0.9), penalty, solver=kj.Falkon(60))
    single = np.asarray(model().fit(x, targets)(x[::100]))
    with jax.enable_x64(True):
        close(single - 500, model().fit(x, targets)(x[::100]) - 500, 5e-3)


def test_failure_is_reported():
    with pytest.raises(kj.NumericalError, match="Not converged after 2 steps"):
        ridge(max_steps=2).fit(X, Y, sample_weight=WEIGHTS, key=KEY)
    with pytest.raises(kj.NumericalError, match="too few rows"):
        ridge().fit(X, Y, sample_weight=0 * WEIGHTS, key=KEY)
    with pytest.raises(TypeError, match="SparseGP"):
        kj.GP(kj.RBF(), solver=kj.Falkon()).condition(X, y)


def test_memory_is_not_n_by_m():
    X, y = jnp.zeros((1_000_000, 3)), jnp.zeros(1_000_000)
    assert scratch_bytes(lambda X, y: ridge(n_centers=90).fit(X, y).weights, X, y) < 4 * X.nbytes


@pytest.mark.slow
def test_transforms():
    def build():
        solver = kj.Falkon(5, tol=1e-12 if jax.config.jax_enable_x64 else 1e-5)

        def f(p):
            model = kj.KernelRidge(kj.RBF(p[0]), p[1], solver=solver)
            return model.fit(p[2] * X[:20], y[:20], sample_weight=p[2] + y[:20] ** 2)(NEW).sum()

        return f, jnp.array([1.7, 0.8, 0.6])

    check_transforms(build)


def test_an_accelerators_two_sweeps_give_the_same_fit():
    fit = lambda: ridge().fit(X, Y, sample_weight=WEIGHTS, key=KEY)(NEW)
    expected = fit()
    with platform.tuned(dataclasses.replace(platform.tuning("gpu"), tile=12)):
        close(fit(), expected, 1e-8)


@pytest.mark.float32
def test_the_intercept_does_not_end_the_solve_early():
    # Centres far apart, and hardly any penalty.
    model = lambda: kj.KernelRidge(kj.RBF(0.3), 1e-5, solver=kj.Falkon(12))
    single = np.asarray(model().fit(X, y)(X))
    with jax.enable_x64(True):
        close(single - 2, model().fit(X, y)(X) - 2, 1e-2)


@pytest.mark.float32
@pytest.mark.slow
def test_float32_refuses_a_smooth_kernel_only_if_the_penalty_is_tiny():
    X, y = regression(5000)
    fit = lambda penalty: kj.KernelRidge(kj.RBF(5.0), penalty, solver=kj.Falkon(100)).fit(X, y)
    single = np.asarray(fit(0.2)(X))
    with pytest.raises(kj.NumericalError, match="jax_enable_x64"):
        fit(2e-5)
    with jax.enable_x64(True):
        close(single - 2, fit(0.2)(X) - 2, 1e-2)


@pytest.mark.float32
@pytest.mark.slow
@pytest.mark.parametrize(("n", "m", "length"), [(400, 12, 2.0), (400, 12, 4.0), (5000, 100, 1.0)])
def test_float32_is_right_where_uniform_centres_would_be_crowded(n, m, length):
    X, y = regression(n)
    model = lambda: kj.KernelRidge(kj.RBF(length), 0.2, solver=kj.Falkon(m))
    single, loss = np.asarray(model().fit(X, y)(X)), float(model().loss(X, y))
    with jax.enable_x64(True):
        close(single - 2, model().fit(X, y)(X) - 2, 1e-2)
        close(loss, model().loss(X, y), 1e-2)


@pytest.mark.slow
def test_crowded_centres_give_way_to_outlying_rows(tmp_path):
    np.save(tmp_path / "x.npy", x := np.r_[np.linspace(0, 1, 500), 5, 9])
    stored, model = np.load(tmp_path / "x.npy", mmap_mode="r"), ridge(n_centers=12, tol=None)
    exact = model.replace(solver=kj.Cholesky()).fit(x, np.sin(x))
    for rows in (x, stored):
        close(model.fit(rows, np.sin(x))(x), exact(x), 1e-5)


@pytest.mark.float32
@pytest.mark.slow
def test_memory_mapped_rows_do_not_hide_targets_that_the_cast_ruins(tmp_path):
    np.save(tmp_path / "X.npy", x := np.linspace(0, 5, 200))
    ridge = kj.KernelRidge(kj.RBF(), solver=kj.Falkon(10))
    with pytest.raises(kj.NumericalError, match="y varies too little"):
        ridge.fit(np.load(tmp_path / "X.npy", mmap_mode="r"), 1e6 + 0.01 * np.sin(x))
