import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import rbf_kernel

import kerneljax as kj
from tests.helpers import close, normal, padded, scratch_bytes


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


def test_weights_are_repeats_and_leave_out_own_pairs():
    X, Y, counts, k = normal(6, 2), normal(9, 2, seed=1), np.array([1, 0, 3, 2, 1, 1]), kj.RBF(1.3)
    repeated = kj.mmd2(k, np.repeat(X, counts, axis=0), Y, "biased")
    close(kj.mmd2(k, X, Y, "biased", weights_x=0.3 * counts), repeated)
    W = np.outer(counts, counts) * (1 - np.eye(6))
    expected = (
        (W * k(X)).sum() / W.sum() + (k(Y).sum() - 9) / 72 - 2 * (counts @ k(X, Y)).mean() / 8
    )
    close(kj.mmd2(k, Y, X, weights_y=counts), expected)


def test_the_linear_estimator_pairs_consecutive_kept_rows():
    X, Y, k = normal(11, 2), normal(15, 2, seed=1), kj.RBF(1.3)
    x0, x1, y0, y1 = X[0:10:2], X[1:10:2], Y[0:10:2], Y[1:10:2]
    expected = np.diag(k(x0, x1) + k(y0, y1) - k(x0, y1) - k(x1, y0)).mean()
    close(kj.mmd2(k, X, Y, "linear"), expected)
    rubbish, mask = padded(X)
    close(kj.mmd2(k, rubbish, Y, "linear", mask_x=mask), expected)


@pytest.mark.float32
@pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16])
def test_half_precision_images_are_accumulated_in_float32(half):
    X, Y = (jnp.asarray(normal(40, 4, 4, 2, seed=seed) + seed, half) for seed in (0, 1))
    value, gradient = jax.value_and_grad(lambda X: kj.mmd2(kj.RBF(6.0), X, Y))(X)
    flat = (np.asarray(Z, np.float32).reshape(40, 32) for Z in (X, Y))
    close(value, kj.mmd2(kj.RBF(6.0), *flat), 1e-6)
    assert (value.dtype, gradient.dtype, gradient.shape) == (np.float32, half, X.shape)


def test_kernels_for_discrepancies(dtype):
    X, Y = normal(20, 30), normal(25, 30, seed=1) + 1
    energy = 2 * cdist(X, Y).mean() - cdist(X, X).mean() - cdist(Y, Y).mean()
    close(kj.mmd2(kj.Energy(), X, Y, "biased"), energy, 1e-5)
    r2 = cdist(X, Y, "sqeuclidean") / 7.0**2
    close(
        kj.MultiscaleRBF(7.0)(X, Y),
        np.mean([np.exp(-g * r2 / 8) for g in (1, 2, 4, 8, 16)], 0),
        1e-5,
    )
    for power in (0.5, 1, 0.3):
        close(kj.InverseMultiquadric(7.0, power)(X, Y), (1 + r2) ** -power, 1e-5)


@pytest.mark.parametrize("kernel", [kj.Energy(), kj.RBF(), kj.Laplacian()])
def test_identical_samples_have_no_gradient(kernel):
    x = jnp.array([0.0, 1.0])
    assert np.abs(jax.grad(lambda z: kj.mmd2(kernel, z, x, "biased"))(x)).max() < 1e-15


@pytest.mark.parametrize("estimator", ["biased", "unbiased"])
def test_the_feature_form_is_the_mmd_of_their_kernel(estimator):
    X, Y = normal(1100, 3), normal(30, 3, seed=1)
    weights = np.linspace(0, 1, 1100)

    def both(scale):
        phi = lambda Z: 5 + jnp.sin(scale * Z)
        by_features = kj.feature_mmd2(phi, X, Y, estimator, weights_x=weights)
        return jnp.array(
            [by_features, kj.mmd2(kj.Linear().warp(phi), X, Y, estimator, weights_x=weights)]
        )

    for ours, expected in jax.jvp(both, (0.7,), (1.0,)):
        close(ours, expected)


@pytest.mark.parametrize("shift", [0.0, 1.0])
def test_the_variance_estimate_matches_the_spread_over_trials(shift):
    X, Y, k = normal(1500, 40, 2), normal(1500, 60, 2, seed=1) + shift, kj.RBF(1.3)
    values, variances = jax.vmap(lambda X, Y: (kj.mmd2(k, X, Y), kj.mmd2_variance(k, X, Y)))(X, Y)
    # Under the null the first-order part is cut off at zero, which errs on the large side.
    assert 0.9 < variances.mean() / values.var() < (1.1 if shift else 1.6)
    close(kj.mmd_power(k, X[0], Y[0], regularization=0), values[0] / variances[0] ** 0.5)


def test_the_witness_is_the_difference_of_the_embeddings():
    X, Y, T, k = normal(6, 2), normal(9, 2, seed=1), normal(4, 2, seed=2), kj.RBF(1.3)
    f = kj.witness(k, X, Y)
    close(kj.mean_embedding(k, X)(T), k(T, X).mean(1))
    close(f(T), k(T, X).mean(1) - k(T, Y).mean(1))
    close(f.rkhs_norm() ** 2, kj.mmd2(k, X, Y, "biased"))


@pytest.mark.float32
def test_memory_is_linear():
    X, k = jax.ShapeDtypeStruct((100_000, 64), np.float32), sum(kj.RBF(s) for s in (1, 2, 3, 4, 5))
    assert scratch_bytes(jax.value_and_grad(lambda X, Y: kj.mmd2(k, X, Y)), X, X) < 300e6
    assert scratch_bytes(jax.value_and_grad(lambda X, Y: kj.hsic(k, k, X, Y)), X, X) < 300e6


@pytest.mark.float32
def test_a_nearly_constant_kernel_that_is_accepted_is_right():
    X, Y = normal(2, 1000, 1, seed=1)
    xx, yy, xy = (rbf_kernel(a, b, gamma=0.5 / 40**2) for a, b in [(X, X), (Y, Y), (X, Y)])
    close(kj.mmd2(kj.RBF(40.0), X, Y, "biased"), xx.mean() + yy.mean() - 2 * xy.mean(), 2e-3)


@pytest.mark.float32
def test_concentrated_weights_and_distant_origins():
    X, Y, weights = normal(50, 2), normal(50, 2, seed=1) + 1, np.r_[1, np.full(49, 1e-9)]
    # The squared distance between the means, less the variance of each.
    variances = np.sum((X[1:] - X[0]) ** 2, axis=1).mean() / 2 + Y.var(0, ddof=1).sum() / 50
    expected = np.sum((X[0] - Y.mean(0)) ** 2) - variances
    close(kj.mmd2(kj.Linear(), X, Y, weights_x=weights), expected, 1e-4)
    close(kj.mmd2(kj.Energy(), X + 1e4, Y + 1e4), kj.mmd2(kj.Energy(), X, Y), 1e-3)
    close(
        kj.cka(kj.Linear(), kj.Linear(), X + 100, Y), kj.cka(kj.Linear(), kj.Linear(), X, Y), 1e-3
    )


def test_a_witness_needs_a_kernel():
    with pytest.raises(TypeError, match="kernel must be a kernel"):
        kj.witness(None, [0, 1], [2, 3])
