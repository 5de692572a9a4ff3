"""What the dual and the primal classifier share: labels, class weights and the loss."""

import abc
import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import float_dtype
from kerneljax.core.failure import Info, Status
from kerneljax.core.inputs import Rows, as_rows, as_weights
from kerneljax.core.module import Module
from kerneljax.models.classifier import Classifier
from kerneljax.models.labels import (
    Labels,
    as_class_weight,
    as_classes,
    as_labels,
    class_totals,
    weigh,
)
from kerneljax.models.multiclass import Scheme, as_method
from kerneljax.models.svm.machine import as_loss
from kerneljax.optimize.cross_validation import cross_validate, on_failure_of


def _option(default: Any, converter: Any) -> Any:
    return eqx.field(default=default, static=True, kw_only=True, converter=converter)


class MarginClassifier(Module):
    """A classifier made of machines that separate with a margin."""

    _: dataclasses.KW_ONLY
    class_weight: Any = _option(None, as_class_weight)
    multiclass: Any = _option("ovo", as_method)
    classes: Any = _option(None, as_classes)

    def validate(self) -> None:
        # `replace` runs no converters.
        object.__setattr__(self, "class_weight", as_class_weight(self.class_weight))
        object.__setattr__(self, "multiclass", as_method(self.multiclass))
        object.__setattr__(self, "classes", as_classes(self.classes))

    @abc.abstractmethod
    def train(
        self, rows: Rows, labels: Labels, weights: Array | None, scheme: Scheme, start: Any
    ) -> Any:
        """The machines as one function with an `info`, from checked inputs."""

    def classifier(self, function: Any, scheme: Scheme, classes: tuple[Any, ...]) -> Classifier:
        """What `fit` returns for the machines that `train` found."""
        return Classifier(function, scheme, classes)

    def labels(self, X: Any, y: Any, *, mask: Any = None, classes: Any = None) -> Labels:
        """`y`, checked and encoded. `fit` and `loss` take the result as `y`, under `jit` too."""
        return _labels(self, y, as_rows(X, mask=mask), mask, classes)

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        sample_weight: Any = None,
        mask: Any = None,
        classes: Any = None,
        start: Any = None,
    ) -> Classifier:
        """The fitted classifier.

        Args:
            y: `(n,)` labels of any type.
            sample_weight: `(n,)` factors on `C`.
            classes: the labels, which are needed if `y` or `mask` is traced.
            start: an earlier fit on the same rows, or its weights, to start from.
        """
        rows, labels, weights = _checked(self, X, y, sample_weight, mask, classes)
        scheme = Scheme(self.multiclass, len(labels.classes))
        function = self.train(rows, labels.numbered(), weights, scheme, start)
        if rows.columns is not None:
            function = function.replace(columns=rows.columns)
        f = self.classifier(function, scheme, labels.classes)
        return f.info.deliver(f, on_failure_of(self))

    def loss(
        self,
        X: Any,
        y: Any,
        *,
        folds: Any = 5,
        sample_weight: Any = None,
        mask: Any = None,
        classes: Any = None,
        key: Array | None = None,
        return_info: bool = False,
    ) -> Any:
        """The cross-validated mean of `log(1 + exp(-2 y f(x)))`, over rows and their machines.

        For `KernelLogistic` it is that of `-log p(y | x)`. `folds` and `key` are as for
        `cross_validate`.
        """
        _, labels, weights = _checked(self, X, y, sample_weight, mask, classes)
        model = self.replace(class_weight=None, classes=None)  # the labels and weights hold them
        options = {"folds": folds, "sample_weight": weights, "mask": mask, "key": key}
        result = cross_validate(model, X, labels.numbered(), metric=_log_loss, **options)
        return as_loss(self, result, return_info)


def _labels(model: MarginClassifier, y: Any, rows: Rows, mask: Any, classes: Any) -> Labels:
    return as_labels(y, rows, mask, as_classes(classes) or model.classes, model.class_weight)


def _checked(
    model: MarginClassifier, X: Any, y: Any, sample_weight: Any, mask: Any, classes: Any
) -> tuple[Rows, Labels, Array | None]:
    rows = as_rows(X, mask=mask)
    labels = _labels(model, y, rows, mask, classes)
    weights = as_weights(sample_weight, "sample_weight", rows)
    return rows, labels, weigh(labels, model.class_weight, weights)


def judge_labels(info: Info, labels: Labels, weights: Array) -> Info:
    """`info`, overruled by what only compiled code can find wrong with traced labels."""
    first = (
        info.replace(code=jnp.zeros((), float_dtype()))
        .require(
            jnp.all(jnp.isfinite(weights) & ((labels.index >= 0) | (weights == 0))),
            Status.NOT_FINITE,
        )
        .require(jnp.sum(class_totals(labels, weights) > 0) >= 2, Status.SINGLE_CLASS)
    )
    return first.also(info)


def _log_loss(f: Classifier, X: PyTree, index: Array) -> Array:
    return f.scheme.log_loss(f.function(X), index)
