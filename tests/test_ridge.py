import jax
import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge

import kerneljax as kj
from tests.helpers import close, normal, regression

WEIGHTS = np.r_[0.0, np.linspace(0.2, 3, 39)]


def test_agrees_with_scikit_learn_without_an_intercept():
    X, Y, Xs = normal(40, 3), normal(40, 2, seed=1), normal(5, 3, seed=2)
    model = kj.KernelRidge(kj.RBF.from_gamma(0.4), 0.3, fit_intercept=False)
    peer = KernelRidge(0.3, kernel="rbf", gamma=0.4).fit(X, Y, WEIGHTS)
    close(model.fit(X, Y, sample_weight=WEIGHTS).predict(Xs), peer.predict(Xs))


def test_the_linear_kernel_gives_ridge_with_its_unpenalised_intercept():
    X, y = regression()
    f = kj.KernelRidge(kj.Linear(), 3.0).fit(X, y, sample_weight=WEIGHTS)
    peer = Ridge(3.0).fit(X, y, WEIGHTS)
    close(f.bias, peer.intercept_)
    close(f(X + 1), peer.predict(X + 1))
    close(f.rkhs_norm(), np.linalg.norm(peer.coef_))


def test_the_intercept_absorbs_an_offset(dtype):
    close(kj.KernelRidge(kj.RBF()).fit([0, 1, 2], [500, 501, 502])([1]), [501.0], 1e-7)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_leave_one_out_is_refitting_without_each_point(fit_intercept):
    X, y = regression()
    model = kj.KernelRidge(kj.RBF(0.8), 0.3, fit_intercept)
    fits = (model.fit(X, y, sample_weight=WEIGHTS, mask=np.arange(40) != i) for i in range(40))
    refitted = np.array([f(X)[i] for i, f in enumerate(fits)])
    close(model.leave_one_out(X, y, sample_weight=WEIGHTS), refitted)
    close(model.loss(X, y, sample_weight=WEIGHTS), np.average((y - refitted) ** 2, weights=WEIGHTS))


def test_the_gradient_in_a_zero_weight_is_right():
    X, y = regression()
    f = jax.jit(lambda w: kj.KernelRidge(kj.RBF(), 0.3).fit(X, y, sample_weight=w)(X[:1])[0])
    close(jax.grad(f)(WEIGHTS)[0], (f(WEIGHTS + 1e-7 * np.eye(40)[0]) - f(WEIGHTS)) / 1e-7, 1e-5)


def test_bad_weights():
    fit = kj.KernelRidge(kj.RBF()).fit
    with pytest.raises(ValueError, match="sample_weight must be non-negative"):
        fit([0, 1], [0, 1], sample_weight=[1, -1])
    with pytest.raises(kj.NumericalError, match="too few rows"):
        fit([0, 1], [0, 1], sample_weight=[0, 0])


def test_compact_drops_masked_rows_and_changes_nothing():
    X, y = regression()
    f = kj.KernelRidge(kj.RBF()).fit(X, y, mask=np.arange(40) < 25)
    assert f.compact().weights.shape == (25,)
    close(f.compact()(X), f(X))
