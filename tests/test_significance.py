import itertools

import jax
import numpy as np
import pytest
from scipy.stats import binom, chisquare

import kerneljax as kj
from kerneljax.stats import resampling
from tests.helpers import KEY, close, normal, padded

pytestmark = pytest.mark.float32

# Each takes two (n, 2) arrays that are independent standard normals under its null.
TESTS = {
    "mmd": lambda X, Y, key, k=None, mask=None: kj.mmd_test(
        k, X, Y, 99, key=key, mask_x=mask, mask_y=mask
    ),
    "hsic": lambda X, Y, key, k=None, mask=None: kj.hsic_test(k, k, X, Y, 99, key=key, mask=mask),
    "ksd": lambda X, Y, key, k=None, mask=None: kj.ksd_test(
        k, lambda x: -x, Y, 99, key=key, mask=mask
    ),
}
ALTERNATIVES = {
    "mmd": lambda X, Y: Y * [1, 0.2],
    "hsic": lambda X, Y: np.cos(3 * X) + 0.1 * Y,
    "ksd": lambda X, Y: Y + 0.8,
}


@pytest.mark.parametrize("name", TESTS)
@pytest.mark.slow
def test_level_and_power_of_the_defaults(name):
    X, Y, keys = normal(300, 50, 2), normal(300, 50, 2, seed=1), jax.random.split(KEY, 300)
    pvalues = jax.jit(jax.vmap(lambda *a: TESTS[name](*a).pvalue))
    low, high = binom.interval(0.99, 300, 0.05)
    assert low <= np.sum(pvalues(X, Y, keys) <= 0.0501) <= high
    assert np.mean(pvalues(X, ALTERNATIVES[name](X, Y), keys) <= 0.0501) > 0.8


@pytest.mark.parametrize("name", TESTS)
def test_the_key_decides_and_masked_rows_do_not(name):
    X, Y, k = normal(30, 2), normal(30, 2, seed=1), kj.RBF(1.3)
    result = TESTS[name](X, Y, KEY, k)
    statistic = {
        "mmd": kj.mmd2(k, X, Y),
        "hsic": kj.hsic(k, k, X, Y),
        "ksd": kj.ksd(k, lambda x: -x, Y),
    }
    close(result.statistic, statistic[name], 1e-3)
    close(result.pvalue, (1 + np.sum(result.null >= result.statistic)) / 100, 1e-6)
    assert not np.allclose(TESTS[name](X, Y, jax.random.key(1), k).null, result.null)
    (X, mask), (Y, _) = padded(X), padded(Y)
    close(TESTS[name](X, Y, KEY, k, mask).null, result.null, 1e-4)


@pytest.mark.parametrize("name", ["mmd", "hsic"])
def test_defaults_ignore_units_and_handle_constants_and_nan(name):
    X, Y, test = normal(30, 2), normal(30, 2, seed=1), TESTS[name]
    units = np.array([1e4, 1])
    assert test(units * X, units * Y, KEY).pvalue == test(X, Y, KEY).pvalue
    constant = np.full((30, 2), 0.1)
    assert test(constant if name == "mmd" else X, constant, KEY).pvalue == 1
    with pytest.raises(kj.NumericalError, match="x64"):
        test(1.7e9 + 10 * X, 1.7e9 + 10 * Y, KEY)
    X[3, 0] = np.nan
    result = jax.vmap(test, (0, None, None))(X[None], Y, KEY)
    assert np.isnan(result.pvalue).all()
    assert not result.info.ok.any()


def test_the_null_of_unequal_samples_holds_the_statistics_of_true_splits():
    Z, k = normal(7), kj.RBF(0.8)
    splits = [list(s) for s in itertools.combinations(range(7), 2)]
    exact = np.array([kj.mmd2(k, Z[s], np.delete(Z, s)) for s in splits])
    gaps = np.abs(kj.mmd_test(k, Z[:2], Z[2:], key=KEY).null[:, None] - exact)
    assert gaps.min(axis=0).max() < 1e-6
    assert gaps.min(axis=1).max() < 1e-6


def test_many_tiles_and_ties():
    # Equal proportions give the least statistic of any split, which many splits tie with.
    x = np.arange(600) % 2
    assert kj.mmd_test(kj.RBF(0.8), x, x[::-1], key=KEY).pvalue == 1
    y = np.arange(600) // 2 % 2
    result = kj.hsic_test(kj.RBF(0.8), kj.RBF(0.8), x, y, 99, key=KEY)
    assert result.pvalue == 1
    close(result.statistic, kj.hsic(kj.RBF(0.8), kj.RBF(0.8), x, y), 1e-3)


def test_resampling_is_uniform():
    orders = np.asarray(resampling.permutations(KEY, 6, 4, 12_000)).T
    chosen = np.asarray(resampling.subsets(KEY, np.array([1, 1, 0, 1, 1, 1], bool), 2, 12_000)).T
    assert (np.sort(orders[:, :4]) == np.arange(4)).all()
    assert (orders[:, 4:] == [4, 5]).all()
    assert not chosen[:, 2].any()
    for draws, outcomes in [(orders, 24), (chosen, 10)]:
        counts = np.unique(draws, axis=0, return_counts=True)[1]
        assert len(counts) == outcomes
        assert chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize("n", [40, 1501])
def test_the_hsic_null_holds_the_statistics_of_permuted_rows(n):
    X, Y, k = normal(n, 2), normal(n, 2, seed=1), kj.RBF(1.3)
    orders = resampling.permutations(jax.random.split(KEY)[1], n, n, 3).T
    expected = [kj.hsic(k, k, X, Y[order]) for order in orders]
    close(kj.hsic_test(k, k, X, Y, 3, key=KEY).null, expected, 1e-3)


def test_tiny_kernel_values_still_carry_signal():
    A = normal(100, 20)
    assert kj.hsic_test(kj.RBF(), kj.RBF(), A, A, 99, key=KEY).pvalue == 0.01
    assert kj.mmd_test(kj.RBF(0.5), A, 0.5 * normal(100, 20, seed=1), 99, key=KEY).pvalue == 0.01
    K = np.exp(-0.5 * ((A[:, None] - A) ** 2).sum(-1) / 0.5**2) - np.eye(100)
    centred = K - (K.sum(0)[:, None] + K.sum(0)) / 98 + K.sum() / (99 * 98)
    expected = (np.sum(centred**2) - np.sum(np.diag(centred) ** 2)) / (100 * 97)
    close(kj.hsic(kj.RBF(0.5), kj.RBF(0.5), A, A), expected, 1e-3)


@pytest.mark.parametrize("name", ["mmd", "hsic"])
def test_one_wild_value_does_not_blind_the_defaults(name):
    X = normal(30, 2)
    Y = normal(30, 2, seed=1) + ([2, 0] if name == "mmd" else [5, 0] * X)
    X[0, 0] = 2.0**30
    assert TESTS[name](X, Y, KEY).pvalue == 0.01


def test_the_default_stein_test_ignores_units():
    Z, units = normal(30, 2) + 0.3, np.array([1e4, 1])
    scaled = kj.ksd_test(None, lambda x: -x / units**2, Z * units, 99, key=KEY)
    assert scaled.pvalue == TESTS["ksd"](None, Z, KEY).pvalue
