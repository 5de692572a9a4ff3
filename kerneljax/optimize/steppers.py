"""Optimisers in one shape: told the loss and gradient at a point, each names the next to try.

So a run evaluates the loss in one place, and compiles it once. optax's own line searches would
compile it three times.
"""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import dot, epsilon, float_dtype, safe_divide
from kerneljax.core.failure import Status
from kerneljax.core.functions import Traced, trace

RUNNING = -1


class Evaluation(NamedTuple):
    """The loss at a point. A change in it of less than `tolerance * scale` is no change."""

    theta: PyTree
    loss: Array
    gradient: PyTree
    key: Array | None
    lowest: Array  # of the earlier losses
    scale: Array
    tolerance: Array


class Step(NamedTuple):
    """`accepted` says whether the point just evaluated is an iterate, or only a trial."""

    state: PyTree
    theta: PyTree
    accepted: Array
    status: Array


class Stepper(eqx.Module):
    @abc.abstractmethod
    def init(self, theta: PyTree) -> PyTree: ...

    @abc.abstractmethod
    def step(self, state: Any, at: Evaluation) -> Step: ...


def choose(condition: Array, a: Any, b: Any) -> Any:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)


def _status(*cases: tuple[Array, Status]) -> Array:
    return jnp.select([case for case, _ in cases], [status.value for _, status in cases], RUNNING)


class _Line(NamedTuple):
    """A search from `x` along `direction`, now trying length `t`, bracketed by `low` and `high`."""

    memory: PyTree
    x: Array
    loss: Array
    gradient: Array
    direction: Array
    t: Array
    low: Array
    high: Array
    noise: Array  # how much the loss moved over steps too short to move it
    trials: Array
    is_fresh: Array  # the direction is steepest descent
    met_nan: Array


class LBFGS(Stepper):
    """optax's L-BFGS directions, with a bracketing search for the weak Wolfe conditions."""

    def _directions(self, x: Array) -> optax.GradientTransformation:
        return optax.scale_by_lbfgs(memory_size=30 if x.size <= 1000 else 10)

    def _line(self, memory: PyTree, x: Array, loss: Any, gradient: Array, fresh: Any) -> _Line:
        directions = self._directions(x)
        ascent, memory = directions.update(gradient, choose(fresh, directions.init(x), memory), x)
        # Without curvature to go by, a step of length one suits log-parameters at any loss scale.
        unit = safe_divide(gradient, jnp.max(jnp.abs(gradient), initial=0))
        direction = -jnp.where(fresh, safe_divide(unit, jnp.linalg.norm(unit)), ascent)  # pyright: ignore
        loss, *bracket = (jnp.asarray(v, x.dtype) for v in (loss, 1, 0, jnp.inf, 0))
        flags = jnp.zeros((), int), jnp.asarray(fresh), jnp.asarray(False)
        return _Line(memory, x, loss, gradient, direction, *bracket, *flags)

    def init(self, theta: PyTree) -> tuple[_Line, Array]:
        x = ravel_pytree(theta)[0].astype(float_dtype())
        line = self._line(self._directions(x).init(x), x, jnp.inf, jnp.zeros_like(x), True)
        return line, jnp.zeros((), int)

    def step(self, state: tuple[_Line, Array], at: Evaluation) -> Step:
        line, flat_steps = state
        x, unravel = ravel_pytree(at.theta)
        x, gradient = x.astype(line.x.dtype), ravel_pytree(at.gradient)[0].astype(line.x.dtype)
        finite = jnp.isfinite(at.loss) & jnp.isfinite(gradient).all()
        t, slope = line.t, dot(line.gradient, line.direction)
        new_slope, level = dot(gradient, line.direction), at.tolerance * at.scale
        # Where the loss is flat to rounding, its slope still tells of progress (Hager and Zhang).
        blur = epsilon() ** 0.5 * at.scale
        by_slope = (jnp.abs(at.loss - line.loss) <= blur) & (new_slope <= -0.8 * slope)
        decreased = finite & ((at.loss <= line.loss + 1e-4 * t * slope) | by_slope)
        still_steep = new_slope < 0.9 * slope
        accepted = decreased & ~(still_steep & (line.trials < 10))

        low, high = jnp.where(decreased, t, line.low), jnp.where(decreased, line.high, t)
        parabola = -slope * t * t / (2 * (at.loss - line.loss - slope * t))
        shorter = jnp.where(jnp.isfinite(parabola), jnp.clip(parabola, t / 10, t / 2), t / 5)
        longer = t * (2 + line.trials / 2)  # gently at first: plateaus flank most lengthscales
        searching = line._replace(
            t=jnp.select([jnp.isinf(high), low > 0], [longer, (low + high) / 2], shorter),
            low=low,
            high=high,
            noise=jnp.maximum(line.noise, jnp.where(finite & (t < 1e-3), at.loss - line.loss, 0)),
            trials=line.trials + 1,
            met_nan=line.met_nan | ~finite,
        )

        # A search ends in vain once the decrease that it hopes for is lost in rounding.
        in_vain = ~decreased & ((-t * slope <= epsilon() * at.scale) | (line.trials >= 40))
        resolution = jnp.clip(10 * searching.noise, blur, 1e-2 * at.scale)
        little_promised = finite & (-slope <= resolution)
        is_convex = dot(x - line.x, gradient - line.gradient) > 0
        origin = choose(accepted, (x, at.loss, gradient), (line.x, line.loss, line.gradient))
        following = self._line(line.memory, *origin, ~(accepted & is_convex))

        # A weakly curved direction shows only after some flat steps have settled the others.
        is_flat = at.lowest - at.loss <= level
        flat_steps = jnp.where(accepted, (flat_steps + 1) * is_flat, flat_steps)
        status = _status(
            (~finite & jnp.isinf(line.loss), Status.NOT_FINITE),
            (accepted & jnp.all(gradient == 0), Status.OK),
            (in_vain & little_promised, Status.OK),
            (in_vain & line.is_fresh, Status.STALLED),
            ((flat_steps >= 8) & line.met_nan & ~little_promised, Status.STALLED),
            (flat_steps >= 8, Status.OK),
            ((flat_steps >= 3) & jnp.all(jnp.abs(gradient) <= 1e-3 * level), Status.OK),
        )
        line = choose(accepted | in_vain, following, searching)
        theta = unravel((line.x + line.t * line.direction).astype(ravel_pytree(at.theta)[0].dtype))
        return Step((line, flat_steps), theta, accepted, status)


