"""Matrix products at full precision: accelerators round to TF32 or bfloat16 by default."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from kerneljax.linalg.platform import tuning


def dot(a: ArrayLike, b: ArrayLike) -> Array:
    """`a @ b`."""
    a, b = jnp.asarray(a), jnp.asarray(b)
    if _is_slow_with_one_vector(a) and b.shape[1:] in ((), (1,)):
        two = jnp.pad(b.reshape(-1, 1), ((0, 0), (0, 1)))
        return _matmul(a, two)[:, 0].reshape(len(a), *b.shape[1:])
    # From the left, a matrix of many rows is quick as it is.
    if _is_slow_with_one_vector(b) and a.shape[:-1] in ((), (1,)) and len(b) < 1024:
        two = jnp.pad(a.reshape(1, -1), ((0, 1), (0, 0)))
        return _matmul(two, b)[0].reshape(*a.shape[:-1], b.shape[1])
    return _matmul(a, b)


def inner(a: Array, b: Array) -> Array:
    """`a @ b.T`, with no transpose formed."""
    if len(b) == 1:
        return dot(a, b.T)
    return dot(b, a.T).T if len(a) == 1 else jnp.einsum("ik,jk->ij", a, b, precision="highest")


def _matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision="highest")


def _is_slow_with_one_vector(matrix: Array) -> bool:
    """On a CPU, XLA takes up to ten times as long over one vector as over it and one of zeros."""
    is_wide = matrix.ndim == 2 and len(matrix) > 1 and matrix.shape[1] >= 48
    return is_wide and matrix.size >= 3000 and tuning().is_cpu
