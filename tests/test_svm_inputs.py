import numpy as np
import pytest
from sklearn.svm import SVR

import kerneljax as kj
from tests.helpers import close, regression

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