class Optax(Stepper):
    """Any optax optimiser, traced so that an equal one finds the code already compiled."""

    start: Traced
    update: Traced

    @classmethod
    def of(cls, optimizer: Any, objective: Traced, theta: PyTree, key: Array | None) -> "Optax":
        if not hasattr(optimizer, "update"):
            raise TypeError(f"optimizer must be like optax.adam(0.01), not {optimizer!r}.")
        optimizer = optax.with_extra_args_support(optimizer)

        def update(gradient: Any, state: Any, theta: Any, loss: Array, key: Any) -> Any:
            extras = {"value": loss, "grad": gradient, "value_fn": lambda t: objective(t, key)}
            updates, state = optimizer.update(gradient, state, theta, **extras)
            return optax.apply_updates(theta, updates), state

        state = jax.eval_shape(optimizer.init, theta)
        loss = jax.ShapeDtypeStruct((), float_dtype())
        return cls(trace(optimizer.init, theta), trace(update, theta, state, theta, loss, key))

    def init(self, theta: PyTree) -> PyTree:
        return (
            self.start(theta),
            jnp.full((), jnp.inf, float_dtype()),
            jnp.zeros_like(ravel_pytree(theta)[0]),
            jnp.zeros((), int),
        )

    def step(self, state: PyTree, at: Evaluation) -> Step:
        inner, previous, steepest, flat_steps = state
        theta, inner = self.update(at.gradient, inner, at.theta, at.loss, at.key)
        slopes = jnp.abs(ravel_pytree(at.gradient)[0])
        steepest, level = jnp.maximum(steepest, slopes), at.tolerance * at.scale
        # A flat loss alone could be a learning rate that is too small, for some parameter.
        is_settled = jnp.all(slopes <= jnp.maximum(1e-2 * steepest, level))
        flat_steps = (flat_steps + 1) * (is_settled & (jnp.abs(previous - at.loss) <= level))
        finite = jnp.isfinite(at.loss) & jnp.isfinite(slopes).all()
        status = _status((~finite, Status.NOT_FINITE), (flat_steps >= 10, Status.OK))
        return Step((inner, at.loss, steepest, flat_steps), theta, finite, status)
