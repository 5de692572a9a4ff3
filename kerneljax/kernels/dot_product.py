"""Kernels of the inner product."""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Array

from kerneljax.core.fields import Parameter, positive
from kerneljax.core.inputs import check_count
from kerneljax.kernels.base import DataScale, TileKernel
from kerneljax.kernels.pairs import Pairs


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
