"""Sums over many rows, in memory that does not depend on their number."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import float_dtype, n_rows
from kerneljax.linalg.platform import tuning
from kerneljax.linalg.products import dot, inner
from kerneljax.linalg.sharding import Side, devices_of, window
from kerneljax.linalg.tiles import even_size, sum_rows

# The blocks that are added up before they join the total, which keeps float32 sums accurate.
_RUN = 64


def stream(
    function: Callable[[PyTree, Array], PyTree], rows: PyTree, most: int | None = None
) -> PyTree:
    """The sum of `function(block, counts)` over blocks of rows, which are read where they lie.

    Nothing is padded or copied: the last block overlaps the one before, and `counts` is 0 for the
    rows that it repeats and 1 for the others. Rows that count 0 must add nothing.
    """
    n, most = n_rows(rows), most or tuning().tile
    if devices := devices_of(rows):

        def counted(block: Side, counts: Array) -> PyTree:
            return function(block[0], counts * block[1])

        return devices.sum(lambda own: stream(counted, own, most), (rows, jnp.ones(n, bool)))
    if n <= most:
        return function(rows, jnp.ones(n, float_dtype()))
    size = even_size(n, most)

    def visit(starts: Array, is_real: Array) -> PyTree:
        start = jnp.minimum(starts[0], n - size)
        counts = is_real[0] * (start + jnp.arange(size) >= starts[0])
        return function(window(rows, start, size), counts)

    starts = jnp.asarray(np.arange(math.ceil(n / size)) * size)
    is_real = jnp.ones(len(starts), float_dtype())
    if len(starts) <= 4 * _RUN:
        return sum_rows(visit, starts, is_real, 1)
    return sum_rows(lambda some, flags: sum_rows(visit, some, flags, 1), starts, is_real, _RUN)


@jax.custom_jvp
def outer(A: Array, weights: Array) -> Array:
    """`A diag(weights) A^T`. Being symmetric, it takes one product less to differentiate.

    Of up to 4 x 4 tiles, only the lower ones are computed.
    """
    count = min(4, max(1, 4 * len(A) // tuning().sum_tile))
    left, right = (jnp.array_split(side, count) for side in (A * weights, A))
    lower = [[inner(left[i], right[j]) for j in range(i + 1)] for i in range(count)]
    return jnp.block(
        [[*row, *(below[i].T for below in lower[i + 1 :])] for i, row in enumerate(lower)]
    )


def _outer_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (A, weights), (dA, dweights) = primals, tangents
    half = inner(dA * weights + A * (dweights / 2), A)
    return outer(A, weights), half + half.T


outer.defjvp(_outer_jvp)


class Moments(NamedTuple):
    """The weighted sums `A A^T`, `A Y` and `Y^2` of least squares."""

    gram: Array
    cross: Array
    squares: Array


class Basis(NamedTuple):
    """A constant lower triangular change of features that makes them about orthonormal.

    Summing products of features squares their condition number. Changing basis first avoids that,
    but costs a product, so it is the identity unless it is needed.
    """

    matrix: Array
    is_needed: Array

    @classmethod
    def of(cls, matrix: Array, is_needed: Array) -> "Basis":
        matrix = jnp.where(is_needed, jax.lax.stop_gradient(matrix), jnp.eye(len(matrix)))
        return cls(matrix, is_needed)

    def moments(self, A: Array, Y: Array, weights: Array) -> Moments:
        """For features `A` of shape `(D, rows)`, in this basis."""
        A = jax.lax.cond(self.is_needed, lambda: dot(self.matrix, A), lambda: A)
        weighted = Y * weights[:, None]
        return Moments(outer(A, weights), dot(A, weighted), jnp.sum(Y * weighted, axis=0))
