"""Symmetric and triangular matrices stored as their lower tiles, in an array `(P, b, b)`.

Tile `(i, j)`, `j <= i`, is at `i (i + 1) / 2 + j`. Vectors are split to match: `(T, b, t)`.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from kerneljax.linalg.platform import tuning


def tile_side(n: int) -> int:
    """The side, a whole number of panels, that makes the factorisation of `n` rows cheapest."""
    most = next(side for largest, side in tuning().factor_tiles if n <= largest)
    if n <= tuning().whole:
        return n
    step = tuning().panel if tuning().panel < most else 16
    fewest = math.ceil(n / most)
    sides = [math.ceil(n / count / step) * step for count in range(fewest, fewest * 5 // 4 + 1)]
    # Padding costs its cube, and each further tile a little overhead.
    return min(sides, key=lambda side: (math.ceil(n / side) * side) ** 3 * (1 + 32 / side))


def count(tiles: Array) -> int:
    """The number of tiles along a side."""
    return (math.isqrt(8 * len(tiles) + 1) - 1) // 2


def grid(n_tiles: int) -> tuple[np.ndarray, np.ndarray]:
    """The row and the column of each stored tile."""
    rows, columns = np.tril_indices(n_tiles)
    return rows.astype(np.int32), columns.astype(np.int32)


def position(i: Any, j: Any) -> Any:
    return (i * (i + 1) >> 1) + j


def at(array: Array, index: Any) -> Array:
    return jax.lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def put(array: Array, index: Any, value: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)


def get(tiles: Array, i: Any, j: Any) -> Array:
    return at(tiles, position(i, j))


def diagonal(tiles: Array) -> Array:
    """The diagonal, as `(T, b)`."""
    index, within = np.arange(count(tiles)), np.arange(tiles.shape[1])
    return tiles[position(index, index)[:, None], within, within]


def multiplicity(tiles: Array) -> Array:
    """How often each tile occurs in the symmetric matrix, as `(P, 1, 1)`."""
    rows, columns = grid(count(tiles))
    return jnp.asarray(np.where(rows == columns, 1, 2)[:, None, None], tiles.dtype)


def scaled(tiles: Array, factors: Array) -> Array:
    """`D A D`, for the diagonal `factors` of `D` as `(T, b)`."""
    rows, columns = grid(count(tiles))
    return factors[rows][:, :, None] * tiles * factors[columns][:, None, :]


def plus_identity(tiles: Array) -> Array:
    return tiles + (2 - multiplicity(tiles)) * jnp.eye(tiles.shape[1], dtype=tiles.dtype)


def lower_matvec(tiles: Array, v: Array) -> Array:
    rows, columns = grid(count(tiles))
    products = jnp.einsum("pij,pjt->pit", tiles, v[columns], precision="highest")
    return jnp.zeros_like(v).at[rows].add(products)


def upper_matvec(tiles: Array, v: Array, shares: Any = 1) -> Array:
    """The product with the transpose, in which each tile counts by its entry of `shares`."""
    rows, columns = grid(count(tiles))
    products = jnp.einsum("pij,pit->pjt", tiles, shares * v[rows], precision="highest")
    return jnp.zeros_like(v).at[columns].add(products)


def symmetric_matvec(tiles: Array, v: Array) -> Array:
    return lower_matvec(tiles, v) + upper_matvec(tiles, v, multiplicity(tiles) - 1)


def to_dense(tiles: Array, *, symmetric: bool) -> Array:
    T, b = count(tiles), tiles.shape[1]
    i, j = np.indices((T, T))
    blocks = tiles[position(np.maximum(i, j), np.minimum(i, j))]
    blocks = jnp.where((i >= j)[..., None, None], blocks, blocks.mT if symmetric else 0)
    return blocks.transpose(0, 2, 1, 3).reshape(T * b, T * b)


def from_dense(matrix: Array, side: int) -> Array:
    T = len(matrix) // side
    return matrix.reshape(T, side, T, side).transpose(0, 2, 1, 3)[grid(T)]
