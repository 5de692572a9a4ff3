"""Two processes over loopback. This file is also the program that each of them runs."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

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


def work(address, rank, path):
    jax.config.update("jax_enable_x64", True)
    options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
    jax.distributed.initialize(address, 2, rank, initialization_timeout=120, **options)
    with jax.set_mesh(mesh := jax.make_mesh((2,), ("rows",))):
        rows, targets, mask = kj.shard_rows(mesh, X, y)
        assert [shard.data.shape for shard in rows.addressable_shards] == [(16, 2)]
        np.save(path, results(rows, targets, mask))
        # Each process reports a fault in rows that only one of them holds.
        with pytest.raises(ValueError, match="first in row 30"):
            kj.RBF().diag(kj.shard_rows(mesh, np.r_[y[:30], np.nan, 0])[0])


def test_two_processes_get_the_whole_samples_results(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    environment |= {"PYTHONPATH": str(Path(__file__).parents[1])}
    paths = [tmp_path / f"{rank}.npy" for rank in range(2)]
    workers = [
        subprocess.Popen([sys.executable, __file__, address, str(rank), path], env=environment)
        for rank, path in enumerate(paths)
    ]
    try:
        assert [worker.wait(timeout=240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for path in paths:
        np.testing.assert_allclose(np.load(path), dense_results(), rtol=1e-8)


if __name__ == "__main__":
    work(sys.argv[1], int(sys.argv[2]), sys.argv[3])
