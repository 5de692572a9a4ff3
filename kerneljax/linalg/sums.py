"""Sums over all tiles of a matrix that is never stored, with the gradient from the same sweep."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import is_float, n_rows, take
from kerneljax.core.mesh import as_varying, varying_axes
from kerneljax.linalg.platform import tuning
from kerneljax.linalg.sharding import Side
from kerneljax.linalg.tiles import even_size, join, recomputed, split

# term(parameters, rows, row_weights, columns, column_weights, same)
Term = Callable[[PyTree, PyTree, PyTree, PyTree, PyTree, Any], Array]
# sweep(arguments, moves) is a value, and its gradient in the leaves that `moves` marks.
Sweep = Callable[[PyTree, PyTree], tuple[Array, PyTree]]


class AtOptimum(NamedTuple):
    """Marks values in which a sum is stationary, so that its gradient need not flow back to them.

    Unlike `stop_gradient`, this leaves second derivatives right.
    """

    value: Array


def tile_sum(term: Term, parameters: PyTree, rows: Side, columns: Side | None = None) -> Array:
    """The sum of a scalar `term` over all tiles.

    With no `columns` the matrix is symmetric, and only its upper tiles are visited. The gradient
    is accumulated in the sweep that computes the value, so each tile is evaluated once; for that,
    `term` must close over no traced value.
    """
    return with_gradient(
        functools.partial(_sweep, term),
        (parameters, _sides(rows, columns)),
    )


def value_only(sweep: Sweep, arguments: PyTree) -> Array:
    return sweep(arguments, jax.tree.map(lambda _: False, arguments))[0]


def with_gradient(sweep: Sweep, arguments: PyTree) -> Array:
    """The value of `sweep`, differentiable by the gradient that it gives."""

    @jax.custom_jvp
    def total(arguments: PyTree) -> Array:
        return value_only(sweep, arguments)

    def total_jvp(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
        moves = jax.tree.map(_moves, tangents[0], is_leaf=lambda t: isinstance(t, AtOptimum))
        value, gradients = sweep(primals[0], moves)
        changes = jax.tree.map(lambda g, t: jnp.sum(g * t), gradients, only(moves, tangents[0]))
        return value, sum(jax.tree.leaves(changes), jnp.zeros_like(value))

    total.defjvp(total_jvp, symbolic_zeros=True)
    # Inside a shard_map, a gradient in what the devices share would be summed over them.
    return total(as_varying(arguments, varying_axes(arguments)))


def tile_sums(term: Term, parameters: PyTree, rows: Side, columns: Side | None = None) -> Array:
    """Like `tile_sum`, for a `term` that is an array."""
    return value_only(functools.partial(_sweep, term), (parameters, _sides(rows, columns)))


def _sides(rows: Side, columns: Side | None) -> list[Side]:
    return [rows] if columns is None else [rows, columns]


def _moves(tangent: Any) -> Any:
    if isinstance(tangent, AtOptimum):
        return AtOptimum(False)  # pyright: ignore
    return is_float(tangent) and not isinstance(tangent, SymbolicZero)


def only(chosen: PyTree, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda keep, leaf: leaf if keep else None, chosen, tree)


def _sweep(term: Term, arguments: PyTree, moves: PyTree) -> tuple[Array, PyTree]:
    is_one_tile = max(map(n_rows, arguments[1])) <= tuning().sum_tile
    return (_whole if is_one_tile else _tiled)(term, arguments, moves)


def _visit(term: Term, local: PyTree, moves: PyTree, same: Any, count: Any) -> PyTree:
    """`count` times the term of `local = (parameters, rows, columns)`, and its gradient."""

    def counted(own: PyTree, rows: Side, columns: Side) -> Array:
        return count * term(own, *rows, *columns, same)

    return value_and_gradient(counted, local, moves)


def value_and_gradient(function: Callable[..., Array], arguments: tuple, moves: tuple) -> tuple:
    """`function(*arguments)`, and its gradient in the leaves that `moves` marks."""

    def value(moving: PyTree) -> Array:
        return function(*jax.tree.map(lambda a, b: a if b is None else b, arguments, moving))

    moving = only(moves, arguments)
    return jax.value_and_grad(value)(moving) if jax.tree.leaves(moving) else (value(moving), moving)


def _whole(term: Term, arguments: PyTree, moves: PyTree) -> tuple[Array, PyTree]:
    parameters, sides = arguments
    is_symmetric = len(sides) == 1
    # In a symmetric matrix, the gradient in the columns repeats that in the rows.
    in_columns = jax.tree.map(lambda _: False, sides[0]) if is_symmetric else moves[1][1]
    local, local_moves = (parameters, sides[0], sides[-1]), (moves[0], moves[1][0], in_columns)
    value, (own, *by_side) = _visit(term, local, local_moves, is_symmetric, 1)
    return value, (own, jax.tree.map(lambda g: (1 + is_symmetric) * g, by_side[: len(sides)]))


def _tiled(term: Term, arguments: PyTree, moves: PyTree) -> tuple[Array, PyTree]:
    parameters, sides = arguments
    is_symmetric, blocks = len(sides) == 1, []
    for points, weights in sides:
        size = even_size(n_rows(points), tuning().sum_tile)
        blocks.append((split(points, size), split(weights, size, zeros=True)))
    grid = np.indices((n_rows(blocks[0]), n_rows(blocks[-1])), np.int32).reshape(2, -1).T
    grid = grid[grid[:, 0] <= grid[:, 1]] if is_symmetric else grid

    @recomputed
    def visit(i: Array, j: Array) -> PyTree:
        local = (parameters, take(blocks[0], i), take(blocks[-1], j))
        local_moves = (moves[0], moves[1][0], moves[1][-1])
        count = 1 + (is_symmetric and i != j)
        return _visit(term, local, local_moves, is_symmetric and i == j, count)

    def step(gradients: PyTree, index: Array) -> tuple[PyTree, Array]:
        i, j = index
        value, (own, row, column) = visit(i, j)
        by_side = list(gradients[1])
        by_side[0] = jax.tree.map(lambda total, g: total.at[i].add(g), by_side[0], row)
        by_side[-1] = jax.tree.map(lambda total, g: total.at[j].add(g), by_side[-1], column)
        return (jax.tree.map(jnp.add, gradients[0], own), by_side), value

    zeros = jax.tree.map(jnp.zeros_like, only(moves, (parameters, blocks)))
    (own, by_side), values = jax.lax.scan(step, zeros, jnp.asarray(grid))
    # One sum at the end is pairwise, where a running total would lose digits in float32.
    return values.sum(axis=0), (own, list(map(join, by_side, map(n_rows, sides), strict=True)))
