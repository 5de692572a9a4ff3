"""Random numbers that are the same in both precisions, and smooth in their parameters."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kerneljax.core.arrays import float_dtype

_BOOST = 32


def normal(key: Array, *shape: int) -> Array:
    """Standard normal draws."""
    # Only the uniforms are float32: they are exact, while erf_inv's rounding varies with fusion.
    uniform = jax.random.uniform(key, shape, "float32", -1 + 2.0**-24, 1)
    return 2**0.5 * jax.lax.erf_inv(uniform.astype(float_dtype()))


def log_gamma(key: Array, shape: Array, n: int) -> Array:
    """The logarithms of n draws from the gamma distribution of unit rate.

    A rejection sampler would jump as `shape` moves. Instead, `Gamma(a) = Gamma(a + 1) U^(1/a)`
    raises the shape by 32, where Wilson and Hilferty's cube of a normal is right to 2e-4.
    """
    z = normal(key, 2 * _BOOST + 1, n)
    exponentials = (z[1::2] ** 2 + z[2::2] ** 2) / 2
    raised = shape + _BOOST
    start = jnp.log(raised) + 3 * jnp.log1p(z[0] / (3 * jnp.sqrt(raised)) - 1 / (9 * raised))
    return start - jnp.sum(exponentials / (shape + jnp.arange(_BOOST))[:, None], axis=0)
