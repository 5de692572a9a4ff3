"""The solvers of the dual, as users choose them."""

import abc
from typing import ClassVar

import jax.numpy as jnp
from jax import lax, tree
from jaxtyping import Array

from kerneljax.core.failure import Info, OnFailure, check_on_failure
from kerneljax.core.fields import Parameter, positive, static
from kerneljax.core.inputs import check_count
from kerneljax.core.module import Module
from kerneljax.linalg.platform import device_bytes, tuning
from kerneljax.linalg.qp.decomposition import Plan, decompose
from kerneljax.linalg.qp.implicit import is_differentiated, with_derivatives
from kerneljax.linalg.qp.problem import Dual, feasible
from kerneljax.linalg.qp.steps import Block, accelerated_gradient, pair_updates

_DERIVATIVE_GAP = 1e-7


def _is_large(n: int) -> bool:
    return n > 6 * tuning().tile


def working_set_size(n: int, *, is_pair: bool = False) -> int:
    """The default for a problem of `n` rows; `is_pair` if they are two classes out of many."""
    side = tuning().tile
    if is_pair and n < 1.5 * side:  # few support vectors, so that a large set would be mostly idle
        return max(8, side // 8)
    return min(max(8, side // 2 if _is_large(n) or 2 * n <= side else side // 4), 2048)


def _tile_shape(n: int, size: int) -> tuple[int, int]:
    """For the product with a working set of `size`."""
    if not tuning().is_cpu:
        return 32 * tuning().tile, size
    # Narrow tiles skip the weights that did not change, which pays once there are many rows.
    return 2 * tuning().tile, max(4, size // 4) if _is_large(n) else size


class Limits(Module):
    """When an SVM solver stops, and what it does if it has not converged by then."""

    tol: Parameter = positive(default=1e-3, max_ndim=0)
    max_steps: int | None = static(None)
    on_failure: OnFailure = static("raise", kw_only=True)

    def validate(self) -> None:
        check_on_failure(self.on_failure)
        if self.max_steps is not None:
            check_count(self.max_steps, "max_steps")

    def is_fixed(self, name: str) -> bool:
        """A tolerance is a leaf, so that a new one does not recompile, but it never trains."""
        return True


class DualSolver(Limits):
    """Decomposition into working sets. A subclass says how to solve one."""

    working_set: int | None = static(None)
    cache_bytes: int = static(1_500_000_000, kw_only=True)
    # Without it, an indefinite kernel is followed to a stationary point and not reported.
    needs_convexity: ClassVar[bool] = True

    def validate(self) -> None:
        super().validate()
        check_count(self.cache_bytes, "cache_bytes", 0)
        if self.working_set is not None:
            check_count(self.working_set, "working_set", 4)

    @abc.abstractmethod
    def improve(self, block: Block, tol: Array, max_steps: Array) -> Array:
        """A change in the weights of one working set that lowers the objective."""

    def solve(self, dual: Dual, start: Array | None = None) -> tuple[Array, Array, Info]:
        """The weights and the bias, both differentiable in `dual`, and the report."""
        fixed, start, tol = lax.stop_gradient((dual, start, self.tol))
        n = len(dual.targets)
        if start is not None or dual.total is not None:
            start = feasible(fixed, jnp.zeros_like(fixed.targets) if start is None else start)
        size = self.working_set or working_set_size(n)
        max_steps = jnp.asarray(self.max_steps or 3000 + 100 * n // size)
        # Small targets would meet an absolute tolerance before the first step.
        unit = jnp.minimum(fixed.unit, 1)
        # A derivative depends on exactly which weights are free, which a loose gap leaves open.
        is_exacting = is_differentiated(dual) > 0
        aim = jnp.where(is_exacting, jnp.minimum(tol, _DERIVATIVE_GAP), tol)
        tile = _tile_shape(n, size)
        plan = Plan(self.improve, tol * unit, aim * unit, max_steps, size, tile, _is_large(n))
        plan = _with_cache(plan, fixed, self.cache_bytes)
        plan = plan._replace(needs_convexity=self.needs_convexity)
        w, residual, info = decompose(fixed, plan, start, is_exacting)
        return *with_derivatives(dual, w, residual), info


def _with_cache(plan: Plan, dual: Dual, most_bytes: int) -> Plan:
    """A cache pays on a CPU, for wide points, if it can hold a good part of the rows."""
    n, width = len(dual.targets), plan.tile[1]
    features = sum(leaf.size for leaf in tree.leaves(dual.points)) // n
    if not (tuning().is_cpu and plan.shrinks and features >= 48 and dual.targets.ndim == 1):
        return plan
    slots = min(most_bytes, device_bytes() // 4) // (n * dual.targets.dtype.itemsize)
    slots = min(slots, n + n // 4) // width * width
    # The dearer a kernel value, the sooner the memory is worth clearing.
    return plan._replace(slots=slots, most_free=35 * n // features) if 4 * slots >= n else plan


class ProjectedGradient(DualSolver):
    """Solves an SVM's dual by accelerated projected gradient on working sets.

    A step takes the q rows that violate the KKT conditions most, solves for their weights, and
    updates all residuals: O(n q) kernel values, in O(n + q^2) memory and any cache.

    Args:
        tol: the KKT gap at which to stop, as in LIBSVM. For regression targets of a spread under
            1 it is relative to that spread. It is raised to what the dtype can resolve.
        max_steps: the most working sets; by default `3000 + 100 n / q`.
        working_set: q; by default 256 or 512 on a CPU, depending on n.
        cache_bytes: the most memory for rows of the kernel matrix. They are kept only on a CPU,
            for over 6,144 points of 48 or more features, and once many weights are free.
        on_failure: `"keep"` returns the last iterate instead of raising.

    >>> solver = kj.ProjectedGradient(tol=1e-5)
    >>> f = kj.SVC(kj.Linear(), C=10.0, solver=solver).fit([0, 1, 3, 4], [0, 0, 1, 1])
    >>> print(f"{f.bias:.3f}", f.info.residual <= 1e-5)
    -2.000 True
    """

    def improve(self, block: Block, tol: Array, max_steps: Array) -> Array:
        return accelerated_gradient(block, tol, max_steps)


class SMO(DualSolver):
    """Like `ProjectedGradient`, but solves a working set by exact steps on two weights at a time.

    >>> f = kj.SVC(kj.Linear(), C=10.0, solver=kj.SMO()).fit([0, 1, 3, 4], [0, 0, 1, 1])
    >>> print(f"{f.bias:.2f}")
    -2.00
    """

    def improve(self, block: Block, tol: Array, max_steps: Array) -> Array:
        return pair_updates(block, tol, max_steps)
