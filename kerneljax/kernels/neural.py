"""The kernels of infinitely wide networks, in closed form."""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import safe_divide, safe_sqrt, weighted_mean
from kerneljax.core.fields import Parameter, positive
from kerneljax.core.inputs import check_count
from kerneljax.kernels.base import DataScale, TileKernel
from kerneljax.kernels.pairs import Pairs, Points, as_vectors


class _Angle(NamedTuple):
    """An angle, as `1 - cos` and `1 + cos`. Its cosine alone would lose half its digits near 0."""

    near: Array
    far: Array

    @property
    def sine(self) -> Array:
        return safe_sqrt(self.near * self.far)

    @property
    def radians(self) -> Array:
        is_void = self.near + self.far == 0  # between two points at the origin
        return 2 * jnp.arctan2(safe_sqrt(self.near), safe_sqrt(self.far + is_void))

    @property
    def after_relu(self) -> Array:
        """`1 - cos` of the angle between the outputs of a wide layer of ReLUs."""
        return self.near - (self.sine - self.radians * (1 - self.near)) / math.pi


def _polar(X: Array) -> tuple[Points, Array]:
    lengths = safe_sqrt(jnp.sum(X**2, axis=1))
    return Points(safe_divide(X, lengths[:, None])), lengths


def _half_squared_chords(pairs: Pairs) -> Array:
    return pairs.mapped().squared_distances(jnp.ones(()), rough=True) / 2


class ArcCosine(TileKernel):
    """$|x|^n |y|^n J_n(\\theta) / \\pi$ (Cho and Saul 2009), for the angle between the points.

    It is twice the covariance of a wide layer of steps, ReLUs or squared ReLUs, for the order
    n = 0, 1 or 2. $J_0 = \\pi - \\theta$, $J_1 = \\sin\\theta + J_0 \\cos\\theta$ and
    $J_2 = 3 \\sin\\theta \\cos\\theta + J_0 (1 + 2 \\cos^2\\theta)$.

    >>> print(f"{kj.ArcCosine(order=1).pair([1, 0], [0, 2]):.4f}")
    0.6366
    """

    order: int = 1

    def validate(self) -> None:
        if self.order not in (0, 1, 2):
            raise ValueError(f"order must be 0, 1 or 2, not {self.order!r}.")

    @property
    def has_kink(self) -> bool:
        return self.order == 0

    def prepare(self, X: PyTree) -> PyTree:
        return _polar(as_vectors(X))

    def evaluate(self, pairs: Pairs) -> Array:
        a, b = pairs.a.prepared, pairs.b.prepared
        near = _half_squared_chords(pairs.part(0))
        if self.order == 0:  # the only order that has a kink at opposite points too
            opposite = type(pairs)(a[0], Points(-b[0].inputs))
            far = opposite.squared_distances(jnp.ones(()), rough=True) / 2
            return 1 - _Angle(near, far).radians / math.pi
        angle, cosine, (left, right) = _Angle(near, 2 - near), 1 - near, pairs.spread(a[1], b[1])
        if self.order == 1:
            return left * right * (1 - angle.after_relu)
        shape = 3 * angle.sine * cosine + (math.pi - angle.radians) * (1 + 2 * cosine**2)
        return (left * right) ** 2 * shape / math.pi


class _Network(TileKernel):
    depth: int = 1
    activation: str = "relu"
    weight_variance: Parameter = positive(default=2.0, max_ndim=0)
    bias_variance: Parameter = positive(default=0.1, max_ndim=0)

    def validate(self) -> None:
        check_count(self.depth, "depth")
        if self.activation not in ("relu", "erf"):
            raise ValueError(f"activation must be 'relu' or 'erf', not {self.activation!r}.")

    def prepare(self, X: PyTree) -> PyTree:
        X = as_vectors(X)
        bias = jnp.full((len(X), 1), jnp.sqrt(self.bias_variance))
        return _polar(jnp.hstack([X * jnp.sqrt(self.weight_variance / X.shape[1]), bias]))

    def scaled_to(self, scale: DataScale) -> Self:
        # A bias of the inputs' size puts the first layer's bends among the data.
        size = weighted_mean(jnp.mean(as_vectors(scale.X) ** 2, axis=1), scale.weights)
        bias = scale.reach * self.weight_variance * size
        return self.retune(bias_variance=jnp.where(size > 0, bias, self.bias_variance))

    def _kernels(self, pairs: Pairs) -> tuple[Array, Array]:
        """The covariance of the output, and the tangent kernel."""
        w, b = self.weight_variance, self.bias_variance
        p, q = (length**2 for length in pairs.spread(pairs.a.prepared[1], pairs.b.prepared[1]))
        near = _half_squared_chords(pairs.part(0))
        covariance = tangent = jnp.sqrt(p * q) * (1 - near)
        for _ in range(self.depth):
            angle = _Angle(near, 2 - near)
            if self.activation == "relu":
                slopes = (1 - angle.radians / math.pi) / 2
                # The new variances have a part from the weights and a part from the bias.
                (u, s), (v, t) = (_unit(jnp.sqrt(w * x / 2), jnp.sqrt(b)) for x in (p, q))
                near = ((u - v) ** 2 + (s - t) ** 2) / 2 + u * v * angle.after_relu
                p, q = w * p / 2 + b, w * q / 2 + b
                covariance = jnp.sqrt(p * q) * (1 - near)
            else:
                root = jnp.sqrt(1 + 2 * (p + q) + 4 * p * q * angle.near * angle.far)
                slopes = 4 / math.pi / root
                covariance, p, q = (
                    w * 2 / math.pi * jnp.arctan2(2 * x, y) + b
                    for x, y in [(covariance, root), *((x, jnp.sqrt(1 + 4 * x)) for x in (p, q))]
                )
                near = 1 - covariance / jnp.sqrt(p * q)
            tangent = covariance + w * slopes * tangent
        return covariance, tangent


def _unit(x: Array, y: Array) -> tuple[Array, Array]:
    length = jnp.sqrt(x**2 + y**2)
    return x / length, y / length


class NNGP(_Network):
    """The covariance of an infinitely wide perceptron with `depth` hidden layers, at random.

    Each layer is $\\sigma_w W h / \\sqrt{\\text{width of } h} + \\sigma_b b$, with standard normal
    $W$ and $b$. `activation` is `"relu"` or `"erf"`. Both variances train.

    >>> print(f"{kj.NNGP(depth=2, weight_variance=2.0, bias_variance=0.5).pair(1, 1):.2f}")
    3.50
    """

    def evaluate(self, pairs: Pairs) -> Array:
        return self._kernels(pairs)[0]


class NTK(_Network):
    """The neural tangent kernel (Jacot et al. 2018) of the network of `NNGP`.

    Ridge on it, as the penalty vanishes, is what gradient descent on that network learns.

    >>> print(f"{kj.NTK(depth=2, weight_variance=2.0, bias_variance=0.5).pair(1, 1):.2f}")
    9.00
    """

    @property
    def has_kink(self) -> bool:
        return self.activation == "relu"

    def evaluate(self, pairs: Pairs) -> Array:
        return self._kernels(pairs)[1]
