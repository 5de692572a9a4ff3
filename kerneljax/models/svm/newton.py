"""The primal problem of a linear SVM, by Newton's method on a hinge whose corner is rounded.

With `z = 1 - y f(x)`, the loss is `z^2 / 2h` for `0 < z < h`, and the hinge less `h / 2` beyond.
Its minimum meets the KKT conditions of the true hinge to within `h`, which shrinks to `tol`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import epsilon, safe_divide, take
from kerneljax.core.failure import Info, Status
from kerneljax.core.rules import repeat
from kerneljax.linalg.jitter import jittered_cholesky
from kerneljax.linalg.platform import tuning
from kerneljax.linalg.products import dot
from kerneljax.linalg.qp.solvers import Limits
from kerneljax.linalg.qp.sparse import block_of, blocks, to_front
from kerneljax.linalg.tiles import map_rows, sum_rows


class Primal(NamedTuple):
    """Minimise `|w|^2 / 2 + sum(costs * hinge(signs * (features(X) w + b)))`.

    `features` is a pytree, and is evaluated a tile of rows at a time.
    """

    features: Callable[[PyTree], Array]
    X: PyTree
    signs: Array
    costs: Array


class _Design(NamedTuple):
    """The features, centred to spare float32, with a last column of ones for the bias."""

    primal: Primal
    centre: Array

    def rows(self, X: PyTree) -> Array:
        centred = self.primal.features(X) - self.centre
        return jnp.concatenate([centred, jnp.ones_like(centred[:, :1])], axis=1)

    def times(self, theta: Array) -> Array:
        product = lambda X: dot(self.primal.features(X) - self.centre, theta[:-1])  # noqa: E731
        return map_rows(product, self.primal.X, _height()) + theta[-1]

    def transposed_times(self, v: Array) -> Array:
        product = lambda X, v: dot(v, self.primal.features(X) - self.centre)  # noqa: E731
        return jnp.append(sum_rows(product, self.primal.X, v, _height()), v.sum())

    def gram(self, X: PyTree, weights: Array) -> Array:
        rows = self.rows(X)
        return dot(rows.T * weights, rows)

    def regulariser(self, curvatures: Array) -> Array:
        """The bias has none, unless nothing else holds it."""
        return jnp.append(jnp.ones_like(self.centre), ~jnp.any(curvatures > 0))


def _height() -> int:
    return 4 * tuning().tile


class Newton(Limits):
    """Solves a linear SVM's primal by Newton steps with an exact line search.

    A step takes two passes over the features, and O(m D^2 + D^3) for the m rows near the margin.

    Args:
        tol: how far a row with a free dual weight may be from its margin.
        max_steps: 500 by default.
        on_failure: `"keep"` returns the last iterate instead of raising.

    >>> f = kj.LinearSVC(C=10.0, solver=kj.Newton(tol=1e-4)).fit([0, 1, 3, 4], [0, 0, 1, 1])
    >>> print(f"{f.weights[0]:.3f} {f.bias:.3f}")
    1.000 -2.000
    """

    def solve(self, primal: Primal, start: Array | None) -> tuple[Array, Array, Info]:
        """The weights and the bias, both differentiable in `primal`, and the report."""
        fixed, start, tol = lax.stop_gradient((primal, start, self.tol))
        shares = safe_divide(fixed.costs, fixed.costs.sum())
        centre = sum_rows(lambda X, v: dot(v, fixed.features(X)), fixed.X, shares, _height())
        theta = jnp.zeros(len(centre) + 1, centre.dtype)
        if start is not None:
            theta = start.at[-1].add(dot(centre, start[:-1]))
        width = jnp.maximum(tol, 1000 * epsilon())
        theta, slack, info = _minimise(_Design(fixed, centre), theta, width, self.max_steps or 500)
        theta = _minimum(_Design(primal, centre), theta, slack, width)
        return theta[:-1], theta[-1] - dot(centre, theta[:-1]), info


def _newton_step(hessian: Array, gradient: Array) -> tuple[Array, Info]:
    # With a unit diagonal, the features' scales do not matter.
    scale = lax.rsqrt(jnp.diagonal(hessian))
    root, info = jittered_cholesky(scale[:, None] * hessian * scale)
    return -scale * jax.scipy.linalg.cho_solve((root, True), scale * gradient), info


def _line_search(w: Array, step: Array, slack: Array, rate: Array, costs: Array, h: Array) -> Array:
    """Where the objective is least along `step`, which takes `rate` off the slack."""

    def improve(state: tuple) -> tuple[tuple, Array]:
        t, low, high = state
        share = (slack - t * rate) / h
        slope = dot(w + t * step, step) - jnp.sum(costs * rate * jnp.clip(share, 0, 1))
        bend = dot(step, step) + jnp.sum(costs * rate**2 * ((share > 0) & (share < 1))) / h
        low, high = jnp.where(slope < 0, t, low), jnp.where(slope < 0, high, t)
        newton = jnp.where(slope == 0, t, t - slope / bend)
        bisection = jnp.where(high < jnp.inf, (low + high) / 2, 2 * t)
        following = jnp.where(
            (low <= newton) & (newton <= high) & (newton <= 8 * t), newton, bisection
        )
        return (following, low, high), jnp.abs(following - t) > 1e-4 * t

    one = jnp.ones_like(h)
    return repeat(improve, (one, 0 * one, jnp.inf * one), 60)[0]


def _minimise(design: _Design, theta: Array, width: Array, max_steps: int) -> tuple:
    X, signs, costs = design.primal[1:]
    height = min(tuning().sum_tile, len(signs))

    def hessian(curvatures: Array) -> Array:
        order, count = to_front(curvatures > 0)

        def add(j: Array, total: Array) -> Array:
            index, some = block_of(order, count, j, height, curvatures)
            return total + design.gram(take(X, index), some)

        start = jnp.diag(design.regulariser(curvatures))
        return lax.fori_loop(0, blocks(count, height), add, start)

    def goes_on(state: tuple) -> Array:
        *_, done, info = state
        return ~done & (info.count < max_steps)

    def step(state: tuple) -> tuple:
        theta, slack, h, previous, _, info = state
        # Just after narrowing, the rows that were in the wider corner are the best guess.
        in_corner = (slack > 0) & (slack < previous)
        pulls = costs * signs * jnp.where(in_corner, slack / h, slack > 0)
        gradient = theta.at[-1].set(0) - design.transposed_times(pulls)
        direction, solved = _newton_step(hessian(costs * in_corner / h), gradient)
        rate = signs * design.times(direction)
        t = _line_search(theta[:-1], direction[:-1], slack, rate, costs, h)
        moves = jnp.abs(rate) * (costs > 0) / jnp.maximum(jnp.abs(slack), 1)
        reach = jnp.max(moves) * jnp.maximum(t, 1)
        is_last = h <= width
        settled = (previous == h) & ~(reach > jnp.where(is_last, 0.1, 1) * h)
        narrower = jnp.where(settled, jnp.maximum(h / 5, width), h)
        info = solved.replace(count=info.count + 1, residual=jnp.maximum(h, reach))
        done = (settled & is_last) | ~info.ok
        return theta + t * direction, slack - t * rate, narrower, h, done, info

    h = jnp.maximum(width, 2)
    slack = 1 - signs * design.times(theta)
    state = theta, slack, h, h, False, Info.of(steps=0, residual=0, jitter=0)
    theta, slack, *_, done, info = lax.while_loop(goes_on, step, state)
    info = info.require(jnp.isfinite(theta).all(), Status.NOT_FINITE)
    return theta, slack, info.require(done, Status.OUT_OF_STEPS)


@jax.custom_jvp
def _minimum(design: _Design, theta: Array, slack: Array, h: Array) -> Array:
    return theta


@_minimum.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # While no row changes piece the objective is quadratic, so that one Newton step lands on its
    # minimum, and has all the minimum's derivatives.
    design, theta, slack, h = primals
    in_corner = (slack > 0) & (slack < h)

    def landing(design: _Design) -> Array:
        X, signs, costs = design.primal[1:]
        curvatures = costs * in_corner / h
        hessian = sum_rows(design.gram, X, curvatures, _height())
        hessian += jnp.diag(design.regulariser(curvatures))
        shares = jnp.where(in_corner, (1 - signs * design.times(theta)) / h, slack > 0)
        gradient = theta.at[-1].set(0) - design.transposed_times(costs * signs * shares)
        step = _newton_step(hessian, gradient)[0]
        return theta + (step - lax.stop_gradient(step))

    return jax.jvp(landing, (design,), tangents[:1])
