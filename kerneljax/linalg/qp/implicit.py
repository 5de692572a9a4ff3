"""The bias of a solution, and the derivatives of both through the KKT conditions.

Nearby, weights at a bound follow it, and free ones keep their residuals equal to the bias. That
is one linear system in the free weights and the bias, solved by CG on the free rows alone.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from kerneljax.core.arrays import (
    as_columns,
    by_row,
    epsilon,
    is_single,
    nan_unless,
    safe_divide,
    take,
    weighted_mean,
)
from kerneljax.core.rules import with_its_rule
from kerneljax.linalg import tiles
from kerneljax.linalg.jitter import jittered_cholesky
from kerneljax.linalg.platform import tuning
from kerneljax.linalg.products import dot
from kerneljax.linalg.qp.problem import Dual, centred, is_free, mean_among, midpoint, slopes
from kerneljax.linalg.qp.sparse import add_product, to_front


class _Pattern(NamedTuple):
    """What stays as it is nearby. The bias is the mean of the slopes that `anchors` marks."""

    free: Array
    at_upper: Array
    at_lower: Array
    signs: Array
    anchors: Array


@jax.custom_jvp
def is_differentiated(dual: Dual) -> Array:
    """One while a derivative in `dual` is being taken, and else zero."""
    return jnp.zeros((), dual.targets.dtype)


@is_differentiated.defjvp
def _(primals: tuple, _: tuple) -> tuple[Array, Array]:
    zero = jnp.zeros((), primals[0].targets.dtype)
    return zero + 1, zero


def with_derivatives(dual: Dual, w: Array, residual: Array) -> tuple[Array, Array]:
    """The optimal `w` and its bias, as functions of `dual`."""
    fixed = lax.stop_gradient(dual)
    free = is_free(fixed, w)
    up, down = slopes(w, residual, fixed.lower, fixed.upper, fixed.epsilon)
    # With no free weight the bias may lie anywhere in an interval; LIBSVM takes its middle.
    index = jnp.arange(w.shape[-1])
    top, bottom = (
        (index == jnp.argmax(side, -1, keepdims=True)) & (side > -jnp.inf) for side in (up, -down)
    )
    has_free = free.any(-1, keepdims=True)
    anchors = jnp.where(has_free, free, top | bottom)
    middle = midpoint(up.max(-1, keepdims=True), down.min(-1, keepdims=True))
    bias = jnp.where(has_free, mean_among(up, free), middle)
    signs = jnp.where(w == 0, 1 * top - bottom, jnp.sign(w))

    # A box of no width, as for a sample weight of zero, opens towards the side that is violated.
    pull, tube = residual - bias, 0 if fixed.epsilon is None else fixed.epsilon
    is_open = fixed.lower < fixed.upper
    at_upper = jnp.where(is_open, w >= fixed.upper, pull > tube)
    at_lower = jnp.where(is_open, w <= fixed.lower, pull < -tube)
    w, bias = _optimum(dual, w, bias, _Pattern(free, at_upper, at_lower, signs, anchors))
    return w, bias[..., 0]


@jax.custom_jvp
def _optimum(dual: Dual, w: Array, bias: Array, pattern: _Pattern) -> tuple[Array, Array]:
    return w, bias


@_optimum.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    dual, _, _, pattern = primals
    w, bias = with_its_rule(_optimum, *primals)
    free, has_free = pattern.free, pattern.free.any(-1, keepdims=True)

    def conditions(dual: Dual) -> tuple[Array, Array, Array]:
        moved = jnp.where(pattern.at_upper, dual.upper, jnp.where(pattern.at_lower, dual.lower, 0))
        moved = jnp.where(free, w, moved)
        slope = dual.targets - tiles.matvec(dual.tile, dual.points, dual.points, moved)
        slope -= 0 if dual.epsilon is None else dual.epsilon * pattern.signs
        missing = (0 if dual.total is None else dual.total) - moved.sum(-1, keepdims=True)
        last = jnp.where(has_free, missing, mean_among(slope, pattern.anchors))
        return moved, jnp.where(free, slope, 0), last

    def bordered(z: tuple[Array, Array]) -> tuple[Array, Array]:
        u = jnp.where(free, z[0], 0)
        slope = tiles.matvec(dual.tile, dual.points, dual.points, u) + z[1]
        return jnp.where(free, slope, z[0]), jnp.where(has_free, u.sum(-1, keepdims=True), z[1])

    def solve(_: object, z: tuple[Array, Array]) -> tuple[Array, Array]:
        u, shift = _solve_bordered(lax.stop_gradient(dual), free, *z)
        return jnp.where(free, u, z[0]), jnp.where(has_free, shift, z[1])

    d_bound, *changes = jax.jvp(conditions, (dual,), tangents[:1])[1]
    solution: Any = lax.custom_linear_solve(bordered, tuple(changes), solve, symmetric=True)
    d_free, d_bias = solution
    return (w, bias), (d_bound + d_free, d_bias)


def _solve_bordered(dual: Dual, free: Array, rhs: Array, total: Array) -> tuple[Array, Array]:
    """`u` and `b` with `K u + b = rhs` and `sum(u) = total` on the free weights; NaN on failure.

    This is CG within the constraint. The first tile of free rows is factorised to precondition it,
    which for most problems is all of them.
    """
    order, count = to_front(as_columns(free).any(axis=1))
    points, diagonal, free, rhs = take((dual.points, dual.diagonal, free, rhs), order)
    total = total if rhs.ndim == 1 else total[order]
    n, m = len(rhs), min(len(rhs), tuning().sum_tile)
    size = jnp.max(jnp.abs(jnp.where(free, rhs, 0))) + jnp.max(jnp.abs(total))
    rhs, total = safe_divide(jnp.where(free, rhs, 0), size), safe_divide(total, size)

    live, first = jnp.arange(n) < count, take(points, slice(m))
    scale = weighted_mean(jnp.abs(diagonal), live)
    scale = jnp.where(scale > 0, scale, 1)
    K = dual.tile(first, first, same=True)
    # A constant changes nothing within one sum, and lifts the null space that the bias covers.
    lifted = jnp.where(live[:m, None] & live[:m], K + scale * (rhs.ndim == 1), scale * jnp.eye(m))
    root, info = jittered_cholesky(lifted / scale)
    # Free duplicates share their weight in any way, so the system needs a ridge.
    least = epsilon() * jnp.where(count > m, 10, 0.1)
    ridge = scale * jnp.maximum(least, jnp.where(info.ok, info.jitter, 0))  # pyright: ignore

    def product(v: Array) -> Array:
        if m == n:
            return jnp.where(free, dot(K, v) + ridge * v, 0)
        return jnp.where(free, add_product(dual.tile, ridge * v, points, (0, count), points, v), 0)

    def precondition(r: Array) -> Array:
        rest = r / by_row(jnp.maximum(diagonal, 1e-6 * scale), r)
        if r.ndim == 2:  # each output has its own free rows, so no one factor serves
            return centred(rest, free)
        head = jax.scipy.linalg.cho_solve((root, True), r[:m] / scale)
        return centred(rest.at[:m].set(jnp.where(info.ok, head, rest[:m])), free)

    def goes_on(state: tuple) -> Array:
        *_, error, steps = state
        return (error > tol) & (steps < 100 + 10 * jnp.sum(free))

    def step(state: tuple) -> tuple:
        u, residual, direction, previous, _, steps = state
        z = precondition(centred(residual, free))
        energy = jnp.sum(z * centred(residual, free))
        direction = z + safe_divide(energy, previous) * direction
        change = product(direction)
        length = safe_divide(energy, jnp.sum(direction * change))
        residual -= length * change
        error = jnp.max(jnp.abs(centred(residual, free)))
        return u + length * direction, residual, direction, energy, error, steps + 1

    u = safe_divide(total * free, free.sum(-1, keepdims=True))
    residual = rhs - product(u)
    tol = (1e-5 if is_single() else 1e-11) * jnp.max(jnp.abs(residual))
    state = u, residual, jnp.zeros_like(u), 0 * tol, jnp.max(jnp.abs(centred(residual, free))), 0
    u, residual, *_, error, _ = lax.while_loop(goes_on, step, state)
    u, shift = nan_unless(error <= 100 * tol, (size * u, size * mean_among(residual, free)))
    restore = lambda v: jnp.zeros_like(v).at[order].set(v)  # noqa: E731
    return restore(u), shift if u.ndim == 1 else restore(shift)
