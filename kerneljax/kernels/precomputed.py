"""A kernel whose values were computed elsewhere."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import is_traced
from kerneljax.core.fields import data
from kerneljax.core.inputs import as_rows
from kerneljax.kernels.base import TileKernel
from kerneljax.kernels.domains import indices
from kerneljax.kernels.pairs import Pairs, as_vectors


class Precomputed(TileKernel):
    """$k(i, j) = K_{ij}$: the inputs are row numbers of a symmetric matrix over all points.

    So it works in any model, and in sums and products. Results are differentiable in the matrix,
    which never trains. An input that is no row number is an error, or under a transform NaN.

    >>> k = kj.Precomputed([[2, 1, 0], [1, 2, 1], [0, 1, 2]])
    >>> print(k([0, 1], [2]))
    [[0.]
     [1.]]
    """

    matrix: Array = data()
    checks_inputs: ClassVar[bool] = True

    def validate(self) -> None:
        matrix = as_vectors(as_rows(self.matrix, "matrix").values)
        if matrix.shape[0] != matrix.shape[1]:
            raise ValueError(
                f"matrix must be square, over the points to fit and to predict, but has shape "
                f"{matrix.shape}."
            )
        if not is_traced(matrix):
            values = np.asarray(matrix)
            if (skew := np.abs(values - values.T).max()) > 1e-4 * np.abs(values).max():
                raise ValueError(f"matrix must be symmetric, but is off by up to {skew:.3g}.")
        object.__setattr__(self, "matrix", matrix)

    def prepare(self, X: PyTree) -> Array:
        return indices(X, len(self.matrix), self, "row").astype(self.matrix.dtype)

    def evaluate(self, pairs: Pairs) -> Array:
        i, j = pairs.spread(*(numbers.astype(jnp.int32) for numbers in pairs.prepared()))
        return self.matrix.at[i, j].get(mode="fill", fill_value=jnp.nan)
