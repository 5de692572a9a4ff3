"""The kernel Stein discrepancy: how far a sample is from a density known up to a constant."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kerneljax.core.arrays import is_traced
from kerneljax.core.failure import Info
from kerneljax.core.inputs import as_rows, as_weights, check_count
from kerneljax.kernels.admission import admit
from kerneljax.kernels.algebra import Sum
from kerneljax.kernels.base import Kernel
from kerneljax.kernels.discrepancy import InverseMultiquadric
from kerneljax.kernels.pairs import Points
from kerneljax.kernels.stein import Stein
from kerneljax.linalg.products import dot
from kerneljax.linalg.ring import tile_sums
from kerneljax.linalg.special import not_below_zero
from kerneljax.stats.bandwidths import lengthscales, standardized
from kerneljax.stats.batches import never_pooled
from kerneljax.stats.families import (
    Kernels,
    as_family,
    check_choosable,
    family_magnitudes,
    family_tiles,
)
from kerneljax.stats.resampling import random_bits
from kerneljax.stats.rounding import judged
from kerneljax.stats.samples import Sample, check_estimator, fewest_rows, require_rows
from kerneljax.stats.significance import TestResult, conclude, rounding_error
from kerneljax.stats.sums import mean_within, off_diagonal


@never_pooled
def ksd(
    kernel: Kernel,
    score: Callable[[Any], Any],
    X: Any,
    estimator: str = "unbiased",
    *,
    weights: Any = None,
    mask: Any = None,
    return_info: bool = False,
) -> Any:
    """The squared kernel Stein discrepancy: the mean of `Stein(kernel, score)` over pairs of rows.

    `X` is `(n, d)`, and `score(x)` is the gradient of the log density at one point, `(d,)`. The
    `"unbiased"` estimator leaves out each point's pairing with itself, and can be negative. O(n^2)
    time and O(n) memory.

    >>> float(kj.ksd(kj.RBF(), lambda x: -x, [2.0], "biased"))
    5.0
    """
    check_estimator(estimator)
    rows = as_rows(X, mask=mask)
    require_rows([rows], fewest_rows(estimator))
    sample = Sample(rows.values, as_weights(weights, "weights", rows))
    value, info = _ksd(admit(Stein(kernel, score), rows), sample, estimator)
    return info.deliver_number(value, return_info)


@jax.jit(static_argnames="estimator")
def _ksd(stein: Stein, sample: Sample, estimator: str) -> tuple[Array, Info]:
    unbiased = estimator == "unbiased"
    value, _ = mean_within(stein, 0.0, stein.points(sample.values), sample.shares(), unbiased)
    value = value if unbiased else not_below_zero(value)
    return judged(value, sample.count() >= fewest_rows(estimator))


@never_pooled
def ksd_test(
    kernel: Kernels,
    score: Callable[[Any], Any],
    X: Any,
    bootstraps: int = 999,
    *,
    key: Array,
    flip_probability: float = 0.5,
    mask: Any = None,
) -> TestResult:
    """Test whether the rows of `X` come from the density with this score, by the wild bootstrap.

    Its level is right for large samples, not exactly. A list of kernels is aggregated, and `None`
    stands for four inverse multiquadric kernels. O(B n^2) time and O(B n) memory.

    Args:
        flip_probability: how often the bootstrap's sign changes from one row to the next. Keep 1/2
            for independent rows. For a Markov chain, make it small beside one over the
            autocorrelation time.

    >>> X = np.random.default_rng(0).normal(1.0, size=100)
    >>> print(f"{kj.ksd_test(None, lambda x: -x, X, 99, key=jax.random.key(0)).pvalue:.2f}")
    0.01
    """
    if not is_traced(flip_probability) and not 0 < flip_probability <= 0.5:
        raise ValueError(f"flip_probability must be in (0, 0.5], but is {flip_probability}.")
    rows, draws = as_rows(X, mask=mask), check_count(bootstraps, "bootstraps")
    require_rows([rows], 2)
    sample = Sample(rows.values, rows.weights)
    units = None
    if kernel is None:
        check_choosable(rows)
        kernel, units = _default_kernels(sample, key)
    kernels: Any = kernel if isinstance(kernel, list | tuple) else [kernel]
    family = as_family([Stein(base, score, units) for base in kernels], rows)
    result = _ksd_test(family, sample, key, flip_probability, draws)
    return result.info.deliver(result)


@jax.jit
def _default_kernels(sample: Sample, key: Array) -> tuple[list[Kernel], Array]:
    """Kernels for the standardised features, and the units of those features."""
    sample, deviations = standardized(sample)
    scales = lengthscales(sample, 4, jax.random.split(key)[0])
    return list(map(InverseMultiquadric, scales)), jnp.where(deviations > 0, deviations, 1)


@jax.jit(static_argnames="draws")
def _ksd_test(family: Sum, sample: Sample, key: Array, flip: Array, draws: int) -> TestResult:
    points, kept, n = family.points(sample.values), sample.mass(), sample.total()
    bits = random_bits(jax.random.split(key)[1], jnp.cumsum(kept != 0), draws)
    flips = (bits < flip * 2.0**32) & (kept[:, None] != 0)
    # A sign is -1 after an odd number of flips. The first column, all 1, is the sample itself.
    signs = jnp.column_stack([kept, kept[:, None] * (1 - 2 * (jnp.cumsum(flips, axis=0) % 2))])
    sums = tile_sums(_quadratic_forms, family, (points, signs))
    statistics, info = judged(sums / (n * (n - 1)), n > 1)
    magnitudes = family_magnitudes(family, jnp.zeros(len(sums)), points, kept)
    return conclude(statistics, rounding_error(0, magnitudes, n), info)[0]


def _quadratic_forms(family: Sum, a: Points, U: Array, b: Points, V: Array, same: Any) -> Array:
    """A term: for each kernel and column, `u^T K v` over distinct points."""
    tiles = family_tiles(family, a, b, same)
    return jnp.stack([jnp.sum(U * dot(off_diagonal(K, same), V), axis=0) for K in tiles])
