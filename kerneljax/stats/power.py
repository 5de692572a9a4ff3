"""The variance of the unbiased MMD, and the power of the test that is built on it."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kerneljax.core.arrays import weighted_mean, weighted_variance
from kerneljax.core.failure import Info
from kerneljax.kernels.admission import admit
from kerneljax.kernels.base import Kernel, check_kernel_type
from kerneljax.kernels.pairs import Points
from kerneljax.linalg import tiles
from kerneljax.linalg.ring import tile_sum
from kerneljax.stats.batches import never_pooled
from kerneljax.stats.rounding import is_one_point, judged, recentred, survives_rounding
from kerneljax.stats.samples import Sample, two_samples
from kerneljax.stats.sums import distinct_form, row_sums


@never_pooled
def mmd2_variance(
    kernel: Kernel,
    X: Any,
    Y: Any,
    *,
    mask_x: Any = None,
    mask_y: Any = None,
    return_info: bool = False,
) -> Any:
    """An estimate of the variance of the unbiased `mmd2`, whether or not the distributions differ.

    It is $4 \\text{Var} f(x) / n + 4 \\text{Var} f(y) / m$, for the witness function $f$, plus the
    term in $1/n^2$ that is all there is when they are equal. O((n + m)^2) time, linear memory.

    >>> X, Y = np.random.default_rng(0).normal(size=(2, 200))
    >>> print(f"{kj.mmd2_variance(kj.RBF(), X, Y + 1) ** 0.5:.2f}")
    0.03
    """
    (_, variance, _), info = _moments_checked(kernel, X, Y, mask_x, mask_y)
    return info.deliver_number(variance, return_info)


@never_pooled
def mmd_power(
    kernel: Kernel,
    X: Any,
    Y: Any,
    *,
    regularization: float = 1e-8,
    mask_x: Any = None,
    mask_y: Any = None,
    return_info: bool = False,
) -> Any:
    """`mmd2 / sqrt(mmd2_variance + regularization / n)`, which grows with the power of `mmd_test`.

    Maximise it over the kernel on one part of the data, and test on the rest: a kernel chosen on
    the data that it tests gives p-values that are too small. Here n is the size of the smaller
    sample. It costs what `mmd2_variance` does.

    >>> X, Y = np.random.default_rng(0).normal(size=(2, 200))
    >>> bool(kj.mmd_power(kj.RBF(1.0), X, 2 * Y) > kj.mmd_power(kj.RBF(0.01), X, 2 * Y))
    True
    """
    (value, variance, n), info = _moments_checked(kernel, X, Y, mask_x, mask_y)
    return info.deliver_number(value / jnp.sqrt(variance + regularization / n), return_info)


def _moments_checked(
    kernel: Kernel, X: Any, Y: Any, mask_x: Any, mask_y: Any
) -> tuple[Array, Info]:
    check_kernel_type(kernel)
    rows, samples = two_samples(X, Y, mask_x, mask_y, least=2)
    return _moments(admit(kernel, *rows), *samples)


def _centred_squares(kernel: Kernel, a: Points, u: Any, b: Points, v: Any, same: Any) -> Array:
    """A term: the sum of the squares of a centred matrix. Each weight comes with an offset."""
    (u, row_offsets), (v, column_offsets) = u, v
    centred = kernel.tile(a, b, same) - row_offsets[:, None] - column_offsets
    return distinct_form(u, centred**2, v, same)


@jax.jit
def _moments(kernel: Kernel, x: Sample, y: Sample) -> tuple[Array, Info]:
    """The unbiased MMD, its variance, and the size of the smaller sample."""
    x, y = recentred(kernel, [x, y])
    a, b = kernel.points(x.values), kernel.points(y.values)
    u, v, n, m = x.mass(), y.mass(), x.total(), y.total()
    # Each point's mean similarity to the others of its own sample, and to the other sample.
    xx = row_sums(kernel, a, u, distinct=True) / (n - 1)
    yy = row_sums(kernel, b, v, distinct=True) / (m - 1)
    xy, yx = tiles.matvec(kernel.tile, a, b, v) / m, tiles.matvec(kernel.tile, b, a, u) / n
    value = weighted_mean(xx - xy, u) + weighted_mean(yy - yx, v)

    def side(points: Points, weights: Array, means: Array) -> Any:
        return points, (weights, means - weighted_mean(means, weights) / 2)

    second_order = (
        2 * tile_sum(_centred_squares, kernel, side(a, u, xx)) / (n * (n - 1.0)) ** 2
        + 2 * tile_sum(_centred_squares, kernel, side(b, v, yy)) / (m * (m - 1.0)) ** 2
        + 4 * tile_sum(_centred_squares, kernel, side(a, u, xy), side(b, v, yx)) / (n * m) ** 2
    )
    # Noise in the estimated witness inflates its variance, by twice the second-order term.
    first_order = 4 * weighted_variance(xx - xy, u) / n + 4 * weighted_variance(yy - yx, v) / m
    variance = jnp.maximum(first_order - 2 * second_order, 0) + second_order
    own, fewest = weighted_mean(kernel.diagonal(a), u), jnp.minimum(n, m)
    is_resolved = survives_rounding(own, weighted_mean(xy, u), fewest, value)
    results = jnp.stack([value, variance, fewest])
    return judged(results, fewest > 1, is_resolved | is_one_point(x.values, y.values))
