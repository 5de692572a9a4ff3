"""Four virtual devices against one."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import kerneljax as kj
from kerneljax.linalg import pivoted, platform
from tests.helpers import KEY, close, normal, regression
from tests.models import FITS, targets_for

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
N = 1001
X, y = regression(N, 4)
Z, NEW = normal(6, 4, seed=1), normal(5, 4, seed=2)


@pytest.fixture(scope="module", autouse=True)
def _tiles_smaller_than_a_share():
    small = dataclasses.replace(platform.tuning(), tile=16, sum_tile=16)
    with platform.tuned(small), mock.patch.object(pivoted, "_POOL", 16):
        yield


def mesh_of(kind=AxisType.Explicit, shape=(4,)):
    names = ("rows", "model")[: len(shape)]
    return jax.make_mesh(shape, names, (kind,) * len(shape), devices=jax.devices()[:4])


def agree(actual, expected, tolerance=1e-9):
    jax.tree.map(lambda a, b: close(a, b, tolerance), actual, expected)


def rbf(scale, A, B):
    return jnp.exp(-jnp.sum((A[:, None] - B) ** 2, axis=2) / (2 * scale**2))


def dense_mmd2(scale, A, B):
    within = lambda A: (rbf(scale, A, A).sum() - len(A)) / (len(A) * (len(A) - 1))
    return within(A) + within(B) - 2 * rbf(scale, A, B).mean()


def kernel_values(jaxpr):
    """How many exponentials and cosines one device takes; a `while_loop` counts as one trip."""
    own = sum(e.outvars[0].aval.size for e in jaxpr.eqns if e.primitive.name in ("exp", "cos"))
    return own + sum(
        (e.params["length"] if e.primitive.name == "scan" else 1) * kernel_values(inner)
        for e in jaxpr.eqns
        for inner in jaxprs_in_params(e.params)
    )


def run(step, *arguments):
    """The result, and the work and the bytes of one device."""
    traced = jax.jit(step).trace(*arguments)
    compiled = traced.lower().compile()
    memory = compiled.memory_analysis()
    size = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    return compiled(*arguments), kernel_values(traced.jaxpr.jaxpr), size


def tight(tol):
    """Float32 keeps a solver's default."""
    return tol if jax.config.jax_enable_x64 else None


def cg(k):
    return kj.GP(k, 30.0, solver=kj.CG(tol=tight(1e-10), max_steps=99, rank=32, n_probes=2))


def ridge(kernel, **options):
    return lambda X, y, mask: kj.KernelRidge(kernel, 0.3, **options).fit(X, y, mask=mask)(NEW).sum()


METHODS = {
    "matvec": lambda k, X, y, mask: jnp.sum(mask * k.matvec(X, X + 0.3, y) ** 2),
    "mmd2": lambda k, X, y, mask: kj.mmd2(k, X, X * y[:, None], mask_x=mask, mask_y=mask),
    "hsic": lambda k, X, y, mask: kj.hsic(k, kj.RBF(0.7), X, y, mask=mask),
    "cg": lambda k, X, y, mask: cg(k).loss(X, y, mask=mask, key=KEY),
    "falkon": lambda k, *data: ridge(k, solver=kj.Falkon(6, tight(1e-11), max_steps=30))(*data),
    "features": lambda k, *data: ridge(kj.fourier_features(k, 4, input_dim=4, key=KEY))(*data),
    "collapsed": lambda k, X, y, mask: kj.SparseGP(k, Z, 0.3).elbo(X, y, mask=mask),
    "variational": lambda k, X, y, mask: kj.VariationalGP(
        k, Z, variational_mean=np.ones((1, 6))
    ).elbo(X, y, mask=mask),
}


@pytest.mark.parametrize("name", METHODS)
def test_value_and_gradient_agree_for_a_share_of_the_work_and_memory(name):
    step, k = jax.value_and_grad(METHODS[name], (0, 1, 2)), kj.RBF(1.7)
    sharded = kj.shard_rows(mesh_of(AxisType.Auto), X, y, fill=0)
    actual, work, size = run(step, k, *sharded)
    expected, all_work, all_size = run(step, k, *jax.device_get(sharded))
    agree(actual, expected, 1e-8)
    assert 0 < work < 0.3 * all_work
    # In a ring, a device holds a visiting share and its gradient beside its own.
    assert size < (0.65 if name in ("mmd2", "hsic") else 0.5) * all_size


