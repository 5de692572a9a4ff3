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
def not_below_zero(x: Array) -> Array:
    """For a square that rounding may have made negative. The derivatives are left as they are."""
    return jnp.maximum(x, 0)


not_below_zero.defjvps(lambda tangent, _value, _x: tangent)


def hadamard(side: int) -> np.ndarray:
    """Sylvester's matrix, for a power of two. SciPy's would double the time of our import."""
    index = np.arange(side)
    return np.where(np.bitwise_count(index[:, None] & index) % 2, -1, 1)
