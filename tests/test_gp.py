import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tinygp
from scipy.linalg import cho_factor, cho_solve
from scipy.stats import norm
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

import kerneljax as kj
from tests.helpers import KEY, close, normal, regression


@pytest.mark.parametrize(("n", "t"), [(1, 1), (50, 3), (431, 1)])
def test_agrees_with_scikit_learn(n, t):
    X, Xs, y = normal(n, 6), normal(9, 6, seed=1), normal(n, t, seed=2)
    scales = np.linspace(1.2, 3, 6)
    peer = GaussianProcessRegressor(
        1.7 * sk.Matern(scales, nu=1.5) + sk.WhiteKernel(0.3), alpha=0, optimizer=None
    ).fit(X, y)
    gp = kj.GP(1.7 * kj.Matern(scales, nu=1.5), 0.3)
    theta, rebuild = kj.unconstrain(gp)
    value, g = jax.value_and_grad(lambda t: rebuild(t).log_marginal_likelihood(X, y))(theta)
    expected, gradient = peer.log_marginal_likelihood(peer.kernel_.theta, eval_gradient=True)
    close(value, expected)
    close(np.r_[g["kernel.scale"], g["kernel.kernel.lengthscale"], g["noise_variance"]], gradient)

    post = gp.condition(X, y)
    mean, variance = post.mean_and_variance(Xs, include_noise=True)
    peer_mean, deviation = peer.predict(Xs, return_std=True)
    close(mean, peer_mean.reshape(9, t))
    close(variance, deviation.reshape(9, t) ** 2)
    covariance = peer.predict(Xs, return_cov=True)[1].reshape(9, 9, t)[..., 0]
    close(post.covariance(Xs), covariance - 0.3 * np.eye(9))


def test_agrees_with_tinygp_under_a_mean_function_and_uneven_noise():
    X, y = regression(90)
    noise = np.linspace(0.05, 0.5, 90)

    def ours(p, X, y):
        gp = kj.GP(p[0] * kj.RBF(p[1]), p[2] * noise, mean=lambda x: p[3] * x[0])
        mean, variance = gp.condition(X, y).mean_and_variance(X[:5] + 0.1)
        return jnp.array([gp.log_marginal_likelihood(X, y), mean.sum(), variance.sum()])

    def theirs(p, X, y):
        kernel = p[0] * tinygp.kernels.ExpSquared(p[1])
        gp = tinygp.GaussianProcess(kernel, X, diag=p[2] * noise, mean=lambda x: p[3] * x[0])
        value, post = gp.condition(y, X[:5] + 0.1, diag=0.0)
        return jnp.array([value, post.loc.sum(), post.variance.sum()])

    arguments = np.array([1.7, 0.8, 1.2, 0.4]), X, y
    close(ours(*arguments), theirs(*arguments))
    jax.tree.map(close, *(jax.jit(jax.jacrev(f, (0, 1, 2)))(*arguments) for f in (ours, theirs)))


def test_known_noise_does_not_train_and_is_unknown_at_new_points():
    gp = kj.GP(kj.RBF(), [0.1, 0.2, 0.3])
    assert "noise_variance" not in kj.unconstrain(gp)[0]
    with pytest.raises(ValueError, match="unknown at new"):
        gp.condition([0, 1, 2], [0, 1, 0]).mean_and_variance([0, 1, 2], include_noise=True)
    with pytest.raises(ValueError, match=r"\(3,\) but X has shape \(2, 1\)"):
        gp.loss([0, 1], [0, 1])


@pytest.mark.parametrize("y", [[0, 1, 0], [[0], [1], [0]]])
def test_noise_is_a_variance_and_y_may_be_a_column(y, dtype):
    close(kj.GP(kj.RBF(), 0.25).log_marginal_likelihood([0, 1, 2], y), -3.504555, 1e-6)


def test_a_mean_for_each_output():
    X, Y = normal(10, 2), normal(10, 2, seed=1)
    apart = sum(kj.GP(kj.RBF(), mean=m).loss(X, Y[:, i]) for i, m in enumerate([3.0, -1.0]))
    close(kj.GP(kj.RBF(), mean=[3.0, -1.0]).loss(X, Y), apart)
    with pytest.raises(ValueError, match="mean has shape"):
        kj.GP(kj.RBF(), mean=lambda x: x).loss(X, Y[:, 0])


def test_leave_one_out_is_refitting_without_each_point():
    X, y = regression(12)
    gp, total = kj.GP(1.7 * kj.RBF(0.8), 0.3, mean=1.0), 0
    for i in range(12):
        post = gp.condition(np.delete(X, i, 0), np.delete(y, i))
        mean, variance = post.mean_and_variance(X[i : i + 1], include_noise=True)
        total -= norm.logpdf(y[i], mean[0], variance[0] ** 0.5)
    close(gp.leave_one_out_loss(X, y), total)


