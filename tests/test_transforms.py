"""Every kernel and model through jit, grad, jvp, hessian and vmap, in both dtypes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import kerneljax as kj
from tests.helpers import check_transforms, close, differences, normal, padded, regression
from tests.zoo import KERNELS, MODELS, RANDOM

pytestmark = [pytest.mark.usefixtures("small_tiles"), pytest.mark.slow]


@pytest.mark.parametrize("name", KERNELS)
def test_kernel(name):
    def build():
        X, W = normal(9, 2), normal(9, 9, seed=1)
        theta, rebuild = kj.unconstrain(KERNELS[name]())
        x, unravel = ravel_pytree((theta, 1.1))

        def f(x):
            theta, stretch = unravel(x)
            return jnp.sum(W * rebuild(theta)(X + jnp.sin(stretch * X)))

        return f, x

    check_transforms(build)


@pytest.mark.parametrize("name", MODELS)
def test_model(name):
    def build():
        X, y = regression(21)

        def f(x):
            kernel = x[0] * kj.Matern(x[1], nu=2.5)
            return MODELS[name](kernel, X + x[2] * X**2, x[3] * y, None)

        return f, jnp.array([1.4, 0.8, 0.1, 0.9])

    check_transforms(build, name not in RANDOM)


def test_second_derivatives_survive_a_scan():
    X, y = regression(21)

    def total(x):
        return jax.lax.map(
            lambda X: kj.GP(kj.RBF(x[0]), x[1]).loss(X, y), np.stack([X, 2 * X])
        ).sum()

    x, gradient = np.array([0.8, 0.3]), jax.jit(jax.grad(total))
    close(jax.jit(jax.jacrev(gradient))(x), differences(gradient, x), 1e-6)


@pytest.mark.parametrize("name", ["laplacian", "matern12"])
def test_a_fused_multiply_add_does_not_move_a_kink(name):
    X = normal(9, 2)
    f = lambda x: KERNELS[name]()(x[0] * X, x[0] * X).sum()
    gradient = jax.jit(jax.grad(f), compiler_options={"xla_backend_optimization_level": 3})
    close(gradient(np.array([1.1])), differences(f, [1.1]), 1e-6)


@pytest.mark.parametrize("name", MODELS)
def test_masked_rows_change_nothing(name):
    X, y = regression(21)
    (padded_X, mask), (padded_y, _) = padded(X), padded(y)
    run = jax.jit(jax.value_and_grad(lambda s, *data: MODELS[name](kj.RBF(s), *data)))
    close(run(0.8, padded_X, padded_y, mask), run(0.8, X, y, None))


@pytest.mark.parametrize("name", MODELS)
def test_one_bad_member_fails_alone_with_nan_gradient(name):
    X, y = regression(21)
    bad = X.copy()
    bad[3, 0] = np.nan
    run = jax.value_and_grad(lambda s, X: MODELS[name](kj.RBF(s), X, y, None))
    for results in jax.jit(jax.vmap(run, (None, 0)))(0.8, np.stack([X, bad])):
        assert np.isnan(results).tolist() == [False, True]


def test_fitted_models_pass_in_and_out_of_transforms():
    X, y = regression(21)
    gp = kj.GP(kj.RBF(0.8))
    post = jax.jit(gp.condition)(X, y)
    close(jax.jit(post.predict)(X), post.predict(X))
    gradient = jax.grad(lambda post: post.predict(X[:1]).sum())(post)
    close(gradient.expansion.weights, gp.kernel(X[:1], X)[0])
    _, stacked = jax.lax.scan(lambda _, y: (None, gp.condition(X, y)), None, np.stack([y, 2 * y]))
    close(jax.vmap(lambda post: post.predict(X))(stacked)[1], 2 * post.predict(X))
