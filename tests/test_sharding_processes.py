"""Two processes over loopback. This file is also the program that each of them runs."""

import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental.multihost_utils import process_allgather

import kerneljax as kj

X = np.random.default_rng(0).normal(size=(31, 2))
y = np.sin(X[:, 0]) + X[:, 1] ** 2


def results(X, y, mask):
    k = kj.RBF(1.3)
    mmd2 = lambda k, X, mask: kj.mmd2(k, X, X + 0.5, mask_x=mask, mask_y=mask)
    value, gradient = jax.jit(jax.value_and_grad(mmd2))(k, X, mask)
    post = kj.GP(k, 0.3, solver=kj.CG(tol=1e-11, rank=4)).condition(X, y, mask=mask)
    return np.r_[value, gradient.lengthscale, post.predict([[0.1, 0.2]])]


def dense_results():
    """The same, from whole matrices."""
    rbf = lambda scale, A, B: np.exp(-np.sum((A[:, None] - B) ** 2, axis=2) / (2 * scale**2))
    mmd2 = lambda s: 2 * (rbf(s, X, X).sum() - 31) / (31 * 30) - 2 * rbf(s, X, X + 0.5).mean()
    K = rbf(1.3, X, X)
    mean = rbf(1.3, X, np.array([0.1, 0.2]))[:, 0] @ np.linalg.solve(K + 0.3 * np.eye(31), y)
    return [mmd2(1.3), mmd2(1.3 + 1e-20j).imag / 1e-20, mean]


def in_float64(mesh):
    with jax.enable_x64():
        rows, targets, mask = kj.shard_rows(mesh, X, y)
        assert [shard.data.shape for shard in rows.addressable_shards] == [(16, 2)]
        # Each process reports a fault in rows that only one of them holds.
        with pytest.raises(ValueError, match="first in row 30"):
            kj.RBF().diag(kj.shard_rows(mesh, np.r_[y[:30], np.nan, 0])[0])
        return results(rows, targets, mask)


def every_method(mesh=None):
    """Each method's value, and its gradient in the kernel and in 1,001 rows."""
    # This starts JAX, which must wait until the processes have met.
    from tests.test_sharding import METHODS, N, X, y

    data = kj.shard_rows(mesh, X, y, fill=0) if mesh else (X, y, np.ones(N, bool))
    if not mesh:  # CG's probes depend on the number of rows
        data = [np.concatenate([a, np.zeros_like(a[:1])]) for a in data]

    def run(method):
        value, (kernel, rows) = jax.jit(jax.value_and_grad(method, (0, 1)))(kj.RBF(1.7), *data)
        return np.array(value), np.array(kernel.lengthscale), process_allgather(rows, tiled=True)

    return {name: run(method) for name, method in METHODS.items()}


def read_on_the_host(mesh=None):
    """Calls that look at the rows' values: labels, folds, noise and support vectors."""
    k, data = kj.RBF(1.3), (X, y, y > 1, 0.2 + y**2)
    A, b, labels, noise, mask = kj.shard_rows(mesh, *data, fill=1) if mesh else (*data, None)
    f = kj.SVC(k, solver=kj.ProjectedGradient(tol=1e-5)).fit(A, labels, mask=mask)
    search = kj.grid_search(kj.KernelRidge(k), {"penalty": [0.1, 0.3, 0.9]}, A, b, mask=mask)
    loss = kj.GP(k, noise).loss(A, b, mask=mask)
    held_out = kj.cross_validate(kj.KernelRidge(k), A, b, mask=mask).loss
    return np.r_[f.compact()(X[:3]), f.predict(A)[:31], search.losses, loss, held_out]


def work(job, address, rank, path):
    options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
    jax.distributed.initialize(address, 2, rank, initialization_timeout=120, **options)
    with jax.set_mesh(mesh := jax.make_mesh((2,), ("rows",))):
        path.write_bytes(pickle.dumps(job(mesh)))


def on_two_processes(job, folder):
    """What `job(mesh)` gives on each."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    environment |= {"PYTHONPATH": str(Path(__file__).parents[1])}
    paths = [folder / f"{rank}.pickle" for rank in range(2)]
    command = [sys.executable, __file__, job.__name__, address]
    workers = [
        subprocess.Popen([*command, str(rank), path], env=environment)
        for rank, path in enumerate(paths)
    ]
    try:
        assert [worker.wait(timeout=600) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    return [pickle.loads(path.read_bytes()) for path in paths]


@pytest.mark.slow
def test_two_processes_get_the_whole_samples_results(tmp_path):
    for actual in on_two_processes(in_float64, tmp_path):
        np.testing.assert_allclose(actual, dense_results(), rtol=1e-8)


@pytest.mark.slow
@pytest.mark.float32
def test_every_method_in_float32_agrees_with_one_device(tmp_path):
    expected = every_method()
    for actual in on_two_processes(every_method, tmp_path):
        for name in expected:
            for a, b in zip(actual[name], expected[name], strict=True):
                gap = np.abs(a - b).max() / np.abs(b).max()
                assert a.dtype == np.float32
                # The iterative solvers agree only to their own tolerance.
                assert gap < (3e-3 if name in ("cg", "falkon") else 1e-4), name


@pytest.mark.slow
@pytest.mark.float32
def test_labels_and_folds_may_lie_on_another_process(tmp_path):
    for actual in on_two_processes(read_on_the_host, tmp_path):
        np.testing.assert_allclose(actual, read_on_the_host(), atol=1e-3)


if __name__ == "__main__":
    work(globals()[sys.argv[1]], sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))
