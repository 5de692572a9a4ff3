"""The outer loop: working sets of the worst violators, among rows that shrink to those in play."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array

from kerneljax.core.arrays import as_columns, by_row, epsilon, is_single, take
from kerneljax.core.failure import Info, Status
from kerneljax.linalg.products import dot
from kerneljax.linalg.qp.cache import Cache, add_cached_product
from kerneljax.linalg.qp.face import finish_if_stuck
from kerneljax.linalg.qp.problem import Dual, is_free, midpoint, slopes
from kerneljax.linalg.qp.sparse import add_product, to_front
from kerneljax.linalg.qp.steps import Block

# The largest estimated rounding of the outputs, relative to their unit, that is still handed out.
# The true error is about three times the estimate among the points, and more far from them.
_TRUSTED_ERROR = 5e-3
# The same for a derivative, which also needs to know which points lie on the margin.
_TRUSTED_FOR_DERIVATIVES = 5e-4
# Under a hard margin, weights this large mean a margin under 1/200 of the points' length.
_RUNAWAY = 1e5


class Plan(NamedTuple):
    """How to solve: the inner method, the limits, and the sizes of a working set and of a tile.

    A gap of `tol` is success. Beyond it, a bounded effort goes into reaching `aim`.
    With `slots`, a cache of that many rows takes over once more than `most_free` weights are free.
    """

    inner: Callable[[Block, Array, Array], Array]
    tol: Array
    aim: Array
    max_steps: Array
    size: int
    tile: tuple[int, int]
    shrinks: bool
    slots: int = 0
    most_free: int | None = None
    needs_convexity: bool = True


class _State(NamedTuple):
    w: Array
    residual: Array
    steps: Array
    extra_steps: Array
    is_convex: Array


class _Verdict(NamedTuple):
    """Each weight's violations on either side of `middle`, and the gap that they leave."""

    up: Array
    down: Array
    middle: Array
    gap: Array
    tol: Array
    aim: Array
    runs_away: Array
    may_go_on: Array

    def goes_on(self, target: Any = 0) -> Array:
        return self.may_go_on & (self.gap > jnp.maximum(self.aim, target))


def _effects(dual: Dual, w: Array) -> Array:
    """The size of each weight's term in the outputs."""
    # The weight of a point at the origin has no effect, but can run away all the same.
    return jnp.abs(
        w * by_row(jnp.where(dual.is_unbounded & (dual.diagonal == 0), 1, dual.diagonal), w)
    )


