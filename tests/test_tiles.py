import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import kerneljax as kj
from kerneljax.linalg import platform
from kerneljax.linalg.gram import outer
from kerneljax.linalg.products import dot, inner
from kerneljax.linalg.roots import left_inverse
from kerneljax.linalg.special import cos_and_sin
from tests.helpers import close, normal, scratch_bytes
from tests.zoo import Gibbs


@pytest.mark.parametrize(("n", "m", "d"), [(1, 1, 1), (2311, 1531, 3), (3, 40001, 7)])
def test_matvec_is_the_dense_product(n, m, d, dtype):
    X, Y, V = normal(n, d), normal(m, d, seed=1), normal(m, 2, seed=2)
    expected = np.exp(-cdist(X, Y, "sqeuclidean") / (2 * 1.3**2)) @ V
    tolerance = 1e-5 if dtype == "float32" else 1e-12
    close(kj.RBF(1.3).matvec(X, Y, V), expected, tolerance)
    close(kj.RBF(1.3).matvec(X, Y, V[:, 0]), expected[:, 0], tolerance)


def test_matvec_gradients_are_the_dense_ones():
    arguments = (
        kj.Matern([0.7] * 6) + Gibbs(0.3),
        normal(1100, 6),
        normal(1201, 6, seed=1),
        normal(1201),
    )
    tiled = jax.grad(lambda k, X, Y, v: jnp.sum(k.matvec(X, Y, v) ** 2), (0, 1, 2, 3))
    dense = jax.grad(lambda k, X, Y, v: jnp.sum((k(X, Y) @ v) ** 2), (0, 1, 2, 3))
    jax.tree.map(close, jax.jit(tiled)(*arguments), jax.jit(dense)(*arguments))


def test_many_tiles_each_way():
    X, Y, v, k = normal(37, 2), normal(301, 2, seed=1), normal(301), kj.RBF(0.8)
    dense = jax.value_and_grad(lambda X: jnp.sum(jnp.arange(37) * (k(X, Y) @ v)))(X)
    with platform.tuned(dataclasses.replace(platform.tuning(), tile=16)):
        tiled = jax.value_and_grad(lambda X: jnp.sum(jnp.arange(37) * k.matvec(X, Y, v)))(X)
    jax.tree.map(close, tiled, dense)


@pytest.mark.parametrize("m", [None, 3, 45])
def test_a_matrix_filled_by_tiles_is_the_whole_one(m):
    X, Y = normal(101, 13), m and normal(m, 13, seed=1)
    weights = normal(101, m or 101, seed=2)

    def matrix_and_gradients():
        total = lambda k, X: (jnp.sum(weights * (K := k(X, Y))), K)
        return jax.jit(jax.grad(total, (0, 1), has_aux=True))(kj.Matern(3.0, nu=0.5), X)

    whole = matrix_and_gradients()
    with platform.tuned(dataclasses.replace(platform.tuning(), sum_tile=4)):
        gradients, K = matrix_and_gradients()
    jax.tree.map(close, (gradients, K), whole)
    assert m or (np.array_equal(K, K.T) and np.all(np.diag(K) == 1))


def test_features_filled_by_blocks_are_the_whole_ones():
    phi, X = kj.fourier_features(kj.RBF(0.7), 5, 2, key=jax.random.key(0)), normal(4500, 2)
    total = lambda call: lambda phi, X: (jnp.sum((F := call(phi, X)) ** 3), F)
    filled, whole = (
        jax.jit(jax.grad(total(call), (0, 1), has_aux=True))(phi, X)
        for call in (type(phi).__call__, type(phi).transform)
    )
    jax.tree.map(close, filled, whole)


def test_the_quick_cosine_and_sine_are_right_to_rounding(dtype):
    x = np.concatenate([np.linspace(-7, 7, 1001), 1e3 * normal(99), [1e-9]]).astype(dtype)
    (cos, sin), slopes = jax.jit(lambda x: jax.jvp(cos_and_sin, (x,), (1 + 0 * x,)))(x)
    exact, limit = x.astype(np.longdouble), 2 * np.finfo(dtype).eps * np.abs(x)
    assert np.all(np.abs(sin - np.sin(exact).astype(dtype)) <= limit)
    assert np.all(np.abs(cos - np.cos(exact).astype(dtype)) <= limit + 2 * np.finfo(dtype).eps)
    close(np.stack(slopes), np.stack([-sin, cos]), 1e-6)


