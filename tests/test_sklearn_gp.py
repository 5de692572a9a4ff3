"""The GP wrappers against scikit-learn's own."""

import numpy as np
import pytest
import scipy.optimize
from sklearn import gaussian_process
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process.kernels import (
    RBF,
    ConstantKernel,
    DotProduct,
    ExpSineSquared,
    Matern,
    PairwiseKernel,
    RationalQuadratic,
    WhiteKernel,
)

import kerneljax as kj
import kerneljax.sklearn as ks
from tests.helpers import close, differences, normal, regression

pytestmark = pytest.mark.float32  # the wrappers must not need the flag
slow = lambda *values: pytest.param(*values, marks=pytest.mark.slow)
X, y = regression(50, 2)
NEW = np.concatenate([normal(20, 2, seed=5), X[:2]])
NOISY = 2.0 * RBF(0.7) + WhiteKernel(0.3)


def regressors(X, y, *arguments, **parameters):
    return (
        library.GaussianProcessRegressor(*arguments, **parameters).fit(X, y)
        for library in (ks, gaussian_process)
    )


def same_predictions(ours, theirs, new, tolerance):
    close(ours.predict(new), theirs.predict(new), tolerance)
    for option in ("return_std", "return_cov"):
        results = (model.predict(new, **{option: True}) for model in (ours, theirs))
        for found, expected in zip(*results, strict=True):
            close(found, expected, tolerance)


@pytest.mark.parametrize("columns", [slow(1), slow(2)])
def test_every_kind_of_kernel_in_the_order_of_theta(columns):
    kernel = (
        ConstantKernel(0.6, "fixed") * RationalQuadratic(1.3, alpha=0.4)
        + (Matern([0.8, 1.9][:columns], nu=1.5) + WhiteKernel(0.9)) * DotProduct(0.7) ** 2
        + 0.01 * ExpSineSquared(1.4, periodicity=2.3)
        + Matern(0.6, "fixed", nu=np.inf) ** 0.5
    )
    ours, theirs = regressors(X[:, :columns], y, kernel, optimizer=None)
    assert ours.kernel_ == kernel
    results = (model.log_marginal_likelihood(kernel.theta + 0.1, True) for model in (ours, theirs))
    for found, expected in zip(*results, strict=True):
        close(found, expected)
    same_predictions(ours, theirs, NEW[:, :columns], 1e-9)


@pytest.mark.parametrize(
    ("targets", "parameters"),
    [
        (y, {"optimizer": None, "normalize_y": True}),
        slow(y, {}),
        slow(y[:, None], {"alpha": np.linspace(0.001, 0.02, 50), "normalize_y": True}),
        slow(y, {"n_restarts_optimizer": 2, "random_state": 1}),
        slow(np.c_[y, 5 - 3 * y**2], {"normalize_y": True, "n_targets": 2}),
    ],
)
def test_regression(targets, parameters):
    ours, theirs = regressors(X, targets, NOISY, **parameters)
    assert type(ours.kernel_) is type(NOISY)
    assert ours.kernel == 2.0 * RBF(0.7) + WhiteKernel(0.3)
    close(ours.kernel_.theta, theirs.kernel_.theta, 1e-5)
    for name in ("alpha_", "L_", "X_train_", "y_train_", "log_marginal_likelihood_value_"):
        close(getattr(ours, name), getattr(theirs, name), 1e-5)
    same_predictions(ours, theirs, NEW, 1e-5)
    close(ours.sample_y(NEW[:3], 2), theirs.sample_y(NEW[:3], 2), 1e-4)


