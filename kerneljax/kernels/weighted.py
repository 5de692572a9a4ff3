"""A sum of kernels with a vector of weights."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import Array

from kerneljax.core.fields import Parameter, positive
from kerneljax.kernels.algebra import Combination
from kerneljax.kernels.base import DataScale, Kernel
from kerneljax.kernels.pairs import Pairs


class WeightedSum(Combination):
    """$\\sum_m w_m k_m(x, y)$, for weights that may be zero; by default, the mean.

    `tune` trains the weights with the rest. `learn_kernel_weights` makes them sparse.

    >>> float(kj.WeightedSum([kj.Linear(), kj.RBF()], weights=[0.5, 0]).pair(2, 3))
    3.0
    """

    weights: Parameter = positive(allow_zero=True, max_ndim=1)

    def __init__(self, kernels: Sequence[Kernel], weights: Any = None) -> None:
        object.__setattr__(self, "parts", parts := tuple(kernels))
        equal = np.ones(len(parts)) / max(len(parts), 1)
        object.__setattr__(self, "weights", equal if weights is None else weights)

    def validate(self) -> None:
        super().validate()
        if self.weights.shape != (len(self.parts),):
            raise ValueError(
                f"weights has shape {self.weights.shape} but there are {len(self.parts)} kernels."
            )

    def evaluate(self, pairs: Pairs) -> Array:
        terms: list[Array] = [w * K for w, K in zip(self.weights, self._values(pairs), strict=True)]
        return sum(terms[1:], terms[0])

    def scaled_to(self, scale: DataScale) -> Self:
        scaled = self.replace(parts=tuple(part.scaled_to(scale) for part in self.parts))
        return scaled.retune(weights=self.weights * scale.variance / scale.mean_diagonal(scaled))
