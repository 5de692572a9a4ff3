"""What the support vector machines share: their box, their dual and the function that they fit."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import is_traced, n_rows
from kerneljax.core.failure import Info
from kerneljax.core.fields import Constraint, data
from kerneljax.core.inputs import Rows, as_values
from kerneljax.core.mesh import on_any_mesh
from kerneljax.core.module import Module
from kerneljax.kernels.base import Kernel, check_kernel_type
from kerneljax.kernels.pairs import Points
from kerneljax.linalg.platform import tuning
from kerneljax.linalg.qp.problem import Dual
from kerneljax.linalg.qp.solvers import DualSolver
from kerneljax.linalg.qp.sparse import add_product
from kerneljax.models.expansion import KernelExpansion, evaluate, unless_overflowed
from kerneljax.models.svm.origin import Origin, restore
from kerneljax.optimize.cross_validation import CrossValidation, on_failure_of


@dataclasses.dataclass(frozen=True)
class _PositiveOrInfinite(Constraint):
    def holds(self, value: Any) -> Any:
        return value > 0


def cost(default: float) -> Any:
    """The field of a `C` that may be infinite."""
    return eqx.field(default=default, metadata={"constraint": _PositiveOrInfinite(0.0, max_ndim=0)})


def default(solver: Callable[[], Any]) -> Any:
    """The field of a solver, made anew each time so that its tolerance has the working dtype."""
    return eqx.field(default_factory=solver)


def is_hard(C: Array) -> bool:
    return not is_traced(C) and bool(np.isinf(np.asarray(C)))


def check_parts(kernel: Any, solver: Any) -> None:
    check_kernel_type(kernel)
    if not isinstance(solver, DualSolver):
        raise TypeError(f"solver must be kj.ProjectedGradient() or kj.SMO(), not {solver!r}.")


def limits(C: Array, weights: Array) -> Array:
    """`C * weights`, with no NaN in it or in its gradient if `C` is infinite."""
    hard = jnp.isinf(C)
    return jnp.where(hard & (weights > 0), jnp.inf, jnp.where(hard, 0, C) * weights)


def dual_of(kernel: Kernel, points: Points, *terms: Any, **options: Any) -> Dual:
    """The `Dual` with this kernel's matrix."""
    tile = jax.tree_util.Partial(type(kernel).tile, kernel)
    return Dual(tile, points, kernel.diagonal(points), *terms, **options)


class SupportVectors(KernelExpansion):
    """A `KernelExpansion` with many weights of zero, which an eager call skips.

    With a linear kernel it is evaluated about an `origin` among the data, to spare float32.
    """

    origin: Origin | None = data(None)

    def __call__(self, X: Any) -> Array:
        f, X = self, self.accept(X).values
        if self.origin is not None:
            f, X = _about(self, self.origin), X - self.origin.point
        # A weight of zero can have a derivative, so a transform needs them all.
        is_dense = is_traced((self, X)) or len(self.weights) <= tuning().sum_tile
        return unless_overflowed((evaluate if is_dense else _evaluate_sparse)(f, X), self.weights)

    @on_any_mesh
    def rkhs_norm(self) -> Array:
        return super().rkhs_norm() if self.origin is None else _about(self, self.origin).rkhs_norm()


@jax.jit
def _about(f: SupportVectors, origin: Origin) -> SupportVectors:
    return f.replace(X=f.X - origin.point, bias=f.bias + origin.lift, origin=None)


def fitted(
    kernel: Kernel, X: PyTree, centre: Array | None, w: Array, bias: Array, info: Info
) -> SupportVectors:
    """The function that was found on `X`, measured from `centre`."""
    bias, origin = restore(kernel, X, centre, w, bias)
    return SupportVectors(kernel, X, w, bias, info, origin=origin)


@jax.jit
def _evaluate_sparse(f: KernelExpansion, X: PyTree) -> Array:
    k, m = f.kernel, n_rows(X)
    zeros = jnp.zeros((m, *f.weights.shape[1:]), f.weights.dtype)
    return add_product(k.strict_tile, zeros, k.points(X), (0, m), k.points(f.X), f.weights) + f.bias


def as_start(start: Any, rows: Rows, shape: tuple[int, ...]) -> Array | None:
    """The weights of an earlier fit, or weights as given."""
    if start is None:
        return None
    weights = as_values(start.weights if isinstance(start, Module) else start, "start", rows)  # pyright: ignore
    if weights.shape != shape:
        raise ValueError(f"start has weights of shape {weights.shape}, but the fit has {shape}.")
    return weights


def as_loss(model: Any, result: CrossValidation, return_info: bool) -> Any:
    return result.info.deliver_number(result.loss, return_info, on_failure_of(model))
