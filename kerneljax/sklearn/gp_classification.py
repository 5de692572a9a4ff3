"""Gaussian process classification: one Laplace approximation for each class, or pair of them."""

from functools import cached_property
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array
from scipy.spatial.distance import cdist
from scipy.special import log_expit
from sklearn import gaussian_process
from sklearn.base import BaseEstimator
from sklearn.gaussian_process.kernels import RBF, ConstantKernel
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from kerneljax.kernels.base import Kernel
from kerneljax.linalg.cholesky import Cholesky
from kerneljax.models.gp.laplace import LaplaceGP
from kerneljax.models.labels import Labels
from kerneljax.sklearn import buckets, evidence, posterior
from kerneljax.sklearn.base import Wrapper, in_float64
from kerneljax.sklearn.translation import is_translatable

# The variance of the latent function from which a search for one of our kernels also starts.
_LATENT_VARIANCE = 4.0
# A lengthscale of 1 correlates rows this far apart by under 4e-6, and this near by over 0.9999.
_TOO_FAR, _TOO_NEAR = 5.0, 0.01
# Beside a spread this wide it is a needle, even if the rows come in tight bursts.
_TOO_WIDE = 100.0


class GaussianProcessClassifier(Wrapper, gaussian_process.GaussianProcessClassifier):
    """`sklearn.gaussian_process.GaussianProcessClassifier`, computed by `kj.LaplaceGP`.

    `kernel` may also be any of ours, which is tuned from values scaled to the data as well as from
    those given. With over two classes, `kernel_` is then a tuple. The default kernel is fixed at
    unit scale, as there, unless the inputs are far from that scale: then it is tuned likewise.

    >>> from kerneljax.sklearn import GaussianProcessClassifier
    >>> gp = GaussianProcessClassifier().fit([[-3], [-2], [2], [3]], ["a", "a", "b", "b"])
    >>> print(gp.predict([[-3], [3]]), gp.predict_proba([[0]]).round(2))
    ['a' 'b'] [[0.5 0.5]]
    """

    _honoured = "kernel optimizer n_restarts_optimizer copy_X_train random_state multi_class n_jobs"
    _parameter_constraints = evidence.with_our_kernels(gaussian_process.GaussianProcessClassifier)

    def fit(self, X: Any, y: Any) -> Self:
        """Tune a kernel for each binary problem, unless `optimizer` is None, and find its mode."""
        if self._is_theirs():
            self._check_parameters()
            return super().fit(X, y)
        X, y = self._fitting(X, y, accept_sparse=False)
        check_classification_targets(y)
        if len(classes := np.unique(y)) < 2:
            raise ValueError(f"y has 1 class, {classes[0]}; a classifier needs two.")
        names = "optimizer", "n_restarts_optimizer", "copy_X_train", "random_state"
        model: Any = BinaryLaplace(*self._start(X), **{name: getattr(self, name) for name in names})
        if len(classes) > 2:
            is_pairwise = self.multi_class == "one_vs_one"
            scheme = OneVsOneClassifier if is_pairwise else OneVsRestClassifier
            model = scheme(model, n_jobs=self.n_jobs)
        self.base_estimator_ = model.fit(X, y)
        self.classes_, self.n_classes_ = classes, len(classes)
        values = [part.log_marginal_likelihood_value_ for part in self._parts()]
        self.log_marginal_likelihood_value_ = np.mean(values)
        return self

    def _start(self, X: np.ndarray) -> tuple[Any, bool]:
        """The kernel, and whether its search also starts from values scaled to the data."""
        if self.kernel is not None:
            return self.kernel, isinstance(self.kernel, Kernel)
        if self.optimizer is None or _suits_unit_scale(X):
            return ConstantKernel(1.0, "fixed") * RBF(1.0, "fixed"), False
        return evidence.default_kernel(X, _LATENT_VARIANCE), True

    def _is_theirs(self) -> bool:
        return self.kernel is not None and not is_translatable(self.kernel)

    def _parts(self) -> list[Any]:
        return getattr(self.base_estimator_, "estimators_", [self.base_estimator_])

    def _checked(self, X: Any) -> Any:
        if self._is_theirs() and not self.kernel.requires_vector_input:  # pyright: ignore
            return self._new_rows(X, accept_sparse=False, ensure_2d=False, dtype=None)
        return self._new_rows(X, accept_sparse=False)

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest labels."""
        X = self._checked(X)
        return self.base_estimator_.predict(X)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class, averaged over the latent function."""
        X = self._checked(X)
        if isinstance(self.base_estimator_, OneVsOneClassifier):
            raise ValueError('Probabilities need multi_class="one_vs_rest", not "one_vs_one".')
        return self.base_estimator_.predict_proba(X)

    def latent_mean_and_variance(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """For two classes, the posterior of the log-odds of the later."""
        X = self._checked(X)
        if self.n_classes_ > 2:
            raise ValueError(f"There is one latent function for 2 classes, not {self.n_classes_}.")
        return self._parts()[0].latent_mean_and_variance(X)

    @property
    def kernel_(self) -> Any:
        """The tuned kernel, or with over two classes one for each binary problem."""
        kernels = tuple(part.kernel_ for part in self._parts())
        return kernels if len(kernels) > 1 and isinstance(kernels[0], Kernel) else super().kernel_

    def log_marginal_likelihood(
        self, theta: Any = None, eval_gradient: bool = False, clone_kernel: bool = True
    ) -> Any:
        """Its mean over the binary problems. `theta` serves them all, or has a share for each."""
        check_is_fitted(self)
        if theta is None or eval_gradient or self.n_classes_ == 2 or self._is_theirs():
            return super().log_marginal_likelihood(theta, eval_gradient, clone_kernel)
        parts = self._parts()
        if np.size(theta) == len(parts) * parts[0]._n_dims:
            shares = np.split(np.asarray(theta), len(parts))
        else:
            shares = [theta] * len(parts)
        pairs = zip(parts, shares, strict=True)
        return np.mean(
            [part.log_marginal_likelihood(own, False, clone_kernel) for part, own in pairs]
        )


def _suits_unit_scale(X: np.ndarray) -> bool:
    """Whether a lengthscale of 1 relates a typical row to some other, yet tells the rows apart."""
    distances = cdist(X[:: 1 + len(X) // 128], X)
    nearest = np.min(distances, axis=1, where=distances > 0, initial=np.inf)
    if not distances.any():  # all rows are one, and have no scale
        return True
    return bool(np.median(nearest) < _TOO_FAR) and _TOO_NEAR < evidence.spread(X) < _TOO_WIDE


class BinaryLaplace(BaseEstimator):
    """One problem of two classes, on checked inputs: what `base_estimator_` is or holds."""

    def __init__(
        self,
        kernel: Any,
        scales_to_data: bool,
        optimizer: Any,
        n_restarts_optimizer: int,
        copy_X_train: bool,
        random_state: Any,
    ) -> None:
        self.kernel, self.optimizer = kernel, optimizer
        self.n_restarts_optimizer, self.random_state = n_restarts_optimizer, random_state
        self.scales_to_data, self.copy_X_train = scales_to_data, copy_X_train

    @in_float64
    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        vars(self).pop("L_", None)
        self.classes_, self.y_train_ = np.unique(y, return_inverse=True)
        self.X_train_ = X.copy() if self.copy_X_train else X
        search = self._evidence(self.kernel)
        variance = _LATENT_VARIANCE if self.scales_to_data else None
        self.kernel_, self._n_dims = search.maximise(self, variance), len(search.theta)

        source, n = evidence.on_rows(self.kernel_, X), len(X)
        kernel, rows, mask = source.problem()
        post = _model(kernel).condition(rows, self._labels(), mask=mask)
        self._posterior = posterior.stored(post, kernel, self.kernel_)
        weights = np.asarray(post.expansion.weights)[:n]
        self._mean = source.expansion(np.arange(n), weights[:, None])
        self.pi_, self.W_sr_ = self.y_train_ - weights, np.array(post.curvature.roots)[0, :n]
        # The log-odds, by way of pi (1 - pi), which keeps its digits where pi rounds to 1.
        odds = np.maximum(self.pi_, 1 - self.pi_) / np.maximum(self.W_sr_, 1e-300)
        mode = np.sign(self.pi_ - 0.5) * 2 * np.log(odds)
        fit = log_expit(np.where(self.y_train_, mode, -mode)).sum() - weights @ mode / 2
        self.log_marginal_likelihood_value_ = fit - float(posterior.log_det(post.curvature.factors))
        return self

    def _labels(self) -> Labels:
        n = buckets.bucket(len(self.y_train_))
        return Labels(jax.device_put(buckets.padded(self.y_train_, n)), (0, 1), n)

    def _evidence(self, kernel: Any) -> evidence.Evidence:
        return evidence.Evidence(kernel, self.X_train_, _log_density, self._labels())

    @cached_property
    @in_float64
    def L_(self) -> np.ndarray:
        return posterior.unpacked(self._posterior.tree.curvature.factors, len(self.pi_))

    @in_float64
    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.classes_[(self._mean(X)[:, 0] > 0).astype(int)]

    @in_float64
    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        post = self._posterior.tree
        return buckets.by_blocks(post.predict_proba, X, posterior.width(post), 2)

    @in_float64
    def latent_mean_and_variance(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._mean(X)[:, 0], posterior.variances(self._posterior.tree, X)[:, 0]

    @in_float64
    def log_marginal_likelihood(
        self, theta: Any = None, eval_gradient: bool = False, clone_kernel: bool = True
    ) -> Any:
        return evidence.log_marginal_likelihood(self, theta, eval_gradient, clone_kernel)


def _model(kernel: Kernel) -> LaplaceGP:
    return LaplaceGP(kernel, solver=Cholesky(on_failure="keep"))


def _log_density(kernel: Kernel, X: Array, mask: Array, labels: Labels) -> Array:
    value, info = _model(kernel).log_marginal_likelihood(X, labels, mask=mask, return_info=True)
    return info.guard(value)
