"""The dual problem, and its optimality conditions."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import take
from kerneljax.linalg.tiles import Tile


class Dual(NamedTuple):
    """Minimise `w.K w / 2 - targets.w + epsilon |w|_1` for `lower <= w <= upper`, `sum(w) = total`.

    `w` is `(n,)`, or `(n, t)` with one sum for each row. The box holds zero, and may be infinite,
    which `is_unbounded` then says.
    `tile` is a pytree, such as a `jax.tree_util.Partial`, so that it can be differentiated.
    `unit` is the size of the outputs `K w`, against which their rounding is judged.
    """

    tile: Tile
    points: PyTree
    diagonal: Array
    targets: Array
    lower: Array
    upper: Array
    unit: Array | float
    epsilon: Array | None = None
    total: Array | None = None
    is_unbounded: Array | bool = False


def without_bias(dual: Dual) -> Dual:
    """The problem with no equality, for a finite box and an `epsilon`. It has two more weights.

    Their kernel is zero, and they take up the sum at no cost, which holds the bias at zero.
    """
    n, room = len(dual.targets), 2 * jnp.sum(dual.upper - dual.lower)
    points = take(dual.points, np.r_[:n, 0, 0]), (jnp.arange(n + 2) < n).astype(room.dtype)
    return dual._replace(
        tile=Partial(_switched, dual.tile),
        points=points,
        diagonal=jnp.pad(dual.diagonal, (0, 2)),
        targets=jnp.append(dual.targets, jnp.array([1, -1]) * dual.epsilon),  # pyright: ignore
        lower=jnp.append(dual.lower, jnp.array([0, -1]) * room),
        upper=jnp.append(dual.upper, jnp.array([1, 0]) * room),
    )


def balanced(w: Array) -> Array:
    """Weights with the two that `without_bias` adds."""
    return jnp.append(w, jnp.stack([jnp.maximum(-w.sum(), 0), jnp.minimum(-w.sum(), 0)]))


def _switched(tile: Tile, a: PyTree, b: PyTree, same: Array | bool = False) -> Array:
    return a[1][:, None] * tile(a[0], b[0], same=same) * b[1]


def slopes(
    w: Array, residual: Array, lower: Array, upper: Array, epsilon: Array | None = None
) -> tuple[Array, Array]:
    """What raising each weight would gain, and what lowering it would lose; infinite at a bound.

    `residual` is `targets - K w`. At the optimum the bias lies above all the first and below all
    the second, and LIBSVM's gap is the amount by which they overlap.
    """
    up = down = residual
    if epsilon is not None:
        up = residual - jnp.where(w < 0, -epsilon, epsilon)
        down = residual - jnp.where(w > 0, epsilon, -epsilon)
    return jnp.where(w < upper, up, -jnp.inf), jnp.where(w > lower, down, jnp.inf)


def midpoint(top: Array, bottom: Array) -> Array:
    """The middle of two slopes; the finite one if there is only one, and else zero."""
    has_top, has_bottom = top > -jnp.inf, bottom < jnp.inf
    both = jnp.where(has_top, top, 0) + jnp.where(has_bottom, bottom, 0)
    return jnp.where(has_top & has_bottom, both / 2, both)


def is_free(dual: Dual, w: Array) -> Array:
    """Which weights are at no bound and no kink."""
    inside = (dual.lower < w) & (w < dual.upper)
    return inside if dual.epsilon is None else inside & (w != 0)


def mean_among(values: Array, among: Array) -> Array:
    """The mean of the marked entries on the last axis, which is kept; zero if there are none."""
    total, count = jnp.stack([jnp.where(among, values, 0), among]).sum(-1, keepdims=True)
    return total / jnp.maximum(count, 1)


def centred(values: Array, among: Array) -> Array:
    """The nearest move of the marked weights alone that keeps the sums."""
    return jnp.where(among, values - mean_among(values, among), 0)


def feasible(dual: Dual, start: Array) -> Array:
    """A point near `start` that meets the constraints. It moves few weights, to keep the zeros."""
    w = jnp.clip(start, dual.lower, dual.upper)
    missing = (0 if dual.total is None else dual.total) - w.sum(-1, keepdims=True)
    above = jnp.maximum(-w, 0) if dual.total is None else dual.upper - w
    room = jnp.where(missing > 0, above, jnp.maximum(w, 0))
    moved = jnp.clip(jnp.abs(missing) - (jnp.cumsum(room, -1) - room), 0, room)
    return jnp.clip(w + jnp.sign(missing) * moved, dual.lower, dual.upper)
