"""The SVM wrappers against scikit-learn's own."""

import jax
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal
from sklearn import svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process.kernels import Matern, WhiteKernel
from sklearn.metrics.pairwise import rbf_kernel

import kerneljax as kj
import kerneljax.sklearn as ks
from kerneljax.optimize.folds import as_folds
from tests.helpers import close, normal, regression

pytestmark = pytest.mark.float32  # the wrappers must not need the flag
slow = lambda *values: pytest.param(*values, marks=pytest.mark.slow)
X, y = regression(60, 3)
NEW = normal(150, 3, seed=5)
WEIGHTS = np.exp(0.5 * normal(60, seed=6))
TWO = np.where(y > 2, "up", "down")
FOUR = np.array([7, 3, 9, 5])[np.digitize(y, np.quantile(y, [0.2, 0.5, 0.7]))]


def both(name, *data, fit=(), **parameters):
    return (
        getattr(library, name)(tol=1e-8, **parameters).fit(*data, **dict(fit))
        for library in (ks, svm)
    )


def same_machines(ours, theirs):
    # LIBSVM caches its kernel in float32.
    for name in ("support_", "n_support_", "support_vectors_", "shape_fit_", "fit_status_"):
        assert_array_equal(getattr(ours, name), getattr(theirs, name), strict=True)
    close(ours.dual_coef_, theirs.dual_coef_, 1e-3)
    close(ours.intercept_, theirs.intercept_, 1e-4)
    assert np.shape(ours.n_iter_) == np.shape(theirs.n_iter_)
    assert not {name for name in vars(theirs) if name[0] != "_"} - set(dir(ours))


@pytest.mark.parametrize(
    ("labels", "parameters"),
    [
        (TWO, {"class_weight": {"up": 3.0}}),
        (TWO, {"gamma": "auto"}),
        (FOUR, {"class_weight": "balanced", "gamma": 0.7}),
        (FOUR, {"decision_function_shape": "ovo"}),
        (FOUR, {"break_ties": True}),
        slow(X.argmax(axis=1), {"kernel": "linear"}),
        slow(TWO, {"kernel": "poly", "degree": 5, "coef0": 0.6}),
        slow(TWO, {"kernel": Matern(1.7) + WhiteKernel(0.3)}),
    ],
)
def test_svc(labels, parameters):
    ours, theirs = both("SVC", X, labels, fit={"sample_weight": WEIGHTS}, C=2.5, **parameters)
    if callable(ours.kernel):
        theirs.support_vectors_ = X[theirs.support_]
    same_machines(ours, theirs)
    close(ours.class_weight_, theirs.class_weight_)
    close(ours.decision_function(NEW), theirs.decision_function(NEW), 1e-4)
    assert_array_equal(ours.predict(NEW), theirs.predict(NEW), strict=True)
    assert hasattr(ours, "coef_") == hasattr(theirs, "coef_")
    if hasattr(theirs, "coef_"):
        close(ours.coef_, theirs.coef_, 1e-4)


def test_tied_votes_go_to_the_first_class_unless_broken():
    labels, new = np.arange(60) % 4, normal(250, 3, seed=8)
    ours, theirs = both("SVC", X, labels)
    first = ours.predict(new)
    assert_array_equal(first, theirs.predict(new))
    assert np.any(first != ours.set_params(break_ties=True).predict(new))


def test_svr():
    ours, theirs = both("SVR", X, y, fit={"sample_weight": WEIGHTS}, C=2.5, epsilon=0.2)
    same_machines(ours, theirs)
    close(ours.predict(NEW), theirs.predict(NEW), 1e-5)


@pytest.mark.slow
def test_one_class():
    ours, theirs = both("OneClassSVM", X, fit={"sample_weight": WEIGHTS}, nu=0.3)
    same_machines(ours, theirs)
    close(ours.offset_, theirs.offset_, 1e-5)
    close(ours.score_samples(NEW), theirs.score_samples(NEW), 1e-5)
    assert_array_equal(ours.predict(NEW), theirs.predict(NEW), strict=True)
    assert np.mean(ks.OneClassSVM(nu=0.1, gamma=2.0).fit_predict(X) < 0) <= 0.1


@pytest.mark.slow
def test_matrices_and_functions_of_anything():
    K, cross = rbf_kernel(X, gamma=0.4), rbf_kernel(NEW, X, gamma=0.4)
    ours, theirs = both("SVC", K, TWO, kernel="precomputed")
    same_machines(ours, theirs)
    close(ours.decision_function(cross), theirs.decision_function(cross), 1e-5)

    words = ["cat", "cart", "dog", "dot", "act", "god", "tact", "goad"]
    shared = lambda A, B: np.array([[len(set(a) & set(b)) for b in B] for a in A])
    ours, theirs = both("SVC", words, ["c" in word for word in words], kernel=shared)
    close(ours.decision_function(["coat", "do"]), theirs.decision_function(["coat", "do"]), 1e-5)
    with pytest.raises(ValueError, match=r"shape \(8, 2\), where \(8, 8\)"):
        ks.SVC(kernel=lambda A, B: np.ones((8, 2))).fit(words, [0, 1] * 4)


