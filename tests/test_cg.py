import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kerneljax as kj
from kerneljax.linalg import cg
from tests.helpers import KEY, check_transforms, close, normal, padded, regression, scratch_bytes

X, y = regression(300, 3)
NEW = np.concatenate([X[:10], normal(10, 3, seed=5), np.full((1, 3), 1e3)])


def models(noise=0.05, **options):
    k = kj.Sum(rough=1.7 * kj.Matern([0.9, 1.4, 2.0], nu=1.5), line=0.4 * kj.Linear())
    solvers = kj.CG(**{"rank": 20, **options}), kj.Cholesky()
    return [kj.GP(k, noise, mean=0.4, solver=solver) for solver in solvers]


def test_the_tolerance_bounds_the_true_residual(dtype):
    gp, tol = models()[0], {"float32": 1e-3, "float64": 1e-6}[dtype]
    post = gp.condition(X, y)
    A = np.float64(gp.kernel(X)) + 0.05 * np.eye(300)
    residual = np.linalg.norm(A @ post.expansion.weights - y + 0.4) / np.linalg.norm(y - 0.4)
    assert tol / 10 < residual <= tol
    close(post.info.residual, residual, 0.05)


@pytest.mark.parametrize("noise", [0.05, 2e-3])
def test_variances_are_within_a_twentieth_of_choleskys(dtype, noise):
    mean, variance = models(noise)[0].condition(X, y).mean_and_variance(NEW[:20])
    with jax.enable_x64(True):
        exact = np.array(models(noise)[1].condition(X, y).mean_and_variance(NEW[:20]))
    close(mean, exact[0], 5e-3)
    close(np.asarray(variance) / exact[1], np.ones(20), 0.05 if dtype == "float32" else 1e-4)


def test_the_whole_posterior_agrees_with_cholesky_under_a_mask_and_uneven_noise():
    Y, noise = np.c_[y, 1e-30 * y + 0.4], np.linspace(0.05, 0.5, 300)
    (padded_X, mask), padded_Y = padded(X), padded(Y)[0]
    ours = models(padded(noise)[0], tol=1e-10)[0].condition(padded_X, padded_Y, mask=mask)
    exact = models(noise)[1].condition(X, Y)
    close(ours(NEW), exact(NEW), 1e-8)
    close(*(post.component("rough").covariance(NEW) for post in (ours, exact)), 1e-7)


def test_the_likelihood_and_its_gradient_are_unbiased():
    def results(gp, key):
        value, gradient = jax.value_and_grad(kj.GP.loss)(gp, X[:100], y[:100], key=key)
        return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves((value, gradient))])

    ours, exact = models(n_probes=8)
    draws = np.array([jax.jit(results)(ours, key) for key in jax.random.split(KEY, 100)])
    errors = draws - jax.jit(results)(exact, None)
    assert np.all(np.abs(errors.mean(0)) < 4 * errors.std(0) / 10 + 1e-5)
    assert 0 < errors[:, 0].std() < 3


def test_a_preconditioner_of_full_rank_leaves_no_noise():
    (padded_X, mask), padded_y = padded(X[:40]), padded(y[:40])[0]
    results = [
        jax.value_and_grad(kj.GP.loss)(gp, padded_X, padded_y, mask=mask, key=KEY)
        for gp in models(rank=None)
    ]
    for ours, exact in zip(*map(jax.tree.leaves, results), strict=True):
        close(ours, exact, 1e-6)


def test_the_quadrature_gives_the_logarithm_of_a_spread_out_spectrum():
    values, b = np.logspace(-3, 3, 30)[:, None], normal(30, 2)
    state = cg.Iteration(1e-12, 500).solve(lambda v: values * v, jnp.asarray(b))
    close(cg.log_quadrature(state), np.sum(b**2 * np.log(values), 0) / np.sum(b**2, 0), 1e-8)


