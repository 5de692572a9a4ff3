"""Inverse Cholesky factors of the m x m matrices in low-rank methods.

With `W = L^-1` at hand, whitening any number of rows is a matrix product.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from kerneljax.core.arrays import dot, epsilon, inner, is_single
from kerneljax.core.failure import Info, Status
from kerneljax.core.rules import with_its_rule
from kerneljax.linalg import packed
from kerneljax.linalg.jitter import least_jitter, singular_ladder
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
    return lax.linalg.triangular_solve(L, eye, left_side=False, lower=True)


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
    # dW = -Phi(W dA W^T) W, where Phi keeps the lower triangle and halves its diagonal.
    W = with_its_rule(as_inverse_root, *primals)
    inside = inner(dot(W, (tangents[0] + tangents[0].T) / 2), W)
    return W, -dot(inside * (jnp.tri(len(W), dtype=W.dtype) - jnp.eye(len(W)) / 2), W)
