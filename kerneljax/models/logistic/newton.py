"""Newton's method for `a^T K a / 2 - sum_i s_i log p(y_i | f_i)`, with `f = K a + b + offset`.

The minimum is the fit of logistic regression, and the mode of a GP classifier. Steps by conjugate
gradients usually get there first, so that one factorisation confirms it. Where they do not, steps
by Cholesky go on from where they stopped. The result is differentiated implicitly.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import epsilon, safe_divide
from kerneljax.core.failure import Info, Status
from kerneljax.core.rules import with_its_rule
from kerneljax.kernels.base import Kernel
from kerneljax.linalg import packed
from kerneljax.linalg.cholesky import Cholesky, Reserve, lower_tiles
from kerneljax.linalg.products import dot
from kerneljax.linalg.tiles import join, split
from kerneljax.models.logistic import link
from kerneljax.models.logistic.curvature import Curvature
from kerneljax.models.regression import system

_MAX_STEPS = 100
_LENGTHS = np.r_[4, 3, 2, 1.5, 1.25, 1, 0.75, 0.5 ** np.arange(1, 10), 0.25 ** np.arange(5, 20)]
# Steps that move the latent values less than this converge quadratically, down to rounding.
_NEAR = 1e-2


class Point(NamedTuple):
    """`a`, as `(n, t)`, and `b`, as `(t,)`; or a step in them, or their equations' residuals."""

    weights: Array
    bias: Array

    def moved(self, length: Any, step: "Point") -> "Point":
        return jax.tree.map(lambda x, dx: x + length * dx, self, step)


class Problem(NamedTuple):
    """Targets and latent values are shaped as in `link`.

    Attributes:
        K: the kernel matrix, packed.
        costs: `s`; zero for a masked row.
        gauge: None if `b` is zero. Else a `(t, t)` penalty on the directions of `b` that the loss
            does not determine.
    """

    K: Array
    targets: Array
    costs: Array
    offset: Array
    gauge: Array | None = None

    def multiply(self, a: Array) -> Array:
        return join(packed.symmetric_matvec(self.K, split(a, self.K.shape[1], zeros=True)), len(a))

    def latent(self, x: Point) -> Array:
        return self.multiply(x.weights) + x.bias + self.offset

    def pull(self, f: Array) -> Array:
        """The gradient of the weighted log-likelihood, which `a` equals at the minimum."""
        return self.costs[:, None] * link.errors(self.targets, f)

    def restraint(self, bias: Array) -> Array:
        """The gradient of the penalty on `b`."""
        return jnp.zeros_like(bias) if self.gauge is None else dot(self.gauge, bias)

    def residual(self, x: Point, f: Array) -> Point:
        balance = -x.bias if self.gauge is None else self.restraint(x.bias) - x.weights.sum(axis=0)
        return Point(self.pull(f) - x.weights, balance)

    def newton_step(self, curvature: Curvature, residual: Point) -> Point:
        """The step that cancels `residual`, to first order. It is linear in it."""
        n, t = residual.weights.shape
        smoothed = curvature.precision(self.multiply(residual.weights).T[:, :, None])
        weights = residual.weights - smoothed[:, :, 0].T
        if self.gauge is None:
            return Point(weights, residual.bias)
        response = curvature.precision(jnp.broadcast_to(jnp.eye(t)[:, None], (t, n, t)))
        inverse = jnp.linalg.inv(response.sum(axis=1) + self.gauge)
        bias = dot(inverse, weights.sum(axis=0) - residual.bias)
        return Point(weights - dot(response, bias).T, bias)


def check_solver(solver: Any) -> None:
    if not isinstance(solver, Cholesky):
        raise TypeError(f"solver must be kj.Cholesky(), not {solver!r}.")


def kernel_matrix(
    kernel: Kernel, X: PyTree, targets: Array, solver: Cholesky, instead: str
) -> tuple[Array, Reserve]:
    """`K`, if the problem fits in memory; and the check for the derivatives, which need more."""
    n, t = targets.shape
    solver.reserve(n, 2 + t, instead)
    K = lower_tiles(system(kernel, X, jnp.zeros(()), None), packed.tile_side(n))
    return K, lambda matrices: solver.reserve(n, 2 + t + matrices, instead)


