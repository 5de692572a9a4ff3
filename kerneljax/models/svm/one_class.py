"""The one-class support vector machine."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import (
    by_row,
    epsilon,
    or_ones,
    safe_divide,
    safe_sqrt,
    weighted_mean,
    weighted_variance,
)
from kerneljax.core.failure import Info, Status
from kerneljax.core.fields import Parameter, interval
from kerneljax.core.inputs import as_rows, as_values, as_weights
from kerneljax.core.module import Module
from kerneljax.kernels.admission import admit
from kerneljax.kernels.base import Kernel
from kerneljax.linalg.qp.solvers import DualSolver, ProjectedGradient
from kerneljax.models.svm import machine
from kerneljax.models.svm.search import MachineSpace
from kerneljax.optimize.cross_validation import cross_validate


class Region(machine.SupportVectors):
    """A function that is positive inside the region that holds most of the data."""

    def predict(self, X: Any) -> Array:
        """1 inside or on the boundary, to the accuracy of the fit, and -1 outside."""
        # Free support vectors lie on the boundary; the solver's residue must not decide for them.
        slack = 0 if self.info is None or self.info.residual is None else self.info.residual
        values = self(X) + slack + 16 * epsilon() * jnp.abs(self.bias)
        return jnp.where(values == 0, 1, jnp.sign(values))


class OneClassSVM(Module):
    """Finds a region that leaves out at most a share `nu` of the rows, to detect outliers.

    It minimises $w^T K w / 2$ for $0 \\le w_i \\le s_i$ and $\\sum_i w_i = \\nu \\sum_i s_i$, with
    sample weights $s$: LIBSVM's scaling. A fit takes a few times `nu * n^2` kernel values, and O(n)
    memory. It is differentiable in the kernel, `nu`, the sample weights and `X`.

    >>> f = kj.OneClassSVM(kj.RBF(2.0), nu=0.1).fit(np.linspace(-1, 1, 30))
    >>> print(f.predict([0, 5]))
    [ 1. -1.]
    """

    kernel: Kernel
    nu: Parameter = interval(0.0, 1.0, default=0.5, max_ndim=0)
    solver: DualSolver = machine.default(ProjectedGradient)

    def validate(self) -> None:
        machine.check_parts(self.kernel, self.solver)

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        mask: Any = None,
        start: Any = None,
    ) -> Region:
        """The fitted function.

        Args:
            y: optionally 1 for each inlier, and -1 or 0 for each known outlier, which is left out.
            start: an earlier fit on the same rows, or its weights, to start from.
        """
        rows = as_rows(X, mask=mask)
        weights = as_weights(sample_weight, "sample_weight", rows)
        if y is not None:
            weights = or_ones(weights, rows.n) * (as_values(y, "y", rows, max_ndim=1) > 0)
        model = self.replace(kernel=admit(self.kernel, rows))
        f, info = _fit(model, rows.values, weights, machine.as_start(start, rows, (rows.n,)))
        return info.deliver(f.replace(columns=rows.columns), self.solver.on_failure)

    def loss(
        self,
        X: Any,
        y: Any = None,
        *,
        folds: Any = 5,
        sample_weight: Any = None,
        mask: Any = None,
        key: Array | None = None,
        return_info: bool = False,
    ) -> Any:
        """The mean of two smoothed, cross-validated rates: inliers rejected and outliers accepted.

        Without `y`, the outliers are uniform in a box around the data, so that the second rate
        measures the region's volume. `folds` and `key` are as for `cross_validate`.
        """
        rows = as_rows(X, mask=mask)
        weights = or_ones(as_weights(sample_weight, "sample_weight", rows), rows.n)
        options = {"folds": folds, "sample_weight": sample_weight, "mask": mask, "key": key}
        if y is not None:
            result = cross_validate(self, X, y, metric=lambda f, X, _: f(X), **options)
            is_inlier = as_values(y, "y", rows, max_ndim=1) > 0
            sides = result.values, weights * is_inlier, result.values, weights * ~is_inlier
        else:
            if not isinstance(rows.values, jax.Array):
                raise TypeError("Outliers can be drawn for vectors only. Mark known ones in y.")
            result = _held_out_with_outliers(self, X, _background(rows.values, weights), options)
            sides = result.values[:, 0], weights, result.values[:, 1], weights
        return machine.as_loss(self, result.replace(loss=_error_rates(*sides)), return_info)

    @staticmethod
    def default_metric(f: Region, X: PyTree, y: Array) -> Array:
        """What `cross_validate` measures by default: whether a row is on the wrong side."""
        return (f.predict(X) > 0) != (y.reshape(len(y)) > 0)

    def search_space(
        self, X: Any, y: Any = None, *, sample_weight: Any = None, mask: Any = None, **_: Any
    ) -> MachineSpace:
        """How `tune` searches."""
        return MachineSpace(X, sample_weight, mask)


class _Unlabelled(Module):
    """Lets each row carry an outlier through `cross_validate`, in the place of its target."""

    model: OneClassSVM

    @property
    def solver(self) -> DualSolver:
        return self.model.solver

    def fit(self, X: Any, _outliers: Array, **options: Any) -> Region:
        return self.model.fit(X, **options)


def _held_out_with_outliers(model: OneClassSVM, X: Any, outliers: Array, options: dict) -> Any:
    def both(f: Region, X: Array, outliers: Array) -> Array:
        return f(jnp.concatenate([X, outliers.reshape(X.shape)])).reshape(2, -1).T

    return cross_validate(_Unlabelled(model), X, outliers, metric=both, **options)


@jax.jit
def _background(X: Array, weights: Array) -> Array:
    """One fixed point for each row, uniform in the data's box widened by a tenth on each side."""
    X, kept = X.reshape(len(X), -1), weights > 0
    low = jnp.where(by_row(kept, X), X, jnp.inf).min(axis=0)
    high = jnp.where(by_row(kept, X), X, -jnp.inf).max(axis=0)
    # Going by the rank among the kept rows, masked ones change nothing.
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), jnp.cumsum(kept))
    draws = jax.vmap(lambda key: jax.random.uniform(key, low.shape, jnp.float32, -0.1, 1.1))(keys)
    return low + (high - low) * draws


@jax.jit
def _error_rates(inside: Array, inliers: Array, outside: Array, outliers: Array) -> Array:
    # The outputs have no natural unit, so the step is smoothed over a part of their spread.
    sharpness = safe_divide(4, safe_sqrt(weighted_variance(inside, inliers)))
    rejected = weighted_mean(jax.nn.sigmoid(-sharpness * inside), inliers)
    return (rejected + weighted_mean(jax.nn.sigmoid(sharpness * outside), outliers)) / 2


@jax.jit
def _fit(
    model: OneClassSVM, X: PyTree, weights: Array | None, start: Array | None
) -> tuple[Region, Info]:
    points = model.kernel.points(X)
    diagonal = model.kernel.diagonal(points)
    weights = or_ones(weights, len(diagonal))
    total, zeros = model.nu * weights.sum(), jnp.zeros_like(weights)
    unit = jax.lax.stop_gradient(total * weighted_mean(jnp.abs(diagonal), weights))
    unit = jnp.where(unit > 0, unit, 1)
    dual = machine.dual_of(model.kernel, points, zeros, zeros, weights, unit, total=total)
    w, bias, info = model.solver.solve(dual, start)
    info = info.require(jnp.isfinite(total), Status.NOT_FINITE)
    info = info.require(total > 0, Status.TOO_FEW_ROWS)
    return Region(model.kernel, X, *info.guard((w, bias), model.solver.on_failure), info), info
