"""The kernels that a test uses when it is given none, and evaluating several kernels at once."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kerneljax.core.arrays import dot, robust_moments, safe_divide, weighted_mean
from kerneljax.core.inputs import Rows
from kerneljax.kernels.admission import admit
from kerneljax.kernels.algebra import Sum
from kerneljax.kernels.base import check_kernel_type
from kerneljax.kernels.distance import distance_quantiles
from kerneljax.kernels.pairs import AllPairs, Points, as_vectors
from kerneljax.kernels.stationary import RBF
from kerneljax.linalg.ring import tile_sums
from kerneljax.stats.resampling import subsets
from kerneljax.stats.samples import Sample, off_diagonal

_SAMPLE = 400


def as_family(kernels: Any, *inputs: Rows) -> Sum | None:
    """One kernel or a list of them as the parts of a `Sum`, which share their distances."""
    if kernels is None:
        if not isinstance(inputs[0].values, jax.Array):
            raise TypeError(
                f"A kernel can only be chosen for an array. Pass one for {inputs[0].name}."
            )
        return None
    parts = kernels if isinstance(kernels, list | tuple) else [kernels]
    for part in parts or [kernels]:
        check_kernel_type(part)
    return admit(Sum(*parts), *inputs)


def family_tiles(family: Sum, a: Points, b: Points, same: Any = False) -> list[Array]:
    pairs = AllPairs(a, b, family.needs(), False, same)
    return [kernel.evaluate(pairs.part(i)) for i, kernel in enumerate(family.parts)]


def family_diagonals(family: Sum, points: Points, weights: Array) -> Array:
    """The mean of `k(x, x)` for each kernel."""
    parts = zip(family.parts, points.prepared, strict=True)
    diagonals = [kernel.diagonal(Points(points.inputs, own)) for kernel, own in parts]
    return weighted_mean(jnp.stack(diagonals, axis=1), weights)


def _magnitude(
    shifted: tuple[Sum, Array], a: Points, u: Array, b: Points, v: Array, same: Any
) -> Array:
    tiles = zip(family_tiles(shifted[0], a, b, same), shifted[1], strict=True)
    return jnp.stack([dot(u, dot(off_diagonal(jnp.abs(K - shift), same), v)) for K, shift in tiles])


def family_magnitudes(family: Sum, shifts: Array, points: Points, kept: Array) -> Array:
    """The mean of `|k - shift|` over distinct pairs, for each kernel: what a test adds up."""
    shifted, side = jax.lax.stop_gradient(((family, shifts), (points, kept / kept.sum())))
    return tile_sums(_magnitude, shifted, side)


def standardized(sample: Sample) -> tuple[Sample, Array]:
    """Each feature at unit scale, so that units do not matter, and the deviations divided by.

    They are taken about the median and clipped, or one wild value would silence its feature.
    """
    X = as_vectors(sample.values)
    centre, deviations = robust_moments(X, sample.mass())
    return sample._replace(values=safe_divide(X - centre, deviations)), deviations


def lengthscales(sample: Sample, count: int, key: Array) -> Array:
    """A geometric range from the distances between near neighbours to beyond the median.

    The rows that are measured are chosen at random, so the range knows nothing of their order:
    that keeps the level of a permutation test exact.
    """
    kept = sample.mass() != 0
    if len(kept) > _SAMPLE:
        kept = subsets(key, kept, jnp.minimum(kept.sum(), _SAMPLE), 1)[:, 0]
    near, median = distance_quantiles(as_vectors(sample.values), kept, (0.02, 0.5), _SAMPLE)
    return jnp.geomspace(jnp.minimum(near, median / 4), 2.5 * median, count)


def default_family(sample: Sample, count: int, key: Array) -> tuple[Sum, Sample, Array]:
    """RBF kernels for the standardised sample, that sample, and its features' deviations."""
    sample, deviations = standardized(sample)
    return Sum(*map(RBF, lengthscales(sample, count, key))), sample, deviations
