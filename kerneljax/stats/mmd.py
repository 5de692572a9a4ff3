"""The maximum mean discrepancy."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import as_columns, at_full_precision, float_dtype, n_rows, take
from kerneljax.core.failure import Info
from kerneljax.core.functions import capture
from kerneljax.core.mesh import Axes
from kerneljax.core.module import Module
from kerneljax.kernels.admission import admit
from kerneljax.kernels.base import Kernel, check_kernel_type
from kerneljax.kernels.pairs import Points
from kerneljax.linalg.gram import stream
from kerneljax.linalg.products import dot
from kerneljax.linalg.ring import tile_sum
from kerneljax.linalg.special import not_below_zero
from kerneljax.stats.batches import AxisName, never_pooled, of_one_kernel, over_global_batch
from kerneljax.stats.rounding import (
    is_one_point,
    judged,
    recentred,
    survives_rounding,
    typical_value,
)
from kerneljax.stats.samples import Sample, check_estimator, fewest_rows, two_samples
from kerneljax.stats.sums import distinct_shares, distinct_sum, mean_within


@over_global_batch(("X", "weights_x", "mask_x"), ("Y", "weights_y", "mask_y"))
def mmd2(
    kernel: Kernel,
    X: Any,
    Y: Any,
    estimator: str = "unbiased",
    *,
    weights_x: Any = None,
    weights_y: Any = None,
    mask_x: Any = None,
    mask_y: Any = None,
    axis_name: AxisName = None,
    return_info: bool = False,
) -> Any:
    """The squared MMD, $E k(x, x') + E k(y, y') - 2 E k(x, y)$, in O(n + m) memory.

    `X` is `(n, ...)` and `Y` is `(m, ...)`. Each sample's weights are scaled to sum to one.

    Args:
        estimator: `"unbiased"` leaves out each point's pairing with itself, and can be negative.
            `"biased"` is the squared distance between the mean embeddings. Both take O((n + m)^2)
            time. `"linear"` is unbiased in O(n) time and far noisier: it pairs consecutive rows,
            which must be in random order, and uses `min(n, m)` rows of each sample.
        axis_name: inside a `jax.shard_map`, the mesh axes over which the batch is split. The
            result is that of the whole batch. By default, those along which the rows differ.

    >>> print(f"{kj.mmd2(kj.RBF(), [0, 1], [0, 1]):.6f}")
    -0.393469
    """
    check_kernel_type(kernel)
    check_estimator(estimator, "linear")
    rows, samples = two_samples(X, Y, mask_x, mask_y, weights_x, weights_y, fewest_rows(estimator))
    value, info = _mmd2(admit(kernel, *rows), *samples, estimator, axis_name or ())
    return info.deliver_number(value, return_info)


class _Means(NamedTuple):
    """Means of `k - shift`, each the sum of two, so that the squared MMD is `within - between`.

    Attributes:
        within: over pairs from `X`, plus over pairs from `Y`.
        between: twice that over pairs of one point from each.
        own: that of `k(x, x)` plus that of `k(y, y)`, with no shift.
    """

    within: Array
    between: Array
    own: Array
    shift: Array | float = 0.0


@jax.jit(static_argnames=("estimator", "axes"))
def _mmd2(kernel: Kernel, x: Sample, y: Sample, estimator: str, axes: Axes) -> tuple[Array, Info]:
    x, y = recentred(kernel, [x, y])
    if estimator == "linear":
        means = _linear_means(kernel, x, y)
    else:
        means = _quadratic_means(kernel, x, y, estimator == "unbiased", axes)
    value, fewest = means.within - means.between, jnp.minimum(x.count(), y.count())
    is_resolved = survives_rounding(means.own, means.between + 2 * means.shift, fewest, value)
    is_resolved |= is_one_point(x.values, y.values)
    value = not_below_zero(value) if estimator == "biased" else value
    value, info = judged(value, fewest >= fewest_rows(estimator), is_resolved)
    return of_one_kernel(kernel, axes, value, info)


def _quadratic_means(kernel: Kernel, x: Sample, y: Sample, unbiased: bool, axes: Axes) -> _Means:
    """Over all pairs."""
    a, b, u, v = kernel.points(x.values), kernel.points(y.values), x.shares(), y.shares()
    shift = typical_value(kernel, a, b)
    xx, own_x = mean_within(kernel, shift, a, u, unbiased, axes)
    yy, own_y = mean_within(kernel, shift, b, v, unbiased, axes)
    xy = tile_sum(distinct_sum, (kernel, shift), (a, u), (b, v), axes=axes)
    return _Means(xx + yy, 2 * xy, own_x + own_y, shift)


def _linear_means(kernel: Kernel, x: Sample, y: Sample) -> _Means:
    """Over pairs of an even row and the odd one after it."""
    n = min(n_rows(x.values), n_rows(y.values)) // 2
    is_used = jnp.arange(n) < jnp.minimum(x.count(), y.count()) // 2

    def even_and_odd(sample: Sample) -> list[tuple[Points, Array]]:
        rows = kernel.points(sample.values), sample.mass()
        return [take(rows, slice(first, 2 * n, 2)) for first in (0, 1)]

    def mean(left: tuple[Points, Array], right: tuple[Points, Array]) -> Array:
        (a, u), (b, v) = left, right
        weights = is_used * u * v
        return jnp.sum(weights * kernel.diagonal(a, b)) / weights.sum()

    (x0, x1), (y0, y1) = even_and_odd(x.compacted()), even_and_odd(y.compacted())
    return _Means(
        within=mean(x0, x1) + mean(y0, y1),
        between=mean(x0, y1) + mean(x1, y0),
        own=mean(x0, x0) + mean(y0, y0),
    )


@never_pooled
def feature_mmd2(
    features: Callable[[Any], Any],
    X: Any,
    Y: Any,
    estimator: str = "unbiased",
    *,
    weights_x: Any = None,
    weights_y: Any = None,
    mask_x: Any = None,
    mask_y: Any = None,
    return_info: bool = False,
) -> Any:
    """`mmd2` of the kernel $\\phi(x) \\cdot \\phi(y)$, in O(n + m) time, streaming over rows.

    `features` is any function or module from a batch `(n, ...)` to `(n, n_features)` that treats
    each row alone, such as random Fourier features or a network.

    >>> float(kj.feature_mmd2(lambda X: X**2, [1, 3], [2], "biased"))
    1.0
    """
    check_estimator(estimator)
    _, (x, y) = two_samples(X, Y, mask_x, mask_y, weights_x, weights_y, fewest_rows(estimator))
    phi = capture(_Features(features), lambda phi: [phi(take(s.values, slice(1))) for s in (x, y)])
    value, info = _feature_mmd2(phi, x, y, estimator)
    return info.deliver_number(value, return_info)


class _Features(Module):
    function: Callable[[Any], Any]

    def __call__(self, X: PyTree) -> Array:
        # Row by row, so that one trace of a closure serves batches of any length.
        each = jax.vmap(lambda x: at_full_precision(self.function)(take(x, None)))(X)
        return as_columns(jnp.asarray(each, float_dtype()))


@jax.jit(static_argnames="estimator")
def _feature_mmd2(phi: _Features, x: Sample, y: Sample, estimator: str) -> tuple[Array, Info]:
    def moments(sample: Sample) -> tuple[Array, Any]:
        """The mean features, and their variance, by which a squared distance is too large."""
        shares = sample.shares()

        def mean_of(function: Callable[[Array], Array]) -> Array:
            def add(block: tuple, counts: Array) -> Array:
                rows, weights = block
                return dot(weights * counts, function(phi(rows)))

            return stream(add, (sample.values, shares))

        mean = mean_of(lambda features: features)
        if estimator == "biased":
            return mean, 0
        squares = mean_of(lambda features: jnp.sum((features - mean) ** 2, axis=1))
        return mean, squares * jnp.sum(shares**2) / distinct_shares(shares).sum()

    (mean_x, bias_x), (mean_y, bias_y) = moments(x), moments(y)
    value = jnp.sum((mean_x - mean_y) ** 2) - bias_x - bias_y
    return judged(value, jnp.minimum(x.count(), y.count()) >= fewest_rows(estimator))
