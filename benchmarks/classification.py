"""Tuning the Laplace classifier against scikit-learn: float64, d = 8, a variance and a lengthscale.

The argument is n. The words "ours" and "peer" run one side alone.
"""

import sys

import jax
import numpy as np
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import RBF
from threadpoolctl import threadpool_limits

import kerneljax as kj
from benchmarks.timing import duration, fact, header, once, row


def problem(n):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 8))
    return X, np.sin(1.5 * X[:, 0]) + X[:, 1] * X[:, 2] + 0.4 * rng.normal(size=n) > 0


def ours(X, y):
    result = kj.tune(kj.LaplaceGP(1.0 * kj.RBF(), mean=kj.fixed(0.0)), X, y)
    return -result.loss, result.params.condition(X, y)


def peer(X, y):
    with threadpool_limits(1):  # on two cores, a second BLAS thread slows it
        return GaussianProcessClassifier(1.0 * RBF()).fit(X, y).log_marginal_likelihood()


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    n = next((int(word) for word in sys.argv[1:] if word.isdigit()), 2000)
    data, work = problem(n), f"tune and fit, n = {n:,}"
    header("The Laplace classifier, float64")
    if "ours" not in sys.argv:
        theirs, value = once(peer, *data)
        fact(f"{work}, scikit-learn", duration(theirs), "", f"evidence {value:.4f}")
    if "peer" not in sys.argv:
        first, (time, (value, _)) = once(ours, *data)[0], once(ours, *data)
        note = f"evidence {value:.4f}; {duration(first)} with compiling"
        if "ours" in sys.argv:
            fact(work, duration(time), "", note)
        else:
            row(work, time, {"scikit-learn": theirs}, 3, note)
