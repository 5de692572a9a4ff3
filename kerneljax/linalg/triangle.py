"""The tiled Cholesky factor: computing it, solving with it and inverting it.

All the work is in products `A @ B.T` of tiles, which XLA runs faster than LAPACK runs its own
factorisation, and in loops, so that the compile time does not grow with n. The loops have no
derivatives; `cholesky.py` supplies those.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array

from kerneljax.core.arrays import as_columns, is_single
from kerneljax.core.fields import data
from kerneljax.core.module import Module
from kerneljax.core.rules import in_whole_batch
from kerneljax.linalg import packed
from kerneljax.linalg.packed import at, get, position, put
from kerneljax.linalg.platform import tuning
from kerneljax.linalg.products import dot, inner
from kerneljax.linalg.tiles import join, map_blocks, split

# Above this growth, multiplying by an inverted block loses digits unless it is refined.
_REFINE_ABOVE = 2e3
# From so many entries on the right, OpenBLAS starts threads. If the cores are busy, they take
# milliseconds over a solve of microseconds.
_THREADED_SOLVE = 1024


class Triangle(Module):
    """A lower triangular matrix `L`, as packed tiles, with the inverses of its diagonal tiles."""

    tiles: Array = data()
    inverses: Array = data()

    @property
    def side(self) -> int:
        return self.tiles.shape[-1]

    def whiten(self, B: Array) -> Array:
        """`L^-1 B` for `B` of shape `(n, t)`, differentiable in both."""
        constant = lax.stop_gradient(self)
        solution = lax.custom_linear_solve(
            lambda v: packed.lower_matvec(self.tiles, v),
            split(as_columns(B), self.side, zeros=True),
            solve=lambda _, v: constant.forward(v),
            transpose_solve=lambda _, v: constant.backward(v),
        )
        return join(solution, len(B))

    def _is_direct(self, B: Array) -> bool:
        """A few solves with one tile go to BLAS, so that XLA can leave out its inverse."""
        return len(B) == 1 and B.size < _THREADED_SOLVE and tuning().is_cpu

    @jax.jit
    def forward(self, B: Array) -> Array:
        """`L^-1 B`, for `B` split into tiles."""
        if self._is_direct(B):
            return solve_triangular(self.tiles[0], B[0], lower=True)[None]

        def substitute(i: Array, Z: Array) -> Array:
            rest = _loop(0, i, lambda k, R: R - dot(get(self.tiles, i, k), at(Z, k)), at(Z, i))
            L, D = get(self.tiles, i, i), at(self.inverses, i)
            first = dot(D, rest)
            refined = lambda: first + dot(D, rest - dot(L, first))  # noqa: E731
            return put(Z, i, _refined_if_needed(L, D, first, refined))

        return _loop(0, len(B), substitute, B)

    @jax.jit
    def backward(self, B: Array) -> Array:
        """`L^-T B`. It works on the transpose of `B`, so that no tile needs transposing."""
        if self._is_direct(B):
            return solve_triangular(self.tiles[0], B[0], lower=True, trans="T")[None]
        T = len(B)

        def substitute(step: Array, Z: Array) -> Array:
            i = T - 1 - step
            rest = _loop(i + 1, T, lambda k, R: R - dot(at(Z, k), get(self.tiles, k, i)), at(Z, i))
            L, D = get(self.tiles, i, i), at(self.inverses, i)
            first = dot(rest, D)
            refined = lambda: first + dot(rest - dot(first, L), D)  # noqa: E731
            return put(Z, i, _refined_if_needed(L, D, first, refined))

        return _loop(0, T, substitute, B.mT).mT

    @jax.jit
    def inverse_transposed(self) -> Array:
        """The tiles of `L^-1`, each transposed: n^3 / 3 flops."""
        eye = jnp.eye(self.side, dtype=self.tiles.dtype)

        def invert(i: Array, j: Array, U: Array) -> Array:
            # In this order, the tiles still to be read as L have not yet been overwritten.
            total = _loop(j, i, lambda k, S: S - inner(get(U, k, j), get(U, i, k)), eye * (i == j))
            return put(U, position(i, j), inner(total, at(self.inverses, i)))

        return _each_tile(invert, self.tiles)

    @jax.jit
    def inverse_of_product(self) -> Array:
        """The lower tiles of `(L L^T)^-1`: 2 n^3 / 3 flops."""
        T, zero = len(self.inverses), jnp.zeros_like(self.inverses[0])

        def multiply(i: Array, j: Array, U: Array) -> Array:
            total = _loop(i, T, lambda k, S: S + inner(get(U, k, i), get(U, k, j)), zero)
            return put(U, position(i, j), total)

        return _each_tile(multiply, self.inverse_transposed())


def _loop(start: Any, stop: Any, body: Callable[[Any, Any], Any], state: Any) -> Any:
    """`fori_loop`, without the loop if there is at most one trip: one tile compiles quickly."""
    if isinstance(start, int) and isinstance(stop, int) and stop - start <= 1:
        return body(start, state) if stop > start else state
    return lax.fori_loop(start, stop, body, state)


def _each_tile(body: Callable[[Any, Any, Array], Array], tiles: Array) -> Array:
    """Update the tiles one by one, in the order in which they are stored."""
    return _loop(
        0, packed.count(tiles), lambda i, U: _loop(0, i + 1, lambda j, U: body(i, j, U), U), tiles
    )


@jax.jit
def factorize(tiles: Array) -> Triangle:
    """The Cholesky factor of a packed matrix, in place: n^3 / 3 flops. NaN if there is none."""
    T, side = packed.count(tiles), tiles.shape[1]

    def column(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        tiles, inverses = state

        def reduced(tiles: Array, i: Array) -> Array:
            update = lambda k, C: C - inner(get(tiles, i, k), get(tiles, j, k))  # noqa: E731
            return _loop(0, j, update, get(tiles, i, j))

        corner = reduced(tiles, j)
        L, D = _factorize_tile(corner, alone=T == 1)
        is_tame = _is_tame(jnp.diagonal(corner), D, _REFINE_ABOVE)

        def below(i: Array, tiles: Array) -> Array:
            C = reduced(tiles, i)
            X = inner(C, D)
            X = lax.cond(is_tame, lambda: X, lambda: _refine(X, C, L, D))
            return put(tiles, position(i, j), X)

        tiles = put(tiles, position(j, j), L)
        return _loop(j + 1, T, below, tiles), put(inverses, j, D)

    inverses = jnp.zeros_like(tiles, shape=(T, side, side))
    return Triangle(*_loop(0, T, column, (tiles, inverses)))


def _is_tame(diagonal: Array, D: Array, limit: float) -> Array:
    """Whether `L L^T`, with this diagonal and `D = L^-1`, magnifies rounding by under `limit`."""
    return in_whole_batch(jnp.max(diagonal * jnp.sum(D * D, axis=0)) <= limit)


def _refined_if_needed(L: Array, D: Array, first: Array, refined: Callable[[], Array]) -> Array:
    """Refining a solve triples its cost. For a few vectors, that is less than a test costs."""
    if first.size < 16 * len(L):
        return refined()
    # In float32, predictive variances need the last digits.
    limit = _REFINE_ABOVE / (50 if is_single() else 1)
    return lax.cond(_is_tame(jnp.sum(L * L, axis=1), D, limit), lambda: first, refined)


def _refine(X: Array, C: Array, L: Array, D: Array) -> Array:
    """One step of refinement for `X L^T = C`, which makes `C D^T` as accurate as substitution."""
    return X + inner(C - inner(X, L), D)


def _factorize_tile(A: Array, alone: bool) -> tuple[Array, Array]:
    """`L` and `L^-1`. Eliminating on `A` stacked over the identity leaves `L` over `L^-T`."""
    side, width = len(A), tuning().panel
    if side <= width or (side <= tuning().whole and alone):
        return _factorize_panel(A)

    def eliminate(step: Array, M: Array) -> Array:
        start = step * width
        done = lax.dynamic_slice_in_dim(M, start, width) * (jnp.arange(side) < start)
        C = lax.dynamic_slice_in_dim(M, start, width, axis=1) - inner(M, done)
        L, D = _factorize_panel(lax.dynamic_slice_in_dim(C, start, width))
        panel = lax.dynamic_update_slice_in_dim(_refine(inner(C, D), C, L, D), L, start, axis=0)
        return lax.dynamic_update_slice_in_dim(M, panel, start, axis=1)

    stacked = jnp.concatenate([A, jnp.eye(side, dtype=A.dtype)])
    M = _loop(0, side // width, eliminate, stacked)
    return jnp.tril(M[:side]), M[side:].T


def _factorize_panel(A: Array) -> tuple[Array, Array]:
    L = lax.linalg.cholesky(A, symmetrize_input=False)
    return L, invert_tile(L)


def invert_tile(L: Array) -> Array:
    """The inverse of a small lower triangle."""
    side, eye = len(L), jnp.eye(len(L), dtype=L.dtype)
    solve = lambda rows: solve_triangular(L, rows.T, lower=True).T  # noqa: E731
    most = max((_THREADED_SOLVE - 1) // side, 1)
    return map_blocks(solve, eye, most if tuning().is_cpu else side).T
