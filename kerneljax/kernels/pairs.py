"""The pairs of points on which a kernel is evaluated: all pairs of two sets, or row by row.

A kernel writes its formula once, against `Pairs`, and so gets its tiles, its diagonal and `pair`.
"""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import as_columns, n_rows, take
from kerneljax.linalg import distances, matches
from kerneljax.linalg.platform import tuning
from kerneljax.linalg.products import inner
from kerneljax.linalg.tiles import map_blocks, map_rows, sum_rows

# The most numbers that an intermediate of a block of pairs should hold.
_PAIR_BUDGET = 2**21


def _map_budget() -> int:
    """The same for a user's `pair`, whose gradient may keep dozens of such arrays."""
    return tuning().tile ** 2 // 4


class Points(NamedTuple):
    """Inputs, with whatever a kernel's `prepare` computed for each of them."""

    inputs: PyTree
    prepared: PyTree = None


class Need(NamedTuple):
    """What a stationary kernel with one lengthscale asks of a distance that it shares.

    A `rough` kernel is steep in the squared distance near zero, so small ones must be accurate.
    """

    lengthscale: Array
    rough: bool


def as_vectors(inputs: PyTree) -> Array:
    """The inputs as an `(n, d)` array, for a kernel that is defined on vectors."""
    if not isinstance(inputs, jax.Array):
        raise TypeError(
            f"This kernel needs an array of inputs, but got a {type(inputs).__name__}. Pick an "
            "entry with .select, or map the inputs to vectors with .warp."
        )
    return as_columns(inputs)


@dataclasses.dataclass(frozen=True)
class Pairs(abc.ABC):
    """Two sets of points, and operations that give one number for each of their pairs.

    Attributes:
        a, b: the two sets.
        needs: the parts of the kernel that share one computation of the distances.
        strict: whether the matrix will be inverted, so that distances must be more accurate.
        same: whether `a` is `b`, so that a tile's diagonal is known to be at zero distance.
    """

    a: Points
    b: Points
    needs: tuple[Need, ...] = ()
    strict: bool = False
    same: Array | bool = False
    _shared: dict[str, Array] = dataclasses.field(default_factory=dict)

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """That of a result: `(n, m)` for a tile, and `(n,)` for matched rows."""

    @abc.abstractmethod
    def spread(self, u: Array, v: Array) -> tuple[Array, Array]:
        """A number for each point of `a` and of `b`, shaped to broadcast over the pairs."""

    @abc.abstractmethod
    def inner(self, u: Array, v: Array) -> Array:
        """The inner products of a vector for each point of `a` with one for each of `b`."""

    @abc.abstractmethod
    def map(self, function: Callable[[PyTree, PyTree], Array]) -> Array:
        """`function` of two single inputs."""

    @abc.abstractmethod
    def sum_over_features(self, term: Callable[[Array], Array], scale: Array) -> Array:
        """The sum over features of `term(difference * scale)`, where `term(0) = 0`."""

    @abc.abstractmethod
    def _squared_distances(self, scale: Array, rough: bool) -> Array: ...

    @abc.abstractmethod
    def sparse_inner(self, u: matches.Counts, v: matches.Counts) -> Array:
        """Like `inner`, for vectors of counts under hashed keys."""

    @abc.abstractmethod
    def blocks(self, function: Callable[[Points, Points], Array], size: int) -> Array:
        """`function(a, b)`, which gives a tile, on blocks small enough to bound its memory.

        `size` is how many numbers it holds for each pair.
        """

    def sum_of_terms(self, term: Callable[..., Array], weights: Array, *sides: tuple) -> Array:
        """The weighted sum over features of `term(x, y)`.

        For a term of more than the inputs, `sides` is a tuple of `(n, d)` arrays for `a` and one
        for `b`. Given `(X, S), (Y, T)`, it is called as `term(x, s, y, t)`.
        """
        left, right = sides or ((side,) for side in self.vectors())

        def some_features(features: tuple, weights: Array) -> Array:
            total = 0
            for k, weight in enumerate(weights):
                spread = [self.spread(u[k], v[k]) for u, v in zip(*features, strict=True)]
                from_a, from_b = zip(*spread, strict=True)
                total += weight * term(*from_a, *from_b)
            return total  # pyright: ignore

        features = jax.tree.map(jnp.transpose, (left, right))
        weights = jnp.broadcast_to(weights, left[0].shape[1:])
        return sum_rows(some_features, features, weights, tuning().features_a_pass)

    def vectors(self) -> tuple[Array, Array]:
        """The inputs of both sets, as `(n, d)` and `(m, d)`."""
        return as_vectors(self.a.inputs), as_vectors(self.b.inputs)

    def prepared(self) -> tuple[PyTree, PyTree]:
        """What `prepare` returned for each set."""
        return self.a.prepared, self.b.prepared

    def squared_distances(self, lengthscale: Array, *, rough: bool = False) -> Array:
        """`|(x - y) / lengthscale|^2`; `rough` if the kernel has a kink at zero.

        The parts of a kernel that have one lengthscale each share a single computation, made as
        accurate as the most demanding of them needs.
        """
        if lengthscale.ndim or not any(need.lengthscale is lengthscale for need in self.needs):
            return self._squared_distances(1 / lengthscale, rough)
        if not self._shared:
            unit = jax.lax.stop_gradient(jnp.stack([need.lengthscale for need in self.needs]).min())
            rough = any(need.rough for need in self.needs)
            self._shared.update(unit=unit, r2=self._squared_distances(1 / unit, rough))
        return self._shared["r2"] * (self._shared["unit"] / lengthscale) ** 2

    def part(self, index: int) -> Self:
        """The same inputs, with one entry of a tuple that `prepare` returned."""
        a, b = (Points(side.inputs, side.prepared[index]) for side in (self.a, self.b))
        return dataclasses.replace(self, a=a, b=b)

    def mapped(self, needs: tuple[Need, ...] = ()) -> Self:
        """The pairs of the new `Points` that `prepare` returned."""
        return type(self)(*self.prepared(), needs, self.strict, self.same)


