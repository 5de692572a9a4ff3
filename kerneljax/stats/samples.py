"""What the statistics share: checked samples, sums over distinct pairs, and the rounding test."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PyTree

from kerneljax.core.arrays import central_row, dot, epsilon, float_dtype, n_rows, take
from kerneljax.core.encoded import concatenate_rows
from kerneljax.core.failure import Info, Status
from kerneljax.core.inputs import Rows, as_rows, as_weights, check_same_features, shape_of
from kerneljax.core.mesh import Axes
from kerneljax.kernels.algebra import Scaled, Sum
from kerneljax.kernels.base import Kernel
from kerneljax.kernels.discrepancy import Energy
from kerneljax.kernels.dot_product import Linear
from kerneljax.kernels.pairs import Points, as_vectors
from kerneljax.linalg import tiles
from kerneljax.linalg.ring import tile_sum
from kerneljax.linalg.sharding import devices_of


class Sample(NamedTuple):
    """Checked inputs, with weights that are zero where masked, or None if all are equal."""

    values: PyTree
    weights: Array | None

    def mass(self) -> Array:
        return (
            jnp.ones(n_rows(self.values), float_dtype()) if self.weights is None else self.weights
        )

    def shares(self) -> Array:
        """The weights, summing to one."""
        return self.mass() / self.total()

    def total(self) -> Any:
        return float(n_rows(self.values)) if self.weights is None else self.weights.sum()

    def count(self) -> Any:  # pyright: ignore
        return n_rows(self.values) if self.weights is None else jnp.sum(self.weights != 0)

    def compacted(self) -> "Sample":
        """With the rows of zero weight last, and the others in their order."""
        return self if self.weights is None else take(self, jnp.argsort(self.weights == 0))


def pooled(samples: Sequence[Sample]) -> Sample:
    values = concatenate_rows([sample.values for sample in samples])
    if all(sample.weights is None for sample in samples):
        return Sample(values, None)
    return Sample(values, jnp.concatenate([sample.mass() for sample in samples]))


def two_samples(
    X: Any,
    Y: Any,
    mask_x: Any,
    mask_y: Any,
    weights_x: Any = None,
    weights_y: Any = None,
    least: int = 1,
) -> tuple[list[Rows], list[Sample]]:
    """Two samples of the same kind of point."""
    x, y = as_rows(X, "X", mask_x, "mask_x"), as_rows(Y, "Y", mask_y, "mask_y")
    check_same_features(y, x.values, "X", x.columns)
    require_rows([x, y], least)
    weights = as_weights(weights_x, "weights_x", x), as_weights(weights_y, "weights_y", y)
    return [x, y], [Sample(x.values, weights[0]), Sample(y.values, weights[1])]


def paired(variables: dict[str, Any], mask: Any, least: int) -> tuple[list[Rows], list[Sample]]:
    """Variables that were observed together, row by row."""
    inputs = [as_rows(values, name, mask) for name, values in variables.items()]
    for rows in inputs[1:]:
        if rows.n != inputs[0].n:
            raise ValueError(
                f"{rows.name} has shape {shape_of(rows.values)} but {inputs[0].name} has shape "
                f"{shape_of(inputs[0].values)}. They must have the same number of rows."
            )
    require_rows(inputs, least)
    weights = as_weights(None, "mask", inputs[0])
    return inputs, [Sample(rows.values, weights) for rows in inputs]


def require_rows(inputs: Sequence[Rows], least: int) -> None:
    for rows in inputs:
        if rows.n < least:
            raise ValueError(f"This needs at least {least} rows, but {rows.name} has {rows.n}.")


def check_estimator(estimator: str, *others: str) -> None:
    if estimator not in (known := ("unbiased", "biased", *others)):
        raise ValueError(f"estimator must be one of {known}, not {estimator!r}.")


def off_diagonal(K: Array, same: Any) -> Array:
    """A tile without the pairs of a point with itself."""
    return K if same is False else jnp.where(jnp.eye(*K.shape[-2:], dtype=bool) & same, 0, K)


def typical_value(kernel: Kernel, a: Points, b: Points) -> Array:
    """One value of the kernel. Less this, a nearly constant kernel sums accurately."""
    kernel, a, b = jax.lax.stop_gradient((kernel, take(a, slice(1)), take(b, slice(-1, None))))
    return kernel.diagonal(a, b)[0]


def distinct_sum(
    shifted: tuple[Kernel, Any], a: Points, u: Array, b: Points, v: Array, same: Any
) -> Array:
    """A term for `tile_sum`: the sum of `u_i v_j (k(a_i, b_j) - shift)` over distinct points."""
    kernel, shift = shifted
    return dot(u, dot(off_diagonal(kernel.tile(a, b, same) - shift, same), v))


def distinct_shares(shares: Array) -> Array:
    """Each point's share of the distinct pairs, `s (1 - s)`, accurate even if one `s` is near 1."""
    is_major = shares > 0.75
    return shares * jnp.where(is_major, jnp.sum(shares * ~is_major), 1 - shares)


