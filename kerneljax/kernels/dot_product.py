"""Kernels of the inner product."""

from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import safe_divide, safe_sqrt
from kerneljax.core.fields import Parameter, positive
from kerneljax.core.inputs import check_count
from kerneljax.kernels.base import DataScale, TileKernel
from kerneljax.kernels.pairs import Pairs, as_vectors


class Constant(TileKernel):
    """The same `value` for all pairs: an unknown offset, with that variance.

    >>> kj.Linear() + 4
    Sum(Linear(), Constant(value=4))
    """

    value: Parameter = positive(default=1.0, max_ndim=0)

    def evaluate(self, pairs: Pairs) -> Array:
        return jnp.broadcast_to(self.value, pairs.shape)

    def scaled_to(self, scale: DataScale) -> Self:
        return self.retune(value=scale.variance)


class Linear(TileKernel):
    """$x \\cdot y$.

    >>> float(kj.Linear().pair([1, 2], [3, 4]))
    11.0
    """

    def evaluate(self, pairs: Pairs) -> Array:
        return pairs.inner(*pairs.vectors())


class Polynomial(TileKernel):
    """$(x \\cdot y + \\text{offset})^\\text{degree}$, for a positive integer degree.

    >>> float(kj.Polynomial(degree=3, offset=2).pair([1, 0], [1, 5]))
    27.0
    """

    degree: int = 2
    offset: Parameter = positive(default=1.0, allow_zero=True, max_ndim=0)

    def validate(self) -> None:
        check_count(self.degree, "degree")

    def evaluate(self, pairs: Pairs) -> Array:
        return (pairs.inner(*pairs.vectors()) + self.offset) ** int(self.degree)

    def scaled_to(self, scale: DataScale) -> Self:
        return self.retune(offset=scale.mean_diagonal(Linear()))


class CosineSimilarity(TileKernel):
    """$x \\cdot y / |x| |y|$, and zero at the origin.

    >>> print(f"{kj.CosineSimilarity().pair([2, 0], [3, 4]):.1f}")
    0.6
    """

    def prepare(self, X: PyTree) -> Array:
        X = as_vectors(X)
        # Dividing by the largest entry first keeps the squares in range.
        X = safe_divide(X, jax.lax.stop_gradient(jnp.abs(X).max(axis=1, keepdims=True)))
        return safe_divide(X, safe_sqrt(jnp.sum(X**2, axis=1, keepdims=True)))

    def evaluate(self, pairs: Pairs) -> Array:
        return pairs.inner(*pairs.prepared())


class Sigmoid(TileKernel):
    """$\\tanh(\\text{slope} \\; x \\cdot y + \\text{offset})$, for comparisons with LIBSVM.

    It is **not** positive semi-definite, and a solver that meets a negative eigenvalue says so.
    `NNGP(activation="erf")` is a true kernel of a similar shape.

    >>> print(f"{kj.Sigmoid(slope=0.5, offset=-1.0).pair(2, 2):.4f}")
    0.7616
    """

    slope: Parameter = positive(default=1.0, max_ndim=0)
    offset: Parameter = 0.0  # pyright: ignore

    def validate(self) -> None:
        if jnp.ndim(self.offset):
            raise ValueError(f"offset must be a scalar, but has shape {jnp.shape(self.offset)}.")

    def evaluate(self, pairs: Pairs) -> Array:
        return jnp.tanh(self.slope * pairs.inner(*pairs.vectors()) + self.offset)
