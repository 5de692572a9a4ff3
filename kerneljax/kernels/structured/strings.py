"""Kernels on strings."""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import float_dtype
from kerneljax.core.encoded import Encoded, as_items, padded, require
from kerneljax.core.fields import Parameter, data, positive
from kerneljax.core.inputs import check_count
from kerneljax.kernels.base import TileKernel
from kerneljax.kernels.pairs import Pairs, Points
from kerneljax.linalg.matches import Counts, as_key, mix
from kerneljax.linalg.products import inner

# The most subsequences that are worth listing.
_FEATURES = 1024


class Strings(Encoded):
    """Strings, from `encode_strings`. `symbols` holds each code point plus one."""

    symbols: Array = data()


def encode_strings(strings: Iterable[str]) -> Strings:
    """Strings as inputs for `Spectrum` and `Subsequence`.

    There is no vocabulary, so batches that are encoded apart go together, whatever they hold.

    >>> X = kj.encode_strings(["GATTACA", "TAG", ""])
    >>> len(X), len(X[:2])
    (3, 2)
    """
    rows = []
    for row, string in enumerate(as_items(strings, "strings")):
        if not isinstance(string, str):
            raise TypeError(f"strings must hold text, but has {string!r} in row {row}.")
        rows.append(np.frombuffer(string.encode("utf-32-le", "surrogatepass"), "<u4") + 1)
    return Strings(padded(rows))


class Spectrum(TileKernel):
    """$\\sum_u c_u(x) c_u(y)$, where $c_u$ counts the substring $u$, of `length` symbols.

    The time is in proportion to the substrings that are shared, not to those that could be.

    >>> print(kj.Spectrum(2)(kj.encode_strings(["abab", "bab", ""])))
    [[5. 3. 0.]
     [3. 2. 0.]
     [0. 0. 0.]]
    """

    length: int = 3

    def validate(self) -> None:
        check_count(self.length, "length")

    def prepare(self, X: PyTree) -> Counts:
        symbols = require(X, Strings, self, "encode_strings").symbols.astype(np.uint32)
        shifted, width = jnp.pad(symbols, ((0, 0), (0, self.length))), symbols.shape[1]
        windows = [shifted[:, i : i + width, None] for i in range(self.length)]
        keys = as_key(functools.reduce(mix, windows, np.uint32(0)))
        return Counts(keys, (windows[-1][..., 0] > 0).astype(float_dtype()))

    def evaluate(self, pairs: Pairs) -> Array:
        return pairs.sparse_inner(*pairs.prepared())


class Subsequence(TileKernel):
    """The gap-weighted kernel of Lodhi et al. (2002): $\\sum_u \\phi_u(x) \\phi_u(y)$.

    $\\phi_u$ sums $\\text{decay}^\\text{span}$ over the places where $u$, of `length` symbols,
    occurs with gaps allowed. A pair takes O(length |x| |y|) time, and far less if the alphabet
    is as small as DNA's. It is usually normalised.

    >>> X = kj.encode_strings(["science is organized knowledge", "wisdom is organized life"])
    >>> print(f"{kj.Subsequence(3, decay=0.5).normalize()(X)[0, 1]:.4f}")
    0.4785
    """

    length: int = 3
    decay: Parameter = positive(default=0.5, max_ndim=0)

    def validate(self) -> None:
        check_count(self.length, "length")

    def prepare(self, X: PyTree) -> Array:
        return require(X, Strings, self, "encode_strings").symbols

    def evaluate(self, pairs: Pairs) -> Array:
        def block(a: Points, b: Points) -> Array:
            return _subsequences(
                self.length, self.decay, *lax.stop_gradient((a.prepared, b.prepared))
            )

        widest = max(side.prepared.shape[1] for side in (pairs.a, pairs.b))
        return pairs.blocks(block, 8 * self.length * widest)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _subsequences(length: int, decay: Array, x: Array, y: Array) -> Array:
    """The kernel between the rows of `x` and `y`, by explicit features if they use few symbols."""
    symbols = jnp.append(x, y)
    capacity = min(int((_FEATURES + 0.5) ** (1 / length)), 32)  # the largest alphabet to list for

    def following(last: Array, _: None) -> tuple[Array, Array]:
        symbol = jnp.min(symbols, where=symbols > last, initial=jnp.inf)
        return symbol, symbol

    # The distinct symbols in order, and then infinity. One spare place shows whether all fit.
    alphabet = lax.scan(following, jnp.zeros((), x.dtype), length=capacity + 1)[1]

    def features(strings: Array) -> Array:
        return _features(length, decay, strings.T[..., None] == alphabet[:-1])

    return lax.cond(
        alphabet[-1] == jnp.inf,
        lambda: inner(features(x), features(y)),
        lambda: _by_table(length, decay, x.T[:, :, None], y.T[:, None, :]),
    )


def _features(length: int, decay: Array, is_symbol: Array) -> Array:
    """The weight of every subsequence in each string, from `(positions, strings, alphabet)`."""
    # ending[p, s, u] weighs the subsequence u of string s where it ends at position p. Each level
    # appends a letter c to all that ended before p. The last one also sums over p.
    ending = letters = decay * is_symbol
    for level in range(1, length):
        before = lax.scan(lambda sofar, new: (decay * sofar + new, sofar), 0 * ending[0], ending)[1]
        longer = "psu,psc->" + ("suc" if level == length - 1 else "psuc")
        ending = jnp.einsum(longer, before, letters, precision="highest")
        ending = ending.reshape(*ending.shape[:-2], -1)
    return ending if length > 1 else ending.sum(axis=0)


def _by_table(length: int, decay: Array, x: Array, y: Array) -> Array:
    """The dynamic programme, for positions on the first axis and pairs on the others.

    `table[j][l]` sums the common subsequences of `l + 1` symbols in the two prefixes, each
    weighted as if it ran on to their ends.
    """
    zero = jnp.zeros(jnp.broadcast_shapes(x.shape[1:], y.shape[1:]), decay.dtype)
    zeros = [zero] * (length - 1)

    def next_row(state: tuple, symbol: Array) -> tuple[tuple, None]:
        def next_cell(state: tuple, cell: tuple) -> tuple[tuple, list[Array]]:
            (total, runs, corner), (other, above) = state, cell
            match = jnp.where((symbol == other) & (symbol > 0), decay**2, 0)
            ending = [match, *(match * shorter for shorter in corner)]
            runs = [decay * run + new for run, new in zip(runs, ending, strict=False)]
            below = [decay * old + run for old, run in zip(above, runs, strict=True)]
            return (total + ending[-1], runs, above), below

        total, table = state
        (row_total, *_), table = lax.scan(next_cell, (zero, zeros, zeros), (y, table))
        return (total + row_total, table), None

    table = [jnp.zeros((len(y), *zero.shape), zero.dtype)] * (length - 1)
    return lax.scan(next_row, (zero, table), x)[0][0]


@_subsequences.defjvp
def _(length: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # Reverse mode would keep every cell of the table. There is one parameter, so go forward.
    decay, x, y = primals
    at = lambda decay: _subsequences.fun(length, decay, x, y)  # noqa: E731
    value, slope = jax.jvp(at, (decay,), (jnp.ones_like(decay),))
    return value, slope * tangents[0]
