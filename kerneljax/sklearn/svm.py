"""The support vector machines, with their results laid out as LIBSVM's are."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from sklearn import svm
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils import check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from kerneljax.core.arrays import on_device
from kerneljax.core.failure import NumericalError, Status
from kerneljax.core.fields import data
from kerneljax.kernels.dot_product import Sigmoid
from kerneljax.kernels.precomputed import Precomputed
from kerneljax.linalg.qp.solvers import SMO, DualSolver, ProjectedGradient
from kerneljax.models.calibration import Calibrated
from kerneljax.models.labels import Labels
from kerneljax.models.multiclass import Scheme
from kerneljax.models.svm import classification, one_class, regression
from kerneljax.sklearn import buckets
from kerneljax.sklearn.base import Stored, Wrapper, checked_weights, dense, in_float64
from kerneljax.sklearn.similarity import (
    OnDevice,
    Problem,
    Similarity,
    check_no_settings,
    count,
    similarity,
)
from kerneljax.sklearn.translation import Poly, is_translatable

_SHARED = "kernel degree gamma coef0 tol cache_size max_iter"


def scale_gamma(X: Any) -> float:
    """What `gamma="scale"` stands for."""
    is_sparse = scipy.sparse.issparse(X)
    variance = X.power(2).mean() - X.mean() ** 2 if is_sparse else X.var(dtype=np.float64)
    return float(1 / (X.shape[1] * variance)) if variance > 0 else 1.0


class _LocalSMO(SMO):
    """Like LIBSVM, goes on to a stationary point where the kernel is indefinite."""

    needs_convexity = False


class _ClassWeighted(classification.SVC):
    """Keeps the classes' factors on `C` out of the sample weights, which a calibration sees."""

    factors: jax.Array = data(None)

    def train(self, rows: Any, labels: Labels, weights: Any, scheme: Scheme, start: Any) -> Any:
        return super().train(rows, labels, weights * self.factors[labels.index], scheme, start)


