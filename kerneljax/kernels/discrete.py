"""Kernels on categories, histograms and fingerprints."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import safe_divide
from kerneljax.core.fields import Parameter, positive
from kerneljax.kernels.base import TileKernel
from kerneljax.kernels.domains import restricted
from kerneljax.kernels.pairs import Pairs, as_vectors
from kerneljax.kernels.stationary import per_feature
from kerneljax.linalg.special import decay


class Categorical(TileKernel):
    """$\\exp(-\\sum_d [x_d \\ne y_d] / \\ell_d)$, for features that are codes of categories.

    >>> print(f"{kj.Categorical([1.0, 2.0]).pair([3, 0], [3, 7]):.4f}")
    0.6065
    """

    lengthscale: Parameter = positive(default=1.0, max_ndim=1)

    @property
    def has_kink(self) -> bool:
        return True

    def evaluate(self, pairs: Pairs) -> Array:
        weights = 1 / per_feature("lengthscale", self.lengthscale, pairs.a.inputs)
        # Unlike x != y, this passes NaN on.
        return decay(-pairs.sum_of_terms(lambda x, y: jnp.abs(jnp.sign(x - y)), weights))


class ChiSquared(TileKernel):
    """$\\exp(-\\sum_d \\gamma_d (x_d - y_d)^2 / (x_d + y_d))$, for histograms.

    >>> print(f"{kj.ChiSquared(gamma=0.5).pair([1, 0, 0], [0, 1, 0]):.4f}")
    0.3679
    """

    gamma: Parameter = positive(default=1.0, max_ndim=1)
    checks_inputs: ClassVar[bool] = True

    def prepare(self, X: PyTree) -> Array:
        # One number a row, which is NaN if a traced row has a negative entry.
        X = as_vectors(X)
        return restricted(X, X >= 0, self, "not negative").sum(axis=1)

    def evaluate(self, pairs: Pairs) -> Array:
        weights = per_feature("gamma", self.gamma, pairs.a.inputs)
        total = pairs.sum_of_terms(lambda x, y: safe_divide((x - y) ** 2, x + y), weights)
        left, right = pairs.spread(*pairs.prepared())
        return decay(-total) * jnp.where(jnp.isnan(left + right), jnp.nan, 1)


class Tanimoto(TileKernel):
    """$x \\cdot y / (|x|^2 + |y|^2 - x \\cdot y)$: for bits, the intersection over the union.

    Two vectors of zeros have the value 1.

    >>> float(kj.Tanimoto().pair([1, 1, 0, 1], [1, 0, 1, 1]))
    0.5
    """

    def prepare(self, X: PyTree) -> Array:
        return jnp.sum(as_vectors(X) ** 2, axis=1)

    def evaluate(self, pairs: Pairs) -> Array:
        left, right = pairs.spread(*pairs.prepared())
        shared = pairs.inner(*pairs.vectors())
        return safe_divide(shared, left + right - shared) + (left + right == 0)
