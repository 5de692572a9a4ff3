"""The matrix-free solver, and the implicit derivatives of what it computes."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from kerneljax.core.arrays import epsilon, safe_divide
from kerneljax.core.failure import Info, Status
from kerneljax.core.fields import static
from kerneljax.core.inputs import check_count, check_tolerance
from kerneljax.core.rules import with_its_rule
from kerneljax.linalg import cg, tiles
from kerneljax.linalg.preconditioner import Preconditioner
from kerneljax.linalg.products import dot
from kerneljax.linalg.solver import Inverse, Solver, System

# The most numbers that the default preconditioner holds.
_BUDGET = 2**26


class CG(Solver):
    """Preconditioned conjugate gradients on tiles of the kernel matrix, which is never stored.

    A step takes O(n^2) time, and memory is O(n rank). Solves are differentiated implicitly. The
    log-determinant is a stochastic Lanczos estimate: it needs a `key`, and has no Hessian.

    Attributes:
        tol: the bound on `|b - A x| / |b|` for each right-hand side, checked on the true
            residual. By default 1e-3 in float32 and 1e-6 in float64.
        max_steps: a solve that needs more has failed.
        rank: that of the preconditioner, a randomly pivoted Cholesky factor. By default
            `n / 16`, from 256 to 2,048, and less where that would exceed 2^26 numbers.
        n_probes: the random vectors of the log-determinant, whose error falls as their root.
        variance_tol: the most by which a predictive variance may exceed the exact one, as a
            fraction of it. By default `50 * tol`, and at most 5%.

    >>> x = np.linspace(0, 10, 500)
    >>> post = kj.GP(kj.RBF(), 0.01, solver=kj.CG()).condition(x, np.sin(x))
    >>> print(f"{post.predict([2.0])[0]:.2f}", post.info.residual < 1e-3)
    0.91 True
    """

    tol: float | None = static(None)
    max_steps: int = 1000
    rank: int | None = static(None)
    n_probes: int = 16
    variance_tol: float | None = static(None)

    def validate(self) -> None:
        super().validate()
        check_tolerance(self.tol, "tol")
        check_tolerance(self.variance_tol, "variance_tol")
        check_count(self.max_steps, "max_steps")
        check_count(self.n_probes, "n_probes")
        if self.rank is not None:
            check_count(self.rank, "rank")

    @property
    def is_random(self) -> bool:
        return True

    def invert(self, system: System, key: Array | None) -> "Iterations":
        n = len(system.mask)
        rank = self.rank or max(16, min(max(n // 1024 * 64, 256), 2048, _BUDGET // n))
        preconditioner, pivots = Preconditioner.of(lax.stop_gradient(system), min(rank, n))
        return Iterations(system, self, preconditioner, pivots, key)


def multiply(system: System, V: Array) -> Array:
    """`A V`."""
    mask = system.mask[:, None]
    KV = tiles.matvec(system.tile, system.points, system.points, jnp.where(mask, V, 0))
    return jnp.where(mask, KV + system.noise[:, None] * V, V)


def column_products(U: Array, V: Array, *, full: bool) -> Array:
    """`U^T V`, or only its diagonal."""
    return dot(U.T, V) if full else jnp.sum(U * V, axis=0)


class Iterations(Inverse):
    """`A^-1`, as a run of CG for each use."""

    def __init__(
        self,
        system: System,
        solver: CG,
        preconditioner: Preconditioner,
        pivots: Array | None = None,
        key: Array | None = None,
    ) -> None:
        self.system, self.solver, self.pivots, self.key = system, solver, pivots, key
        self.preconditioner = lax.stop_gradient(preconditioner)
        tol = cg.default_tolerance(solver.tol)
        self.iteration = cg.Iteration(tol, solver.max_steps, self.preconditioner)
        self._multiply = functools.partial(multiply, lax.stop_gradient(system))

    def solve(self, B: Array) -> tuple[Array, Info]:
        state = self.iteration.solve(self._multiply, lax.stop_gradient(B))
        residual = lambda X: multiply(self.system, X) - B  # noqa: E731
        return cg.as_root(residual, state.solution, self._checked_solve), state.info

    def _checked_solve(self, _: Any, B: Array) -> Array:
        # A failure of the solve for a derivative can show only as NaN.
        state = self.iteration.solve(self._multiply, B)
        return state.info.guard(state.solution, self.solver.on_failure)

    def log_density(self, R: Array) -> tuple[Array, Info]:
        if self.key is None or self.pivots is None:
            raise ValueError(
                "With kj.CG the log-determinant is estimated from random probes: pass "
                "key=jax.random.key(0)."
            )
        P, t, count = self.preconditioner, R.shape[1], self.solver.n_probes
        probes, constant = P.probes(self.key, count, self.system.mask), lax.stop_gradient(R)
        state = self.iteration.solve(self._multiply, jnp.concatenate([constant, probes], axis=1))
        (a, U), V = jnp.split(state.solution, [t], axis=1), P(probes)
        # log det A = log det P + tr log(P^-1 A). The residual makes r^T A^-1 r right to 2nd order.
        log_det = P.log_det + jnp.mean(jnp.sum(probes * V, axis=0) * cg.log_quadrature(state)[t:])
        fit = jnp.sum(a * (constant + (state.r * state.size)[:, :t]))
        value = -0.5 * (fit + t * (log_det + math.log(2 * math.pi) * jnp.sum(self.system.mask)))

        # tr(A^-1 dA) is the mean of (A^-1 z)^T dA (P^-1 z) over probes z with covariance P.
        products = multiply(self.system, jnp.concatenate([a, V], axis=1))
        trace = jnp.sum(U * products[:, t:]) / count + P.control(self.system, self.pivots, V)
        surrogate = jnp.sum(a * (products[:, :t] / 2 - R)) - t * trace / 2
        return value + _slope_only(surrogate), state.info

    def explained(self, B: Array, prior: Array, *, full: bool = False) -> tuple[Array, Info]:
        """The diagonal of `B^T A^-1 B`, accurate beside `prior` less itself; or the whole matrix.

        For any `x` with residual `r`, `b^T A^-1 b = x^T (b + r) + r^T A^-1 r`. The last term is
        what a variance is too large by, and `A >= F^T F + noise` bounds it by `r^T P^-1 r`.
        """
        system, constant = lax.stop_gradient((self.system, B))
        least = jnp.maximum(system.noise, epsilon() * system.kernel_diagonal)
        slack = jnp.max(self.preconditioner.diagonal / least, where=system.mask, initial=1)
        unit_prior = safe_divide(lax.stop_gradient(prior), cg.lengths(constant) ** 2)
        tol = self.solver.variance_tol or min(0.05, 50 * self.iteration.tol)

        def excess(b: Array, x: Array, r: Array, rz: Array) -> Array:
            variance = unit_prior - jnp.sum(x * (b + r), axis=0) - slack * rz
            # No method resolves a variance below the rounding of the prior's.
            return slack * jnp.abs(rz) / jnp.maximum(variance, 10 * epsilon() * unit_prior / tol)

        # A column that is negligible beside the prior has nothing to explain.
        constant = jnp.where(unit_prior < jnp.inf, constant, constant * 0)
        state = self.iteration._replace(tol=tol, measure=excess).solve(self._multiply, constant)
        x, r = state.solution, state.r * state.size

        pairs = functools.partial(column_products, full=full)
        # The error in x is of first order in a derivative, which therefore refines it.
        refined = x + self.iteration.solve(self._multiply, r).solution
        rest = B - multiply(self.system, refined)
        # These are zero, but their product completes the second derivatives.
        change = rest - lax.stop_gradient(rest)
        residual = lambda X: multiply(self.system, X) - change  # noqa: E731
        response = cg.as_root(residual, jnp.zeros_like(x), self._checked_solve)
        surrogate = pairs(refined, rest) + pairs(B, refined) + pairs(change, response)
        value = _with_derivatives(pairs(x, r) + pairs(constant, x), surrogate)
        return value, state.info.require(jnp.isfinite(B).all(), Status.NOT_FINITE)

    def diagonal(self) -> Array:
        raise TypeError(
            "Leave-one-out results need the diagonal of the inverse, which kj.CG cannot give. "
            "Use kj.Cholesky(), or the model's loss."
        )

    def whitener(self) -> Preconditioner:
        return self.preconditioner


@jax.custom_jvp
def _with_derivatives(value: Array, surrogate: Array) -> Array:
    """`value`, with the derivatives of `surrogate`, which is computed only for their sake."""
    return value


@_with_derivatives.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    value, surrogate = primals
    return value + (surrogate - lax.stop_gradient(surrogate)), tangents[1]


@jax.custom_jvp
def _slope_only(surrogate: Array) -> Array:
    """Zero, with the first derivative of `surrogate` and no second."""
    return jnp.zeros_like(surrogate)


@_slope_only.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return _slope_only(*primals), tangents[0] * with_its_rule(_constant_one, *primals)


@jax.custom_jvp
def _constant_one(surrogate: Array) -> Array:
    return jnp.ones_like(surrogate)


@_constant_one.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    raise NotImplementedError(
        "The stochastic log-determinant of kj.CG has no second derivative. For a Hessian of the "
        "marginal likelihood, use kj.Cholesky() or kj.SparseGP."
    )
