"""Distances between all rows of two arrays, with no `(n, m, d)` array and no cancellation."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array

from kerneljax.core.arrays import inner, is_single
from kerneljax.linalg.platform import tuning
from kerneljax.linalg.tiles import sum_rows

# The features that one fused pass over a tile handles.
_FEATURES_A_PASS = 12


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

    return sum_rows(some_features, (a.T, b.T), scale, _FEATURES_A_PASS)


def squared_distances(
    a: Array, b: Array, scale: Array, *, rough: bool, strict: bool, same: Array | bool = False
) -> Array:
    """`|(a[i] - b[j]) * scale|^2`: by a matrix product where that is accurate, else by differences.

    The product form, `|a|^2 + |b|^2 - 2 a.b`, is off by about `eps * |a|^2`. A smooth kernel
    bears that while the centred, scaled points are short; `strict` narrows the limit for matrices
    that will be inverted. A `rough` one, with a kink at zero, needs small distances to be right
    in relative terms too; `same` says that `a` is `b`, so that the diagonal is known to be zero.
    """

    def by_differences(a: Array, b: Array, scale: Array) -> Array:
        return sum_over_features(jnp.square, a, b, scale, rough=rough)

    if a.shape[1] <= (tuning().rough_features if rough else tuning().direct_features):
        return by_differences(a, b, scale)

    def centred(a: Array, b: Array, scale: Array) -> tuple[Array, Array, Array, Array]:
        centre = jax.lax.stop_gradient(b.mean(axis=0))
        a, b = (a - centre) * scale, (b - centre) * scale
        return a, b, jnp.sum(a * a, axis=1, keepdims=True), jnp.sum(b * b, axis=1, keepdims=True)

    def by_product(a: Array, b: Array, scale: Array) -> Array:
        # Two more columns put the norms, and their gradients, inside the one product.
        a, b, a2, b2 = centred(a, b, scale)
        left = jnp.concatenate([a, a2, jnp.ones_like(a2)], axis=1)
        return inner(left, jnp.concatenate([-2 * b, jnp.ones_like(b2), b2], axis=1))

    constants = jax.lax.stop_gradient((a, b, scale))
    *_, a2, b2 = centred(*constants)
    known_zero = jnp.eye(len(a), len(b), dtype=bool) & same
    if rough:
        least = (1e-2 if is_single() else 1e-6) * (a2 + b2.T)
        is_accurate = jnp.all(known_zero | (by_product(*constants) >= least))
    else:
        limit = (32.0 if strict else 256.0) if is_single() else (1e3 if strict else 1e5)
        # A pair with one short point is safe: either both are short, or they are far apart.
        is_accurate = jnp.minimum(a2.max(), b2.max()) <= limit
    fallback = jax.checkpoint(by_differences)  # pyright: ignore
    r2 = jax.lax.cond(_in_whole_batch(is_accurate), by_product, fallback, a, b, scale)
    return jnp.where(known_zero, 0, r2) if rough else _not_below_zero(r2)


@custom_vmap
def _in_whole_batch(condition: Array) -> Array:
    """One decision for all members under `vmap`, where `cond` would else run both branches."""
    return condition


@_in_whole_batch.def_vmap
def _(_size: int, _batched: list[bool], condition: Array) -> tuple[Array, bool]:
    return _in_whole_batch(condition.all()), False


@jax.custom_jvp
def _not_below_zero(r2: Array) -> Array:
    return jnp.maximum(r2, 0)


# Only rounding is cut off, so the derivatives are those of the distance.
_not_below_zero.defjvps(lambda tangent, _value, _r2: tangent)
