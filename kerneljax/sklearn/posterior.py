"""What the GP regressor and the classifier keep of a posterior, and read from it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from kerneljax.core.failure import NumericalError, Status
from kerneljax.kernels.base import Kernel
from kerneljax.linalg import packed
from kerneljax.linalg.triangle import Triangle
from kerneljax.sklearn import buckets
from kerneljax.sklearn.base import Stored


def stored(post: Any, kernel: Kernel, shown: Any) -> Stored:
    """The posterior, with `kernel` as it was before its functions were traced: so it pickles."""
    if post.info.status != Status.OK:
        advice = post.info.message.replace("the noise variance or penalty", "the noise (alpha)")
        raise NumericalError(f"With the kernel {shown}: {advice}")
    return Stored(post.replace(expansion=post.expansion.replace(kernel=kernel)))


def variances(post: Any, X: np.ndarray) -> np.ndarray:
    """`(m, 1)`: all outputs share them."""
    return buckets.by_blocks(lambda X: post.mean_and_variance(X)[1], X, width(post), 1)


def width(post: Any) -> int:
    """The number of features, with their padding."""
    return post.expansion.X.shape[1]


@jax.jit
def log_det(factor: Triangle) -> Array:
    """Of the factor, or of a stack of one. Padded rows add nothing."""
    return jnp.sum(jnp.log(packed.diagonal(factor.tiles.reshape(factor.tiles.shape[-3:]))))


def unpacked(factor: Triangle, n: int) -> np.ndarray:
    tiles = factor.tiles.reshape(factor.tiles.shape[-3:])
    return np.tril(np.asarray(packed.to_dense(tiles, symmetric=False))[:n, :n])
