"""Curves from a classifier's scores to probabilities."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from kerneljax.core.arrays import (
    as_columns,
    epsilon,
    safe_divide,
    safe_sqrt,
    weighted_mean,
    weighted_variance,
)
from kerneljax.core.fields import data
from kerneljax.core.module import Module
from kerneljax.linalg.products import dot

# In log-odds for each deviation of the scores.
_LEAST_SLOPE = 1e-3


class Calibration(Module):
    """One curve from score to probability for each class against the rest; one for two classes."""

    @abc.abstractmethod
    def curve(self, scores: Array) -> Array:
        """The probabilities for one class."""

    def __call__(self, scores: Array) -> Array:
        """`(m, classes)`, with each row summing to one."""
        p = jax.vmap(type(self).curve, (0, 1), 1)(self, as_columns(scores))
        if scores.ndim == 1:
            return jnp.concatenate([1 - p, p], axis=1)
        total = p.sum(axis=1, keepdims=True)
        return jnp.where(total == 0, 1 / p.shape[1], safe_divide(p, total))


class Platt(Calibration):
    """`sigmoid(slope * score + offset)`."""

    slope: Array = data()
    offset: Array = data()

    def curve(self, scores: Array) -> Array:
        return jax.nn.sigmoid(self.slope * scores + self.offset)

    @classmethod
    def fit(cls, scores: Array, is_member: Array, weights: Array) -> "Platt":
        # Platt's targets stop short of 0 and 1, which keeps the slope finite on separable scores.
        members, others = jnp.sum(weights * is_member), jnp.sum(weights * ~is_member)
        targets = jnp.where(is_member, (members + 1) / (members + 2), 1 / (others + 2))
        centre = weighted_mean(scores, weights)
        factor = safe_divide(1, safe_sqrt(weighted_variance(scores, weights)))
        design = jnp.stack([(scores - centre) * factor, jnp.ones_like(scores)], axis=1)
        theta = _logistic_fit(design, targets, safe_divide(weights, weights.sum()))
        # Scores that seem to point the wrong way are noise: the curve is then all but flat.
        base = weighted_mean(targets, weights)
        flat = jnp.stack([_LEAST_SLOPE, jnp.log(base) - jnp.log1p(-base)])
        slope, offset = jnp.where(theta[0] < _LEAST_SLOPE, flat, theta)
        return cls(slope * factor, offset - slope * factor * centre)


def _logistic_fit(design: Array, targets: Array, shares: Array) -> Array:
    """The two coefficients of least cross-entropy, by Newton's method with a line search."""

    def descend(state: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
        theta, _, count = state
        X, y, s = lax.stop_gradient((design, targets, shares))
        step = _newton_step(theta, X, y, s)
        trials = theta + 0.5 ** jnp.arange(8.0)[:, None] * step
        logits = dot(trials, X.T)
        theta = trials[jnp.argmin(dot(jax.nn.softplus(logits) - y * logits, s))]
        return theta, jnp.abs(step).max() / (1 + jnp.abs(theta).max()), count + 1

    def goes_on(state: tuple[Array, Array, int]) -> Array:
        _, change, count = state
        return (change > epsilon() ** 0.4) & (count < 100)

    start = jnp.zeros(2, design.dtype), jnp.ones((), design.dtype), 0
    theta, _, _ = lax.while_loop(goes_on, descend, start)
    # From the minimum, two Newton steps carry its first three derivatives.
    for _ in range(2):
        theta += _newton_step(theta, design, targets, shares)
    return theta


def _newton_step(theta: Array, design: Array, targets: Array, shares: Array) -> Array:
    """Minus the inverse of the 2 x 2 Hessian, times the gradient."""
    p = jax.nn.sigmoid(dot(design, theta))
    (a, b), (_, d) = dot(design.T * (shares * p * (1 - p)), design) + 1e-12 * jnp.eye(2)
    g, h = dot(design.T, shares * (p - targets))
    return jnp.stack([b * h - d * g, b * g - a * h]) / (a * d - b * b)


class Isotonic(Calibration):
    """The non-decreasing curve of least squared error, linear between the fitted scores."""

    knots: Array = data()
    values: Array = data()

    def curve(self, scores: Array) -> Array:
        return jnp.interp(scores, self.knots, self.values) + 0 * scores  # NaN stays NaN

    @classmethod
    def fit(cls, scores: Array, is_member: Array, weights: Array) -> "Isotonic":
        # Rows without weight join the highest score, where they change nothing.
        scores = jnp.where(weights > 0, scores, jnp.where(weights > 0, scores, -jnp.inf).max())
        order = jnp.argsort(scores)
        scores, is_member, weights = scores[order], is_member[order], weights[order]

        def means(breaks: Array, weights: Array) -> Array:
            """For each row, the share of members in its pool. `breaks` marks where pools end."""
            pool = jnp.cumsum(jnp.concatenate([jnp.zeros(1, int), breaks]))
            terms = jnp.stack([weights * is_member, weights], axis=1)
            members, totals = jax.ops.segment_sum(terms, pool, len(pool))[pool].T
            return safe_divide(members, totals)

        def pool_violators(state: tuple[Array, Any]) -> tuple[Array, Array]:
            """Merge all neighbouring pools whose means do not rise."""
            old, _ = state
            breaks = old & (jnp.diff(means(old, lax.stop_gradient(weights))) > 0)
            return breaks, jnp.any(breaks != old)

        start = jnp.diff(scores) > 0, True
        breaks, _ = lax.while_loop(lambda state: state[1], pool_violators, start)
        return cls(scores, means(breaks, weights) + 0 * scores)
