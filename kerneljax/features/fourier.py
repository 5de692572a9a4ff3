"""Random Fourier features.

A stationary kernel is the mean of `exp(i w.x) exp(-i w.y)` over frequencies `w` from its spectrum.
In a product the phases of independent draws add, and each term of a sum gets features of its own.
"""

from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import epsilon, float_dtype, n_rows, nan_unless, safe_sqrt, take
from kerneljax.core.fields import data, static
from kerneljax.core.inputs import Rows, as_rows, check_count, check_same_features
from kerneljax.core.module import Module
from kerneljax.features.base import FeatureKernel, KernelFeatures
from kerneljax.features.projections import METHODS, Dense, Fastfood
from kerneljax.features.terms import Term, terms
from kerneljax.kernels.admission import admit
from kerneljax.kernels.base import Kernel, check_kernel_type
from kerneljax.kernels.dot_product import Linear
from kerneljax.kernels.pairs import as_vectors
from kerneljax.kernels.stationary import Stationary, per_feature
from kerneljax.linalg.products import inner
from kerneljax.linalg.special import cos_and_sin


class _Draw(Module):
    """The random numbers of one factor, which do not depend on its parameters."""

    # A key, in pieces that a float holds exactly: integer leaves would break `jax.grad`.
    seed: Array = data()
    projection: Dense | Fastfood | None = data()
    # Phases are measured from here, which keeps them small.
    origin: Array = data()

    @classmethod
    def of(cls, kernel: Kernel, X: PyTree, n: int, method: str, key: Array) -> "_Draw":
        X, (own, other) = _vectors(kernel, X), jax.random.split(key)
        projection = None
        if _is_finite(kernel) or _is_radial(kernel):
            projection = METHODS[method](other, n, X.shape[1])
        seed = jax.random.bits(own, (2, 2), "uint16").astype(float_dtype())
        return cls(seed, projection, jax.lax.stop_gradient(X[0]))

    def wave(self, kernel: Kernel, X: PyTree, n: int) -> tuple[Array | float, Array | float]:
        """The amplitudes and phases of n draws, which broadcast to `(rows, n)`."""
        high, low = self.seed.astype("uint32")
        key = jax.random.wrap_key_data(high << 16 | low, impl="threefry2x32")
        if self.projection is None:
            frequencies = kernel.spectrum(key, n, len(self.origin))
            phase = inner(as_vectors(X) - self.origin, frequencies)
            return safe_sqrt(kernel.variances(X))[:, None], phase
        if not isinstance(kernel, Stationary):
            return self.projection(_vectors(kernel, X)), 0.0
        scaled = (as_vectors(X) - self.origin) / per_feature("lengthscale", kernel.lengthscale, X)
        height = jnp.sqrt(kernel.profile(jnp.zeros((), float_dtype())))
        return height, self.projection(scaled) * kernel.frequency_scales(key, n)


class FourierFeatures(KernelFeatures):
    """What `fourier_features` returns."""

    draws: tuple[tuple[_Draw, ...], ...] = data()
    example: PyTree = data()
    n_features: int = static()
    parts: tuple[str, ...] = static(())

    def transform(self, X: PyTree) -> Array:
        summands, columns = terms(self.kernel, X), []
        for term, draws, width in zip(
            summands, self.draws, _widths(summands, self.n_features), strict=True
        ):
            n = (width + 1) // 2
            amplitude = jnp.reshape(term.amplitude, (-1, 1)) * term.names.issuperset(self.parts)
            phase = jnp.zeros((n_rows(X), n), float_dtype())
            for (kernel, inputs), draw in zip(term.factors, draws, strict=True):
                height, angle = draw.wave(kernel, inputs, n)
                amplitude, phase = amplitude * height, phase + angle
            # Far from the origin, rounding would turn the phases to noise.
            is_lost = jnp.mean(epsilon() * jnp.abs(phase[:, :16]) > 4e-3, 1, keepdims=True) > 0.5
            amplitude = nan_unless(~is_lost, amplitude.astype(phase.dtype))
            cos, sin = (amplitude * n**-0.5 * wave for wave in cos_and_sin(phase))
            # An odd one out is cos + sin, whose cross terms average to zero.
            columns += [cos[:, :-1], sin[:, :-1], (cos + sin)[:, -1:]] if width % 2 else [cos, sin]
        return jnp.concatenate(columns, axis=1)

    def check(self, rows: Rows) -> None:
        check_same_features(rows, self.example, "a point of input_dim", None)

    def component(self, name: str) -> Self:
        self.kernel.component(name)
        return self.replace(parts=(*self.parts, name))

    def __repr__(self) -> str:
        return f"FourierFeatures({self.kernel!r}, n_features={self.n_features})"


