"""Embeddings and clusters from a random walk on the graph whose edges the kernel weighs.

With the weights `W` and the degrees `D`, the walk `D^-1 W` has the eigenvalues of the symmetric
`D^-1/2 W D^-1/2`. The constant eigenvector is known, and is projected out.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import epsilon, is_single, safe_divide, safe_sqrt, weighted_mean
from kerneljax.core.failure import TRUSTED_ERROR, Info, Status
from kerneljax.core.fields import Parameter, data, positive
from kerneljax.core.inputs import check_count
from kerneljax.core.module import Module
from kerneljax.features.base import Coordinates
from kerneljax.linalg.eigen import Eigenpairs, EigenSolver, Lanczos, check_eigen_solver, orientation
from kerneljax.linalg.products import dot
from kerneljax.models.components.kmeans import Clusters, KernelKMeans, fit_clusters, nearest_centre
from kerneljax.models.components.matrix import Embedding, KernelMatrix, MatrixModel, are_equal
from kerneljax.models.expansion import unless_overflowed

# A degree below this fraction of k(x, x) counts as none, in both precisions alike.
_FAINT = 1e-30
# Without loops the walk's eigenvalues go down to -1, and the solver finds only positive ones.
_SHIFT = 1.125


class LaplacianEigenmaps(MatrixModel):
    """The smoothest functions on the kernel's graph: $(D - W) f = \\lambda D f$ with $f^T D f = 1$.

    $W$ is the kernel matrix, which must not be negative, with zeros on its diagonal. The embedding
    is that of scikit-learn's `SpectralEmbedding`, and `eigenvalues` holds $1 - \\lambda$. Costs are
    those of `KernelPCA`, but a short lengthscale takes more steps.

    >>> line = kj.LaplacianEigenmaps(kj.RBF(), n_components=1).fit([0, 1, 2, 3, 4])
    >>> print(np.argsort(line([0.5, 3.5, 1.5])[:, 0]))
    [1 2 0]
    """

    n_components: int = 2
    solver: EigenSolver = Lanczos()

    def validate(self) -> None:
        super().validate()
        check_count(self.n_components, "n_components")
        check_eigen_solver(self.solver)

    def fit(self, X: Any, *, mask: Any = None) -> "GraphEmbedding":
        """The embedding."""
        model, rows, kept = self._checked(X, None, mask)
        fitted = _eigenmaps(model, rows.values, kept).named(rows)
        return fitted.info.deliver(fitted, self.solver.on_failure)


class DiffusionMap(MatrixModel):
    """Coordinates $\\lambda_j^t \\psi_j$, whose distances are those between walks of `time` steps.

    The walk is on $K_{ij} / (q_i q_j)^\\alpha$, where $q$ holds the row sums of $K$, which must not
    be negative. With `alpha=1` the map follows the shape of the data and not their density. Each
    $\\psi_j$ has unit variance under the stationary distribution.

    >>> line = kj.DiffusionMap(kj.RBF(), n_components=1, time=2.0).fit([0, 1, 2, 3, 4])
    >>> print(np.argsort(line([0.5, 3.5, 1.5])[:, 0]))
    [1 2 0]
    """

    n_components: int = 2
    time: Parameter = positive(default=1.0, allow_zero=True, max_ndim=0)
    alpha: Parameter = positive(default=1.0, allow_zero=True, max_ndim=0)
    solver: EigenSolver = Lanczos()

    def validate(self) -> None:
        super().validate()
        check_count(self.n_components, "n_components")
        check_eigen_solver(self.solver)

    def fit(self, X: Any, *, sample_weight: Any = None, mask: Any = None) -> "GraphEmbedding":
        """The embedding. A weight counts as that many copies of its row."""
        model, rows, weights = self._checked(X, sample_weight, mask)
        fitted = _diffusion(model, rows.values, weights).named(rows)
        return fitted.info.deliver(fitted, self.solver.on_failure)


class SpectralClustering(MatrixModel):
    """The normalised cut: k-means on the first `n_clusters - 1` `LaplacianEigenmaps`.

    >>> clusters = kj.SpectralClustering(kj.RBF(), n_clusters=2).fit([0, 1, 2, 3, 7, 8])
    >>> print(clusters.labels, clusters.predict([3.5, 9]))
    [0 0 0 0 1 1] [0 1]
    """

    n_clusters: int = 2
    n_starts: int = 10
    solver: EigenSolver = Lanczos()

    def validate(self) -> None:
        super().validate()
        check_count(self.n_clusters, "n_clusters", 2)
        check_count(self.n_starts, "n_starts")
        check_eigen_solver(self.solver)

    def fit(self, X: Any, *, mask: Any = None, key: Array | None = None) -> "SpectralClusters":
        """The clusters. Without a key the starts of k-means are always the same."""
        model, rows, kept = self._checked(X, None, mask)
        fitted = _clusters(model, rows.values, kept, key)
        fitted = fitted.replace(graph=fitted.graph.named(rows))
        return fitted.info.deliver(fitted, self.solver.on_failure)


class GraphEmbedding(Embedding):
    """What fitting `LaplacianEigenmaps` or a `DiffusionMap` returns.

    A new point takes one step of the walk to the fitted rows, which gives those their own
    coordinates back. Far from all of them, its coordinates fade to zero.

    Attributes:
        function: for each component the sum over the neighbours, and last the degree.
        slopes, offsets: that sum is divided by `slopes * degree + offsets * k(x, x)`.
    """

    slopes: Array = data()
    offsets: Array = data()

    def __call__(self, X: Any) -> Array:
        """The coordinates of any points: `(m, n_components)`."""
        return unless_overflowed(_extend(self, self.function.accept(X).values), self.embedding)


@jax.jit
def _extend(graph: GraphEmbedding, X: PyTree) -> Array:
    sums, own = graph.function.outputs(X), graph.function.kernel.variances(X)
    offsets = graph.offsets + _FAINT * jnp.eye(len(graph.offsets))
    return _divide(sums[:, :-1], sums[:, -1:, None] * graph.slopes + own[:, None, None] * offsets)


def _divide(rows: Array, divisors: Array) -> Array:
    """Each row times the inverse of its matrix, which is diagonal in value like `Eigenpairs.block`.

    Two terms of the series give two derivatives.
    """
    diagonal = jnp.diagonal(divisors, axis1=1, axis2=2)
    rest, quotient = divisors * (1 - jnp.eye(rows.shape[1])), safe_divide(rows, diagonal)
    for _ in range(2):
        quotient = safe_divide(rows - jnp.sum(quotient[:, :, None] * rest, axis=1), diagonal)
    return quotient


class SpectralClusters(Module):
    """What `SpectralClustering.fit` returns. Clusters are numbered as by `KernelKMeans`.

    Attributes:
        graph: the embedding, which is differentiable.
        clusters: k-means in its coordinates.
    """

    graph: GraphEmbedding
    clusters: Clusters
    info: Info = data()

    @property
    def labels(self) -> Array:
        """The cluster of each fitted row; -1 if it is masked, or after a failed fit."""
        return self.clusters.labels

    def predict(self, X: Any) -> Array:
        """The clusters of any points, or -1 after a failed fit. Traceable."""
        return nearest_centre(self.clusters.sizes, self.clusters.function.outputs(self.graph(X)))


def _walk(
    K: KernelMatrix, weights: Array, degrees: Array, shift: float, model: Any, k: int
) -> tuple[Eigenpairs, Array]:
    """The eigenpairs of `shift + walk`, which moves in proportion to `K * weights`.

    The second result holds its eigenvectors `f`, with `sum(weights * degrees * f**2) = 1`.
    """
    mass = weights * degrees
    root = safe_sqrt(mass)[:, None]
    scale, constant = safe_divide(weights[:, None], root), safe_divide(root, safe_sqrt(mass.sum()))

    def varying(V: Array) -> Array:
        return (root > 0) * V - constant * dot(constant.T, V)

    def multiply(V: Array) -> Array:
        V = varying(V)
        return varying(scale * (K @ (scale * V)) + shift * V)

    pairs = model.solver.largest(multiply, len(weights), k, jnp.asarray(max(1 - shift, 0.0)))
    is_kept = weights > 0
    # The gap to 1 is all that tells the wanted vectors from the rest.
    is_apart = 1 + shift - pairs.following > epsilon() / TRUSTED_ERROR
    has_neighbours = ~is_kept | (degrees > _FAINT * K.diagonal() * weights)
    info = (
        Info.of()
        .require(is_kept.sum() > (K.numbers is not None), Status.TOO_FEW_ROWS)
        .require(jnp.isfinite(degrees).all(), Status.NOT_FINITE)
        .require(K.is_non_negative(is_kept), Status.NEGATIVE_AFFINITY)
        .require(has_neighbours.all() & is_apart, Status.DISCONNECTED)
        .also(pairs.info)
    )
    return pairs._replace(info=pairs.info.replace(code=info.code)), safe_divide(pairs.vectors, root)


@jax.jit
def _eigenmaps(model: LaplacianEigenmaps, X: PyTree, kept: Array) -> GraphEmbedding:
    K = KernelMatrix.of(model.kernel, X, model.solver.max_bytes, loops=False)
    degrees, k = (K @ kept[:, None])[:, 0], model.n_components
    pairs, f = _walk(K, kept, degrees, _SHIFT, model, k)
    is_live = pairs.values > 0
    L = pairs.block - _SHIFT * jnp.diag(is_live)
    # An outlier's entry in the symmetric problem is lost in rounding. Its neighbours' are not.
    is_faint = (degrees < 1e-4 * weighted_mean(degrees, kept)) & (kept > 0)
    stepped = _divide(safe_divide(K @ f, degrees[:, None]), L[None])
    f = jnp.where(is_faint[:, None] & (jnp.abs(jnp.diagonal(L)) > 1e-2), stepped, f)
    signs = orientation(f)
    f, L = f * signs, signs[:, None] * L * signs
    # A fitted row meets itself when it comes back as a new point: `K f = ((d - k) L + k) f`.
    offsets = jnp.eye(k) - L
    level = _SHIFT - safe_divide(dot(kept, K.diagonal()), dot(kept, degrees))
    is_resolved = _stand_out(pairs, level) | are_equal(X, kept)
    info = pairs.info.require(is_resolved | (K.diagonal() == 0).all(), Status.CANCELLATION)
    return _embedding(K, info, model, kept, f, f, jnp.diagonal(L), L, offsets)


def _stand_out(pairs: Eigenpairs, level: Array) -> Array:
    """Whether rounding leaves the vectors apart from those that a constant kernel has at `level`.

    Each has the same length however faint it is, so each must be right.
    """
    spreads, gaps = jnp.abs(pairs.values - level), -jnp.diff(pairs.values, append=pairs.following)
    is_mixed = (TRUSTED_ERROR * spreads < pairs.rounding) & (gaps < 50 * pairs.rounding)
    # In float64 such a tie comes from repeated rows, and any basis is as good as another.
    is_lost = is_single() & jnp.any(is_mixed & (pairs.values > 0))
    return (pairs.rounding <= 10 * TRUSTED_ERROR * spreads[0]) & ~is_lost


@jax.jit
def _diffusion(model: DiffusionMap, X: PyTree, weights: Array) -> GraphEmbedding:
    K, k = KernelMatrix.of(model.kernel, X, model.solver.max_bytes), model.n_components
    density = (K @ weights[:, None])[:, 0]
    shares = weights * jnp.where(density > 0, density, 1) ** -model.alpha
    degrees = (K @ shares[:, None])[:, 0]
    pairs, f = _walk(K, shares, degrees, 0.0, model, k)
    signs = orientation(f)
    f *= safe_sqrt(dot(shares, degrees))
    embedding, sources = (dot(f, pairs.power(model.time - step)) * signs for step in (0, 1))
    # A short time hardly shrinks the components that rounding hides, which matters in float32.
    exponent = model.time if is_single() else jnp.maximum(model.time, 0.5)
    is_resolved = pairs.is_resolved(exponent) | are_equal(X, weights)
    info = pairs.info.require(is_resolved, Status.CANCELLATION)
    eye = jnp.eye(k)
    return _embedding(
        K, info, model, shares / shares.max(), sources, embedding, pairs.values, eye, 0 * eye
    )


def _embedding(
    K: KernelMatrix, info: Info, model: Any, weights: Array, sources: Array, *results: Array
) -> GraphEmbedding:
    coefficients = weights[:, None] * jnp.column_stack([sources, jnp.ones_like(weights)])
    coefficients, *rest = info.guard((coefficients, *results), model.solver.on_failure)
    return GraphEmbedding(K.function(coefficients, jnp.zeros(()), info), *rest)


@jax.jit
def _clusters(
    model: SpectralClustering, X: PyTree, kept: Array, key: Array | None
) -> SpectralClusters:
    graph = _eigenmaps(
        LaplacianEigenmaps(model.kernel, model.n_clusters - 1, model.solver), X, kept
    )
    kmeans = KernelKMeans(
        Coordinates().as_kernel(),
        model.n_clusters,
        model.n_starts,
        on_failure=model.solver.on_failure,
    )
    clusters = fit_clusters(kmeans, graph.embedding, kept, key)
    return SpectralClusters(graph, clusters, graph.info.also(clusters.info))
