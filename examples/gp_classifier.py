"""A GP classifier's probabilities, for two classes and for three. Far from the data it is unsure.

Writes gp_classifier.png.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import make_moons

import kerneljax as kj

X, y = make_moons(90, noise=0.25, random_state=0)
X = 1.3 * (X - X.mean(axis=0))
gp = kj.tune(kj.LaplaceGP(1.0 * kj.RBF()), X, y).params
print(kj.parameter_table(gp))

rng = np.random.default_rng(0)
arm, radius = np.arange(90) % 3, rng.uniform(0.3, 2.2, 90)
angle = 2 * np.pi * arm / 3 + 1.2 * radius + 0.25 * rng.normal(size=90)
spiral = radius[:, None] * np.c_[np.cos(angle), np.sin(angle)]

axis = np.linspace(-3.5, 3.5, 100)
grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
two = gp.condition(X, y).predict_proba(grid)[:, 1].reshape(100, 100)
three = gp.condition(spiral, arm).predict_proba(grid).reshape(100, 100, 3)

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4.6), layout="constrained")
levels = np.linspace(0, 1, 12)  # the middle band, around a half, is grey
filled = left.contourf(axis, axis, two, levels, cmap="coolwarm")
figure.colorbar(filled, ax=left, label="probability of red", ticks=[0, 0.25, 0.5, 0.75, 1])
left.scatter(*X.T, c=y, cmap="coolwarm", edgecolors="w", s=22)
left.set(title="Two classes, tuned by the marginal likelihood", aspect="equal")
colours = 0.3 + 0.7 * (1 - np.eye(3))  # cyan, magenta and yellow, which mix to grey
right.imshow(np.clip(three @ colours, 0, 1), extent=(-3.5, 3.5) * 2, origin="lower")
right.scatter(*spiral.T, c=colours[arm], edgecolors="k", s=22)
right.set(title="Three classes, colours mixed by probability")
figure.savefig("gp_classifier.png", dpi=120)
print("wrote gp_classifier.png")
