"""The largest eigenpairs of a symmetric operator, by block Lanczos with thick restarts.

A cycle fills half the basis with Lanczos blocks, starting from the residuals of the best Ritz
vectors, and keeps the better half of the new ones. A block is wider than the number of pairs that
are wanted, so no repeated eigenvalue is missed. Vectors are rows here.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kerneljax.core.arrays import epsilon, safe_divide
from kerneljax.core.failure import Info, Status
from kerneljax.linalg import random
from kerneljax.linalg.cg import Operator, lengths
from kerneljax.linalg.products import dot, inner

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


class _Space(NamedTuple):
    basis: Array  # orthonormal rows, and rows of zeros
    images: Array  # the operator applied to each
    projected: Array  # basis @ images.T
    residuals: Array  # what is to be added next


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
    half = size // 2

    def is_wanted(values: Array) -> Array:
        return values[:width] >= values[k - 1] - TIE * rounding(values, hidden)

    def extend(i: Array, space: _Space) -> _Space:
        def put(array: Array, part: Array, axis: int = 0) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(array, part, half + i * width, axis)

        # The first pass magnifies rounding in the weak directions, and the second takes it out.
        block = safe_divide(space.residuals, lengths(space.residuals.T)[:, None])
        for least in (100 * epsilon(), 0.25):
            block = _orthonormal(_outside(space.basis, block), least)
        image = multiply(block.T).T
        basis, images = put(space.basis, block), put(space.images, image)
        # From the old images, whose rounding then counts as part of the operator and is worked off.
        columns = inner(images, block)
        projected = put(put(space.projected, columns, 1), columns.T)
        return _Space(basis, images, projected, image - dot(columns.T, basis))

    def cycle(state: tuple[_Space, Array, Array, Array]) -> tuple[_Space, Array, Array, Array]:
        basis, images, projected, _ = jax.lax.fori_loop(0, half // width, extend, state[0])
        values, rotation = _ritz(projected, jnp.any(basis != 0, axis=1))
        vectors, images = (_lengthened(dot(rotation[:half], rows)) for rows in (basis, images))
        # Removing all of the basis, not the Ritz vector alone, removes the rounding within it too.
        residuals, steps = _outside(basis, images[:width]), state[3] + half // width
        floor = rounding(values, hidden) * jnp.minimum(0.5 + steps / 32, 16)  # restarts add to it
        goal = jnp.maximum(tol * (values[:width] - values[k]), floor)
        error = jnp.max(safe_divide(lengths(residuals.T), goal), where=is_wanted(values), initial=0)
        space = _Space(vectors, images, jnp.diag(_lengthened(values[:half])), residuals)
        return space, values, jnp.where(jnp.isfinite(projected).all(), error, jnp.nan), steps

    start = random.normal(jax.random.key(0), width, n)
    empty, square = (jnp.zeros((size, m), start.dtype) for m in (n, size))
    first = (
        _Space(empty, empty, square, start),
        square[0],
        jnp.inf + square[0, 0],
        jnp.zeros((), int),
    )
    space, values, error, steps = jax.lax.while_loop(
        lambda state: (state[2] > 1) & (state[3] < max_steps), cycle, first
    )
    info = (
        Info.of(steps, residual=tol * error)
        .require(~jnp.isnan(error), Status.NOT_FINITE)
        .require(error <= 1, Status.OUT_OF_STEPS)
    )
    vectors = space.basis[:width].T * is_wanted(values)
    return Ritz(values[:width], vectors, rounding(values, hidden), info)


def _lengthened(rows: Array) -> Array:
    return jnp.concatenate([rows, jnp.zeros_like(rows)])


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
