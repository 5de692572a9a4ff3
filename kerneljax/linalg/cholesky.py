"""The dense solver, and the hand-derived derivatives of what it computes.

The factor is computed once, with no gradient. Each rule below takes the packed matrix `A` only to
receive its tangent: the matrix itself is never stored, and its tiles are recomputed one at a time
when the gradient flows back to the kernel. The rules call each other, so higher derivatives are
exact too.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from kerneljax.core.arrays import epsilon, safe_divide, take, weighted_mean
from kerneljax.core.failure import TRUSTED_ERROR, Info, Status
from kerneljax.core.fields import static
from kerneljax.core.rules import with_its_rule
from kerneljax.linalg import packed, platform
from kerneljax.linalg.jitter import least_jitter, solver_ladder
from kerneljax.linalg.products import dot
from kerneljax.linalg.solver import Inverse, Solver, System
from kerneljax.linalg.tiles import join, recomputed, split
from kerneljax.linalg.triangle import Triangle, factorize

_SCALABLE = (
    "solver=kj.CG(), which does not store the matrix, or an approximation: kj.SparseGP for a GP, "
    "solver=kj.Falkon() for ridge"
)
Reserve = Callable[[int], None]


class Cholesky(Solver):
    """Exact solves by a tiled Cholesky factorisation: O(n^3) time and O(n^2) memory.

    A problem that needs more than `max_bytes`, by default the device's memory, is refused before
    anything is allocated. So is a result whose relative error from rounding is estimated to
    exceed `tolerance`.

    >>> gp = kj.GP(kj.RBF(), solver=kj.Cholesky(max_bytes=10**6))
    >>> gp.condition(np.arange(1000), np.zeros(1000))
    Traceback (most recent call last):
    MemoryError: Cholesky needs about 4,000,000 bytes for 1,000 rows, ...
    """

    max_bytes: int | None = static(None)
    tolerance: float = static(TRUSTED_ERROR)

    def invert(self, system: System, key: Array | None) -> "Factorization":
        return Factorization(system, self)

    def reserve(self, n: int, matrices: int, instead: str = _SCALABLE) -> None:
        """Raise unless so many `(n, n)` matrices fit."""
        platform.reserve("Cholesky", n, matrices, self.max_bytes, f"Use {instead}.")


class Factorization(Inverse):
    """`A = L L^T`, with the least jitter that makes the factor trustworthy."""

    def __init__(self, system: System, solver: Cholesky) -> None:
        self.n, self.mask, self.tolerance = len(system.mask), system.mask, solver.tolerance
        self.reserve = functools.partial(solver.reserve, self.n)
        self.reserve(1)
        self.side = packed.tile_side(self.n)
        scale = weighted_mean(system.kernel_diagonal, system.mask)
        self.scales = lax.stop_gradient(
            jnp.where(self.mask, system.kernel_diagonal + system.noise, 1)
        )

        def matrix(system: System, shift: Array) -> Array:
            return lower_tiles(system._replace(noise=system.noise + shift), self.side)

        def attempt(jitter: Array) -> tuple[tuple[Triangle, Array], Array]:
            factor = factorize(matrix(lax.stop_gradient(system), jitter * lax.stop_gradient(scale)))
            error = pivot_error(self.scales, join(packed.diagonal(factor.tiles), self.n))
            return (factor, error), error <= self.tolerance

        jitter, (self.factor, error) = least_jitter(attempt, solver_ladder())
        self.matrix = matrix(system, jitter * scale)
        self.info = (
            Info.of(jitter=jitter)
            .require(jnp.isfinite(self.scales).all(), Status.NOT_FINITE)
            .require(error < jnp.inf, Status.NOT_POSITIVE_DEFINITE)
            .require(error <= self.tolerance, Status.ILL_CONDITIONED)
        )

    def solve(self, B: Array) -> tuple[Array, Info]:
        solution = join(_solve(self.matrix, self.factor, self._split(B)), self.n)
        return solution, self._judge(B, solution)

    def log_density(self, R: Array) -> tuple[Array, Info]:
        value, solution = _log_density(self.reserve, self.matrix, self.factor, self._split(R))
        constant = 0.5 * math.log(2 * math.pi) * R.shape[1] * jnp.sum(self.mask)
        return value - constant, self._judge(R, join(solution, self.n))

    def diagonal(self) -> Array:
        return join(_inverse_diagonal(self.reserve, self.matrix, self.factor), self.n)

    def whitener(self) -> Triangle:
        return differentiable_factor(self.reserve, self.matrix, self.factor)

    def _split(self, B: Array) -> Array:
        return split(B, self.side, zeros=True)

    def _judge(self, B: Array, solution: Array) -> Info:
        return judge_solution(self.info, self.scales, self.mask, B, solution, self.tolerance)


def judge_solution(
    info: Info, scales: Array, mask: Array, B: Array, solution: Array, tolerance: float
) -> Info:
    """Rounding `A` moves the fitted values by about `eps * A_ii * |solution|`."""
    B, solution = lax.stop_gradient((B, solution))
    size = jnp.max(jnp.abs(B), axis=0)  # dividing by it keeps the squares in range
    typical = jnp.sqrt(weighted_mean(safe_divide(B, size) ** 2, mask))
    shift = jnp.linalg.norm(safe_divide(scales[:, None] * solution, size), axis=0)
    return info.require(jnp.isfinite(solution).all(), Status.NOT_FINITE).require(
        jnp.all(3 * epsilon() * shift <= tolerance * typical), Status.ILL_CONDITIONED
    )


def pivot_error(diagonal: Array, pivots: Array) -> Array:
    """The relative error that rounding leaves in a factor; infinite if there is no factor."""
    return jnp.where(jnp.all(pivots > 0), epsilon() * jnp.max(diagonal / pivots**2), jnp.inf)


def solve_with(factor: Triangle, B: Array) -> Array:
    """`(L L^T)^-1 B` for `B` of shape `(n, t)`, differentiable in both."""
    whitened, transposed = jax.vjp(factor.whiten, B)
    return transposed(whitened)[0]


def differentiable_factor(reserve: Reserve, A: Array, factor: Triangle) -> Triangle:
    """The factor of `A`, already computed, given its derivative."""
    return factor.replace(tiles=_factor_tiles(reserve, A, factor))


def lower_tiles(system: System, side: int) -> Array:
    """The system's matrix, packed."""
    points = split(system.points, side)
    mask = split(system.mask, side, zeros=True)
    shift = jnp.where(mask, split(system.noise, side), 1)

    def build(index: tuple[Array, Array]) -> Array:
        i, j = index
        K = system.tile(take(points, i), take(points, j), same=i == j)
        return jnp.where(mask[i][:, None] & mask[j], K, 0) + jnp.eye(side) * ((i == j) * shift[i])

    return lax.map(recomputed(build), packed.grid(len(mask)))


