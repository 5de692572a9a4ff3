"""What the support vector machines share: their box, their reports and how `tune` searches."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import float_dtype, is_single, is_traced, n_rows, weighted_mean
from kerneljax.core.failure import Info
from kerneljax.core.fields import Constraint, data
from kerneljax.core.inputs import Rows, as_rows, as_values, as_weights
from kerneljax.core.mesh import on_any_mesh
from kerneljax.core.module import Module
from kerneljax.kernels.admission import admit
from kerneljax.kernels.base import DataScale, Kernel, check_kernel_type
from kerneljax.kernels.pairs import Points
from kerneljax.linalg.platform import tuning
from kerneljax.linalg.qp.problem import Dual
from kerneljax.linalg.qp.solvers import DualSolver
from kerneljax.linalg.qp.sparse import add_product
from kerneljax.models.expansion import KernelExpansion, evaluate
from kerneljax.models.svm.origin import Origin, centre_of, measured_from, restore
from kerneljax.optimize.cross_validation import CrossValidation, on_failure_of
from kerneljax.optimize.tune import SearchSpace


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
    return not is_traced(C) and bool(np.isinf(C))


def check_parts(kernel: Any, solver: Any) -> None:
    check_kernel_type(kernel)
    if not isinstance(solver, DualSolver):
        raise TypeError(f"solver must be kj.ProjectedGradient() or kj.SMO(), not {solver!r}.")


def or_ones(weights: Array | None, n: int) -> Array:
    return jnp.ones(n, float_dtype()) if weights is None else weights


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
        return evaluate(f, X) if is_dense else _evaluate_sparse(f, X)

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


def worst(infos: Info) -> Info:
    """One report for a stack of them: the first failure, and the largest figures."""
    largest = jax.tree.map(jnp.max, infos)
    return largest.replace(code=infos.code[jnp.argmax(infos.code > 0)])


def as_loss(model: Any, result: CrossValidation, return_info: bool) -> Any:
    return result.info.deliver_number(result.loss, return_info, on_failure_of(model))


class KinkedSpace(SearchSpace):
    """A held-out loss has a kink wherever a support vector enters or leaves, minima included."""

    is_smooth = False


class MachineSpace(KinkedSpace):
    """Starts with a kernel that suits the inputs."""

    def __init__(self, X: Any, sample_weight: Any, mask: Any) -> None:
        self.rows = as_rows(X, mask=mask)
        self.weights = or_ones(as_weights(sample_weight, "sample_weight", self.rows), self.rows.n)

    def data_scale(self, reach: Any = 1.0) -> DataScale:
        return DataScale(self.rows.values, self.weights, jnp.ones((), float_dtype()), reach)

    def scaled(self, model: Any, reach: Array, keep_noise: Array) -> Any:
        return model.replace(kernel=model.kernel.scaled_to(self.data_scale(reach)))

    def check(self, model: Any) -> None:
        if self.rows.rounding is not None:
            admit(model.kernel, self.rows)


class CostSpace(MachineSpace):
    """Keeps `C` under a ceiling.

    The loss often falls ever more slowly as `C` and the lengthscales grow together, and the search
    would otherwise end where the fit on all rows is too ill-conditioned to solve.
    """

    def unit(self) -> Any:
        """The size of the outputs."""
        return 1.0

    def _natural(self, model: Any) -> Array:
        X = self.rows.values
        if getattr(model, "multiclass", None) != "crammer_singer":
            X = measured_from(centre_of(model.kernel, X, self.weights), X)
        return self.unit() / self.data_scale()._replace(X=X).mean_diagonal(model.kernel)

    def _ceiling(self, model: Any) -> Array:
        return (4e3 if is_single() else 2e4) * self._natural(model) / jnp.linalg.norm(self.weights)

    def scaled(self, model: Any, reach: Array, keep_noise: Array) -> Any:
        model = super().scaled(model, reach, keep_noise)
        C = self._natural(model) / weighted_mean(self.weights, self.weights > 0)
        return model.retune(C=jnp.where(keep_noise, model.C, C))

    def encode(self, model: Any) -> Any:
        return model.retune(C=model.C / jnp.maximum(1 - model.C / self._ceiling(model), 0.1))

    def decode(self, model: Any) -> Any:
        return model.retune(C=1 / (1 / model.C + 1 / self._ceiling(model)))
