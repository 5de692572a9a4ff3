"""Choosing features by their dependence with a target."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kerneljax.core.failure import Info
from kerneljax.core.inputs import Rows, check_cast_against, check_count
from kerneljax.kernels.admission import admit
from kerneljax.kernels.base import Kernel, check_kernel_type
from kerneljax.kernels.distance import distance_quantiles
from kerneljax.kernels.pairs import as_vectors
from kerneljax.kernels.stationary import RBF
from kerneljax.stats.bandwidths import standardized
from kerneljax.stats.batches import never_pooled
from kerneljax.stats.families import check_choosable
from kerneljax.stats.hsic import compute_hsic
from kerneljax.stats.samples import Sample, paired


@never_pooled
def hsic_select(
    kernel_x: Kernel | None,
    kernel_y: Kernel | None,
    X: Any,
    y: Any,
    n_features: int,
    *,
    mask: Any = None,
    return_info: bool = False,
) -> Any:
    """The indices of the `n_features` columns of `X` on which `y` depends most, best first.

    This is backward elimination (Song et al. 2012), which finds features that matter only
    together: each round drops the fifth whose removal leaves the largest HSIC. For `X` of shape
    `(n, d)` that is about 5 d evaluations, of O(n^2) each. `kernel_x` sees the remaining features
    standardised and scaled to a total variance of one, and the others as zeros. `None` is an RBF
    that suits the data.

    >>> X = np.random.default_rng(0).normal(size=(200, 6))
    >>> sorted(kj.hsic_select(None, None, X, X[:, 1] * X[:, 4], 2).tolist())
    [1, 4]
    """
    inputs, samples = paired({"X": X, "y": y}, mask, least=4)
    if check_count(n_features, "n_features") > (d := as_vectors(samples[0].values).shape[1]):
        raise ValueError(f"n_features is {n_features} but X has {d} features.")
    rows_x, rows_y = inputs
    check_cast_against(rows_x)
    # This kernel sees standardised vectors, and so not the rounding of X as it was given.
    rows_x = rows_x._replace(values=as_vectors(rows_x.values), rounding=None)
    kernel_x = _admitted(RBF(0.7) if kernel_x is None else kernel_x, rows_x)
    if kernel_y is None:
        check_choosable(rows_y)
    else:
        kernel_y = _admitted(kernel_y, rows_y)
    chosen, info = _select(kernel_x, kernel_y, *samples, n_features)
    return info.deliver_number(chosen, return_info)


def _admitted(kernel: Kernel, rows: Rows) -> Kernel:
    check_kernel_type(kernel)
    return admit(kernel, rows)


@jax.jit(static_argnames="n_features")
def _select(
    kernel_x: Kernel, kernel_y: Kernel | None, x: Sample, y: Sample, n_features: int
) -> tuple[Array, Info]:
    x, _ = standardized(x)
    if kernel_y is None:
        y, _ = standardized(y)
        kernel_y = RBF(distance_quantiles(y.values, y.mass() != 0, (0.5,))[0])
    d = x.values.shape[1]
    sizes = [d]
    while sizes[-1] > n_features:
        sizes.append(max(n_features, sizes[-1] - max(1, sizes[-1] // 5)))

    def eliminate(state: tuple[Array, Info], size: Array) -> tuple[tuple[Array, Info], None]:
        """Sort the first `size` features of `order`, those whose removal costs most first."""
        order, info = state
        is_active = jnp.argsort(order) < size

        def without(i: Array, state: tuple[Array, Info]) -> tuple[Array, Info]:
            remaining, info = state
            scale = is_active.at[order[i]].set(False) / jnp.sqrt(jnp.maximum(size - 1, 1))
            rest = x._replace(values=x.values * scale)
            value, report = compute_hsic([kernel_x, kernel_y], [rest, y], unbiased=True)
            return remaining.at[i].set(value), info.also(report)

        remaining, info = jax.lax.fori_loop(0, size, without, (jnp.full(d, jnp.inf), info))
        return (order[jnp.argsort(remaining)], info), None

    (order, info), _ = jax.lax.scan(eliminate, (jnp.arange(d), Info.of()), jnp.array(sizes))
    return jnp.where(info.ok, order[:n_features], -1), info
