"""Sweeps over the tiles of a matrix that is never stored.

`rows` and `columns` are pytrees with a leading axis, and `tile(some_rows, some_columns)` is a
block of the matrix; the keyword `same=True` tells it that the two are the same points. Tiles
are recomputed for the gradient, so memory stays linear in both.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import dot, is_float, n_rows, take
from kerneljax.linalg.platform import tuning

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
        if extra := -len(leaf) % size:
            shape = (extra, *leaf.shape[1:])
            filler = jnp.zeros(shape, leaf.dtype) if zeros else jnp.broadcast_to(leaf[-1:], shape)
            leaf = jnp.concatenate([leaf, filler])
        return leaf.reshape(len(leaf) // size, size, *leaf.shape[1:])

    return jax.tree.map(split_leaf, tree)


def join(tree: PyTree, n: int) -> PyTree:
    """The inverse of `split`."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])[:n], tree)


def _recomputed(function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.checkpoint(function, prevent_cse=False)  # pyright: ignore


def map_rows(function: Callable[[PyTree], PyTree], rows: PyTree, most: int) -> PyTree:
    """`function(rows)`, for a function that treats each row alone, `most` rows at a time."""
    n = n_rows(rows)
    if n <= most:
        return function(rows)
    return join(jax.lax.map(_recomputed(function), split(rows, even_size(n, most))), n)


def sum_rows(
    function: Callable[[PyTree, PyTree], PyTree], rows: PyTree, weights: PyTree, most: int
) -> PyTree:
    """The sum of `function(rows, weights)` over blocks of rows. Zero weights must add nothing."""
    n = n_rows(rows)
    if n <= most:
        return function(rows, weights)
    size = even_size(n, most)
    blocks = split(rows, size), split(weights, size, zeros=True)
    function = _recomputed(function)
    shapes = jax.eval_shape(lambda blocks: function(*take(blocks, 0)), blocks)

    def add(total: PyTree, block: PyTree) -> tuple[PyTree, None]:
        return jax.tree.map(jnp.add, total, function(*block)), None

    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), blocks)[0]


def matvec(tile: Tile, rows: PyTree, columns: PyTree, v: Array) -> Array:
    """The matrix times `v`, which is `(m,)` or `(m, t)`."""
    side = tuning().tile
    # A thin matrix gets long tiles, of the same area.
    height = max(side, side * side // max(n_rows(columns), 64))
    width = max(side, side * side // max(n_rows(rows), 64))

    def band(some_rows: PyTree) -> Array:
        return sum_rows(lambda block, v: dot(tile(some_rows, block), v), columns, v, width)

    return map_rows(band, rows, height)


# term(parameters, rows, row_weights, columns, column_weights, same) -> scalar
Term = Callable[[PyTree, PyTree, PyTree, PyTree, PyTree, Any], Array]
Side = tuple[PyTree, PyTree]


def tile_sum(term: Term, parameters: PyTree, rows: Side, columns: Side | None = None) -> Array:
    """The sum of `term` over all tiles.

    `rows` and `columns` are points with their weights. With no `columns` the matrix is symmetric,
    and only its upper tiles are visited. The gradient is accumulated in the sweep that computes
    the value, so each tile is evaluated once; for that, `term` must close over no traced value.
    """
    sides = [rows] if columns is None else [rows, columns]
    most = tuning().sum_tile
    if all(n_rows(side) <= most for side in sides):
        return term(parameters, *rows, *sides[-1], columns is None)
    blocks = []
    for points, weights in sides:
        size = even_size(n_rows(points), most)
        blocks.append((split(points, size), split(weights, size, zeros=True)))

    @jax.custom_jvp
    def total(arguments: PyTree) -> Array:
        return _sweep(term, arguments, jax.tree.map(lambda _: False, arguments))[0]

    def total_jvp(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
        moves = jax.tree.map(lambda t: is_float(t) and not isinstance(t, SymbolicZero), tangents[0])
        value, gradients = _sweep(term, primals[0], moves)
        changes = jax.tree.map(lambda g, t: jnp.sum(g * t), gradients, _only(moves, tangents[0]))
        return value, sum(jax.tree.leaves(changes), jnp.zeros_like(value))

    total.defjvp(total_jvp, symbolic_zeros=True)
    return total((parameters, blocks))


def _only(chosen: PyTree, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda keep, leaf: leaf if keep else None, chosen, tree)


def _sweep(term: Term, arguments: PyTree, moves: PyTree) -> tuple[Array, PyTree]:
    """The sum of `term`, and its gradient in the leaves that `moves` marks."""
    parameters, blocks = arguments
    is_symmetric = len(blocks) == 1
    grid = np.indices((n_rows(blocks[0]), n_rows(blocks[-1])), np.int32).reshape(2, -1).T
    grid = grid[grid[:, 0] <= grid[:, 1]] if is_symmetric else grid
    local_moves = (moves[0], moves[1][0], moves[1][-1])

    @_recomputed
    def visit(i: Array, j: Array) -> PyTree:
        local = (parameters, take(blocks[0], i), take(blocks[-1], j))

        def value(moving: PyTree) -> Array:
            own, row, column = jax.tree.map(lambda a, b: a if b is None else b, local, moving)
            if is_symmetric:
                return jnp.where(i == j, 1, 2) * term(own, *row, *column, i == j)
            return term(own, *row, *column, False)

        return jax.value_and_grad(value)(_only(local_moves, local))

    def step(gradients: PyTree, index: Array) -> tuple[PyTree, Array]:
        i, j = index
        value, (own, row, column) = visit(i, j)
        sides = list(gradients[1])
        sides[0] = jax.tree.map(lambda total, g: total.at[i].add(g), sides[0], row)
        sides[-1] = jax.tree.map(lambda total, g: total.at[j].add(g), sides[-1], column)
        return (jax.tree.map(jnp.add, gradients[0], own), sides), value

    zeros = jax.tree.map(jnp.zeros_like, _only(moves, arguments))
    gradients, values = jax.lax.scan(step, zeros, grid)
    # One sum at the end is pairwise, where a running total would lose digits in float32.
    return values.sum(), gradients
