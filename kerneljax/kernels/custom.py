"""A kernel from a plain function, with no class to write."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kerneljax.core.arrays import float_dtype
from kerneljax.core.module import is_numeric
from kerneljax.kernels.base import Kernel


class Custom(Kernel):
    """A kernel from a function of two points, `function(x, y)`.

    Given `params`, it is called as `function(params, x, y)`, and they train.

    >>> k = kj.Custom(lambda x, y: jnp.minimum(x, y).sum())
    >>> print(k.diag([1, 2]))
    [1. 2.]
    """

    function: Callable[..., Any]
    params: Any = None

    def pair(self, x: Any, y: Any) -> Array:
        x, y = (p if isinstance(p, jax.Array) else _as_point(p) for p in (x, y))
        return self.function(x, y) if self.params is None else self.function(self.params, x, y)


def _as_point(point: Any) -> Any:
    is_structured = isinstance(point, tuple | dict) or not is_numeric(point)
    return point if is_structured else jnp.atleast_1d(jnp.asarray(point, float_dtype()))