def test_rows_that_do_not_divide_are_split_under_a_mesh_that_is_set():
    def loss(scale, A, B, product=lambda s, *data: kj.RBF(s).matvec(*data), mmd2=None):
        statistic = mmd2(scale, A, B) if mmd2 else kj.mmd2(kj.RBF(scale), A, B)
        return statistic + sum(jnp.sin(product(scale, A[:n], B, B)).mean() for n in (3, 49))

    data, step = (1.7, X[:49], X[49:119] + 0.5), jax.value_and_grad(loss, (0, 1, 2))
    with jax.set_mesh(mesh_of(shape=(2, 2))):
        actual, work, _ = run(step, *data)
    dense = lambda *data: step(*data, lambda s, A, B, v: rbf(s, A, B) @ v, dense_mmd2)
    expected, all_work, _ = run(dense, *data)
    agree(actual, expected)
    assert work < 0.5 * all_work


def test_a_sharded_batch_of_problems_is_left_on_its_devices():
    batch = X[:12].reshape(4, 3, 4)
    with jax.set_mesh(mesh_of()):
        products = jax.jit(jax.vmap(lambda A: kj.RBF(1.7).matvec(A, A, A)))
        actual = products(jax.device_put(batch, P("rows")))
    close(actual, jax.jit(jax.vmap(lambda A: rbf(1.7, A, A) @ A))(batch))


def test_a_posterior_keeps_its_shares_and_predicts():
    with jax.set_mesh(mesh := mesh_of()):
        rows, targets, mask = kj.shard_rows(mesh, X[:61], y[:61])
        post = cg(kj.RBF(1.7)).condition(rows, targets, mask=mask)
        assert post.whitener.factor.addressable_shards[0].data.shape == (32, 16)
        mean, variance = post.mean_and_variance(X[100:130])
    A, B = rbf(1.7, X[:61], X[:61]) + 30 * np.eye(61), np.asarray(rbf(1.7, X[:61], X[100:130]))
    close(mean, B.T @ np.linalg.solve(A, y[:61]), 1e-8)
    close(variance, 1 - np.sum(B * np.linalg.solve(A, B), axis=0), 1e-7)


def test_functions_may_close_over_sharded_rows_and_over_parameters():
    def loss(W, A):
        kernel = kj.Custom(lambda _, a, b: jnp.exp(-jnp.sum(jnp.tanh((a - b) @ W) ** 2)), 1.0)
        return kernel.matvec(A, A, np.ones(8)).sum()

    dense = lambda W: jnp.exp(-jnp.sum(jnp.tanh((X[:8, None] - X[:8]) @ W) ** 2, axis=2)).sum()
    expected = jax.jit(jax.grad(dense))(Z.T)
    A = kj.shard_rows(mesh_of(AxisType.Auto), X[:8])[0]
    close(jax.jit(jax.grad(lambda W: loss(W, A)))(Z.T), expected)
    with jax.set_mesh(mesh := mesh_of()):
        close(jax.jit(jax.grad(loss))(Z.T, kj.shard_rows(mesh, X[:8])[0]), expected)


def test_second_derivatives_pass_round_the_ring():
    curvature = lambda f: jax.jit(jax.hessian(lambda s, A: f(s[0], s[1] * A, A + 0.5)))
    s, A = np.array([1.7, 0.8]), kj.shard_rows(mesh_of(AxisType.Auto), X[:4])[0]
    actual = curvature(lambda s, *samples: kj.mmd2(kj.RBF(s), *samples))(s, A)
    close(actual, curvature(dense_mmd2)(s, X[:4]))


def in_map(function, **options):
    specs = {"in_specs": (P(), P("rows"), P("rows")), "out_specs": P()}
    return jax.shard_map(function, mesh=mesh_of(AxisType.Auto), **specs | options)


@pytest.mark.parametrize("way", ["jit", "checked", "unchecked"])
def test_a_data_parallel_step_gets_the_global_batch(way):
    options = {"axis_name": "rows"} if way == "unchecked" else {}
    mmd2 = lambda scale, *samples: kj.mmd2(kj.RBF(scale), *samples, **options)
    step = lambda f: jax.value_and_grad(lambda p, noise, real: f(p[0], noise @ p[1], real))
    steps = {
        "jit": step(mmd2),
        "checked": in_map(step(mmd2)),
        "unchecked": in_map(lambda *a: jax.lax.pmean(step(mmd2)(*a), "rows"), check_vma=False),
    }
    parameters, batch = (1.7, Z[:4]), (X[:40], X[40:92])
    sharded = jax.device_put(batch, NamedSharding(mesh_of(AxisType.Auto), P("rows")))
    actual, work, _ = run(steps[way], parameters, *sharded)
    expected, all_work, _ = run(step(dense_mmd2), parameters, *batch)
    agree(actual, expected)
    assert work < 0.3 * all_work


