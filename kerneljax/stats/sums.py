"""Sums of a kernel over pairs of points, with or without the pairs of a point with itself.

A function of `(parameters, a, u, b, v, same)` is a term for `tile_sum`. It gives the part of a sum
that comes from one tile: the points `a`, with weights `u`, against the points `b`, with weights
`v`. `same` says that `a` is `b`, so that the tile's diagonal pairs each point with itself.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from kerneljax.core.mesh import Axes
from kerneljax.kernels.base import Kernel
from kerneljax.kernels.pairs import Points
from kerneljax.linalg import tiles
from kerneljax.linalg.products import dot
from kerneljax.linalg.ring import tile_sum
from kerneljax.linalg.sharding import devices_of


def off_diagonal(K: Array, same: Any) -> Array:
    """A tile with zeros for the pairs of a point with itself."""
    return K if same is False else jnp.where(jnp.eye(*K.shape[-2:], dtype=bool) & same, 0, K)


def distinct_form(u: Array, K: Array, v: Array, same: Any) -> Array:
    """`u^T K v` over the distinct pairs of a tile."""
    return dot(u, dot(off_diagonal(K, same), v))


def distinct_sum(
    shifted: tuple[Kernel, Any], a: Points, u: Array, b: Points, v: Array, same: Any
) -> Array:
    """A term: the sum of `u_i v_j (k(a_i, b_j) - shift)` over distinct points."""
    kernel, shift = shifted
    return distinct_form(u, kernel.tile(a, b, same) - shift, v, same)


def distinct_shares(shares: Array) -> Array:
    """Each point's share of the distinct pairs, `s (1 - s)`, accurate even if one `s` is near 1."""
    is_major = shares > 0.75
    return shares * jnp.where(is_major, jnp.sum(shares * ~is_major), 1 - shares)


def mean_within(
    kernel: Kernel, shift: Any, points: Points, shares: Array, unbiased: bool, axes: Axes = ()
) -> tuple[Array, Array]:
    """The mean of `k - shift` over pairs (distinct if `unbiased`), and that of `k(x, x)`."""
    distinct = tile_sum(distinct_sum, (kernel, shift), (points, shares), axes=axes)
    diagonal = kernel.diagonal(points)
    own = jnp.sum(shares * diagonal)
    if not unbiased:
        return distinct + jnp.sum(shares**2 * (diagonal - shift)), own
    # The last term keeps the MMD blind to a shift of the features. It is zero if the weights
    # are equal or the kernel is stationary.
    paired_shares, squares = distinct_shares(shares), shares**2
    excess = squares - squares.sum() * paired_shares / paired_shares.sum()
    return distinct / paired_shares.sum() + jnp.sum(excess * (diagonal - diagonal[0])), own


def row_sums(
    kernel: Kernel, points: Points, weights: Array, *, distinct: bool, axes: Axes = ()
) -> Array:
    """`K @ weights`, without each point's own term if `distinct`."""

    # Subtracting the diagonal afterwards would leave its rounding, which can exceed all the rest.
    def without_own(rows: tuple[Points, Array], columns: tuple[Points, Array]) -> Array:
        (a, i), (b, j) = rows, columns
        return jnp.where(i[:, None] == j, 0, kernel.tile(a, b))

    rows = (points, jnp.arange(len(weights))) if distinct else points
    product = functools.partial(tiles.matvec, without_own if distinct else kernel.tile)
    if devices := devices_of(rows, axes):
        return devices.matvec(product, rows, (rows, weights))
    return product(rows, rows, weights)