def _solve(A: Array, factor: Triangle, B: Array) -> Array:
    return lax.custom_linear_solve(
        lambda v: packed.symmetric_matvec(A, v),
        B,
        solve=lambda _, v: factor.backward(factor.forward(v)),
        symmetric=True,
    )


_with_rule = functools.partial(jax.custom_jvp, nondiff_argnums=(0,))


def _again(function: Callable[..., Any], reserve: Reserve, *args: Any) -> Any:
    return with_its_rule(functools.partial(function, reserve), *args)


@_with_rule
def _log_density(_: Reserve, A: Array, factor: Triangle, R: Array) -> tuple[Array, Array]:
    """`-r^T A^-1 r / 2 - log det A / 2` over the columns of `R`, and `A^-1 R` with no gradient."""
    whitened = factor.forward(R)
    log_det = 2 * jnp.sum(jnp.log(packed.diagonal(factor.tiles)))
    return -0.5 * (jnp.sum(whitened**2) + R.shape[-1] * log_det), factor.backward(whitened)


@_log_density.defjvp
def _(reserve: Reserve, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    # The gradient in A is W = (a a^T - A^-1) / 2, with a = A^-1 r.
    (A, factor, R), (dA, _, dR) = primals, tangents
    reserve(2)
    value, solution = _again(_log_density, reserve, A, factor, R)
    a = with_its_rule(_as_solution, A, factor, R, solution)
    rows, columns = packed.grid(len(R))
    # A broadcast fuses with what follows, where a product would be stored.
    outer = (jnp.multiply if R.shape[-1] == 1 else dot)(a[rows], a[columns].mT)
    W = (
        0.5
        * packed.multiplicity(A)
        * (outer - R.shape[-1] * _again(inverse_tiles, reserve, A, factor))
    )
    return (value, solution), (jnp.sum(W * dA) - jnp.sum(a * dR), jnp.zeros_like(solution))


@_with_rule
def log_determinant(_: Reserve, A: Array, factor: Triangle) -> Array:
    """`log det A`."""
    return 2 * jnp.sum(jnp.log(packed.diagonal(factor.tiles)))


@log_determinant.defjvp
def _(reserve: Reserve, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    W = packed.multiplicity(primals[0]) * _again(inverse_tiles, reserve, *primals)
    return _again(log_determinant, reserve, *primals), jnp.sum(W * tangents[0])


@jax.custom_jvp
def _as_solution(A: Array, factor: Triangle, B: Array, solution: Array) -> Array:
    """`A^-1 B`, already computed, given its derivative."""
    return solution


@_as_solution.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (A, factor, *_), (dA, _, dB, _) = primals, tangents
    solution = with_its_rule(_as_solution, *primals)
    return solution, _solve(A, factor, dB - packed.symmetric_matvec(dA, solution))


@_with_rule
def inverse_tiles(_: Reserve, A: Array, factor: Triangle) -> Array:
    """`A^-1`, packed."""
    return factor.inverse_of_product()


@inverse_tiles.defjvp
def _(reserve: Reserve, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    reserve(5)
    inverse = _again(inverse_tiles, reserve, *primals)
    dense, dA = (packed.to_dense(tiles, symmetric=True) for tiles in (inverse, tangents[0]))
    return inverse, packed.from_dense(-dot(dot(dense, dA), dense), inverse.shape[1])


@_with_rule
def _inverse_diagonal(reserve: Reserve, A: Array, factor: Triangle) -> Array:
    reserve(2)
    squares = jnp.sum(factor.inverse_transposed() ** 2, axis=2)
    T = packed.count(A)
    return jnp.zeros_like(squares[:T]).at[packed.grid(T)[1]].add(squares)


@_inverse_diagonal.defjvp
def _(reserve: Reserve, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    reserve(4)
    inverse = _again(inverse_tiles, reserve, *primals)
    dense, dA = (packed.to_dense(tiles, symmetric=True) for tiles in (inverse, tangents[0]))
    value = packed.diagonal(inverse)
    return value, -jnp.sum(dot(dense, dA) * dense, axis=1).reshape(value.shape)


@_with_rule
def _factor_tiles(_: Reserve, A: Array, factor: Triangle) -> Array:
    return factor.tiles


@_factor_tiles.defjvp
def _(reserve: Reserve, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # dL = L Phi(L^-1 dA L^-T), where Phi keeps the lower triangle and halves its diagonal.
    tiles = _again(_factor_tiles, reserve, *primals)
    factor = primals[1].replace(tiles=tiles)
    inside = factor.whiten(factor.whiten(packed.to_dense(tangents[0], symmetric=True)).T)
    lower = jnp.tril(inside) - 0.5 * jnp.eye(len(inside)) * inside
    return tiles, packed.from_dense(
        dot(packed.to_dense(tiles, symmetric=False), lower), factor.side
    )
