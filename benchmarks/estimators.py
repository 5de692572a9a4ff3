"""The scikit-learn wrappers beside their namesakes, from NumPy arrays to NumPy arrays.

`python -m benchmarks.estimators SVC small` runs a part: any of the estimators and of the sizes.
"""

import sys
import warnings

import jax
import numpy as np
from sklearn.base import is_classifier
from sklearn.gaussian_process.kernels import RBF, WhiteKernel

import kerneljax.sklearn as ks
from benchmarks.timing import duration, first_and_later, once, seconds

SIZES = ("small", "medium", "large")
# The rows at each size, and the parameters.
CASES = {
    "SVC": ((100, 1500, 12_000), {}),
    "SVR": ((100, 1500, 10_000), {}),
    "OneClassSVM": ((100, 1500, 10_000), {}),
    "KernelRidge": ((100, 1500, 6000), {"kernel": "rbf"}),
    "GaussianProcessRegressor": ((100, 1500, 2500), {"kernel": 1.0 * RBF(3.0) + WhiteKernel(0.1)}),
    "GaussianProcessClassifier": ((100, 1500, 3000), {}),
    "KernelPCA": ((100, 1500, 8000), {"kernel": "rbf", "n_components": 5}),
    "Nystroem": ((100, 1500, 50_000), {"n_components": 100, "random_state": 0}),
    "RBFSampler": ((100, 1500, 50_000), {"n_components": 500, "random_state": 0}),
}


def use(model, X):
    if hasattr(model, "transform"):
        return model.transform(X)
    if "Regressor" in type(model).__name__:
        return np.stack(model.predict(X, return_std=True))
    methods = ("predict_proba", "decision_function", "predict")
    return getattr(model, next(name for name in methods if hasattr(model, name)))(X)


def peer_time(function, *args):
    first, result = once(function, *args)
    return (first, result) if first > 0.5 else seconds(function, *args, budget=0.15, warm=False)


def compare(name, n, parameters):
    rng = np.random.default_rng(0)
    X, new = rng.normal(size=(2, n, 10))
    y = np.sin(X[:, 0] + X[:, 1]) + 0.3 * X[:, 2] * X[:, 3] + 0.2 * rng.normal(size=n)
    ours = getattr(ks, name)(**parameters)
    theirs = type(ours._namesake())(**parameters)
    y = y > 0 if is_classifier(ours) else y
    jax.clear_caches()
    first_fit, fit, _ = first_and_later(ours.fit, X, y)
    first_use, later_use, found = first_and_later(use, ours, new)
    their_fit, _ = peer_time(theirs.fit, X, y)
    their_use, expected = peer_time(use, theirs, new)
    error = np.abs(found - expected).max() / np.abs(expected).max()
    cells = [f"`{name}`", f"{n:,}"]
    for first, later, peer in ((first_fit, fit, their_fit), (first_use, later_use, their_use)):
        cells += [duration(first), duration(later), f"{peer / later:.2g}x"]
    print("|", " | ".join(cells), f"| {error:.0e} |", flush=True)


warnings.simplefilter("ignore")
print("\n### scikit-learn's estimators, d = 10\n")
print(
    "| Estimator | n | First fit | Later | Ratio | First prediction | Later | Ratio | Difference |"
)
print("|---" * 9 + "|")
for name in [name for name in CASES if name in sys.argv] or CASES:
    for size in [size for size in SIZES if size in sys.argv] or SIZES:
        compare(name, CASES[name][0][SIZES.index(size)], CASES[name][1])
