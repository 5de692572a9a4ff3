"""The support vector classifier."""

from functools import partial
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import as_columns, float_dtype, is_traced, or_ones, take
from kerneljax.core.failure import Info
from kerneljax.core.fields import Parameter
from kerneljax.core.inputs import Rows
from kerneljax.core.mesh import mesh_of
from kerneljax.kernels.admission import admit
from kerneljax.kernels.base import Kernel
from kerneljax.linalg.platform import device_bytes, tuning
from kerneljax.linalg.qp.solvers import DualSolver, ProjectedGradient, working_set_size
from kerneljax.linalg.threads import in_threads, thread_count
from kerneljax.models.expansion import KernelExpansion
from kerneljax.models.labels import Labels
from kerneljax.models.multiclass import Scheme
from kerneljax.models.svm import machine
from kerneljax.models.svm.margin import MarginClassifier, judge_labels
from kerneljax.models.svm.origin import Origin, centre_of, measured_from
from kerneljax.models.svm.search import CostSpace, MachineSpace


class SVC(MarginClassifier):
    """Minimises $|f|^2 / 2 + C \\sum_i s_i \\max(0, 1 - y_i (f(x_i) + b))$, with weights $s$.

    A fit takes a few times `n * support vectors` kernel values, and O(n) memory. It is
    differentiable in the kernel, `C`, the sample weights and `X`.

    Args:
        C: the cost of violating the margin. `math.inf` is a hard margin, and does not train.
        class_weight: a dict from labels to factors on `C`, or `"balanced"`.
        multiclass: `"ovo"`, `"ovr"`, `"ecoc"`, `"crammer_singer"`, or a matrix of -1, 0 and 1 with
            a row for each class and a column for each machine.
        classes: the labels, which are needed under a transform; `fit` takes them too.

    >>> X, y = [[0, 0], [1, 1], [0, 1], [1, 0]], ["same", "same", "other", "other"]
    >>> f = kj.SVC(kj.RBF(), C=100.0).fit(X, y)
    >>> print(f.predict([[0.9, 0.9], [0.1, 0.9]]))
    ['same' 'other']
    """

    kernel: Kernel
    C: Parameter = machine.cost(default=1.0)
    solver: DualSolver = machine.default(ProjectedGradient)
    _is_hard: bool = eqx.field(static=True, default=False, init=False, repr=False)

    def validate(self) -> None:
        super().validate()
        machine.check_parts(self.kernel, self.solver)
        if machine.is_hard(self.C):
            object.__setattr__(self, "_is_hard", True)

    def replace(self, **changes: Any) -> Self:
        new = super().replace(**changes)
        if "C" in changes:
            object.__setattr__(new, "_is_hard", machine.is_hard(new.C))
        return new

    def is_fixed(self, name: str) -> bool:
        return (name == "C" and self._is_hard) or super().is_fixed(name)

    def train(
        self, rows: Rows, labels: Labels, weights: Array | None, scheme: Scheme, start: Any
    ) -> KernelExpansion:
        shape = (rows.n,) if scheme.is_binary else (rows.n, scheme.n_outputs)
        if (needed := 2 * rows.n * scheme.n_outputs * float_dtype().itemsize) > device_bytes():
            raise MemoryError(
                f"{scheme.n_classes:,} classes need {needed:,} bytes for weights of shape {shape}. "
                'If y is continuous use kj.SVR, and else multiclass="ovr".'
            )
        start = machine.as_start(start, rows, shape)
        problem = admit(self.kernel, rows), self.C, self.solver, rows.values, labels, weights, start
        has_many_pairs = _is_gathered(scheme, labels) and scheme.n_outputs * rows.n > 20_000
        # Under `jit` the problem may be concrete, but the result of an operation never is.
        is_local = tuning().is_cpu and mesh_of(problem).empty
        if has_many_pairs and is_local and not is_traced((problem, jnp.negative(self.C))):
            return _fit_in_threads(problem, scheme)
        return _fit(*problem, None, scheme)

    def search_space(
        self, X: Any, y: Any, *, sample_weight: Any = None, mask: Any = None, **_: Any
    ) -> MachineSpace:
        """How `tune` searches."""
        return CostSpace(X, sample_weight, mask)


