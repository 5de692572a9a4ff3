"""Distances between all rows of two arrays, with no `(n, m, d)` array and no cancellation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kerneljax.core.arrays import is_single
from kerneljax.core.rules import in_whole_batch
from kerneljax.linalg.platform import tuning
from kerneljax.linalg.products import inner
from kerneljax.linalg.special import not_below_zero
from kerneljax.linalg.tiles import sum_rows

# Beyond this, copying the inputs to append columns costs more than it saves.
_AUGMENTED_FEATURES = 30


def difference(x: Array, y: Array) -> Array:
    """`x - y`, exactly zero for equal values.

    XLA may fuse the product that made `x` into the subtraction, unrounded. At a kink, the sign of
    that residue would decide the gradient.
    """
    return (x - y) - jax.lax.stop_gradient(jnp.where(x == y, x - y, 0))


def sum_over_features(
    term: Callable[[Array], Array], a: Array, b: Array, scale: Array, *, rough: bool = True
) -> Array:
    """`sum_k term((a[i, k] - b[j, k]) * scale[k])`, for a `term` that is zero at zero."""
    subtract = difference if rough else jnp.subtract
    scale = jnp.broadcast_to(scale, a.shape[1:])

    def some_features(features: tuple[Array, Array], scale: Array) -> Array:
        at, bt = features
        if tuning().is_cpu:
            # XLA would fuse the transpose and read `b` with a stride, which defeats SIMD.
            # A product with the identity is exact, and has to be stored.
            bt = inner(jnp.eye(len(bt), dtype=bt.dtype), bt.T) if len(bt) > 1 else bt
        # Subtracting first keeps 20000 and 20001 exactly 1 apart, whatever the scale.
        terms = [term(subtract(at[k][:, None], bt[k]) * scale[k]) for k in range(len(scale))]
        return sum(terms[1:], terms[0])

    return sum_rows(some_features, (a.T, b.T), scale, tuning().features_a_pass)


def squared_distances(
    a: Array, b: Array, scale: Array, *, rough: bool, strict: bool, same: Array | bool = False
) -> Array:
    """`|(a[i] - b[j]) * scale|^2`: by a matrix product where that is accurate, else by differences.

    The product form, `|a|^2 + |b|^2 - 2 a.b`, is off by about `eps * |a|^2`. A smooth kernel
    bears that while the centred, scaled points are short; `strict` narrows the limit for matrices
    that will be inverted. A `rough` one, with a kink at zero, needs small distances to be right
    in relative terms too; `same` says that `a` is `b`, so that the diagonal is known to be zero.
    """

    if a.shape[1] <= (tuning().rough_features if rough else tuning().direct_features):
        return sum_over_features(jnp.square, a, b, scale, rough=rough)
    known_zero = jnp.eye(len(a), len(b), dtype=bool) & same

    def by_product(u: Array, v: Array, factor: Any, otherwise: Callable[[], Array]) -> Array:
        """`factor * |u - v|^2` if the product is accurate, and else `otherwise()`."""
        u2, v2 = jnp.sum(u * u, axis=1, keepdims=True), jnp.sum(v * v, axis=1, keepdims=True)
        if rough:
            least = (1e-2 if is_single() else 1e-6) * (u2 + v2.T)
            is_accurate = jnp.all(known_zero | (u2 + v2.T - 2 * inner(u, v) >= least))
        else:
            limit = (32.0 if strict else 256.0) if is_single() else (1e3 if strict else 1e5)
            # A pair with one short point is safe: either both are short, or they are far apart.
            is_accurate = factor * jnp.minimum(u2.max(), v2.max()) <= limit
        is_accurate = in_whole_batch(jax.lax.stop_gradient(is_accurate))
        if u.shape[1] <= _AUGMENTED_FEATURES:
            # Two more columns put the norms, and their gradients, inside the one product.
            u = jnp.concatenate([u, -u2 / 2, jnp.ones_like(u2)], axis=1)
            v = jnp.concatenate([v, jnp.ones_like(v2), -v2 / 2], axis=1)
            norms = 0
        else:
            norms = jnp.where(is_accurate, u2, 0) + jnp.where(is_accurate, v2, 0).T
        fallback = jax.checkpoint(lambda: -0.5 * otherwise())  # pyright: ignore
        products = jax.lax.cond(is_accurate, lambda: inner(u, v), fallback)
        return jnp.where(is_accurate, factor, 1) * (norms - 2 * products)

    def centred() -> Array:
        centre = jax.lax.stop_gradient(b.mean(axis=0))
        by_differences = lambda: sum_over_features(jnp.square, a, b, scale, rough=rough)  # noqa: E731
        return by_product((a - centre) * scale, (b - centre) * scale, 1.0, by_differences)

    # Wide points are costly to copy, and are often short enough as they stand.
    is_wide = a.shape[1] > _AUGMENTED_FEATURES and scale.ndim == 0 and not rough
    r2 = by_product(a, b, scale**2, centred) if is_wide else centred()
    return jnp.where(known_zero, 0, r2) if rough else not_below_zero(r2)