def _looks_indefinite(problem: Problem) -> bool:
    """Gradient steps can crawl on such a kernel for long before they meet negative curvature."""
    kernel = problem.kernel
    if isinstance(kernel, Precomputed):
        some = slice(0, problem.mask.sum(), 1 + len(problem.mask) // 64)
        values = np.linalg.eigvalsh(np.asarray(kernel.matrix)[some, some])
        return values[0] < -1e-5 * values[-1]
    return isinstance(kernel, Sigmoid) or (isinstance(kernel, Poly) and float(kernel.coef0) < 0)


class _Machine(Wrapper):
    kernel: Any
    gamma: Any
    degree: int
    coef0: float
    tol: float
    cache_size: float
    max_iter: int

    def _takes_anything(self) -> bool:
        """Whether the inputs go to the user's function as they are: strings, say."""
        return callable(self.kernel) and not is_translatable(self.kernel)

    def _training(self, X: Any, *y: Any) -> Any:
        if not self._takes_anything():
            formats = False if self.kernel == "precomputed" else "csr"
            return self._fitting(X, *y, dtype=np.float64, accept_sparse=formats)
        self._check_parameters()
        check_consistent_length(X, *y)
        return (X, *(column_or_1d(values, warn=True) for values in y)) if y else X

    def _similarity(self, X: Any) -> Similarity:
        check_no_settings(self)
        gamma = self.gamma
        if isinstance(gamma, str) and isinstance(self.kernel, str):
            gamma = scale_gamma(X) if gamma == "scale" else 1 / X.shape[1]
        self.shape_fit_ = getattr(X, "shape", (count(X),))
        settings = {"gamma": gamma, "degree": self.degree, "coef0": self.coef0}
        return similarity(self.kernel, X, settings, pairs=False)

    def _solve(self, problem: Problem, fit: Callable[[DualSolver], Any]) -> Any:
        """`fit` by the solver that suits the kernel, with any error or warning that is due."""
        if self.max_iter == 0:
            raise ValueError("max_iter must be positive, or -1 for no limit, but is 0.")
        limits = self.tol, None if self.max_iter == -1 else int(self.max_iter)
        options: Any = {"cache_bytes": int(self.cache_size * 2**20), "on_failure": "keep"}
        f = None if _looks_indefinite(problem) else fit(ProjectedGradient(*limits, **options))
        if f is None or f.info.status == Status.INDEFINITE_KERNEL:
            f = fit(_LocalSMO(*limits, **options))
        status = f.info.status
        self.fit_status_ = int(status == Status.OUT_OF_STEPS and self.max_iter != -1)
        if self.fit_status_:
            message = f"Not converged at max_iter={self.max_iter}. Raise it, or scale the inputs."
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        elif status != Status.OK:
            raise NumericalError(f.info.message.replace("Raise max_steps", "Set a large max_iter"))
        return f

    def _keep(self, source: Similarity, f: Any, groups: np.ndarray, sign: int = 1) -> np.ndarray:
        """Store the support vectors, sorted by group, and return their weights in each machine."""
        weights = sign * np.asarray(f.weights)[: len(groups)].reshape(len(groups), -1)
        support = np.flatnonzero(weights.any(axis=1))
        support = support[np.argsort(groups[support], kind="stable")]
        self.support_, weights = support.astype(np.int32), weights[support]
        self._n_support = np.bincount(groups[support], minlength=groups.max() + 1).astype(np.int32)
        self.intercept_ = bias = sign * np.asarray(f.bias).reshape(-1)
        self.support_vectors_ = np.empty((0, 0))
        if isinstance(source, OnDevice):
            self.support_vectors_ = source.X[support]
            if f.origin is not None:
                source = source.about(np.asarray(f.origin.point)[: source.X.shape[1]])
                bias = bias + sign * np.asarray(f.origin.lift)
        self._function = source.expansion(support, weights, bias)
        return weights

    @in_float64
    def _outputs(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self._function(X if self._takes_anything() else self._new_rows(X, dtype=np.float64))

    @property
    def n_support_(self) -> np.ndarray:
        """The number of support vectors, in each class if there are classes."""
        return self._n_support

    @property
    def coef_(self) -> np.ndarray:
        """For the linear kernel, the slopes of each machine. Read-only."""
        if self.kernel != "linear":
            raise AttributeError(f'coef_ needs kernel="linear", not {self.kernel!r}.')
        slopes = self._function.slopes.T  # pyright: ignore
        slopes.flags.writeable = False
        return slopes


class SVC(_Machine, svm.SVC):
    """`sklearn.svm.SVC`, fitted by `kj.SVC`. `kernel` may also be any of ours.

    `max_iter` and `n_iter_` count working sets. With `probability=True` the probabilities are
    those of `kj.Calibrated`, and `predict` still counts votes.

    >>> from kerneljax.sklearn import SVC
    >>> X, y = [[0, 0], [1, 1], [0, 1], [1, 0]], ["same", "same", "other", "other"]
    >>> print(SVC(C=100).fit(X, y).predict([[0.9, 0.9], [0.1, 0.9]]))
    ['same' 'other']
    """

    _honoured = (
        f"{_SHARED} C class_weight decision_function_shape break_ties probability random_state"
    )

    @in_float64
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit one machine for each pair of classes."""
        X, y = self._training(X, y)
        check_classification_targets(y)
        classes, index = np.unique(y, return_inverse=True)
        class_weight = compute_class_weight(self.class_weight, classes=classes, y=y)
        own = checked_weights(sample_weight, y)
        weights = own * class_weight[index]
        if (present := len(np.unique(index[weights > 0]))) < 2:
            raise ValueError(f"The rows that have weight hold {present} class; SVC needs two.")
        source = self._similarity(X)
        problem = source.problem()
        kernel, rows, mask = problem
        labels = _labels(index, problem)

        def fit(solver: DualSolver) -> Any:
            if not self._has_probabilities():
                model = classification.SVC(kernel, self.C, solver)
                return model.fit(rows, labels, sample_weight=problem.padded(weights), mask=mask)
            key = jax.random.key(check_random_state(self.random_state).randint(2**31 - 1))
            model = Calibrated(_ClassWeighted(kernel, self.C, solver, jnp.asarray(class_weight)))
            return model.fit(rows, labels, sample_weight=problem.padded(own), mask=mask, key=key)

        f = self._solve(problem, fit)
        self.classes_, self.class_weight_ = classes, class_weight
        self._calibration = Stored(f.calibration)
        # Among three or more classes, LIBSVM's machines are positive for the earlier of a pair.
        weights = self._keep(source, f.function, index, 1 if len(classes) == 2 else -1)
        self.dual_coef_ = _by_opponent(weights, index[self.support_], len(classes))
        self.n_iter_ = np.full(weights.shape[1], int(f.info.count), np.int32)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """`(m,)` for two classes, and else a column for each class or for each pair."""
        outputs = self._outputs(X)
        if len(self.classes_) > 2 and self.decision_function_shape == "ovo":
            return outputs
        return self._scores(outputs)

    def _scores(self, outputs: np.ndarray) -> np.ndarray:
        if len(self.classes_) == 2:
            return outputs[:, 0]
        votes, confidence = _tally(outputs, len(self.classes_))
        return votes + confidence / (3 * (np.abs(confidence) + 1))

    def predict(self, X: Any) -> np.ndarray:
        """The class with most votes; of those that tie, the first, unless `break_ties`."""
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError('break_ties needs decision_function_shape="ovr".')
        outputs = self._outputs(X)
        if len(self.classes_) == 2:
            return self.classes_[(outputs[:, 0] >= 0).astype(int)]
        scores = (
            self._scores(outputs) if self.break_ties else _tally(outputs, len(self.classes_))[0]
        )
        return self.classes_[scores.argmax(axis=1)]

    def _has_probabilities(self) -> bool:
        return getattr(self, "probability", False) in (True,)

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class."""
        outputs = self._outputs(X)
        if self._calibration.tree is None:
            raise NotFittedError("This SVC was fitted without probability=True. Fit it again.")
        return self._probabilities(outputs)

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        return np.log(self.predict_proba(X))

    @in_float64
    def _probabilities(self, outputs: np.ndarray) -> np.ndarray:
        scores, calibration = self._scores(outputs), self._calibration.tree
        scores = scores.reshape(len(scores), -1)
        return buckets.by_blocks(
            lambda block: _calibrated(calibration, block),
            scores,
            scores.shape[1],
            len(self.classes_),
        )


@jax.jit
def _calibrated(calibration: Any, scores: jax.Array) -> jax.Array:
    return calibration(scores[:, 0] if scores.shape[1] == 1 else scores)


def _labels(index: np.ndarray, problem: Problem) -> Labels:
    """With the size of the largest pair of classes rounded to a bucket too."""
    counts, n = np.bincount(index), len(problem.mask)
    pair = buckets.bucket(int(np.sort(counts)[-2:].sum()))
    padded = on_device(problem.padded(index.astype(np.int32) + 1) - 1)
    return Labels(padded, tuple(range(len(counts))), pair if 2 * pair <= n else n)


def _by_opponent(weights: np.ndarray, index: np.ndarray, n_classes: int) -> np.ndarray:
    """`(classes - 1, rows)`: each row's weight against each class but its own."""
    machines = np.nonzero(Scheme("ovo", n_classes).code())[1].reshape(n_classes, -1)
    return np.ascontiguousarray(np.take_along_axis(weights, machines[index], axis=1).T)


def _tally(outputs: np.ndarray, n_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Each class's votes, and the sum of the outputs in its favour."""
    favours = -Scheme("ovo", n_classes).code().T.astype(np.float64)
    return np.where(outputs > 0, 0.5, -0.5) @ favours + (n_classes - 1) / 2, outputs @ favours


class SVR(_Machine, svm.SVR):
    """`sklearn.svm.SVR`, fitted by `kj.SVR`. `kernel` may also be any of ours.

    >>> from kerneljax.sklearn import SVR
    >>> f = SVR(kernel="linear", C=10, epsilon=0.5).fit([[0], [1], [2]], [0, 2, 4])
    >>> print(f.predict([[0], [2]]).round(2))
    [0.5 3.5]
    """

    _honoured = f"{_SHARED} C epsilon"

    @in_float64
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to one target for each row."""
        X, y = self._training(X, y)
        y, source = dense(y), self._similarity(X)
        problem = source.problem()
        weights = problem.padded(checked_weights(sample_weight, y))

        def fit(solver: DualSolver) -> Any:
            model = regression.SVR(problem.kernel, self.C, self.epsilon, solver)
            return model.fit(problem.X, problem.padded(y), sample_weight=weights, mask=problem.mask)

        f = self._solve(problem, fit)
        self.n_iter_ = int(f.info.count)
        self.dual_coef_ = self._keep(source, f, np.zeros(len(y), int)).T
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The predicted targets."""
        return self._outputs(X)[:, 0]


class OneClassSVM(_Machine, svm.OneClassSVM):
    """`sklearn.svm.OneClassSVM`, fitted by `kj.OneClassSVM`. `kernel` may also be any of ours.

    >>> from kerneljax.sklearn import OneClassSVM
    >>> print(OneClassSVM(nu=0.1).fit(np.linspace(-1, 1, 30)[:, None]).predict([[0], [5]]))
    [ 1 -1]
    """

    _honoured = f"{_SHARED} nu"

    @in_float64
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the region that holds the rows, all but a share `nu` at most. `y` is not used."""
        X = self._training(X)
        groups, source = np.zeros(count(X), int), self._similarity(X)
        problem = source.problem()
        weights = problem.padded(checked_weights(sample_weight, groups))

        def fit(solver: DualSolver) -> Any:
            model = one_class.OneClassSVM(problem.kernel, self.nu, solver)
            return model.fit(problem.X, sample_weight=weights, mask=problem.mask)

        f = self._solve(problem, fit)
        self.n_iter_ = int(f.info.count)
        # Support vectors on the boundary are inside, whatever residue the solver left on them.
        bias, gap = float(f.bias), min(float(f.info.residual), self.tol)
        f = f.replace(bias=bias + gap + 1e-12 * abs(bias))
        self.dual_coef_ = self._keep(source, f, groups).T
        self.offset_ = -self.intercept_
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """Positive inside the region, and negative outside."""
        return self._outputs(X)[:, 0]

    def predict(self, X: Any) -> np.ndarray:
        """1 inside the region or on its boundary, and -1 outside."""
        return np.where(self.decision_function(X) >= 0, 1, -1)
