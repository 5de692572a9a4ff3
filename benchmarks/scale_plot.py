"""Test error against time on kin40k, for one kernel and each method. Writes scale.png."""

import time

import jax
import matplotlib.pyplot as plt
from matplotlib.ticker import ScalarFormatter

import kerneljax as kj
from benchmarks.scale_data import rmse, split
from benchmarks.timing import duration

X, y, new, truth = split("kin40k", "float32")
KERNEL, NOISE, KEY = kj.Matern(4.0, nu=1.5), 1e-3, jax.random.key(0)


def ridge(kernel, solver=kj.Cholesky()):  # noqa: B008
    return kj.KernelRidge(kernel, NOISE, solver=solver)


METHODS = {
    "Cholesky on a subset": (
        (1000, 4000, 12_000),
        lambda n, X, y: ridge(KERNEL).fit(X[:n], y[:n]),
    ),
    "Fourier features": (
        (256, 1024, 3072),
        lambda D, X, y: ridge(kj.fourier_features(KERNEL, D, 8, key=KEY)).fit(X, y),
    ),
    "SparseGP": (
        (256, 1024, 2048),
        lambda m, X, y: kj.SparseGP(KERNEL, m, NOISE).condition(X, y),
    ),
    "Falkon": (
        (512, 2048, 5000),
        lambda m, X, y: ridge(KERNEL, kj.Falkon(m, 1e-2)).fit(X, y),
    ),
    "CG": (
        (0.1, 0.01),
        lambda tol, X, y: kj.GP(KERNEL, NOISE, solver=kj.CG(tol)).condition(X, y),
    ),
}

figure, axes = plt.subplots(figsize=(7, 4.2), layout="constrained")
for name, (settings, fit) in METHODS.items():
    points = []
    for setting in settings:
        run = jax.jit(lambda X, y, new, fit=fit, setting=setting: fit(setting, X, y)(new))
        compiled = run.lower(X, y, new).compile()
        start = time.perf_counter()
        error = rmse(compiled(X, y, new), truth)
        points.append((time.perf_counter() - start, error))
        axes.annotate(f"{setting:,}", points[-1], (4, 4), textcoords="offset points", size=8)
        print(f"| {name} | {setting:,} | {duration(points[-1][0])} | {error:.3f} |", flush=True)
    axes.loglog(*zip(*points, strict=True), "o-", label=name)
axes.set(xlabel="seconds to fit and predict", ylabel="test RMSE")
axes.set_title("kin40k: 25,600 rows, Matern 3/2, float32")
axes.xaxis.set_major_formatter("{x:g}")
axes.yaxis.set_major_formatter(ScalarFormatter())
axes.yaxis.set_minor_formatter(ScalarFormatter())
axes.legend(title="labels: rows, features, points or tol", title_fontsize=8)
figure.savefig("scale.png", dpi=110)
