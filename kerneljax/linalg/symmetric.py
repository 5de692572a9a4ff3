"""Repeated products with a symmetric matrix, of which only the lower tiles are computed."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import dot, inner, n_rows, take
from kerneljax.linalg import packed
from kerneljax.linalg.platform import tuning
from kerneljax.linalg.tiles import Tile, even_size, join, split


def lower_tiles(tile: Tile, points: PyTree) -> Array:
    """The matrix in the layout of `packed`."""
    count, at = _tiling(tile, points)
    return jax.lax.map(lambda index: at(*index), packed.grid(count))


def product(tile: Tile, points: PyTree, stored: Array | None, V: Array) -> Array:
    """The matrix times `(n, t)`, from its `lower_tiles` if they are `stored`. Not for gradients."""
    count, at = _tiling(tile, points)
    # With the vectors as rows, neither product of a tile has its first factor transposed.
    blocks = split(V, _side(points), zeros=True).mT

    def add(total: Array, index: tuple[Array, Array]) -> tuple[Array, None]:
        i, j = index
        K = at(i, j) if stored is None else packed.get(stored, i, j)
        total = total.at[i].add(inner(blocks[j], K))
        return total.at[j].add(dot(blocks[i] * (i != j), K)), None

    return join(jax.lax.scan(add, jnp.zeros_like(blocks), packed.grid(count))[0].mT, len(V))


def _side(points: PyTree) -> int:
    return even_size(n_rows(points), tuning().sum_tile)


def _tiling(tile: Tile, points: PyTree) -> tuple[int, Callable[[Array, Array], Array]]:
    blocks = split(points, _side(points))
    return n_rows(blocks), lambda i, j: tile(take(blocks, i), take(blocks, j), same=i == j)
