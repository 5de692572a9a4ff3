"""The kinds of field that a `Module` can have, and the constraints on trained ones."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

if TYPE_CHECKING:

    class Parameter:
        """A field that takes numbers, lists or `fixed` values, and reads as an array."""

        def __get__(self, instance: Any, owner: Any) -> Array: ...
        def __set__(self, instance: Any, value: Any) -> None: ...

else:
    Parameter = Array


@dataclasses.dataclass(frozen=True)
class Constraint:
    """An interval, with a smooth map onto it from the real line."""

    low: float = -math.inf
    high: float = math.inf
    includes_low: bool = False
    max_ndim: int | None = None
    maskable: bool = False

    def holds(self, value: Any) -> Any:
        above = value >= self.low if self.includes_low else value > self.low
        return (above & (value < self.high)) | (
            (value != value) & (self.maskable and value.ndim > 0)
        )

    @jax.jit(static_argnums=0)
    def to_free(self, value: Array) -> Array:
        if self.high < math.inf:
            return jax.scipy.special.logit((value - self.low) / (self.high - self.low))
        if self.low > -math.inf:
            # A start on the boundary must still be a finite number.
            return jnp.log(jnp.maximum(value - self.low, jnp.finfo(value.dtype).tiny ** 0.9))
        return value

    @jax.jit(static_argnums=0)
    def from_free(self, free: Array) -> Array:
        if self.high < math.inf:
            return self.low + (self.high - self.low) * jax.nn.sigmoid(free)
        return self.low + jnp.exp(free) if self.low > -math.inf else free

    def __str__(self) -> str:
        if self.high < math.inf:
            return f"strictly between {self.low:g} and {self.high:g}"
        if self.low > -math.inf:
            return "non-negative" if self.includes_low else "positive"
        return "finite"


REAL = Constraint()


def positive(
    default: Any = dataclasses.MISSING,
    *,
    allow_zero: bool = False,
    max_ndim: int | None = None,
    maskable: bool = False,
) -> Any:
    """A trainable field that stays above zero; optimisers move its logarithm.

    `max_ndim=0` admits scalars only, and `max_ndim=1` vectors too. A `maskable` vector has one
    entry a data row, and may be NaN in rows that will be masked.

    >>> class Decay(kj.Module):
    ...     rate: jax.Array = kj.positive(default=2.0)
    >>> Decay()
    Decay(rate=2)
    """
    constraint = Constraint(0.0, includes_low=allow_zero, max_ndim=max_ndim, maskable=maskable)
    return eqx.field(default=default, metadata={"constraint": constraint})


def interval(
    low: float, high: float, default: Any = dataclasses.MISSING, *, max_ndim: int | None = None
) -> Any:
    """A trainable field that stays strictly between two finite bounds; optimisers move its logit.

    >>> class Blend(kj.Module):
    ...     share: jax.Array = kj.interval(0.0, 1.0)
    >>> Blend(1.5)
    Traceback (most recent call last):
    ValueError: share must be strictly between 0 and 1, but is 1.5.
    """
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"An interval needs finite bounds with low < high, not {low} and {high}.")
    constraint = Constraint(low, high, max_ndim=max_ndim)
    return eqx.field(default=default, metadata={"constraint": constraint})


def data(default: Any = dataclasses.MISSING) -> Any:
    """A field of arrays that is stored as given and never trained: inputs, draws, results."""
    return eqx.field(default=default, metadata={"data": True})


def static(default: Any = dataclasses.MISSING, *, kw_only: bool = False) -> Any:
    """A hashable field that is part of the structure: each new value compiles anew."""
    return eqx.field(default=default, static=True, kw_only=kw_only)
