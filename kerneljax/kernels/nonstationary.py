"""Kernels whose behaviour changes from place to place."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import as_columns, at_full_precision, float_dtype, nan_unless
from kerneljax.core.fields import Parameter, positive
from kerneljax.kernels.algebra import Combination, times_factors
from kerneljax.kernels.base import DataScale, Kernel, TileKernel
from kerneljax.kernels.pairs import Pairs, as_vectors
from kerneljax.linalg.special import decay


class Gibbs(TileKernel):
    """An RBF kernel whose lengthscale is a function of the point.

    It is $\\prod_d \\sqrt{2 a_d b_d / (a_d^2 + b_d^2)} \\exp(-(x_d - y_d)^2 / (a_d^2 + b_d^2))$,
    for $a = \\ell(x)$ and $b = \\ell(y)$. The function gives a positive scalar, or one for each
    feature; any other value gives NaN. If it is a module, its arrays train.

    >>> print(f"{kj.Gibbs(lambda x: 1 + x**2).pair(0, 1):.4f}")
    0.7323
    """

    lengthscale: Callable[[Any], Any]

    def validate(self) -> None:
        if not callable(self.lengthscale):
            raise TypeError("lengthscale must be a function of one point. For a number, use RBF.")

    def prepare(self, X: PyTree) -> tuple[Array, Array]:
        vectors = as_vectors(X)
        scales = as_columns(
            jnp.asarray(jax.vmap(at_full_precision(self.lengthscale))(X), float_dtype())
        )
        if scales.shape[1] not in (1, vectors.shape[1]):
            raise ValueError(
                f"lengthscale gave {scales.shape[1]} entries but X has {vectors.shape[1]} "
                "features. It must give a scalar, or one entry a feature."
            )
        return vectors, jnp.broadcast_to(nan_unless(scales > 0, scales), vectors.shape)

    def evaluate(self, pairs: Pairs) -> Array:
        def exponent(x: Array, a: Array, y: Array, b: Array) -> Array:
            return (x - y) ** 2 / (a**2 + b**2) + jnp.log1p((a - b) ** 2 / (2 * a * b)) / 2

        return decay(-pairs.sum_of_terms(exponent, jnp.ones(()), *pairs.prepared()))


class ChangePoints(Combination):
    """One kernel after another along a feature: $\\sum_i g_i(x) k_i(x, y) g_i(y)$.

    The gate $g_i$ opens at `locations[i - 1]` and closes at `locations[i]`, by logistic steps of
    scale `width`. The locations and the width train.

    >>> k = kj.ChangePoints([kj.Constant(4.0), kj.Constant(9.0)], locations=[0.0], width=0.01)
    >>> print(np.round(k([-1, 1])))
    [[4. 0.]
     [0. 9.]]
    """

    locations: Parameter
    width: Parameter = positive(max_ndim=1)
    feature: int = 0

    def __init__(
        self, kernels: Sequence[Kernel], locations: Any, width: Any = 1.0, feature: int = 0
    ) -> None:
        object.__setattr__(self, "parts", tuple(kernels))
        object.__setattr__(self, "locations", locations)
        object.__setattr__(self, "width", width)
        object.__setattr__(self, "feature", feature)

    def validate(self) -> None:
        super().validate()
        count, shapes = len(self.parts) - 1, (jnp.shape(self.locations), self.width.shape)
        if jnp.size(self.locations) != count or self.width.size not in (1, count):
            raise ValueError(
                f"{count + 1} kernels need {count} locations, and one width or one for each, but "
                f"these have shapes {shapes[0]} and {shapes[1]}."
            )

    def prepare(self, X: PyTree) -> PyTree:
        vectors = as_vectors(X)
        if not -vectors.shape[1] <= self.feature < vectors.shape[1]:
            raise ValueError(f"feature is {self.feature} but X has shape {vectors.shape}.")
        steps = (vectors[:, self.feature, None] - self.locations.ravel()) / self.width
        opens = jnp.pad(jax.nn.sigmoid(steps), ((0, 0), (1, 0)), constant_values=1)
        closes = jnp.pad(jax.nn.sigmoid(-steps), ((0, 0), (0, 1)), constant_values=1)
        return tuple(zip(super().prepare(X), (opens * closes).T, strict=True))

    def evaluate(self, pairs: Pairs) -> Array:
        terms = [times_factors(part, pairs.part(i)) for i, part in enumerate(self.parts)]
        return sum(terms[1:], terms[0])

    def scaled_to(self, scale: DataScale) -> Self:
        return self.replace(parts=tuple(part.scaled_to(scale) for part in self.parts))