def find_minimum(
    problem: Problem, tolerance: float, start: Array | None = None
) -> tuple[Point, Curvature, Info]:
    """The minimum, which is differentiable in `problem`, and the constant factors there."""
    constant, zeros = lax.stop_gradient(problem), jnp.zeros_like(problem.targets)
    start = zeros if start is None else lax.stop_gradient(start) * (constant.costs > 0)[:, None]
    run = _Run.of(Point(start, zeros[0]), jnp.zeros((), int), None)
    if packed.count(problem.K) > 1:
        run = _by_conjugate_gradients(constant, run)
    run = _by_cholesky(constant, run)
    curvature, factor_error = run.work
    variances = join(packed.diagonal(constant.K), len(zeros))
    # Rounding K moves the latent values, and at this size can make B indefinite.
    terms = (
        jnp.sqrt(jnp.abs(variances))[:, None] * jnp.sqrt(jnp.abs(variances).max()) * run.x.weights
    )
    rounding = 2 * epsilon() * jnp.linalg.norm(terms, axis=0).max()
    is_coarse = epsilon() * jnp.sum(constant.costs * jnp.abs(variances)) > 0.1
    info = (
        Info.of(run.steps, residual=run.change)
        .require(
            jnp.isfinite(constant.K).all()
            & jnp.isfinite(constant.offset + constant.costs[:, None]).all(),
            Status.NOT_FINITE,
        )
        .require((factor_error < jnp.inf) | is_coarse, Status.INDEFINITE_KERNEL)
        .require(
            jnp.stack([factor_error, rounding, run.change]).max() <= tolerance, Status.UNRESOLVED
        )
    )
    return _as_minimum(problem, curvature, run.x), curvature, info


def _settled() -> float:
    return max(1e-8, 100 * epsilon())


class _Run(NamedTuple):
    x: Point
    steps: Array
    change: Array  # in the latent values, by the last full step
    is_stalled: Array
    work: Any  # what the method keeps from step to step

    @classmethod
    def of(cls, x: Point, steps: Array, work: Any) -> "_Run":
        return cls(x, steps, jnp.full((), jnp.inf, x.bias.dtype), jnp.asarray(False), work)

    @property
    def is_running(self) -> Array:
        return (self.change > _settled()) & ~self.is_stalled & (self.steps < _MAX_STEPS)


def _advance(
    problem: Problem, direction: Callable[[_Run, Array], tuple[Point, Any]], run: _Run
) -> _Run:
    """One step along `direction(run, f)`, about as far as the loss falls."""
    x, f = run.x, problem.latent(run.x)
    step, work = direction(run, f)
    smooth = problem.multiply(step.weights)
    shift = smooth + step.bias
    change = jnp.max(jnp.abs(shift) / (1 + jnp.abs(f)), where=problem.costs[:, None] > 0, initial=0)

    def slope(length: Array) -> Array:
        weights, bias = x.moved(length, step)
        terms = smooth * weights - shift * problem.pull(f + length * shift)
        return jnp.sum(terms) + dot(step.bias, problem.restraint(bias))

    # Slopes keep their accuracy where differences of the loss would be lost to rounding.
    lengths = jnp.asarray(np.append(_LENGTHS, 0), f.dtype)
    slopes = jax.vmap(slope)(lengths)
    length = jnp.max(lengths * (slopes <= -0.1 * slopes[-1] * (lengths <= 1))) * (slopes[-1] < 0)
    length = jnp.where(change < _NEAR, 1, length)
    is_stalled = (length == 0) | ((change < _NEAR) & (change > 0.7 * run.change))
    return _Run(x.moved(length, step), run.steps + 1, change, is_stalled, work)


def _by_cholesky(problem: Problem, run: _Run) -> _Run:
    factorized = jax.jit(Curvature.at)  # traced once, for its shapes and for the loop

    def direction(run: _Run, f: Array) -> tuple[Point, Any]:
        curvature, error = factorized(problem.K, f, problem.costs)
        return problem.newton_step(curvature, problem.residual(run.x, f)), (curvature, error)

    shapes = jax.eval_shape(factorized, problem.K, problem.offset, problem.costs)
    start = _Run.of(run.x, run.steps, jax.tree.map(jnp.zeros_like, shapes))
    advance = functools.partial(_advance, problem, direction)
    return lax.while_loop(lambda run: run.is_running, advance, start)


