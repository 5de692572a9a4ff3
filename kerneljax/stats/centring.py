"""Centred kernel matrices that are never stored, and their inner products."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kerneljax.core.arrays import weighted_mean
from kerneljax.core.mesh import Axes
from kerneljax.kernels.base import Kernel
from kerneljax.kernels.pairs import Points
from kerneljax.linalg.ring import tile_sum
from kerneljax.linalg.sums import AtOptimum
from kerneljax.stats.rounding import is_one_point, survives_rounding
from kerneljax.stats.samples import Sample
from kerneljax.stats.sums import distinct_form, row_sums


class Centred(NamedTuple):
    """A kernel matrix whose centred entries are `K_ij - offsets_i - offsets_j`.

    Attributes:
        is_constant: whether all the points are equal, so that every entry is truly zero.
        is_resolved: whether that is so, or else the entries stand out from rounding.
    """

    kernel: Kernel
    points: Points
    offsets: Array
    is_constant: Array
    is_resolved: Array


def centred(kernel: Kernel, sample: Sample, unbiased: bool, axes: Axes = ()) -> Centred:
    """`HKH`, whose rows sum to zero; if `unbiased`, they do so without the diagonal."""
    points, weights = kernel.points(sample.values), sample.mass()
    sums, n = row_sums(kernel, points, weights, distinct=unbiased, axes=axes), weights.sum()
    total = jnp.sum(sums * weights)
    offsets = (sums - total / (2 * (n - 1))) / (n - 2) if unbiased else (sums - total / (2 * n)) / n
    own, mean = weighted_mean(kernel.diagonal(points), weights), 2 * weighted_mean(offsets, weights)
    is_constant = is_one_point(sample.values)
    is_resolved = is_constant | survives_rounding(own, mean, sample.count())
    return Centred(kernel, points, offsets, is_constant, is_resolved)


def uncentred(kernel: Kernel, sample: Sample) -> Centred:
    """`K` as it is, in which nothing cancels."""
    points, offsets = kernel.points(sample.values), 0 * sample.mass()
    return Centred(kernel, points, offsets, jnp.asarray(False), jnp.asarray(True))


def mean_product(matrices: list[Centred], weights: Array, unbiased: bool, axes: Axes = ()) -> Array:
    """The HSIC of two matrices, or of one with itself: `sum(K * L)` over `n^2`, or `n (n - 3)`."""
    n, kernels = weights.sum(), [matrix.kernel for matrix in matrices]
    # Centring is a projection, so the sum is stationary in the offsets.
    rows = [(matrix.points, AtOptimum(matrix.offsets)) for matrix in matrices]
    value = tile_sum(functools.partial(_product, unbiased), kernels, (rows, weights), axes=axes)
    value /= n * (n - 3 if unbiased else n)
    # For a constant variable the value is only rounding, but its gradient is still wanted.
    residue = jnp.where(matrices[0].is_constant | matrices[-1].is_constant, value, 0)
    return value - jax.lax.stop_gradient(residue)


def _product(
    distinct: bool, kernels: list[Kernel], a: Any, u: Array, b: Any, v: Array, same: Any
) -> Array:
    tiles = [
        kernel.tile(rows, columns, same) - left.value[:, None] - right.value
        for kernel, (rows, left), (columns, right) in zip(kernels, a, b, strict=True)
    ]
    return distinct_form(u, tiles[0] * tiles[-1], v, distinct and same)
