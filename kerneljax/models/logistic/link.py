"""From latent values to the probabilities of classes.

Latent values are `(n, 1)` for two classes, where they are the log-odds of the later, and else
`(n, classes)`. Targets have the same shape, and are 1 for a row's own class.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from jaxtyping import Array

from kerneljax.core.arrays import epsilon, float_dtype, safe_divide, safe_sqrt
from kerneljax.linalg.products import dot
from kerneljax.models.likelihoods import normal_rule

_SOFTMAX_NODES = 2048


def as_targets(index: Array, n_classes: int) -> Array:
    members = jax.nn.one_hot(index, n_classes, dtype=float_dtype())
    return members[:, 1:] if n_classes == 2 else members


def log_probabilities(f: Array) -> Array:
    """`(n, classes)`."""
    return jax.nn.log_sigmoid(jnp.hstack([-f, f])) if f.shape[1] == 1 else jax.nn.log_softmax(f)


def log_likelihoods(targets: Array, f: Array) -> Array:
    """`log p(y | f)` for each row."""
    members = jnp.hstack([1 - targets, targets]) if f.shape[1] == 1 else targets
    return jnp.sum(members * log_probabilities(f), axis=1)


def errors(targets: Array, f: Array) -> Array:
    """The gradient of the log-likelihood, `y - p`, with no cancellation where `p` is near 1."""
    if f.shape[1] == 1:
        signs = 2 * targets - 1
        return signs * jax.nn.sigmoid(-signs * f)
    others = (1 - targets) * jax.nn.softmax(f)
    return targets * others.sum(axis=1, keepdims=True) - others


def curvature_roots(f: Array) -> Array:
    """`q`, where a row's negative Hessian is `q^2`, or for a softmax `Q (I - q q^T) Q`."""
    logs = log_probabilities(f)
    return jnp.exp((logs.sum(axis=1, keepdims=True) if f.shape[1] == 1 else logs) / 2)


def expected_probabilities(mean: Array, covariance: Array) -> Array:
    """`(m, classes)`, for normal latent values with a `(t, t)` covariance in each row."""
    if mean.shape[1] == 1:
        scales, weights = (jnp.asarray(v, mean.dtype) for v in _probit_mixture())
        margins = mean / jnp.sqrt(scales**2 + jnp.maximum(covariance[:, 0], 0))
        p = dot(ndtr(jnp.stack([-margins, margins], axis=1)), weights)
        # Far from the data the two round to a tie, which must go the way of the mean's sign.
        return p + ((mean > 0) & (p[:, 1:] <= p[:, :1])) * jnp.array([-1, 1]) * epsilon()
    # Only the differences from the first class matter, which saves the rule a dimension.
    differences = covariance[:, 1:] - covariance[:, :1]
    roots = jax.vmap(_root)(differences[:, :, 1:] - differences[:, :, :1])
    nodes = jnp.asarray(normal_rule((mean.shape[1] - 1,), _SOFTMAX_NODES)[0], mean.dtype)
    deviations = jnp.pad(dot(roots, nodes.T), ((0, 0), (1, 0), (0, 0)))
    return jax.nn.softmax(mean[:, :, None] + deviations, axis=1).mean(axis=2)


@functools.cache
def _probit_mixture() -> tuple[np.ndarray, np.ndarray]:
    """A logistic variable is a normal one times twice a Kolmogorov one.

    Quadrature over that scale is exact to rounding at any variance. Nodes in the latent value
    would step over the sigmoid once the variance is large.
    """
    scales, k = np.geomspace(0.35, 12, 48), np.arange(1, 40)[:, None]
    weights = scales**2 * np.sum((-1.0) ** (k - 1) * k**2 * np.exp(-((k * scales) ** 2) / 2), 0)
    weights = np.maximum(weights, 0)
    return scales, weights / weights.sum()


def _root(covariance: Array) -> Array:
    """The Cholesky factor of a small matrix that may be singular."""

    def eliminate(rest: Array, j: Array) -> tuple[Array, Array]:
        column = safe_divide(rest[j], safe_sqrt(rest[j, j]))
        return rest - jnp.outer(column, column), column

    return jax.lax.scan(eliminate, covariance, jnp.arange(len(covariance)))[1].T
