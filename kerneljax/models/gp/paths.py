"""Draws of a whole function."""

from typing import Any

import jax
from jaxtyping import Array, PyTree

from kerneljax.core.failure import Info
from kerneljax.core.fields import data
from kerneljax.core.module import Module
from kerneljax.features.base import FeatureMap
from kerneljax.models.expansion import unless_overflowed
from kerneljax.models.gp.mean import mean_at
from kerneljax.models.linear import Expansion


class SampledFunction(Module):
    """What `Posterior.sample_function` returns: the same function at every call.

    It is `mean(x) + expansion(x) + features(x) @ weights`.

    >>> f = kj.GP(kj.RBF()).condition([0.0], [1.0]).sample_function(key=jax.random.key(0))
    >>> jax.grad(lambda x: f(x[None])[0])(jnp.zeros(1)).shape
    (1,)
    """

    expansion: Expansion
    mean: Any
    features: FeatureMap | None = None
    weights: Array | None = data(None)

    @property
    def info(self) -> Info:
        """The report on the solve."""
        return self.expansion.info  # pyright: ignore

    def __call__(self, X: Any) -> Array:
        """The values: `(m,)` or `(m, t)`."""
        values = _values(self, self.expansion.accept(X).values)
        return unless_overflowed(values, self.expansion.weights)

    predict = __call__


@jax.jit
def _values(f: SampledFunction, X: PyTree) -> Array:
    values = f.expansion.outputs(X)
    if f.features is not None and f.weights is not None:
        values += f.features.project(X, f.weights)
    return mean_at(f.mean, X, values.shape[1:]) + values
