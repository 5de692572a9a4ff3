"""The kernel ridge fit, from NumPy arrays, against scikit-learn."""

import jax
import numpy as np
from sklearn.gaussian_process.kernels import Matern
from sklearn.kernel_ridge import KernelRidge

import kerneljax as kj
from benchmarks.timing import header, row, seconds

header("`KernelRidge.fit`, d = 8")
for dtype in ("float64", "float32"):
    for name, n in (("RBF", 8192), ("RBF", 7919), ("Matern 5/2", 7919)):
        rng = np.random.default_rng(0)
        X = rng.normal(size=(n, 8)).astype(dtype)
        y = np.sin(X.sum(1))
        with jax.enable_x64(dtype == "float64"):
            kernel = kj.RBF(2.0) if name == "RBF" else kj.Matern(2.0)
            time, f = seconds(kj.KernelRidge(kernel, 0.1, fit_intercept=False).fit, X, y)
            predictions = np.asarray(f(X[:200]))
        peer = KernelRidge(0.1, kernel="rbf", gamma=1 / 8)
        if name != "RBF":
            peer = KernelRidge(0.1, kernel=Matern(2.0, nu=2.5))
        peer_time, _ = seconds(peer.fit, X, y)
        note = f"predictions within {np.abs(predictions - peer.predict(X[:200])).max():.0e}"
        row(f"{name}, n = {n:,}, {dtype}", time, {"scikit-learn": peer_time}, 3, note)