def _is_gathered(scheme: Scheme, labels: Labels) -> bool:
    return scheme.method == "ovo" and labels.largest < len(labels.index)


def _fit_in_threads(problem: tuple, scheme: Scheme) -> KernelExpansion:
    """Deal the machines out to the cores. Each fit has zeros for the machines of the others."""
    machines = np.arange(scheme.n_outputs)
    compiled = _fit.lower(*problem, machines >= 0, scheme).compile()
    threads = min(thread_count([compiled]), 8)
    calls = [partial(compiled, *problem, machines % threads == i) for i in range(threads)]
    parts = in_threads(calls, threads)
    weights, bias, info, origin = _joined([(f.weights, f.bias, f.info, f.origin) for f in parts])
    return parts[0].replace(weights=weights, bias=bias, info=info, origin=origin)


@jax.jit
def _joined(parts: list[tuple]) -> tuple:
    weights, bias, infos, origins = jax.tree.map(lambda *leaves: jnp.stack(leaves), *parts)
    origin = origins and Origin(origins.point[0], origins.lift.sum(axis=0))
    return weights.sum(axis=0), bias.sum(axis=0), infos.worst(), origin


@jax.jit(static_argnames="scheme")
def _fit(
    kernel: Kernel,
    C: Array,
    solver: DualSolver,
    X: PyTree,
    labels: Labels,
    weights: Array | None,
    start: Array | None,
    wanted: Array | None,
    scheme: Scheme,
) -> KernelExpansion:
    n = len(labels.index)
    weights = or_ones(weights, n)
    centre = None if scheme.is_joint else centre_of(kernel, X, weights)
    points = kernel.points(measured_from(centre, X))
    costs, hard = machine.limits(C, weights), jnp.isinf(C)

    if _is_gathered(scheme, labels) and solver.working_set is None:
        solver = solver.replace(working_set=working_set_size(labels.largest, is_pair=True))

    def binary(j: Any, rows: Array | None, signs: Array) -> tuple[Array, Array, Info]:
        own = points, costs, None if start is None else as_columns(start)[:, j]
        some_points, cost, first = own if rows is None else take(own, rows)
        signs = signs if wanted is None else signs * wanted[j]
        box = jnp.where(signs < 0, -cost, 0), jnp.where(signs > 0, cost, 0)
        dual = machine.dual_of(kernel, some_points, signs, *box, 1.0, is_unbounded=hard)
        return solver.solve(dual, first)

    if scheme.is_joint:
        # Crammer and Singer's dual has one sum for each point, and no bias.
        own = jax.nn.one_hot(labels.index, scheme.n_classes, dtype=weights.dtype)
        lower = jnp.where((own == 0) & (costs[:, None] > 0), -jnp.inf, 0).astype(own.dtype)
        upper = jnp.where(own == 0, 0, costs[:, None])
        dual = machine.dual_of(kernel, points, own, lower, upper, 1.0, is_unbounded=hard)
        w, _, info = solver.solve(dual, start)
        bias = jnp.zeros_like(w[0])
    else:
        (w, bias, infos), rows = scheme.each_machine(binary, labels)
        info = infos.worst()
        if rows is not None:
            w = jnp.zeros((n, len(w)), w.dtype).at[rows, jnp.arange(len(w))[:, None]].add(w)
        else:
            w, bias = (w[0], bias[0]) if scheme.is_binary else (w.T, bias)
    info = judge_labels(info, labels, weights)
    return machine.fitted(kernel, X, centre, *info.guard((w, bias), solver.on_failure), info)
