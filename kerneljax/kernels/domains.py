"""Checks for kernels that take only some numbers. Concrete inputs raise; traced ones give NaN.

Such a kernel sets `checks_inputs`, so that its `prepare` also runs where the values can be seen.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import is_traced, nan_unless
from kerneljax.core.mesh import on_host
from kerneljax.kernels.pairs import as_vectors


def restricted(values: Array, is_valid: Array, kernel: Any, expected: str) -> Array:
    """`values`, with NaN where they are not valid."""
    if not is_traced(is_valid) and len(bad := on_host(values)[~on_host(is_valid)]):
        raise ValueError(
            f"X holds {bad[0]:g}, but the inputs of {type(kernel).__name__} are {expected}."
        )
    return nan_unless(is_valid, values)


def indices(X: PyTree, count: int, kernel: Any, noun: str) -> Array:
    """Inputs that number `count` things, as integers. An invalid one becomes `count`."""
    numbers, expected = as_vectors(X), f"{noun} numbers, from 0 to {count - 1}"
    if numbers.shape[1] != 1:
        raise ValueError(
            f"X has shape {numbers.shape}, but the inputs of {type(kernel).__name__} are "
            f"{expected}, in one column."
        )
    is_valid = (numbers >= 0) & (numbers < count) & (numbers % 1 == 0)
    numbers = restricted(numbers, is_valid, kernel, expected)
    return jnp.where(is_valid, numbers, count)[:, 0].astype(np.int32)


def rows_of(table: Array, X: PyTree, kernel: Any, noun: str) -> Array:
    """The rows of `table` that the inputs number."""
    return table.at[indices(X, len(table), kernel, noun)].get(mode="fill", fill_value=jnp.nan)
