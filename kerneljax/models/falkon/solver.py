"""The solver, and its fit to rows that are on the device."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import is_single, safe_divide, take
from kerneljax.core.failure import TRUSTED_ERROR, Info
from kerneljax.core.fields import static
from kerneljax.core.inputs import check_count, check_tolerance
from kerneljax.features.landmarks import uniform_rows
from kerneljax.linalg import cg
from kerneljax.linalg.jitter import least_jitter
from kerneljax.linalg.products import dot
from kerneljax.linalg.solver import Inverse, Solver, System
from kerneljax.models.falkon.centres import Sample, choose_centres, sample_size
from kerneljax.models.falkon.system import (
    LARGEST_ERROR,
    Design,
    Preconditioner,
    centred,
    is_final,
    noises,
    relative,
    targets,
)


class Falkon(Solver):
    """A solver of `KernelRidge` that looks for $f$ in the span of m of the rows.

    It takes O(m^3), then O(n m) a step, and O(m^2) memory. A memory-mapped `X` is read in chunks
    at each step, so it may be larger than memory. The fit is differentiated implicitly.

    The `key` of `fit` draws the centres; without one they are always the same. They are uniform,
    but up to 1,024 that prove nearly dependent are drawn again, as by `inducing_points`.

    Attributes:
        n_centers: m, or the number of rows if that is less.
        tol: the bound on the relative residual of the preconditioned system, which is about the
            relative error of the fitted values. By default 1e-6 in float64 and 3e-3 in float32;
            where rounding allows no better, 3e-3 and about 1e-2.
        max_steps: a solve that needs more has failed.
        chunk_bytes: how much of a memory-mapped `X` is read at a time.

    >>> x = np.linspace(0, 10, 5000)
    >>> f = kj.KernelRidge(kj.RBF(), 0.1, solver=kj.Falkon(30)).fit(x, np.sin(x))
    >>> print(f"{f([2.0])[0]:.2f}", f.weights.shape)
    0.91 (30,)
    """

    n_centers: int = 1024
    tol: float | None = static(None)
    max_steps: int = 1000
    chunk_bytes: int = 2**24

    def validate(self) -> None:
        super().validate()
        check_tolerance(self.tol, "tol")
        for name in ("n_centers", "max_steps", "chunk_bytes"):
            check_count(getattr(self, name), name)

    @property
    def is_random(self) -> bool:
        return True

    def invert(self, system: System, key: Array | None) -> Inverse:
        raise TypeError("kj.Falkon is a solver of KernelRidge. For a GP, use kj.SparseGP or kj.CG.")

    def sample(self, X: PyTree, weights: Array, key: Array | None) -> Sample:
        """The rows from which the centres are chosen."""
        rows, is_real = uniform_rows(weights > 0, sample_size(self.n_centers, len(weights)), key)
        return Sample(take(X, rows), is_real.astype(weights.dtype))

    def iteration(self) -> cg.Iteration:
        tol = self.tol or (TRUSTED_ERROR if is_single() else 1e-6)
        enough = (LARGEST_ERROR if is_single() else TRUSTED_ERROR) * (self.tol is None)
        return cg.Iteration(tol, self.max_steps, jnp.asarray, _measure, enough)


def _measure(b: Array, x: Array, r: Array, _: Array) -> Array:
    return relative(r, b, x)


def solve(
    model: Any, X: PyTree, Y: Array, weights: Array, key: Array | None
) -> tuple[PyTree, Array, Array, Info]:
    """The centres, their weights and the bias of a `KernelRidge`, for rows on the device."""
    kernel, solver, total = model.kernel, model.solver, jnp.sum(weights)
    sample = solver.sample(X, weights, key)
    Z, kept = centres = choose_centres(kernel, sample, solver.n_centers, key)
    level = safe_divide(dot(weights, Y), total) * model.fit_intercept
    design = Design(kernel, Z, jnp.zeros_like(kept))
    design, rhs = centred(model, design, design.sums(X, weights, targets(Y, level), None), total)
    rows, constant = (X, weights, Y - level), jax.lax.stop_gradient
    sums = functools.partial(constant(design).sums, *constant(rows))
    problem = constant((kernel, centres, sample, total, model.penalty, design.mean))

    def attempt(noise: Array) -> tuple[tuple[Preconditioner, Array, Info], Array]:
        B = Preconditioner.of(*problem, noise)
        state = solver.iteration().run(functools.partial(B.product, sums), B.reduce(constant(rhs)))
        return (B, B.weights(state.solution), B.report(state, problem[3])), is_final(state)

    B, a, info = least_jitter(attempt, noises())[1]

    def gradient(a: Array) -> Array:
        points = kernel.points(Z)
        K = kernel.strict_tile(points, points, same=True)
        return design.sums(*rows, a, -1.0) + model.penalty * dot(K, a) + B.penalty * B.shift * a

    def solve_for_derivative(_: Any, rhs: Array) -> Array:
        state = solver.iteration().solve(
            lambda v: B.reduce(sums(B.weights(v), 0.0), v), B.reduce(rhs)
        )
        return state.info.guard(B.weights(state.solution), solver.on_failure)

    a = cg.as_root(gradient, a, solve_for_derivative)
    return Z, a, level - dot(design.mean, a), info