@pytest.mark.parametrize(
    "shapes",
    [((70, 50), (50,)), ((70, 50), (50, 1)), ((70,), (70, 50)), ((1, 70), (70, 50))],
)
def test_a_product_with_one_vector_is_numpys(shapes):
    a, b = normal(*shapes[0]), normal(*shapes[1], seed=1)
    assert dot(a, b).shape == (a @ b).shape
    close(dot(a, b), a @ b)
    close(inner(np.atleast_2d(a), np.atleast_2d(b.T)).ravel(), (a @ b).ravel())


def test_v_must_match_y():
    with pytest.raises(ValueError, match=r"v has shape \(3,\) but Y has shape \(4, 1\)"):
        kj.RBF().matvec(np.ones(3), np.ones(4), np.ones(3))


def test_a_warp_runs_once_a_point():
    seen = []

    def warp(x):
        jax.debug.callback(lambda x: seen.append(1), x)
        return x

    x = normal(100)
    with platform.tuned(dataclasses.replace(platform.tuning(), tile=16)):
        jax.block_until_ready(kj.RBF().warp(warp).matvec(x, x, x))
    jax.effects_barrier()
    assert len(seen) == 200


def test_a_sum_of_bandwidths_computes_distances_once():
    def products(k):
        return str(jax.make_jaxpr(k)(normal(5, 50))).count("dot_general")

    assert products(sum(0.5 * kj.RBF(s) for s in (1, 2, 3, 4))) == products(kj.RBF()) > 0


@pytest.mark.float32
class TestMemory:
    @staticmethod
    def shape(*sizes):
        return jax.ShapeDtypeStruct(sizes, np.float32)

    @pytest.mark.parametrize(("kernel", "d"), [(kj.Matern(), 3), (kj.RBF(), 64), (Gibbs(0.3), 10)])
    def test_matvec_and_its_gradient(self, kernel, d):
        step = jax.value_and_grad(lambda k, *data: jnp.sum(k.matvec(*data) ** 2), (0, 1, 2, 3))
        X, v = self.shape(200_003, d), self.shape(200_003)
        assert scratch_bytes(step, kernel, X, X, v) < 200e6

    def test_a_matrix_needs_no_second_copy(self):
        assert scratch_bytes(kj.RBF() + kj.Matern(), self.shape(10_007, 7)) < 20e6

    def test_variances_at_many_points(self):
        post = kj.GP(kj.RBF()).condition(normal(500, 2), normal(500))
        assert scratch_bytes(post.mean_and_variance, self.shape(200_000, 2)) < 30e6

    def test_four_bandwidths_on_images(self):
        k, X = sum(kj.RBF(s) for s in (1, 2, 4, 8)), self.shape(512, 784)
        assert scratch_bytes(jax.grad(lambda X, Y: kj.mmd2(k, X, Y)), X, X) < 40e6

    def test_likelihood_gradient(self):
        gp, n = kj.GP(kj.RBF([1.0] * 8) + kj.Matern()), 4211
        step = jax.value_and_grad(kj.GP.loss)
        assert scratch_bytes(step, gp, self.shape(n, 8), self.shape(n)) < 3 * n * n * 4


def test_a_triangle_is_inverted_band_by_band():
    L = np.tril(normal(37, 37)) + 9 * np.eye(37)
    with platform.tuned(dataclasses.replace(platform.tuning(), tile=8)):
        close(jax.jit(left_inverse)(L), np.linalg.inv(L))


def test_a_weighted_gram_matrix_by_its_lower_tiles():
    A, weights = normal(515, 7), normal(7, seed=1)
    close(jax.jit(outer)(A, weights), A * weights @ A.T)
