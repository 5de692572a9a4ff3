"""Products with part of a kernel matrix, where the size of that part is known only at run time.

The loops have traced lengths, so nothing here can be differentiated in reverse.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import as_columns, by_row, take
from kerneljax.linalg.platform import tuning
from kerneljax.linalg.sharding import window
from kerneljax.linalg.tiles import Tile, even_size, matvec


def to_front(chosen: Array) -> tuple[Array, Array]:
    """The stable order that puts the chosen rows first, and their number."""
    index = jnp.arange(len(chosen), dtype=jnp.int32)
    before = jnp.cumsum(chosen, dtype=jnp.int32)
    place = jnp.where(chosen, before - 1, before[-1] + index - before)
    return jnp.zeros_like(index).at[place].set(index, unique_indices=True), before[-1]


def blocks(count: Array | int, size: int) -> Array | int:
    """How many blocks of `size` cover `count` rows."""
    return (count + size - 1) // size


def block_of(order: Array, count: Array, j: Array, size: int, v: Array) -> tuple[Array, Array]:
    """Block `j` of the first `count` of `order`, and `v` there. The last row pads it, with zero."""
    place = j * size + jnp.arange(size)
    index = order[jnp.minimum(place, count - 1)]
    return index, jnp.where(by_row(place < count, v), v[index], 0)


def add_product(
    tile: Tile,
    total: Array,
    rows: PyTree,
    span: tuple[Array | int, Array | int],
    columns: PyTree,
    v: Array,
    shape: tuple[int, int] | None = None,
) -> Array:
    """`total + K v` on the rows in `span`, skipping the columns at which `v` is zero.

    `shape` is that of a tile.
    """
    side = tuning().tile
    shape = shape or ((side, tuning().sum_tile) if tuning().is_cpu else (32 * side, side))
    height, width = even_size(len(total), shape[0]), min(shape[1], len(v))
    height = min(height, len(total))

    def add_columns(total: Array, some_columns: PyTree, v: Array) -> Array:
        def add_tile(i: Array, total: Array) -> Array:
            # The last tile is moved back to fit, and leaves alone the rows that it then repeats.
            first = span[0] + i * height
            start = jnp.minimum(first, len(total) - height)
            some_rows, old = window((rows, total), start, height)
            index = by_row(start + jnp.arange(height), old)
            new = old + matvec(tile, some_rows, some_columns, v)
            new = jnp.where((first <= index) & (index < span[1]), new, old)
            return lax.dynamic_update_slice_in_dim(total, new, start, 0)

        if height == len(total) and all(isinstance(end, int) for end in span):
            return total + matvec(tile, rows, some_columns, v)
        return lax.fori_loop(0, blocks(span[1] - span[0], height), add_tile, total)

    if width == len(v):
        return add_columns(total, columns, v)
    order, count = to_front(jnp.any(as_columns(v) != 0, axis=1))

    def add_block(j: Array, total: Array) -> Array:
        index, some = block_of(order, count, j, width, v)
        return add_columns(total, take(columns, index), some)

    return lax.fori_loop(0, blocks(count, width), add_block, total)
