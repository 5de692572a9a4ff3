"""Probabilities from a classifier's scores, fitted on held-out folds."""

import abc
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from kerneljax.core.arrays import (
    as_columns,
    by_row,
    dot,
    epsilon,
    float_dtype,
    is_traced,
    safe_divide,
    safe_sqrt,
    weighted_mean,
    weighted_variance,
)
from kerneljax.core.failure import Info
from kerneljax.core.fields import data, static
from kerneljax.core.inputs import as_rows, as_weights, check_count
from kerneljax.core.module import Module
from kerneljax.models.classifier import Classifier
from kerneljax.models.labels import Labels, class_totals
from kerneljax.optimize.cross_validation import cross_validate
from kerneljax.optimize.folds import as_folds
from kerneljax.optimize.tune import SearchSpace

# In log-odds for each deviation of the scores.
_LEAST_SLOPE = 1e-3
# Holding out a row of a smaller class turns the fit against that class, so it is never held out.
_FEWEST_ROWS = 5


class Calibration(Module):
    """One curve from score to probability for each class against the rest; one for two classes."""

    @abc.abstractmethod
    def curve(self, scores: Array) -> Array:
        """The probabilities for one class."""

    def __call__(self, scores: Array) -> Array:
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
        problem = design, targets, safe_divide(weights, weights.sum())

        def newton(theta: Array, design: Array, targets: Array, shares: Array) -> Array:
            p = jax.nn.sigmoid(dot(design, theta))
            (a, b), (_, d) = dot(design.T * (shares * p * (1 - p)), design) + 1e-12 * jnp.eye(2)
            g, h = dot(design.T, shares * (p - targets))
            return jnp.stack([b * h - d * g, b * g - a * h]) / (a * d - b * b)

        def descend(state: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
            design, targets, shares = lax.stop_gradient(problem)
            step = newton(state[0], design, targets, shares)
            trials = state[0] + 0.5 ** jnp.arange(8.0)[:, None] * step
            logits = dot(trials, design.T)
            theta = trials[jnp.argmin(dot(jax.nn.softplus(logits) - targets * logits, shares))]
            return theta, jnp.abs(step).max() / (1 + jnp.abs(theta).max()), state[2] + 1

        state = jnp.zeros(2, scores.dtype), jnp.ones((), scores.dtype), 0
        theta = lax.while_loop(lambda s: (s[1] > epsilon() ** 0.4) & (s[2] < 100), descend, state)[
            0
        ]
        # From the minimum, two Newton steps carry its first three derivatives.
        for _ in range(2):
            theta += newton(theta, *problem)
        # Scores that seem to point the wrong way are noise: the curve is then all but flat.
        base = weighted_mean(targets, weights)
        flat = jnp.stack([_LEAST_SLOPE, jnp.log(base) - jnp.log1p(-base)])
        theta = jnp.where(theta[0] < _LEAST_SLOPE, flat, theta)
        return cls(theta[0] * factor, theta[1] - theta[0] * factor * centre)


class Isotonic(Calibration):
    """The non-decreasing curve of least squared error, linear between the fitted scores."""

    knots: Array = data()
    values: Array = data()

    def curve(self, scores: Array) -> Array:
        return jnp.interp(scores, self.knots, self.values) + 0 * scores

    @classmethod
    def fit(cls, scores: Array, is_member: Array, weights: Array) -> "Isotonic":
        # Rows without weight join the highest score, where they change nothing.
        scores = jnp.where(weights > 0, scores, jnp.where(weights > 0, scores, -jnp.inf).max())
        order = jnp.argsort(scores)
        scores, is_member, weights = scores[order], is_member[order], weights[order]

        def means(breaks: Array, weights: Array) -> Array:
            pool = jnp.cumsum(jnp.concatenate([jnp.zeros(1, int), breaks]))
            sums = jax.ops.segment_sum(
                jnp.stack([weights * is_member, weights], 1), pool, len(pool)
            )
            return safe_divide(sums[pool, 0], sums[pool, 1])

        def pool_violators(state: tuple[Array, Any]) -> tuple[Array, Array]:
            breaks = state[0] & (jnp.diff(means(state[0], lax.stop_gradient(weights))) > 0)
            return breaks, jnp.any(breaks != state[0])

        breaks = lax.while_loop(lambda s: s[1], pool_violators, (jnp.diff(scores) > 0, True))[0]
        return cls(scores, means(breaks, weights) + 0 * scores)


_METHODS = {"platt": Platt, "isotonic": Isotonic}


class Calibrated(Module):
    """A classifier whose fit also has `predict_proba`, and predicts the most probable class.

    Each row is scored by a fit on the other folds. Curves from those scores to probabilities, each
    class against the rest, then go with a fit on all rows: `folds + 1` fits in all. The rows of a
    class with fewer than five are never held out, and are scored by the fit on all rows.

    Args:
        method: `"platt"` fits a sigmoid. `"isotonic"` fits any rising curve, and needs more rows.

    >>> x = np.linspace(-2, 2, 40)
    >>> f = kj.Calibrated(kj.SVC(kj.Linear())).fit(x, x > 0)
    >>> print(f.predict_proba([-2, 2]).round(1))
    [[1. 0.]
     [0. 1.]]
    """

    model: Any
    method: Literal["platt", "isotonic"] = static("platt")
    folds: int = 5

    def validate(self) -> None:
        if not hasattr(self.model, "labels"):
            raise TypeError(f"model must be a classifier, such as kj.SVC, not {self.model!r}.")
        if self.method not in _METHODS:
            raise ValueError(f'method must be "platt" or "isotonic", not {self.method!r}.')
        check_count(self.folds, "folds", 2)

    def labels(self, X: Any, y: Any, *, mask: Any = None, classes: Any = None) -> Any:
        """`y`, checked and encoded."""
        return self.model.labels(X, y, mask=mask, classes=classes)

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        sample_weight: Any = None,
        mask: Any = None,
        classes: Any = None,
        key: Array | None = None,
    ) -> Classifier:
        """The fitted classifier. `key` shuffles the folds."""
        rows, labels = as_rows(X, mask=mask), self.labels(X, y, mask=mask, classes=classes)
        given = {"sample_weight": sample_weight, "mask": mask}
        f = self.model.fit(X, labels, **given)
        weights = as_weights(sample_weight, "sample_weight", rows)
        stays = _is_in_a_tiny_class(labels.numbered(), weights)
        folds = as_folds(min(self.folds, rows.n), rows.n, labels.index, mask, key)
        folds = folds._replace(counts=folds.counts & ~stays[folds.rows])
        held_out = cross_validate(self.model, X, labels, folds=folds, metric=_score, **given)
        scores = held_out.values
        if is_traced(stays) or stays.any():
            scores = jnp.where(by_row(stays, scores), f(rows.values), scores)
        calibration = _fit(self.method, scores, labels.index, weights)
        info: Info = f.info.require(held_out.info.ok, held_out.info.code)
        return f.replace(function=f.function.replace(info=info), calibration=calibration)

    def loss(self, X: Any, y: Any, **options: Any) -> Any:
        """The loss of the classifier itself."""
        return self.model.loss(X, y, **options)

    def search_space(self, X: Any, y: Any, **options: Any) -> SearchSpace:
        """How `tune` searches."""
        return _InnerSpace(self.model.search_space(X, y, **options))


