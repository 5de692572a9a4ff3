"""Choosing a few rows to stand for all: the landmarks, centres or inducing points of a method."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import epsilon, float_dtype, is_traced, n_rows, take, weighted_mean
from kerneljax.core.inputs import as_rows, check_count
from kerneljax.core.mesh import on_any_mesh
from kerneljax.kernels.admission import admit
from kerneljax.kernels.base import Kernel, check_kernel_type
from kerneljax.kernels.pairs import Points
from kerneljax.linalg.gram import outer
from kerneljax.linalg.pivoted import pivoted_cholesky
from kerneljax.linalg.products import dot
from kerneljax.linalg.roots import Root, singular_root

Method = Literal["pivoted", "leverage", "uniform"]
# The most numbers in the factor from which landmarks are chosen.
_BUDGET = 2**25


@on_any_mesh
def inducing_points(
    kernel: Kernel,
    X: Any,
    n_points: int,
    *,
    key: Array | None = None,
    method: Method = "pivoted",
    mask: Any = None,
) -> PyTree:
    """`n_points` rows of `X` that explain most of the kernel matrix.

    The methods are those of `nystrom_features`. Without a key the choice is always the same.

    >>> Z = kj.inducing_points(kj.RBF(), [0, 0, 0, 0, 0, 0, 9], 2)
    >>> sorted(Z[:, 0].tolist())
    [0.0, 9.0]
    """
    check_kernel_type(kernel)
    check_method(method)
    rows, n_points = as_rows(X, mask=mask), check_count(n_points, "n_points")
    available = rows.n if rows.mask is None or is_traced(rows.mask) else int(rows.mask.sum())
    if n_points > available:
        raise ValueError(f"n_points is {n_points}, but X has only {available} rows to choose from.")
    return choose(admit(kernel, rows), rows.values, rows.mask, key, n_points, method)[0]


def check_method(method: str) -> None:
    if method not in ("pivoted", "leverage", "uniform"):
        raise ValueError(f"method must be one of pivoted, leverage, uniform, not {method!r}.")


def uniform_ranks(total: Array, m: int, key: Array | None) -> tuple[Array, Array]:
    """One at random from each of m equal runs of `range(total)`, and whether there was one."""
    i = jnp.arange(m + 1)
    # Integers alone could overflow, and floats alone could not tell neighbours apart.
    edges = i * (total // m) + jnp.round(i * ((total % m) / m)).astype(int)
    chance = jax.random.uniform(jax.random.key(0) if key is None else key, (m,), "float32")
    within = jnp.minimum((chance * jnp.diff(edges)).astype(int), jnp.diff(edges) - 1)
    ranks = jnp.where(total > m, edges[:-1] + within, i[:-1] % jnp.maximum(total, 1))
    return ranks, i[:-1] < total


def uniform_rows(mask: Array, m: int, key: Array | None) -> tuple[Array, Array]:
    """`uniform_ranks` among the rows that are kept, so that masked ones change nothing."""
    ranks, is_real = uniform_ranks(jnp.sum(mask), m, key)
    return jnp.minimum(jnp.searchsorted(jnp.cumsum(mask), ranks + 1), len(mask) - 1), is_real


@jax.jit(static_argnums=(4, 5))
def choose(
    kernel: Kernel, X: PyTree, mask: Array | None, key: Array | None, m: int, method: Method
) -> tuple[PyTree, Array]:
    """m landmarks, and 1 for each, or 0 for those that are left over when the rows run out."""
    n, kernel = n_rows(X), jax.lax.stop_gradient(kernel)
    mask = jnp.ones(n, bool) if mask is None else mask
    keys = jax.random.split(jax.random.key(0) if key is None else key, 3)
    size = m if method == "uniform" else max(m, min(n, max(4 * m, _BUDGET // m)))
    rows, kept = uniform_rows(mask, size, keys[0])
    if method != "uniform":
        points = kernel.points(jax.lax.stop_gradient(take(X, rows)))
        diagonal = kernel.diagonal(points)
        sketch = pivoted_cholesky(kernel.strict_tile, points, diagonal, kept, m, keys[1])
        order = sketch.pivots
        if method == "leverage":
            scores = jnp.log(_leverages(sketch.factor, sketch.residual, diagonal, kept) + 1e-30)
            scores += jax.random.gumbel(keys[2], (size,), "float32")
            order = jax.lax.top_k(jnp.where(kept, scores, -jnp.inf), m)[1]
        rows, kept = rows[order], jnp.arange(m) < jnp.sum(kept)
    return take(X, rows), kept.astype(float_dtype())


def _leverages(factor: Array, residual: Array, diagonal: Array, kept: Array) -> Array:
    """The diagonal of `K (K + ridge)^-1`, estimated from a rank-m sketch of `K`.

    The ridge is what the sketch leaves over, per landmark, so that the scores add up to about m.
    """
    m, floor = len(factor), 100 * epsilon() * weighted_mean(diagonal, kept) * jnp.sum(kept)
    ridge = jnp.maximum(jnp.sum(residual) / m, floor) + jnp.finfo(factor.dtype).tiny
    W = singular_root(outer(factor, jnp.ones_like(residual)) / ridge + jnp.eye(m)).inverse
    return (jnp.sum(dot(W, factor) ** 2, axis=0) + residual) / ridge


def landmark_root(
    kernel: Kernel, landmarks: Points, kept: Array | None = None, shift: Array | None = None
) -> Root:
    """The factor of the landmarks' kernel matrix, plus any `shift` on its diagonal.

    It ignores the landmarks that are not kept.
    """
    K = kernel.strict_tile(landmarks, landmarks, same=True)
    K = K if shift is None else K + shift * jnp.eye(len(K))
    if kept is None:
        return singular_root(K)
    is_kept = kept > 0
    spare = jnp.eye(len(K)) * weighted_mean(jnp.diagonal(K), is_kept)
    root = singular_root(jnp.where(is_kept[:, None] & is_kept, K, spare))
    return root._replace(inverse=root.inverse * is_kept, factor=root.factor * is_kept)
