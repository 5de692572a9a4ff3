"""The independence test by HSIC.

Under the null the rows of `Y` may be put in any order. One sweep computes each tile of the centred
`K` of `X` once, and multiplies it by the matching tile of `L` under every order.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kerneljax.core.arrays import take
from kerneljax.core.inputs import check_count
from kerneljax.kernels.algebra import Sum
from kerneljax.kernels.pairs import Points
from kerneljax.linalg.products import dot, inner
from kerneljax.linalg.ring import tile_sums
from kerneljax.stats import resampling
from kerneljax.stats.bandwidths import default_family
from kerneljax.stats.batches import never_pooled
from kerneljax.stats.centring import centred
from kerneljax.stats.families import Kernels, as_family, family_magnitudes, family_tiles
from kerneljax.stats.rounding import is_one_point, judged, recentred
from kerneljax.stats.samples import Sample, paired
from kerneljax.stats.significance import TestResult, conclude, rounding_error
from kerneljax.stats.sums import off_diagonal

_DEFAULT_KERNELS = 4
# Up to this size, looking up a stored kernel matrix beats evaluating it for each permutation.
_STORED_ROWS = 1500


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
    """Test whether the n paired rows of `X` and `Y` are independent.

    Lists of kernels are aggregated over all their pairs, at an exact level. `None` stands for four
    RBF kernels on the standardised features. With B permutations it takes O(B n^2) time and O(B n)
    memory. Beyond 1,500 rows the kernel of `Y` is evaluated for each permutation, so make `Y` the
    cheaper variable.

    >>> x = np.arange(30)
    >>> print(f"{kj.hsic_test(None, None, x, x, 99, key=jax.random.key(0)).pvalue:.2f}")
    0.01
    """
    (rows_x, rows_y), samples = paired({"X": X, "Y": Y}, mask, least=4)
    families = as_family(kernel_x, rows_x), as_family(kernel_y, rows_y)
    result = _hsic_test(*families, *samples, key, check_count(permutations, "permutations"))
    return result.info.deliver(result)


class _Variable(NamedTuple):
    """One of the two variables, with its masked rows last.

    Attributes:
        offsets: `(n, kernels)`, which centre each kernel's matrix as in `Centred`.
        means: that of each kernel.
        is_resolved: whether any of the kernels stands out from rounding.
    """

    family: Sum
    points: Points
    offsets: Array
    means: Array
    is_resolved: Array

    @classmethod
    def of(cls, family: Sum | None, sample: Sample, key: Array) -> "_Variable":
        sample = recentred(family, [sample.compacted()])[0]
        if family is None:
            family, sample, _ = default_family(sample, _DEFAULT_KERNELS, key)
        matrices = [centred(kernel, sample, unbiased=True) for kernel in family.parts]
        offsets = jnp.stack([matrix.offsets for matrix in matrices], axis=1)
        means = 2 * dot(sample.mass(), offsets) / sample.total()
        is_resolved = jnp.stack([matrix.is_resolved for matrix in matrices]).any()
        return cls(family, family.points(sample.values), offsets, means, is_resolved)


@jax.jit(static_argnames="draws")
def _hsic_test(
    family_x: Sum | None,
    family_y: Sum | None,
    sample_x: Sample,
    sample_y: Sample,
    key: Array,
    draws: int,
) -> TestResult:
    scale_key, order_key = jax.random.split(key)
    key_x, key_y = jax.random.split(scale_key)
    x, y = _Variable.of(family_x, sample_x, key_x), _Variable.of(family_y, sample_y, key_y)
    kept, n = sample_x.compacted().mass(), sample_x.total()
    shuffles = resampling.permutations(order_key, len(kept), sample_x.count(), draws)
    orders = jnp.column_stack([jnp.arange(len(kept), dtype=shuffles.dtype), shuffles])

    stored = None
    if len(kept) <= _STORED_ROWS:
        stored = list(_less_means(y.family, y.means, y.points, y.points, same=True))
    shared = x.family, y.family, y.points, y.means, stored
    sums = tile_sums(_permuted_products, shared, ((x.points, x.offsets), (kept, orders)))
    is_constant = is_one_point(sample_x.values) | is_one_point(sample_y.values)
    is_resolved = x.is_resolved & y.is_resolved
    statistics, info = judged(sums / (n * (n - 3)) * ~is_constant, n >= 4, is_resolved)

    # The error in one kernel's values is weighted by the spread of the other's.
    size_x, size_y = (family_magnitudes(v.family, v.means, v.points, kept) for v in (x, y))
    shift = jnp.outer(jnp.abs(x.means), size_y) + jnp.outer(size_x, jnp.abs(y.means))
    tolerances = rounding_error(shift, jnp.outer(size_x, size_y), n).ravel()
    return conclude(statistics, tolerances, info)[0]


def _permuted_products(shared: Any, a: Any, u: Any, b: Any, v: Any, same: Any) -> Array:
    """A term: `sum_ij K_ij L_(order i, order j)`, as `(pairs of kernels, orders)`.

    Each point of `a` and `b` comes with its offsets, and each weight of `u` and `v` with the row of
    `y` that it is paired with under each order.
    """
    family_x, family_y, y, means_y, stored = shared
    (a, left), (b, right), (u, rows), (v, columns) = a, b, u, v
    K = jnp.stack(family_tiles(family_x, a, b, same)) - left.T[:, :, None] - right.T[:, None]
    K, columns = off_diagonal(K, same) * u[:, None] * v, columns.T

    def by_evaluating(order: tuple[Array, Array]) -> Array:
        """One order, for all rows of the tile."""
        i, j = order
        L = _less_means(family_y, means_y, take(y, i), take(y, j), same)
        return inner(K.reshape(len(K), -1), L.reshape(len(L), -1)).ravel()

    def by_looking_up(row: tuple[Array, Array]) -> Array:
        """One row of the tile, for all orders."""
        K_row, i = row
        options: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
        products = [inner(K_row, L.at[i[:, None], columns].get(**options)) for L in stored]
        return jnp.stack(products, axis=1).reshape(-1, len(columns))

    if stored is None:
        return jax.lax.map(by_evaluating, (rows.T, columns)).T
    return jax.lax.map(by_looking_up, (K.swapaxes(0, 1), rows)).sum(axis=0)


def _less_means(family: Sum, means: Array, a: Points, b: Points, same: Any) -> Array:
    # K is centred, so L need not be. Taking off its mean spares float32.
    return jnp.stack(family_tiles(family, a, b, same)) - means[:, None, None]
