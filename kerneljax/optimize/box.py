"""Maximising a cheap function of a few numbers inside a box, from many starts at once."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from kerneljax.core.arrays import epsilon, nan_unless
from kerneljax.core.failure import Status
from kerneljax.core.programs import trace
from kerneljax.linalg.products import dot
from kerneljax.optimize.descent import implicit_minimum
from kerneljax.optimize.steppers import choose

# As fractions of the box's side.
_FIRST_STEP, _LONGEST_STEP = 0.03, 0.25


class _Climb(NamedTuple):
    """Projected BFGS from one start, which tries `length` times its next step."""

    x: Array
    value: Array
    gradient: Array
    inverse: Array  # of the negative Hessian; zero until a step has measured it
    length: Array
    trial: Array


def maximize_in_box(
    function: Callable[[Array], Array], starts: Array, upper: Array, max_steps: int
) -> tuple[Array, Array]:
    """The highest point found in `[0, upper]`, and its value; NaN if no value was finite.

    `function` takes `(m, d)` to `(m,)`, row by row, and each step calls it once for all the
    `starts`. The sides of the box are 1, or 0 for a coordinate that is held. The point is
    differentiated implicitly, in what `function` closes over.
    """
    traced = trace(function, starts)
    constant, starts = lax.stop_gradient((traced, starts))
    tolerance = max(1e-7, epsilon() ** 0.5 / 4)

    def step(state: tuple[_Climb, int]) -> tuple[_Climb, int]:
        values, pullback = jax.vjp(constant, state[0].trial)
        gradients = pullback(jnp.ones_like(values))[0]
        return jax.vmap(_advance, (0, 0, 0, None))(state[0], values, gradients, upper), state[1] + 1

    def goes_on(state: tuple[_Climb, int]) -> Array:
        moves = jnp.any(jnp.abs(state[0].trial - state[0].x) > tolerance)
        return (state[1] == 0) | (moves & (state[1] < max_steps))

    (m, d), ones = starts.shape, jnp.ones_like(starts[:, 0])
    first = _Climb(starts, -jnp.inf * ones, 0 * starts, jnp.zeros((m, d, d)), ones, starts)
    end, _ = lax.while_loop(goes_on, step, (first, 0))
    best = jnp.argmax(end.value)
    x, value = end.x[best], end.value[best]
    is_free = (x > 0) & (x < upper)

    def loss(theta: dict[str, Array], _: None) -> Array:
        return -traced(jnp.broadcast_to(jnp.where(is_free, theta["x"], x), (m, d)))[0]

    status = jnp.asarray(Status.OK.value)
    theta, least = implicit_minimum(trace(loss, {"x": x}, None), {"x": x}, -value, status, None)
    return nan_unless(jnp.isfinite(value), (theta["x"], -least))


def _advance(climb: _Climb, value: Array, gradient: Array, upper: Array) -> _Climb:
    """The next trial, given the value and the gradient at this one."""
    s = climb.trial - climb.x
    is_finite = jnp.isfinite(value) & jnp.isfinite(gradient).all()
    accepted = is_finite & (value > climb.value + 1e-4 * jnp.abs(dot(climb.gradient, s)))
    y, eye = (climb.gradient - gradient) * (s != 0), jnp.eye(len(s))
    is_curved = dot(s, y) > epsilon() * jnp.linalg.norm(s) * jnp.linalg.norm(y)
    H = jnp.where(climb.inverse.any(), climb.inverse, eye * dot(s, y) / dot(y, y))
    shift = eye - jnp.outer(s, y) / dot(s, y)
    H = dot(dot(shift, H), shift.T) + jnp.outer(s, s) / dot(s, y)
    H = jnp.where(accepted & is_curved & jnp.isfinite(H).all(), H, climb.inverse)
    # Where the function is not concave, the steps grow until it is.
    length = jnp.where(
        accepted, jnp.where(is_curved | ~s.any(), 1, 3 * climb.length), climb.length / 4
    )
    x, value, gradient = choose(accepted, (climb.trial, value, gradient), climb[:3])

    is_free = jnp.where(gradient > 0, x < upper, x > 0)
    direction = is_free * dot(jnp.where(H.any(), H, eye), is_free * gradient)
    size = jnp.maximum(jnp.abs(direction).max(), jnp.finfo(x.dtype).tiny)
    full = jnp.where(H.any(), jnp.minimum(size, _LONGEST_STEP), _FIRST_STEP)
    trial = jnp.clip(x + jnp.minimum(length * full, _LONGEST_STEP) * (direction / size), 0, upper)
    return _Climb(x, value, gradient, H, length, trial)
