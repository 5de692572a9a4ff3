import functools
import gc
import inspect
import pickle
import weakref

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import kerneljax as kj
from tests.helpers import KEY, close, differences, normal, regression


class Blend(kj.Module):
    share: jax.Array = kj.interval(0.2, 0.9)
    rate: jax.Array = kj.positive(default=2.5)
    shift: jax.Array = -1.0
    order: int = 2
    seen: jax.Array = kj.data(None)


def test_numbers_of_any_type_give_one_kind_of_leaf(dtype):
    kinds = {jax.typeof(kj.RBF(v).lengthscale) for v in (2, 2.0, np.float64(2), jnp.asarray(2.0))}
    assert [kind.dtype for kind in kinds] == [dtype]


def test_unconstrain_is_by_log_and_logit_and_skips_data():
    theta, rebuild = kj.unconstrain(Blend(0.3, seen=jnp.ones(3)))
    assert list(theta) == ["share", "rate", "shift"]
    close(list(theta.values()), [np.log(1 / 6), np.log(2.5), -1])
    chex.assert_trees_all_close(rebuild(theta), Blend(0.3, seen=jnp.ones(3)))
    far = jax.jit(lambda r, t: r(t))(rebuild, {"share": 9.0, "rate": -9.0, "shift": 0.0})
    assert 0.89 < far.share < 0.9
    assert far.rate > 0


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: kj.RBF(-1.0), "lengthscale must be positive"),
        (lambda: kj.RBF([1.0, np.nan]), "lengthscale must be positive"),
        (lambda: kj.RBF(np.ones((2, 2))), r"lengthscale .* shape \(2, 2\)"),
        (lambda: kj.RBF.from_gamma(0), "gamma must be positive"),
        (lambda: -2.0 * kj.RBF(), "scale must be positive"),
        (lambda: kj.RBF() ** 0.5, "exponent"),
        (lambda: kj.Polynomial(degree=1.5), "degree"),
        (lambda: kj.GP(kj.RBF(), -0.1), "noise_variance must be non-negative"),
        (lambda: kj.KernelRidge(kj.RBF(), -1), "penalty must be non-negative"),
        (lambda: kj.RBF().replace(lengthscale=0), "lengthscale must be positive"),
        (lambda: Blend(0.95), "between 0.2 and 0.9"),
        (lambda: kj.Cholesky(on_failure="ignore"), "on_failure"),
    ],
)
def test_bad_values_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_traced_bad_value_gives_nan():
    assert np.isnan(jax.jit(lambda scale: kj.RBF(scale).pair(0.0, 1.0))(-1.0))


def test_unflatten_does_not_validate():
    assert jax.tree.map(jnp.negative, kj.RBF(2.0)).lengthscale == -2


def test_one_entry_of_a_list_cannot_be_fixed():
    with pytest.raises(TypeError, match="whole list"):
        kj.RBF([1.0, kj.fixed(2.0)])


def test_frozen_values_survive_weight_decay():
    X, y = regression()
    kernel = kj.fixed(kj.RBF(0.7) + kj.Linear()) + kj.fixed(1.3) * kj.Periodic(1.1, kj.fixed(0.3))
    gp = kj.GP(kernel, mean=kj.fixed(0.1))
    with pytest.warns(kj.ConvergenceWarning):
        new = kj.tune(gp, X, y, optimizer=optax.adamw(0.1, weight_decay=0.5), max_steps=5).params
    moved = [bool(a != b) for a, b in zip(*map(jax.tree.leaves, (gp, new)), strict=True)]
    # lengthscale, periodic lengthscale, period, scale, noise, mean
    assert moved == [False, True, False, False, True, False]


def test_repr_and_table_show_names():
    k = kj.Sum(trend=2.0 * kj.RBF([1, 3]), seasonal=kj.Periodic(1.3, kj.fixed(1.0)))
    assert "trend=Scaled(kernel=RBF(lengthscale=[1, 3]), scale=2)" in repr(k)
    assert kj.parameter_table(k).splitlines()[-1].split() == ["seasonal.period", "1", "fixed"]


def test_pickle_keeps_what_is_fixed():
    k = pickle.loads(pickle.dumps(kj.Periodic(1.3, kj.fixed(2.0))))
    assert list(kj.unconstrain(k)[0]) == ["lengthscale"]


def test_a_stock_mlp_passes_through_jit_and_trains():
    X, y = regression()
    gp = kj.GP(kj.RBF().warp(eqx.nn.MLP(2, 2, 8, 1, activation=jnp.tanh, key=KEY)))
    gradient = jax.jit(jax.grad(kj.GP.loss))(gp, X, y)
    assert np.abs(gradient.kernel.function.layers[0].weight).max() > 0
    with pytest.warns(kj.ConvergenceWarning):
        result = kj.minimize(kj.GP.loss, gp, X, y, max_steps=20)
    assert result.loss < gp.loss(X, y) - 10
    assert not np.allclose(*(m.kernel.function.layers[0].weight for m in (gp, result.params)))


