"""Support vector machines, from NumPy arrays, against scikit-learn's LIBSVM and its Intel port.

All stop at a KKT gap of 1e-3 and hold kernel values in float32; the peers get a 4 GB cache.
Name cases as arguments to run only those.
"""

import importlib.util
import resource
import subprocess
import sys
import time

import numpy as np
import pandas as pd
from sklearn import svm
from sklearn.datasets import make_classification
from sklearn.model_selection import GridSearchCV

import kerneljax as kj
from benchmarks.timing import dataset, duration, fact, header, row, seconds


def standardised(X):
    return (X - X.mean(axis=0)) / X.std(axis=0)


def synthetic(n, d):
    options = {"n_informative": min(d // 2, 15), "n_clusters_per_class": 4, "flip_y": 0.03}
    X, y = make_classification(n, d, random_state=0, **options)
    return standardised(X).astype("float32"), y


def adult():
    table = pd.concat([dataset("adult_train.csv.gz"), dataset("adult_test.csv.gz")])
    y = table.pop("label").str.contains(">").to_numpy()
    numeric = table.select_dtypes("number").columns
    table[numeric] = standardised(table[numeric])
    return pd.get_dummies(table).to_numpy("float32"), y


def table(name, shuffle=True):
    rows = dataset(name).sample(frac=1, random_state=0) if shuffle else dataset(name)
    y = rows.pop(rows.columns[-1]).to_numpy()
    y = y.astype(str) if y.dtype == object else y
    return standardised(rows).to_numpy("float32"), y


# The data, the rows that train, and C. The rest of the rows test.
PUBLIC = {
    "adult": (adult, 32_561, 1),
    "letter": (lambda: table("letter.csv.gz", shuffle=False), 16_000, 10),
    "california_housing": (lambda: table("california_housing.csv.gz"), 16_512, 1),
    "spambase": (lambda: table("spambase.csv.gz"), 3_680, 1),
}
SYNTHETIC = {
    f"d{d}-n{n}-C{C}": (lambda n=n, d=d: synthetic(n + 4000, d), n, C)
    for d, n, C in [
        *((d, n, 1) for d in (20, 100) for n in (500, 2000, 5000, 20_000)),
        (100, 20_000, 10),
    ]
}


def once(function, *args):
    start = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - start, result


def fit_and_predict(name, load, n, C):
    X, y = load()
    X, is_regression = np.ascontiguousarray(X), name == "california_housing"
    y = standardised(y).astype("float32") if is_regression else y
    train, new, truth = (X[:n], y[:n]), X[n : n + 4000], y[n : n + 4000]
    kind, gamma = "SVR" if is_regression else "SVC", 1 / (X.shape[1] * X.var())
    options = {"C": C, "gamma": gamma, "cache_size": 4000}

    def score(predictions):
        if is_regression:
            return f"{np.sqrt(np.mean((predictions - truth) ** 2)):.4f}"
        return f"{np.mean(predictions == truth):.2%}"

    ours, f = seconds(getattr(kj, kind)(kj.RBF.from_gamma(gamma), C).fit, *train, budget=0.5)
    ours_predict, predictions = seconds(f.predict, new, budget=0.2)
    compact = seconds(f.compact().predict, new, budget=0.2)[0]
    fit = getattr(svm, kind)(**options).fit
    theirs, peer = once(fit, *train) if n > 5000 else seconds(fit, *train, budget=0.5)
    theirs_predict, expected = once(peer.predict, new)

    work = f"{name}, n = {n:,}" if name in PUBLIC else f"d = {X.shape[1]}, n = {n:,}, C = {C}"
    note = (
        f"{'RMSE' if is_regression else 'accuracy'} {score(predictions)} against {score(expected)}"
    )
    row(f"fit, {work}", ours, {"LIBSVM": theirs}, 10 if n >= 15_000 else 2, note)
    if n >= 15_000 and importlib.util.find_spec("sklearnex"):
        from sklearnex import svm as intel

        fit = getattr(intel, kind)(**options).fit
        theirs, peer = min((once(fit, *train) for _ in range(2)), key=lambda pair: pair[0])
        row(f"fit, {work}", ours, {"intelex": theirs}, 2, f"intelex {score(peer.predict(new))}")
    if n >= 3000:
        note = f"{duration(compact)} after `compact()`"
        row(f"predict {len(new):,}, {work}", ours_predict, {"LIBSVM": theirs_predict}, 10, note)


def grid():
    X, y = synthetic(3000, 20)
    costs, gammas = [0.1, 1, 10, 100], np.array([0.003, 0.01, 0.03, 0.1])
    points = {"C": costs, "kernel.lengthscale": (2 * gammas) ** -0.5}
    search = lambda: kj.grid_search(kj.SVC(kj.RBF()), points, X, y)
    (ours, result), (warm, _) = once(search), once(search)
    peer = GridSearchCV(
        svm.SVC(cache_size=4000), {"C": costs, "gamma": gammas}, n_jobs=-1, refit=False
    )
    theirs = {"GridSearchCV": once(peer.fit, X, y)[0]}
    note = f"best accuracy {1 - result.loss:.2%} against {peer.best_score_:.2%}; "
    row("4 x 4 grid, 5 folds, n = 3,000, cold", ours, theirs, 3, f"{note}{duration(warm)} warm")


def memory():
    X, y = synthetic(200_000, 20)
    elapsed, _ = once(kj.SVC(kj.RBF.from_gamma(1 / 20)).fit, X, y)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    note = f"the whole process's peak; the fit takes {duration(elapsed)}"
    fact("memory, d = 20, n = 200,000", f"{peak:.2f} GB", "under 1 GB", note)


def primal():
    X, y = synthetic(2_000_000, 20)
    ours, f = seconds(kj.LinearSVC().fit, X, y, budget=0.5)
    # LIBLINEAR's fast primal method is for the squared hinge; its hinge method is far slower here.
    theirs, peer = once(svm.LinearSVC(dual=False).fit, X, y)
    note = f"accuracy {np.mean(f.predict(X) == y):.2%} in {f.info.steps} steps; LIBLINEAR's "
    note += f"squared hinge {peer.score(X, y):.2%} in {duration(theirs)}"
    fact("`LinearSVC.fit`, d = 20, n = 2,000,000", duration(ours), "", note)


OTHERS = {"grid": grid, "memory": memory, "primal": primal}
if __name__ == "__main__":
    if not sys.argv[1:]:
        header("Support vector machines, RBF kernel, float32")
        sys.stdout.flush()
        # A process for each, so that the grid is cold and the peak of memory is its own.
        for case in [
            *(PUBLIC if dataset("heart_scale.csv") is not None else ()),
            *SYNTHETIC,
            *OTHERS,
        ]:
            subprocess.run([sys.executable, "-m", "benchmarks.svm", case], check=True)
    for case in sys.argv[1:]:
        if case in OTHERS:
            OTHERS[case]()
        else:
            fit_and_predict(case, *(PUBLIC | SYNTHETIC)[case])
