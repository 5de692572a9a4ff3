"""The two-sample test by MMD.

Under the null the pooled rows may be split between the samples in any way. Each split is a column
of a matrix, so one sweep of matrix products gives the statistic of them all.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kerneljax.core.arrays import n_rows, take
from kerneljax.core.inputs import check_count
from kerneljax.kernels.algebra import Sum
from kerneljax.kernels.pairs import Points
from kerneljax.kernels.stationary import RBF
from kerneljax.linalg.products import dot
from kerneljax.linalg.ring import tile_sums
from kerneljax.stats import resampling
from kerneljax.stats.bandwidths import default_family
from kerneljax.stats.batches import never_pooled
from kerneljax.stats.families import (
    Kernels,
    as_family,
    family_diagonals,
    family_magnitudes,
    family_tiles,
)
from kerneljax.stats.rounding import is_one_point, judged, recentred, survives_rounding
from kerneljax.stats.samples import Sample, pooled, two_samples
from kerneljax.stats.significance import TestResult, conclude, rounding_error
from kerneljax.stats.sums import off_diagonal

# How the default test spends its level, from its narrowest kernel to its widest. A shift is the
# commonest difference and only wide kernels see a small one; other differences show sharply.
_SHARES = (0.03, 0.03, 0.03, 0.04, 0.07, 0.8)


@never_pooled
def mmd_test(
    kernel: Kernels,
    X: Any,
    Y: Any,
    permutations: int = 999,
    *,
    key: Array,
    mask_x: Any = None,
    mask_y: Any = None,
) -> TestResult:
    """Test whether the rows of `X`, `(n, ...)`, and of `Y`, `(m, ...)`, come from one distribution.

    A list of kernels is aggregated, at an exact level. `None` aggregates six RBF kernels on the
    standardised features. With N = n + m and B permutations, it takes O(B N^2) time, all in matrix
    products, and O(B N) memory.

    >>> X, Y = np.random.default_rng(0).normal(size=(2, 100))
    >>> print(f"{kj.mmd_test(None, X, 3 * Y, 99, key=jax.random.key(0)).pvalue:.2f}")
    0.01
    """
    rows, samples = two_samples(X, Y, mask_x, mask_y, least=2)
    draws = check_count(permutations, "permutations")
    result = _mmd_test(as_family(kernel, *rows), *samples, key, draws)
    return result.info.deliver(result)


@jax.jit(static_argnames="draws")
def _mmd_test(family: Sum | None, x: Sample, y: Sample, key: Array, draws: int) -> TestResult:
    scale_key, split_key = jax.random.split(key)
    sample, deviations = pooled(recentred(family, [x, y])), None
    if family is None:
        family, sample, deviations = default_family(sample, len(_SHARES), scale_key)
    points, kept, n, m = family.points(sample.values), sample.mass(), x.total(), y.total()
    observed = jnp.concatenate([x.mass() != 0, jnp.zeros(n_rows(y.values), bool)])
    shuffled = resampling.subsets(split_key, kept != 0, x.count(), draws)

    # A rough mean of each kernel, which is subtracted before anything is summed.
    corners = family_tiles(family, take(points, slice(8)), take(points, slice(-8, None)))
    shifts = jnp.stack([K.mean() for K in corners])
    in_x = jnp.column_stack([observed, shuffled])
    statistics, means = _statistics(family, shifts, points, kept, in_x, n, m)

    fewest, is_constant = jnp.minimum(n, m), is_one_point(sample.values)
    is_resolved = survives_rounding(family_diagonals(family, points, kept), means, n + m).any()
    statistics, info = judged(statistics * ~is_constant, fewest > 1, is_resolved | is_constant)
    tolerances = rounding_error(shifts, family_magnitudes(family, shifts, points, kept), fewest)
    if deviations is None:
        return conclude(statistics, tolerances, info)[0]
    result, best = conclude(statistics, tolerances, info, jnp.array(_SHARES))
    # The kernel that saw most, in the units of the data as they were given.
    lengthscale = jnp.stack(jax.tree.leaves(family))[best]
    return result.replace(kernel=RBF(lengthscale * jnp.where(deviations > 0, deviations, 1)))


def _statistics(
    family: Sum, shifts: Array, points: Points, kept: Array, in_x: Array, n: Any, m: Any
) -> tuple[Array, Array]:
    """The unbiased MMD for each kernel and each column of `in_x`, and each kernel's mean.

    With the centred indicator `c = in_x - n / N`, and zeros on the diagonal of `K`, it is a
    combination of `c^T K c`, `c^T K 1` and `1^T K 1` in which nothing large has to cancel.
    """
    N = n + m
    columns = jnp.column_stack([(in_x - n / N) * kept[:, None], kept])
    shifted = family, jax.lax.stop_gradient(shifts)
    forms, mixed = tile_sums(_split_sums, shifted, (points, columns))
    within_x, within_y, total = 1 / (n * (n - 1)), 1 / (m * (m - 1)), forms[:, -1:]
    statistics = (
        (within_x + within_y + 2 / (n * m)) * forms[:, :-1]
        + 2 * (within_x - within_y) / N * mixed[:, :-1]
        + (n * within_x + m * within_y) / N**2 * total
    )
    return statistics, total[:, 0] / (N * (N - 1)) + shifts


def _split_sums(
    shifted: tuple[Sum, Array], a: Points, U: Array, b: Points, V: Array, same: Any
) -> Array:
    """A term: `c^T K c` and `c^T K 1`, for each kernel and column `c`. The last column is the 1."""
    (family, shifts), sums = shifted, []
    for K, shift in zip(family_tiles(family, a, b, same), shifts, strict=True):
        KV = dot(off_diagonal(K - shift, same), V)
        mixed = (dot(KV[:, -1], U) + dot(U[:, -1], KV)) / 2  # symmetric, as a term must be
        sums.append(jnp.stack([jnp.sum(U * KV, axis=0), mixed]))
    return jnp.stack(sums, axis=1)
