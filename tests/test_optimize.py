import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

import kerneljax as kj
from tests.helpers import KEY, close, normal, padded, regression


def rosenbrock(p, a=1.0):
    return (a - p["x"]) ** 2 + 100 * (p["y"] - p["x"] ** 2) ** 2


START = {"x": -1.2, "y": 1}


class TestMinimize:
    def test_finds_the_minimum_and_never_goes_uphill(self, dtype):
        result = kj.minimize(rosenbrock, START, 1.5)
        close([result.params["x"], result.params["y"]], [1.5, 2.25], 1e-3)
        assert result.info.ok
        assert len(result.history) == result.info.steps + 1 < 70
        assert np.all(np.diff(result.history) <= 0)
        assert result.history[-1] == result.loss

    @pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.lbfgs()])
    def test_takes_any_optax_optimiser(self, optimizer):
        loss = lambda k: (jnp.log(k.lengthscale) - 1) ** 2
        result = kj.minimize(loss, kj.RBF(0.5), optimizer=optimizer)
        close(result.params.lengthscale, np.e, 1e-3)

    @pytest.mark.parametrize("size", [1e-12, 1e12])
    def test_the_scale_of_the_loss_does_not_matter(self, size):
        close(kj.minimize(lambda p: size * rosenbrock(p), START).params["x"], 1.0, 1e-3)

    def test_under_jit_and_vmap(self):
        results = jax.jit(jax.vmap(lambda a: kj.minimize(rosenbrock, START, a)))(
            jnp.array([0.5, 2])
        )
        close(results.params["x"], [0.5, 2], 1e-5)
        assert results.info.ok.all()

    def test_is_differentiated_implicitly(self):
        def solution(a):
            result = kj.minimize(lambda p: rosenbrock(p, a) + a**3, START)
            return jnp.array([result.params["y"], result.loss])

        close(jax.jacrev(solution)(1.5), [3, 6.75], 1e-5)
        close(jax.hessian(solution)(1.5), [2, 9], 1e-5)

    @pytest.mark.parametrize("optimizer", [lambda: None, lambda: optax.adam(0.05)])
    def test_a_second_call_does_not_compile(self, optimizer, compiles):
        def run(seed):
            gp, data = kj.GP(kj.RBF(1.0 + seed)), regression(seed=seed)
            return kj.minimize(lambda gp, X, y: gp.loss(X, y), gp, *data, optimizer=optimizer())

        first = run(0)
        compiles.clear()
        assert float(run(1).loss) != float(first.loss)
        assert not compiles

    def test_a_loss_that_has_changed_is_not_stale(self):
        target = [1.0]
        loss = lambda x: (x - target[0]) ** 2
        kj.minimize(loss, 0.0)
        target[0] = 5.0
        close(kj.minimize(loss, 0.0).params, 5.0, 1e-6)

    def test_plain_containers_fixed_values_and_networks(self):
        params = {"net": eqx.nn.MLP(1, 1, 3, 1, key=KEY), "target": kj.fixed(0.3)}
        result = kj.minimize(lambda p: (p["net"](jnp.ones(1))[0] - p["target"]) ** 2, params)
        close(result.params["net"](jnp.ones(1)), [0.3], 1e-5)
        assert isinstance(result.params["net"], eqx.nn.MLP)

    def test_an_optax_optimiser_gets_a_fresh_key_each_step(self):
        loss = lambda x, key: (x - 2 - jax.random.normal(key)) ** 2
        with pytest.warns(kj.ConvergenceWarning):
            result = kj.minimize(loss, 0.0, optimizer=optax.sgd(0.003), key=KEY, max_steps=2000)
        assert abs(result.params - 2) < 0.2

    def test_out_of_steps_returns_the_best_point_and_warns(self):
        with pytest.warns(kj.ConvergenceWarning, match="after 5 steps"):
            result = kj.minimize(lambda x: x**2, 1.0, optimizer=optax.sgd(1.5), max_steps=5)
        assert (result.params, result.loss, result.info.ok) == (1, 1, False)

    def test_a_wall_of_nan_is_not_a_minimum(self):
        with pytest.warns(kj.ConvergenceWarning, match="No further progress"):
            result = kj.minimize(lambda x: -x * jnp.where(x < 3, 1, jnp.nan), 0.5)
        assert 2.99 < result.params < 3

    def test_a_loss_that_is_never_finite(self):
        with pytest.raises(kj.NumericalError, match="not finite at the start"):
            kj.minimize(jnp.log, -1.0)
        result = jax.jit(lambda x: kj.minimize(jnp.log, x))(-1.0)
        assert not result.info.ok
        assert np.isnan(result.params)


