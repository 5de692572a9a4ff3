"""Gaussian process regression."""

from functools import cached_property
from typing import Any, Self

import numpy as np
from jaxtyping import Array
from sklearn import gaussian_process
from sklearn.utils.validation import validate_data

from kerneljax.kernels.base import Kernel
from kerneljax.linalg.cholesky import Cholesky
from kerneljax.models.gp.exact import GP
from kerneljax.sklearn import buckets, posterior
from kerneljax.sklearn.base import Stored, Wrapper, dense, in_float64
from kerneljax.sklearn.evidence import (
    Evidence,
    default_kernel,
    log_marginal_likelihood,
    on_rows,
    with_our_kernels,
)
from kerneljax.sklearn.translation import is_translatable

# Targets this many deviations from zero are an offset, which no stationary prior should explain.
_FAR_FROM_ZERO = 100


class GaussianProcessRegressor(Wrapper, gaussian_process.GaussianProcessRegressor):
    """`sklearn.gaussian_process.GaussianProcessRegressor`, computed by `kj.GP`.

    `kernel` may also be any of ours, and `kernel_` is of the type that was given. Ours, and the
    default, are tuned from values scaled to the data as well as from those given. `jitter_` is what
    had to be added to the matrix's diagonal, relative to its mean: nearly always zero.

    >>> from kerneljax.sklearn import GaussianProcessRegressor
    >>> seconds = 1.7e9 + 60.0 * np.arange(40)[:, None]
    >>> gp = GaussianProcessRegressor().fit(seconds, 1e6 + np.sin(np.arange(40) / 3))
    >>> print(f"{gp.predict([[1.7e9 + 90]])[0]:.2f}")
    1000000.48
    """

    _honoured = (
        "kernel alpha optimizer n_restarts_optimizer normalize_y copy_X_train n_targets "
        "random_state"
    )
    _parameter_constraints = with_our_kernels(gaussian_process.GaussianProcessRegressor)
    # None before a fit, and after one that was left to scikit-learn.
    _posterior: Stored | None = None

    @in_float64
    def fit(self, X: Any, y: Any) -> Self:
        """Tune the kernel, unless `optimizer` is None, and condition on the data."""
        self._check_parameters()
        vars(self).pop("L_", None)
        if self.kernel is not None and not is_translatable(self.kernel):
            self._posterior = None
            return super().fit(X, y)
        X, y = validate_data(self, X, y, multi_output=True, y_numeric=True)
        Y = dense(y).reshape(len(X), -1)
        if self.n_targets not in (None, Y.shape[1]):
            raise ValueError(f"n_targets is {self.n_targets}, but y has shape {y.shape}.")
        if np.size(self.alpha) not in (1, len(Y)) or np.ndim(self.alpha) > 1:
            raise ValueError(
                f"alpha has shape {np.shape(self.alpha)} but y has shape {y.shape}. Pass a scalar, "
                "or one value for each row."
            )
        self._noise = np.broadcast_to(dense(self.alpha), len(Y)).copy()
        if not np.all((self._noise >= 0) & (self._noise < np.inf)):
            raise ValueError("alpha must be finite and non-negative.")

        self._offset, self._unit = self._standard(Y)
        Y = (Y - self._offset) / self._unit
        self.X_train_ = X.copy() if self.copy_X_train else X
        self.y_train_ = Y.reshape(y.shape)
        variance = float(np.mean(Y**2)) or 1.0
        kernel = default_kernel(X, variance) if self.kernel is None else self.kernel
        is_free = self.kernel is None or isinstance(kernel, Kernel)
        self.kernel_ = self._evidence(kernel).maximise(self, variance if is_free else None)
        self._condition()
        return self

    def _standard(self, Y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What the targets are measured from, and in."""
        mean, deviation = Y.mean(axis=0), Y.std(axis=0)
        varies = deviation > 10 * np.finfo(np.float64).eps * np.abs(mean)
        if self.normalize_y:
            return mean, np.where(varies, deviation, 1)
        is_default = self.kernel is None and self.optimizer is not None
        is_offset = is_default & varies & (np.abs(mean) > _FAR_FROM_ZERO * deviation)
        return np.where(is_offset, mean, 0), np.ones_like(mean)

    def _padded_data(self) -> tuple[np.ndarray, np.ndarray]:
        n = buckets.bucket(len(self.y_train_))
        Y = self.y_train_.reshape(len(self.y_train_), -1)
        return buckets.padded(Y, n), buckets.padded(self._noise, n)

    def _evidence(self, kernel: Any) -> Evidence:
        return Evidence(kernel, self.X_train_, _log_density, *self._padded_data())

    def _condition(self) -> None:
        source, (Y, noise) = on_rows(self.kernel_, self.X_train_), self._padded_data()
        kernel, X, mask = source.problem()
        post: Any = _model(kernel, noise).condition(X, Y, mask=mask)
        self._posterior = posterior.stored(post, kernel, self.kernel_)
        n, t = len(source.X), Y.shape[1]
        weights = np.array(np.asarray(post.expansion.weights)[:n])
        self.alpha_, self.jitter_ = weights.reshape(self.y_train_.shape), float(post.info.jitter)
        self._mean = source.expansion(np.arange(n), weights * self._unit, self._offset)
        volume = float(posterior.log_det(post.whitener)) + n / 2 * np.log(2 * np.pi)
        self.log_marginal_likelihood_value_ = -np.sum(Y[:n] * weights) / 2 - t * volume

    @cached_property
    @in_float64
    def L_(self) -> np.ndarray:
        """The lower Cholesky factor of the kernel matrix plus `alpha`, unpacked on first use."""
        if self._posterior is None:
            raise AttributeError("L_ exists only after fit.")
        return posterior.unpacked(self._posterior.tree.whitener, len(self.X_train_))

    @in_float64
    def predict(self, X: Any, return_std: bool = False, return_cov: bool = False) -> Any:
        """The mean, and the deviation or the covariance if asked. Before a fit, the prior's."""
        if self._posterior is None and not isinstance(self.kernel, Kernel):
            return super().predict(X, return_std, return_cov)
        if return_std and return_cov:
            raise RuntimeError("Ask for return_std or return_cov, not for both.")
        X = dense(validate_data(self, X, reset=False))
        if self._posterior is None:
            mean, unit = np.zeros((len(X), self.n_targets or 1)), np.ones(self.n_targets or 1)
        else:
            mean, unit = self._mean(X), self._unit
        results = [mean]
        if return_std:
            results.append(np.sqrt(self._variance(X)) * unit)
        if return_cov:
            results.append(self._covariance(X)[:, :, None] * unit**2)
        results = [result[..., 0] if len(unit) == 1 else result for result in results]
        return tuple(results) if len(results) > 1 else results[0]

    def _variance(self, X: np.ndarray) -> np.ndarray:
        if self._posterior is None:
            kernel = on_rows(self.kernel, X).kernel
            return buckets.by_blocks(kernel.diag, X, X.shape[1], 1)
        return posterior.variances(self._posterior.tree, X)

    def _covariance(self, X: np.ndarray) -> np.ndarray:
        if self._posterior is None:
            return on_rows(self.kernel, X).gram(np.arange(len(X)))
        post, m = self._posterior.tree, len(X)
        rows = buckets.padded_rows(X, buckets.bucket(m), posterior.width(post))
        return np.asarray(post.covariance(rows))[:m, :m]

    @in_float64
    def log_marginal_likelihood(
        self, theta: Any = None, eval_gradient: bool = False, clone_kernel: bool = True
    ) -> Any:
        """Its value at `theta`, or at `kernel_`; with `eval_gradient`, its gradient too."""
        if self._posterior is None:
            return super().log_marginal_likelihood(theta, eval_gradient, clone_kernel)
        return log_marginal_likelihood(self, theta, eval_gradient, clone_kernel)


def _model(kernel: Kernel, noise: Any) -> GP:
    return GP(kernel, noise, solver=Cholesky(on_failure="keep"))


def _log_density(kernel: Kernel, X: Array, mask: Array, Y: Array, noise: Array) -> Array:
    return _model(kernel, noise).log_marginal_likelihood(X, Y, mask=mask)