class AllPairs(Pairs):
    """Each point of `a` with each point of `b`: a tile."""

    @property
    def shape(self) -> tuple[int, ...]:
        return n_rows(self.a), n_rows(self.b)

    def spread(self, u: Array, v: Array) -> tuple[Array, Array]:
        return u[:, None], v[None, :]

    def inner(self, u: Array, v: Array) -> Array:
        return inner(u, v)

    def map(self, function: Callable[[PyTree, PyTree], Array]) -> Array:
        def against_all(x: PyTree) -> Array:
            return jax.vmap(lambda y: function(x, y))(self.b.inputs)

        size = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(self.b.inputs))
        return map_blocks(jax.vmap(against_all), self.a.inputs, max(1, _map_budget() // size))

    def sparse_inner(self, u: matches.Counts, v: matches.Counts) -> Array:
        return matches.all_products(u, v)

    def blocks(self, function: Callable[[Points, Points], Array], size: int) -> Array:
        pairs = max(1, _PAIR_BUDGET // size)
        width = min(self.shape[1], max(math.isqrt(pairs), pairs // self.shape[0]))

        def band(a: Points) -> Array:
            return map_blocks(lambda b: function(a, b).T, self.b, width).T

        return map_blocks(band, self.a, pairs // width)

    def sum_over_features(self, term: Callable[[Array], Array], scale: Array) -> Array:
        return distances.sum_over_features(term, *self.vectors(), scale)

    def _squared_distances(self, scale: Array, rough: bool) -> Array:
        options: dict[str, Any] = {"rough": rough, "strict": self.strict, "same": self.same}
        return distances.squared_distances(*self.vectors(), scale, **options)


class MatchedPairs(Pairs):
    """Each point of `a` with the point in the same row of `b`."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (n_rows(self.a),)

    def spread(self, u: Array, v: Array) -> tuple[Array, Array]:
        return u, v

    def inner(self, u: Array, v: Array) -> Array:
        return jnp.sum(u * v, axis=1)

    def map(self, function: Callable[[PyTree, PyTree], Array]) -> Array:
        a, b = self.a.inputs, self.b.inputs
        size = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(b))
        each = jax.vmap(lambda pair: function(pair[0], pair[-1]))
        return map_rows(each, (a,) if a is b else (a, b), max(1, _map_budget() // size))

    def sparse_inner(self, u: matches.Counts, v: matches.Counts) -> Array:
        return matches.matched_products(u, v)

    def blocks(self, function: Callable[[Points, Points], Array], size: int) -> Array:
        each = jax.vmap(lambda pair: function(*take(pair, None))[0, 0])
        return map_blocks(each, (self.a, self.b), max(1, _PAIR_BUDGET // size))

    def sum_over_features(self, term: Callable[[Array], Array], scale: Array) -> Array:
        x, y = self.vectors()
        total = jnp.sum(term(distances.difference(x, y) * scale), axis=1)
        # Between a point and itself this is constant, which spares the gradient (n, d) arrays.
        return jax.lax.stop_gradient(total) if self.a.inputs is self.b.inputs else total

    def _squared_distances(self, scale: Array, rough: bool) -> Array:
        return self.sum_over_features(jnp.square, scale)