@pytest.mark.slow
def test_bounds_and_a_users_optimiser():
    bounded = 2.0 * RBF(0.2, (0.1, 0.3)) + WhiteKernel(0.3)
    with pytest.warns(ConvergenceWarning, match="k1__k2__length_scale ended at its upper bound"):
        model = ks.GaussianProcessRegressor(bounded).fit(X, y)
    close(model.kernel_.k1.k2.length_scale, 0.3)

    def simplex(loss, theta, bounds):
        found = scipy.optimize.minimize(loss, theta, (False,), "Nelder-Mead", bounds=bounds)
        return found.x, found.fun

    ours, theirs = regressors(X, y, NOISY, optimizer=simplex)
    close(ours.kernel_.theta, theirs.kernel_.theta, 1e-6)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.slow
def test_the_default_kernel_suits_any_scale():
    ours, theirs = regressors(X, y, alpha=0.04)
    close(ours.kernel_.theta, theirs.kernel_.theta, 1e-3)
    for spacing in (1.0, 86400.0):
        steps = np.arange(50.0)[:, None]
        signal = lambda steps: 300 * np.sin(steps[:, 0] / 4)
        model = ks.GaussianProcessRegressor().fit(1.7e9 + spacing * steps, 1e6 + signal(steps))
        between = steps[:-1] + 0.5
        close(model.predict(1.7e9 + spacing * between) - 1e6, signal(between), 1e-3)


@pytest.mark.slow
def test_our_kernels_are_tuned_from_the_datas_scale():
    kernel = 1.0 * kj.Matern(nu=1.5) + kj.Constant(kj.fixed(4.0))
    ours = ks.GaussianProcessRegressor(kernel, alpha=0.04).fit(1e4 * X, y)
    peer = 1.0 * Matern(nu=1.5) + ConstantKernel(4.0, "fixed")
    theirs = gaussian_process.GaussianProcessRegressor(peer, alpha=0.04).fit(X, y)
    scaled, constant = ours.kernel_.parts
    close(scaled.kernel.lengthscale / 1e4, theirs.kernel_.k1.k2.length_scale, 1e-3)
    assert constant.value == 4
    close(ours.predict(1e4 * NEW), theirs.predict(NEW), 1e-4)
    value, gradient = ours.log_marginal_likelihood([9.0, 0.3], eval_gradient=True)
    close(value, theirs.log_marginal_likelihood([0.3, 9 - np.log(1e4)]))
    close(gradient, differences(ours.log_marginal_likelihood, [9.0, 0.3]), 1e-6)


def test_the_prior_before_a_fit():
    ours = ks.GaussianProcessRegressor(2.0 * kj.RBF(0.75), n_targets=2)
    theirs = gaussian_process.GaussianProcessRegressor(2.0 * RBF(0.75), n_targets=2)
    same_predictions(ours, theirs, NEW, 1e-12)


@pytest.mark.slow
def test_other_kernels_are_left_to_scikit_learn():
    model = ks.GaussianProcessRegressor(NOISY).fit(X, y)
    assert model.L_.shape == (50, 50)
    kernel = PairwiseKernel(0.4, metric="laplacian") + WhiteKernel(0.3)
    model.set_params(kernel=kernel, optimizer=None).fit(X[:30], y[:30])
    theirs = gaussian_process.GaussianProcessRegressor(kernel, optimizer=None).fit(X[:30], y[:30])
    same_predictions(model, theirs, NEW, 1e-12)
    close(model.set_params(kernel=NOISY).fit(X, y).L_, np.linalg.cholesky(NOISY(X)), 1e-8)


@pytest.mark.slow
def test_bad_regressions_are_named():
    with pytest.raises(ValueError, match=r"alpha has shape \(3,\)"):
        ks.GaussianProcessRegressor(alpha=np.ones(3)).fit(X, y)
    with pytest.raises(ValueError, match="non-negative"):
        ks.GaussianProcessRegressor(alpha=-np.ones(50)).fit(X, y)
    with pytest.raises(ValueError, match="n_targets is 2"):
        ks.GaussianProcessRegressor(n_targets=2).fit(X, y)
    with pytest.raises(ValueError, match="finite bounds"):
        ks.GaussianProcessRegressor(RBF(1.0, (1, np.inf)), n_restarts_optimizer=1).fit(X, y)


