"""How `tune` searches over a support vector machine, or another model with a held-out loss."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from kerneljax.core.arrays import float_dtype, is_single, or_ones, weighted_mean
from kerneljax.core.inputs import as_rows, as_weights
from kerneljax.kernels.admission import admit
from kerneljax.kernels.base import DataScale
from kerneljax.models.svm.origin import centre_of, measured_from
from kerneljax.optimize.tune import SearchSpace


class KinkedSpace(SearchSpace):
    """A held-out loss has a kink wherever a support vector enters or leaves, minima included."""

    is_smooth = False


class MachineSpace(KinkedSpace):
    """Starts with a kernel that suits the inputs."""

    def __init__(self, X: Any, sample_weight: Any, mask: Any) -> None:
        self.rows = as_rows(X, mask=mask)
        self.weights = or_ones(as_weights(sample_weight, "sample_weight", self.rows), self.rows.n)

    def data_scale(self, reach: Any = 1.0) -> DataScale:
        return DataScale(self.rows.values, self.weights, jnp.ones((), float_dtype()), reach)

    def scaled(self, model: Any, reach: Array, keep_noise: Array) -> Any:
        return model.replace(kernel=model.kernel.scaled_to(self.data_scale(reach)))

    def check(self, model: Any) -> None:
        if self.rows.rounding is not None:
            admit(model.kernel, self.rows)


class CostSpace(MachineSpace):
    """Keeps `C` under a ceiling.

    The loss often falls ever more slowly as `C` and the lengthscales grow together, and the search
    would otherwise end where the fit on all rows is too ill-conditioned to solve.
    """

    def unit(self) -> Any:
        """The size of the outputs."""
        return 1.0

    def _natural(self, model: Any) -> Array:
        X = self.rows.values
        if getattr(model, "multiclass", None) != "crammer_singer":
            X = measured_from(centre_of(model.kernel, X, self.weights), X)
        return self.unit() / self.data_scale()._replace(X=X).mean_diagonal(model.kernel)

    def _ceiling(self, model: Any) -> Array:
        return (4e3 if is_single() else 2e4) * self._natural(model) / jnp.linalg.norm(self.weights)

    def scaled(self, model: Any, reach: Array, keep_noise: Array) -> Any:
        model = super().scaled(model, reach, keep_noise)
        C = self._natural(model) / weighted_mean(self.weights, self.weights > 0)
        return model.retune(C=jnp.where(keep_noise, model.C, C))

    def encode(self, model: Any) -> Any:
        return model.retune(C=model.C / jnp.maximum(1 - model.C / self._ceiling(model), 0.1))

    def decode(self, model: Any) -> Any:
        return model.retune(C=1 / (1 / model.C + 1 / self._ceiling(model)))
