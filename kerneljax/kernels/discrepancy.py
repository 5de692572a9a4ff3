"""Kernels made for comparing distributions: their gradients reach points that are far apart."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import float_dtype, safe_sqrt
from kerneljax.core.fields import static
from kerneljax.core.inputs import check_count
from kerneljax.kernels.base import TileKernel
from kerneljax.kernels.distance import median_distance
from kerneljax.kernels.pairs import Pairs, as_vectors
from kerneljax.kernels.stationary import SmoothStationary
from kerneljax.linalg.random import log_gamma
from kerneljax.linalg.special import decay


class MultiscaleRBF(SmoothStationary):
    """The mean of RBF kernels whose squared lengthscales double, centred on `lengthscale`.

    With five scales it is $\\frac15 \\sum_{j=-2}^{2} \\exp(-2^j r^2 / 2)$. Each term is the square
    of the one before, so it costs little more than one RBF.

    >>> kj.MultiscaleRBF.from_data([0, 1], [4])
    MultiscaleRBF(lengthscale=3, n_scales=5)
    """

    n_scales: int = 5

    def validate(self) -> None:
        check_count(self.n_scales, "n_scales")

    @classmethod
    def from_data(
        cls, X: Any, Y: Any = None, *, n_scales: int = 5, mask_x: Any = None, mask_y: Any = None
    ) -> Self:
        """Centred on the median distance of the pooled samples."""
        return cls(median_distance(X, Y, mask_x=mask_x, mask_y=mask_y), n_scales)

    def profile(self, r2: Array) -> Array:
        terms: list[Array] = []
        for j in range(self.n_scales):
            rate = 2 ** (j - (self.n_scales - 1) / 2) / 2
            # Each squaring doubles the relative error, so every fifth term is computed afresh.
            terms.append(terms[-1] ** 2 if j % 5 else decay(-rate * r2))
        return sum(terms[1:], terms[0]) / self.n_scales

    def frequency_scales(self, key: Array, n: int) -> Array:
        j = jax.random.randint(key, (n,), 0, self.n_scales, "int32").astype(float_dtype())
        return 2 ** ((j - (self.n_scales - 1) / 2) / 2)


class InverseMultiquadric(SmoothStationary):
    """$(1 + r^2)^{-\\text{power}}$. Its heavy tail suits Stein discrepancies and generative losses.

    >>> print(f"{kj.InverseMultiquadric(4.0).pair(0, 3):.2f}")
    0.80
    """

    power: float = static(0.5)

    def validate(self) -> None:
        if not self.power > 0:
            raise ValueError(f"power must be positive, but is {self.power}.")

    def profile(self, r2: Array) -> Array:
        if self.power in (0.5, 1):
            return jax.lax.rsqrt(1 + r2) ** int(2 * self.power)
        return decay(-float(self.power) * jnp.log1p(r2))

    def frequency_scales(self, key: Array, n: int) -> Array:
        return 2**0.5 * jnp.exp(log_gamma(key, jnp.asarray(float(self.power)), n) / 2)


class Energy(TileKernel):
    """$|x| + |y| - |x - y|$, which has no lengthscale to choose.

    Its `mmd2` is the energy distance, $2 E|x - y| - E|x - x'| - E|y - y'|$, and its `hsic` the
    squared distance covariance.

    >>> float(kj.mmd2(kj.Energy(), [1.0], [4.0], "biased"))
    6.0
    """

    @property
    def has_kink(self) -> bool:
        return True

    def prepare(self, X: PyTree) -> Array:
        return safe_sqrt(jnp.sum(as_vectors(X) ** 2, axis=1))

    def evaluate(self, pairs: Pairs) -> Array:
        left, right = pairs.spread(*pairs.prepared())
        return left + right - safe_sqrt(pairs.squared_distances(jnp.ones(()), rough=True))