def recentred(kernel: Kernel | None, samples: Sequence[Sample]) -> list[Sample]:
    """Moved to the origin, where rounding is least, if this kernel's statistics ignore a shift."""

    def ignores_shifts(kernel: Any) -> bool:
        if isinstance(kernel, Sum):
            return all(map(ignores_shifts, kernel.parts))
        return (
            ignores_shifts(kernel.kernel)
            if isinstance(kernel, Scaled)
            else type(kernel) in (Linear, Energy)
        )

    if not ignores_shifts(kernel):
        return list(samples)
    origin = central_row(as_vectors(samples[0].values))
    return [sample._replace(values=as_vectors(sample.values) - origin) for sample in samples]


def mean_within(
    kernel: Kernel, shift: Any, points: Points, shares: Array, unbiased: bool, axes: Axes = ()
) -> tuple[Array, Array]:
    """The mean of `k - shift` over pairs (distinct if `unbiased`), and that of `k(x, x)`."""
    distinct = tile_sum(distinct_sum, (kernel, shift), (points, shares), axes=axes)
    diagonal = kernel.diagonal(points)
    own = jnp.sum(shares * diagonal)
    if unbiased:
        # The last term keeps the MMD blind to a shift of the features. It is zero if the weights
        # are equal or the kernel is stationary.
        paired_shares, squares = distinct_shares(shares), shares**2
        excess = squares - squares.sum() * paired_shares / paired_shares.sum()
        return distinct / paired_shares.sum() + jnp.sum(excess * (diagonal - diagonal[0])), own
    return distinct + jnp.sum(shares**2 * (diagonal - shift)), own


def row_sums(
    kernel: Kernel, points: Points, weights: Array, distinct: bool, axes: Axes = ()
) -> Array:
    """`K @ weights`, without each point's own term if `distinct`."""

    # Subtracting the diagonal afterwards would leave its rounding, which can exceed all the rest.
    def without_own(a: tuple[Points, Array], b: tuple[Points, Array]) -> Array:
        return jnp.where(a[1][:, None] == b[1], 0, kernel.tile(a[0], b[0]))

    rows = (points, jnp.arange(len(weights))) if distinct else points
    product = functools.partial(tiles.matvec, without_own if distinct else kernel.tile)
    if devices := devices_of(rows, axes):
        return devices.matvec(product, rows, (rows, weights))
    return product(rows, rows, weights)


def is_one_point(*values: PyTree) -> Array:
    """Whether all rows of all the samples are equal."""
    first = take(values[0], 0)
    if any(shape_of(take(other, 0)) != shape_of(first) for other in values):
        return jnp.asarray(False)
    equal = [jax.tree.map(lambda leaf, x: jnp.all(leaf == x), other, first) for other in values]
    return jnp.all(jnp.stack(jax.tree.leaves(equal)))


def survives_rounding(own: Array, mean: Array, n: ArrayLike, value: ArrayLike = 0.0) -> Array:
    """Whether a statistic stands out from the rounding of a kernel with these means.

    `own - mean` is half the mean squared distance in feature space: the scale of any statistic.
    """
    return epsilon() * own <= 1e-2 * (jnp.abs(value) + jnp.abs(own - mean) / jnp.sqrt(n))


def judged(
    value: Array, enough_rows: ArrayLike, is_resolved: ArrayLike = True
) -> tuple[Array, Info]:
    info = (
        Info.of()
        .require(enough_rows, Status.TOO_FEW_ROWS)
        .require(jnp.isfinite(value).all(), Status.NOT_FINITE)
        .require(is_resolved, Status.CANCELLATION)
    )
    return info.guard(value), info