def test_components_follow_the_additive_formula():
    (X, y), Xs = regression(), normal(5, 2, seed=3)
    k = kj.Sum(smooth=1.7 * kj.RBF(0.8), line=0.4 * kj.Linear())
    post = kj.GP(k, 0.3, mean=2.0).condition(X, y)
    close(post.component("smooth")(Xs) + post.component("line")(Xs) + 2, post.predict(Xs))
    cross = 0.4 * Xs @ X.T
    expected = 0.4 * Xs @ Xs.T - cross @ np.linalg.solve(k(X) + 0.3 * np.eye(40), cross.T)
    close(post.component("line").covariance(Xs), expected)


def test_draws_have_the_stated_moments():
    (X, y), Xs = regression(10), normal(4, 2, seed=3)
    gp = kj.GP(1.7 * kj.RBF(0.8), 0.3, mean=2.0)
    post = gp.condition(X, y)
    for draws, mean, covariance in [
        (gp.sample(Xs, 40_000, key=KEY), np.full(4, 2.0), gp.kernel(Xs)),
        (post.sample(Xs, 40_000, key=KEY), post.predict(Xs), post.covariance(Xs)),
    ]:
        close(draws.mean(0), mean, 0.02)
        close(np.cov(draws.T), covariance, 0.03)
    assert gp.condition(X, np.c_[y, y]).sample(Xs, 3, key=KEY).shape == (3, 4, 2)


def test_a_fully_masked_gp_is_its_prior():
    gp, nothing = kj.GP(1.7 * kj.RBF(), mean=2.0), np.full(3, np.nan)
    post = gp.condition(nothing, nothing, mask=[False] * 3)
    close(post.mean_and_variance([0.0]), [[2.0], [1.7]])
    assert gp.loss(nothing, nothing, mask=[False] * 3) == 0


@pytest.mark.float32
def test_a_singular_prior_gives_smooth_draws_and_reports_jitter():
    draws, info = kj.GP(kj.RBF()).sample(np.linspace(0, 1, 200), 5, key=KEY, return_info=True)
    assert 0 < info.jitter < 1e-4
    assert np.abs(np.diff(draws)).max() < 0.06


def test_duplicates_without_noise_get_jitter_and_others_none():
    post = kj.GP(kj.RBF(), 0.0).condition([0, 0, 1], [1, 1, 2])
    close(post.predict([0]), [1.0], 1e-8)
    assert 0 < post.info.jitter <= 1e-10
    assert kj.GP(kj.RBF(), 0.0).condition([0, 1], [1, 2]).info.jitter == 0


def test_units_do_not_matter(dtype):
    X, y = regression()
    small = kj.GP(1e-8 * kj.RBF(), 1e-10).condition(X, 1e-4 * y).mean_and_variance(X + 0.2)
    unit = kj.GP(kj.RBF(), 1e-2).condition(X, y).mean_and_variance(X + 0.2)
    close(small[0] * 1e4, unit[0], 1e-4)
    close(small[1] * 1e8, unit[1], 1e-4)


def test_variances_are_never_negative():
    x = np.linspace(0, 1, 30)
    post = kj.GP(kj.RBF(), 1e-8).condition(x, np.sin(x))
    variance = post.mean_and_variance(x)[1]
    assert 0 <= variance.min() <= variance.max() <= 1e-8
    close(post.mean_and_variance(x[7:8])[1], variance[7:8], 1e-5)


def test_ill_conditioned_float64_is_as_accurate_as_lapack():
    x = np.linspace(0, 1, 700)
    A, y = np.exp(-0.5 * np.subtract.outer(x, x) ** 2 / 0.09) + 1e-10 * np.eye(700), np.sin(5 * x)
    post = kj.GP(kj.RBF(0.3), 1e-10).condition(x, y)
    assert post.info.jitter == 0
    ours, lapack = np.asarray(post.expansion.weights), cho_solve(cho_factor(A), y)
    assert np.abs(A @ ours - y).max() < 3 * np.abs(A @ lapack - y).max()