def test_closures_over_traced_values_are_differentiated():
    X, y = regression()

    def loss(w):
        kernel = kj.RBF().warp(lambda x: w[:2] * x).modulate(lambda x: 1 + w[2] * x[0] ** 2)
        kernel += kj.Custom(lambda a, b: w[3] * a @ b)
        return kj.GP(kernel, mean=lambda x: w[4] * x[1]).loss(X, y) + kj.mmd2(kernel, X, X + 1)

    w = np.array([0.7, 1.2, 0.1, 0.4, 0.3])
    close(jax.grad(loss)(w), differences(jax.jit(loss), w), 1e-7)


def test_a_changed_closure_is_seen_and_a_fitted_model_keeps_the_old_one(compiles):
    X, y = regression()
    scale = np.array([1.0, 2.0])
    k = kj.RBF().warp(lambda x: x / scale)
    f = kj.KernelRidge(k).fit(X, y)
    before, _ = f(X), k(X)
    scale[:] = [3.0, 0.5]
    compiles.clear()
    after = k(X)
    assert not compiles
    close(after, kj.RBF([3.0, 0.5])(X))
    assert np.array_equal(f(X), before)


def test_closures_that_differ_in_a_constant_are_told_apart():
    values = [kj.Linear().warp(lambda x, c=c: c * x).pair(1, 1) for c in (2.0, 3.0)]
    assert values == [4, 9]


def test_new_values_compile_once_and_call_no_host(compiles):
    X, y = regression(31)

    def use(value):
        gp = kj.GP(value * kj.RBF(value).warp(lambda x: jnp.tanh(x)), value)
        return gp.loss(X, y), gp.condition(X, y).mean_and_variance(X + normal(1))

    use(0.5)
    assert compiles
    compiles.clear()
    arrays = len(jax.live_arrays())
    for value in np.linspace(0.6, 2, 100):
        use(value)
    assert not compiles
    assert len(jax.live_arrays()) <= arrays + 5
    assert "callback" not in str(jax.make_jaxpr(use)(0.5))


def test_closures_that_differ_only_in_a_derivative_rule_are_told_apart():
    @functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
    def reverse(strength, x):
        return x

    reverse.defvjp(lambda strength, x: (x, None), lambda strength, _, g: (-strength * g,))

    def slope(strength):
        return jax.grad(lambda x: kj.Linear().warp(lambda x: reverse(strength, x)).pair(x, 3.0))(
            1.0
        )

    assert [slope(1.0), slope(5.0)] == [-3, -15]


def test_a_function_inside_a_network_is_not_stale():
    state = {"scale": 2.0}
    k = kj.Linear().warp(eqx.nn.Lambda(lambda x: state["scale"] * x))
    assert k.pair(1, 1) == 4
    state["scale"] = 3.0
    assert k.pair(1, 1) == 9


def test_a_network_may_have_an_activation_that_closes_over_an_array():
    X, slope = normal(5, 2), jnp.array(0.7)
    mlp = eqx.nn.MLP(2, 2, 3, 1, activation=lambda x: jnp.tanh(slope * x), key=KEY)
    close(kj.RBF(0.4).warp(mlp)(X), kj.RBF(0.4)(jax.vmap(mlp)(X)))


def test_a_fitted_function_of_items_takes_longer_ones():
    rate, power = np.array([0.5]), 1
    mean = lambda item: (rate * jnp.sum(item.symbols > 0) ** power)[0]
    post = kj.GP(kj.Spectrum(2), mean=mean).condition(kj.encode_strings(["ab", "abc"]), [1, 2])
    rate[:] = 9
    close(post.predict(kj.encode_strings(["z" * 20, "z"])), [10.0, 0.5])
    power = 2
    with pytest.raises(ValueError, match="has changed since it was fitted"):
        post.predict(kj.encode_strings(["z" * 30]))


def test_a_bound_method_is_a_pytree_and_otherwise_an_ordinary_method():
    X, k = normal(4, 2), kj.RBF(0.7)
    close(jax.jit(lambda method: method(X, X, X))(k.matvec), k(X) @ X)
    assert list(inspect.signature(k.matvec).parameters) == ["X", "Y", "v"]
    assert (k.matvec.__doc__, k.matvec) == (kj.Kernel.matvec.__doc__, k.matvec)
    close(pickle.loads(pickle.dumps(k.diag))(X), np.ones(4))
    assert len(kj.unconstrain(kj.Custom(k.pair))[0]) == 1


def test_methods_from_a_mixin_or_under_jit_are_pytrees_too():
    class Halving:
        def half(self):
            return self.size / 2

    class Box(Halving, kj.Module):
        size: jax.Array

        @jax.jit
        def double(self):
            return 2 * self.size

    box = Box(3.0)
    assert jax.jit(lambda f, g: f() + g())(box.half, box.double) == 7.5


def test_compiled_code_does_not_keep_what_a_function_closed_over():
    def use(scale):
        kj.RBF(0.7).warp(lambda x: scale * x)(normal(3, 11)).block_until_ready()
        return weakref.ref(scale)

    gone = use(jnp.asarray(normal(11)))
    gc.collect()
    assert gone() is None
