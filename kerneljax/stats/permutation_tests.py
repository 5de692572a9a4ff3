"""The two-sample test by MMD and the independence test by HSIC."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kerneljax.core.arrays import dot, inner, n_rows, take
from kerneljax.core.inputs import check_cast_against, check_count
from kerneljax.kernels.algebra import Sum
from kerneljax.kernels.base import Kernel
from kerneljax.kernels.pairs import Points
from kerneljax.kernels.stationary import RBF
from kerneljax.linalg.ring import tile_sums
from kerneljax.stats import resampling
from kerneljax.stats.bandwidths import (
    as_family,
    default_family,
    family_diagonals,
    family_magnitudes,
    family_tiles,
)
from kerneljax.stats.batches import never_pooled
from kerneljax.stats.hsic import centred
from kerneljax.stats.samples import (
    Sample,
    is_one_point,
    judged,
    off_diagonal,
    paired,
    pooled,
    recentred,
    survives_rounding,
    two_samples,
)
from kerneljax.stats.significance import TestResult, conclude, rounding_error

Kernels = Kernel | list[Kernel] | None

# Up to this size, looking up a stored kernel matrix beats evaluating it for each permutation.
_STORED_ROWS = 1500
# How the default two-sample test spends its level, from its narrowest kernel to its widest. A shift
# is the commonest difference and only wide kernels see a small one; other differences show sharply.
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
    """Test whether the rows of `X` and of `Y` come from one distribution.

    A list of kernels is aggregated, at an exact level. `None` aggregates six RBF kernels on the
    standardised features. With N rows in all and B permutations, it takes O(B N^2) time, all in
    matrix products, and O(B N) memory.

    >>> X, Y = np.random.default_rng(0).normal(size=(2, 100))
    >>> print(f"{kj.mmd_test(None, X, 3 * Y, 99, key=jax.random.key(0)).pvalue:.2f}")
    0.01
    """
    rows, samples = two_samples(X, Y, mask_x, mask_y, least=2)
    if kernel is None:
        for sample in rows:
            check_cast_against(sample)
    draws = check_count(permutations, "permutations")
    result = _mmd_test(as_family(kernel, *rows), *samples, key, draws)
    return result.info.deliver(result)


def quadratic_forms(family: Sum, a: Points, U: Array, b: Points, V: Array, same: Any) -> Array:
    """A term for `tile_sums`: for each kernel and column, `u^T K v` over distinct points."""
    tiles = family_tiles(family, a, b, same)
    return jnp.stack([jnp.sum(U * dot(off_diagonal(K, same), V), axis=0) for K in tiles])


def _split_sums(
    shifted: tuple[Sum, Array], a: Points, U: Array, b: Points, V: Array, same: Any
) -> Array:
    """`c^T K c`, and `c^T K 1`, for each column `c`. The last column is the 1."""
    sums = []
    for K, shift in zip(family_tiles(shifted[0], a, b, same), shifted[1], strict=True):
        KV = dot(off_diagonal(K - shift, same), V)
        mixed = (dot(KV[:, -1], U) + dot(U[:, -1], KV)) / 2
        sums.append(jnp.stack([jnp.sum(U * KV, axis=0), mixed]))
    return jnp.stack(sums, axis=1)


@jax.jit(static_argnames="draws")
def _mmd_test(family: Sum | None, x: Sample, y: Sample, key: Array, draws: int) -> TestResult:
    keys, sample, deviations = jax.random.split(key), pooled(recentred(family, [x, y])), None
    if family is None:
        family, sample, deviations = default_family(sample, len(_SHARES), keys[0])
    points, kept, n, m = family.points(sample.values), sample.mass(), x.total(), y.total()
    observed = jnp.concatenate([x.mass() != 0, jnp.zeros(n_rows(y.values), bool)])
    in_x = jnp.column_stack([observed, resampling.subsets(keys[1], kept != 0, x.count(), draws)])

    # In terms of the centred indicator c of a split, nothing large has to cancel.
    N, columns = n + m, jnp.column_stack([(in_x - n / (n + m)) * kept[:, None], kept])
    shifts = jnp.stack(
        [
            K.mean()
            for K in family_tiles(family, take(points, slice(8)), take(points, slice(-8, None)))
        ]
    )
    forms, mixed = tile_sums(
        _split_sums, (family, jax.lax.stop_gradient(shifts)), (points, columns)
    )
    within_x, within_y, total = 1 / (n * (n - 1)), 1 / (m * (m - 1)), forms[:, -1:]
    statistics = (
        (within_x + within_y + 2 / (n * m)) * forms[:, :-1]
        + 2 * (within_x - within_y) / N * mixed[:, :-1]
        + (n * within_x + m * within_y) / N**2 * total
    )

    own, is_constant = family_diagonals(family, points, kept), is_one_point(sample.values)
    means = total[:, 0] / (N * (N - 1)) + shifts
    is_resolved = survives_rounding(own, means, N).any() | is_constant
    statistics, info = judged(statistics * ~is_constant, jnp.minimum(n, m) > 1, is_resolved)
    tolerances = rounding_error(
        shifts, family_magnitudes(family, shifts, points, kept), jnp.minimum(n, m)
    )
    result, best = conclude(
        statistics, tolerances, info, None if deviations is None else jnp.array(_SHARES)
    )
    if deviations is None:
        return result
    scale = jnp.stack(jax.tree.leaves(family))[best]
    return result.replace(kernel=RBF(scale * jnp.where(deviations > 0, deviations, 1)))


@never_pooled
def hsic_test(
    kernel_x: Kernels,
    kernel_y: Kernels,
    X: Any,
    Y: Any,
    permutations: int = 999,
    *,
    key: Array,
    mask: Any = None,
) -> TestResult:
    """Test whether the paired rows of `X` and `Y` are independent.

    Lists of kernels are aggregated over all their pairs, at an exact level. `None` stands for four
    RBF kernels on the standardised features. With B permutations it takes O(B n^2) time and O(B n)
    memory. Beyond 1,500 rows the kernel of `Y` is evaluated for each permutation, so make `Y` the
    cheaper variable.

    >>> x = np.arange(30)
    >>> print(f"{kj.hsic_test(None, None, x, x, 99, key=jax.random.key(0)).pvalue:.2f}")
    0.01
    """
    inputs, samples = paired({"X": X, "Y": Y}, mask, least=4)
    pairs = list(zip((kernel_x, kernel_y), inputs, strict=True))
    for kernel, rows in pairs:
        if kernel is None:
            check_cast_against(rows)
    families = [as_family(kernel, rows) for kernel, rows in pairs]
    result = _hsic_test(families, samples, key, check_count(permutations, "permutations"))
    return result.info.deliver(result)


def _permuted_products(shared: Any, a: Any, u: Any, b: Any, v: Any, same: Any) -> Array:
    """`sum_ij K_ij L_(order i, order j)` for each pair of kernels and each order."""
    family_x, family_y, y, means_y, stored = shared
    (a, left), (b, right), (u, rows), (v, columns) = a, b, u, v
    K = jnp.stack(family_tiles(family_x, a, b, same)) - left.T[:, :, None] - right.T[:, None]
    K, columns = off_diagonal(K, same) * u[:, None] * v, columns.T

    def one_order(order: tuple[Array, Array]) -> Array:
        L = _less_means(family_y, means_y, take(y, order[0]), take(y, order[1]), same)
        return inner(K.reshape(len(K), -1), L.reshape(len(L), -1)).ravel()

    def one_row(row: tuple[Array, Array]) -> Array:
        index = row[1][:, None], columns
        looked_up = (
            L.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False) for L in stored
        )
        return jnp.stack([inner(row[0], L) for L in looked_up], axis=1).reshape(-1, len(columns))

    if stored is None:
        return jax.lax.map(one_order, (rows.T, columns)).T
    return jax.lax.map(one_row, (K.swapaxes(0, 1), rows)).sum(axis=0)


def _less_means(family: Sum, means: Array, a: Points, b: Points, same: Any) -> Array:
    # K is centred, so L need not be. Taking off its mean spares float32.
    return jnp.stack(family_tiles(family, a, b, same)) - means[:, None, None]


@jax.jit(static_argnames="draws")
def _hsic_test(families: list[Any], samples: list[Sample], key: Array, draws: int) -> TestResult:
    keys, sides, offsets, is_resolved = jax.random.split(key), [], [], True
    kept, n = samples[0].compacted().mass(), samples[0].total()
    for family, sample, own_key in zip(families, samples, jax.random.split(keys[0]), strict=True):
        sample = recentred(family, [sample.compacted()])[0]
        if family is None:
            family, sample, _ = default_family(sample, 4, own_key)
        matrices = [centred(kernel, sample, "unbiased", recentre=False) for kernel in family.parts]
        sides.append((family, family.points(sample.values)))
        offsets.append(jnp.stack([matrix.offsets for matrix in matrices], axis=1))
        is_resolved &= jnp.stack([matrix.is_resolved for matrix in matrices]).any()

    shuffles = resampling.permutations(keys[1], len(kept), samples[0].count(), draws)
    orders = jnp.column_stack([jnp.arange(len(kept), dtype=shuffles.dtype), shuffles])
    (family_x, x), (family_y, y) = sides
    means_x, means = (2 * dot(kept, side) / n for side in offsets)
    stored = list(_less_means(family_y, means, y, y, True)) if len(kept) <= _STORED_ROWS else None
    shared = family_x, family_y, y, means, stored
    sums = tile_sums(_permuted_products, shared, ((x, offsets[0]), (kept, orders)))
    is_constant = is_one_point(samples[0].values) | is_one_point(samples[1].values)
    statistics, info = judged(sums / (n * (n - 3)) * ~is_constant, n >= 4, is_resolved)
    # The error in one kernel's values is weighted by the spread of the other's.
    size_x, size_y = (
        family_magnitudes(family_x, means_x, x, kept),
        family_magnitudes(family_y, means, y, kept),
    )
    shift = jnp.outer(jnp.abs(means_x), size_y) + jnp.outer(size_x, jnp.abs(means))
    return conclude(statistics, rounding_error(shift, jnp.outer(size_x, size_y), n).ravel(), info)[
        0
    ]
