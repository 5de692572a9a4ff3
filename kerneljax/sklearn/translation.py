"""scikit-learn's kernels, by name or as objects, in terms of ours."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from sklearn.gaussian_process import kernels as theirs

from kerneljax.core.arrays import safe_sqrt
from kerneljax.core.fields import Parameter, data, positive, static
from kerneljax.core.module import fixed
from kerneljax.kernels.algebra import Power, Product, Sum
from kerneljax.kernels.base import Kernel, TileKernel
from kerneljax.kernels.discrete import ChiSquared
from kerneljax.kernels.dot_product import Constant, CosineSimilarity, Linear, Sigmoid
from kerneljax.kernels.matern import Matern
from kerneljax.kernels.pairs import AllPairs, Pairs
from kerneljax.kernels.stationary import RBF, Laplacian, Periodic, RationalQuadratic

_DEGREE_BITS = 4
_PARTS = (
    theirs.WhiteKernel,
    theirs.DotProduct,
    theirs.RBF,
    theirs.Matern,
    theirs.RationalQuadratic,
    theirs.ExpSineSquared,
)


class Poly(TileKernel):
    """$(\\gamma x \\cdot y + c)^p$. The degree is a leaf, so that a new one does not recompile."""

    gamma: Array = data()
    coef0: Array = data()
    degree: Array = data()
    is_small_integer: bool = static()

    def evaluate(self, pairs: Pairs) -> Array:
        base = self.gamma * pairs.inner(*pairs.vectors()) + self.coef0
        if not self.is_small_integer:
            return base**self.degree
        value = jnp.ones_like(base)
        for bit in range(_DEGREE_BITS):  # squaring is many times faster than a general power
            value *= jnp.where(self.degree.astype(int) >> bit & 1, base, 1)
            base *= base
        return value


class White(TileKernel):
    """Noise: `level` between a row and itself, and zero between two sets, equal or not."""

    level: Parameter = positive(allow_zero=True, max_ndim=0)

    def evaluate(self, pairs: Pairs) -> Array:
        if not isinstance(pairs, AllPairs):
            return jnp.broadcast_to(self.level, pairs.shape)
        return jnp.where(jnp.eye(*pairs.shape, dtype=bool) & pairs.same, self.level, 0)


class DotProduct(TileKernel):
    """$\\sigma^2 + x \\cdot y$."""

    sigma: Parameter = positive(allow_zero=True, max_ndim=0)

    def evaluate(self, pairs: Pairs) -> Array:
        return self.sigma**2 + pairs.inner(*pairs.vectors())


class RadialPeriodic(TileKernel):
    """$\\exp(-2 \\sin^2(\\pi |x - y| / p) / \\ell^2)$, which is `Periodic` for one feature only."""

    lengthscale: Parameter = positive(max_ndim=0)
    period: Parameter = positive(max_ndim=0)

    def evaluate(self, pairs: Pairs) -> Array:
        turns = safe_sqrt(pairs.squared_distances(self.period, rough=True))
        return jnp.exp(-2 * (jnp.sin(jnp.pi * turns) / self.lengthscale) ** 2)


class RealPower(TileKernel):
    """`k(x, y) ** exponent`, with a finite gradient where `k` underflows."""

    kernel: Kernel
    exponent: Array = data()

    def prepare(self, X: Any) -> Any:
        return self.kernel.prepare(X)

    def evaluate(self, pairs: Pairs) -> Array:
        base = self.kernel.evaluate(pairs)
        is_zero = jnp.abs(base) < 1e-150
        return jnp.where(is_zero, 0.0**self.exponent, jnp.where(is_zero, 1, base) ** self.exponent)


def named(name: str, gamma: float, degree: float, coef0: float) -> Kernel | None:
    """The kernel of that name, if we have it. None of them sees a feature that is always zero."""
    if name == "linear":
        return Linear()
    if name == "cosine":
        return CosineSimilarity()
    if name in ("poly", "polynomial"):
        numbers = jax.device_put([np.float64(x) for x in (gamma, coef0, degree)])
        return Poly(*numbers, is_small_integer=degree in range(2**_DEGREE_BITS))
    if gamma == 0:
        return None
    if name == "rbf":
        return RBF((2 * gamma) ** -0.5)
    if name == "laplacian":
        return Laplacian(1 / gamma)
    if name == "sigmoid":
        return Sigmoid(gamma, coef0)
    return ChiSquared(gamma) if name == "chi2" else None


def is_translatable(kernel: Any) -> bool:
    """Whether it is ours, or is scikit-learn's and has only parts that we have too."""
    kind = type(kernel)  # a subclass may compute something else
    if kind in (theirs.Sum, theirs.Product):
        return is_translatable(kernel.k1) and is_translatable(kernel.k2)
    if kind is theirs.Exponentiation:
        return is_translatable(kernel.kernel)
    if kind is theirs.ConstantKernel:
        return kernel.constant_value > 0
    return kind in _PARTS or isinstance(kernel, Kernel)


def translated(kernel: Any, n_features: int, *, noisy: bool = True) -> Kernel:
    """One of scikit-learn's GP kernels that `is_translatable`.

    The names of its free parameters, sorted, are in the order of `kernel.theta`. Unless `noisy`,
    a `WhiteKernel` is zero, as it is whenever scikit-learn calls a kernel with two arguments.
    """

    def value(name: str) -> Any:
        number = np.squeeze(np.asarray(getattr(kernel, name), np.float64))
        return fixed(number) if getattr(kernel, f"hyperparameter_{name}").fixed else number

    kind = type(kernel)
    if kind in (theirs.Sum, theirs.Product):
        first, second = (translated(k, n_features, noisy=noisy) for k in (kernel.k1, kernel.k2))
        return (Sum if kind is theirs.Sum else Product)(first, second)
    if kind is theirs.Exponentiation:
        base, exponent = translated(kernel.kernel, n_features, noisy=noisy), kernel.exponent
        if exponent >= 1 and exponent % 1 == 0:
            return Power(base, int(exponent))
        return RealPower(base, jnp.asarray(np.float64(exponent)))
    if kind is theirs.ConstantKernel:
        return Constant(value("constant_value"))
    if kind is theirs.WhiteKernel:
        return White(value("noise_level") if noisy else 0.0)
    if kind is theirs.DotProduct:
        return DotProduct(value("sigma_0"))
    if kind is theirs.RBF or (kind is theirs.Matern and kernel.nu == math.inf):
        return RBF(value("length_scale"))
    if kind is theirs.Matern:
        return Matern(value("length_scale"), nu=float(kernel.nu))
    if kind is theirs.RationalQuadratic:
        return RationalQuadratic(value("length_scale"), value("alpha"))
    periodic = Periodic if n_features == 1 else RadialPeriodic
    return periodic(value("length_scale"), value("periodicity"))


def ignores_zeros(kernel: Any) -> bool:
    """Whether features of zero can be added to the inputs of one of scikit-learn's GP kernels."""
    return isinstance(kernel, theirs.Kernel) and all(
        parameter.n_elements == 1 and "periodicity" not in parameter.name
        for parameter in kernel.hyperparameters
    )
