"""The point of a box at which an acquisition is largest."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from kerneljax.core.arrays import float_dtype, is_traced, nan_unless, safe_divide
from kerneljax.core.failure import Info, Status
from kerneljax.core.inputs import as_numbers, as_rows, check_cast_against, check_count, shape_of
from kerneljax.linalg.random import normal
from kerneljax.models.bayesopt.acquisition import Acquisition, check_acquisition, check_posterior
from kerneljax.models.expansion import KernelExpansion
from kerneljax.models.gp.posterior import Posterior
from kerneljax.models.gp.posteriors import CholeskyPosterior
from kerneljax.optimize.box import maximize_in_box

STARTS, CANDIDATES, MAX_STEPS = 16, 2048, 50


def optimize_acquisition(
    acquisition: Acquisition,
    post: Posterior,
    bounds: Any,
    *,
    key: Array,
    starts: int = STARTS,
    candidates: int = CANDIDATES,
    max_steps: int = MAX_STEPS,
) -> tuple[Array, Array]:
    """The point `(d,)` within `bounds` that has the largest score found, and that score.

    It scores random `candidates`, half of them near the most promising fitted points, and climbs
    from `starts` of them at once, by up to `max_steps` of projected BFGS. The result is
    differentiable in the posterior, the acquisition and the bounds.

    Args:
        bounds: `(d, 2)`, a low and a high for each feature. They may be equal.

    >>> post = kj.GP(kj.RBF(), noise_variance=0.01).condition([0.0, 2.0], [1.0, 3.0])
    >>> x, _ = kj.optimize_acquisition(kj.LargestVariance(), post, [(0, 2)], key=jax.random.key(0))
    >>> print(x.round(2))
    [1.]
    """
    check_acquisition(acquisition)
    check_posterior(post)
    bounds = as_bounds(bounds)
    check_cast_against(corners := as_rows(bounds.T, "bounds"))
    try:
        post.expansion.accept(bounds.T)
    except ValueError as error:
        error.add_note(f"X stands for the corners of bounds, which has shape {shape_of(bounds)}.")
        raise
    counts = {"starts": starts, "candidates": candidates, "max_steps": max_steps}
    counts = [check_count(value, name) for name, value in counts.items()]
    x, score, info = propose(acquisition, post, corners.values, key, *counts)
    return info.deliver((x, score))


def as_bounds(bounds: Any) -> Any:
    """`(d, 2)`, in the dtype given. Under a transform, a pair in the wrong order is NaN."""
    bounds = as_numbers(bounds, "bounds")
    bounds = bounds[None] if bounds.shape == (2,) else bounds
    if bounds.ndim != 2 or bounds.shape[1] != 2 or not len(bounds):
        raise ValueError(
            f"bounds has shape {bounds.shape}. Pass (d, 2): a low and a high for each feature."
        )
    if is_traced(bounds):
        return nan_unless(bounds[:, :1] <= bounds[:, 1:], bounds.astype(float_dtype()))
    bounds = np.asarray(bounds)
    if not np.all(is_valid := np.isfinite(bounds).all(axis=1) & (bounds[:, 0] <= bounds[:, 1])):
        feature = int(np.argmin(is_valid))
        raise ValueError(
            f"bounds must be finite, with low <= high, but feature {feature} has "
            f"{bounds[feature].tolist()}."
        )
    return bounds


@jax.jit(static_argnums=(4, 5))
def propose(
    acquisition: Acquisition,
    post: Posterior,
    corners: Array,
    key: Array,
    starts: int,
    candidates: int,
    max_steps: int,
) -> tuple[Array, Array, Info]:
    """`optimize_acquisition` on checked inputs, for the low and the high corner."""
    (low, high), keys = corners, jax.random.split(key, 4)
    width, upper = high - low, (high > low).astype(low.dtype)
    if isinstance(post, CholeskyPosterior):
        # A variance that is lost to rounding is too small to attract the search.
        post = post.replace(on_failure="keep", refines=False)
    score = acquisition.bind(post, keys[0])

    def in_unit_box(U: Array) -> Array:
        return score(low + U * width)

    def ranked(U: Array) -> Array:
        return jnp.nan_to_num(jax.lax.stop_gradient(in_unit_box(U)), nan=-jnp.inf)

    shape = starts, max(candidates // starts, 1), len(low)
    groups = jax.random.uniform(keys[1], shape, "float32").astype(low.dtype)
    if isinstance(post.expansion, KernelExpansion):
        # Late in a search the peaks are narrow, and lie beside the best points so far.
        fitted = jnp.clip(safe_divide(post.expansion.X - low, width), 0, 1)
        centres = fitted[jax.lax.top_k(ranked(fitted), min(starts // 2, len(fitted)))[1], None]
        reach = 10 ** jnp.linspace(-0.5, -3, shape[1])[:, None]
        near = centres + reach * normal(keys[2], len(centres), *shape[1:])
        groups = groups.at[: len(centres)].set(near)
    groups = jnp.clip(jax.lax.stop_gradient(groups), 0, upper)
    # The best of each group, where the best of all would crowd on one peak.
    winners = ranked(groups.reshape(-1, len(low))).reshape(shape[:2]).argmax(axis=1)
    u, value = maximize_in_box(in_unit_box, groups[jnp.arange(starts), winners], upper, max_steps)
    x = jnp.where(u < 1, jnp.where(low + u * width > high, high, low + u * width), high)
    info = Info.of().also(post.info)
    info = info.require(jnp.isfinite(value), Status.NOT_FINITE)
    return *info.guard((x, value)), info
