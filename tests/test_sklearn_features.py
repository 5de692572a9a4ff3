"""Ridge and the transformers against scikit-learn's own, with every kind of `kernel=`."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal
from sklearn import decomposition, kernel_approximation, kernel_ridge
from sklearn.gaussian_process.kernels import Matern, PairwiseKernel, WhiteKernel
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline

import kerneljax as kj
import kerneljax.sklearn as ks
from tests.helpers import KEY, close, normal, regression

pytestmark = pytest.mark.float32  # the wrappers must not need the flag
slow = lambda *values: pytest.param(*values, marks=pytest.mark.slow)
X, y = regression(60, 3)
X, NEW = np.abs(X), np.abs(normal(150, 3, seed=5))
WEIGHTS = np.exp(0.5 * normal(60, seed=6)) * (np.arange(60) % 9 > 0)


def cauchy(x, y, width):
    return 1 / (1 + np.sum((x - y) ** 2) / width)


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"kernel": "laplacian", "gamma": 0.3},
        {"kernel": "poly", "degree": 2, "gamma": 0.3, "coef0": -0.5},
        {"kernel": "polynomial", "degree": 11},
        {"kernel": "poly", "degree": 1.5},
        {"kernel": "poly", "kernel_params": {"degree": 2}},
        {"kernel": "sigmoid", "gamma": 0.4},
        {"kernel": "cosine"},
        {"kernel": "linear"},
        {"kernel": "chi2"},
        {"kernel": "additive_chi2"},
        {"kernel": "rbf", "gamma": 0},
        {"kernel": Matern([0.7, 1.3, 2.0], nu=0.5) + WhiteKernel(0.3)},
        {"kernel": PairwiseKernel(0.3, metric="laplacian")},
        {"kernel": cauchy, "kernel_params": {"width": 1.5}},
    ],
)
def test_nystroem(parameters):
    ranks = {"linear": 3, "cosine": 3, "rbf": 1}  # beyond which the inverse root is rounding
    count = ranks.get(str(parameters.get("kernel")), 6)
    ours, theirs = (
        library.Nystroem(n_components=count, random_state=3, **parameters).fit(X)
        for library in (ks, kernel_approximation)
    )
    assert_array_equal(ours.component_indices_, theirs.component_indices_)
    assert_array_equal(ours.components_, theirs.components_)
    close(ours.normalization_, theirs.normalization_, 1e-7)
    close(ours.transform(NEW), theirs.transform(NEW), 1e-7)


def test_nystroem_on_repeated_rows_and_on_a_matrix():
    repeated = np.repeat(X[:10], 6, axis=0)
    with pytest.warns(UserWarning, match="only 60 rows"):
        features = ks.Nystroem(gamma=0.4).fit_transform(repeated)
    close(features @ features.T, rbf_kernel(repeated, gamma=0.4), 1e-8)
    named = ks.Nystroem(gamma=0.4, n_components=6, random_state=0).fit(X)
    given = ks.Nystroem("precomputed", n_components=6, random_state=0).fit(rbf_kernel(X, gamma=0.4))
    close(given.transform(rbf_kernel(NEW, X, gamma=0.4)), named.transform(NEW))
    by_name, by_matrix = (make_pipeline(step, ks.KernelRidge()) for step in (named, given))
    expected = cross_val_predict(by_name, X, y)
    close(cross_val_predict(by_matrix, rbf_kernel(X, gamma=0.4), y), expected)


@pytest.mark.slow
def test_expansions_of_many_blocks():
    many, new = normal(600, 3), normal(1100, 3, seed=1)
    model = ks.Nystroem("laplacian", gamma=0.8, n_components=530, random_state=0).fit(many)
    peer = kernel_approximation.Nystroem(**model.get_params()).fit(many)
    close(model.transform(new), peer.transform(new), 1e-8)


@pytest.mark.parametrize("gamma", [0.7, "scale", 1e4])
@pytest.mark.parametrize("kind", [np.asarray, np.float32, scipy.sparse.csr_array])
def test_rbf_sampler(gamma, kind):
    ours, theirs = (
        library.RBFSampler(gamma=gamma, n_components=45, random_state=3).fit(kind(X))
        for library in (ks, kernel_approximation)
    )
    found, expected = ours.transform(kind(NEW)), theirs.transform(kind(NEW))
    assert found.dtype == expected.dtype
    close(found, expected, 3e-4 if kind is np.float32 else 1e-12)


@pytest.mark.parametrize(
    ("targets", "parameters"),
    [
        (y, {"alpha": 0.3}),
        (np.c_[y, y**2], {"alpha": [0.3, 2.0]}),
        (y[:, None], {"alpha": 0.3, "kernel": "rbf"}),
        (np.c_[y, y**2], {"alpha": [0.3, 2.0], "kernel": "rbf", "gamma": 0.7}),
        slow(np.c_[y, y**2], {"alpha": 0.3, "kernel": "chi2", "gamma": 0.7}),
        slow(y, {"kernel": cauchy, "kernel_params": {"width": 1.5}}),
    ],
)
def test_ridge(targets, parameters):
    ours, theirs = (
        library.KernelRidge(**parameters).fit(X, targets, sample_weight=WEIGHTS)
        for library in (ks, kernel_ridge)
    )
    close(ours.dual_coef_, theirs.dual_coef_)
    close(ours.X_fit_, theirs.X_fit_)
    close(ours.predict(NEW), theirs.predict(NEW))


def test_a_singular_ridge_is_solved_by_least_squares():
    with pytest.warns(UserWarning, match="least squares"):
        model = ks.KernelRidge(0.0, kernel="rbf").fit([[0], [0], [1]], [1, 2, 4])
    close(model.predict([[0], [1]]), [1.5, 4])


def test_linear_ridge_on_timestamps():
    seconds = 1.7e9 + 60.0 * np.arange(60)
    model = ks.KernelRidge().fit(seconds[:, None], 1e6 + y)
    slope = seconds @ (1e6 + y) / (seconds @ seconds + 1)
    close(model.predict(seconds[:, None]), slope * seconds, 1e-13)


@pytest.mark.slow
def test_our_kernels_with_functions_and_features():
    warped = ks.KernelRidge(0.3, kernel=kj.RBF(0.5).warp(lambda x: jnp.log1p(x))).fit(X, y)
    peer = kernel_ridge.KernelRidge(0.3, kernel="rbf", gamma=2).fit(np.log1p(X), y)
    close(warped.predict(NEW), peer.predict(np.log1p(NEW)))
    phi = kj.fourier_features(kj.RBF(), 16, 3, key=KEY)
    model = ks.KernelRidge(0.3, kernel=phi.as_kernel()).fit(X, y)
    close(
        model.dual_coef_, kernel_ridge.KernelRidge(0.3).fit(np.float64(phi(X)), y).dual_coef_, 1e-4
    )


@pytest.mark.parametrize(
    ("rows", "parameters"),
    [
        (X, {}),
        (X, {"n_components": 2, "fit_inverse_transform": True, "alpha": 0.3}),
        (X, {"n_components": 3, "kernel": "rbf", "fit_inverse_transform": True, "alpha": 0.3}),
        (X, {"n_components": 5, "kernel": "rbf", "gamma": 0.7}),
        slow(X, {"kernel": "poly", "degree": 2}),
        slow(X, {"n_components": 20, "kernel": "cosine", "remove_zero_eig": True}),
        slow(X, {"n_components": 2, "kernel": "sigmoid", "eigen_solver": "dense"}),
        slow(X, {"n_components": 2, "kernel": cauchy, "kernel_params": {"width": 1.5}}),
        slow(normal(600, 3), {"n_components": 4, "kernel": "rbf"}),
        slow(normal(600, 3), {"n_components": 4, "kernel": "sigmoid"}),
    ],
)
def test_pca(rows, parameters):
    ours, theirs = ks.KernelPCA(**parameters), decomposition.KernelPCA(**parameters)
    close(ours.fit_transform(rows), theirs.fit_transform(rows), 1e-7)
    for name in vars(theirs).keys() - theirs.get_params().keys() - {"_centerer"}:
        close(getattr(ours, name), getattr(theirs, name), 1e-7)
    close(ours.transform(NEW), coordinates := theirs.transform(NEW), 1e-7)
    assert_array_equal(ours.get_feature_names_out(), theirs.get_feature_names_out())
    if theirs.fit_inverse_transform:
        close(ours.inverse_transform(coordinates), theirs.inverse_transform(coordinates), 1e-7)


def test_pca_beyond_the_rank_and_far_from_the_origin():
    far = ks.KernelPCA(5).fit(X + 1.7e9).transform(NEW + 1.7e9)
    close(far[:, :3], decomposition.KernelPCA(3).fit(X).transform(NEW), 1e-6)
    assert not far[:, 3:].any()
    repeated = ks.KernelPCA(6, kernel="rbf").fit(np.repeat(X[:4], 6, axis=0))
    assert_array_equal(repeated.eigenvalues_ > 0, [True] * 3 + [False] * 3)
    assert not repeated.transform(NEW)[:, 3:].any()
    assert ks.KernelPCA(2, kernel="rbf", remove_zero_eig=True).fit(0 * X).transform(NEW).shape == (
        150,
        0,
    )
