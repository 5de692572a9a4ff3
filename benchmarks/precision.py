"""float32 against float64 for every model, from well-conditioned problems to hopeless ones.

A result is wrong if any output is off by over 1% of their range, or a single number by 1% of
itself. A refusal is needless if the problem is well-conditioned: the lengthscale is at most the
data's spread, and the variance 1. Name models to run only those.
"""

import itertools
import sys

import jax
import numpy as np

import kerneljax as kj
from benchmarks.timing import fact, header
from tests.helpers import KEY
from tests.models import FITS, targets_for

# Lengthscale, variance, offset of the inputs. A model's noise or penalty is 0.2, and its C is 3.
PROBLEMS = list(itertools.product((0.3, 1.0, 5.0, 50.0), (1.0, 1e2, 1e4, 1e6), (0.0, 100.0)))
SIGN_IS_FREE = ("cca", "pca", "eigenmaps", "diffusion")


def number(compute):
    return lambda k, X, y: lambda new: compute(k, X, y)


def deviations(fit):
    """Those of a new target, beside a zero so that the error is relative to the largest."""
    variances = lambda post, new: post.mean_and_variance(new, include_noise=True)[1]
    return lambda k, X, y: lambda new: np.r_[0, np.sqrt(variances(fit(k, X, y), new))]


def pivots(k, X):
    """Chosen once for both dtypes: rounding may tip a random draw, which makes another model."""
    single = jax.tree.map(lambda leaf: np.asarray(leaf, "float32"), k)
    with jax.enable_x64(False):
        return np.asarray(kj.inducing_points(jax.device_put(single), X, 40))


def landmarks(k, X):
    phi = kj.nystrom_features(k, X, 40, key=KEY, method="uniform")
    return phi.replace(landmarks=jax.numpy.asarray(pivots(k, X), float))


MODELS = FITS | {
    # Rounding may lead to another local minimum, which is right if it is as low.
    "k_means": number(lambda k, X, y: kj.KernelKMeans(k).fit(X, key=KEY).inertia),
    "ridge_by_cg": lambda k, X, y: kj.KernelRidge(k, 0.2, solver=kj.CG()).fit(X, y),
    "ridge_on_nystrom": lambda k, X, y: kj.KernelRidge(landmarks(k, X), 0.2).fit(X, y),
    "sparse_on_pivots": lambda k, X, y: kj.SparseGP(k, pivots(k, X), 0.2).condition(X, y),
    "gp_deviation": deviations(FITS["gp"]),
    "sparse_deviation": deviations(FITS["sparse"]),
    "gp_likelihood": number(lambda k, X, y: kj.GP(k, 0.2).loss(X, y)),
    "sparse_bound": number(lambda k, X, y: kj.SparseGP(k, X[:12], 0.2).loss(X, y)),
    "ridge_loss": number(lambda k, X, y: kj.KernelRidge(k, 0.2).loss(X, y)),
    "mmd": number(lambda k, X, y: kj.mmd2(k, X, X + 1)),
    "hsic": number(lambda k, X, y: kj.hsic(k, kj.RBF(), X, y)),
}


def outputs(name, X, length, variance, offset):
    X = (X + offset).astype("float32")
    try:
        f = MODELS[name](variance * kj.RBF(length), X[50:], targets_for(name, X[50:] - offset))
        return np.asarray(f(X[:50]), float)
    except kj.NumericalError:
        return None


def difference(name, single, double):
    if double is None:
        return np.inf
    if name in SIGN_IS_FREE:
        single = single * np.sign(np.sum(single * double, axis=0))
    return np.abs(single - double).max() / (np.ptp(double) if double.ndim else abs(double))


def sweep(name, X):
    errors, refused = {}, []
    for problem in PROBLEMS:
        if (single := outputs(name, X, *problem)) is None:
            refused.append(problem)
            continue
        with jax.enable_x64():
            errors[problem] = difference(name, single, outputs(name, X, *problem))
    wrong = [problem for problem, error in errors.items() if not error <= 0.01]
    needless = [problem for problem in refused if problem[0] <= 1 and problem[1] == 1]
    figure = f"{len(wrong)} wrong, {len(refused)} refused, {len(needless)} needlessly"
    note = f"worst error {max(errors.values(), default=0):.1e} {wrong or ''} {needless or ''}"
    fact(name, figure, "none wrong or needless", note.strip())


if __name__ == "__main__":
    header(f"{len(PROBLEMS)} problems of 400 rows and 2 features")
    X = np.random.default_rng(0).normal(size=(450, 2))
    for name in sys.argv[1:] or MODELS:
        sweep(name, X)
