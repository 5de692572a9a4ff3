"""Matrices that are stored whole, filled in place so that no second copy is needed.

Tiles are recomputed for the gradient. The last along each axis overlaps the one before it.
"""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import float_dtype, is_float, n_rows, take
from kerneljax.core.functions import has_padding
from kerneljax.linalg.platform import tuning
from kerneljax.linalg.sharding import devices_of, window
from kerneljax.linalg.tiles import Tile, even_size, map_rows, recomputed


def matrix_of(tile: Tile, rows: PyTree, columns: PyTree | None = None) -> Array:
    """All the tiles. With no `columns`, those of `rows` with themselves, made exactly symmetric."""
    is_square, columns = columns is None, rows if columns is None else columns
    shape, side = (n_rows(rows), n_rows(columns)), tuning().sum_tile
    if _is_one_tile(rows, columns) or devices_of((rows, columns)):
        K = tile(rows, columns, same=is_square)
        return K / 2 + K.T / 2 if is_square else K  # a matrix product is symmetric only to rounding
    height, width = (even_size(n, max(side, side * side // m)) for n, m in (shape, shape[::-1]))

    def part(i: Array, j: Array) -> Array:
        return tile(window(rows, i, height), window(columns, j, width), same=is_square and i == j)

    return _filled(part, shape, (height, width), is_square)


def cross_matrix(tile: Tile, rows: PyTree, columns: PyTree) -> Array:
    """`matrix_of`, for a `tile` that is a pytree. Unless differentiated, it is quicker whole."""
    if _is_one_tile(rows, columns):
        return tile(rows, columns)
    return _whole(tile, rows, columns)


def _is_one_tile(rows: PyTree, columns: PyTree) -> bool:
    """Encoded inputs are matched up for each tile, which is much quicker to do once."""
    return n_rows(rows) * n_rows(columns) <= 4 * tuning().sum_tile ** 2 or has_padding(rows)


@jax.custom_jvp
def _whole(tile: Tile, rows: PyTree, columns: PyTree) -> Array:
    return tile(rows, columns)


@functools.partial(_whole.defjvp, symbolic_zeros=True)
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    moves = jax.tree.map(lambda t: is_float(t) and not isinstance(t, SymbolicZero), tangents)
    moving, rest = eqx.partition(primals, moves)
    tiled = lambda moving: matrix_of(*eqx.combine(moving, rest))  # noqa: E731
    return jax.jvp(tiled, (moving,), (eqx.filter(tangents, moves),))


def rows_of(function: Callable[[PyTree], Array], rows: PyTree, most: int) -> Array:
    """`map_rows`, for a function whose result is a wide matrix."""
    if (n := n_rows(rows)) <= most or devices_of(rows):
        return map_rows(function, rows, most)
    height = even_size(n, most)
    width = jax.eval_shape(function, take(rows, slice(height))).shape[1]
    return _filled(lambda i, _: function(window(rows, i, height)), (n, width), (height, width))


def _filled(
    part: Callable[[Array, Array], Array],
    shape: tuple[int, int],
    sides: tuple[int, int],
    is_symmetric: bool = False,
) -> Array:
    """The matrix whose tile at row `i` and column `j` is `part(i, j)`."""
    corners = np.mgrid[: shape[0] : sides[0], : shape[1] : sides[1]].reshape(2, -1).T
    corners = corners[corners[:, 0] <= corners[:, 1]] if is_symmetric else corners

    @recomputed
    def new_entries(corner: Array, start: Array) -> Array:
        down, across = (start[axis] + jnp.arange(sides[axis]) >= corner[axis] for axis in (0, 1))
        share = jnp.where(is_symmetric and corner[0] == corner[1], 0.5, 1)
        return jnp.where(down[:, None] & across, share * part(*start), 0)

    def fill(matrix: Array, corner: Array) -> tuple[Array, None]:
        start = jnp.minimum(corner, np.subtract(shape, sides))
        entries = new_entries(corner, start)
        matrix = _add_at(matrix, start, entries)
        return _add_at(matrix, start[::-1], entries.T) if is_symmetric else matrix, None

    return jax.lax.scan(fill, jnp.zeros(shape, float_dtype()), jnp.asarray(corners))[0]


def _add_at(matrix: Array, start: Array, entries: Array) -> Array:
    """The gradient of overwriting them instead would copy the matrix for each tile."""
    axes = jax.lax.ScatterDimensionNumbers((0, 1), (), (0, 1))
    entries = entries.astype(matrix.dtype)
    return jax.lax.scatter_add(matrix, start, entries, axes, mode="promise_in_bounds")
