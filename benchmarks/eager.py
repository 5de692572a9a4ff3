"""What a public call on tiny input costs beyond its jitted form, and what importing costs."""

import subprocess
import sys

import jax
import numpy as np

import kerneljax as kj
from benchmarks.timing import fact, header, seconds

rng = np.random.default_rng(0)
X = rng.normal(size=(10, 2))
y, labels = X[:, 0], 1 * (X[:, 0] > 0)


def calls():
    """Each is a function and its arguments."""
    k = 2.0 * kj.RBF([0.7, 1.3])
    gp, ridge, svc = kj.GP(k), kj.KernelRidge(k), kj.SVC(k, classes=(0, 1))
    post, f = gp.condition(X, y), svc.fit(X, labels)
    return {
        "`k(X, Y)`": (kj.Kernel.__call__, k, X, X),
        "`k.matvec`": (kj.Kernel.matvec, k, X, X, y),
        "`GP.loss`": (kj.GP.loss, gp, X, y),
        "`GP.condition`": (kj.GP.condition, gp, X, y),
        "`Posterior.mean_and_variance`": (kj.Posterior.mean_and_variance, post, X),
        "`KernelRidge.fit`": (kj.KernelRidge.fit, ridge, X, y),
        "`KernelExpansion.predict`": (kj.KernelExpansion.predict, ridge.fit(X, y), X),
        "`SVC.fit`": (kj.SVC.fit, svc, X, labels),
        "`Classifier.predict_index`": (kj.Classifier.predict_index, f, X),
        "`KernelPCA.fit`": (kj.KernelPCA.fit, kj.KernelPCA(k), X),
        "`mmd2`": (kj.mmd2, k, X, X + 1),
        "`hsic`": (kj.hsic, k, k, X, X + 1),
    }


def import_time():
    script = "import time, jax, equinox, optax; t = time.perf_counter(); import kerneljax"
    command = [sys.executable, "-c", f"{script}; print(time.perf_counter() - t)"]
    return np.median([float(subprocess.check_output(command)) for _ in range(5)])


if __name__ == "__main__":
    header("Eager calls on 10 rows from NumPy, beyond the same call under `jit`")
    for name, (function, *args) in calls().items():
        eager, jitted = (seconds(f, *args, budget=0.1)[0] for f in (function, jax.jit(function)))
        fact(name, f"{(eager - jitted) * 1e6:.0f} µs", "200 µs", f"jitted {jitted * 1e6:.0f} µs")
    fact("`import kerneljax`, after JAX, Equinox and optax", f"{import_time():.2f} s", "0.3 s")
