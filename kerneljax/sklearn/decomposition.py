"""Kernel principal component analysis."""

from typing import Any, Self

import numpy as np
import scipy.linalg
from sklearn import decomposition
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from kerneljax.linalg.eigen import Eigh, Lanczos
from kerneljax.models.components import pca
from kerneljax.sklearn import buckets
from kerneljax.sklearn.base import FLOATS, Wrapper, dense, in_float64, like
from kerneljax.sklearn.ridge import fit_ridge
from kerneljax.sklearn.similarity import (
    Affine,
    Function,
    OnDevice,
    Similarity,
    check_no_settings,
    similarity,
)

# Eigenvalues below this share of the largest count as zero, as they do in scikit-learn.
_LEAST_SHARE = 1e-12


class KernelPCA(Wrapper, decomposition.KernelPCA):
    """`sklearn.decomposition.KernelPCA`, fitted by `kj.KernelPCA`. `kernel` may be any of ours.

    Every `eigen_solver` but `"dense"` is `kj.Lanczos`, which is deterministic. The linear kernel is
    decomposed in the space of the features when they are fewer than the rows.

    >>> from kerneljax.sklearn import KernelPCA
    >>> print(KernelPCA().fit_transform([[0, 0], [3, 4], [9, 12]]).T.round(2))
    [[-6.67 -1.67  8.33]]
    """

    _honoured = (
        "n_components kernel gamma degree coef0 kernel_params alpha fit_inverse_transform "
        "eigen_solver tol max_iter remove_zero_eig random_state copy_X"
    )

    @in_float64
    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the components; with `fit_inverse_transform`, also a ridge from them to `X`."""
        X = self._fitting(X, dtype=FLOATS, copy=self.copy_X)
        check_no_settings(self)
        if self.fit_inverse_transform and self.kernel == "precomputed":
            raise ValueError("fit_inverse_transform needs the inputs, not a precomputed kernel.")
        self.gamma_ = 1 / X.shape[1] if self.gamma is None else self.gamma
        source, n = self._similarity(X), X.shape[0]
        count = min(self.n_components or n, n)
        if isinstance(source, OnDevice) and source.is_primal:
            values, vectors, self._function = self._of_features(source.X, count)
        else:
            values, vectors, self._function = self._of_kernel(source, n, count)
        self.eigenvalues_, self.eigenvectors_, self.X_fit_ = like(X, values), like(X, vectors), X
        if self.fit_inverse_transform:
            embedding = vectors * np.sqrt(values)
            source = self._similarity(embedding)
            self.dual_coef_, self._inverse = fit_ridge(source, dense(X), self.alpha, np.ones(n))
            self.X_transformed_fit_ = like(X, embedding)
        return self

    def _similarity(self, X: Any) -> Similarity:
        settings = {"gamma": self.gamma_, "degree": self.degree, "coef0": self.coef0}
        return similarity(self.kernel, X, settings, self.kernel_params)

    def _kept(self, count: int, values: np.ndarray, *columns: np.ndarray) -> list[np.ndarray]:
        """The components to report, of arrays with a last axis for them. Spare ones are zero."""
        rank = min(int(np.sum(values > _LEAST_SHARE * values[0])), count)
        count = rank if self.remove_zero_eig or self.n_components is None else count
        return [buckets.padded(x[..., :rank], *x.shape[:-1], count) for x in (values, *columns)]

    def _of_features(self, X: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, Function]:
        mean = X[0] + (X - X[0]).mean(axis=0)
        U, s, Vt = scipy.linalg.svd(X - mean, full_matrices=False, lapack_driver="gesvd")
        signs = np.sign(U[np.abs(U).argmax(axis=0), np.arange(len(s))])
        values, vectors, slopes = self._kept(count, s**2, U * signs, Vt.T * signs)
        return values, vectors, Affine(slopes, origin=mean)

    def _of_kernel(
        self, source: Similarity, n: int, count: int
    ) -> tuple[np.ndarray, np.ndarray, Function]:
        kernel, X, mask = source.problem()
        # Lanczos works in blocks of 8 vectors, of which it keeps two spare.
        size = len(mask) if 4 * count > len(mask) else count + (6 - count) % 8
        solver = Lanczos(tol=self.tol or None, max_steps=self.max_iter or Lanczos.max_steps)
        solver = Eigh() if self.eigen_solver == "dense" else solver
        found = pca.KernelPCA(kernel, size, solver).fit(X, mask=mask)
        f: Any = found.function
        arrays = found.eigenvalues, found.eigenvectors, f.weights, f.bias
        values, vectors, weights, bias = self._kept(count, *map(np.asarray, arrays))
        return values, vectors[:n], source.expansion(np.arange(n), weights[:n], bias)

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:  # pyright: ignore
        """The coordinates of the fitted rows."""
        self.fit(X)
        return self.eigenvectors_ * np.sqrt(self.eigenvalues_)

    @in_float64
    def transform(self, X: Any) -> np.ndarray:
        """The coordinates of any rows."""
        X = self._new_rows(X, dtype=FLOATS)
        return like(X, self._function(X))

    @in_float64
    def inverse_transform(self, X: Any) -> np.ndarray:
        """Inputs with about these coordinates, by the ridge that `fit_inverse_transform` fits."""
        check_is_fitted(self)
        if not self.fit_inverse_transform or not hasattr(self, "_inverse"):
            raise NotFittedError("inverse_transform needs a fit with fit_inverse_transform=True.")
        X = check_array(X, dtype=FLOATS)  # pyright: ignore
        if X.shape[1] != (count := len(self.eigenvalues_)):
            raise ValueError(f"X has shape {X.shape}, but there are {count} components.")
        return like(X, self._inverse(X))