@pytest.mark.float32
def test_right_hand_sides_of_any_size_are_solved():
    B = jnp.ones((42_000, 1)) * jnp.array([1e-30, 0, 1e30])
    state = cg.Iteration(1e-3, 10).solve(lambda v: 2 * v, B)
    assert state.info.ok
    np.testing.assert_allclose(state.solution, B / 2, rtol=1e-5)


def test_failure_is_reported():
    gp = models(max_steps=3)[0]
    with pytest.raises(kj.NumericalError, match="Not converged after 3 steps"):
        gp.condition(X, y)
    post = jax.jit(gp.condition)(X, y)
    assert not post.info.ok
    assert np.isnan(post(NEW)).all()
    kept = models(max_steps=3, on_failure="keep")[0].condition(X, y)
    assert kept.info.status == kj.Status.OUT_OF_STEPS
    assert np.isfinite(kept(NEW)).all()
    # The mean of targets that equal the prior mean takes no steps, but the variance does.
    with pytest.raises(kj.NumericalError, match="Not converged"):
        gp.condition(X, 0 * y + 0.4).mean_and_variance(NEW)


@pytest.mark.float32
def test_a_tolerance_below_rounding_names_float64():
    with pytest.raises(kj.NumericalError, match="jax_enable_x64"):
        models(tol=1e-8)[0].condition(X, y)


def test_what_cannot_be_done_is_refused():
    gp = models()[0]
    with pytest.raises(ValueError, match="pass key="):
        gp.loss(X, y)
    with pytest.raises(TypeError, match="Leave-one-out"):
        gp.leave_one_out_loss(X, y)
    with pytest.raises(ValueError, match="tol must be"):
        kj.CG(tol=0)

    def loss(noise):
        return gp.replace(noise_variance=noise).loss(X, y, key=KEY)

    for f in (loss, lambda noise: jax.lax.map(loss, noise[None])[0]):
        with pytest.raises(NotImplementedError, match="no second derivative"):
            jax.eval_shape(jax.hessian(f), 0.1)


def test_ridge_agrees_with_cholesky_and_its_loss_is_a_held_out_error():
    weights = np.linspace(0, 3, 300)
    ours, exact = (
        kj.KernelRidge(kj.RBF(1.4), 0.3, solver=s) for s in (kj.CG(rank=20), kj.Cholesky())
    )
    close(*(model.fit(X, y, sample_weight=weights)(NEW) for model in (ours, exact)), 1e-5)
    # Of five rows, one is held out.
    losses = {round(float(ours.loss(X[:5], y[:5], key=k)), 5) for k in jax.random.split(KEY, 40)}
    close(sorted(losses), np.sort((exact.leave_one_out(X[:5], y[:5]) - y[:5]) ** 2), 1e-4)


@pytest.mark.slow
def test_tune_reaches_the_optimum_of_the_exact_likelihood():
    found = kj.tune(kj.GP(1.0 * kj.RBF(), solver=kj.CG(rank=64)), X, y, key=KEY).params
    exact = found.replace(solver=kj.Cholesky())
    assert exact.loss(X, y) < kj.tune(exact, X, y).loss + 0.5


def test_no_matrix_is_stored():
    gp, n = kj.GP(kj.RBF(), solver=kj.CG(rank=32)), 100_000
    gradient = jax.grad(lambda gp, X, y: gp.loss(X, y, key=KEY))
    assert scratch_bytes(gradient, gp, jnp.zeros((n, 2)), jnp.zeros(n)) < 8 * 600 * n


@pytest.mark.slow
def test_transforms():
    def build():
        solver = kj.CG(tol=1e-12 if jax.config.jax_enable_x64 else 1e-5, rank=4)

        def f(p):
            post = kj.GP(p[0] * kj.RBF(p[1]), p[2], solver=solver).condition(X[:12], y[:12])
            mean, variance = post.mean_and_variance(NEW[10:12])
            return mean.sum() + 3 * variance.sum()

        return f, jnp.array([1.7, 0.8, 0.4])

    check_transforms(build)
