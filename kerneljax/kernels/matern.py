"""The Matern kernels."""

import functools
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kerneljax.core.arrays import float_dtype, is_single, is_traced, safe_sqrt
from kerneljax.core.fields import Parameter, positive, static
from kerneljax.kernels.stationary import Stationary
from kerneljax.linalg import random
from kerneljax.linalg.special import decay
from kerneljax.linalg.tiles import sum_rows

_CLOSED_FORMS = (0.5, 1.5, 2.5)


class Matern(Stationary):
    """$2^{1 - \\nu} s^\\nu K_\\nu(s) / \\Gamma(\\nu)$, with $s = \\sqrt{2 \\nu} |(x - y) / \\ell|$.

    For `nu` = 1/2, 3/2 and 5/2 it is $e^{-s}$, $(1 + s) e^{-s}$ and $(1 + s + s^2 / 3) e^{-s}$.
    Other orders cost what `GeneralMatern` does, in which `nu` trains.

    >>> print(f"{kj.Matern(1.0, nu=1.5).pair([0, 0], [0.3, 0.4]):.6f}")
    0.784888
    """

    nu: float = static(2.5)

    def validate(self) -> None:
        if not isinstance(self.nu, numbers.Real) or not 0 < float(self.nu) < math.inf:
            raise ValueError(
                f"nu must be a positive number, not {self.nu!r}. For a nu that is traced or "
                "trains, use kj.GeneralMatern; for an infinite one, kj.RBF."
            )

    @property
    def is_rough(self) -> bool:
        return self.nu < 1.5

    @property
    def has_kink(self) -> bool:
        return self.nu <= 1

    def profile(self, r2: Array) -> Array:
        if self.nu not in _CLOSED_FORMS:
            return _mixture(jnp.asarray(self.nu, float_dtype()), r2)
        u = 2 * float(self.nu) * r2
        return _half_integer(int(self.nu), u) if self.nu > 1 else decay(-safe_sqrt(u))

    def frequency_scales(self, key: Array, n: int) -> Array:
        # The spectrum is Student's t with 2 nu degrees of freedom.
        if self.nu not in _CLOSED_FORMS:
            return _student_scales(self.nu, key, n)
        return jnp.mean(random.normal(key, n, int(2 * self.nu)) ** 2, axis=1) ** -0.5


class GeneralMatern(Stationary):
    """The Matern kernel with an order `nu` that trains.

    A value is a sum of 80 Gaussians in float32 and 320 in float64, and is right to rounding.

    >>> print(f"{kj.GeneralMatern(1.0, nu=1.5).pair([0, 0], [0.3, 0.4]):.5f}")
    0.78489
    """

    nu: Parameter = positive(default=2.0, max_ndim=0)

    @property
    def has_kink(self) -> bool:
        return not is_traced(self.nu) and float(self.nu) <= 1

    def profile(self, r2: Array) -> Array:
        return _mixture(self.nu, r2)

    def frequency_scales(self, key: Array, n: int) -> Array:
        return _student_scales(self.nu, key, n)


def _student_scales(nu: Any, key: Array, n: int) -> Array:
    return jnp.exp((jnp.log(nu) - random.log_gamma(key, nu, n)) / 2)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _half_integer(order: int, u: Array) -> Array:
    """The Matern kernel of `nu = order + 1/2`, in `u = s^2`."""
    s = safe_sqrt(u)
    return (1 + s if order == 1 else 1 + s + u / 3) * decay(-s)


@_half_integer.defjvp
def _(order: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The slope in u is the kernel one order down. Going through the root would lose it at zero.
    (u,), (du,) = primals, tangents
    slope = -_half_integer(1, u) / 6 if order == 2 else -decay(-safe_sqrt(u)) / 2
    return _half_integer(order, u), slope * du


def _mixture(nu: Array, r2: Array) -> Array:
    """The mean of `exp(-r^2 / 2g)` over `g` from the gamma distribution of mean 1 and shape `nu`.

    It is the trapezoid rule in `t = log g`, whose error falls exponentially with the spacing. The
    nodes are the same for all pairs, so the result is itself a kernel.
    """
    # The error is to be exp(-decays), the rounding of the dtype. The nodes run down from where the
    # density has fallen by that much, at the widest spacing that is as accurate.
    decays, count = (17, 80) if is_single() else (37, 320)
    order = jax.lax.stop_gradient(nu)
    spacing = 2 * math.pi / jnp.sqrt((2 * decays / math.pi) ** 2 + 3.5 * decays * order)
    t = jnp.log1p(decays / order + jnp.sqrt(2 * decays / order)) - spacing * jnp.arange(count)
    weights = jnp.exp(nu * (t - jnp.expm1(t)))
    # Below the last node the weights fall geometrically, and count at zero distance only.
    weights /= weights.sum() + weights[-1] * jnp.exp(-nu * spacing) / -jnp.expm1(-nu * spacing)

    def some_gaussians(rates: Array, weights: Array) -> Array:
        terms: list[Array] = [
            weight * decay(-rate * r2) for rate, weight in zip(rates, weights, strict=True)
        ]
        return sum(terms[1:], terms[0])

    # At zero distance the derivatives come from the Taylor series, as far as that exists.
    first, second = (jnp.where(nu > k, nu / jnp.where(nu > k, nu - k, 1), 0) for k in (1, 2))
    at_zero = 1 - first * r2 / 2 + first * second * r2**2 / 8
    return jnp.where(r2 == 0, at_zero, sum_rows(some_gaussians, jnp.exp(-t) / 2, weights, 8))
