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
    is_used: Array
    values: Array  # the eigenpairs of `projected`
    rotation: Array
    residuals: Array
    filled: Array
    error: Array  # as a multiple of the goal
    steps: Array


def rounding(values: Array, hidden: Array) -> Array:
    """`hidden` is the norm of whatever cancels inside the operator."""
    return 8 * epsilon() * (jnp.max(jnp.abs(values)) + hidden)


def sizes(k: int) -> tuple[int, int]:
    """The rows of a block and of the basis, for k eigenpairs."""
    width = (k + 8) // 8 * 8
    return width, width * (12 if width <= 8 else 8 if width <= 16 else 6 if width <= 32 else 4)


def iterate(multiply: Operator, n: int, k: int, hidden: Array, tol: float, max_steps: int) -> Ritz:
    """Until the k vectors are within an angle `tol` of their subspace, or as near as can be."""
    width, size = sizes(k)

    def is_wanted(values: Array) -> Array:
        return values[:width] >= values[k - 1] - TIE * rounding(values, hidden)

    def extend(state: _State) -> _State:
        def put(array: Array, part: Array, axis: int = 0) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(array, part, state.filled, axis)

        # The first pass magnifies rounding in the weak directions, and the second takes it out.
        block = safe_divide(state.residuals, lengths(state.residuals.T)[:, None])
        for least in (100 * epsilon(), 0.25):
            block = _orthonormal(_outside(state.basis, block), least)
        image = multiply(block.T).T
        basis, images = put(state.basis, block), put(state.images, image)
        # From the old images, whose rounding then counts as part of the operator and is worked off.
        columns, is_used = inner(images, block), put(state.is_used, jnp.any(block != 0, axis=1))
        projected = put(put(state.projected, columns, 1), columns.T)
        values, rotation = _ritz(projected, is_used)

        # Removing all of the basis, not the Ritz vector alone, removes the rounding within it too.
        residuals = _outside(basis, dot(rotation[:width], images))
        floor = rounding(values, hidden) * jnp.sqrt(1 + state.steps / 8) / 2  # restarts add to it
        goal = jnp.maximum(tol * (values[:width] - values[k]), floor)
        error = jnp.max(safe_divide(lengths(residuals.T), goal), where=is_wanted(values), initial=0)
        progress = state.filled + width, jnp.where(jnp.isfinite(columns).all(), error, jnp.nan)
        space = basis, images, projected, is_used, values, rotation, residuals
        return _State(*space, *progress, state.steps + 1)

    def goes_on(state: _State) -> Array:
        return (state.error > 1) & (state.steps < max_steps)

    def cycle(state: _State) -> _State:
        """Fill the basis, then keep the better half of its Ritz vectors."""
        state = jax.lax.while_loop(lambda s: goes_on(s) & (s.filled < size), extend, state)
        half, spare = state.rotation[: size // 2], (0, size // 2)
        return state._replace(
            basis=jnp.pad(dot(half, state.basis), (spare, (0, 0))),
            images=jnp.pad(dot(half, state.images), (spare, (0, 0))),
            projected=jnp.diag(jnp.pad(state.values[: size // 2], spare)),
            is_used=jnp.pad(jnp.any(half != 0, axis=1), spare),
            filled=jnp.full_like(state.filled, size // 2),
        )

    start, zero = random.normal(jax.random.key(0), width, n), jnp.zeros((), int)
    empty, square = jnp.zeros((size, n), start.dtype), jnp.zeros((size, size), start.dtype)
    space = empty, empty, square, jnp.zeros(size, bool), square[0], square, start
    first = _State(*space, zero, jnp.full((), jnp.inf, start.dtype), zero)
    last = jax.lax.while_loop(goes_on, cycle, first)
    info = (
        Info.of(last.steps, residual=tol * last.error)
        .require(~jnp.isnan(last.error), Status.NOT_FINITE)
        .require(last.error <= 1, Status.OUT_OF_STEPS)
    )
    vectors = last.basis[:width].T * is_wanted(last.values)
    return Ritz(last.values[:width], vectors, rounding(last.values, hidden), info)


def _ritz(projected: Array, is_used: Array) -> tuple[Array, Array]:
    """The eigenvalues, largest first, and the eigenvectors as rows. Unused rows come last."""
    bound = jnp.max(jnp.sum(jnp.abs(projected), axis=1))
    unit = jnp.where(is_used[:, None] & is_used, safe_divide(projected, bound), 0)
    values, vectors = jnp.linalg.eigh(unit - 1.5 * jnp.diag(~is_used))
    is_real = values > -1.25
    return (bound * values * is_real)[::-1], (vectors * is_real).T[::-1]


def _outside(basis: Array, block: Array) -> Array:
    return block - dot(inner(basis, block).T, basis)


def _orthonormal(block: Array, least: float) -> Array:
    """Rows for the same span. Directions whose squared length is below `least` become zeros."""
    values, vectors = jnp.linalg.eigh(inner(block, block))
    scales = jnp.where(values > least, jax.lax.rsqrt(values), 0)
    return dot((vectors * scales).T, block)
