"""Ridge and SVR on values and slopes, whose intercept must stay out of the slopes."""

import jax
import numpy as np
from scipy.optimize import minimize

import kerneljax as kj
from tests.helpers import close, differences, normal

x = np.linspace(0, 6, 7)
LEVEL = np.repeat([1.0, 0.0], 7)


def problem():
    X, y = kj.stack_gradients(x, 50 + np.sin(x), np.cos(x))
    return kj.Derivative(kj.RBF(1.3)), X, np.asarray(y) + 0.2 * normal(14)


def test_ridge_solves_the_bordered_system():
    k, X, y = problem()
    K = np.asarray(k(X))

    def fitted(kept):
        border = LEVEL[kept, None]
        A = np.block([[K[kept][:, kept] + 0.3 * np.eye(kept.sum()), border], [border.T, 0]])
        *w, b = np.linalg.solve(A, np.r_[y[kept], 0])
        return K[:, kept] @ w + b * LEVEL

    ridge = kj.KernelRidge(k, 0.3)
    close(ridge.fit(X, y)(X), fitted(np.ones(14, bool)))
    close(ridge.leave_one_out(X, y), [fitted(np.arange(14) != i)[i] for i in range(14)])


def test_svr_solves_the_dual_without_its_equality():
    k, X, y = problem()
    K, targets = np.asarray(k(X)), y - np.median(y[:7]) * LEVEL

    def dual(z):
        w = z[:14] - z[14:]
        slope = K @ w - targets
        return w @ (slope - targets) / 2 + 0.1 * z.sum(), np.r_[slope, -slope] + 0.1

    z = minimize(dual, np.zeros(28), jac=True, bounds=[(0, 0.7)] * 28, tol=1e-15).x
    fit = lambda p: kj.SVR(k, p[0], p[1], kj.ProjectedGradient(tol=1e-10)).fit(X, y)(X)
    total, p = jax.jit(jax.value_and_grad(lambda p: fit(p) @ normal(14))), np.array([0.7, 0.1])
    close(fit(p), K @ (z[:14] - z[14:]) + np.median(y[:7]) * LEVEL, 1e-7)
    close(total(p)[1], differences(lambda p: total(p)[0], p), 1e-4)


def test_svr_ignores_how_wild_an_outlier_is():
    k, X, y = problem()
    svr = kj.SVR(k, 0.7, 0.1, kj.ProjectedGradient(tol=1e-10))
    mild, wild = (svr.fit(X, y + size * (np.arange(14) == 2))(X) for size in (20, 1e6))
    close(wild, mild, 1e-7)


def test_ridge_takes_no_intercept_from_values_of_no_weight():
    k, X, y = problem()
    with_one, without = (
        kj.KernelRidge(k, 0.3, flag).fit(X, y, sample_weight=1 - LEVEL) for flag in (True, False)
    )
    close(with_one(X), without(X))
