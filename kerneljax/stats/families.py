"""The several kernels of one test, evaluated together so that they share their distances.

A family is held as a `Sum`, whose parts are never added up.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kerneljax.core.arrays import weighted_mean
from kerneljax.core.inputs import Rows, check_cast_against
from kerneljax.kernels.admission import admit
from kerneljax.kernels.algebra import Sum
from kerneljax.kernels.base import Kernel, check_kernel_type
from kerneljax.kernels.pairs import AllPairs, Points
from kerneljax.linalg.ring import tile_sums
from kerneljax.stats.sums import distinct_form

# What a test takes: one kernel, several to aggregate, or None to have them chosen.
Kernels = Kernel | list[Kernel] | None


def as_family(kernels: Any, *inputs: Rows) -> Sum | None:
    """One kernel or a list of them, admitted to the inputs. None stays None."""
    if kernels is None:
        check_choosable(*inputs)
        return None
    parts = kernels if isinstance(kernels, list | tuple) else [kernels]
    for part in parts or [kernels]:  # an empty list is no kernel either
        check_kernel_type(part)
    return admit(Sum(*parts), *inputs)


def check_choosable(*inputs: Rows) -> None:
    """Raise unless a kernel can be chosen from these inputs."""
    for rows in inputs:
        if not isinstance(rows.values, jax.Array):
            raise TypeError(f"A kernel can only be chosen for an array. Pass one for {rows.name}.")
        check_cast_against(rows)


def family_tiles(family: Sum, a: Points, b: Points, same: Any = False) -> list[Array]:
    """The tile of each kernel."""
    pairs = AllPairs(a, b, family.needs(), same=same)
    return [kernel.evaluate(pairs.part(i)) for i, kernel in enumerate(family.parts)]


def family_diagonals(family: Sum, points: Points, weights: Array) -> Array:
    """The mean of `k(x, x)` for each kernel."""
    parts = zip(family.parts, points.prepared, strict=True)
    diagonals = [kernel.diagonal(Points(points.inputs, own)) for kernel, own in parts]
    return weighted_mean(jnp.stack(diagonals, axis=1), weights)


def family_magnitudes(family: Sum, shifts: Array, points: Points, kept: Array) -> Array:
    """The mean of `|k - shift|` over distinct pairs, for each kernel: what a test adds up."""
    shifted, side = jax.lax.stop_gradient(((family, shifts), (points, kept / kept.sum())))
    return tile_sums(_magnitudes, shifted, side)


def _magnitudes(
    shifted: tuple[Sum, Array], a: Points, u: Array, b: Points, v: Array, same: Any
) -> Array:
    family, shifts = shifted
    tiles = zip(family_tiles(family, a, b, same), shifts, strict=True)
    return jnp.stack([distinct_form(u, jnp.abs(K - shift), v, same) for K, shift in tiles])
