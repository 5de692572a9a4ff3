import jax
import numpy as np
import pytest
from sklearn.svm import SVC, SVR

import kerneljax as kj
from tests.helpers import close, normal, regression

pytestmark = pytest.mark.float32


def test_a_wild_target_does_not_move_an_svr():
    X, y = regression(60)
    y[0] = 1e10
    close(kj.SVR(kj.RBF()).fit(X, y)(X), SVR(gamma=0.5).fit(X, np.minimum(y, 1e3)).predict(X), 2e-3)


def test_at_most_a_share_nu_is_left_outside():
    X, _ = regression(60)
    assert np.mean(kj.OneClassSVM(kj.RBF(0.1), 0.1).fit(X).predict(X) < 0) <= 0.1


@pytest.mark.parametrize(
    "names", [np.array(["2020-01-01", "2021-01-01"], "M8[ns]"), np.array([1, 2**63 + 5], "u8")]
)
def test_labels_come_back_as_they_were_given(names):
    labels = names[[0, 0, 1, 1]]
    predicted = kj.SVC(kj.RBF()).fit([0, 1, 5, 6], labels).predict([0, 1, 5, 6])
    assert predicted.dtype.kind == labels.dtype.kind
    assert np.array_equal(predicted, labels)


def test_a_linear_kernel_far_from_the_origin():
    X, y = regression(60)
    f = kj.SVC(2 * kj.Linear() + 1).fit(X + 100, y > 2)
    peer = SVC(kernel="linear", C=2, tol=1e-9).fit(X, y > 2)
    close(f.compact()(X + 100), peer.decision_function(X), 1e-3)
    close(f.bias, peer.intercept_[0] - 100 * peer.coef_.sum(), 1e-3)
    close(f.rkhs_norm(), np.linalg.norm(peer.coef_) / np.sqrt(2), 1e-3)


def test_a_large_cost_is_right_or_refused():
    X, new = normal(300, 2), normal(20, 2, seed=1)
    y = np.sin(1.5 * X[:, 0]) + 0.5 * X[:, 1] + 0.4 * normal(300, seed=2) > 0
    expected = SVC(gamma=0.5, C=1e3, tol=1e-6).fit(X, y).decision_function(new)
    close(kj.SVC(kj.RBF(), 1e3).fit(X, y)(new), expected, 5e-3)
    with pytest.raises(kj.NumericalError, match="x64"):
        kj.SVC(kj.RBF(), 1e4).fit(X, y)


def test_float32_labels_are_the_classes_that_they_round():
    x, y = [0, 1, 5, 6], np.float32([0.1, 0.1, 0.7, 0.7])
    model = kj.SVC(kj.RBF(), classes=(0.1, 0.7))
    assert np.array_equal(model.fit(x, y).predict(x), y)
    assert np.all(model.replace(class_weight={0.1: 1e-3}).fit(x, y).predict(x) == y[-1])
    with jax.enable_x64(True):
        assert jax.jit(lambda y: model.labels(x, y).index)(y).tolist() == [0, 0, 1, 1]


@pytest.mark.float32
def test_a_prediction_that_overflows_raises():
    f = kj.SVR(kj.Polynomial(3)).fit([0.0, 0.5, 1.0], [0.0, 1.0, 3.0])
    with pytest.raises(kj.NumericalError, match="overflows"):
        f([1e20])
