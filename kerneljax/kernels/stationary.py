"""Kernels of the difference of two points. All have unit variance."""

import abc
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import float_dtype, weighted_variance
from kerneljax.core.fields import Constraint, Parameter, positive
from kerneljax.core.module import Fixed, as_parameter
from kerneljax.kernels.base import DataScale, TileKernel
from kerneljax.kernels.pairs import Need, Pairs, Points, as_vectors
from kerneljax.linalg import random
from kerneljax.linalg.special import decay


def per_feature(name: str, value: Array, X: PyTree) -> Array:
    """`value`, checked to be a scalar or to have one entry for each feature of `X`."""
    n_features = as_vectors(X).shape[1]
    if value.shape not in ((), (n_features,)):
        raise ValueError(
            f"{name} has {value.size} entries but X has {n_features} features (shapes "
            f"{value.shape} and {X.shape}). Pass a scalar, or one entry a feature."
        )
    return value


class Lengthscaled(TileKernel):
    """A kernel with one lengthscale, or one for each feature."""

    lengthscale: Parameter = positive(default=1.0, max_ndim=1)

    def _lengthscale_for(self, X: PyTree) -> Array:
        return per_feature("lengthscale", self.lengthscale, X)

    def _in_input_units(self, frequencies: Array) -> Array:
        return frequencies / self._lengthscale_for(frequencies)

    def scaled_to(self, scale: DataScale) -> Self:
        variances = weighted_variance(as_vectors(scale.X), scale.weights)
        is_shared = self._lengthscale_for(scale.X).ndim == 0
        # Either way, a typical point then lies one `spread` from the mean, over all features.
        spread = jnp.sqrt(variances.sum() if is_shared else variances * len(variances))
        return self.retune(
            lengthscale=jnp.where(spread > 0, scale.reach * spread, self.lengthscale)
        )