def test_sparse_inputs():
    sparse = scipy.sparse.csr_array(np.maximum(X, 0))
    ours, theirs = both("SVC", sparse, TWO)
    close(ours.decision_function(sparse), theirs.decision_function(sparse), 1e-5)
    huge = scipy.sparse.csr_array((10**6, 10**8))
    with pytest.raises(MemoryError, match="made dense"):
        ks.OneClassSVM().fit(huge)


def test_timestamps_and_large_targets():
    steps = np.arange(60.0)[:, None]
    seconds, wave = 1.7e9 + steps, np.sin(steps[:, 0] / 9)
    expected = svm.SVR(tol=1e-8).fit(steps, wave).predict(steps + 0.5)
    found = ks.SVR(tol=1e-8).fit(seconds, 1e6 + wave).predict(seconds + 0.5)
    close(found - 1e6, expected, 1e-4)


@pytest.mark.slow
def test_a_linear_kernel_far_from_the_origin():
    theirs = svm.SVR(kernel="linear", tol=1e-8).fit(X, y)
    ours = ks.SVR(kernel="linear", tol=1e-8).fit(X + 1.7e9, y)
    close(ours.coef_, theirs.coef_, 1e-4)
    close(ours.predict(NEW + 1.7e9), theirs.predict(NEW), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sigmoid", "shifted", "one pair"])
def test_an_indefinite_kernel_reaches_a_stationary_point(kind):
    K = {"sigmoid": np.tanh(0.9 * X @ X.T), "shifted": X @ X.T - 9, "one pair": np.eye(60)}[kind]
    if kind == "one pair":  # which a sample of the even rows does not show
        i, j = (2 * np.argmax(TWO[1::2] == label) + 1 for label in ("up", "down"))
        K[i, j] = K[j, i] = 40
    assert np.linalg.eigvalsh(K)[0] < -1
    kernel, inputs = (kind, X) if kind == "sigmoid" else ("precomputed", K)
    model = ks.SVC(kernel=kernel, gamma=0.9, C=3.0, tol=1e-6).fit(inputs, TWO)
    weights = np.zeros(60)
    weights[model.support_] = np.abs(model.dual_coef_[0])
    margins = np.where(TWO == "up", 1, -1) * model.decision_function(inputs)
    assert margins[weights < 3].min() > 1 - 1e-5
    assert margins[weights > 0].max() < 1 + 1e-5


@pytest.mark.slow
def test_max_iter_warns():
    with pytest.warns(ConvergenceWarning, match="max_iter=1"):
        model = ks.SVC(C=100.0, max_iter=1).fit(X, TWO)
    assert (model.fit_status_, model.n_iter_[0]) == (1, 1)


@pytest.mark.slow
@pytest.mark.skipif("probability" not in svm.SVC().get_params(), reason="scikit-learn dropped it")
@pytest.mark.parametrize("class_weight", [None, {1: 6.0}])
def test_probabilities(class_weight):
    labels = (y > 2).astype(int)
    options = {"gamma": 0.4, "tol": 1e-8, "class_weight": class_weight}
    assert not hasattr(ks.SVC(), "predict_proba")
    model = ks.SVC(**options, probability=True, random_state=0).fit(X, labels)
    p = model.predict_proba(NEW)
    assert_array_equal(model.predict(NEW), svm.SVC(**options).fit(X, labels).predict(NEW))
    # On the same folds, Platt's curve is the one that scikit-learn fits.
    key = jax.random.key(np.random.RandomState(0).randint(2**31 - 1))
    with jax.enable_x64(True):
        held_out = as_folds(5, 60, labels, None, key).rows
    splits = [(np.setdiff1d(np.arange(60), rows), rows) for rows in held_out]
    peer = CalibratedClassifierCV(svm.SVC(**options), cv=splits, ensemble=False).fit(X, labels)
    close(p, peer.predict_proba(NEW), 1e-4)


def test_bad_fits_are_named():
    with pytest.raises(ValueError, match="hold 1 class"):
        ks.SVC().fit(X, TWO, sample_weight=TWO == "up")
    with pytest.raises(ValueError, match="Negative"):
        ks.SVR().fit(X, y, sample_weight=WEIGHTS - 1)
    with pytest.raises(ValueError, match="must be square"):
        ks.SVC(kernel="precomputed").fit(X, TWO)
    with pytest.raises(kj.NumericalError, match="NaN or infinite"):
        ks.SVR(kernel=lambda A, B: np.inf * rbf_kernel(A, B)).fit(X, y)
