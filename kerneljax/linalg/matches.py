"""Inner products of sparse vectors whose coordinates are hashes, with no vocabulary.

A vector is a row of entries, each a key and a count. A key may repeat, and padding has a count of
zero. Keys have 60 bits, held as two float32: among ten million distinct ones, the chance that any
two collide is 4e-5.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from kerneljax.core.arrays import take
from kerneljax.linalg.products import inner
from kerneljax.linalg.tiles import map_blocks

# Common keys go through dense products, so many at a time.
_DENSE = 128
# Rare ones are matched in pieces of so many entries, and so many pieces at a time.
_PIECE, _PIECES = 8, 2**13
_LANES = np.array([0x9E3779B1, 0x7FEB352D], np.uint32)


class Counts(NamedTuple):
    """`keys` is `(n, width, 2)` and `counts` is `(n, width)`."""

    keys: Array
    counts: Array


def mix(state: Any, value: Any) -> Any:
    """A hash with `value` absorbed. Both are uint32, in NumPy or JAX, with two lanes last."""
    # Lanes that start equal stay equal, and would give half the bits. The sum sets them apart.
    x = ((state * _LANES) ^ value) + _LANES
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ (x >> shift)) * np.uint32(factor) + x[..., ::-1]
    return x ^ (x >> 16)


def as_key(hashes: Any) -> Any:
    """30 bits of each lane, as a positive and finite float32."""
    return ((hashes >> 2) + np.uint32(2**28)).view(np.float32)


def as_hash(keys: Array) -> Array:
    return lax.stop_gradient(keys).astype(np.float32).view(np.uint32)


class _Index(NamedTuple):
    """Entries sorted by key, with where each came from and where its run of equal keys ends."""

    first: Array
    second: Array
    origin: Array
    end: Array

    @staticmethod
    def of(entries: Counts) -> "_Index":
        is_real = entries.counts.ravel() != 0
        keys = jnp.where(is_real[:, None], as_hash(entries.keys).reshape(-1, 2), 0)
        place = jnp.arange(len(keys), dtype=np.int32)
        # Sorting is most of the cost, so padding is put first, and left out if there is much.
        order = lax.sort(place + is_real * np.int32(len(keys))) % len(keys)

        def sort_from(start: int) -> list[Array]:
            lanes = lax.sort((*keys[order[start:]].T, order[start:]), num_keys=2, is_stable=False)
            return [
                *(jnp.pad(x, (start, 0)) for x in lanes[:2]),
                jnp.append(order[:start], lanes[2]),
            ]

        most = 2 * len(keys) // 3
        is_sparse = jnp.sum(~is_real) >= most
        first, second, origin = lax.cond(is_sparse, lambda: sort_from(most), lambda: sort_from(0))
        changes = jnp.append((first[1:] != first[:-1]) | (second[1:] != second[:-1]), True)
        end = lax.cummin(jnp.where(changes, place + 1, len(keys)), reverse=True)
        return _Index(first, second, origin, end)

    def find(self, entries: Counts) -> tuple[Array, Array]:
        """The start and the length of the run that matches each entry."""
        (first, second), size = as_hash(entries.keys).reshape(-1, 2).T, len(self.end)

        def narrow(step: Array, start: Array) -> Array:
            probe = start + (1 << (size.bit_length() - 1 - step)).astype(np.int32)
            x, y = (lane.at[probe - 1].get(mode="clip") for lane in self[:2])
            return jnp.where((x < first) | ((x == first) & (y < second)), probe, start)

        start = lax.fori_loop(0, size.bit_length(), narrow, jnp.zeros(len(first), np.int32))
        start = jnp.minimum(start, size - 1)
        is_found = (self.first[start] == first) & (self.second[start] == second)
        return start, jnp.where(
            is_found & (entries.counts.ravel() != 0), self.end[start] - start, 0
        )


def matched_products(a: Counts, b: Counts) -> Array:
    """The inner product of each row of `a` with the same row of `b`."""

    def product(a: Counts, b: Counts) -> Array:
        index = _Index.of(b)
        start, length = index.find(a)
        before = jnp.cumulative_sum(b.counts[index.origin], include_initial=True)
        return jnp.sum(a.counts * (before[start + length] - before[start]))

    return map_blocks(lambda rows: jax.vmap(product)(*rows), lax.stop_gradient((a, b)), 1024)


def all_products(a: Counts, b: Counts) -> Array:
    """The `(n, m)` inner products. They carry no gradient."""
    a, b = lax.stop_gradient((a, b))
    (n, _), (m, width) = a.counts.shape, b.counts.shape
    index = _Index.of(b)
    start, length = index.find(a)
    place, common = jnp.arange(m * width, dtype=np.int32), max(m // 32, _PIECE)
    opens = (place == 0) | (jnp.roll(index.end, 1) == place)
    is_wanted = jnp.zeros(m * width, bool).at[start].max(length >= common)
    numbers = jnp.cumsum(is_wanted, dtype=np.int32) - 1
    is_common = is_wanted[lax.cummax(jnp.where(opens, place, 0))]
    left = jnp.arange(a.counts.size) // a.counts.shape[1], a.counts.ravel()
    right = index.origin // width, b.counts.ravel()[index.origin]

    def add_common(block: Array, total: Array) -> Array:
        def dense(size: int, rows: Array, counts: Array, number: Array, used: Array) -> Array:
            column = jnp.where(used & (number // _DENSE == block), number % _DENSE, _DENSE)
            return jnp.zeros((size, _DENSE), counts.dtype).at[rows, column].add(counts, mode="drop")

        A = dense(n, *left, numbers[start], length >= common)
        return total + inner(A, dense(m, *right, numbers, is_common))

    pieces = jnp.where(length < common, -(-length // _PIECE), 0)
    ends, size = jnp.cumsum(pieces), min(_PIECES, len(pieces))

    def add_rare(block: Array, total: Array) -> Array:
        piece = block * size + jnp.arange(size)
        entry = jnp.minimum(jnp.searchsorted(ends, piece, "right"), len(ends) - 1)[:, None]
        offset = (piece[:, None] - ends[entry] + pieces[entry]) * _PIECE + jnp.arange(_PIECE)
        (rows, x), (columns, y) = take(left, entry), take(right, start[entry] + offset)
        is_real = (offset < length[entry]) & (piece[:, None] < ends[-1])
        return total.at[rows, columns].add(jnp.where(is_real, x * y, 0))

    total = jnp.zeros((n, m), a.counts.dtype)
    total = lax.fori_loop(0, numbers[-1] // _DENSE + 1, add_common, total)
    return lax.fori_loop(0, -(-ends[-1] // size), add_rare, total)
