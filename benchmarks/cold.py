"""Tuning a GP and predicting in a new process, compiling included and imports left out.

The kernel is an RBF with a lengthscale for each of 8 features, on standardised data in float64.
"""

import os
import subprocess
import sys
import tempfile

import jax
import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel

import kerneljax as kj
from benchmarks.timing import dataset, duration, header, once, row

FILES = {"concrete": "wilson_concrete.csv", "kin40k": "wilson_kin40k.csv.gz"}
CASES = (("concrete", 824, 1), ("kin40k", 1500, 2), ("kin40k", 3000, 2))


def ours(X, y, new):
    gp = kj.tune(kj.GP(1.0 * kj.RBF(np.ones(8))), X, y).params
    return gp.condition(X, y).predict(new)


def theirs(X, y, new):
    return GaussianProcessRegressor(1.0 * RBF(np.ones(8)) + WhiteKernel(0.1)).fit(X, y).predict(new)


def measure(who, name, n):
    table = dataset(FILES[name]).drop(columns="fold").sample(n + 206, random_state=0)
    table = (table - table[:n].mean()) / table[:n].std()
    X, y = table.drop(columns="y").to_numpy(), table["y"].to_numpy()
    time, predictions = once({"ours": ours, "theirs": theirs}[who], X[:n], y[:n], X[n:])
    print(time, np.sqrt(np.mean((np.asarray(predictions) - y[n:]) ** 2)))


def in_new_process(*arguments, **environment):
    command = [sys.executable, "-W", "ignore", "-m", "benchmarks.cold", *map(str, arguments)]
    return map(float, subprocess.check_output(command, env=os.environ | environment).split())


def compare(name, n, target):
    with tempfile.TemporaryDirectory() as folder:
        cache = {
            "JAX_COMPILATION_CACHE_DIR": folder,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        (cold, error), (cached, _) = (in_new_process("ours", name, n, **cache) for _ in range(2))
    peer, peer_error = in_new_process("theirs", name, n)
    note = f"RMSE {error:.3f}, scikit-learn's {peer_error:.3f}; {duration(cached)} from JAX's cache"
    row(f"{name}, n = {n:,}", cold, {"scikit-learn": peer}, target, note)


if sys.argv[1:]:
    jax.config.update("jax_enable_x64", True)
    measure(sys.argv[1], sys.argv[2], int(sys.argv[3]))
elif os.environ.get("KERNELJAX_DATA"):
    header("`tune` and predict from a cold process")
    for case in CASES:
        compare(*case)
