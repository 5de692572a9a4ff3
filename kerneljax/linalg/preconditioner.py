"""The preconditioner of CG: a low-rank part of the kernel matrix, plus a diagonal."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kerneljax.core.arrays import epsilon, take, weighted_mean
from kerneljax.core.fields import data
from kerneljax.core.module import Module
from kerneljax.linalg.gram import stream
from kerneljax.linalg.pivoted import pivoted_cholesky
from kerneljax.linalg.products import dot, inner
from kerneljax.linalg.roots import left_inverse, singular_root
from kerneljax.linalg.sharding import Transposed
from kerneljax.linalg.solver import System


class Preconditioner(Module):
    """`P = F^T F + D`, inverted by Woodbury's identity. It carries no gradient.

    Attributes:
        factor: `F`, `(rank, n)`.
        diagonal: `D`, `(n,)`.
        core: `C`, with `C^T C = (I + F D^-1 F^T)^-1`.
    """

    factor: Array = data()
    diagonal: Array = data()
    core: Array = data()

    @classmethod
    def of(cls, system: System, rank: int) -> tuple["Preconditioner", Array]:
        """The preconditioner of a system without gradient, and its pivots."""
        mask = system.mask
        # The pivots change the speed but not the solution, so they need no key of the user's.
        factor, pivots, residual = pivoted_cholesky(
            system.tile, system.points, system.kernel_diagonal, mask, rank, jax.random.key(0)
        )
        # Adding the mean of what is left puts the eigenvalues that F deflates among the others.
        # The floor keeps the subtraction in Woodbury's identity positive.
        floor = 10 * epsilon() * jnp.sum(system.kernel_diagonal, where=mask)
        diagonal = jnp.maximum(system.noise + weighted_mean(residual, mask), floor)
        diagonal = jnp.where(mask & (diagonal != 0), diagonal, 1)

        def term(rows: tuple[Array, Transposed], counts: Array) -> Array:
            diagonal, (F,) = rows
            return inner(F * (counts / diagonal), F)

        gram = stream(term, (diagonal, Transposed(factor)))
        # A unit diagonal, so that any jitter is small beside every entry.
        unit = jax.lax.rsqrt(1 + jnp.diagonal(gram))
        core = singular_root((jnp.eye(rank) + gram) * unit * unit[:, None]).inverse * unit
        return cls(factor, diagonal, core), pivots

    def __call__(self, R: Array) -> Array:
        """`P^-1 R`."""
        scaled = R.T / self.diagonal
        inside = dot(inner(inner(scaled, self.factor), self.core), self.core)
        return (scaled - dot(inside, self.factor) / self.diagonal).T

    @property
    def log_det(self) -> Array:
        return jnp.sum(jnp.log(self.diagonal)) - 2 * jnp.sum(jnp.log(jnp.diagonal(self.core)))

    def probes(self, key: Array, count: int, mask: Array) -> Array:
        """`(n, count)` random vectors with covariance `P` on the rows that are kept."""
        rank, n = self.factor.shape
        low, full = (
            jnp.where(jax.random.bits(key, (size, count), "uint32") & 1, 1.0, -1.0)
            for key, size in zip(jax.random.split(key), (rank, n), strict=True)
        )
        full = full[jnp.cumsum(mask) - 1]  # so that masked rows do not shift the others' signs
        return dot(low.T, self.factor).T + (mask * jnp.sqrt(self.diagonal))[:, None] * full

    def control(self, system: System, pivots: Array, V: Array) -> Array:
        """A number whose derivative is `tr(P^-1 dP) - mean_v v^T dP v`, for `V = P^-1 probes`.

        That is zero on average, and where `P` is close to `A` it cancels the error of the same
        probes' estimate of `tr(A^-1 dA)`. With the pivots held, `F^T F = K_xz K_zz^-1 K_zx`.
        """
        corner = jnp.tril(self.factor[:, pivots].T)
        is_used, eye = jnp.diagonal(corner) > 0, jnp.eye(len(corner), dtype=corner.dtype)
        corner = jnp.where(is_used[:, None] & is_used, corner, eye)
        W = left_inverse(corner) * is_used
        tile, core, landmarks = system.tile, self.core, take(system.points, pivots)
        exact, sampled = dot(core, W).T, dot(W.T, dot(self.factor, V)) / V.shape[1]

        def term(rows: tuple, counts: Array) -> tuple[Array, Array]:
            v, points, noise, diagonal, mask, (F,) = rows
            CF, counts = dot(core, F) / diagonal, counts * mask
            H = (dot(exact, CF) - inner(sampled, v)) * counts
            own = 1 / diagonal - jnp.sum(CF**2, axis=0) - jnp.mean(v**2, axis=1)
            value = 2 * jnp.sum(H * tile(landmarks, points)) + jnp.sum(counts * own * noise)
            return value, inner(H, F)

        rows = V, system.points, system.noise, self.diagonal, system.mask, Transposed(self.factor)
        value, HF = stream(term, rows)
        return value - jnp.sum(dot(HF, W) * tile(landmarks, landmarks, same=True))