def test_in_a_map_a_shared_sample_counts_once_and_rows_can_stay_apart():
    def statistics(scale, A, _):
        own = kj.mmd2(kj.RBF(scale), A, NEW, axis_name=())
        return kj.mmd2(kj.RBF(scale), A, NEW) + 3 * jax.lax.pmean(own, "rows")

    def dense(scale):
        own = jax.vmap(lambda A: dense_mmd2(scale, A, NEW))(X[:12].reshape(4, 3, 4))
        return dense_mmd2(scale, X[:12], NEW) + 3 * own.mean()

    actual = jax.jit(in_map(jax.value_and_grad(statistics)))(1.7, X[:12], y[:12])
    agree(actual, jax.jit(jax.value_and_grad(dense))(1.7))


def test_hsic_in_a_map_is_that_of_the_global_batch():
    hsic = lambda scale, A, b: kj.hsic(kj.RBF(scale), kj.Linear(), A, b, "biased")
    H = np.eye(12) - 1 / 12
    expected = y[:12] @ H @ np.asarray(rbf(1.7, X[:12], X[:12])) @ H @ y[:12] / 144
    close(jax.jit(in_map(hsic))(1.7, X[:12], y[:12]), expected)


@pytest.mark.parametrize(
    ("call", "check", "message"),
    [
        (lambda k, A, b: kj.mmd2(k, A, A), False, "Pass as axis_name"),
        (lambda k, A, b: kj.mmd2(b[0] * k, A, A), True, "the kernel differs"),
        (lambda k, A, b: kj.mmd2(k, A, A, axis_name="batch"), True, r"are \('rows',\)"),
        (lambda k, A, b: kj.cka(k, k, A, b), True, "cka would see only one device's rows"),
        (lambda k, A, b: cg(k).loss(A, b, key=KEY), True, "sees only one device's rows"),
    ],
)
def test_a_part_of_a_batch_is_not_taken_for_the_whole(call, check, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(in_map(call, check_vma=check), kj.RBF(), X[:12], y[:12])


def test_a_batch_fails_if_the_devices_hold_different_kernels():
    mmd2 = lambda s, A, b: kj.mmd2(
        kj.RBF(s + b[0]), A, A + 1, "linear", axis_name="rows", return_info=True
    )
    value, info = jax.jit(in_map(mmd2))(1.7, X[:12], y[:12])
    assert np.isnan(value)
    assert info.status == kj.Status.KERNELS_DIFFER


def test_other_methods_take_sharded_rows():
    def results(A, b):
        test = kj.mmd_test(kj.RBF(1.7), A, A + 0.2, permutations=9, key=KEY)
        return test.null, kj.KernelRidge(kj.RBF(1.7), 0.3).fit(A, b).rkhs_norm()

    expected = results(X[:12], y[:12])
    with jax.set_mesh(mesh := mesh_of()):
        agree(results(*kj.shard_rows(mesh, X[:12], y[:12])[:2]), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["svc", "pca"])
def test_a_model_that_is_not_split_fits_padded_shards(name):
    fit = lambda A, b, mask=None: FITS[name](kj.RBF(1.7), A, b, mask=mask)(NEW)
    data = X[:41], targets_for(name, X[:41])
    with jax.set_mesh(mesh := mesh_of()):
        actual = fit(*kj.shard_rows(mesh, *data))
    close(actual, fit(*data), 1e-7)


@pytest.mark.float32
def test_bad_rows_are_refused():
    mesh = mesh_of()
    with pytest.raises(ValueError, match=r"same, nonzero number of rows, not \[\(3,\), \(2,\)\]"):
        kj.shard_rows(mesh, [1, 2, 3], [1, 2])
    with pytest.raises(kj.NumericalError, match="Subtract an offset from array 0"):
        kj.shard_rows(mesh, 1.7e9 + np.arange(360))
    rows, mask = kj.shard_rows(mesh, [0, 1, 2, 3, np.nan, 5])
    with pytest.raises(ValueError, match="X has NaN or infinity in 1 rows, first in row 4"):
        kj.mmd2(kj.RBF(), rows, [0, 1], mask_x=mask)
    with pytest.raises(ValueError, match="X has NaN or infinity in 2 rows, first in row 6"):
        kj.mmd2(kj.RBF(), kj.shard_rows(mesh, range(6))[0], [0, 1])  # the mask is forgotten
