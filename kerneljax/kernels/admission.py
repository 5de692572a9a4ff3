"""The last step before compiled code: fitting a kernel to the checked inputs that it will see."""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import USE_X64, is_traced, safe_divide, safe_sqrt, take
from kerneljax.core.failure import NumericalError
from kerneljax.core.functions import capture
from kerneljax.core.inputs import Rows
from kerneljax.core.mesh import on_host

_SAMPLE = 64
_MAGNIFICATIONS = (2.0, 16.0, 128.0, 512.0)


def admit[K](kernel: K, *inputs: Rows) -> K:
    """Capture the kernel's closures, and refuse inputs that lost what it can see in the cast."""

    def use(kernel: Any) -> None:
        points = [kernel.points(take(rows.values, slice(1))) for rows in inputs]
        for a in points:
            for b in points:
                kernel.diagonal(a, b)

    kernel = capture(kernel, use)
    is_picky = lambda node: getattr(node, "checks_inputs", False)  # noqa: E731
    for rows in inputs:
        if any(map(is_picky, jax.tree.leaves(kernel, is_leaf=is_picky))):
            # Outside compiled code, `prepare` can see the values.
            cast(Any, kernel).points(rows.values)
        if rows.rounding is not None and not is_traced((kernel, rows.values)):
            _check_cast(kernel, rows, rows.rounding)
    return kernel


def _check_cast(kernel: Any, rows: Rows, rounding: list[np.ndarray | None]) -> None:
    sizes = [np.abs(error).reshape(rows.n, -1) for error in rounding if error is not None]
    errors = np.concatenate(sizes, axis=1)
    badness = np.sum(errors / np.maximum(errors.max(axis=0), 1e-30), axis=1)
    worst = np.resize(np.argsort(-badness)[:_SAMPLE], _SAMPLE)
    sample = jax.tree.map(lambda leaf: on_host(leaf)[worst], rows.values)
    change = _sensitivity(kernel, sample, take(rounding, worst))
    if not is_traced(change) and change > 1e-3:
        raise NumericalError(
            f"The cast to float32 moves {rows.name} by up to {errors.max():.3g}, which this kernel "
            f"can see. Subtract an offset from {rows.name}. {USE_X64}"
        )


@jax.jit
def _sensitivity(kernel: Any, X: PyTree, rounding: list[Array | None]) -> Array:
    """How far rounding moves a correlation.

    The rounding itself cannot be added in float32, so this takes the slope to multiples of it.
    """
    leaves, structure = jax.tree.flatten(X)
    a = kernel.points(X)

    def slope(factor: Array) -> Array:
        moved = [x if e is None else x + factor * e for x, e in zip(leaves, rounding, strict=True)]
        b = kernel.points(jax.tree.unflatten(structure, moved))
        norm = safe_sqrt(kernel.diagonal(a)) * safe_sqrt(kernel.diagonal(b))
        return jnp.nanmax(safe_divide(norm - kernel.diagonal(a, b), norm)) / factor

    return jnp.nanmax(jax.vmap(slope)(jnp.array(_MAGNIFICATIONS)))