def fourier_features(
    kernel: Kernel,
    n_features: int,
    input_dim: int,
    *,
    key: Array,
    method: Literal["plain", "orthogonal", "fastfood"] = "plain",
) -> FourierFeatures:
    """$\\phi(x) = \\sqrt{2 / D} [\\cos(w_j \\cdot x), \\sin(w_j \\cdot x)]$: D features in all.

    `phi(X) @ phi(Y).T` is `k(X, Y)` on average, with an error that falls as $1 / \\sqrt D$. It
    takes stationary kernels, and their sums, products, powers, multiples, `select`, `warp`,
    `modulate` and `normalize`. The frequencies are functions of `phi.kernel`, whose parameters
    have gradients and train. A point costs O(D d).

    Args:
        input_dim: d, the number of columns of the inputs.
        method: "orthogonal" draws frequencies at right angles, for less error at the same cost.
            "fastfood" costs O(D log d) a point and O(D) memory, for somewhat more error. Both
            apply to subclasses of `Stationary` and to `Periodic`; other parts stay plain.

    >>> phi = kj.fourier_features(kj.RBF(2.0), 4096, input_dim=1, key=jax.random.key(0))
    >>> print(f"{(phi([0]) @ phi([2]).T)[0, 0]:.1f}")
    0.6
    """
    check_kernel_type(kernel)
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}, not {method!r}.")
    rows = as_rows(jnp.zeros((1, check_count(input_dim, "input_dim"))))
    n_features = check_count(n_features, "n_features")
    phi = draw_features(admit(kernel, rows), rows.values, key, n_features, method, False)
    return phi.replace(kernel=kernel)


@jax.jit(static_argnums=(3, 4, 5))
def draw_features(
    kernel: Kernel, X: PyTree, key: Array, n_features: int, method: str, finite_too: bool
) -> FourierFeatures:
    """Features for inputs like `X`; with `finite_too`, also of inner-product kernels."""
    example = jax.lax.stop_gradient(take(X, slice(1)))
    summands, draws = terms(kernel, example), []
    for i, (term, width) in enumerate(zip(summands, _widths(summands, n_features), strict=True)):
        own, n = [], (width + 1) // 2
        for j, (part, inputs) in enumerate(term.factors):
            part_key = jax.random.fold_in(jax.random.fold_in(key, i), j)
            if not (_is_finite(part) and finite_too):
                part.spectrum(part_key, 1, 1 if _is_finite(part) else _dimension(inputs))
            own.append(_Draw.of(part, inputs, n, method, part_key))
        draws.append(tuple(own))
    return FourierFeatures(kernel, tuple(draws), example, n_features)


def _widths(summands: list[Term], n_features: int) -> list[int]:
    """The columns of each term: one for a constant, and equal shares of the rest."""
    if n_features < len(summands):
        raise ValueError(
            f"n_features is {n_features}, but the kernel multiplies out to {len(summands)} terms, "
            "and each needs a feature."
        )
    widths = [1] * len(summands)
    random = [i for i, term in enumerate(summands) if term.factors] or [0]
    share, extra = divmod(n_features - len(summands), len(random))
    for rank, i in enumerate(random):
        widths[i] += share + (rank < extra)
    return widths


def _is_finite(kernel: Kernel) -> bool:
    """Whether `k(x, y) = u(x).u(y)`, which is the mean of `(w.u(x)) (w.u(y))` for normal `w`."""
    return isinstance(kernel, Linear | FeatureKernel)


def _is_radial(kernel: Kernel) -> bool:
    return isinstance(kernel, Stationary) and type(kernel).spectrum is Stationary.spectrum


def _vectors(kernel: Kernel, X: PyTree) -> Array:
    return kernel.prepare(X) if isinstance(kernel, FeatureKernel) else as_vectors(X)


def _dimension(inputs: Any) -> int:
    # A kernel on other inputs has no spectrum, and is to say so itself.
    return as_vectors(inputs).shape[1] if isinstance(inputs, jax.Array) else 1
