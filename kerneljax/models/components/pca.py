"""Kernel principal component analysis."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import safe_divide, safe_sqrt, take, weighted_mean, weighted_variance
from kerneljax.core.failure import Info, Status
from kerneljax.core.fields import data
from kerneljax.core.inputs import as_rows, check_count
from kerneljax.linalg.eigen import EigenSolver, Lanczos, check_eigen_solver
from kerneljax.linalg.platform import tuning
from kerneljax.linalg.products import dot, inner
from kerneljax.linalg.tiles import map_rows
from kerneljax.models.components.matrix import Embedding, KernelMatrix, MatrixModel, are_equal
from kerneljax.models.linear import Expansion
from kerneljax.optimize.minimize import minimize


class KernelPCA(MatrixModel):
    """The directions of most variance in feature space: the top eigenvectors of the centred $K$.

    A fit takes some ten products with $K$, of O(n^2 n_components) each. With a map to D features as
    the kernel, such as `kj.nystrom_features`, it takes O(n D) memory and no O(n^2) step.
    Components beyond the rank are zero.

    >>> pca = kj.KernelPCA(kj.Linear(), n_components=2).fit([[0, 0], [3, 4], [9, 12]])
    >>> print(pca.embedding[:, 0].round(2), pca.eigenvalues.round())
    [-6.67 -1.67  8.33] [117.   0.]
    """

    n_components: int = 2
    solver: EigenSolver = Lanczos()

    def validate(self) -> None:
        super().validate()
        check_count(self.n_components, "n_components")
        check_eigen_solver(self.solver)

    def fit(self, X: Any, *, sample_weight: Any = None, mask: Any = None) -> "PrincipalComponents":
        """The components. A weight counts as that many copies of its row."""
        model, rows, weights = self._checked(X, sample_weight, mask)
        fitted = _fit(model, rows.values, weights, sample_weight is not None).named(rows)
        return fitted.info.deliver(fitted, self.solver.on_failure)


class PrincipalComponents(Embedding):
    """What `KernelPCA.fit` returns. Scales and signs are those of scikit-learn.

    Attributes:
        function: the projections of a point's centred features.
        embedding: those of the fitted rows.
        eigenvalues: n times the variance of each component.
        eigenvectors: `(n, n_components)`, orthonormal.
        mean: the kernel mean embedding of the rows.
        X: the rows.
        spreads: the squared distance of each from the mean in feature space, or -1 if masked.
    """

    eigenvectors: Array = data()
    mean: Expansion = data()
    X: PyTree = data()
    spreads: Array = data()

    def nearest(self, Z: Any) -> Array:
        """For coordinates `(m, n_components)`, the fitted rows that are nearest in feature space.

        These indices are the pre-images for strings and graphs. They are -1 after a failed fit.
        """
        return _nearest(self, self._coordinates(Z))

    def pre_image(self, Z: Any, *, return_info: bool = False) -> Any:
        """Inputs whose features lie nearest to the points with the coordinates `Z`.

        Each is a local minimum, found from the `nearest` row by the kernel's gradient in its input.
        `pca.pre_image(pca(X))` denoises `X`.

        >>> pca = kj.KernelPCA(kj.Linear(), 1).fit([[0, 0], [3, 4], [9, 12]])
        >>> print(pca.pre_image(pca([[10, 5]])).round(2))
        [[6. 8.]]
        """
        if not isinstance(self.X, jax.Array):
            raise TypeError(
                f"pre_image moves inputs continuously, which {type(self.X).__name__} cannot be. "
                "Use nearest, which picks from the fitted rows."
            )
        X, info = _pre_images(self, self._coordinates(Z))
        return info.deliver_number(X, return_info)

    def _coordinates(self, Z: Any) -> Array:
        values = as_rows(Z, "Z").values
        if jnp.shape(values)[1:] != self.eigenvalues.shape:
            raise ValueError(
                f"Z has shape {jnp.shape(values)} but the embedding has shape "
                f"{self.embedding.shape}. Pass one column a component."
            )
        return values


@jax.jit(static_argnames="is_weighted")
def _fit(model: KernelPCA, X: PyTree, weights: Array, is_weighted: bool) -> PrincipalComponents:
    K = KernelMatrix.of(model.kernel, X, model.solver.max_bytes)
    shares, roots = safe_divide(weights, weights.sum()), safe_sqrt(weights)[:, None]
    means = (K @ shares[:, None])[:, 0]
    level = dot(shares, means)

    def centred(V: Array) -> Array:
        return roots * V - shares[:, None] * jnp.sum(roots * V, axis=0)

    def multiply(V: Array) -> Array:
        product = K @ centred(V)
        return roots * (product - dot(shares, product))

    pairs = model.solver.largest(
        multiply, len(weights), model.n_components, dot(weights, abs(means))
    )
    coefficients = centred(dot(pairs.vectors, pairs.power(-0.5)))
    bias = -dot(means, coefficients)
    # A light row's entry in an eigenvector is lost in rounding, so weights cost another product.
    embedding = K @ coefficients + bias if is_weighted else dot(pairs.vectors, pairs.power(0.5))
    info = pairs.info.require(weights.any(), Status.TOO_FEW_ROWS).require(
        pairs.is_resolved(0.5) | are_equal(X, weights), Status.CANCELLATION
    )
    is_kept = weights > 0
    results = (
        coefficients,
        bias,
        is_kept[:, None] * embedding,
        pairs.values,
        pairs.vectors,
    )
    coefficients, bias, *results = info.guard(results, model.solver.on_failure)
    spreads = jnp.where(is_kept, jnp.maximum(K.diagonal() - 2 * means + level, 0), -1)
    mean = K.function(shares, jnp.zeros_like(level))
    f = K.function(coefficients, bias, info)
    return PrincipalComponents(f, *results, mean=mean, X=X, spreads=spreads)


@jax.jit
def _nearest(pca: PrincipalComponents, Z: Array) -> Array:
    def search(Z: Array) -> Array:
        distances = jnp.where(pca.spreads < 0, jnp.inf, pca.spreads) - 2 * inner(Z, pca.embedding)
        return jnp.where(jnp.isnan(distances).any(axis=1), -1, jnp.argmin(distances, axis=1))

    return map_rows(search, Z, max(1, tuning().tile ** 2 // len(pca.spreads)))


@jax.jit
def _pre_images(pca: PrincipalComponents, Z: Array) -> tuple[Array, Info]:
    # In units of the data's spread, on both sides, one tolerance suits all data.
    is_kept = pca.spreads >= 0
    unit = jax.lax.stop_gradient(safe_sqrt(weighted_variance(pca.X, is_kept)))
    spread = jax.lax.stop_gradient(weighted_mean(pca.spreads, is_kept))

    def solve(target: tuple[Array, Array]) -> tuple[Array, Array]:
        z, start = target
        weights = dot(pca.function.weights, z) + pca.mean.weights
        f = pca.mean.replace(weights=weights)

        def distance(step: Array) -> Array:
            x = (start + unit * step)[None]
            return 1 + safe_divide(f.kernel.variances(x)[0] - 2 * f.outputs(x)[0], spread)

        result = minimize(distance, jnp.zeros_like(start))
        return start + unit * result.params, result.info.code

    starts = jax.lax.stop_gradient(take(pca.X, _nearest(pca, Z)))
    X, codes = jax.lax.map(solve, (Z, starts))
    # A kernel with a kink has minima on it, where a search stalls.
    codes = jnp.where(codes == Status.STALLED.value, 0, codes)
    info = Info.of().also(pca.info).require(~codes.any(), codes.max())
    return info.guard(X), info
