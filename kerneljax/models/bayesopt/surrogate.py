"""The GP that stands in for an objective, fitted to few points in the unit cube."""

import math

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from kerneljax.core.arrays import epsilon, safe_divide, safe_sqrt, weighted_mean, weighted_variance
from kerneljax.core.parameters import unconstrain
from kerneljax.kernels.base import Kernel
from kerneljax.kernels.matern import Matern
from kerneljax.linalg.cholesky import Cholesky
from kerneljax.models.bayesopt.precise import difference
from kerneljax.models.gp.exact import GP
from kerneljax.models.gp.posterior import Posterior
from kerneljax.optimize.box import maximize_in_box

# Normal priors on the unconstrained values. Few points cannot settle them without.
_KERNEL_DEVIATION, _MEAN_DEVIATION = 1.25, 1.0
_LOG_NOISE, _LOG_NOISE_DEVIATION = math.log(1e-4), 4.0
# The search stays within so many deviations of the priors' centres.
_REACH = 5.0
_MAX_STEPS = 60


def default_kernel(n_features: int) -> Kernel:
    # Distances in the cube grow as the root of its dimension.
    return 1.0 * Matern([0.3 * n_features**0.5] * n_features, nu=2.5)


def standardized(values: Array, is_told: Array, compresses: bool) -> tuple[Array, Array]:
    """Targets of unit variance from `precise` values, and whether those differ at all.

    A failed evaluation counts as the worst so far, which turns the search away from it.
    """
    is_good = is_told & jnp.isfinite(values[:, 0])
    values = jnp.where(is_good[:, None], values, 0)
    y = difference(values, values[jnp.argmin(jnp.where(is_good, values[:, 0], jnp.inf))])
    y -= jnp.min(y, where=is_good, initial=0)
    worst = jnp.max(y, where=is_good, initial=0)
    y = jnp.where(is_good, safe_divide(y, worst), 1)
    if compresses:
        # Values far above the median would set the scale, and hide the differences near the least.
        is_above = is_good & (y > 0)
        median = jnp.sort(jnp.where(is_above, y, 1))[is_above.sum() // 2]
        y = jnp.log1p(y / jnp.maximum(median, 1e-30))
    weights = is_told.astype(y.dtype)
    deviation = safe_sqrt(weighted_variance(y, weights))
    return safe_divide(y - weighted_mean(y, weights), deviation), worst > 0


def fit(kernel: Kernel, U: Array, y: Array, is_told: Array) -> Posterior:
    """The posterior at the likeliest hyperparameters, under priors centred on those of `kernel`."""
    theta, rebuild = unconstrain(kernel)
    centre, unravel = ravel_pytree(theta)
    # With this much noise the matrix can be factorised even if all the points coincide.
    floor = max(1e-10, epsilon() * max(50, len(y) / 2))

    def deviations(u: Array) -> Array:
        return _REACH * (2 * u - 1)

    def model(z: Array) -> GP:
        kernel = rebuild(unravel(centre + _KERNEL_DEVIATION * z[2:]))
        least = floor * jnp.max(kernel.variances(U), where=is_told, initial=0)
        noise = least + jnp.exp(_LOG_NOISE + _LOG_NOISE_DEVIATION * z[0])
        # The result is only a guess at where to look, so it needs few digits.
        return GP(kernel, noise, _MEAN_DEVIATION * z[1], Cholesky(tolerance=0.5))

    def log_posterior(z: Array) -> Array:
        return model(z).log_marginal_likelihood(U, y, mask=is_told) - jnp.sum(z**2) / 2

    # One start takes the values to be exact, and the other to be noisy.
    starts = jnp.full((2, 2 + len(centre)), 0.5, y.dtype).at[1, 0].add(1.75 / (2 * _REACH))
    each = lambda u: jax.lax.map(log_posterior, deviations(u))  # noqa: E731
    best, _ = maximize_in_box(each, starts, jnp.ones_like(starts[0]), _MAX_STEPS)
    return model(deviations(best)).condition(U, y, mask=is_told)
