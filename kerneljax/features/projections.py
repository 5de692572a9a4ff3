"""Products with random matrices whose rows are each standard normal."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kerneljax.core.arrays import float_dtype
from kerneljax.core.fields import data
from kerneljax.core.module import Module
from kerneljax.linalg.products import dot, inner
from kerneljax.linalg.random import normal
from kerneljax.linalg.special import hadamard

# The largest Hadamard matrix that is multiplied by as it is.
_RADIX = 64


class Dense(Module):
    """A stored `(n, d)` matrix."""

    matrix: Array = data()

    @classmethod
    def independent(cls, key: Array, n: int, d: int) -> "Dense":
        return cls(normal(key, n, d))

    @classmethod
    def orthogonal(cls, key: Array, n: int, d: int) -> "Dense":
        """Blocks of d rows at right angles, which cover the directions more evenly."""
        direction_key, length_key = jax.random.split(key)
        width = min(n, d)
        Q, R = jnp.linalg.qr(normal(direction_key, math.ceil(n / width), d, width))
        # Without the signs of R, the directions would not be uniform.
        directions = (Q * jnp.sign(jnp.diagonal(R, axis1=1, axis2=2))[:, None]).mT
        return cls(directions.reshape(-1, d)[:n] * _lengths(length_key, n, d)[:, None])

    def __call__(self, X: Array) -> Array:
        return inner(X, self.matrix)


class Fastfood(Module):
    """Blocks `S H G P H B` of diagonal, Hadamard and permutation matrices.

    They hold O(n) numbers in place of n d, and multiply a point in O(n log d).
    """

    signs: Array = data()
    order: Array = data()  # floats, because integer leaves would break `jax.grad`
    normals: Array = data()
    lengths: Array = data()

    @classmethod
    def draw(cls, key: Array, n: int, d: int) -> "Fastfood":
        side = 1 << (d - 1).bit_length()
        shape, keys = (math.ceil(n / side), side), jax.random.split(key, 4)
        signs, normals = jnp.sign(normal(keys[0], *shape)), normal(keys[1], *shape)
        order = jnp.argsort(normal(keys[2], *shape), axis=1).astype(float_dtype())
        # Each row of H G P H B has length sqrt(side) |G|.
        normals /= math.sqrt(side) * jnp.linalg.norm(normals, axis=1, keepdims=True)
        return cls(signs, order, normals, _lengths(keys[3], n, side))

    def __call__(self, X: Array) -> Array:
        blocks, side = self.signs.shape
        X = jnp.pad(X, ((0, 0), (0, side - X.shape[1])))
        order = (self.order.astype(int) + side * jnp.arange(blocks)[:, None]).ravel()
        mixed = _hadamard(X[:, None] * self.signs).reshape(len(X), -1)[:, order]
        mixed = _hadamard(mixed.reshape(len(X), blocks, side) * self.normals)
        return mixed.reshape(len(X), -1)[:, : len(self.lengths)] * self.lengths


METHODS = {"plain": Dense.independent, "orthogonal": Dense.orthogonal, "fastfood": Fastfood.draw}


def _lengths(key: Array, n: int, d: int) -> Array:
    """Those of n standard normal vectors in d dimensions."""
    if d <= _RADIX:
        return jnp.linalg.norm(normal(key, n, d), axis=1)
    return jnp.sqrt(jax.random.chisquare(key, d, (n,), "float32")).astype(float_dtype())


def _hadamard(X: Array) -> Array:
    """The transform of the last axis, as a Kronecker product of small ones."""
    side = X.shape[-1]
    H = jnp.asarray(hadamard(min(side, _RADIX)), X.dtype)
    if side <= _RADIX:
        return dot(X, H)
    return _hadamard(dot(X.reshape(*X.shape[:-1], -1, _RADIX), H).mT).mT.reshape(X.shape)
