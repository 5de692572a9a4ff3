import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist
from sklearn.gaussian_process import kernels as sk
from sklearn.metrics import pairwise

import kerneljax as kj
from tests.helpers import close, normal, padded
from tests.zoo import KERNELS


@pytest.mark.parametrize("d", [1, 3, 30])
def test_values_agree_with_scikit_learn(d):
    X, Y, scales = normal(11, d), normal(7, d, seed=1), np.linspace(0.7, 1.9, d) * d**0.5
    for ours, theirs in [
        (kj.RBF(scales), sk.RBF(scales)),
        *((kj.Matern(scales, nu), sk.Matern(scales, nu=nu)) for nu in (0.5, 1.5, 2.5)),
        (kj.RationalQuadratic(1.7, 0.6), sk.RationalQuadratic(1.7, 0.6)),
        (kj.RBF.from_gamma(0.1), lambda *a: pairwise.rbf_kernel(*a, gamma=0.1)),
        (kj.Laplacian.from_gamma(0.1), lambda *a: pairwise.laplacian_kernel(*a, gamma=0.1)),
        (kj.Polynomial(3, 0.6), lambda *a: pairwise.polynomial_kernel(*a, 3, 1, 0.6)),
        (kj.Linear().normalize(), pairwise.cosine_similarity),
    ]:
        close(ours(X, Y), theirs(X, Y), 1e-12)
    sines = np.sin(np.pi * (X[:, None] - Y) / 2.3)
    close(kj.Periodic(scales, 2.3)(X, Y), np.exp(-2 * ((sines / scales) ** 2).sum(-1)), 1e-12)


@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel_passes_check_kernel(name):
    kj.testing.check_kernel(KERNELS[name]())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, y: jnp.exp(-jnp.sum((x - 2 * y) ** 2)), "not symmetric"),
        (lambda x, y: jnp.cos(kj.distance(x, y) * 3), "not positive semi-definite"),
        (lambda x, y: jnp.exp(-jnp.linalg.norm(x - y)), "gradient in the inputs"),
        (lambda x, y: 1 / kj.distance(x, y), "not finite"),
    ],
)
def test_check_kernel_finds_faults(function, message):
    with pytest.raises(AssertionError, match=message):
        kj.testing.check_kernel(kj.Custom(function))


def test_algebra():
    X, a, b = normal(8, 3), kj.RBF(1.7), kj.Matern(0.6, nu=0.5)
    A, B, f = a(X), b(X), np.cos(X[:, 0])
    for kernel, expected in [
        (np.float64(2) * a + b * jnp.asarray(3.0), 2 * A + 3 * B),
        (sum([a, b, a * b]) / 4 + 0.5, (A + B + A * B) / 4 + 0.5),
        ((a**3).exp(), np.exp(A**3)),
        (a.modulate(lambda x: jnp.cos(x[0])), np.outer(f, f) * A),
        (a.warp(jnp.tanh) + b.select([2, 0]) + a, a(np.tanh(X)) + b(X[:, [2, 0]]) + A),
    ]:
        close(kernel(X), expected)


def test_components_keep_what_surrounds_them():
    X = normal(5, 2)
    k = 2.0 * (kj.Sum(a=kj.RBF(0.7), b=kj.Linear()) * kj.Matern()).select([1]) + kj.RBF()
    close(k.component("a")(X) + k.component("b")(X) + kj.RBF()(X), k(X))
    with pytest.raises(KeyError, match="'c'"):
        k.component("c")


def test_a_pair_that_would_be_ignored_or_is_not_scalar_is_refused():
    with pytest.raises(TypeError, match="overrides pair"):
        type("Twice", (kj.RBF,), {"pair": lambda self, x, y: 2.0})
    with pytest.raises(ValueError, match=r"scalar .* shape \(2,\)"):
        kj.Custom(lambda x, y: x * y)(normal(3, 2))


