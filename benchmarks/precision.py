"""float32 against float64 for every model, from well-conditioned problems to hopeless ones.

A result is wrong if it is off by over 1% of the spread of the outputs. A refusal is needless if
the problem is well-conditioned: the lengthscale is at most the data's spread, and the variance 1.
"""

import itertools
import sys

import jax
import numpy as np

import kerneljax as kj
from benchmarks.timing import fact, header
from tests.models import FITS, targets_for

# Lengthscale, variance, offset of the inputs. A model's noise or penalty is 0.2, and its C is 3.
PROBLEMS = list(itertools.product((0.3, 1.0, 5.0, 50.0), (1.0, 1e2, 1e4, 1e6), (0.0, 100.0)))
SIGN_IS_FREE = ("cca", "pca", "eigenmaps", "diffusion")


def outputs(name, X, length, variance, offset):
    X = (X + offset).astype("float32")
    try:
        f = FITS[name](variance * kj.RBF(length), X[50:], targets_for(name, X[50:] - offset))
        return np.asarray(f(X[:50]), float)
    except kj.NumericalError:
        return None


def sweep(name, X):
    wrong, refused, needless = [], 0, []
    for problem in PROBLEMS:
        if (single := outputs(name, X, *problem)) is None:
            refused += 1
            needless += [problem] * (problem[0] <= 1 and problem[1] == 1)
            continue
        with jax.enable_x64():
            double = outputs(name, X, *problem)
        if double is not None and name in SIGN_IS_FREE:
            single *= np.sign(np.sum(single * double, axis=0))
        error = np.inf if double is None else np.abs(single - double).max() / np.ptp(double)
        wrong += [(*problem, float(f"{error:.2g}"))] * bool(error > 0.01)
    figure = f"{len(wrong)} wrong, {refused} refused, {len(needless)} needlessly"
    fact(name, figure, "none wrong or needless", f"{wrong or ''} {needless or ''}")


if __name__ == "__main__":
    header(f"{len(PROBLEMS)} problems of 400 rows and 2 features")
    X = np.random.default_rng(0).normal(size=(450, 2))
    for name in sys.argv[1:] or FITS:
        sweep(name, X)
