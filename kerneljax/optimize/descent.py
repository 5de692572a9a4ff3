"""The loop that drives a stepper, and the derivative of the minimum that it finds."""

import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from kerneljax.core import progress
from kerneljax.core.arrays import epsilon, float_dtype, is_traced, nan_unless, safe_divide
from kerneljax.core.failure import Status
from kerneljax.core.inputs import check_count, shape_of
from kerneljax.core.programs import Traced, trace
from kerneljax.core.rules import with_its_rule
from kerneljax.linalg.products import dot
from kerneljax.optimize.steppers import LBFGS, RUNNING, Evaluation, Optax, Stepper, choose

Theta = dict[str, Array]


class Run(NamedTuple):
    """The state of a descent. `history[i]` is the loss after `i` steps, and NaN beyond the end."""

    theta: Theta
    state: PyTree
    best: Theta
    loss: Array
    history: Array
    steps: Array
    status: Array


class Descent:
    """Minimises `objective(theta, key)` from any number of starts, with one compiled loop."""

    def __init__(
        self,
        objective: Any,
        theta: Theta,
        optimizer: Any,
        max_steps: int,
        tol: float | None,
        key: Array | None,
    ) -> None:
        def scalar(theta: Theta, key: Array | None) -> Array:
            loss = objective(theta, key)
            if isinstance(loss, tuple | list | dict) or jnp.shape(loss) != ():
                raise ValueError(f"The loss must return a scalar, not {shape_of(loss)}.")
            return jnp.asarray(loss, float_dtype())

        self.objective = trace(scalar, theta, key)
        self._constant = _constant(self.objective)
        self.key, self.max_steps = key, check_count(max_steps, "max_steps")
        self.tolerance = max(1e-9, 8 * epsilon()) if tol is None else tol
        self.stepper: Stepper = LBFGS()
        if optimizer is not None:
            self.stepper = _constant(Optax.of(optimizer, self._constant, theta, key))

    def begin(self, theta: Theta) -> Run:
        """Evaluate the loss at a start."""
        # Rounding the buffer up lets other values of max_steps share the compiled loop.
        size = max(1024, 1 << self.max_steps.bit_length())
        return self._advance(_begin(self.stepper, _constant(theta), size), 1)

    def finish(self, run: Run, rival: Run | None = None) -> Run:
        """Run to the end, or until it can only repeat the minimum of a finished `rival`.

        An eager run goes in short bursts, to show progress and heed Ctrl-C.
        """
        if is_traced((run, rival)):
            return self._advance(run, np.iinfo(np.int32).max, rival)
        burst = 4
        with progress.bar(total=self.max_steps, unit="step") as bar:
            while int(run.status) == RUNNING:
                started = time.perf_counter()
                run = jax.block_until_ready(self._advance(run, burst, rival))
                burst = int(np.clip(burst * 0.25 / (time.perf_counter() - started), 1, 1e4))
                bar.set_postfix(loss=f"{float(run.loss):.6g}", refresh=False)
                bar.update(max(int(run.steps), 0) - bar.n)
        return run

    def _advance(self, run: Run, evaluations: int, rival: Run | None = None) -> Run:
        limits = np.int32(evaluations), np.int32(self.max_steps), self.tolerance
        rival = run if rival is None else rival  # one that has not converged stops nothing
        return _advance(self._constant, self.stepper, run, rival, self.key, *limits)

    def minimum(self, run: Run) -> tuple[Theta, Array]:
        """The best point and its loss, differentiable in whatever the objective closed over."""
        if not is_traced(self.objective):
            return run.best, run.loss
        return implicit_minimum(self.objective, run.best, run.loss, run.status, self.key)


def _constant(tree: PyTree) -> PyTree:
    if is_traced(tree):
        return jax.lax.stop_gradient(tree)
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jax.device_put(x), tree)


