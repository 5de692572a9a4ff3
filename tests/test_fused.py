"""The fused sweep against the dense matrix in float64.

On a Hopper card this runs the Mosaic kernel. Elsewhere the same formulas are evaluated by XLA, and
the kernel is interpreted and lowered.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as gpu
from scipy.spatial.distance import cdist

import kerneljax as kj
from kerneljax.core.arrays import dot, inner
from kerneljax.linalg import platform
from kerneljax.linalg.fused import formula, mosaic, program
from tests.helpers import close
from tests.zoo import KERNELS

pytestmark = pytest.mark.float32
ON_HOPPER = platform.tuning() == platform.tuning("hopper")
needs_mosaic = pytest.mark.skipif(
    jax.__version_info__[:2] not in platform.MOSAIC_VERSIONS, reason="this JAX uses XLA's tiles"
)
# These work on all the features of a pair at once, so they have no elementwise formula.
UNFUSED = {"stein", "pair_only"}
SAMPLE = KERNELS if ON_HOPPER else ("rbf", "matern12", "rational", "sum", "pair_only")


def dense_sweep(shape, products):
    def leaf(node):
        if node.kind == "inner":
            return inner(*(side.astype("float32") for side in node.operands))
        (array,) = node.operands
        return jnp.broadcast_to(array[:, None] if node.kind == "rows" else array, shape)

    return [dot(formula.evaluate([f], leaf)[0], V) for f, V in products]


@pytest.fixture(scope="module", autouse=True)
def _small_problems_fuse():
    small = {"fused_pairs": 150 * 150, "tile": 128, "sum_tile": 128}
    with platform.tuned(dataclasses.replace(platform.tuning("hopper"), **small)):
        yield


@pytest.fixture
def sweeps(monkeypatch):
    """The shapes of the sweeps that have been traced."""
    jax.clear_caches()
    shapes, sweep = [], mosaic.sweep if ON_HOPPER else dense_sweep
    monkeypatch.setattr(mosaic, "sweep", lambda *args: shapes.append(args[0]) or sweep(*args))
    if not ON_HOPPER:
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cuda, default: cuda(*args))
    return shapes


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype("float32") for shape in shapes]


def agree(function, reference, kernel, *data, tol=2e-5):
    """`function` in float32 against `reference` in float64, relative to each leaf's largest."""
    found = jax.jit(function)(kernel(), *data)
    with jax.enable_x64():
        expected = jax.jit(reference)(kernel(), *(x.astype("float64") for x in data))
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tol * np.abs(np.asarray(b)).max())


def products(transform):
    fused, dense = kj.Kernel.matvec, lambda k, X, Y, v: dot(k(X, Y), v)
    return transform(fused), transform(dense)


def with_gradient(product):
    loss = lambda *args: (jnp.sum(product(*args) ** 2), product(*args))
    return jax.grad(loss, (0, 1, 2, 3), has_aux=True)


@pytest.mark.parametrize("name", SAMPLE)
def test_products_and_their_gradients(name, sweeps):
    agree(*products(with_gradient), KERNELS[name], *normal((301, 2), (203, 2), 203), tol=1e-4)
    assert set(sweeps) == (set() if name in UNFUSED else {(301, 203), (203, 301)})


@pytest.mark.parametrize(("d", "t"), [(20, 3), (70, 17), *[(3, 100), (12, 5)] * ON_HOPPER])
def test_many_features_and_columns(d, t, sweeps):
    kernel = lambda: 0.7 * kj.RBF(d**0.5)
    agree(*products(with_gradient), kernel, *normal((190, d), (2100, d), (2100, t)))
    assert (2100, 190) in sweeps


def test_rows_of_any_size_keep_their_digits(sweeps):
    X, Y, v = normal((160, 20), (170, 20), 170)
    sizes = np.logspace(-15, 15, 160, dtype="float32")
    found = kj.Linear().matvec(X * sizes[:, None], Y, v) / sizes
    np.testing.assert_allclose(found, X.astype(float) @ Y.T @ v, atol=1e-4)
    assert sweeps


def test_points_too_long_for_products_go_to_the_tiles(sweeps):
    X, offsets, v = normal((200, 24), (200, 24), 200)
    agree(*products(lambda f: f), lambda: kj.RBF(4.0), 1e3 * X, 1e3 * X + offsets, v)
    assert sweeps


@pytest.mark.parametrize(("kernel", "d"), [(KERNELS["sum"], 2), (kj.Energy, 40)])
def test_mmd_and_hsic(kernel, d, sweeps):
    def statistics(k, X, Y):
        return kj.mmd2(k, X, Y[:170] + 1) + kj.hsic(k, k, X, X * Y)

    step = jax.value_and_grad(statistics, (0, 1, 2))
    agree(step, step, kernel, *normal((210, d), (210, d)), tol=1e-4)
    assert {(210, 210), (210, 170), (170, 210)} <= set(sweeps)


@pytest.mark.parametrize("transform", [jax.jacfwd, jax.hessian, lambda f: jax.grad(jax.grad(f))])
def test_forward_mode_and_second_derivatives_in_a_scan(transform, sweeps):
    def derivative(product):
        def at(k, X, Y, v):
            def loss(scale):
                twice = lambda v, _: (product(kj.RBF(scale), X, Y, v) / 30, None)
                return jnp.sum(jax.lax.scan(twice, v, length=2)[0] ** 2)

            return transform(loss)(k.lengthscale)

        return at

    agree(*products(derivative), lambda: kj.RBF(0.7), *normal((155, 2), (155, 2), 155))
    assert sweeps


def test_vmap(sweeps):
    batched = lambda product: jax.vmap(with_gradient(product), (None, 0, None, 0))
    agree(*products(batched), lambda: kj.RBF(0.7), *normal((3, 152, 2), (161, 2), (3, 161)))
    assert sweeps


@needs_mosaic
@pytest.mark.parametrize(
    ("kernel", "d", "t"),
    [
        (lambda: kj.Laplacian(0.7) + kj.RationalQuadratic(), 1, 1),
        (lambda: kj.Matern(nu=0.5), 64, 9),
    ],
)
def test_lowers_for_cuda(kernel, d, t):
    data = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(9001, d), (7001, d), (7001, t)])
    traced = jax.jit(with_gradient(kj.Kernel.matvec)).trace(kernel(), *data)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" not in traced.lower(lowering_platforms=("tpu",)).as_text()


@needs_mosaic
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the interpreter runs on the host")
@pytest.mark.parametrize(("d", "m", "t"), [(1, 520, 1), (20, 330, 9)])
def test_the_kernel_in_pallas_interpreter_is_right_and_has_no_race(d, m, t):
    k, data = kj.RBF(d**0.5), normal((70, d), (m, d), (m, t))
    closed = jax.make_jaxpr(lambda X, Y, v: dot(k(X, Y), v))(*data)
    with gpu.force_gpu_interpret_mode(gpu.InterpretGPUParams(detect_races=True)):
        (found,), _ = jax.jit(lambda *data: program.run(closed, data, (70, m), mosaic.sweep))(*data)
    close(found, np.exp(-cdist(*data[:2], "sqeuclidean") / (2 * d)) @ data[2], 2e-6)
