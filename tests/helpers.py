import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

KEY = jax.random.key(7)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def regression(n=40, d=2, seed=0):
    X = normal(n, d, seed=seed)
    return X, np.sin(1.5 * X[:, 0]) + 0.5 * X[:, -1] + 0.2 * normal(n, seed=seed + 100) + 2


def close(actual, expected, tolerance=1e-9):
    """Equal shapes, and equal values relative to the largest expected entry. NaN equals nothing."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    atol = tolerance * np.abs(expected).max()
    assert_allclose(actual, expected, rtol=0, atol=atol, equal_nan=False)


def differences(function, x, step=1e-5):
    """The derivative in each entry of the vector `x`, by central differences."""
    x = np.asarray(x, np.float64)
    return np.array([function(x + h) - function(x - h) for h in step * np.eye(len(x))]) / (2 * step)


def scratch_bytes(function, *args):
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


def padded(array, extra=7, fill=np.nan):
    """`array` with rows of rubbish before and after, and the mask that hides them."""
    array = np.asarray(array, float)
    rubbish = np.full((extra, *array.shape[1:]), fill)
    mask = np.r_[np.zeros(2, bool), np.ones(len(array), bool), np.zeros(extra - 2, bool)]
    return np.concatenate([rubbish[:2], array, rubbish[2:]]), mask


def check_transforms(build, same_in_both_dtypes=True):
    """`build()` gives a scalar function and a point. The oracle is float64 finite differences."""

    def everything(f, x):
        def derivatives(x):
            value, gradient = jax.value_and_grad(f)(x)
            return gradient, (value, gradient)

        def at(x):
            hessian, (value, gradient) = jax.jacfwd(derivatives, has_aux=True)(x)
            return value, gradient, hessian, jax.jvp(f, (x,), (jnp.ones_like(x),))[1]

        batched = jax.jit(jax.vmap(at))
        return lambda x: [np.asarray(v)[0] for v in batched(jnp.stack([x, x + 0.05]))]

    f, x = build()
    evaluate = everything(f, x)
    expected = value, gradient, hessian, slope = evaluate(x)
    close(value, f(x))
    close(gradient, differences(lambda x: evaluate(x)[0], x), 1e-6)
    close(hessian, differences(lambda x: evaluate(x)[1], x), 1e-6)
    close(slope, gradient.sum())
    with jax.enable_x64(False):
        f, single = build()
        results = everything(f, single)(jnp.asarray(x, jnp.float32))
    for result, exact in zip(results, expected, strict=True):
        assert result.dtype == np.float32
        assert np.isfinite(result).all()
        if same_in_both_dtypes:
            close(result, exact, 1e-3)
