"""The maximum mean discrepancy."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import dot, epsilon, float_dtype, n_rows
from kerneljax.core.failure import Info, Status
from kerneljax.core.inputs import as_rows, as_weights, check_same_features
from kerneljax.kernels.admission import admit
from kerneljax.kernels.base import Kernel, check_kernel_type
from kerneljax.kernels.pairs import Points
from kerneljax.linalg.tiles import tile_sum


def mmd2(
    kernel: Kernel,
    X: Any,
    Y: Any,
    estimator: str = "unbiased",
    *,
    mask_x: Any = None,
    mask_y: Any = None,
    return_info: bool = False,
) -> Any:
    """The squared MMD, $E k(x, x') + E k(y, y') - 2 E k(x, y)$, in O(n^2) time and O(n) memory.

    The `"unbiased"` estimator leaves out each point's pairing with itself, and can be negative.
    The `"biased"` one is the squared distance between the samples' mean embeddings.

    >>> print(f"{kj.mmd2(kj.RBF(), [0, 1], [0, 1]):.6f}")
    -0.393469
    """
    check_kernel_type(kernel)
    if estimator not in ("unbiased", "biased"):
        raise ValueError(f'estimator must be "unbiased" or "biased", not {estimator!r}.')
    x, y = as_rows(X, "X", mask_x, "mask_x"), as_rows(Y, "Y", mask_y, "mask_y")
    check_same_features(y, x.values, "X", x.columns)
    for rows in (x, y):
        if estimator == "unbiased" and rows.n < 2:
            raise ValueError(f"The unbiased MMD needs at least 2 rows, but {rows.name} has 1.")
    samples = [(rows.values, as_weights(None, "weights", rows)) for rows in (x, y)]
    value, info = _mmd2(admit(kernel, x, y), *samples, unbiased=estimator == "unbiased")
    return info.deliver_number(value, return_info)


def _weighted_sum(kernel: Kernel, a: Points, u: Array, b: Points, v: Array, same: Any) -> Array:
    """The sum of `u_i v_j k(a_i, b_j)` over distinct points."""
    K = jnp.where(jnp.eye(len(u), len(v), dtype=bool) & same, 0, kernel.tile(a, b, same))
    return dot(u, dot(K, v))


@jax.jit(static_argnames="unbiased")
def _mmd2(kernel: Kernel, x: PyTree, y: PyTree, unbiased: bool) -> tuple[Array, Info]:
    sides, within, own, enough = [], 0, 0, True
    for values, weights in (x, y):
        weights = jnp.ones(n_rows(values), float_dtype()) if weights is None else weights
        enough &= jnp.sum(weights != 0) > unbiased
        points, w = kernel.points(values), weights / weights.sum()
        distinct, diagonal = tile_sum(_weighted_sum, kernel, (points, w)), kernel.diagonal(points)
        within += distinct / dot(w, 1 - w) if unbiased else distinct + dot(w * w, diagonal)
        own += dot(w, diagonal)
        sides.append((points, w))
    between = 2 * tile_sum(_weighted_sum, kernel, *sides)
    value = within - between
    # own - between is the mean squared distance in feature space: the scale of any discrepancy.
    is_resolved = epsilon() * own <= 1e-2 * (jnp.abs(value) + jnp.abs(own - between))
    is_one_point = jnp.all(
        jnp.array(
            [
                jnp.all(leaf == first[0])
                for side in (x, y)
                for leaf, first in zip(jax.tree.leaves(side[0]), jax.tree.leaves(x[0]), strict=True)
            ]
        )
    )
    info = (
        Info.of()
        .require(enough, Status.TOO_FEW_ROWS)
        .require(jnp.isfinite(value), Status.NOT_FINITE)
        .require(is_resolved | is_one_point, Status.CANCELLATION)
    )
    return info.guard(value if unbiased else jnp.maximum(value, 0)), info
