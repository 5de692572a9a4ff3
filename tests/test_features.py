import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from sklearn.linear_model import Ridge

import kerneljax as kj
from kerneljax.linalg.random import log_gamma
from tests.helpers import KEY, check_transforms, close, normal, padded, regression, scratch_bytes

X3 = normal(30, 3)
SCALES = [0.7, 1.9, 3.1]
KERNELS = {
    "rbf": lambda: 1.7 * kj.RBF(SCALES),
    "matern12": lambda: kj.Matern(SCALES, nu=0.5),
    "matern52": lambda: kj.Matern(1.6, nu=2.5),
    "laplacian": lambda: kj.Laplacian([2.0, 3.0, 5.0]),
    "rational": lambda: kj.RationalQuadratic(SCALES, alpha=0.4),
    "periodic": lambda: kj.Periodic([1.3, 2.0, 3.0], period=[1.7, 2.9, 0.8]),
    "discrepancy": lambda: kj.MultiscaleRBF(1.4) + kj.InverseMultiquadric(0.8, power=0.7),
    "algebra": lambda: (
        (
            (0.5 * kj.RBF(0.8).select([2]) + kj.Matern(2.0, nu=1.5) + 0.3) ** 2
            * kj.RBF(0.6).warp(lambda x: jnp.tanh(x[:2]))
        )
        .normalize()
        .modulate(lambda x: jnp.cos(x[0]))
    ),
}


def error(phi, K, X=X3):
    features = np.asarray(phi(X))
    return np.sqrt(np.mean((features @ features.T - K) ** 2))


@pytest.mark.parametrize("name", KERNELS)
def test_fourier_features_converge_to_the_kernel(name):
    k, D = KERNELS[name](), 40_001
    phi = kj.fourier_features(k, D, 3, key=KEY)
    assert phi(X3).shape == (30, D)
    assert error(phi, k(X3)) < 1.5 * np.max(k.diag(X3)) / D**0.5


def test_the_error_falls_as_the_root_of_the_number_and_orthogonal_lowers_it():
    X, k = normal(20, 12), kj.RBF(np.linspace(3, 8, 12))
    K, keys = k(X), jax.random.split(KEY, 60)

    def mean_error(D, method):
        def squared(key):
            features = kj.fourier_features(k, D, 12, key=key, method=method)(X)
            return jnp.mean((features @ features.T - K) ** 2)

        return np.sqrt(jax.jit(jax.vmap(squared))(keys).mean())

    few, many = mean_error(96, "plain"), mean_error(1536, "plain")
    close(few / many, 4.0, 0.15)
    assert mean_error(96, "orthogonal") < 0.7 * few


@pytest.mark.parametrize(("method", "d"), [("orthogonal", 3), ("fastfood", 3), ("fastfood", 70)])
def test_structured_frequencies_have_the_right_spectrum(method, d):
    X, k = normal(30, d), kj.Matern(np.linspace(0.5, 2, d) * d**0.5, nu=1.5)
    phi = kj.fourier_features(k, 20_000, d, key=KEY, method=method)
    assert error(phi, k(X), X) < 2 / 20_000**0.5
    if d == 70:
        assert sum(leaf.size for leaf in jax.tree.leaves(phi)) < 3 * 20_000


def test_the_spectrum_follows_the_lengthscales():
    close(kj.RBF([2.0, 0.5]).spectrum(KEY, 40_000, 2).std(0), [0.5, 2.0], 0.02)
    for shape in (0.2, 7.0):
        draws = np.exp(log_gamma(KEY, jnp.asarray(shape), 20_000))
        assert stats.kstest(draws, stats.gamma(shape).cdf).pvalue > 0.01


def test_gradients_reach_the_kernel_and_the_draws_never_train():
    k = 1.7 * kj.RationalQuadratic(SCALES, alpha=2.5)
    phi = kj.fourier_features(k, 40_001, 3, key=KEY)
    assert list(kj.unconstrain(phi)[0]) == [f"kernel.{name}" for name in kj.unconstrain(k)[0]]
    ours = jax.grad(lambda phi: jnp.sum(phi(X3).sum(0) ** 2))(phi).kernel
    exact = jax.grad(lambda k: k(X3).sum())(k)
    jax.tree.map(lambda a, b: close(a, b, 0.1), ours, exact)


