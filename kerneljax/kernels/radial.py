"""Further functions of the distance between two points."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kerneljax.core.arrays import safe_sqrt
from kerneljax.core.fields import Parameter, interval
from kerneljax.kernels.base import check_choice
from kerneljax.kernels.pairs import Pairs
from kerneljax.kernels.stationary import Lengthscaled, Stationary
from kerneljax.linalg import random
from kerneljax.linalg.special import decay


class PoweredExponential(Stationary):
    """$\\exp(-r^\\text{power})$. The power trains, between 0 and 2; the limit 2 is an `RBF`.

    >>> print(f"{kj.PoweredExponential(2.0, power=0.5).pair(0, 8):.4f}")
    0.1353
    """

    power: Parameter = interval(0.0, 2.0, default=1.5, max_ndim=0)

    @property
    def has_kink(self) -> bool:
        return True

    def profile(self, r2: Array) -> Array:
        zero = r2 <= 0
        return jnp.where(zero, 1, decay(-jnp.exp(self.power / 2 * jnp.log(jnp.where(zero, 1, r2)))))

    def frequency_scales(self, key: Array, n: int) -> Array:
        # s^2 / 2 is positive stable, which Kanter (1975) draws from an angle and an exponential.
        a, (z, *others) = self.power / 2, random.normal(key, 3, n)
        angle = math.pi * jnp.clip(jax.scipy.special.ndtr(z), 1e-6, 1 - 1e-6)
        exponential = (others[0] ** 2 + others[1] ** 2) / 2
        tail = (1 - a) * jnp.log(jnp.sin((1 - a) * angle) / exponential) - jnp.log(jnp.sin(angle))
        # Frequencies beyond this give unrelated phases already, and would overflow.
        return jnp.sqrt(2 * jnp.sin(a * angle)) * jnp.exp(jnp.minimum(tail / (2 * a), 40))


class Wendland(Lengthscaled):
    """A polynomial in $r$ that is exactly zero from $r = 1$, with 0, 1 or 2 derivatives in a draw.

    In d dimensions, with $j = \\lfloor d / 2 \\rfloor + \\text{order} + 1$, the three are
    $(1 - r)^j$, $(1 - r)^{j + 1} ((j + 1) r + 1)$ and
    $(1 - r)^{j + 2} ((j + 1)(j + 3) r^2 / 3 + (j + 2) r + 1)$.

    >>> print(kj.Wendland(2.0, order=1)([0], [1, 2, 3]))
    [[0.3125 0.     0.    ]]
    """

    order: int = 1

    def validate(self) -> None:
        check_choice(self.order, "order", 0, 1, 2)

    @property
    def has_kink(self) -> bool:
        return self.order == 0

    def evaluate(self, pairs: Pairs) -> Array:
        r2 = pairs.squared_distances(self._lengthscale_for(pairs.a.inputs), rough=True)
        j = pairs.vectors()[0].shape[1] // 2 + int(self.order) + 1
        return (_smooth if self.order else _wendland)(int(self.order), j, r2)


def _wendland(order: int, j: int, r2: Array) -> Array:
    r = safe_sqrt(jnp.minimum(r2, 1))
    factors = 1, (j + 1) * r + 1, (j + 1) * (j + 3) / 3 * r * r + (j + 2) * r + 1
    return (1 - r) ** (j + order) * factors[order]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _smooth(order: int, j: int, r2: Array) -> Array:
    """`_wendland` of order 1 or 2, with derivatives that are right at zero distance."""
    return _wendland(order, j, r2)


@_smooth.defjvp
def _(order: int, j: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The slope in r^2 is the polynomial one order down. The root would lose it at zero.
    (r2,), (change,) = primals, tangents
    if order == 2:
        return _smooth(2, j, r2), -(j + 3) * (j + 4) / 6 * _smooth(1, j, r2) * change
    return _smooth(1, j, r2), -(j + 1) * (j + 2) / 2 * _wendland(0, j, r2) * change
