"""Distances for users: between two points, and the median over a sample."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from kerneljax.core.arrays import float_dtype, safe_sqrt
from kerneljax.core.inputs import as_rows, check_cast_against, check_same_features
from kerneljax.kernels.pairs import as_vectors
from kerneljax.linalg.distances import difference, squared_distances

# The most rows whose distances are measured.
_SAMPLE = 1000


def squared_distance(x: Any, y: Any) -> Array:
    """$|x - y|^2$ for two points of the same shape.

    >>> float(kj.squared_distance([0, 0], [3, 4]))
    25.0
    """
    # Points from the host are subtracted there, before the cast can round them.
    on_host = not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves((x, y)))
    x, y = (np.asarray(p, np.float64) if on_host else jnp.asarray(p, float_dtype()) for p in (x, y))
    if x.shape != y.shape:
        raise ValueError(f"x has shape {x.shape} but y has shape {y.shape}.")
    return jnp.sum(jnp.asarray(x - y if on_host else difference(x, y), float_dtype()) ** 2)  # pyright: ignore


def distance(x: Any, y: Any) -> Array:
    """$|x - y|$ for two points, with derivatives of zero, rather than NaN, where they coincide.

    >>> float(jax.grad(kj.distance)(1.0, 1.0))
    0.0
    """
    return safe_sqrt(squared_distance(x, y))


def median_distance(
    X: Any, Y: Any = None, *, mask: Any = None, mask_x: Any = None, mask_y: Any = None
) -> Array:
    """The median of the non-zero distances between rows: the usual first guess at a lengthscale.

    With `Y`, the two samples are pooled, and their masks are `mask_x` and `mask_y`, as for `mmd2`.
    Beyond 1,000 rows, 1,000 evenly spread ones are used. It is 1 if all rows are equal, and
    carries no gradient.

    >>> float(kj.median_distance([0, 0, 0, 1, 4]))
    3.0
    """
    if mask is not None and mask_x is not None:
        raise TypeError("mask and mask_x both stand for the mask of X. Pass one of them.")
    if Y is None and mask_y is not None:
        raise TypeError("mask_y was given, but there is no Y.")
    samples = [as_rows(X, mask=mask) if mask_x is None else as_rows(X, "X", mask_x, "mask_x")]
    if Y is not None:
        samples.append(as_rows(Y, "Y", mask_y, "mask_y"))
        check_same_features(samples[1], samples[0].values, "X", samples[0].columns)
    median = _pooled_median([rows.values for rows in samples], [rows.mask for rows in samples])
    for rows in samples:
        check_cast_against(rows, median)
    return median


@jax.jit
def _pooled_median(samples: list[Array], masks: list[Array | None]) -> Array:
    """`median_distance` on checked inputs."""
    X = jnp.concatenate([as_vectors(sample) for sample in samples])
    kept = [jnp.ones(len(x), bool) if m is None else m for x, m in zip(samples, masks, strict=True)]
    return distance_quantiles(X, jnp.concatenate(kept), (0.5,))[0]


def distance_quantiles(
    X: Array, kept: Array, quantiles: tuple[float, ...], most: int = _SAMPLE
) -> Array:
    """Quantiles of the non-zero distances between at most `most` kept rows; 1 if there are none."""
    X = jax.lax.stop_gradient(X)
    if len(X) > most:
        rows, kept = spread_rows(kept, most)
        X = X[rows]
    size = jnp.max(jnp.abs(X - X[0]))  # dividing by it keeps the squares in range
    scale = 1 / jnp.where(size > 0, size, 1)
    r2 = squared_distances(X, X, scale, rough=True, strict=True, same=True)
    counted = (r2 > 0) & kept[:, None] & kept
    values, count = jnp.where(counted, r2, jnp.inf), jnp.sum(counted)

    def quantile(fraction: Array) -> Array:
        # Each distance occurs twice, so the mean of two neighbours in rank is the usual median.
        rank = jnp.ceil(fraction * count)
        low = _smallest(values, rank)
        above = jnp.where(values > low, values, jnp.inf).min()
        high = jnp.where(jnp.sum(values <= low) > rank, low, above)
        return jnp.where(count > 0, size * (jnp.sqrt(low) + jnp.sqrt(high)) / 2, 1 + 0 * size)

    return jax.lax.map(quantile, jnp.array(quantiles))


def spread_rows(kept: Array, size: int) -> tuple[Array, Array]:
    """One row from each of `size` equal runs of the kept rows, and which of these are real."""
    total, index = jnp.sum(kept), np.arange(size)
    # Golden-ratio offsets cannot fall into step with rows that repeat in a cycle.
    within = (index + index * 0.6180339887 % 1) / size
    ranks = jnp.where(total > size, (within * total).astype(int), index)
    rows = jnp.searchsorted(jnp.cumsum(kept), jnp.minimum(ranks, total - 1) + 1)
    return rows, total > index


def _smallest(values: Array, rank: Array) -> Array:
    """The `rank`-th smallest of positive values, by bisection on their bits: faster than a sort.

    Values that are equal in float32 count as equal.
    """
    bits = jax.lax.bitcast_convert_type(values.astype(jnp.float32), jnp.int32)

    def next_bit(step: Array, found: Array) -> Array:
        trial = found | (jnp.ones_like(found) << (30 - step).astype(jnp.int32))
        return jnp.where(jnp.sum(bits < trial, dtype=jnp.int32) < rank, trial, found)

    found = jax.lax.fori_loop(0, 31, next_bit, jnp.zeros((), jnp.int32))
    return jnp.where(bits == found, values, jnp.inf).min()
