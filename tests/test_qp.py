"""Working sets, shrinking and the matrix-free derivative, forced on small problems."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import brentq
from sklearn import svm

import kerneljax as kj
from kerneljax.linalg.qp.steps import project
from tests.helpers import close, differences, normal

pytestmark = pytest.mark.usefixtures("small_tiles")

X, NEW = normal(150, 2), normal(9, 2, seed=1)
TARGETS = np.sin(1.5 * X[:, 0]) + 0.5 * X[:, 1] + 0.4 * normal(150, seed=2)
CLASSES = np.digitize(TARGETS, [-0.4, 0.4])


def test_the_projection_is_exact():
    z, scale = 3 * normal(20, 30), np.exp(2 * normal(20, 30, seed=1))
    lower, upper = -np.maximum(normal(20, 30, seed=2), 0), np.maximum(normal(20, 30, seed=3), 0)
    upper[::2, 0] = np.inf
    x, _ = jax.jit(project)(z, scale, lower, upper, np.zeros((20, 1)))
    at = lambda shift, i: np.clip(scale[i] * (z[i] - shift), lower[i], upper[i])
    for i in range(20):
        close(x[i], at(brentq(lambda *args: at(*args).sum(), -99, 99, (i,), 1e-15), i), 1e-11)


@pytest.mark.parametrize("kind", [kj.ProjectedGradient, kj.SMO])
def test_both_solvers_match_libsvm(kind):
    solver, options = kind(1e-8, working_set=24), {"gamma": 2.0, "tol": 1e-9}
    f = kj.SVR(kj.RBF(0.5), 2.5, 0.2, solver).fit(X, TARGETS)
    close(f(NEW), svm.SVR(C=2.5, epsilon=0.2, **options).fit(X, TARGETS).predict(NEW), 1e-5)
    f = kj.OneClassSVM(kj.RBF(0.5), 0.27, solver).fit(X)
    close(f(NEW), svm.OneClassSVM(nu=0.27, **options).fit(X).decision_function(NEW), 1e-5)


@pytest.mark.parametrize("kind", [kj.ProjectedGradient, kj.SMO])
def test_crammer_singer_matches_liblinear(kind):
    model = kj.SVC(kj.Linear() + 1, 0.7, kind(1e-8, working_set=24), multiclass="crammer_singer")
    peer = svm.LinearSVC(C=0.7, multi_class="crammer_singer", tol=1e-10, max_iter=10**6)
    close(model.fit(X, CLASSES)(NEW), peer.fit(X, CLASSES).decision_function(NEW), 1e-4)


@pytest.mark.parametrize(("y", "multiclass"), [(CLASSES > 0, "ovo"), (CLASSES, "crammer_singer")])
def test_the_gradient_with_many_tiles_of_free_rows(y, multiclass):
    def value(p):
        solver = kj.ProjectedGradient(1e-11, working_set=24)
        f = kj.SVC(kj.RBF(p[0]), p[1], solver, multiclass=multiclass).fit(X, y)
        return jnp.sin(f(NEW)).sum(), f.weights

    evaluate, p = jax.jit(jax.value_and_grad(value, has_aux=True)), np.array([0.3, 2.5])
    (_, weights), gradient = evaluate(p)
    assert np.sum((weights != 0) & (np.abs(weights) < 2.5)) > 32
    close(gradient, differences(lambda p: evaluate(p)[0][0], p), 1e-5)


def test_a_cache_too_small_for_all_rows_changes_nothing():
    wide, costs = np.c_[X, 0.2 * normal(150, 48, seed=3)], np.array([0.01, 30])
    solver = kj.ProjectedGradient(1e-8, working_set=24, cache_bytes=100 * 150 * 8)
    fit = lambda C: kj.SVR(kj.RBF(1.0), C, 0.02, solver).fit(wide, TARGETS)
    fits = jax.jit(jax.vmap(fit))(costs)
    # So the first member ends without the cache, and the second overflows it.
    assert np.sum(np.abs(fits.weights[0]) < 0.01) < 10
    assert np.count_nonzero(fits.weights[1]) > 100
    for C, w, bias in zip(costs, fits.weights, fits.bias, strict=True):
        peer = svm.SVR(C=C, epsilon=0.02, gamma=0.5, tol=1e-9).fit(wide, TARGETS)
        close(w[peer.support_], peer.dual_coef_[0], 1e-5)
        close(bias, peer.intercept_[0], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("constant", [0.7, 9.0])
def test_a_constant_less_in_the_matrix_changes_nothing(constant):
    K, rows = X @ X.T, np.arange(150)
    solver = kj.ProjectedGradient(1e-7, max_steps=150, working_set=24)
    for model, y in ((kj.SVR, TARGETS), (kj.SVC, TARGETS > 0)):
        plain, shifted = (
            model(kj.Precomputed(matrix), solver=solver).fit(rows, y)
            for matrix in (K, K - constant)
        )
        close(shifted(rows), plain(rows), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1e307, 4e307])
def test_an_overflow_ends_the_solve_at_once(size):
    solver = kj.ProjectedGradient(max_steps=20, on_failure="keep")
    info = kj.SVR(kj.RBF(), 1e300, solver=solver).fit(X, size * TARGETS).info
    assert "NaN or infinity" in info.message
    assert info.count <= 1


@pytest.mark.slow
def test_a_constant_less_in_the_matrix_clips_no_target_in_reach():
    rows, y = np.arange(150), np.r_[100, TARGETS[1:]]
    f = kj.SVR(kj.Precomputed(np.eye(150) - 1), 200.0).fit(rows, y)
    close(f(rows[:1]), [99.9], 1e-4)
