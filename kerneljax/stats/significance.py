"""From resampled statistics to a p-value."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from kerneljax.core.arrays import epsilon, safe_divide
from kerneljax.core.failure import Info
from kerneljax.core.fields import data
from kerneljax.core.module import Module


class TestResult(Module):
    """The outcome of a test.

    Attributes:
        statistic: with one kernel, the unbiased estimate. With several, a weighted mean over the
            kernels of one over each kernel's own p-value, which counts for more the further a
            statistic leads all the resampled ones.
        pvalue: `(1 + b) / (1 + B)`, where b of the B resampled statistics are at least as large.
        null: those B statistics.
        info: `ok` unless the statistic could not be computed; then all of these are NaN.
        kernel: for an `mmd_test` that chose its kernels, the one that saw the most difference.

    >>> X, key = np.linspace(0, 1, 20), jax.random.key(0)
    >>> result = kj.mmd_test(kj.RBF(), X, X + 5, permutations=19, key=key)
    >>> print(f"{result.pvalue:.2f}", result.null.shape)
    0.05 (19,)
    """

    __test__ = False  # for pytest, which would collect it by its name

    statistic: Array = data()
    pvalue: Array = data()
    null: Array = data()
    info: Info = data()
    kernel: Any = data(None)


def rounding_error(shift: Any, magnitude: Array, n: Array) -> Array:
    """A bound on the rounding of a mean of kernel values that are about `shift +- magnitude`."""
    return 16 * epsilon() * (jnp.abs(shift) / n + magnitude)


def _share(count: Array, total: int, dtype: Any) -> Array:
    # Looked up, since XLA would multiply by 1 / total and make 10 / 1000 exceed 0.01.
    return jnp.asarray(np.arange(total + 1) / total, dtype)[count]


def _pvalues(statistics: Array, tolerance: Array) -> Array:
    """For each statistic, the share of all that are as large. Within rounding counts as equal."""
    least = statistics - tolerance - 32 * epsilon() * jnp.abs(statistics)
    count = len(statistics) - jnp.searchsorted(jnp.sort(statistics), least)
    return _share(count, len(statistics), statistics.dtype)


def _surprises(statistics: Array, pvalues: Array, tolerance: Array) -> Array:
    """One over each p-value, and more for the largest statistic, the further it leads the next.

    Ranks cannot tell a narrow lead from a wide one. So the tail is taken to be exponential, with
    the rate of decay that it has between its top thirtieth and its top fifth.
    """
    ordered, n = jnp.sort(statistics), len(statistics)
    if n < 20:
        return 1 / pvalues
    near, far = max(2, n // 30), n // 5
    decay_length = (ordered[-1 - near] - ordered[-1 - far]) / math.log((1 + far) / (1 + near))
    lead = safe_divide(statistics - ordered[-2] - tolerance, decay_length + tolerance)
    return jnp.exp(jnp.clip(lead, 0, 5)) / pvalues


def conclude(
    statistics: Array, tolerances: Array, info: Info, weights: Any = None
) -> tuple[TestResult, Array]:
    """The result, and the index of the most significant kernel.

    `statistics` is `(kernels, 1 + B)`, with the observed ones first. Combining the kernels treats
    all columns alike, so the combined statistic has a permutation p-value of exact level too.
    Within its entry of `tolerances` a kernel's statistics tie, and it counts by that of `weights`.
    """
    pvalues = jax.vmap(_pvalues)(statistics, tolerances)
    if len(statistics) == 1:
        combined, pvalue = statistics[0], pvalues[0, 0]
    else:
        surprises = jax.vmap(_surprises)(statistics, pvalues, tolerances)
        combined = jnp.average(surprises, axis=0, weights=weights)
        pvalue = _pvalues(combined, jnp.zeros(()))[0]
    # Among kernels of equal p-value, the best is the most deviations above its null.
    null = statistics[:, 1:]
    excess = (statistics[:, 0] - null.mean(axis=1)) / (null.std(axis=1) + tolerances)
    best = jnp.lexsort((-excess, pvalues[:, 0]))[0]
    return TestResult(*info.guard((combined[0], pvalue, combined[1:])), info), best
