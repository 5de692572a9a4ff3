"""Test errors on four large data sets, beside those of Wang et al. (2019).

The model is theirs: a constant mean and a Matern 3/2 kernel with one lengthscale. To keep the run
short, the hyperparameters are tuned on 2,000 rows, and each method takes few steps from there.
Name data sets or methods to run only those: `python -m benchmarks.scale_accuracy pol exact`.
"""

import sys
import time
import warnings

import jax
import numpy as np

import kerneljax as kj
from benchmarks.scale_data import rmse, split
from benchmarks.timing import duration, fact, header

PUBLISHED = {
    "pol": (0.151, 0.217, 0.215),
    "elevators": (0.394, 0.437, 0.399),
    "kin40k": (0.099, 0.273, 0.268),
    "protein": (0.536, 0.656, 0.668),
}
KEY = jax.random.key(0)
warnings.simplefilter("ignore", kj.ConvergenceWarning)  # the steps are few on purpose


def tuned(gp, X, y, max_steps):
    """The maximiser of the likelihood of independent blocks of rows, with a floor on the noise."""
    floored = lambda gp: gp.replace(noise_variance=gp.noise_variance + 1e-3)
    loss = lambda gp, *blocks: jax.lax.map(lambda block: floored(gp).loss(*block), blocks).sum()
    return floored(kj.minimize(loss, gp, X, y, max_steps=max_steps).params)


def neighbourhoods(X, most=1024):
    """Equal blocks of nearby rows, by halving along the principal axis: `(blocks, rows)`."""
    if len(X) <= most:
        return np.arange(len(X))[None]
    axis = np.linalg.eigh(np.cov(X.T))[1][:, -1]
    halves = np.argsort(X @ axis)[: len(X) // 2 * 2].reshape(2, -1)
    return np.concatenate([half[neighbourhoods(X[half], most)] for half in halves])


def exact(gp, X, y):
    # A random subset is sparser than the data, and would favour too long a lengthscale.
    blocks = neighbourhoods(X)
    gp = tuned(gp, X[blocks], y[blocks], max_steps=10)
    return gp.replace(solver=kj.CG(tol=1e-2)).condition(X, y)


def collapsed(gp, X, y):
    model = kj.SparseGP(gp.kernel, 512, gp.noise_variance + 0.05, gp.mean).initialized(X)
    steps = 30 if len(y) > 20_000 else 60
    return kj.minimize(kj.SparseGP.loss, model, X, y, max_steps=steps).params.condition(X, y)


def stochastic(gp, X, y):
    likelihood = kj.Gaussian(gp.noise_variance + 0.05)
    model = kj.VariationalGP(gp.kernel, 1024, likelihood, gp.mean, batch_size=1024).initialized(X)
    options = {"optimizer": kj.natural_gradients(), "max_steps": 60, "key": KEY}
    return kj.minimize(kj.VariationalGP.loss, model, X, y, **options).params.condition(X, y)


METHODS = {
    exact: "exact by CG",
    collapsed: "collapsed, m = 512",
    stochastic: "stochastic, m = 1,024",
}
names = [name for name in PUBLISHED if name in sys.argv] or PUBLISHED
methods = [method for method in METHODS if method.__name__ in sys.argv] or METHODS

header("Test RMSE on large data, float32; times include compiling")
for name in names:
    if (data := split(name, "float32")) is None:
        continue
    X, y, new, truth = data
    start = kj.GP(1.0 * kj.Matern(X.shape[1] ** 0.5, nu=1.5), 0.1)
    gp = tuned(start, X[None, :2000], y[None, :2000], max_steps=20)
    for (method, label), published in zip(METHODS.items(), PUBLISHED[name], strict=True):
        if method in methods:
            began = time.perf_counter()
            error = rmse(method(gp, X, y)(new), truth)
            target = f"{published:.3f}" + ("" if round(error, 3) <= published else " **missed**")
            fact(f"{name}, {label}", f"{error:.3f}", target, duration(time.perf_counter() - began))
