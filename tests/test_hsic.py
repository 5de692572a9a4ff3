import jax
import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel

import kerneljax as kj
from tests.helpers import close, normal, padded, regression


def direct(K, L, estimator="biased"):
    n = len(K)
    if estimator == "biased":
        H = np.eye(n) - 1 / n
        return np.sum((H @ K @ H) * L) / n**2
    K, L = K - np.diag(np.diag(K)), L - np.diag(np.diag(L))
    total = (
        np.sum(K * L) + K.sum() * L.sum() / ((n - 1) * (n - 2)) - 2 * K.sum(0) @ L.sum(0) / (n - 2)
    )
    return total / (n * (n - 3))


def grams(X, y):
    return rbf_kernel(X, gamma=0.1), rbf_kernel(y[:, None], gamma=0.7)


def kernels():
    return kj.RBF.from_gamma(0.1), kj.RBF.from_gamma(0.7)


@pytest.mark.parametrize("estimator", ["biased", "unbiased"])
@pytest.mark.parametrize(("n", "d"), [(7, 1), (1111, 9)])
def test_is_the_direct_formula(estimator, n, d, dtype):
    X, y = regression(n, d)
    expected = direct(*grams(X, y), estimator)
    close(kj.hsic(*kernels(), X, y, estimator), expected, 2e-5 if dtype == "float32" else 1e-11)


def test_alignments():
    X, y = regression()
    (K, L), T = grams(X, y), np.outer(y, y)
    for estimator in ("biased", "unbiased"):
        KL, KK, LL = (direct(*pair, estimator) for pair in [(K, L), (K, K), (L, L)])
        close(kj.cka(*kernels(), X, y, estimator), KL / np.sqrt(KK * LL))
    close(kj.alignment(kernels()[0], X, y), direct(K, T) / np.sqrt(direct(K, K) * direct(T, T)))
    cosine = np.sum(K * T) / np.linalg.norm(K) / np.linalg.norm(T)
    close(kj.alignment(kernels()[0], X, y, centered=False), cosine)


def test_dhsic():
    (X, y), z = regression(), normal(40, seed=5)
    matrices = np.array([*grams(X, y), np.outer(z, z)])
    expected = (
        matrices.prod(0).mean() + matrices.mean((1, 2)).prod() - 2 * matrices.mean(1).prod(0).mean()
    )
    (X_, mask), (y_, _), (z_, _) = map(padded, (X, y, z))
    close(kj.dhsic([*kernels(), kj.Linear()], [X_, y_, z_], mask=mask), expected)
    close(kj.dhsic(kernels(), [X, y]), direct(*grams(X, y)))


def test_each_variable_has_its_own_bandwidth():
    X, y = regression()
    statistic = lambda A, B: kj.hsic(*(kj.RBF(kj.median_distance(Z)) for Z in (A, B)), A, B)
    close(statistic(1e4 * y, X), statistic(X, y))


def test_a_constant_variable_gives_exactly_zero(dtype):
    X, constant = normal(30, 2), np.full(30, 0.1)
    assert kj.hsic(*kernels(), X, constant) == kj.cka(*kernels(), X, constant) == 0
    assert np.isfinite(jax.grad(lambda X: kj.cka(*kernels(), X, constant))(X)).all()


def test_bad_input():
    with pytest.raises(ValueError, match=r"Y has shape \(4, 1\) but X has shape \(5, 1\)"):
        kj.hsic(*kernels(), np.arange(5), np.arange(4))
    with pytest.raises(ValueError, match="at least 4 rows"):
        kj.hsic(*kernels(), [1, 2, 3], [1, 2, 3])


def test_selection_finds_an_interaction_among_features_of_any_scale():
    X = normal(300, 12)
    y = np.sign(X[:, 3] * X[:, 8]) + 0.6 * X[:, 5]
    assert sorted(kj.hsic_select(None, None, X * 10.0 ** np.arange(-6, 6), y, 3).tolist()) == [
        3,
        5,
        8,
    ]
