"""The working dtype, and the few array operations that every layer needs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

USE_X64 = 'Use float64: call jax.config.update("jax_enable_x64", True) at start-up.'


def float_dtype() -> np.dtype:
    """float32, or float64 if the user has enabled x64."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def is_single() -> bool:
    return float_dtype() == np.float32


def epsilon() -> float:
    return float(np.finfo(float_dtype()).eps)


def is_traced(tree: PyTree) -> bool:
    """Whether any leaf is under a JAX transform, so that its value cannot be read."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))  # pyright: ignore


def is_float(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def on_device(array: Any) -> Array:
    """`jnp.asarray` for an array that nobody will change, in a quarter of the time."""
    return array if isinstance(array, jax.Array) else _identity(array)


@jax.jit
def _identity(array: Array) -> Array:
    return array


def at_full_precision(function: Callable[..., Any]) -> Callable[..., Any]:
    """A user's function, with full precision for the matrix products that name none."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return call


def n_rows(tree: PyTree) -> int:
    return jax.tree.leaves(tree)[0].shape[0]


def take(tree: PyTree, index: Any) -> PyTree:
    """Index the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def padded(array: Array, multiple: int, axis: int = 0, *, zeros: bool = False) -> Array:
    """Lengthened to a multiple of `multiple`, with zeros or with copies of the last row."""
    if not (extra := -array.shape[axis] % multiple):
        return array
    last = jax.lax.slice_in_dim(array, -1, None, axis=axis)
    shape = (*array.shape[:axis], extra, *array.shape[axis + 1 :])
    filler = jnp.zeros(shape, array.dtype) if zeros else jnp.broadcast_to(last, shape)
    return jnp.concatenate([array, filler], axis)


def by_row(values: Array, like: Array) -> Array:
    """Shape one value a row so that it broadcasts against the rows of `like`."""
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))


def as_columns(values: Array) -> Array:
    """`(n,)` as `(n, 1)`, and `(n, ...)` with the trailing axes flattened."""
    return values.reshape(len(values), -1)


def safe_divide(numerator: ArrayLike, denominator: ArrayLike) -> Array:
    """The quotient, with value and gradient zero where the denominator is zero."""
    zero = jnp.asarray(denominator) == 0
    return jnp.where(zero, 0, numerator / jnp.where(zero, 1, denominator))


def safe_sqrt(x: Array) -> Array:
    """The root of `max(x, 0)`, with all derivatives zero at zero. NaN stays NaN."""
    zero = x <= 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, x)))


def or_ones(weights: Array | None, n: int) -> Array:
    return jnp.ones(n, float_dtype()) if weights is None else weights


def weighted_mean(values: Array, weights: Array) -> Array:
    """The mean over rows; zero if no row has weight."""
    return safe_divide(jnp.sum(by_row(weights, values) * values, axis=0), jnp.sum(weights))


def weighted_variance(values: Array, weights: Array) -> Array:
    # Shifting by a member makes the variance of a constant exactly zero.
    shifted = values - values[jnp.argmax(weights)]
    return weighted_mean((shifted - weighted_mean(shifted, weights)) ** 2, weights)


def robust_moments(X: Array, weights: Array) -> tuple[Array, Array]:
    """Each column's median, and its deviation with outliers clipped, over rows that have weight."""
    X, weights = jax.lax.stop_gradient((X, weights))
    kept = jnp.broadcast_to(by_row(weights != 0, X), X.shape)

    def quantile(values: Array, counted: Array, fraction: float) -> Array:
        ranks = (fraction * (counted.sum(axis=0) - 1)).astype(int)
        ordered = jnp.sort(jnp.where(counted, values, jnp.inf), axis=0)
        return jnp.take_along_axis(ordered, ranks[None], 0)[0]

    centre = quantile(X, kept, 0.5)
    sizes = jnp.abs(X - centre)
    limit = 3 * quantile(sizes, kept & (sizes > 0), 0.8)
    limit = jnp.where(jnp.isinf(limit), 1, limit)
    return centre, limit * safe_sqrt(weighted_mean(jnp.minimum(sizes / limit, 1) ** 2, weights))


def central_row(X: Array) -> Array:
    """A cheap origin among the rows that an outlier cannot move: the median of five of them."""
    return jax.lax.stop_gradient(jnp.sort(X[np.arange(5) * (len(X) - 1) // 4], axis=0)[2])


def nan_unless(ok: ArrayLike, tree: PyTree) -> PyTree:
    """Turn values and their gradients to NaN unless `ok`. (`where` would leave a gradient of 0.)"""
    return jax.tree.map(lambda leaf: leaf * jnp.where(ok, 1, jnp.nan).astype(leaf.dtype), tree)
