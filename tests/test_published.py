"""Figures from the literature, on the data in the folder KERNELJAX_DATA."""

import numpy as np
import pytest

import kerneljax as kj

pytestmark = pytest.mark.slow


def mauna_loa(dataset):
    x, y = dataset("mauna_loa.csv").to_numpy().T[[0, -1]]
    kernel = (
        66**2 * kj.RBF(67)
        + 2.4**2 * kj.RBF(90) * kj.Periodic(1.3, period=1)
        + 0.66**2 * kj.RationalQuadratic(1.2, alpha=0.78)
        + 0.18**2 * kj.RBF(1.6 / 12)
    )
    return kj.GP(kernel, 0.19**2).log_marginal_likelihood(x, y - y.mean())


def test_mauna_loa(dataset):
    assert mauna_loa(dataset) == pytest.approx(-108.633, abs=1e-3)


@pytest.mark.float32
def test_mauna_loa_is_beyond_float32(dataset):
    with pytest.raises(kj.NumericalError, match="jax_enable_x64"):
        mauna_loa(dataset)


def test_snelson(dataset, dtype):
    x, y = dataset("snelson.csv").to_numpy().T
    result = kj.tune(kj.GP(1.0 * kj.RBF(), mean=kj.fixed(0.0)), x, y - y.mean())
    assert -result.loss == pytest.approx(-55.5647, abs=1e-4 if dtype == "float64" else 2e-3)


@pytest.mark.parametrize(
    ("name", "mean", "spread"), [("concrete", 4.95, 0.77), ("energy", 0.46, 0.07)]
)
def test_one_fold_is_within_the_published_spread(dataset, name, mean, spread):
    # benchmarks/accuracy.py runs all ten folds.
    table = dataset(f"wilson_{name}.csv")
    X, y, test = table.drop(columns=["y", "fold"]), table["y"], table["fold"] == 0
    gp = kj.tune(kj.GP(1.0 * kj.RBF(np.ones(X.shape[1]))), X[~test], y[~test]).params
    error = gp.condition(X[~test], y[~test]).predict(X[test]) - y[test].to_numpy()
    assert np.sqrt(np.mean(error**2)) < mean + spread