def test_a_custom_kernel_joins_in_through_its_spectrum():
    class Sinc(kj.Kernel):
        band: jax.Array = kj.positive()

        def pair(self, x, y):
            return 2.5 * jnp.prod(jnp.sinc(self.band * (x - y) / jnp.pi))

        def spectrum(self, key, n, input_dim):
            return self.band * jax.random.uniform(key, (n, input_dim), minval=-1)

    assert error(kj.fourier_features(Sinc(1.3), 40_001, 3, key=KEY), Sinc(1.3)(X3)) < 0.02


def test_what_has_no_spectrum_is_sent_to_nystrom():
    class Flatter(kj.RBF):
        def profile(self, r2):
            return 1 / (1 + r2)

    for k in (kj.Linear(), kj.RBF() + kj.Polynomial(), kj.RBF().exp(), Flatter()):
        with pytest.raises(TypeError, match="nystrom_features"):
            kj.fourier_features(k, 8, 3, key=KEY)


def test_bad_arguments():
    with pytest.raises(ValueError, match="lengthscale has 3 entries"):
        kj.fourier_features(kj.RBF(SCALES), 8, 2, key=KEY)
    with pytest.raises(ValueError, match="n_features must be"):
        kj.fourier_features(kj.RBF(), 0, 2, key=KEY)
    with pytest.raises(ValueError, match="method must be"):
        kj.nystrom_features(kj.RBF(), X3, 4, key=KEY, method="best")
    with pytest.raises(ValueError, match="only 30 rows"):
        kj.inducing_points(kj.RBF(), X3, 31)
    phi = kj.fourier_features(kj.RBF(), 8, 2, key=KEY)
    for call in (phi, lambda X: kj.KernelRidge(phi).fit(X, X[:, 0])):
        with pytest.raises(ValueError, match=r"shape \(30, 3\).*\(1, 2\)"):
            call(X3)


@pytest.mark.float32
@pytest.mark.parametrize("method", ["uniform", "leverage", "pivoted"])
def test_nystrom_is_right_with_duplicate_landmarks(method):
    X, k = np.repeat(X3[:10], 6, axis=0), 1.7 * kj.RBF(1.6)
    phi = kj.nystrom_features(k, X, 45, key=KEY, method=method)
    close(phi(X) @ phi(X).T, k(X), 1e-4)
    assert 0 < phi.info.jitter < 1e-4


def test_informed_landmarks_find_small_clusters():
    X = np.concatenate([0.1 * normal(580, 2), 10 * normal(20, 2, seed=1)])
    k, missed = kj.RBF(0.8), {}
    for method in ("uniform", "leverage", "pivoted"):
        phi = kj.nystrom_features(k, X, 70, key=KEY, method=method)
        missed[method] = np.sum(1 - np.sum(phi(X) ** 2, axis=1))
    assert missed["pivoted"] < 1e-3 < 10 < missed["uniform"]
    assert missed["leverage"] < missed["uniform"] / 3


def test_masked_rows_are_never_landmarks_and_surplus_features_are_zero():
    k, (X, mask) = kj.Polynomial(5, 0.6), padded(X3)
    phi = kj.nystrom_features(k, X, 33, key=KEY, mask=mask)
    close(phi(X3) @ phi(X3).T, k(X3))
    assert not phi(X3)[:, 30:].any()
    close(kj.inducing_points(k, X, 5, mask=mask), kj.inducing_points(k, X3, 5))


