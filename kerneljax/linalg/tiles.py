"""Sweeps over the tiles of a matrix that is never stored.

`rows` and `columns` are pytrees with a leading axis, and `tile(some_rows, some_columns)` is a
block of the matrix; the keyword `same=True` tells it that the two are the same points. Tiles
are recomputed for the gradient, so memory stays linear in both.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import n_rows, padded, take
from kerneljax.linalg.platform import tuning
from kerneljax.linalg.products import dot
from kerneljax.linalg.sharding import devices_of, window

Tile = Callable[..., Array]


def even_size(n: int, most: int) -> int:
    """The tile side, about `most` or less, that covers `n` rows with the least padding."""
    if n <= most:
        return n
    multiple = 16 if most >= 64 else 1
    return math.ceil(n / math.ceil(n / most) / multiple) * multiple


def split(tree: PyTree, size: int, *, zeros: bool = False) -> PyTree:
    """Leaves `(n, ...)` as `(tiles, size, ...)`, padded with zeros or with the last row.

    Points are padded with a real one, at which any kernel is finite, and their weights with zeros.
    """

    def split_leaf(leaf: Array) -> Array:
        leaf = padded(leaf, size, zeros=zeros)
        return leaf.reshape(len(leaf) // size, size, *leaf.shape[1:])

    return jax.tree.map(split_leaf, tree)


def join(tree: PyTree, n: int) -> PyTree:
    """The inverse of `split`."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])[:n], tree)


def recomputed(function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.checkpoint(function, prevent_cse=False)  # pyright: ignore


def map_rows(function: Callable[[PyTree], PyTree], rows: PyTree, most: int) -> PyTree:
    """`function(rows)`, for a function that treats each row alone, `most` rows at a time."""
    if n_rows(rows) > most and (devices := devices_of(rows)):
        return devices.map(lambda own: map_blocks(function, own, most), rows)
    return map_blocks(function, rows, most)


def map_blocks(function: Callable[[PyTree], PyTree], rows: PyTree, most: int) -> PyTree:
    """`map_rows` that leaves the devices to `function`, whose own arrays are the large ones."""
    n = n_rows(rows)
    if n <= most:
        return function(rows)
    return join(jax.lax.map(recomputed(function), split(rows, even_size(n, most))), n)


def sum_rows(
    function: Callable[[PyTree, PyTree], PyTree], rows: PyTree, weights: PyTree, most: int
) -> PyTree:
    """The sum of `function(rows, weights)` over blocks of rows. Zero weights must add nothing."""
    n = n_rows(rows)
    if n <= most:
        return function(rows, weights)
    size = even_size(n, most)
    blocks = split(rows, size), split(weights, size, zeros=True)
    function = recomputed(function)
    shapes = jax.eval_shape(lambda blocks: function(*take(blocks, 0)), blocks)

    def add(total: PyTree, block: PyTree) -> tuple[PyTree, None]:
        return jax.tree.map(jnp.add, total, function(*block)), None

    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), blocks)[0]


def matvec(tile: Tile, rows: PyTree, columns: PyTree, v: Array) -> Array:
    """The matrix times `v`, which is `(m,)` or `(m, t)`."""
    if devices := devices_of((rows, columns, v)):
        return devices.matvec(functools.partial(matvec, tile), rows, (columns, v))
    side = tuning().tile
    # A thin matrix gets long tiles, of the same area.
    height = max(side, side * side // max(n_rows(columns), 64))
    width = max(side, side * side // max(n_rows(rows), 64))

    def band(some_rows: PyTree) -> Array:
        return sum_rows(lambda block, v: dot(tile(some_rows, block), v), columns, v, width)

    if n_rows(rows) > height and n_rows(columns) > 16 * side:
        return _map_windows(band, rows, height)
    return map_blocks(band, rows, height)


def _map_windows(function: Callable[[PyTree], Array], rows: PyTree, most: int) -> Array:
    """`map_rows` with no padded copy of the rows or their gradient: the last block overlaps.

    Each block's gradient is added to that of all rows, so it suits costly blocks only.
    """
    n, size = n_rows(rows), even_size(n_rows(rows), most)
    starts = np.minimum(np.arange(0, n, size), n - size)
    blocks = jax.lax.map(recomputed(lambda start: function(window(rows, start, size))), starts)
    return jnp.concatenate([join(blocks[:-1], n), blocks[-1, len(starts) * size - n :]])
