"""Jitter: added only when a factorisation fails, relative to the diagonal, and only here."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kerneljax.core.arrays import epsilon, float_dtype, is_single, safe_sqrt
from kerneljax.core.failure import Info, Status

T = TypeVar("T")


def solver_ladder() -> tuple[float, ...]:
    """Enough jitter to rescue a float32 solve would change its answer, so there it gets none."""
    return (0.0,) if is_single() else (0.0, 1e-10, 1e-8)


def least_jitter(
    attempt: Callable[[Array], tuple[T, Array]], ladder: tuple[float, ...]
) -> tuple[Array, T]:
    """The first rung at which `attempt` succeeds, or else the last, and its result there.

    `attempt` must carry no gradient.
    """
    rungs = jnp.asarray(ladder, float_dtype())
    if len(ladder) == 1:
        return rungs[0], attempt(rungs[0])[0]
    attempt = jax.jit(attempt)  # traced once, for its shapes and for the loop
    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, rungs[0]))
    tried, (result, _) = jax.lax.while_loop(
        lambda state: ~state[1][1] & (state[0] < len(ladder)),
        lambda state: (state[0] + 1, attempt(rungs[state[0]])),
        (0, empty),
    )
    return rungs[tried - 1], result


def jittered_root(matrix: Array, scale: Array) -> tuple[Array, Info]:
    """`L` with `L L^T = matrix + jitter * scale * I`, for a matrix that may well be singular."""
    least = 10 * epsilon()
    ladder = (0.0, *(least * 4**k for k in range(20) if least * 4**k < 10 * least**0.5))
    eye = jnp.eye(len(matrix), dtype=matrix.dtype)
    unit = matrix / jnp.where(scale == 0, 1, scale)

    def attempt(jitter: Array) -> tuple[Array, Array]:
        pivots = jnp.diagonal(jnp.linalg.cholesky(jax.lax.stop_gradient(unit) + jitter * eye)) ** 2
        ok = jnp.all(pivots >= jnp.maximum(least, jitter) / 2)
        return ok, ok

    jitter, ok = least_jitter(attempt, ladder)
    info = Info.of(jitter=jitter).require(jnp.isfinite(unit).all(), Status.NOT_FINITE)
    root = jnp.linalg.cholesky(unit + jitter * eye) * safe_sqrt(scale)
    return root, info.require(ok, Status.NOT_POSITIVE_DEFINITE)
