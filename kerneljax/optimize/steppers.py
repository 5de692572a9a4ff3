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

from kerneljax.core.arrays import epsilon, float_dtype, safe_divide
from kerneljax.core.failure import Status
from kerneljax.core.programs import Traced, trace
from kerneljax.linalg.products import dot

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

    x: Array
    loss: Array
    gradient: Array
    direction: Array
    t: Array
    low: Array
    high: Array
    noise: Array  # how much the loss rose over steps too short to move it
    trials: Array
    met_nan: Array

    @classmethod
    def of(cls, x: Array, loss: Any, gradient: Array, direction: Array) -> "_Line":
        loss, *figures = (jnp.asarray(v, x.dtype) for v in (loss, 1, 0, jnp.inf, 0, 0))
        return cls(x, loss, gradient, direction, *figures, jnp.asarray(False))  # pyright: ignore

    @property
    def slope(self) -> Array:
        return dot(self.gradient, self.direction)

    def narrowed(self, loss: Array, finite: Array, decreased: Array) -> "_Line":
        t, rise = self.t, loss - self.loss
        low, high = jnp.where(decreased, t, self.low), jnp.where(decreased, self.high, t)
        parabola = -self.slope * t * t / (2 * (rise - self.slope * t))
        shorter = jnp.where(jnp.isfinite(parabola), jnp.clip(parabola, t / 10, t / 2), t / 5)
        longer = t * (2 + self.trials / 2)  # gently at first: plateaus flank most lengthscales
        return self._replace(
            t=jnp.select([jnp.isinf(high), low > 0], [longer, (low + high) / 2], shorter),
            low=low,
            high=high,
            noise=jnp.maximum(self.noise, jnp.where(finite & (t < 1e-3), rise, 0)),
            trials=self.trials + 1,
            met_nan=self.met_nan | ~finite,
        )


class _Search(NamedTuple):
    line: _Line
    memory: PyTree
    flat_steps: Array
    earlier_gradient: Array  # from before the last step that made progress
    is_fresh: Array  # the direction is steepest descent
    is_probe: Array


def _unit(v: Array) -> Array:
    v = safe_divide(v, jnp.max(jnp.abs(v), initial=0))
    return safe_divide(v, jnp.linalg.norm(v))


class LBFGS(Stepper):
    """optax's L-BFGS directions, with a bracketing search for the weak Wolfe conditions.

    A parameter in large units, such as a mean of 500 beside logarithms, is so weakly curved that
    the loss looks flat. So before stopping, it probes along the slope that has changed least.
    """

    def _directions(self, x: Array) -> optax.GradientTransformation:
        return optax.scale_by_lbfgs(memory_size=30 if x.size <= 1000 else 10)

    def init(self, theta: PyTree) -> _Search:
        x = ravel_pytree(theta)[0].astype(float_dtype())
        zero, flags = jnp.zeros_like(x), (jnp.asarray(True), jnp.asarray(False))
        line = _Line.of(x, jnp.inf, zero, zero)
        return _Search(line, self._directions(x).init(x), jnp.zeros((), int), zero, *flags)

    def step(self, state: _Search, at: Evaluation) -> Step:
        line, (flat, unravel) = state.line, ravel_pytree(at.theta)
        x, gradient = (v.astype(line.x.dtype) for v in (flat, ravel_pytree(at.gradient)[0]))
        finite = jnp.isfinite(at.loss) & jnp.isfinite(gradient).all()
        slope, new_slope = line.slope, dot(gradient, line.direction)
        level, blur = at.tolerance * at.scale, epsilon() ** 0.5 * at.scale
        # Where the loss is flat to rounding, its slope still tells of progress (Hager and Zhang).
        by_slope = (jnp.abs(at.loss - line.loss) <= blur) & (new_slope <= -0.8 * slope)
        decreased = finite & ((at.loss <= line.loss + 1e-4 * line.t * slope) | by_slope)
        accepted = decreased & ((new_slope >= 0.9 * slope) | (line.trials >= 10))
        narrowed = line.narrowed(at.loss, finite, decreased)

        # A search ends in vain once the decrease that it hopes for is lost in rounding.
        is_hopeless = (-line.t * slope <= epsilon() * at.scale) | (line.trials >= 40)
        in_vain = ~decreased & (is_hopeless | (state.is_probe & (line.low == 0)))
        least = jnp.maximum(blur, 1e-5 * at.scale)  # ill-conditioning makes float64 this noisy too
        # Steepest descent knows no curvature, so its slope overstates what there is to gain.
        masked = jnp.where(state.is_fresh, 100, 10) * narrowed.noise
        little_promised = finite & (-slope <= jnp.clip(masked, least, 1e-2 * at.scale))
        # A solver gives NaN where its error passes about ten blurs; a gain below that is none.
        little_promised |= narrowed.met_nan & ~state.is_fresh & (-slope <= 10 * blur)
        progressed = accepted & ~(at.lowest - at.loss <= jnp.where(state.is_probe, blur, level))
        flat_steps = jnp.where(progressed, 0, state.flat_steps + accepted)
        is_settled = (accepted & (flat_steps >= 3)) | (in_vain & little_promised)

        x, loss, gradient = choose(accepted, (x, at.loss, gradient), line[:3])
        is_fresh = ~(dot(x - line.x, gradient - line.gradient) > 0)
        directions = self._directions(x)
        ascent, memory = directions.update(
            gradient, choose(is_fresh, directions.init(x), state.memory), x
        )
        earlier = jnp.where(progressed, line.gradient, state.earlier_gradient)
        # The less a slope has changed, the weaker its curvature, and the further there is to go.
        change = safe_divide(jnp.abs(gradient - earlier), jnp.abs(gradient))
        promise = jnp.abs(gradient) * (change < 0.5) / (change + 1e-3) ** 2
        # Even a little of a stiff parameter in the probe would cut it short.
        unchanged = gradient * (promise > 0) * (promise >= jnp.max(promise, initial=0))
        # Without curvature to go by, a step of length one suits log-parameters at any loss scale.
        ascent = jnp.select(
            [is_settled, is_fresh], [_unit(unchanged), _unit(gradient)], jnp.asarray(ascent)
        )
        following = _Search(
            _Line.of(x, loss, gradient, -ascent), memory, flat_steps, earlier, is_fresh, is_settled
        )

        status = _status(
            (~finite & jnp.isinf(line.loss), Status.NOT_FINITE),
            (accepted & jnp.all(gradient == 0), Status.OK),
            (state.is_probe & (in_vain | accepted) & ~progressed, Status.OK),
            (is_settled & line.met_nan & ~little_promised, Status.STALLED),
            (is_settled & jnp.all(unchanged == 0), Status.OK),
            (in_vain & ~is_settled & state.is_fresh, Status.STALLED),
        )
        state = choose(accepted | in_vain, following, state._replace(line=narrowed))
        trial = state.line.x + state.line.t * state.line.direction
        return Step(state, unravel(trial.astype(flat.dtype)), accepted, status)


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
