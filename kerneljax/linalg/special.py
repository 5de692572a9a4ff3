"""Elementwise functions that dominate the cost of a tile."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from kerneljax.linalg.platform import tuning

# The minimax polynomial for (2^f - 1) / f on [-1/2, 1/2]; 2^f is then right to 1e-7.
_POWER_OF_TWO = (0.693146978, 0.240222421, 0.0555073374, 0.00967151281, 0.00132647272)


@jax.custom_jvp
def decay(x: Array) -> Array:
    """`exp(x)` for `x <= 0`. Knowing the sign saves half the work of XLA's float32 CPU routine."""
    if x.dtype != jnp.float32 or not tuning().is_cpu:
        return jnp.exp(x)
    x = jnp.maximum(x * math.log2(math.e), -127.0)
    whole = jax.lax.round(x, jax.lax.RoundingMethod.TO_NEAREST_EVEN)
    fraction = x - whole
    power = _POWER_OF_TWO[-1]
    for coefficient in (*_POWER_OF_TWO[-2::-1], 1.0):
        power = power * fraction + coefficient
    # Adding 1.5 * 2^23 leaves an integer in the low bits; the shift makes it the exponent.
    bits = jax.lax.bitcast_convert_type(whole + (1.5 * 2**23 + 127), jnp.int32) << 23
    return power * jax.lax.bitcast_convert_type(bits, jnp.float32)


decay.defjvps(lambda tangent, value, _x: tangent * value)


@jax.custom_jvp
def cos_and_sin(x: Array) -> tuple[Array, Array]:
    """To about the rounding of `x`. On a CPU, XLA's own take one value at a time."""
    if not tuning().is_cpu:
        return jnp.cos(x), jnp.sin(x)
    turns = x * (0.5 / math.pi)
    turns -= jax.lax.round(turns, jax.lax.RoundingMethod.TO_NEAREST_EVEN)
    folded = jnp.where(jnp.abs(turns) > 0.25, jnp.copysign(0.5, turns) - turns, turns)
    return _sine(0.25 - jnp.abs(turns)), _sine(folded)


@cos_and_sin.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple, tuple]:
    cos, sin = cos_and_sin(*primals)
    return (cos, sin), (-sin * tangents[0], cos * tangents[0])


def _sine(turns: Array) -> Array:
    """Of up to a quarter turn, by Taylor's series."""
    angle, series = 2 * math.pi * turns, 0.0
    for order in range(13 if turns.dtype == jnp.float32 else 21, 0, -2):
        series = 1 / math.factorial(order) - angle**2 * series
    return angle * series


@jax.custom_jvp
def not_below_zero(x: Array) -> Array:
    """For a square that rounding may have made negative. The derivatives are left as they are."""
    return jnp.maximum(x, 0)


not_below_zero.defjvps(lambda tangent, _value, _x: tangent)


def hadamard(side: int) -> np.ndarray:
    """Sylvester's matrix, for a power of two. SciPy's would double the time of our import."""
    index = np.arange(side)
    return np.where(np.bitwise_count(index[:, None] & index) % 2, -1, 1)
