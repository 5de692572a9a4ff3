import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import multivariate_normal

import kerneljax as kj
from tests.helpers import KEY, check_transforms, close, normal, padded, regression, scratch_bytes

X, y = regression(40)
NEW = normal(4, 2, seed=3)


def kernel():
    return kj.Sum(
        curve=1.7 * kj.Matern([0.8, 1.9]) * kj.Periodic(2.0, 3.0), line=0.4 * kj.Polynomial(1, 0.6)
    )


@pytest.mark.parametrize("y", [[0, 1, 0], [[0], [1], [0]]])
def test_noise_is_a_variance_and_y_may_be_a_column(y, dtype):
    close(kj.SparseGP(kj.RBF(), [0, 1, 2], 0.25).elbo([0, 1, 2], y), -3.504555, 1e-6)


def test_with_the_data_as_inducing_points_it_is_the_exact_gp():
    Y, noise, mean = np.c_[y, X[:, 1]], np.linspace(0.05, 0.5, 40), lambda x: 0.3 * x[0]
    (padded_X, mask), padded_Y = padded(X), padded(Y)[0]
    sparse, exact = kj.SparseGP(kernel(), X, padded(noise)[0], mean), kj.GP(kernel(), noise, mean)
    close(sparse.elbo(padded_X, padded_Y, mask=mask), exact.log_marginal_likelihood(X, Y))
    posteriors = sparse.condition(padded_X, padded_Y, mask=mask), exact.condition(X, Y)
    close(*(post.mean_and_variance(NEW) for post in posteriors))
    close(*(post.component("line").covariance(NEW) for post in posteriors))


def test_the_streamed_bound_and_posterior_follow_titsias_formulas():
    (X, y), Z, k = regression(1101), normal(9, 2, seed=1), 1.7 * kj.RBF([0.8, 1.9])
    Kzz, Kzx, Kzn = (np.asarray(k(Z, points)) for points in (Z, X, NEW))
    Q = Kzx.T @ np.linalg.solve(Kzz, Kzx)
    bound = multivariate_normal(np.full(1101, 0.4), Q + 0.3 * np.eye(1101)).logpdf(y)
    gp = kj.SparseGP(k, Z, 0.3, mean=0.4)
    close(gp.elbo(X, y), bound - (1.7 * 1101 - np.trace(Q)) / 0.6)
    S, post = np.linalg.inv(Kzz + Kzx @ Kzx.T / 0.3), gp.condition(X, y)
    close(post(NEW), 0.4 + Kzn.T @ S @ Kzx @ (y - 0.4) / 0.3)
    close(post.covariance(NEW), k(NEW) - Kzn.T @ (np.linalg.inv(Kzz) - S) @ Kzn)


def test_titsias_bound_on_snelson(dataset):
    x, y = dataset("snelson.csv").to_numpy().T
    gp = kj.SparseGP(1.0 * kj.RBF(), inducing=15, mean=kj.fixed(0.0))
    result = kj.tune(gp, x, y - y.mean())
    assert abs(-result.loss - -55.5708) < 1e-3


def test_crowded_inducing_points_are_right_in_float32():
    x = np.linspace(0, 6, 5000)
    y, Z = np.sin(2 * x) + 0.2 * normal(5000), np.r_[np.linspace(0, 6, 50), 0, 0]

    def results():
        gp = kj.SparseGP(1.7 * kj.RBF(0.8), Z, 0.04)
        value, gradient = jax.value_and_grad(kj.SparseGP.elbo)(gp, x, y)
        mean, variance = gp.condition(x, y).mean_and_variance(x[::50], include_noise=True)
        return [np.asarray(v) for v in (value, mean, variance, gradient.kernel.kernel.lengthscale)]

    exact = results()
    with jax.enable_x64(False):
        for single, double, tolerance in zip(
            results(), exact, (3e-3, 1e-3, 1e-3, 0.05), strict=True
        ):
            close(single, double, tolerance)
        with pytest.raises(kj.NumericalError, match="jax_enable_x64"):
            kj.SparseGP(1.7 * kj.RBF(0.8), Z, 1e-7).condition(x, np.sin(x))


@pytest.mark.float32
@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [kj.SparseGP, lambda k, Z, noise: kj.VariationalGP(k, Z, kj.Gaussian(noise))]
)
def test_jitter_that_rivals_the_noise_is_refused_unless_the_fit_is_exact(make):
    X, y = regression(400)
    gp = make(1e4 * kj.RBF(50.0), X[:12], 0.2)
    with pytest.raises(kj.NumericalError, match="jax_enable_x64"):
        gp.condition(X, y)
    close(gp.condition(X, X @ [3, 4])(NEW), NEW @ [3, 4], 1e-2)


@pytest.mark.float32
@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [kj.SparseGP, lambda k, Z, noise: kj.VariationalGP(k, Z, kj.Gaussian(noise))]
)
def test_jitter_that_moves_the_mean_is_refused_whatever_the_targets_offset(make):
    X = normal(1000, 2)
    y = np.sin(2 * X[:, 0]) + np.cos(X[:, 1]) + 0.1 * normal(1000, seed=1)
    for gp, offset in (
        (make(9 * kj.RBF(3.0), X[:60], 0.01), 0),
        (make(3e3 * kj.RBF(3.0), 60, 0.7), 99),
    ):
        with pytest.raises(kj.NumericalError, match="inducing points are so close"):
            gp.condition(X, y + offset)
    mean = lambda: np.asarray(make(0.9 * kj.RBF(2.0), 60, 0.01).condition(X, y).predict(X))
    single = mean()
    with jax.enable_x64(True):
        close(single, mean(), 2e-3)


