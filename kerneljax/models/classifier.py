"""A fitted classifier: a real-valued function, and the way from its outputs to labels."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from kerneljax.core.failure import Info
from kerneljax.core.fields import data, static
from kerneljax.core.module import Module
from kerneljax.models.labels import decode
from kerneljax.models.multiclass import Scheme


class Classifier(Module):
    """What fitting a classifier returns.

    Attributes:
        function: the machines, such as a `KernelExpansion` with one output each.
        scheme: `scheme.code()` has the sign that each machine gives each class.
        classes: the labels, in sorted order.
        calibration: the map from scores to probabilities, if `kj.Calibrated` fitted one.

    >>> f = kj.SVC(kj.Linear()).fit([0, 1, 3, 4], ["low", "low", "up", "up"])
    >>> print(f.predict([0.5, 5]), f.predict_index([0.5, 5]), f([5]).round(2))
    ['low' 'up'] [0 1] [3.]
    """

    function: Any
    scheme: Scheme = static()
    classes: tuple[Any, ...] = static()
    calibration: Any = data(None)

    def __call__(self, X: Any) -> Array:
        """Scores: `(m,)` and positive for the later of two classes, or else `(m, classes)`."""
        return _scores(self.scheme, self.function(X))

    def predict(self, X: Any) -> np.ndarray:
        """The labels of the largest probabilities if calibrated, and else of the largest scores."""
        return decode(self.predict_index(X), self.classes)

    def predict_index(self, X: Any) -> Array:
        """The positions of the predictions in `classes`, or -1 after a failed fit. Traceable."""
        return largest(self(X) if self.calibration is None else self.predict_proba(X))

    def predict_proba(self, X: Any) -> Array:
        """The probability of each class: `(m, classes)`."""
        if self.calibration is None:
            raise TypeError("This classifier has no probabilities. Fit kj.Calibrated(model).")
        return _probabilities(self.calibration, self(X))

    @property
    def weights(self) -> Array:
        """Signed: a vector for two classes, and else one column a machine."""
        return self.function.weights

    @property
    def bias(self) -> Array:
        """A scalar for two classes, and else one a machine."""
        return self.function.bias

    @property
    def info(self) -> Info:
        """The report on the fit."""
        return self.function.info

    def rkhs_norm(self) -> Array:
        """The norm of each machine: one over its margin."""
        return self.function.rkhs_norm()

    def compact(self) -> Self:
        """The same classifier with its support vectors only. Not under a transform."""
        return self.replace(function=self.function.compact())


@jax.jit(static_argnames="scheme")
def _scores(scheme: Scheme, outputs: Array) -> Array:
    return scheme.scores(outputs)


@jax.jit
def _probabilities(calibration: Any, scores: Array) -> Array:
    return calibration(scores)


@jax.jit
def largest(scores: Array) -> Array:
    """The class of each row's largest score, or -1 if it has a NaN."""
    if scores.ndim == 1:
        return jnp.where(jnp.isnan(scores), -1, scores > 0)
    return jnp.where(jnp.isnan(scores).any(axis=1), -1, scores.argmax(axis=1))
