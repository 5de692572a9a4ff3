"""Inverse Cholesky factors of the m x m matrices in low-rank methods.

With `W = L^-1` at hand, whitening any number of rows is a matrix product.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from kerneljax.core.arrays import epsilon, is_single
from kerneljax.core.failure import Info, Status
from kerneljax.core.rules import with_its_rule
from kerneljax.linalg import packed
from kerneljax.linalg.jitter import least_jitter, singular_ladder
from kerneljax.linalg.platform import tuning
from kerneljax.linalg.products import dot
from kerneljax.linalg.tiles import even_size
from kerneljax.linalg.triangle import factorize


class Root(NamedTuple):
    """`A + shift * I = L L^T`.

    Attributes:
        matrix: `A + shift * I`.
        inverse: `L^-1`, differentiable in `A`.
        factor: `L`, with no gradient.
        growth: `max_i A_ii (A^-1)_ii`, by which rounding is magnified. Infinite if there is no `L`.
        shift: the jitter, in the units of `A`.
    """

    matrix: Array
    inverse: Array
    factor: Array
    growth: Array
    shift: Array
    info: Info

    @property
    def log_det(self) -> Array:
        return -2 * jnp.sum(jnp.log(jnp.diagonal(self.inverse)))

    def solve(self, B: Array) -> tuple[Array, Array]:
        """`A^-1 B`, and the diagonal of `B^T A^-1 B` with the first-order error taken out."""
        X = dot(dot(self.inverse, B).T, self.inverse).T
        return X, jnp.sum(X * (2 * B - dot(self.matrix, X)), axis=0)

    def whitening(self) -> Callable[[Array], Array]:
        """`B -> L^-1 B`, with the derivative in `A` taken from the result and not from `B`.

        Through `inverse`, the rounding of a sum over the columns of `B` would be magnified.
        """
        return functools.partial(_whiten, self.inverse, _turn(self.matrix, self.inverse))


@jax.jit(static_argnames=("ladder", "error"))
def inverse_root(A: Array, ladder: tuple[float, ...], error: float) -> Root:
    """Factorise with the least jitter of `ladder` at which `eps * growth` is within `error`."""
    eye, scale = jnp.eye(len(A), dtype=A.dtype), jnp.mean(jnp.diagonal(A))
    scale = jnp.where(scale == 0, 1, scale)

    def attempt(jitter: Array) -> tuple[tuple[Array, Array, Array], Array]:
        shifted = lax.stop_gradient(A + jitter * scale * eye)
        L, W = factor_and_inverse(shifted)
        growth = jnp.max(jnp.diagonal(shifted) * jnp.sum(W * W, axis=0))
        growth = jnp.where(jnp.isfinite(growth), growth, jnp.inf)
        return (L, W, growth), epsilon() * growth <= error

    jitter, (L, W, growth) = least_jitter(attempt, ladder)
    # The quick inverse has `L W = I` to rounding, but `W L = I` only to about eps * growth.
    W = lax.cond(growth > (100 if is_single() else 1e6), left_inverse, lambda _: W, L)
    info = (
        Info.of(jitter=jitter)
        .require(jnp.isfinite(scale), Status.NOT_FINITE)
        .require(growth < jnp.inf, Status.NOT_POSITIVE_DEFINITE)
        .require(epsilon() * growth <= error, Status.ILL_CONDITIONED)
    )
    A += jitter * scale * eye
    return Root(A, as_inverse_root(A, W), L, growth, jitter * scale, info)


def singular_root(A: Array) -> Root:
    """For a matrix that may well be singular, such as a kernel's on landmarks."""
    return inverse_root(A, singular_ladder(), 0.03)


def left_inverse(L: Array) -> Array:
    """`W` with `W L = I` to rounding, which is what whitening by a product with `W` needs."""
    eye = jnp.eye(len(L), dtype=L.dtype)
    height, bands = max(tuning().tile, -(-len(L) // 4)), []
    for start in range(0, len(L), height):  # each band of rows is zero beyond its own end
        end = min(start + height, len(L))
        band = lax.linalg.triangular_solve(L[:end, :end], eye[start:end, :end], lower=True)
        bands.append(jnp.pad(band, ((0, 0), (0, len(L) - end))))
    return jnp.concatenate(bands)


def factor_and_inverse(A: Array) -> tuple[Array, Array]:
    n = len(A)
    side = packed.tile_side(n)
    if extra := -n % side:
        A = jax.scipy.linalg.block_diag(A, jnp.eye(extra, dtype=A.dtype))
    triangle = factorize(packed.from_dense(A, side))
    if n == side:
        return triangle.tiles[0], triangle.inverses[0]
    L, W = triangle.tiles, triangle.inverse_transposed().mT
    return tuple(packed.to_dense(tiles, symmetric=False)[:n, :n] for tiles in (L, W))  # pyright: ignore


@jax.custom_jvp
def as_inverse_root(A: Array, W: Array) -> Array:
    """`L^-1`, already computed, given its derivative."""
    return W


@as_inverse_root.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    W = with_its_rule(as_inverse_root, *primals)
    return W, triangular_dot(_relative_change(W, tangents[0]), W)


def _relative_change(W: Array, dA: Array) -> Array:
    """`dW W^-1 = -Phi(W dA W^T)`, where Phi keeps the lower triangle and halves its diagonal."""
    inside = triangular_dot(W, triangular_dot(W, dA, tangent=True).T, tangent=True)
    # Symmetrised last, so that in reverse mode it comes first: a triangle alone would not cancel
    # against W, and would leave rounding of the size of A^-1.
    inside = (inside + inside.T) / 2
    return inside * (jnp.eye(len(W), dtype=W.dtype) / 2 - jnp.tri(len(W), dtype=W.dtype))


@jax.custom_jvp
def _turn(A: Array, W: Array) -> Array:
    """Zero. Its tangent is `dW W^-1`, which all the blocks that `_whiten` sees can share."""
    return jnp.zeros_like(W)


@_turn.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return with_its_rule(_turn, *primals), _relative_change(primals[1], tangents[0])


@jax.custom_jvp
def _whiten(W: Array, turn: Array, B: Array) -> Array:
    return triangular_dot(W, B)


@_whiten.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (W, _, B), (_, turn, dB) = primals, tangents
    whitened = triangular_dot(W, B)
    return whitened, triangular_dot(W, dB, tangent=True) + triangular_dot(turn, whitened)


def triangular_dot(T: Array, B: Array, *, lower: bool = True, tangent: bool = False) -> Array:
    """`T @ B` for a triangular `T`, in up to 4 x 4 tiles so as to leave out most of its zeros.

    XLA is slow where the first factor is transposed, so each tile is stored the way that it is
    used: transposed if `B` is a `tangent`, for which reverse mode multiplies by `T^T`.
    """
    size = even_size(len(T), max(tuning().sum_tile // 2, -(-len(T) // 4)))
    if not (edges := list(range(size, len(T), size))):
        return dot(T, B)

    def product(tile: Array, block: Array) -> Array:
        stored = lax.optimization_barrier
        return dot(stored(tile.T).T if tangent else stored(tile), block)

    blocks, strips = jnp.split(B, edges), []
    for i, strip in enumerate(jnp.split(T, edges)):
        pairs = list(zip(jnp.split(strip, edges, axis=1), blocks, strict=True))
        strips.append(sum(product(*pair) for pair in (pairs[: i + 1] if lower else pairs[i:])))
    return jnp.concatenate(strips)
