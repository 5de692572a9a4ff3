"""Adding a row and a column to a factorised matrix, in O(n^2)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kerneljax.core.arrays import padded
from kerneljax.linalg import packed
from kerneljax.linalg.products import dot
from kerneljax.linalg.triangle import Triangle, invert_tile


def with_room_for(factor: Triangle, n: int) -> Triangle:
    """The factor of the same matrix, continued by the identity to at least `n` rows."""
    size = len(factor.inverses) * factor.side
    if n <= size:
        return factor
    side = packed.tile_side(n)
    extra = n + -n % side - size
    dense = jnp.pad(packed.to_dense(factor.tiles, symmetric=False), (0, extra))
    tiles = packed.from_dense(dense + jnp.diag(jnp.arange(size + extra) >= size), side)
    index = jnp.arange(packed.count(tiles))
    corners = jax.lax.stop_gradient(tiles[packed.position(index, index)])
    return Triangle(tiles, jax.lax.map(invert_tile, corners))


def with_row(factor: Triangle, j: Array, row: Array) -> Triangle:
    """The factor with `row` as its row `j`, from which on it must be the identity."""
    T, side = len(factor.inverses), factor.side
    i, within, columns = j // side, j % side, jnp.arange(T)
    parts = padded(row, T * side, zeros=True).reshape(T, side)
    places = jnp.where(columns <= i, packed.position(i, columns), len(factor.tiles))
    tiles = factor.tiles.at[places, within].set(parts, mode="drop")
    own, unit = jax.lax.stop_gradient(parts[i]), jnp.arange(side) == within
    inverse_row = (unit - dot(own * ~unit, factor.inverses[i])) / own[within]
    return Triangle(tiles, factor.inverses.at[i, within].set(inverse_row))
