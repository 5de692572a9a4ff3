"""Two ways to solve the dual on a working set, whose kernel matrix is at hand."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from kerneljax.core.arrays import by_row, epsilon
from kerneljax.core.rules import repeat
from kerneljax.linalg.platform import tuning
from kerneljax.linalg.products import dot
from kerneljax.linalg.qp.problem import slopes

# A bound only: from the previous multiplier, Newton's method needs two or three.
_PROJECTION_STEPS = 100


class Block(NamedTuple):
    """Minimise `x.K x / 2 - residual.x` for `lower <= x <= upper`, with zero sums on the last axis.

    `x` is the change in the weights, which float32 resolves more finely than the weights.
    `sizes` is the diagonal of `K`, made positive.
    """

    K: Array
    sizes: Array
    residual: Array
    lower: Array
    upper: Array

    def gap(self, x: Array, residual: Array) -> Array:
        up, down = slopes(x, residual, self.lower, self.upper)
        return jnp.max(jnp.sum(jnp.stack([up, -down]).max(-1), axis=0))


def project(
    z: Array, scale: Array, lower: Array, upper: Array, guess: Array
) -> tuple[Array, Array]:
    """`x = clip(scale * (z - shift))` with zero sums on the last axis, and that shift.

    The sum is piecewise linear in the shift, so Newton's method ends exactly, on the right piece.
    A bracket keeps it from cycling. The box must hold zero.
    """

    def improve(state: tuple) -> tuple[tuple, Array]:
        _, shift, low, high = state
        x = scale * (z - shift)
        slope = jnp.where((lower < x) & (x < upper), scale, 0)
        x = jnp.clip(x, lower, upper)
        excess, slope, size = jnp.stack([x, slope, jnp.abs(x)]).sum(-1, keepdims=True)
        low, high = jnp.where(excess > 0, shift, low), jnp.where(excess > 0, high, shift)
        newton = shift + excess / slope
        following = jnp.where((low < newton) & (newton < high), newton, (low + high) / 2)
        goes_on = (jnp.abs(excess) > 2 * epsilon() * size) & (newton != shift)
        goes_on &= (low < following) & (following < high)
        return (shift, jnp.where(goes_on, following, shift), low, high), goes_on.any()

    reach = 2 * jnp.abs(z).max(-1, keepdims=True)
    guess = jnp.clip(guess, -reach, reach)
    state = guess, guess, -reach, reach
    # Each trip of a loop makes an accelerator wait for the host. A finished state stays as it is.
    for _ in range(0 if tuning().is_cpu else 3):
        state, _ = improve(state)
    shift = repeat(improve, state, _PROJECTION_STEPS)[0]
    return jnp.clip(scale * (z - shift), lower, upper), shift


def accelerated_gradient(block: Block, tol: Array, max_steps: Array) -> Array:
    """FISTA in the metric of the diagonal, with restarts, and a step that follows the curvature.

    NaN if the objective overflows, since no further round would get anywhere.
    """
    sizes = by_row(block.sizes, block.residual)

    def step(state: tuple) -> tuple[tuple, Array]:
        (x, residual, ahead, residual_ahead), shift, curvature, age, _ = state
        metric = curvature * sizes
        new, shift = project(
            metric * ahead + residual_ahead, 1 / metric, block.lower, block.upper, shift
        )
        new_residual = block.residual - dot(block.K, new)
        move = new - ahead
        terms = [
            move * (residual_ahead - new_residual),
            move * move * sizes,
            move * (new - x) * sizes,
        ]
        bend, length, agreement = jnp.stack(terms).reshape(3, -1).sum(-1)
        accepted = bend <= curvature * length
        age = jnp.where(agreement < 0, 0, age + accepted)
        momentum = jnp.maximum(age - 1, 0) / (age + 2)
        following = jnp.stack(
            [
                new,
                new_residual,
                new + momentum * (new - x),
                new_residual + momentum * (new_residual - residual),
            ]
        )
        vectors = jnp.where(accepted, following, state[0])
        curvature = jnp.where(accepted, 0.9 * curvature, 1.5 * bend / length)
        curvature = jnp.maximum(curvature, epsilon())
        gap = jnp.where(accepted, block.gap(new, new_residual), jnp.inf)
        gap = jnp.where(jnp.isfinite(bend + length), gap, jnp.nan)
        return (vectors, shift, curvature, age, gap), (gap > tol) & (curvature < jnp.inf)

    zero, one = jnp.zeros_like(block.residual), jnp.ones_like(tol)
    vectors = jnp.stack([zero, block.residual, zero, block.residual])
    state = vectors, zero[..., :1], one, 0 * one, jnp.inf * one
    vectors, *_, gap = repeat(step, state, max_steps)
    return jnp.where(jnp.isnan(gap), jnp.nan, vectors[0])


def pair_updates(block: Block, tol: Array, max_steps: Array) -> Array:
    """Exact steps on two weights, the second chosen by the gain that the curvature allows.

    They are cheap and short, so five count as one of `max_steps`.
    """
    K, sizes, lower, upper = block.K, jnp.diagonal(block.K), block.lower, block.upper
    least = epsilon() * block.sizes
    index = jnp.arange(lower.size).reshape(lower.shape)

    def step(state: tuple) -> tuple[tuple, Array]:
        x, residual = state
        up, down = slopes(x, residual, lower, upper)
        if x.ndim == 1:
            i = jnp.argmax(up)
            gains, bends = up[i] - down, jnp.maximum(sizes[i] + sizes - 2 * K[i], least)
            j = jnp.argmax(gains * jnp.abs(gains) / bends)
            gap, length, column = gains.max(), gains[j] / bends[j], K[i] - K[j]
        else:  # two outputs of one point
            gains = up.max(-1) - down.min(-1)
            row = jnp.argmax(gains)
            i, j = index[row, jnp.argmax(up[row])], index[row, jnp.argmin(down[row])]
            gap, length = gains[row], gains[row] / (2 * block.sizes[row])
            column = K[row][:, None] * (1.0 * (index[row] == i) - (index[row] == j))
        room = jnp.minimum((upper - x).ravel()[i], (x - lower).ravel()[j])
        length = jnp.maximum(jnp.minimum(length, room), 0)
        x = x + jnp.where(index == i, length, 0) - jnp.where(index == j, length, 0)
        return (jnp.clip(x, lower, upper), residual - length * column), gap > tol

    return repeat(step, (jnp.zeros_like(lower), block.residual), 5 * max_steps)[0]
