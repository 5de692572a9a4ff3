"""Test errors on four large data sets, beside those of Wang et al. (2019). Name sets to run fewer.

The model is theirs: a constant mean and a Matern 3/2 kernel with one lengthscale. To keep the run
short, the hyperparameters are tuned on 2,000 rows, and the sparse models take few steps from there.
"""

import sys
import time
import warnings

import jax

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


def exact(gp, X, y):
    return gp.replace(solver=kj.CG(tol=1e-2)).condition(X, y)


def collapsed(gp, X, y):
    model = kj.SparseGP(gp.kernel, 512, gp.noise_variance + 0.05, gp.mean).initialized(X)
    return kj.minimize(kj.SparseGP.loss, model, X, y, max_steps=30).params.condition(X, y)


def stochastic(gp, X, y):
    likelihood = kj.Gaussian(gp.noise_variance + 0.05)
    model = kj.VariationalGP(gp.kernel, 1024, likelihood, gp.mean, batch_size=1024).initialized(X)
    options = {"optimizer": kj.natural_gradients(), "max_steps": 60, "key": KEY}
    return kj.minimize(kj.VariationalGP.loss, model, X, y, **options).params.condition(X, y)


METHODS = {
    "exact by CG": exact,
    "collapsed, m = 512": collapsed,
    "stochastic, m = 1,024": stochastic,
}

header("Test RMSE on large data, float32; times include compiling")
for name in sys.argv[1:] or PUBLISHED:
    if (data := split(name, "float32")) is None:
        continue
    X, y, new, truth = data
    start = kj.GP(1.0 * kj.Matern(X.shape[1] ** 0.5, nu=1.5), 0.1)
    floored = lambda gp: gp.replace(noise_variance=gp.noise_variance + 1e-3)
    loss = lambda gp, X, y, floored=floored: floored(gp).loss(X, y)
    gp = floored(kj.minimize(loss, start, X[:2000], y[:2000], max_steps=20).params)
    for (label, method), published in zip(METHODS.items(), PUBLISHED[name], strict=True):
        began = time.perf_counter()
        error = rmse(method(gp, X, y)(new), truth)
        target = f"{published:.3f}" + ("" if round(error, 3) <= published else " **missed**")
        fact(f"{name}, {label}", f"{error:.3f}", target, duration(time.perf_counter() - began))
