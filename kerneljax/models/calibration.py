"""Probabilities from a classifier's scores, fitted on held-out folds."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kerneljax.core.arrays import (
    as_columns,
    by_row,
    is_traced,
    or_ones,
)
from kerneljax.core.failure import Info
from kerneljax.core.fields import static
from kerneljax.core.inputs import as_rows, as_weights, check_count
from kerneljax.core.module import Module
from kerneljax.models.classifier import Classifier
from kerneljax.models.curves import Calibration, Isotonic, Platt
from kerneljax.models.labels import Labels, class_totals
from kerneljax.optimize.cross_validation import cross_validate
from kerneljax.optimize.folds import as_folds
from kerneljax.optimize.tune import SearchSpace

# Holding out a row of a smaller class turns the fit against that class, so it is never held out.
_FEWEST_ROWS = 5


_METHODS = {"platt": Platt, "isotonic": Isotonic}


class Calibrated(Module):
    """A classifier whose fit also has `predict_proba`, and predicts the most probable class.

    Each row is scored by a fit on the other folds. Curves from those scores to probabilities, each
    class against the rest, then go with a fit on all rows: `folds + 1` fits in all. The rows of a
    class with fewer than five are never held out, and are scored by the fit on all rows.

    Args:
        model: a classifier, such as `SVC`.
        method: `"platt"` fits a sigmoid. `"isotonic"` fits any rising curve, and needs more rows.
        folds: their number.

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
        is_spared = _is_in_a_tiny_class(labels.numbered(), weights)
        folds = as_folds(min(self.folds, rows.n), rows.n, labels.index, mask, key)
        folds = folds._replace(counts=folds.counts & ~is_spared[folds.rows])
        held_out = cross_validate(self.model, X, labels, folds=folds, metric=_score, **given)
        scores = held_out.values
        if is_traced(is_spared) or is_spared.any():
            scores = jnp.where(by_row(is_spared, scores), f(rows.values), scores)
        calibration = _fit(self.method, scores, labels.index, weights)
        info: Info = f.info.also(held_out.info)
        return f.replace(function=f.function.replace(info=info), calibration=calibration)

    def loss(self, X: Any, y: Any, **options: Any) -> Any:
        """The loss of the classifier itself."""
        return self.model.loss(X, y, **options)

    def search_space(self, X: Any, y: Any, **options: Any) -> SearchSpace:
        """How `tune` searches."""
        return _InnerSpace(self.model.search_space(X, y, **options))


class _InnerSpace(SearchSpace):
    """Searches as the classifier inside does."""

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
    weights = or_ones(weights, len(index))
    classes = jnp.ones(1, int) if scores.ndim == 1 else jnp.arange(scores.shape[1])
    fit = jax.vmap(_METHODS[method].fit, (1, 0, None))
    return fit(as_columns(scores), classes[:, None] == index, weights)
