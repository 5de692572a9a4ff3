"""Kernels on sets of points, which may be samples of distributions."""

import math
from collections.abc import Iterable, Set
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import (
    by_row,
    epsilon,
    nan_unless,
    safe_divide,
    safe_sqrt,
    take,
    weighted_mean,
)
from kerneljax.core.encoded import Encoded, as_items, padded, require
from kerneljax.core.fields import Parameter, data, positive
from kerneljax.core.inputs import as_rows, as_weights, check_cast_against, check_same_features
from kerneljax.kernels.base import DataScale, Kernel, TileKernel, check_kernel_type
from kerneljax.kernels.pairs import MatchedPairs, Pairs, Points
from kerneljax.linalg.special import decay, not_below_zero


class Sets(Encoded):
    """Sets, from `encode_sets`. `points` is `(n, size, d)`, and `weights` is `(n, size)`."""

    points: Array = data()
    weights: Array = data()


def encode_sets(sets: Iterable[Any], weights: Iterable[Any] | None = None) -> Sets:
    """Sets of any sizes, each `(size, d)` or `(size,)`, as inputs for `SetMean` and `SetRBF`.

    `weights` gives each set a non-negative weight for each of its points.

    >>> len(kj.encode_sets([[0.0, 1.0], [2.0], []]))
    3
    """
    sets = [list(s) if isinstance(s, tuple | Set) else s for s in as_items(sets, "sets")]
    weights = [None] * len(sets) if weights is None else list(weights)
    if len(weights) != len(sets):
        raise ValueError(f"There are {len(sets)} sets but {len(weights)} lists of weights.")
    read = {i: as_rows(points, f"Set {i}") for i, points in enumerate(sets) if len(points)}
    example = np.zeros((1, 0))  # if all are empty, they go with points of any shape
    if read:
        first = next(iter(read.values()))
        example = np.asarray(first.values)[:1]
        for rows in read.values():
            check_same_features(rows, example, first.name, first.columns)
    points, masses = [example[:0]] * len(sets), [np.zeros(0)] * len(sets)
    for i, rows in read.items():
        mass = as_weights(weights[i], f"weights[{i}]", rows)
        points[i] = np.asarray(rows.values)
        masses[i] = np.ones(rows.n) if mass is None else np.asarray(mass)
    if any(rows.rounding for rows in read.values()):
        together = [np.reshape(sets[i], points[i].shape) for i in read]
        check_cast_against(as_rows(np.concatenate(together), "sets"))
    return Sets(padded(points, example[0]), padded(masses))


def _flat(tree: PyTree) -> PyTree:
    """The points of all sets as one batch."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


class SetMean(TileKernel):
    """The mean of `kernel` over the pairs of a point from each set; zero if a set is empty.

    It is the inner product of the two mean embeddings. A pair of sets takes O(size^2) time.

    >>> print(kj.SetMean(kj.Linear())(kj.encode_sets([[1, 3], [5], []])))
    [[ 4. 10.  0.]
     [10. 25.  0.]
     [ 0.  0.  0.]]
    """

    kernel: Kernel

    def validate(self) -> None:
        check_kernel_type(self.kernel)

    def prepare(self, X: PyTree) -> tuple[Points | None, Array]:
        """Each set's prepared points, or None if all sets are empty, and their shares of it."""
        sets = require(X, Sets, self, "encode_sets")
        if not sets.points.size:
            return None, sets.weights
        # Padding is made a real point, at which any kernel is finite.
        points = jnp.where(by_row(sets.weights != 0, sets.points), sets.points, sets.points[:, :1])
        shaped = lambda x: x.reshape(*sets.weights.shape, *x.shape[1:])  # noqa: E731
        shares = safe_divide(sets.weights, sets.weights.sum(axis=1, keepdims=True))
        return jax.tree.map(shaped, self.kernel.points(_flat(points))), shares

    def evaluate(self, pairs: Pairs) -> Array:
        if any(side.prepared[0] is None for side in (pairs.a, pairs.b)):
            return jnp.zeros(pairs.shape, pairs.a.prepared[1].dtype)
        tile = self.kernel.strict_tile if pairs.strict else self.kernel.tile

        def block(a: Points, b: Points) -> Array:
            (x, u), (y, v) = a.prepared, b.prepared
            if x.inputs.shape[2:] != y.inputs.shape[2:]:
                shapes = f"{x.inputs.shape[2:]} and {y.inputs.shape[2:]}"
                raise ValueError(f"The sets' points must have the same features, not {shapes}.")
            K = tile(_flat(x), _flat(y)).reshape(*u.shape, *v.shape)
            return jnp.einsum("is,isjt,jt->ij", u, K, v, precision="highest")

        sizes = (side.prepared[1].shape[1] for side in (pairs.a, pairs.b))
        return pairs.blocks(block, math.prod(sizes))

    def scaled_to(self, scale: DataScale) -> Self:
        points, shares = self.prepare(scale.X)
        if points is None:
            return self
        inside = scale._replace(
            X=_flat(points.inputs), weights=_flat(scale.weights[:, None] * shares)
        )
        return self.replace(kernel=self.kernel.scaled_to(inside))


class SetRBF(TileKernel):
    """$\\exp(-\\text{MMD}^2 / 2 \\ell^2)$, for the biased MMD between two sets under `kernel`.

    The MMD is a difference of means of `kernel`. Where their rounding would move a value by 1%, as
    in float32 for a linear kernel far from the origin, that value is NaN and a fit raises. A pair
    of sets takes O(size^2) time.

    >>> X = kj.encode_sets([[1, 3], [4]])
    >>> print(f"{kj.SetRBF(kj.Linear(), lengthscale=2.0)(X)[0, 1]:.4f}")
    0.6065
    """

    kernel: Kernel
    lengthscale: Parameter = positive(default=1.0, max_ndim=0)

    def validate(self) -> None:
        check_kernel_type(self.kernel)

    def prepare(self, X: PyTree) -> tuple[PyTree, Array]:
        mean = SetMean(self.kernel)
        points = mean.points(require(X, Sets, self, "encode_sets"))
        return points.prepared, mean.diagonal(points)

    def _squared_discrepancies(self, pairs: Pairs) -> Array:
        left, right = pairs.spread(*pairs.part(1).prepared())
        return not_below_zero(left + right - 2 * SetMean(self.kernel).evaluate(pairs.part(0)))

    def evaluate(self, pairs: Pairs) -> Array:
        left, right = pairs.spread(*pairs.part(1).prepared())
        exponent = self._squared_discrepancies(pairs) / (2 * self.lengthscale**2)
        rounding = epsilon() * (left + right) / (2 * self.lengthscale**2)
        # A value is safe if its exponent is accurate, or is so large that it is all but zero.
        is_resolved = (rounding <= 1e-2) | (exponent >= 10 + 4 * rounding)
        return nan_unless(is_resolved, decay(-exponent))

    def scaled_to(self, scale: DataScale) -> Self:
        unit = scale._replace(variance=jnp.ones_like(scale.variance))
        scaled = self.replace(kernel=SetMean(self.kernel).scaled_to(unit).kernel)
        # The lengthscale is the typical MMD between a set and one a third of the way round.
        n, points = len(scale.X), scaled.points(scale.X)
        others = np.roll(np.arange(n), n // 3)
        squares = scaled._squared_discrepancies(MatchedPairs(points, take(points, others)))
        spread = safe_sqrt(weighted_mean(squares, scale.weights * scale.weights[others]))
        return scaled.retune(lengthscale=jnp.where(spread > 0, spread, self.lengthscale))
