"""Moving the origin of a linear kernel into the data, where its values no longer cancel.

Weights that sum to zero are the same about any origin; only the bias differs.
"""

from typing import NamedTuple

import jax
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import as_columns, weighted_mean
from kerneljax.kernels.algebra import Scaled, Sum
from kerneljax.kernels.base import Kernel
from kerneljax.kernels.dot_product import Constant, Linear, Polynomial
from kerneljax.kernels.stationary import Laplacian, Periodic, Stationary
from kerneljax.linalg.products import dot


class Origin(NamedTuple):
    """A point, and how much larger the bias is when inputs are measured from it."""

    point: Array
    lift: Array


def _linear_parts(kernel: Kernel) -> list[Array | float] | None:
    """The factor on each `x.y` in a sum; None if a shift changes the kernel in any other way."""
    if type(kernel) is Linear or (type(kernel) is Polynomial and kernel.degree == 1):
        return [1.0]
    if isinstance(kernel, Scaled):
        factors = _linear_parts(kernel.kernel)
        return factors and [kernel.scale * factor for factor in factors]
    if isinstance(kernel, Sum):
        parts = [own for part in kernel.parts if (own := _linear_parts(part)) is not None]
        return [f for own in parts for f in own] if len(parts) == len(kernel.parts) else None
    return [] if isinstance(kernel, Constant | Stationary | Laplacian | Periodic) else None


def centre_of(kernel: Kernel, X: PyTree, weights: Array) -> Array | None:
    """The point to measure inputs from, or None if they are to be left as they are."""
    if not _linear_parts(kernel) or not isinstance(X, jax.Array):
        return None
    return jax.lax.stop_gradient(weighted_mean(X, weights))


def measured_from(centre: Array | None, X: PyTree) -> PyTree:
    return X if centre is None else X - centre


def restore(
    kernel: Kernel, X: PyTree, centre: Array | None, w: Array, bias: Array
) -> tuple[Array, Origin | None]:
    """The bias for `X` itself, from a fit on `X - centre`."""
    if centre is None:
        return bias, None
    lift = sum(_linear_parts(kernel) or ()) * dot(centre.ravel(), dot(as_columns(X - centre).T, w))
    return bias - lift, Origin(centre, lift)
