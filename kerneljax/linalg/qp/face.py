"""Finishing a working set that is too ill-conditioned for gradient or pair steps.

Those crawl along directions in which the kernel is flat, and leave weights inside the box that
belong on its walls. Values hardly show it, but derivatives depend on which weights are free.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from kerneljax.core.arrays import epsilon, safe_divide
from kerneljax.core.rules import repeat
from kerneljax.linalg.products import dot
from kerneljax.linalg.qp.problem import centred
from kerneljax.linalg.qp.steps import Block


def _inverse_root(block: Block, free: Array) -> tuple[Array, Array]:
    """`Z` with `Z^T Z` near the inverse of `K` on the free weights, less those lost to rounding.

    Elimination in place leaves the pivots on the diagonal and `L^-1` below it. Unlike LAPACK, it
    takes time for the free weights only, and can pass over a bad pivot.
    """
    index, ridge = jnp.arange(len(free)), 30 * epsilon() * block.sizes

    def eliminate(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        M, waiting, pivots = state
        k = jnp.argmax(waiting)
        row, waiting = M[k], waiting & (index != k)
        pivot = jnp.where(row[k] > -ridge[k] / 2, row[k] + ridge[k], jnp.inf)
        factors = waiting * row / pivot
        M = jnp.where(index == k, -factors[:, None], M - factors[:, None] * row)
        return M, waiting, jnp.where(index == k, pivot, pivots)

    state = block.K, free, jnp.full_like(ridge, jnp.inf)
    M, _, pivots = lax.while_loop(lambda s: s[1].any(), eliminate, state)
    kept, below = pivots < jnp.inf, index[:, None] > index
    return jnp.where(below & kept, M, index[:, None] == index) * lax.rsqrt(pivots)[:, None], kept


def finish_if_stuck(block: Block, x: Array, residual: Array, tol: Array) -> Array:
    """`x`, or if its gap is well over `tol`, the minimum over the weights that are free there."""
    is_stuck = block.gap(x, residual) > 2 * tol
    # Under `vmap` both branches run, so the loops must be empty for a member that is not stuck.
    free = is_stuck & (block.lower < x) & (x < block.upper)
    return lax.cond(is_stuck, lambda: _minimise(block, x, residual, free, tol), lambda: x)


def _minimise(block: Block, x: Array, residual: Array, free: Array, tol: Array) -> Array:
    """From `x`, minimise over the `free` weights; one that meets a bound stays at it.

    This is CG, preconditioned by one factorisation. Each constraint is projected out of that
    factor, in O(q^2): first the sum, and then each weight that meets a bound.
    """
    index = jnp.arange(len(x))

    def step(state: tuple) -> tuple[tuple, Array]:
        x, residual, free, Z, normal, direction, previous = state
        normal *= safe_divide(1, jnp.linalg.norm(normal))
        Z -= normal[:, None] * dot(normal, Z)
        half = dot(Z, centred(residual, free))
        energy = dot(half, half)
        direction = centred(dot(half, Z) + safe_divide(energy, previous) * direction, free)
        change = dot(block.K, direction)
        terms = [direction * residual, direction * change, direction**2 * block.sizes]
        slope, bend, length = jnp.stack(terms).sum(-1)
        best = jnp.maximum(safe_divide(slope, jnp.maximum(bend, epsilon() * length)), 0)

        wall = jnp.where(direction > 0, block.upper, block.lower)
        room = jnp.where(direction == 0, jnp.inf, jnp.maximum((wall - x) / direction, 0))
        first = jnp.argmin(room)
        is_stopped, t = room[first] < best, jnp.minimum(room[first], best)
        meets = is_stopped & (index == first)
        x, residual = jnp.where(meets, wall, x + t * direction), residual - t * change
        goes_on = is_stopped | ((t > 0) & (jnp.abs(centred(residual, free)).max() > tol / 2))
        normal, previous = is_stopped * Z[:, first], ~is_stopped * energy
        return (x, residual, free & ~meets, Z, normal, direction, previous), goes_on

    Z, free = _inverse_root(block, free)
    state = x, residual, free, Z, Z.sum(axis=1), jnp.zeros_like(x), 0 * tol
    return repeat(step, state, len(x) + 20)[0]
