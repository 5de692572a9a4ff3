"""Held-out losses of any model that takes a mask."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import (
    as_columns,
    by_row,
    float_dtype,
    n_rows,
    or_ones,
    take,
    weighted_mean,
)
from kerneljax.core.failure import Info
from kerneljax.core.fields import data
from kerneljax.core.inputs import as_rows, as_values, as_weights
from kerneljax.core.module import Module
from kerneljax.core.programs import Traced, trace
from kerneljax.kernels.admission import admit
from kerneljax.kernels.base import Kernel
from kerneljax.optimize.folds import Folds, as_folds

Metric = Callable[[Any, PyTree, Any], Array]


class CrossValidation(Module):
    """What `cross_validate` returns.

    Attributes:
        loss: the weighted mean of the held-out losses of all rows.
        losses: that mean within each fold.
        values: the metric for each row, from the fit that did not see it; zero where masked.
        info: the first failure of any fit.
    """

    loss: Array = data()
    losses: Array = data()
    values: Array = data()
    info: Info = data()


def cross_validate(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    folds: Any = 5,
    metric: Metric | None = None,
    sample_weight: Any = None,
    mask: Any = None,
    classes: Any = None,
    key: Array | None = None,
) -> CrossValidation:
    """Fit `model` with each fold masked in turn, and measure it on that fold.

    It compiles one fit for all folds, and is differentiable if the metric is.

    Args:
        model: anything with `fit` or `condition` that takes `mask=`.
        folds: their number, or `(n,)` that names each row's fold. Rows are dealt out in turn,
            class by class for a classifier; with a `key`, in random order.
        metric: `metric(fitted, X, y)` gives a loss for each held-out row; a classifier's `y` holds
            class indices. By default the error rate, for outliers too, or the squared error.
        sample_weight: weighs both the fits and the means.
        classes: a classifier's labels, which it needs under a transform.

    >>> x = np.linspace(0, 6, 30)
    >>> result = kj.cross_validate(kj.KernelRidge(kj.RBF(), 1e-2), x, np.sin(x), folds=3)
    >>> result.losses.shape, bool(result.loss < 0.01)
    ((3,), True)
    """
    task = Task(model, X, y, folds, metric, sample_weight, mask, classes, key)
    result = run(task.program(model), model)
    return result.info.deliver(result, on_failure_of(model))


def on_failure_of(model: Any) -> Any:
    return getattr(getattr(model, "solver", None), "on_failure", "raise")


class Task:
    """Checked data and folds, on which any number of models can be cross-validated."""

    def __init__(
        self,
        model: Any,
        X: Any,
        y: Any,
        folds: Any,
        metric: Metric | None,
        sample_weight: Any,
        mask: Any,
        classes: Any,
        key: Array | None,
    ) -> None:
        if not hasattr(model, "fit") and not hasattr(model, "condition"):
            raise TypeError(f"model must have a method fit or condition, but is {model!r}.")
        self.rows, self.key = as_rows(X, mask=mask), key
        self.weights = as_weights(sample_weight, "sample_weight", self.rows)
        self.is_weighted = sample_weight is not None
        if self.is_weighted and not _takes_weights(_fit_of(model)):
            raise TypeError(
                f"{type(model).__name__} takes no sample_weight. To weigh the held-out losses "
                "alone, average the result's .values with your weights."
            )
        is_classifier = hasattr(model, "labels")
        if is_classifier:
            self.y = model.labels(X, y, mask=mask, classes=classes)
            self.truth = self.y.index
        elif y is None and metric is None:
            raise ValueError("Without y there is no default loss. Pass y, or a metric.")
        else:
            self.y = self.truth = None if y is None else as_values(y, "y", self.rows)
        default = getattr(model, "default_metric", _is_wrong if is_classifier else _squared_error)
        self.metric = metric or default
        self.folds = as_folds(folds, self.rows.n, self.truth if is_classifier else None, mask, key)

    def check(self, model: Any) -> None:
        """Raise if a kernel refuses the inputs' values, which the traced fits cannot see."""
        for node in jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Kernel)):
            if isinstance(node, Kernel):
                admit(node, self.rows)

    def program(self, model: Any) -> Traced:
        """The cross-validation, as a function of any model of this one's structure."""
        self.check(model)
        return trace(self._evaluate, model)

    def _fit(self, model: Any, mask: Array) -> Any:
        options: dict[str, Any] = {"mask": mask}
        if self.is_weighted:
            options["sample_weight"] = self.weights
        if getattr(model, "is_random", False):
            options["key"] = self.key
        return _fit_of(model)(self.rows.values, *(() if self.y is None else (self.y,)), **options)

    def _evaluate(self, model: Any) -> CrossValidation:
        n = self.rows.n
        kept = jnp.ones(n, bool) if self.rows.mask is None else self.rows.mask
        weights = or_ones(self.weights, n)

        def one_fold(fold: Folds) -> tuple[Array, Array, Array]:
            held_out = jnp.where(fold.counts, fold.rows, n)
            fitted = self._fit(model, kept.at[held_out].set(False, mode="drop"))
            X, y = take((self.rows.values, self.truth), fold.rows)
            values = jnp.asarray(self.metric(fitted, X, y), float_dtype())
            if values.shape[:1] != (n_rows(X),):
                raise ValueError(
                    f"metric must give a loss for each of the {n_rows(X)} held-out rows, but gave "
                    f"shape {values.shape}."
                )
            counts = fold.counts & kept[fold.rows]
            values = jnp.where(by_row(counts, values), values, 0)
            loss = weighted_mean(as_columns(values).mean(axis=1), counts * weights[fold.rows])
            info = getattr(fitted, "info", None) or Info.of()
            return (
                values,
                loss,
                jnp.stack([info.code, 0 * info.code if info.count is None else info.count]),
            )

        values, losses, reports = jax.lax.map(one_fold, self.folds)
        values = jnp.zeros((n, *values.shape[2:]), values.dtype).at[self.folds.rows].add(values)
        code = reports[jnp.argmax(reports[:, 0] > 0), 0]
        info = Info.of(steps=reports[:, 1].max()).require(code == 0, code)
        loss = weighted_mean(as_columns(values).mean(axis=1), weights)
        return CrossValidation(*info.guard((loss, losses, values), on_failure_of(model)), info)


@jax.jit
def run(program: Traced, model: Any) -> CrossValidation:
    return program(model)


def _fit_of(model: Any) -> Callable[..., Any]:
    return model.fit if hasattr(model, "fit") else model.condition


def _takes_weights(fit: Callable[..., Any]) -> bool:
    parameters = inspect.signature(fit).parameters.values()
    return any(p.name == "sample_weight" or p.kind is p.VAR_KEYWORD for p in parameters)


def _is_wrong(fitted: Any, X: PyTree, index: Array) -> Array:
    return fitted.predict_index(X) != index


def _squared_error(fitted: Any, X: PyTree, y: Array) -> Array:
    return as_columns((fitted.predict(X).reshape(y.shape) - y) ** 2).mean(axis=1)
