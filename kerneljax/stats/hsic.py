"""Measures of dependence: inner products of centred kernel matrices."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kerneljax.core.arrays import safe_divide, safe_sqrt
from kerneljax.core.failure import Info
from kerneljax.core.mesh import Axes
from kerneljax.kernels.admission import admit
from kerneljax.kernels.base import Kernel, check_kernel_type
from kerneljax.kernels.dot_product import Linear
from kerneljax.linalg.products import dot
from kerneljax.linalg.ring import tile_sum
from kerneljax.linalg.special import not_below_zero
from kerneljax.stats.batches import AxisName, never_pooled, of_one_kernel, over_global_batch
from kerneljax.stats.centring import Centred, centred, mean_product, uncentred
from kerneljax.stats.rounding import is_one_point, judged, recentred, survives_rounding
from kerneljax.stats.samples import Sample, check_estimator, paired
from kerneljax.stats.sums import row_sums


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

    The `"biased"` estimator is $\\text{tr}(KHLH) / n^2$, for the kernel matrices $K$ of `X` and $L$
    of `Y`, and the centring matrix $H$. The `"unbiased"` one, of Song et al. (2012), needs four
    rows and can be negative. Each variable has its own kernel, because each needs its own
    lengthscale. `axis_name` is as for `mmd2`.

    >>> print(f"{kj.hsic(kj.Linear(), kj.Linear(), [0, 2], [0, 6], 'biased'):.1f}")
    9.0
    """
    arguments = _checked([kernel_x, kernel_y], {"X": X, "Y": Y}, estimator, mask)
    value, info = compute_hsic(*arguments, estimator == "unbiased", axis_name or ())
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
    independent variables, which the `"unbiased"` form corrects. O(n^2) time and O(n) memory.

    >>> print(f"{kj.cka(kj.Linear(), kj.Linear(), [0, 1, 3], [5, 3, -1]):.2f}")
    1.00
    """
    arguments = _checked([kernel_x, kernel_y], {"X": X, "Y": Y}, estimator, mask)
    value, info = _cosine(*arguments, unbiased=estimator == "unbiased", centres=True)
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

    `y` is `(n,)` real targets or labels of -1 and 1, or `(n, t)`, such as one-hot rows for several
    classes. O(n^2) time and O(n) memory.

    >>> print(f"{kj.alignment(kj.RBF(), [0, 0, 9, 9], [-1, -1, 1, 1]):.2f}")
    1.00
    """
    arguments = _checked([kernel, Linear()], {"X": X, "y": y}, "biased", mask)
    value, info = _cosine(*arguments, unbiased=False, centres=bool(centered))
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

    It is the squared MMD between the joint distribution and the product of its marginals, so for
    two variables it equals the biased `hsic`. Each variable has n rows and a kernel of its own,
    and takes O(n^2) time and O(n) memory.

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
    inputs, samples = paired(variables, mask, _fewest_rows(estimator == "unbiased"))
    return [admit(kernel, rows) for kernel, rows in zip(kernels, inputs, strict=True)], samples


def _fewest_rows(unbiased: bool) -> int:
    return 4 if unbiased else 2


def _matrices(
    kernels: list[Kernel], samples: list[Sample], unbiased: bool, axes: Axes = ()
) -> list[Centred]:
    return [
        centred(kernel, recentred(kernel, [sample])[0], unbiased, axes)
        for kernel, sample in zip(kernels, samples, strict=True)
    ]


@jax.jit(static_argnames=("unbiased", "axes"))
def compute_hsic(
    kernels: list[Kernel], samples: list[Sample], unbiased: bool, axes: Axes = ()
) -> tuple[Array, Info]:
    """`hsic` on checked inputs."""
    K, L = _matrices(kernels, samples, unbiased, axes)
    value = mean_product([K, L], samples[0].mass(), unbiased, axes)
    value = value if unbiased else not_below_zero(value)
    has_enough = samples[0].count() >= _fewest_rows(unbiased)
    return of_one_kernel(kernels, axes, *judged(value, has_enough, K.is_resolved & L.is_resolved))


@jax.jit(static_argnames=("unbiased", "centres"))
def _cosine(
    kernels: list[Kernel], samples: list[Sample], unbiased: bool, centres: bool
) -> tuple[Array, Info]:
    K, L = (
        _matrices(kernels, samples, unbiased)
        if centres
        else map(uncentred, kernels, samples, strict=True)
    )
    KL, KK, LL = (mean_product(pair, samples[0].mass(), unbiased) for pair in ([K, L], [K], [L]))
    value = safe_divide(KL, safe_sqrt(KK) * safe_sqrt(LL)) + 0 * KL  # NaN stays, even over zero
    has_enough = samples[0].count() >= _fewest_rows(unbiased)
    return judged(value, has_enough, K.is_resolved & L.is_resolved)


@jax.jit
def _dhsic(kernels: list[Kernel], samples: list[Sample]) -> tuple[Array, Info]:
    shares, n, values = samples[0].shares(), samples[0].count(), [s.values for s in samples]
    points = [kernel.points(own) for kernel, own in zip(kernels, values, strict=True)]
    variables = list(zip(kernels, points, strict=True))
    means = jnp.stack([row_sums(kernel, own, shares, distinct=False) for kernel, own in variables])
    # The product of the kernels is averaged within the joint distribution, within the product of
    # its marginals, and between the two.
    joint = tile_sum(_joint, kernels, (points, shares))
    apart, between = jnp.prod(dot(means, shares)), dot(jnp.prod(means, axis=0), shares)
    value = joint + apart - 2 * between
    diagonal = dot(math.prod(kernel.diagonal(own) for kernel, own in variables), shares)
    is_resolved = survives_rounding(diagonal, between, n, value) | is_one_point(values)
    return judged(not_below_zero(value), n >= 2, is_resolved)


def _joint(kernels: list[Kernel], a: Any, u: Array, b: Any, v: Array, same: Any) -> Array:
    tiles = [kernel.tile(x, y, same) for kernel, x, y in zip(kernels, a, b, strict=True)]
    return dot(u, dot(math.prod(tiles), v))
