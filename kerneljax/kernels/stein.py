"""The Stein kernel of a density that is known only by its score."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import as_columns, at_full_precision, central_row, float_dtype
from kerneljax.core.fields import data
from kerneljax.kernels.algebra import Scaled, Sum
from kerneljax.kernels.base import Kernel, TileKernel, check_kernel_type, check_no_kink
from kerneljax.kernels.pairs import Need, Pairs, Points, as_vectors
from kerneljax.kernels.stationary import Stationary, per_feature


class Stein(TileKernel):
    """$(s(x) + \\nabla_x) \\cdot (s(y) + \\nabla_y) \\, k(x, y)$, where $s = \\nabla \\log p$.

    Its mean over $x \\sim p$ is zero for every $y$. `score` takes one point, and runs once for
    each. The base kernel must be differentiable at zero distance. With `units`, one for each
    feature, it is the Stein kernel of `x / units`. With one feature, a point has shape `(1,)`.

    For sums and multiples of smooth `Stationary` kernels a value costs O(d), in closed form. For
    any other it costs O(d^2), by automatic differentiation.

    >>> float(kj.Stein(kj.RBF(), score=lambda x: -x).pair(2.0, 2.0))
    5.0
    """

    kernel: Kernel
    score: Callable[[Any], Any]
    units: Array | None = data(None)

    def validate(self) -> None:
        check_kernel_type(self.kernel)
        if not callable(self.score):
            raise TypeError(f"score must be a function of one point, not {self.score!r}.")
        check_no_kink(self.kernel, "Stein", "kj.InverseMultiquadric")

    def prepare(self, X: PyTree) -> PyTree:
        shape = as_vectors(X).shape
        scores = as_columns(jnp.asarray(jax.vmap(at_full_precision(self.score))(X), float_dtype()))
        if scores.shape != shape:
            raise ValueError(
                f"score gave shape {scores.shape} for X of shape {X.shape}. It must be the "
                "gradient of the log density, such as jax.grad(log_p)."
            )
        if self.units is None:
            return scores
        return Points(as_vectors(X) / self.units, scores * self.units)

    def needs(self) -> tuple[Need, ...]:
        return self.kernel.needs() if self.units is None else ()

    def evaluate(self, pairs: Pairs) -> Array:
        return _stein(self.kernel, pairs if self.units is None else pairs.mapped())


def _stein(kernel: Kernel, pairs: Pairs) -> Array:
    if isinstance(kernel, Sum):
        return sum(_stein(part, pairs) for part in kernel.parts)  # pyright: ignore
    if isinstance(kernel, Scaled):
        return kernel.scale * _stein(kernel.kernel, pairs)
    if isinstance(kernel, Stationary) and not kernel.is_rough:
        return _of_stationary(kernel, pairs)
    return _by_autodiff(kernel, pairs)


def _by_autodiff(kernel: Kernel, pairs: Pairs) -> Array:
    def of_pair(first: tuple[Array, Array], second: tuple[Array, Array]) -> Array:
        (x, s), (y, t) = first, second

        def k(u: Array, v: Array) -> Array:
            a, b = (kernel.points(p.reshape(1, *x.shape)) for p in (u, v))
            return kernel.diagonal(a, b)[0]

        def on_right(u: Array) -> Array:
            """`(t + grad_y) k(u, y)`."""
            value, slope = jax.value_and_grad(k, 1)(u, y.ravel())
            return t * value + slope

        return jnp.sum(s * on_right(x.ravel())) + jnp.trace(jax.jacfwd(on_right)(x.ravel()))

    # `map` sees only the inputs, so each is paired with its score.
    a, b = (Points((side.inputs, side.prepared)) for side in (pairs.a, pairs.b))
    return dataclasses.replace(pairs, a=a, b=b).map(of_pair)


def _of_stationary(kernel: Stationary, pairs: Pairs) -> Array:
    # With k = f(r^2), scores s and t, and D = (x - y) / l^2, it is
    # f s.t + 2 f' ((t - s).D - sum 1/l^2) - 4 f'' |D|^2.
    (x, y), (s, t) = pairs.vectors(), pairs.prepared()
    scale = per_feature("lengthscale", kernel.lengthscale, x)
    r2 = pairs.squared_distances(scale)

    def with_slope(r2: Array) -> tuple[Array, Array]:
        return jax.jvp(kernel.profile, (r2,), (jnp.ones_like(r2),))

    (value, slope), (_, curvature) = jax.jvp(with_slope, (r2,), (jnp.ones_like(r2),))
    # (t - s).D is multiplied out into one matrix product, about a centre so that little cancels.
    centre = central_row(y)
    x, y = (x - centre) / scale**2, (y - centre) / scale**2
    own = pairs.spread(jnp.sum(s * x, axis=1), jnp.sum(t * y, axis=1))
    drift = pairs.inner(jnp.hstack([x, s]), jnp.hstack([t, y])) - own[0] - own[1]
    trace = jnp.sum(jnp.broadcast_to(scale**-2, x.shape[1:]))
    D2 = pairs.squared_distances(scale**2) if scale.ndim else r2 / scale**2
    return value * pairs.inner(s, t) + 2 * slope * (drift - trace) - 4 * curvature * D2
