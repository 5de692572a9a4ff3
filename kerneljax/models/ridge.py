"""Kernel ridge regression."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import (
    as_columns,
    by_row,
    epsilon,
    is_traced,
    or_ones,
    safe_divide,
    take,
    weighted_mean,
)
from kerneljax.core.failure import Info, Status
from kerneljax.core.fields import Parameter, positive
from kerneljax.core.inputs import Rows, as_rows, as_values, as_weights
from kerneljax.features.base import FeatureMap
from kerneljax.features.nystrom import NystromFeatures
from kerneljax.kernels.derivative import has_derivatives, levels
from kerneljax.linalg.cholesky import Cholesky
from kerneljax.linalg.iterative import CG
from kerneljax.linalg.solver import Inverse, Solver
from kerneljax.models import falkon
from kerneljax.models.expansion import DerivativeExpansion, KernelExpansion, evaluate
from kerneljax.models.falkon import Falkon
from kerneljax.models.falkon.centres import choose_centres
from kerneljax.models.linear import FeatureExpansion, LinearFit, is_short_of_one, left_out, regress
from kerneljax.models.regression import (
    KernelModel,
    RegressionSpace,
    admit_kernel,
    check_solver,
    explicit_features,
    invert,
)


class KernelRidge(KernelModel):
    """Minimises $\\sum_i s_i (y_i - f(x_i) - b)^2 + \\text{penalty} \\, |f|^2$, with weights $s$.

    That is a solve with `K + penalty * I`: O(n^3) time and O(n^2) memory by Cholesky. The
    intercept $b$ is not penalised; scikit-learn's `KernelRidge` is `fit_intercept=False`.
    `y` is `(n,)` or `(n, t)`.

    For more rows, `solver=kj.CG()` solves the same problem without storing `K`, and
    `solver=kj.Falkon(m)` restricts $f$ to m centres. With a map to D features as the kernel, the
    fit takes O(n D^2) time and O(D^2) memory, and is a `FeatureExpansion`.

    >>> f = kj.KernelRidge(kj.RBF(), penalty=0.1).fit([0, 1, 2], [500, 501, 502])
    >>> print(f.predict([1]))
    [501.]
    """

    penalty: Parameter = positive(default=1.0, allow_zero=True, max_ndim=0)
    fit_intercept: bool = True
    solver: Solver = Cholesky()

    def validate(self) -> None:
        super().validate()
        check_solver(self.solver)
        is_low_rank = isinstance(self.solver, Falkon) or explicit_features(self) is not None
        if self.fit_intercept and is_low_rank and has_derivatives(self.kernel):
            raise ValueError(
                "A low-rank ridge would add its intercept to the derivatives too. With a "
                "Derivative kernel, pass fit_intercept=False."
            )

    @property
    def is_random(self) -> bool:
        """Whether `loss` depends on its key."""
        return self.solver.is_random

    def fit(
        self, X: Any, y: Any, *, sample_weight: Any = None, mask: Any = None, key: Any = None
    ) -> KernelExpansion | FeatureExpansion:
        """The fitted function."""
        is_stored = isinstance(self.solver, Falkon) and isinstance(X, np.memmap)
        # Under jit even a new constant is traced, and no loop can run on the host.
        if is_stored and not is_traced((self, y, sample_weight, mask, key, jnp.zeros(()) + 0)):
            return falkon.fit_from_host(self, X, y, sample_weight, mask, key)
        rows, arguments = self._checked(X, y, sample_weight, mask)
        f, info = _fit(*arguments, key)
        return info.deliver(f.replace(columns=rows.columns), self.solver.on_failure)

    def leave_one_out(
        self, X: Any, y: Any, *, sample_weight: Any = None, mask: Any = None, key: Any = None
    ) -> Array:
        """What a fit on all other rows predicts for each row, at the cost of two fits.

        Shaped like `y`, and zero where masked. Falkon's centres stay as they are, and its cost is
        then O(n m^2).
        """
        _, predictions, info = _leave_one_out(*self._checked(X, y, sample_weight, mask)[1], key)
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
        """The weighted mean of the squared leave-one-out errors.

        `kj.CG` cannot give those. With it, this is the error on a fifth of the rows, which `key`
        draws, of a fit on the rest.
        """
        arguments = self._checked(X, y, sample_weight, mask)[1]
        if not isinstance(self.solver, CG):
            loss, _, info = _leave_one_out(*arguments, key)
        elif key is None:
            raise ValueError("With kj.CG, random rows are held out: pass key=jax.random.key(0).")
        else:
            loss, info = _held_out(*arguments, key)
        return info.deliver_number(loss, return_info, self.solver.on_failure)

    def search_space(
        self, X: Any, y: Any, *, sample_weight: Any = None, mask: Any = None
    ) -> RegressionSpace:
        """How `tune` searches."""
        rows = as_rows(X, mask=mask)
        space = _RidgeSpace(rows, as_weights(sample_weight, "sample_weight", rows), "penalty")
        # Falkon's loss jumps a little where a new kernel changes its centres.
        space.is_smooth = not isinstance(self.solver, Falkon)
        return space

    def _checked(self, X: Any, y: Any, sample_weight: Any, mask: Any) -> tuple[Rows, tuple]:
        rows = as_rows(X, mask=mask)
        y, weights = as_values(y, "y", rows), as_weights(sample_weight, "sample_weight", rows)
        model = self.replace(kernel=admit_kernel(self.kernel, rows))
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
    model: KernelRidge, X: PyTree, Y: Array, weights: Array, mask: Array | None, key: Any
) -> _Solution:
    kept = jnp.ones(len(Y), bool) if mask is None else mask
    # A weight too small to matter stands in for zero, and keeps the gradient there right.
    floored = jnp.where(weights == 0, weights + epsilon() ** 1.5 * jnp.max(weights), weights)
    kept &= (weights != 0) | (model.penalty > 0)
    inverse = invert(model.solver, model.kernel, X, safe_divide(model.penalty, floored), kept, key)
    ones = kept[:, None].astype(Y.dtype)
    if model.fit_intercept:
        # With u = A^-1 1, the best intercept is u.y / u.1. Centring first spares float32.
        # Derivatives alone say nothing of it, and must not take it from rows of no weight.
        level = ones * levels(X)[:, None] * jnp.any(weights * levels(X) != 0)
        centre = jax.lax.stop_gradient(weighted_mean(Y, weights * level[:, 0]))
        both, info = inverse.solve(jnp.concatenate([Y * ones - centre * level, level], axis=1))
        solution, u = both[:, :-1], both[:, -1:]
        shift = safe_divide(jnp.sum(solution * level, axis=0), jnp.sum(u * level))
        solution, bias = solution - u * shift, centre + shift
    else:
        solution, info = inverse.solve(Y * ones)
        u, bias = jnp.zeros_like(ones), jnp.zeros_like(Y[0])
    info = info.require(jnp.any(weights != 0), Status.TOO_FEW_ROWS)
    return _Solution(solution, bias, inverse, u[:, 0], info)


def _regress(
    model: KernelRidge, features: FeatureMap, X: PyTree, Y: Array, weights: Array
) -> LinearFit:
    fit = regress(features.bind(), X, Y, weights, model.penalty, model.fit_intercept)
    info = fit.info.replace(code=0 * fit.info.code).require(weights.any(), Status.TOO_FEW_ROWS)
    noise = safe_divide(model.penalty, weighted_mean(weights, weights > 0))
    info = info.also(fit.info).require(features.can_resolve(noise), Status.ILL_CONDITIONED)
    return fit._replace(info=info)


@jax.jit
def _fit(
    model: KernelRidge, X: PyTree, y: Array, weights: Array | None, mask: Array | None, key: Any
) -> tuple[KernelExpansion | FeatureExpansion, Info]:
    Y, features = as_columns(y), explicit_features(model)
    weights = or_ones(weights, len(y))
    if isinstance(model.solver, Falkon):
        X, solution, bias, info = falkon.solve(model, X, Y, weights, key)
    elif features is None:
        solution, bias, *_, info = _solve(model, X, Y, weights, mask, key)
    else:
        solution, bias, *_, info = _regress(model, features, X, Y, weights)
    shaped = solution.reshape(len(solution), *y.shape[1:]), bias.reshape(y.shape[1:])
    shaped = info.guard(shaped, model.solver.on_failure)
    if features is None:
        kind = DerivativeExpansion if has_derivatives(model.kernel) else KernelExpansion
        return kind(model.kernel, X, *shaped, info), info
    return FeatureExpansion(features, *shaped, take(X, slice(1)), info), info


@jax.jit
def _leave_one_out(
    model: KernelRidge, X: PyTree, y: Array, weights: Array | None, mask: Array | None, key: Any
) -> tuple[Array, Array, Info]:
    Y, features = as_columns(y), explicit_features(model)
    weights = or_ones(weights, len(y))
    if isinstance(model.solver, Falkon):
        sample = model.solver.sample(X, weights, key)
        centres = choose_centres(model.kernel, sample, model.solver.n_centers, key)
        features = NystromFeatures(model.kernel, *centres)
    is_alone = model.fit_intercept & (jnp.sum(weights * levels(X) != 0) == 1) & (levels(X) != 0)
    if features is None:
        # The residual is w_i / P_ii, where P is A^-1 with the intercept projected out.
        fit = _solve(model, X, Y, weights, mask, key)
        errors, u, info = fit.weights, fit.inverse_ones, fit.info
        divisor = fit.inverse.diagonal() - safe_divide(u * u, jnp.sum(u * levels(X)))
    else:
        fit = _regress(model, features, X, Y, weights)
        errors, spread = left_out(features.bind(), fit, X, Y)
        leverages = weights * (spread + safe_divide(model.fit_intercept, weights.sum()))
        errors, divisor = errors if mask is None else errors * mask[:, None], 1 - leverages
        info = fit.info.require(is_alone.any() | is_short_of_one(leverages), Status.ILL_CONDITIONED)
    residuals = safe_divide(errors, by_row(jnp.where(is_alone, 0, divisor), errors))
    loss = jnp.mean(weighted_mean(residuals**2, weights))
    results = info.guard((loss, y - residuals.reshape(y.shape)), model.solver.on_failure)
    return *results, info


@jax.jit
def _held_out(
    model: KernelRidge, X: PyTree, y: Array, weights: Array | None, mask: Array | None, key: Array
) -> tuple[Array, Info]:
    weights = or_ones(weights, len(y))
    # One row from each run of five that count, so that those that do not change nothing.
    run, place = jnp.divmod(jnp.cumsum(weights != 0) - 1, 5)
    size = jnp.clip(jnp.sum(weights != 0) - 5 * run, 1, 5)
    is_held = place == (jax.random.uniform(key, (len(y),), "float32")[run] * size).astype(int)
    f, info = _fit(model, X, y, weights, ~is_held & (weights != 0), None)
    errors = as_columns(y - evaluate(f, X))  # pyright: ignore
    info = info.require(jnp.sum(weights != 0) > 1, Status.TOO_FEW_ROWS)
    loss = jnp.mean(weighted_mean(errors**2, weights * is_held))
    return info.guard(loss, model.solver.on_failure), info
