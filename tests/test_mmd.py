import jax
import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel

import kerneljax as kj
from tests.helpers import close, normal


@pytest.mark.parametrize(("n", "m", "d"), [(5, 8, 1), (1111, 601, 9)])
def test_is_the_direct_formula(n, m, d, dtype):
    X, Y = normal(n, d), normal(m, d, seed=1) + 0.5
    xx, yy, xy = (rbf_kernel(a, b, gamma=0.1) for a, b in [(X, X), (Y, Y), (X, Y)])
    k, tolerance = kj.RBF.from_gamma(0.1), 1e-5 if dtype == "float32" else 1e-12
    close(kj.mmd2(k, X, Y, "biased"), xx.mean() + yy.mean() - 2 * xy.mean(), tolerance)
    unbiased = (xx.sum() - n) / (n * n - n) + (yy.sum() - m) / (m * m - m) - 2 * xy.mean()
    close(kj.mmd2(k, X, Y), unbiased, tolerance)


def test_equal_samples_and_single_points():
    assert kj.mmd2(kj.RBF(), [0, 1], [0, 1], "biased") == pytest.approx(0, abs=1e-15)
    assert kj.mmd2(kj.RBF(), [0, 1], [0, 1]) == pytest.approx(-0.393469, abs=1e-6)
    assert kj.mmd2(kj.RBF(), [3, 3], [3, 3]) == 0
    with pytest.raises(ValueError, match="at least 2 rows, but X has 1"):
        kj.mmd2(kj.RBF(), [0], [0, 1])
    with pytest.raises(kj.NumericalError, match="too few rows"):
        kj.mmd2(kj.RBF(), [0, 1], [0, 1], mask_x=[True, False])


@pytest.mark.float32
def test_a_result_lost_to_rounding_is_reported():
    with pytest.raises(kj.NumericalError, match="lost to rounding"):
        kj.mmd2(kj.RBF(1e4), normal(50), normal(50, seed=1) + 1)


def test_as_a_loss_it_recovers_a_shift():
    X = normal(60, 2)
    loss = lambda shift: kj.mmd2(kj.RBF(2.0), X + shift, X + np.array([1, -2]), "biased")
    close(kj.minimize(loss, np.zeros(2)).params, [1, -2], 1e-4)
    assert np.isfinite(jax.grad(lambda Z: kj.mmd2(kj.Matern(nu=0.5), Z, X))(X)).all()
