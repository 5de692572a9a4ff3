"""Host numbers that keep all their digits in float32.

A search narrows until its points and values differ in their last digits, and a user's units may
put those far from zero: a time in Unix seconds, or an energy of -76.4021.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from kerneljax.core.arrays import USE_X64, float_dtype, is_traced
from kerneljax.core.failure import NumericalError
from kerneljax.core.inputs import as_numbers

# Three float32 hold the 53 bits of a float64.
PARTS = 3


def split(values: Any, name: str) -> Any:
    """`values` as a sum over a new last axis, whose first term is their nearest float."""
    rest = as_numbers(values, name)
    if is_traced(rest):
        return jnp.pad(
            rest.astype(float_dtype())[..., None], [(0, 0)] * rest.ndim + [(0, PARTS - 1)]
        )
    rest, parts = np.asarray(rest, np.float64), []
    if np.any(np.isfinite(rest) & (np.abs(rest) > np.finfo(float_dtype()).max / 4)):
        raise NumericalError(f"{name} overflows {float_dtype()}. Scale it down. {USE_X64}")
    for _ in range(PARTS):
        parts.append(rest.astype(float_dtype()))
        rest = np.subtract(rest, parts[-1], np.zeros_like(rest), where=np.isfinite(rest))
    return np.stack(parts, axis=-1)


def join(parts: Any) -> Any:
    """The inverse of `split`: NumPy float64, or under a transform the working dtype."""
    return parts.sum(axis=-1) if is_traced(parts) else np.asarray(parts, np.float64).sum(axis=-1)


def difference(a: Array, b: Array) -> Array:
    """`a - b` in the working dtype, accurate however close they are."""
    return jnp.sum(a - b, axis=-1)
