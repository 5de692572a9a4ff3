"""Test errors of the tuned exact GP over ten folds, beside those of Yang et al. (2015)."""

import jax
import numpy as np

import kerneljax as kj
from benchmarks.timing import dataset, fact, header

jax.config.update("jax_enable_x64", True)

header("Exact GP, RBF with a lengthscale for each feature, default `tune`, ten folds")
for name, published in (("concrete", "4.95 ± 0.77"), ("energy", "0.46 ± 0.07")):
    if (table := dataset(f"wilson_{name}.csv")) is None:
        continue
    X, y, errors = table.drop(columns=["y", "fold"]), table["y"], []
    for fold in range(10):
        train = table["fold"] != fold
        gp = kj.tune(kj.GP(1.0 * kj.RBF(np.ones(X.shape[1]))), X[train], y[train]).params
        predictions = gp.condition(X[train], y[train]).predict(X[~train])
        errors.append(np.sqrt(np.mean((predictions - y[~train].to_numpy()) ** 2)))
    fact(f"RMSE on {name}", f"{np.mean(errors):.2f} ± {np.std(errors):.2f}", published)
