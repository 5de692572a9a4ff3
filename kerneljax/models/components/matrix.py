"""The kernel matrix as an operator, and the fitted function that its coefficients stand for."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import by_row, epsilon, float_dtype, n_rows, or_ones, take
from kerneljax.core.failure import Info
from kerneljax.core.fields import data
from kerneljax.core.inputs import Rows, as_rows, as_weights
from kerneljax.core.module import Module
from kerneljax.features.base import feature_map
from kerneljax.kernels.base import Kernel
from kerneljax.kernels.pairs import Points
from kerneljax.linalg import tiles
from kerneljax.linalg.platform import device_bytes, tuning
from kerneljax.linalg.products import dot
from kerneljax.linalg.sharding import devices_of
from kerneljax.linalg.stored import matrix_of, rows_of
from kerneljax.models.expansion import KernelExpansion
from kerneljax.models.linear import Expansion, FeatureExpansion
from kerneljax.models.regression import KernelModel, admit_kernel

# Up to so many rows, the stored matrix is differentiated as it stands, which compiles sooner.
_SMALL = 1024


class KernelMatrix(NamedTuple):
    """`k(X, X)`, for many products. Make one with `of`.

    Attributes:
        features: `(n, D)`, if the kernel is a feature map. A product then takes O(n D).
        stored: the matrix, if it fits. Otherwise each product is a sweep.
        numbers: those of the rows, if the diagonal is to count as zero.
    """

    kernel: Kernel
    X: PyTree
    points: Points | None = None
    features: Array | None = None
    stored: Array | None = None
    numbers: Array | None = None

    @classmethod
    def of(
        cls, kernel: Kernel, X: PyTree, max_bytes: int | None = None, *, loops: bool = True
    ) -> "KernelMatrix":
        n = n_rows(X)
        matrix = cls(kernel, X, numbers=None if loops else jnp.arange(n))
        if (phi := feature_map(kernel)) is not None:
            return matrix._replace(features=rows_of(phi.bind(), X, 4 * tuning().tile))
        matrix = matrix._replace(points=kernel.points(X))
        limit = device_bytes() // 8 if max_bytes is None else max_bytes
        if devices_of(X) or n * n * float_dtype().itemsize > limit:
            return matrix
        return matrix._replace(stored=matrix_of(matrix.tile, matrix.rows))

    @property
    def rows(self) -> PyTree:
        return self.points, self.numbers

    def tile(self, a: PyTree, b: PyTree, same: Array | bool = False) -> Array:
        K = self.kernel.strict_tile(a[0], b[0], same)
        return K if self.numbers is None else jnp.where(a[1][:, None] == b[1], 0, K)

    def diagonal(self) -> Array:
        """`k(x, x)`, even if the diagonal counts as zero."""
        if self.features is None:
            return self.kernel.diagonal(self.points)  # pyright: ignore
        return jnp.sum(self.features**2, axis=1)

    def columns(self, chosen: Array) -> Array:
        """`k(X, X[chosen])`."""
        if self.features is not None:
            return dot(self.features, self.features[chosen].T)
        b = take(self.points, chosen)
        return tiles.map_rows(lambda a: self.kernel.strict_tile(a, b), self.points, 2**14)

    def is_non_negative(self, is_kept: Array) -> Array:
        """Up to rounding. Features only approximate a kernel, so their entries are not tested."""
        if self.features is not None:
            return jnp.asarray(True)
        K = jax.lax.stop_gradient(self)
        least = -100 * epsilon() * jnp.max(K.diagonal(), where=is_kept, initial=0)
        if K.stored is not None:
            return ~jnp.any(K.stored < least)  # masked rows are copies of a kept one
        below = lambda a, b: (K.tile(a, b) < least).astype(float_dtype())  # noqa: E731
        return ~tiles.matvec(below, K.rows, K.rows, is_kept.astype(float_dtype())).any()

    def __matmul__(self, V: Array) -> Array:
        """The product with `(n, t)`."""
        if self.stored is not None:
            return dot(self.stored, V) if len(V) <= _SMALL else _product(self, V)
        if self.features is None:
            return self.sweep(V)
        product = dot(self.features, dot(V.T, self.features).T)
        return product if self.numbers is None else product - self.diagonal()[:, None] * V

    def sweep(self, V: Array) -> Array:
        return tiles.matvec(self.tile, self.rows, self.rows, V)

    def function(self, weights: Array, bias: Array, info: Info | None = None) -> Expansion:
        """`k(., X) @ weights + bias`."""
        if self.features is None:
            return KernelExpansion(self.kernel, self.X, weights, bias, info)
        weights, example = dot(weights.T, self.features).T, take(self.X, slice(1))
        return FeatureExpansion(feature_map(self.kernel), weights, bias, example, info)  # pyright: ignore


@jax.custom_jvp
def _product(K: KernelMatrix, V: Array) -> Array:
    return dot(K.stored, V)  # pyright: ignore


@_product.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # Derivatives go by the sweep, so that no further (n, n) array is needed.
    return jax.jvp(KernelMatrix.sweep, primals, tangents)


def are_equal(X: PyTree, weights: Array, partners: Array | None = None) -> Array:
    """Whether all rows that have weight are the same, so that there is no variance to lose.

    Given `partners`, each row is compared with the one whose number stands there.
    """
    others = jnp.argmax(weights) if partners is None else partners
    same = lambda x: (x == x[others]) | by_row(weights == 0, x)  # noqa: E731
    return jnp.stack([same(leaf).all() for leaf in jax.tree.leaves(X)]).all()


class MatrixModel(KernelModel):
    """A model that is fitted through a `KernelMatrix`."""

    def _checked(self, X: PyTree, sample_weight: Any, mask: Any) -> tuple[Self, Rows, Array]:
        rows = as_rows(X, mask=mask)
        weights = as_weights(sample_weight, "sample_weight", rows)
        weights = or_ones(weights, rows.n)
        return self.replace(kernel=admit_kernel(self.kernel, rows)), rows, weights


class Fitted(Module):
    """A result that reaches new points through one function."""

    function: Expansion

    @property
    def info(self) -> Info:
        return self.function.info  # pyright: ignore

    def named(self, rows: Rows) -> Self:
        """With the names of the fitted columns, against which new inputs are checked."""
        return self.replace(function=self.function.replace(columns=rows.columns))


class Embedding(Fitted):
    """Coordinates for the fitted rows, and their extension to new points.

    Attributes:
        embedding: `(n, n_components)`; zero in masked rows.
        eigenvalues: largest first, and zero beyond the rank.
    """

    embedding: Array = data()
    eigenvalues: Array = data()

    def __call__(self, X: Any) -> Array:
        """The coordinates of any points: `(m, n_components)`."""
        return self.function(X)

    def transform(self, X: Any) -> Array:
        """The same as calling it."""
        return self(X)