class TestTune:
    def test_reaches_the_optimum_of_scikit_learn(self):
        X, y = regression(60)
        peer = GaussianProcessRegressor(1.0 * sk.RBF([1, 1]) + sk.WhiteKernel(), alpha=0).fit(X, y)
        gp = kj.GP(1.0 * kj.RBF([1, 1]), mean=kj.fixed(0.0))
        result = kj.tune(gp, X, y)
        close(-result.loss, peer.log_marginal_likelihood_value_, 1e-6)
        close(result.params.loss(X, y), result.loss)

    x = np.linspace(0, 1, 60)
    wave = np.sin(9 * x)
    noisy = wave + 0.1 * normal(60)

    @pytest.mark.parametrize("model", [kj.GP, kj.KernelRidge])
    def test_copes_with_any_scale(self, model, dtype):
        for X, offset, size in [
            (np.c_[6e4 * self.x, np.full(60, 3.0)], 1e6, 100),
            (np.c_[1e-4 * self.x, np.zeros(60)], 0, 1e-4),
        ]:
            y = offset + size * self.noisy
            tuned = kj.tune(model(1.0 * kj.RBF([1, 1])), X, y).params
            f = tuned.condition(X, y) if model is kj.GP else tuned.fit(X, y)
            assert np.std((np.asarray(f.predict(X), float) - offset) / size - self.wave) < 0.06

    @pytest.mark.parametrize("n", [1, 60])
    def test_constant_targets(self, n, dtype):
        x, y = self.x[:n], np.full(n, 7.3)
        with warnings.catch_warnings(action="ignore", category=kj.ConvergenceWarning):
            gp = kj.tune(kj.GP(1.0 * kj.RBF()), x, y).params
        close(gp.condition(x, y).predict([0.5]), [7.3], 1e-5)

    @pytest.mark.float32
    def test_noise_free_data_reach_a_reported_floor(self):
        with pytest.warns(kj.ConvergenceWarning, match="x64"):
            result = kj.tune(kj.GP(1.0 * kj.RBF()), self.x, self.wave)
        assert result.info.floor == pytest.approx(1e-4)
        close(result.params.condition(self.x, self.wave).predict(self.x), self.wave, 1e-2)

    @pytest.mark.slow
    def test_masked_rows_change_nothing_under_jit(self):
        (x, mask), (y, _) = padded(self.x), padded(self.noisy)
        gp = kj.GP(1.0 * kj.RBF())
        masked = jax.jit(lambda x, y, mask: kj.tune(gp, x, y, mask=mask))(x, y, mask)
        close(masked.loss, kj.tune(gp, self.x, self.noisy).loss, 1e-7)

    def test_restarts_escape_a_local_minimum(self):
        class Wells(kj.Module):
            x: jax.Array

            def loss(self, X, y):
                return (self.x**2 - 0.25) ** 2 + 0.05 * self.x

        assert kj.tune(Wells(0.4), None).params.x > 0
        assert kj.tune(Wells(0.4), None, restarts=12, key=KEY).params.x < 0
        with pytest.raises(ValueError, match="need a key"):
            kj.tune(Wells(0.4), None, restarts=2)

    def test_a_line_far_from_the_origin(self):
        x, y = 2000 + 10 * self.x, 20 * self.x + 0.1 * normal(60)
        gp = kj.tune(kj.GP(1.0 * kj.Linear()), x, y).params
        close(gp.condition(x, y).predict(x), 20 * self.x, 0.01)
        with jax.enable_x64(False), pytest.warns(kj.ConvergenceWarning, match="x64"):
            kj.tune(kj.GP(1.0 * kj.Linear()), x.copy(), y.copy())

    def test_a_large_linear_part_does_not_hide_the_rest(self):
        ridge = kj.KernelRidge(kj.Linear() + kj.RBF())
        with warnings.catch_warnings(action="ignore", category=kj.ConvergenceWarning):
            assert kj.tune(ridge, 6e4 * (1 + self.x), self.noisy).loss < 0.02

    @pytest.mark.float32
    @pytest.mark.filterwarnings("ignore::kerneljax.ConvergenceWarning")
    def test_what_it_returns_can_be_fitted(self):
        for seed in range(8):
            x, y = 100 * self.x, self.wave + 0.1 * normal(60, seed=seed)
            assert kj.tune(kj.KernelRidge(kj.Linear() + kj.RBF()), x, y).params.fit(x, y).info.ok

    def test_a_weakly_curved_direction_is_found_and_differentiated(self, dtype):
        gp, y = kj.GP(1e4 * kj.RBF(0.1), 100.0), 100 * (self.noisy + 5)
        best = kj.tune(gp, self.x, y)
        close(kj.minimize(kj.GP.loss, gp, self.x, y).loss, best.loss, 1e-4)
        for seed in range(1, 40):
            other = 100 * (self.wave + 0.1 * normal(60, seed=seed) + 5)
            assert kj.minimize(kj.GP.loss, gp, self.x, other).params.mean > 300
        mean = lambda c: kj.minimize(kj.GP.loss, best.params, self.x, y + c).params.mean
        close(jax.grad(mean)(0.0), 1.0, 1e-3)


def test_a_learning_rate_too_small_for_one_parameter_is_not_convergence():
    loss = lambda p: 1e4 * (p[0] - 1) ** 2 + 1e-4 * (p[1] - 1) ** 2
    with pytest.warns(kj.ConvergenceWarning):
        kj.minimize(loss, np.zeros(2), optimizer=optax.sgd(2e-5))


def test_integer_starts_train():
    close(kj.minimize(lambda p: jnp.sum((p - 3) ** 2), np.array([0, 0])).params, [3, 3], 1e-6)
