"""Kernel ridge regression."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import as_columns, by_row, epsilon, safe_divide, weighted_mean
from kerneljax.core.failure import Info, Status
from kerneljax.core.fields import Parameter, positive
from kerneljax.core.inputs import Rows, as_rows, as_values, as_weights
from kerneljax.core.module import Module
from kerneljax.kernels.admission import admit
from kerneljax.kernels.base import Kernel, check_kernel_type
from kerneljax.linalg.cholesky import Cholesky
from kerneljax.linalg.solver import Inverse, Solver
from kerneljax.models.expansion import KernelExpansion
from kerneljax.models.regression import RegressionSpace, check_solver, invert


class KernelRidge(Module):
    """Minimises $\\sum_i s_i (y_i - f(x_i) - b)^2 + \\text{penalty} \\, |f|^2$, with weights $s$.

    That is a solve with `K + penalty * I`: O(n^3) time and O(n^2) memory by Cholesky. The
    intercept $b$ is not penalised; scikit-learn's `KernelRidge` is `fit_intercept=False`.
    `y` is `(n,)` or `(n, t)`.

    >>> f = kj.KernelRidge(kj.RBF(), penalty=0.1).fit([0, 1, 2], [500, 501, 502])
    >>> print(f.predict([1]))
    [501.]
    """

    kernel: Kernel
    penalty: Parameter = positive(default=1.0, allow_zero=True, max_ndim=0)
    fit_intercept: bool = True
    solver: Solver = Cholesky()

    def validate(self) -> None:
        check_kernel_type(self.kernel)
        check_solver(self.solver)

    def fit(
        self, X: Any, y: Any, *, sample_weight: Any = None, mask: Any = None, key: Any = None
    ) -> KernelExpansion:
        """The fitted function."""
        rows, arguments = self._checked(X, y, sample_weight, mask)
        f, info = _fit(*arguments, key)
        return info.deliver(f.replace(columns=rows.columns), self.solver.on_failure)

    def leave_one_out(
        self, X: Any, y: Any, *, sample_weight: Any = None, mask: Any = None
    ) -> Array:
        """What a fit on all other rows predicts for each row, at the cost of two fits.

        Shaped like `y`, and zero where masked.
        """
        _, predictions, info = _leave_one_out(*self._checked(X, y, sample_weight, mask)[1], None)
        return info.deliver(predictions, self.solver.on_failure)

    def loss(
        self,
        X: Any,
        y: Any,
        *,
        sample_weight: Any = None,
        mask: Any = None,
        key: Any = None,
        return_info: bool = False,
    ) -> Any:
        """The weighted mean of the squared leave-one-out errors."""
        loss, _, info = _leave_one_out(*self._checked(X, y, sample_weight, mask)[1], key)
        return info.deliver_number(loss, return_info, self.solver.on_failure)

    def search_space(
        self, X: Any, y: Any, *, sample_weight: Any = None, mask: Any = None
    ) -> RegressionSpace:
        """How `tune` searches."""
        rows = as_rows(X, mask=mask)
        return _RidgeSpace(rows, as_weights(sample_weight, "sample_weight", rows), "penalty")

    def _checked(self, X: Any, y: Any, sample_weight: Any, mask: Any) -> tuple[Rows, tuple]:
        rows = as_rows(X, mask=mask)
        y, weights = as_values(y, "y", rows), as_weights(sample_weight, "sample_weight", rows)
        model = self.replace(kernel=admit(self.kernel, rows))
        return rows, (model, rows.values, y, weights, rows.mask)


class _RidgeSpace(RegressionSpace):
    def least_noise(self, model: KernelRidge) -> Array:
        # The diagonal gets penalty / weight.
        return super().least_noise(model) * self._typical_weight()

    def _typical_weight(self) -> Array:
        return weighted_mean(self.weights, self.weights > 0)

    def scaled(self, model: KernelRidge, reach: Array, keep_noise: Array) -> KernelRidge:
        kernel = model.kernel.scaled_to(self.data_scale(reach=reach))
        variance = self.data_scale().mean_diagonal(kernel) * self.varying_share(kernel)
        penalty = 0.1 * variance * self._typical_weight()
        return self.with_noise(model.replace(kernel=kernel), penalty, keep_noise)


class _Solution(NamedTuple):
    weights: Array
    bias: Array
    inverse: Inverse
    inverse_ones: Array  # zero without an intercept
    info: Info


def _solve(
    model: KernelRidge, X: PyTree, Y: Array, weights: Array | None, mask: Array | None, key: Any
) -> _Solution:
    weights = jnp.ones(len(Y), Y.dtype) if weights is None else weights
    kept = jnp.ones(len(Y), bool) if mask is None else mask
    # A weight too small to matter stands in for zero, and keeps the gradient there right.
    floored = jnp.where(weights == 0, weights + epsilon() ** 1.5 * jnp.max(weights), weights)
    kept &= (weights != 0) | (model.penalty > 0)
    inverse = invert(model.solver, model.kernel, X, safe_divide(model.penalty, floored), kept, key)
    ones = kept[:, None].astype(Y.dtype)
    if model.fit_intercept:
        # With u = A^-1 1, the best intercept is u.y / u.1. Centring first spares float32.
        centre = jax.lax.stop_gradient(weighted_mean(Y, weights))
        both, info = inverse.solve(jnp.concatenate([(Y - centre) * ones, ones], axis=1))
        solution, u = both[:, :-1], both[:, -1:]
        shift = solution.sum(axis=0) / u.sum()
        solution, bias = solution - u * shift, centre + shift
    else:
        solution, info = inverse.solve(Y * ones)
        u, bias = jnp.zeros_like(ones), jnp.zeros_like(Y[0])
    info = info.require(jnp.any(weights != 0), Status.TOO_FEW_ROWS)
    return _Solution(solution, bias, inverse, u[:, 0], info)


@jax.jit
def _fit(
    model: KernelRidge, X: PyTree, y: Array, weights: Array | None, mask: Array | None, key: Any
) -> tuple[KernelExpansion, Info]:
    fit = _solve(model, X, as_columns(y), weights, mask, key)
    shaped = fit.weights.reshape(y.shape), fit.bias.reshape(y.shape[1:])
    shaped = fit.info.guard(shaped, model.solver.on_failure)
    return KernelExpansion(model.kernel, X, *shaped, fit.info), fit.info


@jax.jit
def _leave_one_out(
    model: KernelRidge, X: PyTree, y: Array, weights: Array | None, mask: Array | None, key: Any
) -> tuple[Array, Array, Info]:
    fit = _solve(model, X, as_columns(y), weights, mask, key)
    weights = jnp.ones(len(y), y.dtype) if weights is None else weights
    # The residual is w_i / P_ii, where P is A^-1 with the intercept projected out.
    u = fit.inverse_ones
    precision = fit.inverse.diagonal() - safe_divide(u * u, u.sum())
    is_alone = model.fit_intercept & (jnp.sum(weights != 0) == 1)
    residuals = safe_divide(fit.weights, by_row(jnp.where(is_alone, 0, precision), fit.weights))
    loss = jnp.mean(weighted_mean(residuals**2, weights))
    results = fit.info.guard((loss, y - residuals.reshape(y.shape)), model.solver.on_failure)
    return *results, fit.info
