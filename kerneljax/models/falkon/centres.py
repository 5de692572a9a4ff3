"""Falkon's centres: drawn uniformly, and drawn again if they crowd each other.

Crowded centres reach the outlying rows only by huge weights that cancel, which float32 cannot
hold. Both dtypes draw them again, so that both fit the same model.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import take
from kerneljax.features.landmarks import uniform_rows
from kerneljax.kernels.base import Kernel
from kerneljax.kernels.pairs import Points
from kerneljax.linalg.pivoted import pivoted_cholesky
from kerneljax.linalg.platform import tuning
from kerneljax.linalg.roots import left_inverse
from kerneljax.linalg.tiles import map_rows

# Up to so many centres are chosen from a sample of four times that. More leave few rows outlying,
# and the choice would cost more than the solve.
_FEW = 1024
# A centre is crowded if the others explain all but this share of its variance.
_CROWDED = 1e-5
# Pivots are chosen until this share is left of each row's. Below it, the dtypes would choose apart.
_EXPLAINED = 1e-3


class Sample(NamedTuple):
    """Some of the rows, and 1 for each, or 0 for those that are left over when the rows run out."""

    X: PyTree
    kept: Array


def sample_size(m: int, n: int) -> int:
    """How many of n rows are drawn, to choose m centres from."""
    return min(n, 4 * _FEW if m <= _FEW else m)


@jax.jit(static_argnums=2)
def choose_centres(kernel: Kernel, sample: Sample, m: int, key: Array | None) -> Sample:
    """m rows of the sample: uniform ones, or if those are crowded, by randomly pivoted Cholesky."""
    if len(sample.kept) <= m:
        return sample
    (kernel, X), is_kept = jax.lax.stop_gradient((kernel, sample.X)), sample.kept > 0
    rows, is_real = uniform_rows(is_kept, m, key)
    points = kernel.points(take(X, rows))
    K = kernel.strict_tile(points, points, same=True)
    growth = jnp.diagonal(K) * jnp.sum(left_inverse(jnp.linalg.cholesky(K)) ** 2, axis=0)

    def tile(a: Points, b: Points, same: bool = False) -> Array:
        if same:
            return kernel.strict_tile(a, b, same)
        return map_rows(lambda some: kernel.strict_tile(some, b), a, tuning().tile)  # on any mesh

    def pivots() -> Array:
        points, draws = kernel.points(X), jax.random.key(0) if key is None else key
        sketch = pivoted_cholesky(
            tile, points, kernel.diagonal(points), is_kept, m, draws, _EXPLAINED
        )
        return sketch.pivots.astype(rows.dtype)

    is_spread = jnp.all(_CROWDED * growth <= 1) | (is_kept.sum() <= m)
    chosen = jax.lax.cond(is_spread, lambda: rows, pivots)
    return Sample(take(sample.X, chosen), is_real.astype(sample.kept.dtype))
