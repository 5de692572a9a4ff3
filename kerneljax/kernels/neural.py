"""The kernels of infinitely wide networks, in closed form."""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import safe_divide, safe_sqrt, weighted_mean
from kerneljax.core.fields import Parameter, positive
from kerneljax.core.inputs import check_count
from kerneljax.kernels.base import DataScale, TileKernel, check_choice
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
    """The direction of each row, and its length."""
    lengths = safe_sqrt(jnp.sum(X**2, axis=1))
    return Points(safe_divide(X, lengths[:, None])), lengths


def _half_squared_chords(pairs: Pairs) -> Array:
    """`1 - cos` of the angles, for pairs whose prepared points are unit vectors."""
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
        check_choice(self.order, "order", 0, 1, 2)

    @property
    def has_kink(self) -> bool:
        return self.order == 0

    def prepare(self, X: PyTree) -> PyTree:
        return _polar(as_vectors(X))

    def evaluate(self, pairs: Pairs) -> Array:
        near = _half_squared_chords(pairs.part(0))
        if self.order == 0:  # the only order that has a kink at opposite points too
            a, b = pairs.part(0).prepared()
            opposite = type(pairs)(a, Points(-b.inputs))
            far = opposite.squared_distances(jnp.ones(()), rough=True) / 2
            return 1 - _Angle(near, far).radians / math.pi
        angle, cosine = _Angle(near, 2 - near), 1 - near
        left, right = pairs.spread(*pairs.part(1).prepared())
        if self.order == 1:
            return left * right * (1 - angle.after_relu)
        shape = 3 * angle.sine * cosine + (math.pi - angle.radians) * (1 + 2 * cosine**2)
        return (left * right) ** 2 * shape / math.pi


class _Layer(NamedTuple):
    """The joint distribution of a unit's input at two points, which is normal.

    Attributes:
        p, q: its variance at each.
        near: one minus the correlation.
    """

    p: Array
    q: Array
    covariance: Array
    near: Array

    @classmethod
    def of(cls, p: Array, q: Array, near: Array) -> "_Layer":
        return cls(p, q, jnp.sqrt(p * q) * (1 - near), near)

    def after_relu(self, w: Array, b: Array) -> tuple["_Layer", Array]:
        """The next layer, and the mean product of the activation's slopes at the two points."""
        p, q, angle = self.p, self.q, _Angle(self.near, 2 - self.near)
        # A new deviation has a part from the weights, u or v, and one from the bias, s or t.
        (u, s), (v, t) = (_unit(jnp.sqrt(w * x / 2), jnp.sqrt(b)) for x in (p, q))
        near = ((u - v) ** 2 + (s - t) ** 2) / 2 + u * v * angle.after_relu
        return _Layer.of(w * p / 2 + b, w * q / 2 + b, near), (1 - angle.radians / math.pi) / 2

    def after_erf(self, w: Array, b: Array) -> tuple["_Layer", Array]:
        """The same, from `E erf(f) erf(g) = 2 / pi * arcsin(2 cov / sqrt((1 + 2p)(1 + 2q)))`."""

        def following(covariance: Array, root: Array) -> Array:
            return w * 2 / math.pi * jnp.arctan2(2 * covariance, root) + b

        # The root of (1 + 2p)(1 + 2q) - 4 cov^2, with nothing left to cancel.
        p, q, near = self.p, self.q, self.near
        root = jnp.sqrt(1 + 2 * (p + q) + 4 * p * q * near * (2 - near))
        covariance = following(self.covariance, root)
        p, q = (following(x, jnp.sqrt(1 + 4 * x)) for x in (p, q))
        return _Layer(p, q, covariance, 1 - covariance / jnp.sqrt(p * q)), 4 / math.pi / root


def _unit(x: Array, y: Array) -> tuple[Array, Array]:
    length = jnp.sqrt(x**2 + y**2)
    return x / length, y / length


class _Network(TileKernel):
    depth: int = 1
    activation: str = "relu"
    weight_variance: Parameter = positive(default=2.0, max_ndim=0)
    bias_variance: Parameter = positive(default=0.1, max_ndim=0)

    def validate(self) -> None:
        check_count(self.depth, "depth")
        check_choice(self.activation, "activation", "relu", "erf")

    def prepare(self, X: PyTree) -> PyTree:
        # The first layer's covariance is the inner product of these vectors.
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
        p, q = (length**2 for length in pairs.spread(*pairs.part(1).prepared()))
        layer = _Layer.of(p, q, _half_squared_chords(pairs.part(0)))
        tangent = layer.covariance
        for _ in range(self.depth):
            activate = layer.after_relu if self.activation == "relu" else layer.after_erf
            layer, slopes = activate(w, b)
            tangent = layer.covariance + w * slopes * tangent
        return layer.covariance, tangent


class NNGP(_Network):
    """The covariance of a random, infinitely wide perceptron with `depth` hidden layers.

    Each layer is $\\sigma_w W h / \\sqrt{\\text{width of } h} + \\sigma_b b$, with standard normal
    $W$ and $b$. `activation` is `"relu"` or `"erf"`. Both variances train. A value costs
    O(d + depth).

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
