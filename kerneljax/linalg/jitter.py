"""Jitter: added only when a factorisation fails, relative to the diagonal, and only here."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kerneljax.core.arrays import epsilon, float_dtype, is_single, safe_sqrt
from kerneljax.core.failure import Info, Status


def solver_ladder() -> tuple[float, ...]:
    """Enough jitter to rescue a float32 solve would change its answer, so there it gets none."""
    return (0.0,) if is_single() else (0.0, 1e-10, 1e-8)


def singular_ladder() -> tuple[float, ...]:
    """For a matrix that may well be singular: from rounding's size up to about its root."""
    least = 10 * epsilon()
    return (0.0, *(least * 4**k for k in range(20) if least * 4**k < 10 * least**0.5))


def least_jitter[T](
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


def jittered_cholesky(matrix: Array) -> tuple[Array, Info]:
    """`L L^T = matrix + jitter * I`, for a diagonal of about 1."""
    eye = jnp.eye(len(matrix), dtype=matrix.dtype)

    def attempt(jitter: Array) -> tuple[Array, Array]:
        L = jnp.linalg.cholesky(jax.lax.stop_gradient(matrix) + jitter * eye)
        ok = jnp.all(jnp.diagonal(L) ** 2 >= jnp.maximum(10 * epsilon(), jitter) / 2)
        return ok, ok

    jitter, ok = least_jitter(attempt, singular_ladder())
    jitter *= 4  # at the least that works, the inverse would magnify the rounding in the matrix
    info = (
        Info.of(jitter=jitter)
        .require(jnp.isfinite(matrix).all(), Status.NOT_FINITE)
        .require(ok, Status.NOT_POSITIVE_DEFINITE)
    )
    return jnp.linalg.cholesky(matrix + jitter * eye), info


def jittered_root(matrix: Array, scale: Array) -> tuple[Array, Info]:
    """`R`, not triangular, with `R R^T` close to a covariance `C` that may well be singular.

    With `L L^T = C + jitter * scale * I`, it is `C L^-T`. That leaves the jitter out of `R R^T`,
    where it could far exceed a posterior's variances; what it takes is restored to first order.
    """
    unit = matrix / jnp.where(scale == 0, 1, scale)
    L, info = jittered_cholesky(unit)
    jitter, eye = jnp.asarray(info.jitter), jnp.eye(len(L), dtype=L.dtype)
    root = L - jitter * jax.scipy.linalg.solve_triangular(L, eye, lower=True).T
    # That has shrunk each eigenvalue by 1 - u, for u = jitter / (eigenvalue + jitter).
    root += jitter / 2 * jax.scipy.linalg.cho_solve((L, True), root)
    variances = jnp.diagonal(unit)
    is_faithful = jnp.abs(jnp.sum(root**2, axis=1) - variances) <= 0.1 * variances + 10 * epsilon()
    return root * safe_sqrt(scale), info.require(is_faithful.all(), Status.ILL_CONDITIONED)
