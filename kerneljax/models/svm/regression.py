"""Support vector regression."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import or_ones, robust_moments, safe_sqrt, take
from kerneljax.core.failure import Info, Status
from kerneljax.core.fields import Parameter, positive
from kerneljax.core.inputs import as_rows, as_values, as_weights
from kerneljax.core.module import Module
from kerneljax.kernels.admission import admit
from kerneljax.kernels.base import Kernel
from kerneljax.kernels.derivative import has_derivatives, levels
from kerneljax.kernels.pairs import Points
from kerneljax.linalg.qp.problem import balanced, without_bias
from kerneljax.linalg.qp.solvers import DualSolver, ProjectedGradient
from kerneljax.models.expansion import DerivativeExpansion, KernelExpansion
from kerneljax.models.svm import machine
from kerneljax.models.svm.origin import centre_of, measured_from
from kerneljax.models.svm.search import CostSpace, MachineSpace
from kerneljax.optimize.cross_validation import cross_validate


class SVR(Module):
    """Minimises $|f|^2 / 2 + C \\sum_i s_i \\max(0, |y_i - f(x_i) - b| - \\epsilon)$.

    `y` is `(n,)`, or `(n, t)` for independent outputs. A fit takes a few times
    `n * support vectors` kernel values, and O(n) memory. It is differentiable in the kernel, `C`,
    `epsilon`, the sample weights $s$, `X` and `y`. With a `Derivative` kernel, $b$ is the median
    of the values, and is not added to derivatives.

    >>> f = kj.SVR(kj.Linear(), C=10.0, epsilon=0.5).fit([0, 1, 2], [0, 2, 4])
    >>> print(f.predict([0, 2]).round(2))
    [0.5 3.5]
    """

    kernel: Kernel
    C: Parameter = positive(default=1.0, max_ndim=0)
    epsilon: Parameter = positive(default=0.1, allow_zero=True, max_ndim=0)
    solver: DualSolver = machine.default(ProjectedGradient)

    def validate(self) -> None:
        machine.check_parts(self.kernel, self.solver)

    def fit(
        self, X: Any, y: Any, *, sample_weight: Any = None, mask: Any = None, start: Any = None
    ) -> KernelExpansion:
        """The fitted function. `start` is an earlier fit on the same rows, or its weights."""
        rows = as_rows(X, mask=mask)
        y, weights = as_values(y, "y", rows), as_weights(sample_weight, "sample_weight", rows)
        model = self.replace(kernel=admit(self.kernel, rows))
        f, info = _fit(model, rows.values, y, weights, machine.as_start(start, rows, y.shape))
        return info.deliver(f.replace(columns=rows.columns), self.solver.on_failure)

    def loss(
        self,
        X: Any,
        y: Any,
        *,
        folds: Any = 5,
        sample_weight: Any = None,
        mask: Any = None,
        key: Array | None = None,
        return_info: bool = False,
    ) -> Any:
        """The cross-validated mean squared error; `folds` and `key` as for `cross_validate`."""
        options = {"folds": folds, "sample_weight": sample_weight, "mask": mask, "key": key}
        return machine.as_loss(self, cross_validate(self, X, y, **options), return_info)

    def search_space(
        self, X: Any, y: Any, *, sample_weight: Any = None, mask: Any = None, **_: Any
    ) -> MachineSpace:
        """How `tune` searches."""
        return _RegressionSpace(X, y, sample_weight, mask)


class _RegressionSpace(CostSpace):
    def __init__(self, X: Any, y: Any, sample_weight: Any, mask: Any) -> None:
        super().__init__(X, sample_weight, mask)
        self.y = as_values(y, "y", self.rows)

    def unit(self) -> Array:
        return _centre_and_spread(self.y, self.weights)[1].min()

    def scaled(self, model: SVR, reach: Array, keep_noise: Array) -> SVR:
        return super().scaled(model, reach, keep_noise).retune(epsilon=0.1 * self.unit())


def _centre_and_spread(y: Array, weights: Array) -> tuple[Array, Array]:
    # The fit ignores how wild an outlier is, and so must these: the mean would round the rest away.
    centre, spread = robust_moments(y, weights)
    return centre, jnp.where(spread > 0, spread, 1)


def _squared_lengths(kernel: Kernel, points: Points, weights: Array) -> Array:
    """A bound from the origin or from one row: the diagonal alone misses a subtracted constant."""
    diagonal, row = kernel.diagonal(points), jnp.argmax(weights)
    across = kernel.tile(points, take(points, row[None]))[:, 0]
    return jnp.maximum(diagonal, jnp.abs(diagonal + diagonal[row] - 2 * across))


def _tamed(y: Array, unit: Array, costs: Array, squares: Array, epsilon: Array) -> Array:
    """Clip targets that no fit can reach. That changes nothing, and spares float32 their size."""
    lengths, near = safe_sqrt(squares), 10 * unit
    reach = lengths.max() * jnp.sum(costs * lengths) + epsilon
    # If most of the weight is within `near` of zero, the bias is within `near + reach`.
    is_anchored = jnp.sum(costs * (jnp.abs(y) <= near)) > jnp.sum(costs) / 2
    limit = jax.lax.stop_gradient(jnp.where(is_anchored, 2 * (near + reach), jnp.inf))
    return jnp.where(jnp.isfinite(y) & (jnp.abs(y) > limit), jnp.sign(y) * limit, y)


def _weighted_median(y: Array, weights: Array) -> Array:
    """The lower one, differentiable in `y`; zero if no row has weight."""
    order = jnp.argsort(y)
    totals = jnp.cumsum(weights[order])
    return jnp.where(totals[-1] > 0, y[order[jnp.argmax(2 * totals >= totals[-1])]], 0)


def _solve_with_derivatives(
    model: SVR, points: Points, y: Array, weights: Array, start: Array | None
) -> tuple[Array, Array, Info]:
    """The dual's bias would shift derivatives too, so the values' median takes its place."""
    level, costs = levels(points.inputs), model.C * weights
    bias = _weighted_median(y, weights * level)
    targets = y - bias * level
    unit = _centre_and_spread(targets, weights)[1]
    dual = machine.dual_of(model.kernel, points, targets, -costs, costs, unit, model.epsilon)
    w, _, info = model.solver.solve(without_bias(dual), None if start is None else balanced(start))
    return w[:-2], bias, info


@jax.jit
def _fit(
    model: SVR, X: PyTree, y: Array, weights: Array | None, start: Array | None
) -> tuple[KernelExpansion, Info]:
    weights = or_ones(weights, len(y))
    middle = centre_of(model.kernel, X, weights)
    points, costs = model.kernel.points(measured_from(middle, X)), model.C * weights

    def solve(output: tuple[Array, Array | None]) -> tuple[Array, Array, Info]:
        y, start = output
        if has_derivatives(model.kernel):
            return _solve_with_derivatives(model, points, y, weights, start)
        # Centring spares float32.
        centre, unit = _centre_and_spread(y, weights)
        squares = _squared_lengths(model.kernel, points, weights)
        targets = _tamed(y - centre, unit, costs, squares, model.epsilon)
        dual = machine.dual_of(model.kernel, points, targets, -costs, costs, unit, model.epsilon)
        w, bias, info = model.solver.solve(dual, start)
        return w, bias + centre, info

    if y.ndim == 1:
        w, bias, info = solve((y, start))
    else:
        w, bias, infos = jax.lax.map(solve, (y.T, None if start is None else start.T))
        w, info = w.T, infos.worst()
    info = info.replace(code=jnp.where(jnp.any(weights > 0), info.code, Status.TOO_FEW_ROWS.value))
    w, bias = info.guard((w, bias), model.solver.on_failure)
    if has_derivatives(model.kernel):
        return DerivativeExpansion(model.kernel, X, w, bias, info), info
    return machine.fitted(model.kernel, X, middle, w, bias, info), info