def _by_conjugate_gradients(problem: Problem, run: _Run) -> _Run:
    """Inexact steps, for about as many products as would pay for the exact ones.

    CG solves `(K^-1 + W) df = r` with `K` as its preconditioner. So `df = K da` throughout, and
    nothing is inverted.
    """
    n = len(problem.costs)
    budget = 100 + n // 4
    # A product's time goes on reading the matrix, and a direction needs few digits.
    rough = packed.to_dense(problem.K.astype("float32"), symmetric=True)[:n, :n]
    bias_scale = 0 if problem.gauge is None else safe_divide(4, problem.costs.sum())

    def direction(run: _Run, f: Array) -> tuple[Point, Array]:
        x, (pull, pull_change) = run.x, jax.linearize(problem.pull, f)

        def preconditioned(r: Point) -> tuple[Point, Array, Array]:
            smooth = dot(rough, r.weights.astype(rough.dtype)).astype(f.dtype)
            bias = bias_scale * r.bias
            size = jnp.sum(r.weights * smooth) + jnp.sum(r.bias * bias)
            return Point(r.weights, bias), smooth, size

        def iterate(state: tuple) -> tuple:
            step, r, p, smooth, size, products = state
            bent = -pull_change(smooth + p.bias)
            image = Point(p.weights + bent, bent.sum(axis=0) + problem.restraint(p.bias))
            length = size / (jnp.sum(smooth * image.weights) + jnp.sum(p.bias * image.bias))
            step, r = step.moved(length, p), r.moved(-length, image)
            z, z_smooth, new_size = preconditioned(r)
            ratio = new_size / size
            return step, r, z.moved(ratio, p), z_smooth + ratio * smooth, new_size, products + 1

        r = Point(pull - x.weights, pull.sum(axis=0) - problem.restraint(x.bias))
        p, smooth, size = preconditioned(r)
        # Far from the minimum, an accurate step is worth no more than a rough one.
        goal = jnp.clip(run.change**2, 1e-5, 1e-2) * jnp.abs(size)
        state = jax.tree.map(jnp.zeros_like, x), r, p, smooth, size, run.work
        state = lax.while_loop(lambda s: (s[4] > goal) & (s[5] < budget), iterate, state)
        return state[0], state[5]

    advance = functools.partial(_advance, problem, direction)

    def goes_on(run: _Run) -> Array:
        # After a step this small, the next is one that Cholesky will accept as the last.
        return (
            run.is_running & (run.change > 30 * _settled()) & (run.work < budget) & (run.steps < 30)
        )

    end = lax.while_loop(goes_on, advance, run._replace(work=run.steps))
    is_sound = jnp.isfinite(end.x.weights).all()
    return end._replace(x=jax.tree.map(functools.partial(jnp.where, is_sound), end.x, run.x))


@jax.custom_jvp
def _as_minimum(problem: Problem, curvature: Curvature, x: Point) -> Point:
    return x


@_as_minimum.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Point, Point]:
    # The residual stays zero, so the minimum moves by the Newton step for the residual's change.
    problem, curvature, _ = primals
    x = with_its_rule(_as_minimum, *primals)

    # JAX transposes a solve only if every leaf has a tangent, so this one has a single leaf.
    flat, unravel = ravel_pytree(x)

    def residual(problem: Problem, flat: Array) -> Array:
        return ravel_pytree(problem.residual(unravel(flat), problem.latent(unravel(flat))))[0]

    def jacobian(step: Array) -> Array:
        return -jax.jvp(functools.partial(residual, problem), (flat,), (step,))[1]

    def solve(r: Array) -> Array:
        return ravel_pytree(lax.stop_gradient(problem).newton_step(curvature, unravel(r)))[0]

    change = jax.jvp(lambda problem: residual(problem, flat), (problem,), tangents[:1])[1]
    solves = (lambda _, r: solve(r)), (lambda _, r: jax.vjp(solve, r)[1](r)[0])
    return x, unravel(lax.custom_linear_solve(jacobian, change, *solves))