def classifiers(labels, *arguments, **parameters):
    return (
        library.GaussianProcessClassifier(*arguments, **parameters).fit(X, labels)
        for library in (ks, gaussian_process)
    )


THREE = np.array(["low", "middle", "up"])[np.digitize(y + normal(50, seed=3), [1.5, 2.5])]


@pytest.mark.parametrize("kernel", [None, slow(2.0 * RBF(0.7) + WhiteKernel(0.3, "fixed"))])
def test_two_classes(kernel):
    ours, theirs = classifiers(THREE == "up", kernel)
    assert type(ours.kernel_) is type(theirs.kernel_)
    np.testing.assert_allclose(ours.kernel_.theta, theirs.kernel_.theta, atol=1e-4)
    for name in ("pi_", "W_sr_", "L_", "y_train_", "log_marginal_likelihood_value_"):
        close(getattr(ours.base_estimator_, name), getattr(theirs.base_estimator_, name), 1e-5)
    close(ours.latent_mean_and_variance(NEW), theirs.latent_mean_and_variance(NEW), 1e-5)
    # scikit-learn's approximation to the integral is good to about 1e-3.
    close(ours.predict_proba(NEW), theirs.predict_proba(NEW), 1e-3)
    assert np.array_equal(ours.predict(NEW), theirs.predict(NEW))
    if kernel is not None:
        results = (model.log_marginal_likelihood([0.4, -0.2], True) for model in (ours, theirs))
        for found, expected in zip(*results, strict=True):
            close(found, expected, 1e-7)


@pytest.mark.parametrize("scheme", ["one_vs_rest", "one_vs_one"])
@pytest.mark.parametrize("kernel", [None, slow(ConstantKernel(2.0, "fixed") * RBF(0.7, (0.1, 9)))])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_three_classes(scheme, kernel):
    ours, theirs = classifiers(THREE, kernel, multi_class=scheme)
    assert np.array_equal(ours.predict(NEW), theirs.predict(NEW))
    close(ours.log_marginal_likelihood(), theirs.log_marginal_likelihood(), 1e-7)
    if scheme == "one_vs_rest":
        close(ours.predict_proba(NEW), theirs.predict_proba(NEW), 2e-3)
    if kernel is not None:
        close(ours.kernel_.theta, theirs.kernel_.theta, 1e-4)
        for theta in ([0.3], [0.3, -0.2, 0.9]):
            close(ours.log_marginal_likelihood(theta), theirs.log_marginal_likelihood(theta), 1e-7)


@pytest.mark.slow
def test_our_kernels_classify_at_any_scale():
    model = ks.GaussianProcessClassifier(1.0 * kj.RBF()).fit(1.7e9 + 1e4 * X, THREE)
    low = gaussian_process.GaussianProcessClassifier(1.0 * RBF()).fit(X, THREE == "low").kernel_
    assert len(model.kernel_) == 3
    close(model.kernel_[0].kernel.lengthscale / 1e4, low.k2.length_scale, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("spacing", [1e-4, 60.0, 86400.0])
def test_the_default_classifier_suits_timestamps(spacing):
    steps = np.arange(60.0)[:, None]
    labels = (steps[:, 0] // 10 % 3).astype(int)
    inner = np.arange(4, 60, 10)
    new = 1.7e9 + spacing * (steps[inner] + 0.5)
    for classes in (labels, np.minimum(labels, 1)):
        model = ks.GaussianProcessClassifier().fit(1.7e9 + spacing * steps, classes)
        assert np.array_equal(model.predict(new), classes[inner])
        peer = gaussian_process.GaussianProcessClassifier(4.0 * RBF(4.0)).fit(steps, classes)
        close(model.predict_proba(new), peer.predict_proba(steps[inner] + 0.5), 5e-3)
