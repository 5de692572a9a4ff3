"""Randomly pivoted Cholesky: a low-rank factor of a kernel matrix, from a few of its rows.

Each pivot is drawn in proportion to the variance that those before it leave unexplained. So that
the work is in matrix products, a round draws a pool of candidates by that rule, eliminates one by
one within the pool, and then updates all n columns at once.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import epsilon, take
from kerneljax.linalg.products import dot
from kerneljax.linalg.roots import left_inverse
from kerneljax.linalg.sharding import devices_of
from kerneljax.linalg.tiles import Tile, map_rows

_ROUND, _POOL = 64, 256
# A row that stands alone can be missed by one pool, and is found by the next.
_LEAST_ROUNDS = 8


class LowRank(NamedTuple):
    """`K ≈ factor^T factor`, with equality on the rows `pivots`.

    Attributes:
        factor: `(rank, n)`. Its rows are zero beyond the numerical rank of `K`.
        pivots: `(rank,)`.
        residual: the diagonal of what is left.
    """

    factor: Array
    pivots: Array
    residual: Array


def pivoted_cholesky(
    tile: Tile,
    points: PyTree,
    diagonal: Array,
    mask: Array,
    rank: int,
    key: Array,
    floor: float = 0,
) -> LowRank:
    """O(n rank^2) time and O(n rank) memory. The arguments must carry no gradient.

    A row counts as explained once the share `floor` of its variance is left, or only rounding.
    """
    n, rounds = len(mask), max(math.ceil(rank / _ROUND), min(rank, _LEAST_ROUNDS))
    width, dtype = math.ceil(rank / rounds), diagonal.dtype
    negligible = max(floor, 100 * epsilon()) * diagonal

    def extend(i: Array, state: tuple[LowRank, Array]) -> tuple[LowRank, Array]:
        (factor, pivots, residual), is_free = state
        pool_key, order_key = jax.random.split(jax.random.fold_in(key, i))
        # Once nothing is left to explain, any row that has not been used will do.
        odds = jnp.where(residual > negligible, residual / residual.max(), 0) + 1e-20
        scores = jnp.log(odds).astype("float32") + jax.random.gumbel(pool_key, (n,), "float32")
        pool = jax.lax.top_k(jnp.where(is_free, scores, -jnp.inf), min(n, _POOL))[1]
        chance = jnp.minimum(1, _POOL * odds[pool] / jnp.sum(odds, where=is_free))
        candidates, known = take(points, pool), factor[:, pool]
        block = tile(candidates, candidates, same=True) - dot(known.T, known)
        order, corner = _eliminate(block, chance, negligible[pool], is_free[pool], width, order_key)

        chosen, is_used = pool[order], jnp.diagonal(corner) > 0
        landmarks = take(points, chosen)
        rows = map_rows(lambda some: tile(some, landmarks), points, 2**14).T
        rows = jnp.where(is_used[:, None] & mask, rows - dot(known[:, order].T, factor), 0)
        inverse = left_inverse(corner + jnp.diag(~is_used))
        rows = dot(inverse * is_used[:, None], rows)
        return LowRank(
            jax.lax.dynamic_update_slice_in_dim(factor, rows, i * width, 0),
            jax.lax.dynamic_update_slice_in_dim(pivots, chosen, i * width, 0),
            jnp.maximum(residual - jnp.sum(rows**2, axis=0), 0),
        ), is_free.at[chosen].set(False)

    size = rounds * width
    factor, devices = jnp.zeros((size, n), dtype), devices_of(points)
    factor = factor if devices is None else devices.spread(factor, axis=1)
    empty = LowRank(factor, jnp.zeros(size, "int32"), diagonal * mask)
    factor, pivots, residual = jax.lax.fori_loop(0, rounds, extend, (empty, mask))[0]
    return LowRank(factor[:rank], pivots[:rank], residual + jnp.sum(factor[rank:] ** 2, axis=0))


def _eliminate(
    block: Array, chance: Array, negligible: Array, is_free: Array, width: int, key: Array
) -> tuple[Array, Array]:
    """`width` of the candidates, each of which was drawn with `chance`, and their triangle."""

    def pick(state: tuple[Array, Array, Array], j: Array) -> tuple[tuple, Array]:
        columns, left, is_free = state
        is_useful = is_free & (left > negligible)
        noise = jax.random.gumbel(jax.random.fold_in(key, j), left.shape, "float32")
        scores = jnp.where(is_useful, jnp.log(left / chance) + noise, noise - 1e4)
        # A pivot far below the largest would magnify rounding.
        scores -= 1e3 * (left < 1e-2 * jnp.max(left, where=is_useful, initial=0))
        i = jnp.argmax(jnp.where(is_free, scores, -jnp.inf))
        column = (block[i] - dot(columns[:, i], columns)) * jax.lax.rsqrt(left[i])
        column = jnp.where(is_useful[i], column.at[i].set(jnp.sqrt(left[i])), 0)
        return (columns.at[j].set(column), left - column**2, is_free.at[i].set(False)), i

    start = jnp.zeros((width, len(block)), block.dtype), jnp.diagonal(block), is_free
    (columns, *_), order = jax.lax.scan(pick, start, jnp.arange(width))
    return order, jnp.tril(columns[:, order].T)
