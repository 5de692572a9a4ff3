"""Logistic regression and the perceptron against their linear counterparts in scikit-learn."""

import jax
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Perceptron, SGDClassifier
from sklearn.metrics import log_loss

import kerneljax as kj
from tests.helpers import close, differences, normal, padded
from tests.test_laplace import NEW, labelled

WEIGHTS = 0.5 + np.abs(normal(30, seed=3))
LOGISTIC = lambda C=2.5, **options: kj.KernelLogistic(kj.Linear(), C, **options)


def linear(X, y, weights=None, C=2.5, **options):
    # scikit-learn 1.10 deprecates C for its reciprocal.
    options |= {"alpha": 1 / C} if hasattr(LogisticRegression(), "alpha") else {"C": C}
    return LogisticRegression(solver="newton-cg", tol=1e-12, **options).fit(X, y, weights)


@pytest.mark.parametrize("classes", [2, 3])
def test_linear_kernel_is_logistic_regression(classes):
    X, index = labelled(classes)
    y = np.array(["c", "a", "b"])[index]
    f = LOGISTIC(class_weight={"a": 3.0}).fit(X + 5, y, sample_weight=WEIGHTS)
    peer = linear(X + 5, y, WEIGHTS, class_weight={"a": 3.0})
    close(f(NEW + 5), peer.decision_function(NEW + 5), 1e-7)
    close(f.predict_proba(NEW + 5), peer.predict_proba(NEW + 5), 1e-7)
    assert (f.predict(NEW + 5) == peer.predict(NEW + 5)).all()


def test_masked_rows_and_a_class_with_no_rows_change_nothing():
    X, y = labelled(2, 23)
    (rows, mask), (labels, _) = padded(X), padded(y)
    f = LOGISTIC().fit(rows, labels, mask=mask, classes=(0, 1, 2))
    # Two functions of a softmax each carry half the difference, which halves the penalty.
    close(f.predict_proba(NEW), np.c_[linear(X, y, C=5.0).predict_proba(NEW), np.zeros(4)], 1e-7)
    with pytest.raises(kj.NumericalError, match="one class"):
        LOGISTIC().fit(rows, labels, sample_weight=labels == 1, mask=mask)


@pytest.mark.slow
def test_loss_is_the_held_out_log_loss_with_its_derivatives():
    (X, y), folds = labelled(2), np.arange(30) % 3

    def expected(C):
        p = np.zeros((30, 2))
        for held in folds == np.arange(3)[:, None]:
            p[held] = linear(X[~held], y[~held], C=C[0]).predict_proba(X[held])
        return log_loss(y, p)

    loss = lambda C: LOGISTIC(C).loss(X, y, folds=folds)
    slope, curvature = jax.jit(jax.value_and_grad(jax.grad(loss)))(2.5)
    close(loss(2.5), expected([2.5]), 1e-7)
    close(slope, differences(expected, [2.5], 1e-3)[0], 1e-4)
    close(curvature, differences(lambda C: differences(expected, C, 1e-2)[0], [2.5], 1e-2)[0], 1e-3)


@pytest.mark.slow
@pytest.mark.float32
def test_several_tiles_at_any_cost_and_far_from_the_origin():
    X, y = labelled(3, 150)
    for C in (1e-6, 2.5, 100.0):
        f = LOGISTIC(C).fit(X + 1000, y)
        close(f.predict_proba(NEW + 1000), linear(X, y, C=C).predict_proba(NEW), 3e-3)


@pytest.mark.parametrize("classes", [2, 3])
def test_linear_kernel_is_the_perceptron(classes):
    X, y = labelled(classes)
    options = {"max_iter": 7, "tol": None, "shuffle": False, "penalty": None, "eta0": 1.0}
    peers = (
        Perceptron(**options),
        SGDClassifier("perceptron", learning_rate="constant", average=True, **options),
    )
    (rows, mask), (labels, _), (weights, _) = padded(X), padded(y), padded(WEIGHTS)
    for averaged, peer in zip([False, True], peers, strict=True):
        model = kj.KernelPerceptron(kj.Linear(), epochs=7, averaged=averaged)
        f = model.fit(rows, labels, sample_weight=weights, mask=mask)
        close(f(NEW), peer.fit(X, y, sample_weight=WEIGHTS).decision_function(NEW))


@pytest.mark.slow
def test_a_faint_kernel_decides_the_perceptrons_ties_in_float32_too():
    X, y = labelled(2)
    fit = lambda: kj.KernelPerceptron(kj.RBF(0.25)).fit(X, y).weights
    double = np.asarray(fit())
    with jax.enable_x64(False):
        close(fit(), double, 1e-5)


@pytest.mark.slow
def test_tune_finds_the_lengthscale_of_a_ring_in_any_units():
    X = 3e4 * normal(60, 2)
    y = np.linalg.norm(X, axis=1) > 3.5e4
    result = kj.tune(kj.KernelLogistic(kj.RBF()), X, y)
    assert result.info.ok
    assert result.loss < 0.3 * np.log(2)
    assert (result.params.fit(X, y).predict([[0, 0], [5e4, 0]]) == [False, True]).all()


def test_perceptron_separates_what_no_line_does():
    X = normal(30, 2)
    y = X.prod(axis=1) > 0
    f = kj.KernelPerceptron(kj.RBF(0.4)).fit(X, y)
    assert (f.predict(X) == y).all()
    assert f.info.residual == 0
    with pytest.raises(ValueError, match="epochs"):
        kj.KernelPerceptron(kj.RBF(), epochs=0)