class Stationary(Lengthscaled):
    """A function of $r = |(x - y) / \\ell|$, with one lengthscale $\\ell$ or one for each feature.

    A subclass defines `profile`, and gets the fast and accurate distances of the built-in kernels.

    >>> class Cauchy(kj.Stationary):
    ...     def profile(self, r2):
    ...         return 1 / (1 + r2)
    >>> float(Cauchy(2.0).pair(0, 2))
    0.5
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # A new profile has another spectrum than the one that it would inherit.
        if "profile" in cls.__dict__ and "frequency_scales" not in cls.__dict__:
            cls.frequency_scales = Stationary.frequency_scales
        super().__init_subclass__(**kwargs)

    @abc.abstractmethod
    def profile(self, r2: Array) -> Array:
        """The kernel as an elementwise function of $r^2$."""

    def frequency_scales(self, key: Array, n: int) -> Array:
        """n draws of $s$, where the profile is the mean of $\\exp(-s^2 r^2 / 2)$.

        Defining this gives a subclass its spectrum, and all three kinds of Fourier features.
        """
        raise self._no_spectrum()

    def spectrum(self, key: Array, n: int, input_dim: int) -> Array:
        scale_key, direction_key = jax.random.split(key)
        scales = self.frequency_scales(scale_key, n)[:, None]
        return self._in_input_units(scales * random.normal(direction_key, n, input_dim))

    @property
    def is_rough(self) -> bool:
        """False promises a finite slope in $r^2$ at zero, which allows cheaper distances."""
        return True

    def needs(self) -> tuple[Need, ...]:
        return () if self.lengthscale.ndim else (Need(self.lengthscale, self.is_rough),)

    def evaluate(self, pairs: Pairs) -> Array:
        lengthscale = self._lengthscale_for(pairs.a.inputs)
        return self.profile(pairs.squared_distances(lengthscale, rough=self.is_rough))


class SmoothStationary(Stationary):
    """One whose profile has a finite slope at zero."""

    @property
    def is_rough(self) -> bool:
        return False


class RBF(SmoothStationary):
    """The Gaussian, or squared exponential, kernel: $\\exp(-r^2 / 2)$, $r = |(x - y) / \\ell|$.

    The lengthscale $\\ell$ is a scalar, or `(d,)` with one entry a feature.

    >>> print(f"{kj.RBF(lengthscale=2.0).pair(0, 2):.4f}")
    0.6065
    """

    @classmethod
    def from_gamma(cls, gamma: Any) -> Self:
        """$\\exp(-\\gamma |x - y|^2)$, as scikit-learn and LIBSVM write it."""
        return cls(_from_gamma(gamma, lambda gamma: (2 * gamma) ** -0.5))

    def profile(self, r2: Array) -> Array:
        return decay(-0.5 * r2)

    def frequency_scales(self, key: Array, n: int) -> Array:
        return jnp.ones(n, float_dtype())


class RationalQuadratic(SmoothStationary):
    """A scale mixture of RBF kernels: $(1 + r^2 / 2\\alpha)^{-\\alpha}$.

    >>> print(f"{kj.RationalQuadratic(1.0, alpha=2.0).pair(0, 2):.4f}")
    0.2500
    """

    alpha: Parameter = positive(default=1.0, max_ndim=0)

    def profile(self, r2: Array) -> Array:
        # log1p keeps the RBF limit accurate when alpha is large.
        return decay(-self.alpha * jnp.log1p(r2 / (2 * self.alpha)))

    def frequency_scales(self, key: Array, n: int) -> Array:
        return jnp.exp(random.log_gamma(key, self.alpha, n) / 2) / jnp.sqrt(self.alpha)


class Laplacian(Lengthscaled):
    """$\\exp(-\\sum_d |x_d - y_d| / \\ell_d)$. For the Euclidean distance, use `Matern(nu=0.5)`.

    >>> print(f"{kj.Laplacian(2.0).pair([0, 0], [1, 1]):.4f}")
    0.3679
    """

    @classmethod
    def from_gamma(cls, gamma: Any) -> Self:
        """$\\exp(-\\gamma |x - y|_1)$, as scikit-learn writes it."""
        return cls(_from_gamma(gamma, lambda gamma: 1 / gamma))

    @property
    def has_kink(self) -> bool:
        return True

    def evaluate(self, pairs: Pairs) -> Array:
        # Unlike abs, x sign(x) has slope 0 at 0, so that a point does not push on itself.
        scale = 1 / self._lengthscale_for(pairs.a.inputs)
        return decay(-pairs.sum_over_features(lambda x: x * jnp.sign(x), scale))

    def spectrum(self, key: Array, n: int, input_dim: int) -> Array:
        numerator, denominator = random.normal(key, 2, n, input_dim)
        return self._in_input_units(numerator / denominator)  # Cauchy, in each feature


class Periodic(TileKernel):
    """$\\exp(-2 \\sum_d \\sin^2(\\pi (x_d - y_d) / p_d) / \\ell_d^2)$, with period $p$.

    It is the RBF kernel of the inputs wrapped around circles, which is how it is computed.

    >>> print(f"{kj.Periodic(0.5, period=7).pair(1, 22):.4f}")
    1.0000
    """

    lengthscale: Parameter = positive(default=1.0, max_ndim=1)
    period: Parameter = positive(default=1.0, max_ndim=1)

    def prepare(self, X: PyTree) -> Points:
        period = per_feature("period", self.period, X)
        # The remainder is exact, so the phase is as accurate far from the origin as near it.
        angle = 2 * jnp.pi * jnp.fmod(as_vectors(X), period) / period
        circles = jnp.stack([jnp.cos(angle), jnp.sin(angle)], axis=1)
        return Points(circles / per_feature("lengthscale", self.lengthscale, X))

    def evaluate(self, pairs: Pairs) -> Array:
        return decay(-0.5 * pairs.mapped().squared_distances(jnp.ones(())))


def _from_gamma(gamma: Any, to_lengthscale: Any) -> Any:
    if isinstance(gamma, Fixed):
        return Fixed(_from_gamma(gamma.value, to_lengthscale))
    return to_lengthscale(as_parameter("gamma", gamma, Constraint(0.0, max_ndim=1)))
