"""The largest eigenpairs of a symmetric operator, by block Lanczos with thick restarts.

Each step adds the residuals of the best Ritz vectors to the basis, which is the next Lanczos block.
A block is at least as wide as the number of pairs that are wanted, so no repeated eigenvalue is
missed. A full basis restarts from its better half. Vectors are rows here, which XLA reads faster.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kerneljax.core.arrays import dot, epsilon, inner, safe_divide
from kerneljax.core.failure import Info, Status
from kerneljax.linalg import random
from kerneljax.linalg.cg import Operator, lengths

# Eigenvalues that differ by less than this many times their rounding count as equal.
TIE = 4


class Ritz(NamedTuple):
    """Approximate eigenpairs, largest first, with no gradient.

    Attributes:
        vectors: columns. Those beyond the wanted ones and their ties may be zero.
        rounding: the error to expect in an eigenvalue.
    """

    values: Array
    vectors: Array
    rounding: Array
    info: Info


class _State(NamedTuple):
    basis: Array  # orthonormal rows, and rows of zeros
    images: Array  # the operator applied to each
    projected: Array  # basis @ images.T
    filled: Array
    block: Array  # what is to be added next
    values: Array
    vectors: Array
    error: Array
    steps: Array


def rounding(values: Array, hidden: Array) -> Array:
    """`hidden` is the norm of whatever cancels inside the operator."""
    return 8 * epsilon() * (jnp.max(jnp.abs(values)) + hidden)


def sizes(k: int) -> tuple[int, int]:
    """The rows of a block and of the basis, for k eigenpairs."""
    width = (k + 9) // 8 * 8
    return width, width * (8 if width <= 16 else 6 if width <= 32 else 4)


def iterate(multiply: Operator, n: int, k: int, hidden: Array, tol: float, max_steps: int) -> Ritz:
    """Until the k vectors are within an angle `tol` of their subspace, or as near as can be."""
    width, size = sizes(k)
    put = jax.lax.dynamic_update_slice_in_dim

    def step(state: _State) -> _State:
        block = _orthonormal(state.block, state.basis)
        image = multiply(block.T).T
        basis = put(state.basis, block, state.filled, 0)
        images = put(state.images, image, state.filled, 0)
        rows = inner(image, basis)
        projected = put(put(state.projected, rows, state.filled, 0), rows.T, state.filled, 1)
        values, rotation = _ritz(projected, jnp.any(basis != 0, axis=1))

        best = values[:width]
        residuals = dot(rotation[:width], images)
        # Removing all of the basis, not the Ritz vector alone, removes the rounding within it too.
        residuals -= dot(inner(residuals, basis), basis)
        noise = rounding(best, hidden)
        goal = jnp.maximum(tol * (best - best[k]), noise / 2)
        is_wanted = best >= best[k - 1] - TIE * noise
        error = jnp.max(safe_divide(lengths(residuals.T), goal), where=is_wanted, initial=0)
        vectors = dot(rotation[:width], basis) * is_wanted[:, None]

        def restart() -> tuple[Array, Array, Array, Array]:
            half, spare = rotation[: size // 2], ((0, size - size // 2), (0, 0))
            kept = jnp.diag(values * (jnp.arange(size) < size // 2))
            turned = jnp.pad(dot(half, basis), spare), jnp.pad(dot(half, images), spare)
            return *turned, kept, jnp.full_like(state.filled, size // 2)

        filled = state.filled + width
        space = jax.lax.cond(filled == size, restart, lambda: (basis, images, projected, filled))
        error = jnp.where(jnp.isfinite(rows).all(), error, jnp.nan)
        return _State(*space, residuals, best, vectors, error, state.steps + 1)

    start, zero = random.normal(jax.random.key(0), width, n), jnp.zeros((), int)
    empty = jnp.zeros((size, n), start.dtype)
    space = empty, empty, jnp.zeros((size, size), start.dtype), zero
    first = _State(*space, start, start[:, 0], start, jnp.full((), jnp.inf, start.dtype), zero)
    last = jax.lax.while_loop(lambda s: (s.error > 1) & (s.steps < max_steps), step, first)
    info = (
        Info.of(last.steps, residual=tol * last.error)
        .require(~jnp.isnan(last.error), Status.NOT_FINITE)
        .require(last.error <= 1, Status.OUT_OF_STEPS)
    )
    return Ritz(last.values, last.vectors.T, rounding(last.values, hidden), info)


def _ritz(projected: Array, is_used: Array) -> tuple[Array, Array]:
    """The eigenvalues, largest first, and the eigenvectors as rows. Unused rows come last."""
    bound = jnp.max(jnp.sum(jnp.abs(projected), axis=1))
    unit = jnp.where(is_used[:, None] & is_used, safe_divide(projected, bound), 0)
    values, vectors = jnp.linalg.eigh(unit - 1.5 * jnp.diag(~is_used))
    is_real = values > -1.25
    return (bound * values * is_real)[::-1], (vectors * is_real).T[::-1]


def _orthonormal(block: Array, basis: Array) -> Array:
    """Orthonormal rows for what `block` adds to `basis`; zeros for directions lost to rounding."""

    def improve(_: int, block: Array) -> Array:
        block -= dot(inner(block, basis), basis)
        values, vectors = jnp.linalg.eigh(inner(block, block))
        scales = jnp.where(values > 100 * epsilon(), jax.lax.rsqrt(values), 0)
        return dot((vectors * scales).T, block)

    return jax.lax.fori_loop(0, 2, improve, safe_divide(block, lengths(block.T)[:, None]))
