"""Labels, many classes, probabilities and the primal machine."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn import svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import PredefinedSplit
from sklearn.multiclass import OneVsRestClassifier

import kerneljax as kj
from kerneljax.models.multiclass import Scheme
from tests.helpers import check_transforms, close, differences, normal, padded

N = 90
X, NEW = normal(N, 2), normal(25, 2, seed=1)
ANGLES = np.arctan2(*(X + 0.3 * normal(N, 2, seed=2)).T)
SIX, THREE, TWO = (((ANGLES + np.pi) / (2 * np.pi) * k).astype(int) for k in (6, 3, 2))


def ours(**options):
    return kj.SVC(kj.RBF.from_gamma(0.4), 2.5, kj.ProjectedGradient(1e-11), **options)


def libsvm(**options):
    return svm.SVC(gamma=0.4, C=2.5, tol=1e-9, **options)


@pytest.mark.parametrize("y", [SIX, THREE], ids=["gathered", "masked"])
def test_one_vs_one(y):
    f, peer = ours().fit(X, y), libsvm(break_ties=True).fit(X, y)
    close(f(NEW), peer.decision_function(NEW), 1e-5)
    close(f.predict(NEW), peer.predict(NEW))


def test_many_pairs_shared_among_the_cores():
    rows, y = normal(800, 2) + 50, np.arange(800) % 8
    rows += 2 * np.c_[np.cos(y), np.sin(y)]
    f = ours().replace(kernel=kj.Linear()).fit(rows, y)
    peer = svm.SVC(kernel="linear", C=2.5, tol=1e-9, decision_function_shape="ovo")
    close(f.function(NEW + 50), -peer.fit(rows - 50, y).decision_function(NEW), 1e-4)


def test_one_vs_rest():
    peer = OneVsRestClassifier(libsvm()).fit(X, THREE)
    close(ours(multiclass="ovr").fit(X, THREE)(NEW), peer.decision_function(NEW), 1e-5)


def test_output_codes():
    f = ours(multiclass="ecoc").fit(X, SIX)
    code = f.scheme.code()
    outputs = np.array([libsvm().fit(X, signs[SIX]).decision_function(NEW) for signs in code.T]).T
    close(f(NEW), -np.maximum(0, 1 - outputs[:, None] * code).mean(axis=2), 1e-5)
    with pytest.raises(ValueError, match="6 rows but y has 3"):
        ours(multiclass=code).fit(X, THREE)


@pytest.mark.parametrize(("k", "errors"), [(5, 3), (7, 1), (26, 7)])
def test_a_code_corrects_errors(k, errors):
    scheme = Scheme("ecoc", k)
    outputs = scheme.code().astype(float)
    assert np.all(np.abs(outputs.sum(axis=0)) < k)
    for row, seed in zip(outputs, range(k), strict=True):
        row[np.random.default_rng(seed).permutation(len(row))[:errors]] *= -1
    close(scheme.scores(outputs).argmax(axis=1), np.arange(k))


@pytest.mark.parametrize(
    "names",
    [
        ["a", "b", "c"],
        [-7.0, 2.0, 1e10],
        [(0, 1), (1, 0), (1, 1)],
        [2.0, 1, "1"],
        list(np.arange(3).astype("M8[s]")),
    ],
)
def test_labels_of_any_type(names):
    expected = [names[i] for i in ours().fit(X, THREE).predict(NEW)]
    assert list(ours().fit(X, [names[i] for i in THREE]).predict(NEW)) == expected


def test_a_listed_class_may_be_absent():
    y = pd.Series(pd.Categorical(np.array(["a", "c"])[TWO]))
    f = ours().fit(X, y, classes=["c", "b", "a"])
    assert f.classes == ("a", "b", "c")
    close(f.predict_index(NEW), 2 * libsvm().fit(X, TWO).predict(NEW))


def test_the_gradient_of_one_vs_one():
    def value(p):
        return jnp.sin(ours().replace(kernel=kj.RBF(p[0]), C=p[1]).fit(X, SIX)(NEW)).sum()

    evaluate, p = jax.jit(jax.value_and_grad(value)), np.array([0.8, 2.5])
    close(evaluate(p)[1], differences(lambda p: evaluate(p)[0], p), 1e-5)


@pytest.mark.parametrize(
    ("method", "y"), [("platt", TWO), ("isotonic", TWO), ("platt", THREE), ("isotonic", THREE)]
)
def test_probabilities_match_scikit_learn(method, y):
    fold = np.argsort(np.argsort(y, kind="stable")) % 5
    options = {"method": method.replace("platt", "sigmoid"), "cv": PredefinedSplit(fold)}
    peer = CalibratedClassifierCV(libsvm(), ensemble=False, **options).fit(X, y)
    f = kj.Calibrated(ours(), method).fit(X, y)
    close(f.predict_proba(NEW), peer.predict_proba(NEW), 1e-3)
    close(f.predict(NEW), f.predict_proba(NEW).argmax(axis=1))


def test_probabilities_from_two_rows_a_class():
    f = kj.Calibrated(ours()).fit(X[:6], [0, 1, 2, 0, 1, 2])
    new = np.mgrid[-3:3:60j, -3:3:60j].reshape(2, -1).T
    close(f.predict_proba(new).sum(axis=1), np.ones(3600))
    close(f.predict(new), f.predict_proba(new).argmax(axis=1))
    assert np.any(f.predict(new) != f(new).argmax(axis=1))
    with pytest.raises(TypeError, match="Calibrated"):
        ours().fit(X, THREE).predict_proba(NEW)


def test_tiny_classes_do_not_turn_the_probabilities_around():
    blobs = 0.3 * X[:12] + 5 * (np.arange(12) >= 6)[:, None]
    for rows in (slice(4, 8), slice(3, 7), slice(12)):
        y, mask = np.arange(12) >= 6, np.isin(np.arange(12), np.arange(12)[rows])
        f = kj.Calibrated(ours().replace(C=0.01)).fit(blobs, y, mask=mask)
        assert f.predict([[0, 0], [5, 5]]).tolist() == [False, True]


def test_a_weighted_class_may_be_wholly_masked():
    f = ours(class_weight={0: 2, 2: 5}).fit(X, THREE, mask=THREE < 2)
    peer = libsvm(class_weight={0: 2}).fit(X[THREE < 2], THREE[THREE < 2])
    close(f(NEW), peer.decision_function(NEW), 1e-5)
    with pytest.raises(ValueError, match="class_weight has"):
        ours(class_weight={3: 5}).fit(X, THREE, mask=THREE < 2)


@pytest.mark.parametrize("method", ["platt", "isotonic"])
def test_the_gradient_of_a_probability_with_masked_rows(method):
    (wide, mask), y = padded(X), padded(TWO)[0]

    def value(p):
        model = kj.Calibrated(ours().replace(C=p[0]), method)
        return model.fit(wide, y, mask=mask).predict_proba(NEW)[:, 1].sum()

    evaluate, p = jax.jit(jax.value_and_grad(value)), np.array([2.5])
    close(
        evaluate(p)[0],
        kj.Calibrated(ours(), method).fit(X, TWO).predict_proba(NEW)[:, 1].sum(),
        1e-7,
    )
    close(evaluate(p)[1], differences(lambda p: evaluate(p)[0], p), 1e-4)


def test_the_primal_matches_libsvm(dtype):
    weights = np.random.default_rng(0).uniform(0, 2, N)
    peer = svm.SVC(kernel="linear", C=2.5, tol=1e-9).fit(X, TWO, weights)
    tol, error = (1e-7, 1e-5) if dtype == "float64" else (1e-3, 2e-3)
    model = kj.LinearSVC(C=2.5, solver=kj.Newton(tol))
    f = model.fit(X + 100, TWO, sample_weight=weights)
    close(f(NEW + 100), peer.decision_function(NEW), error)
    close(f.weights, peer.coef_[0], error)


@pytest.mark.float32
def test_the_primal_refuses_what_the_cast_ruins():
    with pytest.raises(kj.NumericalError, match="x64"):
        kj.LinearSVC().fit(1.7e9 + np.arange(360.0), np.arange(360) > 100)


def test_the_primal_on_features_with_many_classes():
    model = kj.LinearSVC(lambda X: jnp.c_[X, X**2], 2.5, kj.Newton(1e-7))
    peer = svm.SVC(kernel="linear", C=2.5, tol=1e-9).fit(np.c_[X, X**2], SIX)
    f = model.fit(X, SIX)
    close(f(NEW), peer.decision_function(np.c_[NEW, NEW**2]), 1e-4)
    close(model.fit(X, SIX, start=f)(NEW), f(NEW), 1e-5)


@pytest.mark.slow
def test_the_primal_under_every_transform():
    def value(p):
        model = kj.LinearSVC(lambda X: jnp.tanh(p[0] * X), p[1], kj.Newton(0.05))
        return jnp.sin(model.fit(X, TWO)(NEW)).sum()

    check_transforms(lambda: (value, jnp.array([0.7, 1.3])))


@pytest.mark.float32
def test_the_primal_on_unscaled_inputs(dataset):
    table = dataset("svmguide1_train.csv")
    y = 2 * table.pop("label").to_numpy() - 1
    f, peer = kj.LinearSVC().fit(table, y), svm.SVC(kernel="linear").fit(table, y)
    objective = lambda w, b: w @ w / 2 + np.maximum(0, 1 - y * (table.to_numpy() @ w + b)).sum()
    found = objective(np.asarray(f.weights, float), float(f.bias))
    assert found < 1.0001 * objective(peer.coef_[0], peer.intercept_)
