"""Recent rows of the kernel matrix, for problems that come back to the same rows many times."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from kerneljax.core.arrays import take
from kerneljax.linalg.products import dot
from kerneljax.linalg.qp.problem import Dual
from kerneljax.linalg.qp.sparse import block_of, blocks, to_front
from kerneljax.linalg.sharding import window
from kerneljax.linalg.tiles import even_size

# The stored rows that one fused pass adds up.
_ROWS_A_PASS = 8


class Cache(NamedTuple):
    """A ring of rows. `stamps` has, for each point, how many had been written before its own."""

    rows: Array
    stamps: Array
    written: Array

    @classmethod
    def empty(cls, slots: int, like: Array) -> "Cache":
        stamps = jnp.full(len(like), -slots - 1, jnp.int32)
        return cls(jnp.zeros((slots, len(like)), like.dtype), stamps, jnp.zeros((), jnp.int32))


def add_cached_product(
    dual: Dual, cache: Cache, total: Array, chosen: Array, v: Array, shape: tuple[int, int]
) -> tuple[Array, Cache]:
    """`total + K[:, chosen] v`, and the cache with those rows in it.

    `shape` is that of a tile, whose width must divide the number of slots.
    """
    (slots, n), width = cache.rows.shape, shape[1]
    height = min(even_size(n, shape[0]), n)
    is_stored = cache.stamps[chosen] >= cache.written - slots
    hits, misses = (to_front((v != 0) & side) for side in (is_stored, ~is_stored))

    def add_stored(j: Array, total: Array) -> Array:
        index, some = block_of(*hits, j, _ROWS_A_PASS, v)
        places = cache.stamps[chosen[index]] % slots
        return total + sum(some[i] * cache.rows[places[i]] for i in range(_ROWS_A_PASS))

    def add_new(j: Array, state: tuple[Array, Cache]) -> tuple[Array, Cache]:
        total, (rows, stamps, written) = state
        index, some = block_of(*misses, j, width, v)
        points = take(dual.points, chosen[index])

        def add_tile(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            # The last tile is moved back to fit, and writes again what it repeats.
            start = jnp.minimum(i * height, n - height)
            others = window(dual.points, start, height)
            K = dual.tile(points, others)
            return (
                lax.dynamic_update_slice(state[0], dot(some, K), (start,)),
                lax.dynamic_update_slice(
                    state[1], K, ((written % slots).astype(start.dtype), start)
                ),
            )

        product, rows = lax.fori_loop(0, blocks(n, height), add_tile, (jnp.zeros_like(total), rows))
        stamps = stamps.at[chosen[index]].set(written + jnp.arange(width, dtype=jnp.int32))
        return total + product, Cache(rows, stamps, written + width)

    total = lax.fori_loop(0, blocks(hits[1], _ROWS_A_PASS), add_stored, total)
    # Tying the two in order lets the new rows be written in place.
    total, cache = lax.optimization_barrier((total, cache))
    return lax.fori_loop(0, blocks(misses[1], width), add_new, (total, cache))