@pytest.mark.float32
@pytest.mark.parametrize("d", [1, 40])
def test_far_from_the_origin_distances_do_not_cancel(d):
    X = np.zeros((4, d))
    X[:, 0] = [0, 1, 20000, 20001]
    assert kj.RBF()(X)[2, 3] == pytest.approx(0.606531, abs=1e-6)
    assert kj.RBF(3.0)(X)[2, 3] == pytest.approx(np.exp(-1 / 18), abs=1e-6)
    slope = jax.grad(lambda scale: kj.RBF(scale)(X)[2, 3])(jnp.ones(d))
    assert slope[0] == pytest.approx(0.606531, abs=1e-6)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
@pytest.mark.parametrize("d", [1, 40])
def test_near_duplicates(nu, d, dtype):
    x = 40 + normal(10, d)
    close(np.diag(kj.Matern(1.0, nu)(x, x + 1e-8 / d)), np.ones(10), 1e-5)


@pytest.mark.float32
def test_float32_exponential_is_accurate_over_its_range():
    x = np.linspace(0, 13, 4001, dtype=np.float32)
    ratio = kj.RBF()([0], x)[0] / np.exp(-0.5 * x.astype(float) ** 2)
    assert np.all(np.abs(ratio - 1) < 3e-7 * (1 + x**2 / 2))
    assert kj.RBF().pair(0, 1e3) == 0
    assert kj.RBF().pair(5, 5) == 1


@pytest.mark.parametrize(("nu", "curvature"), [(1.5, -3), (2.5, -5 / 3)])
@pytest.mark.parametrize("d", [1, 20])
def test_derivatives_at_zero_distance(nu, curvature, d, dtype):
    k, x = kj.Matern(1.0, nu), jnp.full(d, 0.5)
    for f in (lambda z: k.pair(z, x), lambda z: k(z[None], x[None])[0, 0]):
        assert not jax.grad(f)(x).any()
        close(jax.hessian(f)(x), curvature * np.eye(d), 1e-6)


def test_derivative_sign():
    assert jax.grad(kj.Matern(1.0, 2.5).pair, 1)(1.0, 0.0) == pytest.approx(0.576440, abs=1e-6)


@pytest.mark.parametrize("kernel", [kj.Matern(1.0, 1.5), kj.Matern(1.0, 2.5), kj.Periodic()])
def test_positive_semi_definite_on_a_grid(kernel):
    assert np.linalg.eigvalsh(kernel(0.3 * np.indices((6, 6)).reshape(2, -1).T))[0] > -1e-12


class TestMedianDistance:
    @pytest.mark.parametrize("shape", [(20, 3), (22, 40)])
    def test_is_that_of_the_nonzero_distances(self, shape, dtype):
        X = normal(*shape)[[*range(shape[0]), 0, 0, 1]]
        distances = pdist(X)
        close(kj.median_distance(X), np.median(distances[distances > 0]), 1e-6)
        close(kj.median_distance(X[:9], X[9:]), kj.median_distance(X), 1e-6)

    def test_ties_and_constants(self):
        assert kj.median_distance([0] * 18 + [1] * 2) == 1
        assert kj.median_distance([5.0] * 4) == 1

    def test_subsample_is_close_and_ignores_masked_rows(self):
        X = normal(3000, 2) + 5 * (np.arange(3000) % 3 == 0)[:, None]
        close(kj.median_distance(X), np.median(cdist(X, X)), 0.05)
        rubbish, mask = padded(X, 500)
        close(kj.median_distance(rubbish, mask=mask), kj.median_distance(X))

    def test_two_samples_take_the_masks_of_mmd2(self):
        masks = {"mask_x": [True, True, False], "mask_y": [False, True]}
        assert kj.median_distance([0, 1, 50], [np.nan, 4], **masks) == 3
        with pytest.raises(TypeError, match="both stand for the mask of X"):
            kj.median_distance([0, 1, 50], [2, 4], mask=masks["mask_x"], **masks)
        with pytest.raises(TypeError, match="there is no Y"):
            kj.median_distance([0, 1, 50], **masks)

    def test_has_no_gradient(self):
        assert not jax.grad(kj.median_distance)(normal(5, 2)).any()
