"""Keeping a statistic clear of rounding, and reporting when that has failed.

Each statistic is a small difference of means of a kernel. Where the kernel is nearly constant on
the data, nearly all of their digits cancel.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PyTree

from kerneljax.core.arrays import central_row, epsilon, take
from kerneljax.core.failure import Info, Status
from kerneljax.core.inputs import shape_of
from kerneljax.kernels.algebra import Scaled, Sum
from kerneljax.kernels.base import Kernel
from kerneljax.kernels.discrepancy import Energy
from kerneljax.kernels.dot_product import Linear
from kerneljax.kernels.pairs import Points, as_vectors
from kerneljax.stats.samples import Sample


def typical_value(kernel: Kernel, a: Points, b: Points) -> Array:
    """One value of the kernel. With this subtracted, a nearly constant kernel sums accurately."""
    kernel, a, b = jax.lax.stop_gradient((kernel, take(a, slice(1)), take(b, slice(-1, None))))
    return kernel.diagonal(a, b)[0]


def recentred(kernel: Kernel | None, samples: Sequence[Sample]) -> list[Sample]:
    """The samples moved to the origin, if that lessens rounding and changes no statistic."""
    if not _gains_by_centring(kernel):
        return list(samples)
    origin = central_row(as_vectors(samples[0].values))
    return [sample._replace(values=as_vectors(sample.values) - origin) for sample in samples]


def _gains_by_centring(kernel: Kernel | None) -> bool:
    """Whether its values grow away from the origin, only by terms that cancel in a statistic."""
    if isinstance(kernel, Sum):
        return all(map(_gains_by_centring, kernel.parts))
    if isinstance(kernel, Scaled):
        return _gains_by_centring(kernel.kernel)
    return type(kernel) in (Linear, Energy)


def is_one_point(*values: PyTree) -> Array:
    """Whether all rows of all the samples are equal. A statistic is then truly zero, not lost."""
    first = take(values[0], 0)
    if any(shape_of(take(other, 0)) != shape_of(first) for other in values):
        return jnp.asarray(False)
    equal = [jax.tree.map(lambda leaf, x: jnp.all(leaf == x), other, first) for other in values]
    return jnp.all(jnp.stack(jax.tree.leaves(equal)))


def survives_rounding(own: Array, mean: Array, n: ArrayLike, value: ArrayLike = 0.0) -> Array:
    """Whether rounding is under 1% of a statistic's `value` plus its sampling error on n rows.

    `own` is the mean of `k(x, x)` and `mean` that of `k(x, y)`. Their difference is half the mean
    squared distance in feature space, which sets the scale of any statistic.
    """
    return epsilon() * own <= 1e-2 * (jnp.abs(value) + jnp.abs(own - mean) / jnp.sqrt(n))


def judged(
    value: Array, enough_rows: ArrayLike, is_resolved: ArrayLike = True
) -> tuple[Array, Info]:
    """The statistic, as NaN if it cannot be trusted, and the report."""
    info = (
        Info.of()
        .require(enough_rows, Status.TOO_FEW_ROWS)
        .require(jnp.isfinite(value).all(), Status.NOT_FINITE)
        .require(is_resolved, Status.CANCELLATION)
    )
    return info.guard(value), info
