"""Measures of dependence: inner products of centred kernel matrices."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kerneljax.core.arrays import dot, safe_divide, safe_sqrt, weighted_mean
from kerneljax.core.failure import Info
from kerneljax.core.mesh import Axes
from kerneljax.kernels.admission import admit
from kerneljax.kernels.base import Kernel, check_kernel_type
from kerneljax.kernels.dot_product import Linear
from kerneljax.kernels.pairs import Points
from kerneljax.linalg.ring import tile_sum
from kerneljax.linalg.special import not_below_zero
from kerneljax.linalg.sums import AtOptimum
from kerneljax.stats.batches import AxisName, never_pooled, of_one_kernel, over_global_batch
from kerneljax.stats.samples import (
    Sample,
    check_estimator,
    is_one_point,
    judged,
    off_diagonal,
    paired,
    recentred,
    row_sums,
    survives_rounding,
)


@over_global_batch(("X", "Y", "mask"))
def hsic(
    kernel_x: Kernel,
    kernel_y: Kernel,
    X: Any,
    Y: Any,
    estimator: str = "unbiased",
    *,
    mask: Any = None,
    axis_name: AxisName = None,
    return_info: bool = False,
) -> Any:
    """The Hilbert-Schmidt independence criterion of paired rows: O(n^2) time, O(n) memory.

    The `"biased"` estimator is $\\text{tr}(KHLH) / n^2$. The `"unbiased"` one, of Song et al.
    (2012), needs four rows and can be negative. Each variable has its own kernel, because each
    needs its own lengthscale. `axis_name` is as for `mmd2`.

    >>> print(f"{kj.hsic(kj.Linear(), kj.Linear(), [0, 2], [0, 6], 'biased'):.1f}")
    9.0
    """
    arguments = _checked([kernel_x, kernel_y], {"X": X, "Y": Y}, estimator, mask)
    value, info = compute_hsic(*arguments, estimator, axis_name or ())
    return info.deliver_number(value, return_info)


@never_pooled
def cka(
    kernel_x: Kernel,
    kernel_y: Kernel,
    X: Any,
    Y: Any,
    estimator: str = "biased",
    *,
    mask: Any = None,
    return_info: bool = False,
) -> Any:
    """Centred kernel alignment: `hsic(X, Y) / sqrt(hsic(X, X) hsic(Y, Y))`, and 0 for a constant.

    The `"biased"` form is between 0 and 1. With few rows or many features it is large even for
    independent variables, which the `"unbiased"` form corrects.

    >>> print(f"{kj.cka(kj.Linear(), kj.Linear(), [0, 1, 3], [5, 3, -1]):.2f}")
    1.00
    """
    arguments = _checked([kernel_x, kernel_y], {"X": X, "Y": Y}, estimator, mask)
    value, info = _cosine(*arguments, estimator)
    return info.deliver_number(value, return_info)


@never_pooled
def alignment(
    kernel: Kernel,
    X: Any,
    y: Any,
    *,
    centered: bool = True,
    mask: Any = None,
    return_info: bool = False,
) -> Any:
    """Kernel-target alignment: the cosine between $K$ and $y y^T$, both centred unless told not.

    `y` holds real targets, labels of -1 and 1, or one-hot rows for several classes.

    >>> print(f"{kj.alignment(kj.RBF(), [0, 0, 9, 9], [-1, -1, 1, 1]):.2f}")
    1.00
    """
    arguments = _checked([kernel, Linear()], {"X": X, "y": y}, "biased", mask)
    value, info = _cosine(*arguments, "biased" if centered else "uncentred")
    return info.deliver_number(value, return_info)


@never_pooled
def dhsic(
    kernels: Sequence[Kernel],
    variables: Sequence[Any],
    *,
    mask: Any = None,
    return_info: bool = False,
) -> Any:
    """The dHSIC of Pfister et al. (2018), which tends to zero under joint independence.

    It takes one kernel for each variable, and for two variables equals the biased `hsic`.

    >>> a, b = np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1])
    >>> print(f"{kj.dhsic([kj.RBF(0.1)] * 3, [a, b, a ^ b]):.3f}")
    0.125
    """
    if len(kernels) != len(variables) or len(variables) < 2:
        raise ValueError(
            f"dhsic needs two or more variables and a kernel for each, but got {len(kernels)} "
            f"kernels and {len(variables)} variables."
        )
    named = {f"variables[{i}]": values for i, values in enumerate(variables)}
    value, info = _dhsic(*_checked(kernels, named, "biased", mask))
    return info.deliver_number(value, return_info)


def _checked(
    kernels: Sequence[Kernel], variables: dict[str, Any], estimator: str, mask: Any
) -> tuple[list[Kernel], list[Sample]]:
    check_estimator(estimator)
    for kernel in kernels:
        check_kernel_type(kernel)
    inputs, samples = paired(variables, mask, least_rows(estimator))
    return [admit(kernel, rows) for kernel, rows in zip(kernels, inputs, strict=True)], samples


def least_rows(estimator: str) -> int:
    return 4 if estimator == "unbiased" else 2


class Centred(NamedTuple):
    """A kernel matrix whose centred entries are `K_ij - offsets_i - offsets_j`."""

    kernel: Kernel
    points: Points
    offsets: Array
    is_constant: Array
    is_resolved: Array


def centring(sums: Array, weights: Array, unbiased: bool) -> Array:
    """The offsets that zero the row sums, which for `unbiased` leave out the diagonal."""
    n = weights.sum()
    total = jnp.sum(sums * weights, axis=-1, keepdims=True)
    return (sums - total / (2 * (n - unbiased))) / (n - 2 * unbiased)


def centred(
    kernel: Kernel, sample: Sample, estimator: str, recentre: bool = True, axes: Axes = ()
) -> Centred:
    sample = recentred(kernel, [sample])[0] if recentre and estimator != "uncentred" else sample
    points, weights = kernel.points(sample.values), sample.mass()
    if estimator == "uncentred":
        return Centred(kernel, points, 0 * weights, jnp.asarray(False), jnp.asarray(True))
    unbiased = estimator == "unbiased"
    offsets = centring(row_sums(kernel, points, weights, unbiased, axes), weights, unbiased)
    own, mean = weighted_mean(kernel.diagonal(points), weights), 2 * weighted_mean(offsets, weights)
    is_constant = is_one_point(sample.values)
    return Centred(
        kernel,
        points,
        offsets,
        is_constant,
        is_constant | survives_rounding(own, mean, sample.count()),
    )


def _product(
    distinct: bool, kernels: list[Kernel], a: Any, u: Array, b: Any, v: Array, same: Any
) -> Array:
    tiles = [
        kernel.tile(rows, columns, same) - left.value[:, None] - right.value
        for kernel, (rows, left), (columns, right) in zip(kernels, a, b, strict=True)
    ]
    return dot(u, dot(off_diagonal(tiles[0] * tiles[-1], distinct and same), v))


def _inner(matrices: list[Centred], weights: Array, estimator: str, axes: Axes = ()) -> Array:
    """The normalised inner product of two centred matrices, or of one with itself."""
    unbiased, n = estimator == "unbiased", weights.sum()
    # Centring is a projection, so the sum is stationary in the offsets.
    rows = [(matrix.points, AtOptimum(matrix.offsets)) for matrix in matrices]
    kernels = [matrix.kernel for matrix in matrices]
    value = tile_sum(functools.partial(_product, unbiased), kernels, (rows, weights), axes=axes)
    value /= n * (n - 3 * unbiased)
    residue = jnp.where(matrices[0].is_constant | matrices[-1].is_constant, value, 0)
    return value - jax.lax.stop_gradient(residue)


@jax.jit(static_argnames=("estimator", "axes"))
def compute_hsic(
    kernels: list[Kernel], samples: list[Sample], estimator: str, axes: Axes = ()
) -> tuple[Array, Info]:
    """`hsic` on checked inputs."""
    K, L = (centred(*pair, estimator, axes=axes) for pair in zip(kernels, samples, strict=True))
    value = _inner([K, L], samples[0].mass(), estimator, axes)
    value = value if estimator == "unbiased" else not_below_zero(value)
    has_enough = samples[0].count() >= least_rows(estimator)
    return of_one_kernel(kernels, axes, *judged(value, has_enough, K.is_resolved & L.is_resolved))


@jax.jit(static_argnames="estimator")
def _cosine(kernels: list[Kernel], samples: list[Sample], estimator: str) -> tuple[Array, Info]:
    K, L = (centred(*pair, estimator) for pair in zip(kernels, samples, strict=True))
    KL, KK, LL = (_inner(pair, samples[0].mass(), estimator) for pair in ([K, L], [K], [L]))
    value = safe_divide(KL, safe_sqrt(KK) * safe_sqrt(LL)) + 0 * KL
    return judged(value, samples[0].count() >= least_rows(estimator), K.is_resolved & L.is_resolved)


def _joint(kernels: list[Kernel], a: Any, u: Array, b: Any, v: Array, same: Any) -> Array:
    tiles = [kernel.tile(x, y, same) for kernel, x, y in zip(kernels, a, b, strict=True)]
    return dot(u, dot(math.prod(tiles), v))


@jax.jit
def _dhsic(kernels: list[Kernel], samples: list[Sample]) -> tuple[Array, Info]:
    # The squared MMD between the joint distribution and the product of its marginals.
    shares, n = samples[0].shares(), samples[0].count()
    points = [kernel.points(sample.values) for kernel, sample in zip(kernels, samples, strict=True)]
    rows = jnp.stack([row_sums(*pair, shares, False) for pair in zip(kernels, points, strict=True)])
    apart, mixed = jnp.prod(dot(rows, shares)), dot(jnp.prod(rows, axis=0), shares)
    value = tile_sum(_joint, kernels, (points, shares)) + apart - 2 * mixed
    own = dot(math.prod(k.diagonal(p) for k, p in zip(kernels, points, strict=True)), shares)
    is_resolved = survives_rounding(own, mixed, n, value) | is_one_point(
        [s.values for s in samples]
    )
    return judged(not_below_zero(value), n >= 2, is_resolved)