class _InnerSpace(SearchSpace):
    def __init__(self, inner: SearchSpace) -> None:
        self.inner, self.is_smooth = inner, inner.is_smooth

    def scaled(self, model: Calibrated, reach: Array, keep_noise: Array) -> Calibrated | None:
        scaled = self.inner.scaled(model.model, reach, keep_noise)
        return None if scaled is None else model.replace(model=scaled)

    def encode(self, model: Calibrated) -> Calibrated:
        return model.replace(model=self.inner.encode(model.model))

    def decode(self, model: Calibrated) -> Calibrated:
        return model.replace(model=self.inner.decode(model.model))

    def check(self, model: Calibrated) -> None:
        self.inner.check(model.model)


def _score(f: Classifier, X: Any, _: Any) -> Array:
    return f(X)


@jax.jit
def _is_in_a_tiny_class(labels: Labels, weights: Array | None) -> Array:
    counts = jnp.ones(len(labels.index), bool) if weights is None else weights > 0
    return counts & (class_totals(labels, counts)[labels.index] < _FEWEST_ROWS)


@jax.jit(static_argnames="method")
def _fit(method: str, scores: Array, index: Array, weights: Array | None) -> Calibration:
    weights = jnp.ones(len(index), float_dtype()) if weights is None else weights
    classes = jnp.ones(1, int) if scores.ndim == 1 else jnp.arange(scores.shape[1])
    fit = jax.vmap(_METHODS[method].fit, (1, 0, None))
    return fit(as_columns(scores), classes[:, None] == index, weights)