class TestFeatureSpace:
    X, y = regression(2500)
    Y, weights = np.c_[y, X[:, 0] ** 2], np.linspace(0, 3, 2500)

    def phi(self):
        k = kj.Sum(a=1.7 * kj.RBF(0.8), b=0.4 * kj.Matern(2.0))
        return kj.fourier_features(k, 21, 2, key=KEY)

    def test_ridge_agrees_with_scikit_learn_on_the_features(self):
        phi = self.phi()
        f = kj.KernelRidge(phi, 0.3).fit(self.X, self.Y, sample_weight=self.weights)
        peer = Ridge(0.3).fit(phi(self.X), self.Y, self.weights)
        close(f.weights, peer.coef_.T)
        close(f(self.X + 1), peer.predict(phi(self.X + 1)))
        close(f.rkhs_norm(), np.linalg.norm(peer.coef_, axis=1))

    def test_all_results_are_those_of_the_dense_solve(self):
        phi, (X, mask), y = self.phi(), padded(self.X[:40]), padded(self.y[:40])[0]

        @jax.jit
        def results(k):
            gp, ridge = kj.GP(k, 0.3, mean=0.4), kj.KernelRidge(k, 0.3)
            post = gp.condition(X, y, mask=mask)
            return (
                *(loss(X, y, mask=mask) for loss in (gp.loss, gp.leave_one_out_loss)),
                ridge.leave_one_out(X, y, mask=mask, sample_weight=1 + y**2),
                *post.mean_and_variance(X3[:, :2]),
                post.covariance(X3[:, :2]),
            )

        dense = kj.Sum(2.0 * phi.as_kernel())  # which is not recognised as a feature map
        jax.tree.map(close, results(2.0 * phi.as_kernel()), results(dense))

    def test_components_add_up_and_draws_have_the_posteriors_variance(self):
        post, new = kj.GP(self.phi(), 0.3).condition(self.X, self.y), X3[:, :2]
        close(post.component("a")(new) + post.component("b")(new), post(new))
        draws = jax.vmap(lambda key: post.sample_function(key=key)(new))(
            jax.random.split(KEY, 4000)
        )
        close(draws.var(0) / post.mean_and_variance(new)[1], np.ones(30), 0.1)

    @pytest.mark.float32
    def test_float32_is_right_with_nearly_dependent_features(self):
        x = np.linspace(-3, 3, 50_000, dtype=np.float32)
        y, phi = np.sin(2 * x) + 500, kj.fourier_features(kj.RBF(0.7), 64, 1, key=KEY)
        peer = Ridge(1e-4, solver="svd").fit(np.float64(phi(x)), np.float64(y))
        ours = kj.KernelRidge(phi, 1e-4).fit(x, y)(x)
        close(ours - 500, peer.predict(np.float64(phi(x))) - 500, 1e-3)

    def test_memory_is_not_n_by_d(self):
        ridge = kj.KernelRidge(kj.fourier_features(kj.RBF(), 64, 2, key=KEY))
        X, y = jnp.zeros((300_001, 2)), jnp.zeros(300_001)
        assert scratch_bytes(lambda X, y: ridge.fit(X, y)(X), X, y) < 8 * X.nbytes

    @pytest.mark.slow
    def test_tune_finds_the_lengthscale_of_the_exact_gp(self):
        X, y = regression(60, 1)
        phi = kj.nystrom_features(1.0 * kj.RBF(), X, 14, key=KEY)
        found = kj.tune(kj.GP(phi), X, y).params
        exact = kj.GP(found.kernel.features.kernel, found.noise_variance, found.mean)
        slopes = jax.grad(lambda theta: kj.unconstrain(exact)[1](theta).loss(X, y))
        assert np.abs(jax.tree.leaves(slopes(kj.unconstrain(exact)[0]))).max() < 0.02

    def test_a_network_inside_the_features_trains(self):
        k = kj.RBF(0.8).warp(eqx.nn.Linear(2, 1, key=KEY))
        assert len(kj.unconstrain(kj.GP(kj.fourier_features(k, 8, 2, key=KEY)))[0]) == 5

    @pytest.mark.slow
    def test_transforms(self):
        X, y = regression(12)

        def build():
            def f(p):
                k = p[0] * kj.RationalQuadratic(p[1], p[2])
                fourier = kj.fourier_features(k, 6, 2, key=KEY)
                nystrom = kj.nystrom_features(kj.RBF(), X, 4, key=KEY, method="uniform")
                fitted = kj.KernelRidge(nystrom.replace(kernel=k), p[2]).fit(X, y)
                return fourier(X).sum() + fitted(X[:1] + 0.1)[0]

            return f, jnp.array([1.7, 0.8, 0.4])

        check_transforms(build)


@pytest.mark.float32
def test_features_far_from_the_origin_are_right_or_refused():
    phi = kj.fourier_features(kj.RBF(1.3), 2048, input_dim=1, key=KEY)
    near, far = phi(np.arange(3)), phi(20_000 + np.arange(3))
    close(far @ far.T, near @ near.T, 2e-3)
    with pytest.raises(kj.NumericalError, match="jax_enable_x64"):
        phi(10**5 + np.arange(3))