def _judge(dual: Dual, plan: Plan, state: _State, active: Array | None = None) -> _Verdict:
    up, down = slopes(state.w, state.residual, dual.lower, dual.upper, dual.epsilon)
    if active is not None:
        counts = by_row(jnp.arange(len(up)) < active, up)
        up, down = jnp.where(counts, up, -jnp.inf), jnp.where(counts, down, jnp.inf)
    top, bottom, largest = jnp.stack([up, -down, _effects(dual, state.w)]).max(-1, keepdims=True)
    middle = midpoint(top, -bottom)
    # No step can close a gap that is below the last digit of a weight or of a residual.
    digit = epsilon() * jnp.max(largest + jnp.abs(middle))
    tol = jnp.maximum(plan.tol, 4 * digit)
    has_time = (4 * state.extra_steps < 100 + 3 * state.steps) & (2 * state.steps < plan.max_steps)
    aim = jnp.where(has_time & (plan.aim < plan.tol), jnp.maximum(plan.aim, digit), tol)
    largest = largest.max() / dual.unit
    runs_away = dual.is_unbounded & (largest > _RUNAWAY)
    patience = jnp.where(runs_away, plan.max_steps // 25, plan.max_steps)
    is_hopeless = epsilon() * largest > 4 * _TRUSTED_ERROR
    gap = jnp.max(top + bottom)
    may_go_on = state.is_convex & ~is_hopeless & (state.steps < patience) & (gap < jnp.inf)
    if plan.most_free is not None:  # near the end, filling a cache would cost more than it saves
        may_go_on &= (is_free(dual, state.w).sum() <= plan.most_free) | (gap < 30 * aim)
    return _Verdict(up - middle, middle - down, middle, gap, tol, aim, runs_away, may_go_on)


def _best(scores: Array, count: int) -> Array:
    # XLA has a fast partial sort for float32 only.
    return lax.top_k(scores.astype(jnp.float32), count)[1]


def _working_set(dual: Dual, w: Array, verdict: _Verdict, previous: Array) -> Array:
    """Part of the previous set, free weights first, and the worst violators on either side."""
    size, least = len(previous), jnp.finfo(jnp.float32).min
    free = as_columns(is_free(dual, w)[previous]).any(axis=1)
    chosen = previous[_best(free * size - jnp.arange(size), 3 * size // 8)]
    if w.ndim == 1:
        sides = [verdict.up, verdict.down]
    else:
        sides = [verdict.up.max(-1) + verdict.down.max(-1)]
    for left, scores in zip(range(len(sides), 0, -1), sides, strict=True):
        scores = jnp.maximum(scores, least).at[chosen].set(-jnp.inf)
        chosen = jnp.concatenate([_best(scores, (size - len(chosen)) // left), chosen])
    return chosen


def _anchored(K: Array, sizes: Array) -> tuple[Array, Array]:
    """`K` and its diagonal; about its first point if some rows show that it is no Gram matrix.

    Weights that sum to zero cannot tell the two apart. But the diagonal of a Gram matrix less a
    constant, say, is no guide to the curvature, and steps that are scaled by it crawl.
    """
    some, roots = slice(None, None, 1 + len(K) // 16), jnp.sqrt(sizes)
    squares = jnp.abs(jnp.diagonal(K) + K[0, 0] - 2 * K[0])
    is_shifted = jnp.any(jnp.abs(K[some]) > 1.1 * roots[some, None] * roots) & squares.any()
    offsets = jnp.where(is_shifted, K[0] - (K[0, 0] + squares.mean()) / 2, 0)
    return K - offsets - offsets[:, None], jnp.where(is_shifted, squares + squares.mean(), sizes)


def _improve(
    dual: Dual, plan: Plan, state: _State, verdict: _Verdict, K: Array, chosen: Any, moves: Any
) -> tuple[Array, Array]:
    """New weights for the chosen rows, and whether the kernel was convex on the way to them."""
    w, residual, lower, upper, diagonal = take(
        (state.w, state.residual - verdict.middle, dual.lower, dual.upper, dual.diagonal), chosen
    )
    if dual.epsilon is not None:
        # Each weight keeps to one side of zero for the round, where |w| is linear.
        positive = jnp.where(w == 0, residual > 0, w > 0)
        residual -= jnp.where(positive, dual.epsilon, -dual.epsilon)
        lower, upper = jnp.where(positive, 0, lower), jnp.where(positive, upper, 0)
    if moves is not None:
        lower, upper = (jnp.where(by_row(moves, w), end, w) for end in (lower, upper))
    largest = jnp.abs(diagonal).max()
    sizes = jnp.where(largest > 0, jnp.maximum(diagonal, 1e-6 * largest), 1)
    if w.ndim == 1:
        K, sizes = _anchored(K, sizes)
    block = Block(K, sizes, residual, lower - w, upper - w)
    # Early sets are not worth solving well. Many rounds mean that long runs of momentum are needed.
    tol = jnp.maximum(0.06 * verdict.gap, verdict.aim / 2)
    x = plan.inner(block, tol, jnp.minimum(100 + 4 * state.steps, 1000))
    product = dot(K, x)
    allowance = (1e-2 if is_single() else 1e-4) * by_row(sizes, x)
    is_convex = ~(plan.needs_convexity & (jnp.sum(x * (product + allowance * x)) < 0))
    if w.ndim == 1 and plan.needs_convexity:
        x = finish_if_stuck(block, x, residual - product, tol)
    # What rounding leaves beside a bound would count as a free support vector.
    near = 4 * epsilon() * jnp.abs(x).max()
    new = jnp.where(x <= block.lower + near, lower, jnp.clip(w + x, lower, upper))
    return jnp.where(x >= block.upper - near, upper, new), is_convex


def _descend(
    dual: Dual,
    plan: Plan,
    state: _State,
    active: Array | None = None,
    target: Any = 0,
    cache: Cache | None = None,
) -> tuple[_State, _Verdict]:
    """Rounds on the first `active` rows, until their gap is `target` or the tolerance."""
    n = len(state.w)
    whole = dual.tile(dual.points, dual.points, same=True) if n <= plan.size else None

    def one_round(carry: tuple) -> tuple:
        state, verdict, chosen, cache = carry
        if whole is not None:
            w, is_convex = _improve(dual, plan, state, verdict, whole, slice(None), None)
            residual = state.residual - dot(whole, w - state.w)
        else:
            chosen = _working_set(dual, state.w, verdict, chosen)
            points = take(dual.points, chosen)
            K = dual.tile(points, points, same=True)
            # A shrunk row may fill up the set, but its residual is stale, so it stays put.
            moves = None if active is None else chosen < active
            new, is_convex = _improve(dual, plan, state, verdict, K, chosen, moves)
            span, change = (0, n if active is None else active), state.w[chosen] - new
            if cache is None:
                terms = dual.points, span, points, change, plan.tile
                residual = add_product(dual.tile, state.residual, *terms)
            else:
                terms = state.residual, chosen, change, plan.tile
                residual, cache = add_cached_product(dual, cache, *terms)
            w = state.w.at[chosen].set(new, unique_indices=True)
        extra_steps = state.extra_steps + (verdict.gap <= verdict.tol)
        state = _State(w, residual, state.steps + 1, extra_steps, is_convex)
        return state, _judge(dual, plan, state, active), chosen, cache

    first = jnp.arange(min(plan.size, n), dtype=jnp.int32)
    carry = state, _judge(dual, plan, state, active), first, cache
    return lax.while_loop(lambda carry: carry[1].goes_on(target), one_round, carry)[:2]


def _descend_shrinking(dual: Dual, plan: Plan, state: _State) -> tuple[_State, _Verdict]:
    """Descents on the rows that are in play. The others catch up with one product after each."""
    n = len(state.w)

    def epoch(carry: tuple[_State, _Verdict]) -> tuple[_State, _Verdict]:
        state, verdict = carry
        if state.w.ndim == 1:
            violation = jnp.maximum(verdict.up, verdict.down)
        else:  # it takes two weights of a row to move
            violation = jnp.sort(jnp.maximum(verdict.up, verdict.down), axis=1)[:, -2]
        order, active = to_front(violation > -verdict.gap / 3)
        by_rows = ("points", "diagonal", "lower", "upper")
        ordered = dual._replace(**{name: take(getattr(dual, name), order) for name in by_rows})
        before = state._replace(w=state.w[order], residual=state.residual[order])
        after, _ = _descend(ordered, plan, before, active, 0.4 * verdict.gap)
        points, change = ordered.points, before.w - after.w
        residual = add_product(dual.tile, after.residual, points, (active, n), points, change)
        w, residual = (jnp.zeros_like(v).at[order].set(v) for v in (after.w, residual))
        state = after._replace(w=w, residual=residual)
        return state, _judge(dual, plan, state)

    return lax.while_loop(lambda c: c[1].goes_on(), epoch, (state, _judge(dual, plan, state)))


def _descend_caching(dual: Dual, plan: Plan, state: _State) -> tuple[_State, _Verdict]:
    """Shrinking for as long as few weights are free, and only then, if at all, a cache.

    Free weights are visited again and again, and cannot be shrunk.
    """

    # Under `vmap` the members take turns, or else each would have a cache, copied at every step.
    @sequential_vmap
    def finish(dual: Dual, limits: tuple, state: _State) -> tuple[_State, _Verdict]:
        own = plan._replace(tol=limits[0], aim=limits[1], max_steps=limits[2], most_free=None)
        verdict = _judge(dual, own, state)
        return lax.cond(
            verdict.goes_on(),
            lambda: _descend(dual, own, state, cache=Cache.empty(plan.slots, state.w)),
            lambda: (state, verdict),
        )

    state, _ = _descend_shrinking(dual, plan, state)
    return finish(dual, (plan.tol, plan.aim, plan.max_steps), state)


def decompose(
    dual: Dual, plan: Plan, start: Array | None, is_differentiated: Array
) -> tuple[Array, Array, Info]:
    """The weights, their residual `targets - K w` and the report. `start` must be feasible."""
    n, residual = len(dual.targets), dual.targets
    if start is not None:
        residual = add_product(dual.tile, residual, dual.points, (0, n), dual.points, -start)
    w = jnp.zeros_like(residual) if start is None else start
    state = _State(w, residual, jnp.zeros((), int), jnp.zeros((), int), jnp.asarray(True))
    if plan.shrinks and n > plan.size:
        state, verdict = (_descend_caching if plan.slots else _descend_shrinking)(dual, plan, state)
    else:
        state, verdict = _descend(dual, plan, state)

    converged = verdict.gap <= verdict.tol
    # Each term of K w is rounded on its own, so their errors add in squares.
    error = epsilon() * jnp.linalg.norm(_effects(dual, state.w) / dual.unit)
    is_trusted = error <= jnp.where(is_differentiated, _TRUSTED_FOR_DERIVATIVES, _TRUSTED_ERROR)
    is_finite = jnp.isfinite(state.residual + by_row(dual.diagonal, w) + state.w)
    is_finite &= verdict.gap < jnp.inf
    info = (
        Info.of(steps=state.steps, residual=jnp.maximum(verdict.gap, 0))
        .require(jnp.all(is_finite & (dual.lower <= dual.upper)), Status.NOT_FINITE)
        .require(state.is_convex, Status.INDEFINITE_KERNEL)
        .require(~verdict.runs_away | (converged & is_trusted), Status.INSEPARABLE)
        .require(is_trusted, Status.CANCELLATION)
        .require(converged, Status.OUT_OF_STEPS)
    )
    return state.w, state.residual, info