@jax.jit(static_argnames="size")
def _begin(stepper: Stepper, theta: Theta, size: int) -> Run:
    history = jnp.full(size, jnp.nan, float_dtype())
    counts = jnp.full((), -1, int), jnp.full((), RUNNING, int)
    return Run(theta, stepper.init(theta), theta, history[0], history, *counts)


@jax.jit
def _advance(
    objective: Traced,
    stepper: Stepper,
    run: Run,
    rival: Run,
    key: Array | None,
    evaluations: Array,
    max_steps: Array,
    tolerance: Array,
) -> Run:
    # A line search needs one function; other optimisers get fresh draws, as for minibatches.
    is_stochastic = key is not None and not isinstance(stepper, LBFGS)

    def evaluate(carry: tuple[Run, Array]) -> tuple[Run, Array]:
        run, done = carry
        draw = jax.random.fold_in(key, run.steps + 1) if is_stochastic else key  # pyright: ignore
        loss, gradient = jax.value_and_grad(objective)(run.theta, draw)
        first, lowest = (
            jnp.abs(jnp.where(run.steps < 0, loss, x)) for x in (run.history[0], run.loss)
        )
        scale = jnp.maximum(lowest, jnp.minimum(first, 1))
        step = stepper.step(
            run.state, Evaluation(run.theta, loss, gradient, draw, run.loss, scale, tolerance)
        )
        # The lowest of noisy losses is only the luckiest, so a stochastic run keeps its latest.
        improved = step.accepted & (is_stochastic | ~(loss > run.loss))
        best, least = choose(improved, (run.theta, loss), (run.best, run.loss))
        steps = run.steps + step.accepted
        shown = least if isinstance(stepper, LBFGS) else loss  # which rises only by rounding
        history = run.history.at[steps].set(jnp.where(step.accepted, shown, run.history[steps]))
        is_spent = (step.status == RUNNING) & (steps >= max_steps)
        status = jnp.where(is_spent, Status.OUT_OF_STEPS.value, step.status).astype(int)
        apart = jnp.abs(ravel_pytree(best)[0] - ravel_pytree(rival.best)[0]).max(initial=0)
        is_just_above = (rival.loss <= least) & (least <= rival.loss + 1e-3 * scale)
        has_met = (rival.status == Status.OK.value) & is_just_above & (apart < 0.25)
        status = jnp.where(has_met & (status == RUNNING), Status.STALLED.value, status)
        return Run(step.theta, step.state, best, least, history, steps, status), done + 1

    def goes_on(carry: tuple[Run, Array]) -> Array:
        return (carry[0].status == RUNNING) & (carry[1] < evaluations)

    return jax.lax.while_loop(goes_on, evaluate, (run, jnp.zeros((), int)))[0]


@jax.custom_jvp
def implicit_minimum(
    objective: Traced, theta: Theta, loss: Array, status: Array, key: Array | None
) -> tuple[Theta, Array]:
    return theta, loss


@implicit_minimum.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    # The gradient stays zero at a minimum, so H dtheta = -(the change in the gradient).
    objective, _, _, status, key = primals
    theta, loss = with_its_rule(implicit_minimum, *primals)
    x, unravel = ravel_pytree(theta)

    def value(objective: Traced, x: Array) -> Array:
        return objective(unravel(x), key)

    _, (dloss, dgradient) = jax.jvp(
        lambda objective: jax.value_and_grad(value, 1)(objective, x), (objective,), tangents[:1]
    )
    # The pseudo-inverse leaves alone the directions on which the loss does not depend. With a unit
    # diagonal, which those are does not depend on the parameters' units.
    H = jax.hessian(value, 1)(objective, x)
    units = jax.lax.stop_gradient(safe_divide(1, jnp.sqrt(jnp.abs(jnp.diagonal(H)))))
    inverse = jnp.linalg.pinv(units[:, None] * H * units, hermitian=True)
    changes = unravel(-units * dot(inverse, units * dgradient)), dloss
    return (theta, loss), nan_unless(status == Status.OK.value, changes)
