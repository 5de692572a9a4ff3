"""Cross-validating a model at every point of a grid."""

import itertools
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from kerneljax.core.arrays import is_traced
from kerneljax.core.failure import ConvergenceWarning, Info, NumericalError
from kerneljax.core.fields import data
from kerneljax.core.inputs import check_count
from kerneljax.core.mesh import mesh_of
from kerneljax.core.module import Module, as_parameter, describe
from kerneljax.core.parameters import unconstrain
from kerneljax.linalg.threads import in_threads, thread_count
from kerneljax.optimize.cross_validation import Metric, Task, run


class GridSearch(Module):
    """What `grid_search` returns.

    Attributes:
        params: the model at the best point, not yet fitted.
        loss: its cross-validated loss.
        losses: the loss at every point, with one axis for each name; NaN where a fit failed.
        info: the report of the best point.
    """

    params: Any = data()
    loss: Array = data()
    losses: Array = data()
    info: Info = data()

    def __repr__(self) -> str:
        return f"GridSearch(loss={describe(self.loss)}, params={self.params})"


def grid_search(
    model: Any,
    grid: Mapping[str, Any],
    X: Any,
    y: Any = None,
    *,
    folds: Any = 5,
    metric: Metric | None = None,
    sample_weight: Any = None,
    mask: Any = None,
    key: Array | None = None,
    threads: int | None = None,
) -> GridSearch:
    """Find the point of `grid` with the least `cross_validate` loss, on one set of folds.

    Numbers compile once for the whole grid; each other kernel class or option compiles once more.
    Points at which a fit fails are left out, with a warning. Not for use under a transform, where
    `vmap` of `cross_validate` does the same.

    Args:
        grid: the values to try for each name: a field such as `"C"` or `"kernel"`, or a dotted
            name as in `parameter_table`.
        folds, metric, sample_weight, mask, key: as for `cross_validate`.
        threads: how many points to run at once. By default one a CPU core, as memory allows.

    >>> x = np.linspace(0, 6, 30)
    >>> grid = {"penalty": [0.01, 10], "kernel.lengthscale": [0.01, 1]}
    >>> best = kj.grid_search(kj.KernelRidge(kj.RBF()), grid, x, np.sin(x), folds=3).params
    >>> print(f"{best.penalty:g} {best.kernel.lengthscale:g}")
    0.01 1
    """
    axes = _axes(grid)
    if is_traced((model, axes, X, y, sample_weight, mask, key)):
        raise TypeError("grid_search cannot run under jit, grad or vmap. Use cross_validate there.")
    task = Task(model, X, y, folds, metric, sample_weight, mask, None, key)
    programs, candidates = {}, []
    for point in itertools.product(*axes.values()):
        candidate = model
        # A part is set before its parameters, which it would otherwise overwrite.
        for name, value in sorted(zip(axes, point, strict=True), key=lambda item: len(item[0])):
            candidate = with_value(candidate, name, value)
        task.check(candidate)
        leaves, structure = jax.tree.flatten(candidate)
        kind = structure, tuple(map(jax.typeof, leaves))
        if kind not in programs:
            program = jax.tree.map(
                lambda x: x if isinstance(x, jax.Array) else jax.device_put(x),
                task.program(candidate),
            )
            programs[kind] = program, run.lower(program, candidate).compile()
        candidates.append((candidate, *programs[kind]))

    if not mesh_of(task.rows.values).empty:
        threads = 1  # every device must meet the collectives in the same order
    elif threads is None:
        threads = thread_count([compiled for _, compiled in programs.values()])
    calls = [partial(compiled, program, candidate) for candidate, program, compiled in candidates]
    results = in_threads(calls, check_count(threads, "threads"))

    losses = np.array([result.loss for result in results])
    if failed := [result for result in results if np.isnan(result.loss)]:
        cause = failed[0].info.message if np.asarray(failed[0].info.code) else "The metric is NaN."
        message = f"{len(failed)} of the {len(results)} points of the grid failed. {cause}"
        if len(failed) == len(results):
            raise NumericalError(message)
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    best = int(np.nanargmin(losses))
    table = jax.device_put(losses.reshape([len(values) for values in axes.values()]))
    return GridSearch(candidates[best][0], results[best].loss, table, results[best].info)


def _axes(grid: Mapping[str, Any]) -> dict[str, list[Any]]:
    if not isinstance(grid, Mapping) or not grid:
        raise ValueError(f"grid must be a dict from names to lists of values, not {grid!r}.")
    for name, values in grid.items():
        if isinstance(values, str) or not np.iterable(values) or not len(values):  # pyright: ignore
            raise ValueError(f"grid[{name!r}] must be a list of values, not {values!r}.")
    return {name: list(values) for name, values in grid.items()}


def with_value(model: Any, name: str, value: Any) -> Any:
    """`model` with a new value at a dotted name."""

    def by_fields(node: Any, path: list[str]) -> Any:
        if not isinstance(node, Module) or path[0] not in node.__dataclass_fields__:
            return None
        if len(path) == 1:
            return node.replace(**{path[0]: value})
        child = by_fields(getattr(node, path[0]), path[1:])
        return None if child is None else node.replace(**{path[0]: child})

    if (changed := by_fields(model, name.split("."))) is not None:
        return changed
    # The parts of a sum or a network have names too, but are no fields.
    theta, rebuild = unconstrain(model)
    if name not in theta:
        raise ValueError(f"The model has no {name!r}. Its parameters are {list(theta)}.")
    values = zip(filter(None, rebuild.slots), rebuild.trained(model), strict=True)
    return rebuild.with_trained(
        [as_parameter(name, value, slot[1]) if slot[0] == name else old for slot, old in values]
    )
