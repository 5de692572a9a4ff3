"""The form that nearly every fitted kernel model takes."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import as_columns, is_traced, safe_sqrt, take
from kerneljax.core.failure import Info, Status
from kerneljax.core.fields import data, static
from kerneljax.core.inputs import Rows, as_rows, as_values, check_same_features
from kerneljax.core.mesh import is_finite, on_any_mesh, on_host
from kerneljax.core.module import Module, as_parameter
from kerneljax.kernels.admission import admit
from kerneljax.kernels.base import Kernel, check_kernel_type
from kerneljax.kernels.derivative import levels
from kerneljax.linalg import tiles


class KernelExpansion(Module):
    """$f(x) = \\sum_i w_i k(x_i, x) + b$. Evaluating it takes O(n m) time and O(n + m) memory.

    Attributes:
        kernel: $k$.
        X: the n centres.
        weights: `(n,)`, or `(n, t)` for t outputs.
        bias: a scalar, or `(t,)`.
        info: the report of the fit that made it, if any.

    >>> f = kj.KernelExpansion(kj.Linear(), X=[1, 2], weights=[3, -1], bias=0.5)
    >>> print(f([0, 10]))
    [ 0.5 10.5]
    """

    kernel: Kernel
    X: PyTree = data()
    weights: Array = data()
    bias: Array = data(0.0)
    info: Info | None = data(None)
    columns: tuple[str, ...] | None = static(None)

    def __post_init__(self) -> None:
        check_kernel_type(self.kernel)
        rows = as_rows(self.X)
        weights, bias = as_values(self.weights, "weights", rows), as_parameter("bias", self.bias)
        if bias.shape not in ((), weights.shape[1:]):
            raise ValueError(f"bias has shape {bias.shape} but weights has shape {weights.shape}.")
        checked = {"X": rows.values, "weights": weights, "bias": bias}
        checked |= {"kernel": admit(self.kernel, rows), "columns": self.columns or rows.columns}
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def __call__(self, X: Any) -> Array:
        """The real-valued outputs: `(m,)` or `(m, t)`."""
        return unless_overflowed(evaluate(self, self.accept(X).values), self.weights)

    def predict(self, X: Any) -> Array:
        """The predicted targets."""
        return self(X)

    def outputs(self, X: PyTree) -> Array:
        """`f(X)` on checked inputs."""
        return evaluate(self, X)

    def offset(self, X: PyTree) -> Array:
        """What the bias adds to the outputs at checked inputs."""
        return self.bias

    def accept(self, X: Any, mask: Any = None) -> Rows:
        """Check new inputs against those that were fitted."""
        rows = as_rows(X, mask=mask)
        check_same_features(rows, self.X, "the fitted X", self.columns)
        admit(self.kernel, rows)
        return rows

    @on_any_mesh
    def rkhs_norm(self) -> Array:
        """$\\sqrt{w^T K w}$, for each output. The bias does not count."""
        return _rkhs_norm(self)

    @on_any_mesh
    def compact(self) -> Self:
        """The same function without the centres of zero weight. Not under a transform."""
        if is_traced(self.weights):
            raise TypeError("compact changes shapes, so it cannot be used under jit, grad or vmap.")
        kept = np.flatnonzero(np.any(as_columns(on_host(self.weights)) != 0, axis=1))  # pyright: ignore
        kept = kept if kept.size else np.zeros(1, int)
        return self.replace(X=take(self.X, kept), weights=self.weights[kept])


class DerivativeExpansion(KernelExpansion):
    """A regression on values and derivatives, whose bias shows in the values only."""

    def offset(self, X: PyTree) -> Array:
        return jnp.multiply.outer(levels(X), self.bias)


def unless_overflowed[T](results: T, weights: Array) -> T:
    """Raise if concrete `results` are not finite, unless a failed fit left NaN in `weights`."""
    if is_traced((results, weights)) or all(is_finite(x).all() for x in jax.tree.leaves(results)):
        return results
    if is_finite(weights).all():
        Info.of().require(False, Status.NOT_FINITE).deliver(None)
    return results


@jax.jit
def evaluate(f: KernelExpansion, X: PyTree) -> Array:
    """`f(X)` on checked inputs."""
    # Fitted weights are large and cancel, which magnifies rounding in the kernel.
    k = f.kernel
    return tiles.matvec(k.strict_tile, k.points(X), k.points(f.X), f.weights) + f.offset(X)


@jax.jit
def _rkhs_norm(f: KernelExpansion) -> Array:
    values = evaluate(f.replace(bias=jnp.zeros_like(f.bias)), f.X)
    return safe_sqrt(jnp.sum(f.weights * values, axis=0))
