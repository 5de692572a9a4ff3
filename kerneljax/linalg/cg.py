"""Preconditioned conjugate gradients on many right-hand sides at once.

The residual that CG updates drifts from the true one. So when it looks small enough, one more
product checks it, and the iteration restarts from there if the check fails.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from kerneljax.core.arrays import is_single, safe_divide
from kerneljax.core.failure import Info, Status

Operator = Callable[[Array], Array]
# (b, x, r, r^T P^-1 r) -> the error of each column, all for right-hand sides of unit length
Measure = Callable[[Array, Array, Array, Array], Array]

_RUNNING = -1
# Aiming a little below the tolerance lets the check pass in spite of some drift.
_MARGIN = 0.8


class State(NamedTuple):
    b: Array
    size: Array
    x: Array
    r: Array
    p: Array
    rz: Array
    active: Array
    checking: Array
    error: Array  # at the last check
    steps: Array
    status: Array
    # Each step's two coefficients for each column; zero once it has converged or been restarted.
    coefficients: Array

    @property
    def is_running(self) -> Array:
        return self.status == _RUNNING

    @property
    def query(self) -> Array:
        """What the matrix is to multiply next."""
        return jnp.where(self.checking, self.x, self.p)

    @property
    def solution(self) -> Array:
        return self.x * self.size

    @property
    def info(self) -> Info:
        error = jnp.where(self.error == jnp.inf, 1, self.error)
        return Info.of(self.steps, residual=error).require(self.status == 0, self.status)


def default_tolerance(tol: float | None) -> float:
    return tol if tol is not None else 1e-3 if is_single() else 1e-6


def lengths(B: Array) -> Array:
    """The length of each column, with no overflow or underflow in the squares."""
    largest = jnp.max(jnp.abs(B), axis=0)
    return largest * jnp.linalg.norm(safe_divide(B, largest), axis=0)


def relative_residual(b: Array, x: Array, r: Array, rz: Array) -> Array:
    return jnp.linalg.norm(r, axis=0)


class Iteration(NamedTuple):
    """The rules of a run. `solve` drives them on the device; a caller may do so from the host."""

    tol: float
    max_steps: int
    precondition: Operator = jnp.asarray
    measure: Measure = relative_residual
    enough: float = 0.0  # the error that still counts as success, if rounding bars the way to `tol`

    def solve(self, multiply: Operator, B: Array) -> State:
        """Iterate on `A X = B`, for `B` of shape `(n, t)`."""
        return self.run(lambda state: multiply(state.query), B)

    def run(self, product: Callable[[State], Array], B: Array) -> State:
        """The same, for a caller that forms `A @ state.query` with the whole state in view."""
        return jax.lax.while_loop(
            lambda state: state.is_running,
            lambda state: self.advance(state, product(state)),
            self.begin(B),
        )

    def begin(self, B: Array) -> State:
        size = lengths(B)
        b = safe_divide(B, size)
        z, active = self.precondition(b), size != 0
        return State(
            *(b, size, jnp.zeros_like(b), b, z, jnp.sum(b * z, axis=0), active),
            checking=jnp.asarray(False),
            error=jnp.where(active.any(), jnp.inf, 0).astype(b.dtype),
            steps=jnp.zeros((), int),
            status=jnp.where(active.any(), _RUNNING, 0).astype(int),
            coefficients=jnp.zeros((self.max_steps, 2, b.shape[1]), b.dtype),
        )

    def advance(self, state: State, product: Array) -> State:
        """The next state, given `A @ state.query`."""
        checking = state.checking
        moves = state.active & ~checking
        curvature = jnp.sum(state.p * product, axis=0)
        alpha = jnp.where(moves, safe_divide(state.rz, curvature), 0)
        x = state.x + alpha * state.p
        r = jnp.where(checking, state.b - product, state.r - alpha * product)
        z = self.precondition(r)
        rz = jnp.sum(r * z, axis=0)
        beta = jnp.where(moves, safe_divide(rz, state.rz), 0)

        errors = jnp.where(state.size == 0, 0, self.measure(state.b, x, r, rz))
        is_first_run = state.error == jnp.inf
        goal = self.tol * jnp.where(is_first_run, _MARGIN, _MARGIN / 4)
        active = jnp.where(checking, errors > self.tol, moves & (errors > goal))
        steps = state.steps + ~checking
        is_spent, worst = steps >= self.max_steps, errors.max()
        # A restart that gained little has met the floor that rounding sets.
        is_stuck = checking & ~(worst < 0.8 * state.error)
        endings = {
            Status.NOT_FINITE: ~jnp.isfinite(rz).all(),
            Status.ILL_CONDITIONED: jnp.any(moves & (state.rz <= 0)),
            Status.NOT_POSITIVE_DEFINITE: jnp.any(moves & (curvature <= 0)),
            Status.OK: (checking & (worst <= self.tol)) | (is_stuck & (worst <= self.enough)),
            Status.OUT_OF_STEPS: checking & is_spent,
        }
        status = jnp.where(is_stuck, Status.ILL_CONDITIONED.value, _RUNNING)
        for code, has_happened in reversed(endings.items()):
            status = jnp.where(has_happened, code.value, status)
        recorded = jnp.stack([alpha, beta]) * is_first_run
        return State(
            *(state.b, state.size, x, r, z + beta * state.p, rz, active),
            checking=~checking & (is_spent | ~active.any()),
            error=jnp.where(checking, worst, state.error),
            steps=steps,
            status=status.astype(int),
            coefficients=state.coefficients.at[state.steps].set(recorded, mode="drop"),
        )


def as_root(gradient: Operator, x: Array, solve: Callable[[Operator, Array], Array]) -> Array:
    """`x`, at which `gradient` is zero, given the derivatives that keep it so.

    `solve(multiply, b)` solves with the Jacobian of `gradient`, which must be symmetric.
    """
    return jax.lax.custom_root(
        gradient,
        x,
        lambda _, x: x,
        lambda multiply, b: jax.lax.custom_linear_solve(multiply, b, solve, symmetric=True),
    )


def log_quadrature(state: State) -> Array:
    """`e_1^T log(T) e_1` for each column, where `T` is the Lanczos matrix of its run.

    It integrates `log x = ∫ 1 / (1 + t) - 1 / (x + t) dt` by the trapezoid rule in `log t`. CG's
    coefficients are the factors of `T = L D L^T`, and those of `T + t` follow by a recurrence in
    positive terms. Unlike an eigendecomposition, this costs O(steps), so no run is cut short.
    """
    spacing = 0.75
    shifts = jnp.asarray(np.exp(np.arange(-36, 40, spacing))[:, None], state.x.dtype)

    def absorb(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (alpha, beta), (resolvent, weight, shifted) = state.coefficients[step], carry
        ratio = 1 / (1 + alpha * shifted)
        resolvent += weight * alpha * ratio
        return resolvent, weight * beta * ratio**2, shifts + beta * shifted * ratio

    zeros = jnp.zeros((len(shifts), len(state.rz)), state.x.dtype)
    resolvent = jax.lax.fori_loop(0, state.steps, absorb, (zeros, zeros + 1, zeros + shifts))[0]
    return spacing * jnp.sum(shifts * (1 / (1 + shifts) - resolvent), axis=0)