@pytest.mark.float32
class TestFloat32:
    x = np.linspace(0, 1, 300)
    y = np.sin(6 * x) + 0.01 * normal(300)

    def test_ill_conditioning_raises_or_gives_nan(self):
        gp = kj.GP(100.0 * kj.RBF(), 1e-4)
        with pytest.raises(kj.NumericalError, match="jax_enable_x64"):
            gp.condition(self.x, self.y)
        post = jax.jit(gp.condition)(self.x, self.y)
        assert not post.info.ok
        assert np.isnan(post.mean_and_variance(self.x)).all()
        gradient = jax.grad(kj.GP.loss)(gp, self.x, self.y)
        assert np.isnan(jax.tree.leaves(gradient)).all()

    def test_keep_returns_the_doubtful_result(self):
        gp = kj.GP(kj.RBF(), 2e-5, solver=kj.Cholesky(on_failure="keep"))
        value, info = gp.loss(self.x, self.y, return_info=True)
        assert np.isfinite(value)
        assert info.status == kj.Status.ILL_CONDITIONED

    @pytest.mark.parametrize(("n", "d"), [(300, 1), (900, 6)])
    def test_what_is_accepted_is_right_and_what_is_benign_is_accepted(self, n, d):
        X, y = (a.astype(np.float32) for a in regression(n, d))
        for scale in (0.3, 1.5, 6.0):
            for noise in (1e-1, 1e-2, 1e-3, 1e-4, 1e-6):
                post = jax.jit(kj.GP.condition)(kj.GP(kj.RBF(scale), noise), X, y)
                assert post.info.ok or noise < 1e-2
                if post.info.ok:
                    peer = GaussianProcessRegressor(sk.RBF(scale), alpha=noise, optimizer=None)
                    close(post(X[:50] + 0.05), peer.fit(X, y).predict(X[:50] + 0.05), 2e-3)


@pytest.mark.float32
def test_variances_far_below_the_priors_are_right_or_reported():
    def posteriors(n):
        X, new = (np.random.default_rng(seed).random((n, 2), "float32") for seed in (0, 1))
        peer = GaussianProcessRegressor(1.3 * sk.RBF(scale), alpha=noise, optimizer=None)
        exact = peer.fit(np.float64(X), X[:, 0]).predict(np.float64(new[:50]), return_std=True)[1]
        return kj.GP(1.3 * kj.RBF(scale), noise).condition(X, X[:, 0]), new[:50], exact**2

    scale, noise = 0.9, 1e-3
    post, new, exact = posteriors(800)
    close(post.mean_and_variance(new)[1] / exact, np.ones(50), 0.03)
    close(np.diag(post.covariance(new)) / exact, np.ones(50), 0.03)
    noise = 1.3e-4
    post, new, exact = posteriors(800)
    with pytest.raises(kj.NumericalError, match="jax_enable_x64"):
        post.mean_and_variance(new)
    close(post.mean_and_variance(new, include_noise=True)[1], exact + noise, 0.01)


@pytest.mark.float32
def test_a_prediction_that_overflows_raises():
    x, kernel = np.linspace(-1, 1, 9), kj.Polynomial(5)
    post, f = kj.GP(kernel).condition(x, x), kj.KernelRidge(kernel).fit(x, x)
    for predict in (post.predict, post.mean_and_variance, f.predict):
        with pytest.raises(kj.NumericalError, match="overflows"):
            predict([0.5, 1e9])


def test_an_indefinite_kernel_is_named():
    with pytest.raises(kj.NumericalError, match="not positive definite"):
        kj.GP(kj.Custom(lambda x, y: jnp.cos(3 * kj.distance(x, y)))).condition(*regression())


def test_an_oversized_problem_is_refused():
    with pytest.raises(MemoryError, match=r"8,000,000,000,000 bytes.*kj\.CG"):
        kj.GP(kj.RBF()).condition(np.arange(10**6), np.zeros(10**6))


@pytest.mark.float32
def test_draws_are_no_wider_than_a_tight_posterior():
    x, new = np.linspace(0, 10, 1000), np.linspace(0, 10, 300)
    post = kj.GP(kj.RBF(2.0), 1e-3).condition(x, np.sin(x))
    ratio = post.sample(new, 2000, key=KEY).var(0) / post.mean_and_variance(new)[1]
    assert abs(ratio.mean() - 1) < 0.15


def test_noise_may_be_nan_in_masked_rows_only():
    gp = kj.GP(kj.RBF(), [0.1, np.nan, 0.3])
    masked = gp.loss([0, 1, 2], [0, 1, 1], mask=[True, False, True])
    close(masked, kj.GP(kj.RBF(), [0.1, 0.3]).loss([0, 2], [0, 1]))
    with pytest.raises(ValueError, match="noise_variance has NaN"):
        gp.loss([0, 1, 2], [0, 1, 1])


@pytest.mark.float32
def test_overflow_under_normalize_does_not_pass_for_zero():
    with pytest.raises(kj.NumericalError, match="NaN or infinity"):
        kj.GP(kj.Polynomial(5).normalize()).condition([1e4, 1.0], [0, 1])
    assert np.isnan(kj.Polynomial(5).normalize()([1e4, 1.0])[0, 1])