@pytest.mark.float32
@pytest.mark.slow
def test_a_bound_that_jitter_loosens_is_refused():
    X = normal(400, 2)
    y = np.sin(1.5 * X[:, 0]) + 0.5 * X[:, 1] + 0.2 * normal(400, seed=1)
    model = lambda variance: kj.SparseGP(variance * kj.RBF(5.0), X[:12], 0.2)
    with pytest.raises(kj.NumericalError, match="inducing points are so close"):
        model(900.0).elbo(X, y)
    assert np.isnan(jax.jit(kj.SparseGP.elbo)(model(900.0), X, y))
    single = float(model(0.7).elbo(X, y))
    with jax.enable_x64(True):
        close(single, model(0.7).elbo(X, y), 1e-2)


def test_default_inducing_points_beat_evenly_spaced_rows():
    x = np.r_[np.linspace(0, 1, 280), np.linspace(5, 30, 20)]
    bounds = [kj.SparseGP(kj.RBF(1.3), Z, 0.05).elbo(x, np.sin(x)) for Z in (30, x[::10])]
    exact = kj.GP(kj.RBF(1.3), 0.05).log_marginal_likelihood(x, np.sin(x))
    assert bounds[1] + 50 < exact - 0.5 < bounds[0] <= exact


def test_inducing_points_train_unless_fixed():
    assert "inducing" in kj.unconstrain(kj.SparseGP(kj.RBF(), np.arange(3)))[0]
    for Z in ([0, 1], 2):
        gp = kj.SparseGP(kj.RBF(), kj.fixed(Z)).initialized([0, 1, 2])
        assert "inducing" not in kj.unconstrain(gp)[0]


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"\(40, 2\) but inducing has shape \(2, 1\)"):
        kj.SparseGP(kj.RBF(), [0, 1]).elbo(X, y)
    with pytest.raises(ValueError, match="inducing has NaN"):
        kj.SparseGP(kj.RBF(), [0, np.nan])
    with pytest.raises(ValueError, match="inducing must be an integer"):
        kj.SparseGP(kj.RBF(), 2.5)
    with pytest.raises(ValueError, match="noise_variance must be positive"):
        kj.SparseGP(kj.RBF(), 2, 0.0)


def test_scratch_memory_does_not_depend_on_n():
    gp, gradient = kj.SparseGP(kj.RBF(), normal(20, 2)), jax.grad(kj.SparseGP.elbo)
    small, large = (
        scratch_bytes(gradient, gp, jnp.zeros((n, 2)), jnp.zeros(n)) for n in (20_473, 200_701)
    )
    assert large < 1.02 * small


@pytest.mark.parametrize("method", ["cholesky", "cg", "sparse"])
def test_drawn_functions_have_the_posteriors_moments(method):
    if method == "sparse":
        gp = kj.SparseGP(kernel(), X[:6], 0.3, mean=2.0)
    else:
        gp = kj.GP(kernel(), 0.3, 2.0, kj.CG(rank=4) if method == "cg" else kj.Cholesky())
    post = gp.condition(X[:12], y[:12])
    post = post.component("line") if method == "cg" else post

    def draw(key):
        return post.sample_function(key=key, n_features=16)(NEW)

    draws, C = jax.jit(jax.vmap(draw))(jax.random.split(KEY, 10_000)), post.covariance(NEW)
    assert np.all(np.abs(draws.mean(0) - post(NEW)) < 0.04 * np.sqrt(np.diag(C)))
    close(np.cov(draws.T), C, 0.08)


def test_a_drawn_function_is_one_smooth_function():
    x = np.linspace(0, 3, 8) + 1e4
    f = (
        kj.GP(1.7 * kj.RBF(0.8), 1e-8)
        .condition(x, np.c_[np.sin(x), x - 1e4])
        .sample_function(key=KEY)
    )
    close(f(x), np.c_[np.sin(x), x - 1e4], 1e-3)
    slope = jax.jit(jax.jacfwd(lambda x, f: f(x[None])[0]))(jnp.asarray(1e4 + 4), f)
    close(slope, np.diff(f(1e4 + 4 + np.array([-1e-4, 1e-4])), axis=0)[0] / 2e-4, 1e-6)
    with pytest.raises(TypeError, match="nystrom_features"):
        kj.GP(kj.RBF().exp()).condition(X, y).sample_function(key=KEY)


@pytest.mark.slow
def test_transforms():
    def build():
        def f(p):
            # In float32 these points are close enough for the sums to be whitened.
            Z = p[3] * jnp.asarray(np.r_[X[:3], X[:1] + 0.2])
            return kj.SparseGP(p[0] * kj.RBF(p[1]), Z, p[2], mean=p[3]).elbo(X, y)

        return f, jnp.array([1.7, 0.8, 0.4, 0.9])

    check_transforms(build)
