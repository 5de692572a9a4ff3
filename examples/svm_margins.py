"""Rings and XOR, which no line separates, with their margins and support vectors.

Writes svm_margins.png.
"""

import math

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import make_circles

import kerneljax as kj

rng = np.random.default_rng(0)
rings = make_circles(200, noise=0.09, factor=0.45, random_state=0)
corners = rng.choice([-0.6, 0.6], size=(200, 2))
xor = corners + 0.27 * rng.normal(size=(200, 2)), (corners.prod(axis=1) > 0).astype(int)

axis = np.linspace(-1.7, 1.7, 150)
grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
cases = [
    ("Rings, hard margin", rings, math.inf),
    ("XOR, C = 1", xor, 1.0),
    ("XOR, C = 100", xor, 100.0),
]
figure, panels = plt.subplots(1, 3, figsize=(12, 4.5), layout="constrained")
for axes, (title, (X, y), C) in zip(panels, cases, strict=True):
    f = kj.SVC(kj.RBF(0.8), C).fit(X, y)
    support = np.asarray(f.weights) != 0
    print(f"{title}: {support.sum()} support vectors, margin {1 / f.rkhs_norm():.3f}")

    values = np.reshape(f(grid), (len(axis), len(axis)))
    axes.contourf(axis, axis, np.clip(values, -2, 2), 20, cmap="coolwarm", alpha=0.35)
    axes.contour(axis, axis, values, [-1, 0, 1], colors="k", linestyles=["--", "-", "--"])
    axes.scatter(*X.T, c=y, cmap="coolwarm", s=14)
    axes.scatter(*X[support].T, s=70, facecolors="none", edgecolors="k", label="support vectors")
    axes.set(title=title, aspect="equal")
panels[0].legend(loc="upper left")
figure.savefig("svm_margins.png", dpi=120)
print("wrote svm_margins.png")
