"""The feature maps, which for one `random_state` draw what scikit-learn's draw."""

import functools
import math
import warnings
from typing import Any, Self

import jax
import numpy as np
import scipy.linalg
import scipy.sparse
from jaxtyping import Array
from sklearn import kernel_approximation
from sklearn.utils import check_random_state
from threadpoolctl import ThreadpoolController

from kerneljax.linalg.products import dot
from kerneljax.linalg.special import cos_and_sin
from kerneljax.sklearn import buckets
from kerneljax.sklearn.base import FLOATS, Wrapper, dense, in_float64, like
from kerneljax.sklearn.similarity import check_no_settings, similarity


class Nystroem(Wrapper, kernel_approximation.Nystroem):
    """`sklearn.kernel_approximation.Nystroem`. `kernel` may also be any of ours.

    The landmarks are uniform, as there; `kj.nystrom_features` chooses better ones.

    >>> from kerneljax.sklearn import Nystroem
    >>> features = Nystroem(kj.RBF(2.0), n_components=3).fit_transform([[0], [1], [2]])
    >>> print(f"{features[0] @ features[2]:.4f}")
    0.6065
    """

    _honoured = "kernel gamma coef0 degree kernel_params n_components random_state"

    @in_float64
    def fit(self, X: Any, y: Any = None) -> Self:
        """Draw the landmarks, and find the inverse root of their kernel matrix."""
        X = self._fitting(X, dtype=FLOATS)
        check_no_settings(self)
        if self.n_components > (n := X.shape[0]):
            message = f"n_components is {self.n_components}, but X has only {n} rows to give."
            warnings.warn(message, stacklevel=3)
        index = check_random_state(self.random_state).permutation(n)[: self.n_components]
        is_matrix = isinstance(self.kernel, str) and self.kernel == "precomputed"
        rows, own = (X, index) if is_matrix else (X[index], np.arange(len(index)))
        source = similarity(self.kernel, rows, self._settings(X.shape[1]), self.kernel_params)
        root = _inverse_root(source.gram(own))
        self._function = source.expansion(own, root.T)
        self.components_, self.component_indices_ = X[index], index
        self.normalization_, self._n_features_out = like(X, root), len(index)
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"  # so that folds cut both axes
        return tags

    def _settings(self, n_features: int) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in ("gamma", "degree", "coef0")}
        given = {name: value for name, value in given.items() if value is not None}
        if not isinstance(self.kernel, str) or self.kernel == "precomputed":
            if given:
                raise ValueError(f"{', '.join(given)} can only go with the name of a kernel.")
            return {}
        gamma = 1.0 if self.kernel == "chi2" else 1 / n_features
        defaults = {"gamma": gamma, "degree": 3, "coef0": 1}
        if unknown := (self.kernel_params or {}).keys() - defaults.keys():
            raise ValueError(f"The kernel {self.kernel!r} does not take {sorted(unknown)}.")
        return defaults | (self.kernel_params or {}) | given

    @in_float64
    def transform(self, X: Any) -> np.ndarray:
        """The features, `(m, n_components)`."""
        X = self._new_rows(X, dtype=FLOATS)
        return like(X, self._function(X))


_thread_pools = functools.cache(ThreadpoolController)


def _inverse_root(K: np.ndarray) -> np.ndarray:
    # On a small matrix, BLAS's threads spend longer waiting for cores than they save.
    with _thread_pools().limit(limits=1 if len(K) <= 256 else None, user_api="blas"):
        values, vectors = scipy.linalg.eigh(K, driver="evd")
        # Rounding leaves negative values, whose sign would make the root depend on the last digit.
        least = max(1e-12, np.finfo(np.float64).eps * np.abs(values).max())
        signs = np.where(values < -len(K) * least, -1, 1)
        return (vectors * signs / np.sqrt(np.maximum(np.abs(values), least))) @ vectors.T


class RBFSampler(Wrapper, kernel_approximation.RBFSampler):
    """`sklearn.kernel_approximation.RBFSampler`, with its transform compiled.

    `kj.fourier_features` takes other kernels, and has less error for a number of features.

    >>> from kerneljax.sklearn import RBFSampler
    >>> features = RBFSampler(n_components=4096, random_state=0).fit_transform([[0], [1]])
    >>> print(f"{features[0] @ features[1]:.1f}")
    0.4
    """

    _honoured = "gamma n_components random_state"

    def fit(self, X: Any, y: Any = None) -> Self:
        """Draw the frequencies and the phases."""
        self._check_parameters()
        return super().fit(X, y)

    @in_float64
    def transform(self, X: Any) -> np.ndarray:
        """The features, `(m, n_components)`."""
        X = self._new_rows(X, dtype=FLOATS)
        d, count = self.random_weights_.shape
        if scipy.sparse.issparse(X):  # whose product is cheaper as it is
            return like(X, super().transform(X))
        width, columns = buckets.feature_bucket(1, d), buckets.output_bucket(count)
        weights = buckets.padded(dense(self.random_weights_), width, columns)
        draws = jax.device_put((weights, buckets.padded(dense(self.random_offset_), columns)))
        height = math.sqrt(2 / count)
        return like(X, buckets.by_blocks(lambda X: _waves(X, *draws, height), X, width, count))


@jax.jit
def _waves(X: Array, weights: Array, offsets: Array, height: float) -> Array:
    return height * cos_and_sin(dot(X, weights) + offsets)[0]
