"""The kernels that a test uses when it is given none."""

import jax.numpy as jnp
from jaxtyping import Array

from kerneljax.core.arrays import robust_moments, safe_divide
from kerneljax.kernels.algebra import Sum
from kerneljax.kernels.distance import distance_quantiles
from kerneljax.kernels.pairs import as_vectors
from kerneljax.kernels.stationary import RBF
from kerneljax.stats.resampling import subsets
from kerneljax.stats.samples import Sample

# The most rows whose distances are measured.
_SAMPLE = 400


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
