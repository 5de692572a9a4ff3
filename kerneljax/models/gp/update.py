"""Conditioning an exact posterior on further points, without factorising again."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import as_columns, is_traced, padded, take, weighted_mean
from kerneljax.core.encoded import concatenate_rows
from kerneljax.core.failure import TRUSTED_ERROR, Status
from kerneljax.core.inputs import as_values, as_weights
from kerneljax.linalg import bordered, packed
from kerneljax.linalg.cholesky import judge_solution, pivot_error
from kerneljax.linalg.jitter import solver_ladder
from kerneljax.linalg.products import dot
from kerneljax.linalg.tiles import join, split
from kerneljax.models.gp.mean import mean_at


def update(post: Any, X: Any, y: Any, noise_variance: Any, mask: Any, grow: bool) -> Any:
    """`CholeskyPosterior.update`."""
    if post.whole is not None:
        raise TypeError("A component cannot be updated. Update the whole posterior first.")
    rows, weights = post.expansion.accept(X, mask), post.expansion.weights
    y = as_values(y, "y", rows)
    if as_columns(y).shape[1] != as_columns(weights).shape[1]:
        raise ValueError(f"y has shape {y.shape} but the fitted y has shape {weights.shape}.")
    noise = None
    if noise_variance is not None:
        each = noise_variance if np.ndim(noise_variance) else jnp.full(rows.n, noise_variance)
        noise = as_weights(each, "noise_variance", rows)
    elif post.noise_variance.ndim:
        raise ValueError("The fitted points each have a noise_variance. Pass that of the new ones.")
    if not grow and not is_traced((post.kept, rows.mask)):
        room = len(post.kept) - np.flatnonzero(np.r_[1, post.kept])[-1]
        if (needed := rows.n if rows.mask is None else int(rows.mask.sum())) > room:
            raise ValueError(
                f"With grow=False the {needed} new rows replace masked ones after the last that "
                f"is kept, but there are {room} of those."
            )
    new = _update(post, rows.values, as_columns(y), noise, rows.mask, grow)
    return new.info.deliver(new, post.on_failure)


@jax.jit(static_argnames="grow")
def _update(
    post: Any, X: PyTree, y: Array, noise: Array | None, mask: Array | None, grow: bool
) -> Any:
    f, kernel, (m, n) = post.expansion, post.kernel, (len(y), len(post.kept))
    size, mask = n + m * grow, jnp.ones(m, bool) if mask is None else mask
    # New rows go after the last one that is kept, from where on the factor is the identity.
    end = jnp.max(jnp.where(post.kept != 0, jnp.arange(n) + 1, 0))
    places = jnp.where(mask, end + jnp.cumsum(mask) - 1, size)

    def placed(old: Array, new: Array) -> Array:
        return old.at[places].set(new, mode="drop")

    both = concatenate_rows([f.X, X])
    inputs = jax.tree.map(lambda leaf: placed(leaf[:size], leaf[n:]), both)
    # Masked rows must repeat a kept one, as they do after `condition`.
    is_kept = placed(padded(post.kept != 0, size, zeros=True), mask)
    inputs = take(inputs, jnp.where(is_kept, jnp.arange(size), jnp.argmax(is_kept)))
    noises = post.noise_variance
    if noise is not None:
        noises = placed(padded(jnp.broadcast_to(noises, (n,)), size), noise)
    points = kernel.points(inputs)
    variances = kernel.diagonal(points)
    scales = jnp.where(is_kept, variances + noises, 1)
    jitters = jnp.maximum(jnp.asarray(solver_ladder(), y.dtype), post.info.jitter)
    shifts = jitters * weighted_mean(variances, is_kept)

    def add(state: tuple, new: tuple) -> tuple[tuple, tuple]:
        (factor, weights), (j, residual) = state, new
        at = jnp.minimum(j, size - 1)
        is_earlier = is_kept & (jnp.arange(size) < j)
        column = is_earlier[:, None] * kernel.strict_tile(points, take(points, at[None]))
        row, transposed = jax.vjp(factor.whiten, column)
        squares = jnp.where(j < size, scales[at] + shifts - jnp.sum(row**2), 1)
        errors = jax.vmap(pivot_error, (None, 0))(scales[at], jnp.sqrt(squares))
        rung = jnp.argmax(errors <= TRUSTED_ERROR)
        unit, surprise = jnp.arange(size) == j, residual - dot(column[:, 0], weights)
        step = (unit[:, None] - transposed(row)[0]) * surprise / squares[rung]
        grown = bordered.with_row(factor, at, row[:, 0] + unit * jnp.sqrt(squares[rung]))
        state = jax.tree.map(lambda a, b: jnp.where(j < size, a, b), (grown, weights + step), state)
        # Jitter on this row alone would side with the earlier rows where it contradicts them.
        contradicts = (rung > 0) & jnp.any(surprise**2 > 100 * squares[rung])
        is_sound = (errors[rung] <= TRUSTED_ERROR) & ~contradicts
        return state, (is_sound | (j == size), jitters[rung] * (j < size))

    start = (
        bordered.with_room_for(post.whitener, size),
        padded(as_columns(f.weights), size, zeros=True),
    )
    residuals = y - as_columns(mean_at(post.mean, X, f.weights.shape[1:]))
    (factor, weights), (is_sound, jitter) = jax.lax.scan(add, start, (places, residuals))

    tiled = split(weights, factor.side, zeros=True)
    tiles = jax.lax.stop_gradient(factor.tiles)
    targets = join(packed.lower_matvec(tiles, packed.upper_matvec(tiles, tiled)), size)
    info = (
        post.info.replace(jitter=jax.lax.stop_gradient(jnp.maximum(post.info.jitter, jitter.max())))
        .require(end + mask.sum() <= size, Status.NO_ROOM)
        .require(jnp.isfinite(scales).all(), Status.NOT_FINITE)
        .require(is_sound.all(), Status.ILL_CONDITIONED)
    )
    info = judge_solution(info, scales, is_kept, targets, weights, TRUSTED_ERROR)
    weights = weights.reshape(size, *f.weights.shape[1:])
    weights, kept = info.guard((weights, is_kept.astype(y.dtype)), post.on_failure)
    expansion = f.replace(X=inputs, weights=weights, info=info)
    return post.replace(expansion=expansion, noise_variance=noises, whitener=factor, kept=kept)
