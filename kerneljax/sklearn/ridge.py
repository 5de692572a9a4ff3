"""Kernel ridge regression, which in scikit-learn has no intercept."""

import warnings
from typing import Any, Self

import numpy as np
import scipy.linalg
from sklearn import kernel_ridge

from kerneljax.core.arrays import epsilon
from kerneljax.core.failure import Status
from kerneljax.linalg.cholesky import Cholesky
from kerneljax.models import ridge
from kerneljax.sklearn import buckets
from kerneljax.sklearn.base import Wrapper, checked_weights, dense, in_float64
from kerneljax.sklearn.similarity import (
    Affine,
    Function,
    OnDevice,
    Similarity,
    check_no_settings,
    similarity,
)


class KernelRidge(Wrapper, kernel_ridge.KernelRidge):
    """`sklearn.kernel_ridge.KernelRidge`, fitted by `kj.KernelRidge`. `kernel` may be any of ours.

    The linear kernel is solved in the space of the features when they are fewer than the rows.

    >>> from kerneljax.sklearn import KernelRidge
    >>> print(KernelRidge(1.0, kernel=kj.RBF()).fit([[0]], [4]).predict([[0]]))
    [2.]
    """

    _honoured = "alpha kernel gamma degree coef0 kernel_params"

    @in_float64
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to targets of shape `(n,)` or `(n, t)`. `alpha` may have one value for each."""
        X, y = self._fitting(X, y, multi_output=True, y_numeric=True)
        check_no_settings(self)
        Y, alpha = dense(y).reshape(X.shape[0], -1), dense(self.alpha).reshape(-1)
        if len(alpha) not in (1, Y.shape[1]) or not np.all((alpha >= 0) & (alpha < np.inf)):
            raise ValueError(
                f"alpha is {self.alpha!r} but y has shape {y.shape}. Pass one non-negative number, "
                "or one for each target."
            )
        gamma = 1 / X.shape[1] if self.gamma is None else self.gamma
        settings = {"gamma": gamma, "degree": self.degree, "coef0": self.coef0}
        source = similarity(self.kernel, X, settings, self.kernel_params)
        dual, self._function = fit_ridge(source, Y, alpha, checked_weights(sample_weight, X))
        self.dual_coef_, self.X_fit_ = dual.reshape(y.shape), X
        return self

    @in_float64
    def predict(self, X: Any) -> np.ndarray:
        """The predicted targets."""
        X = self._new_rows(X)
        return self._function(X).reshape(X.shape[0], *self.dual_coef_.shape[1:])


def fit_ridge(
    source: Similarity, Y: np.ndarray, alpha: Any, weights: np.ndarray
) -> tuple[np.ndarray, Function]:
    """The dual coefficients, and the function that they define."""
    alpha = np.broadcast_to(alpha, Y.shape[1:])
    if isinstance(source, OnDevice) and source.is_primal and alpha.all():
        return _linear(source.X, Y, alpha, weights)
    dual = np.empty_like(Y)
    for penalty in np.unique(alpha):
        dual[:, alpha == penalty] = _solve(source, Y[:, alpha == penalty], penalty, weights)
    return dual, source.expansion(np.arange(len(Y)), dual)


def _linear(
    X: np.ndarray, Y: np.ndarray, alpha: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, Function]:
    """In O(n d^2), without squaring the condition number, which timestamps would not survive."""
    roots = np.sqrt(weights)[:, None]
    U, s, Vt = scipy.linalg.svd(roots * X, full_matrices=False, lapack_driver="gesvd")
    slopes = Vt.T @ (s[:, None] / (s[:, None] ** 2 + alpha) * (U.T @ (roots * Y)))
    return weights[:, None] * (Y - X @ slopes) / alpha, Affine(slopes)


def _solve(source: Similarity, Y: np.ndarray, penalty: float, weights: np.ndarray) -> np.ndarray:
    (n, t), problem = Y.shape, source.problem()
    solver = Cholesky(on_failure="keep")
    model = ridge.KernelRidge(problem.kernel, penalty, fit_intercept=False, solver=solver)
    targets = buckets.padded(Y, len(problem.mask), buckets.output_bucket(t))
    padded = problem.padded(weights)
    f = model.fit(problem.X, targets, sample_weight=padded, mask=padded > 0)
    if f.info.status == Status.OK and not float(f.info.jitter):  # pyright: ignore
        return np.asarray(f.weights)[:n, :t]
    roots = np.sqrt(weights)[:, None]
    matrix = roots * source.gram(np.arange(n)) * roots.T + penalty * np.eye(n)
    warnings.warn(
        f"The kernel matrix plus alpha={penalty:g} is singular or indefinite, so the fit is by "
        "least squares. Raise alpha, or scale the inputs.",
        stacklevel=5,
    )
    return roots * np.linalg.lstsq(matrix, roots * Y, rcond=epsilon())[0]
