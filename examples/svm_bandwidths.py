"""A bandwidth for each feature by gradient, beside a grid search over a single one.

Only the first two of eight features matter. A grid over all eight would have 4^9 points.
Writes svm_bandwidths.png.
"""

import matplotlib.pyplot as plt
import numpy as np

import kerneljax as kj

rng = np.random.default_rng(0)
X = rng.normal(size=(2200, 8))
y = np.sin(2 * X[:, 0]) + 0.2 * rng.normal(size=len(X)) > X[:, 1] ** 2 - 0.5
train, test = slice(200), slice(200, None)

grid = {"C": [0.1, 1, 10, 100], "kernel.lengthscale": [1, 2, 4, 8]}
searched = kj.grid_search(kj.SVC(kj.RBF()), grid, X[train], y[train])

# The gradient passes through the five fits of the cross-validated loss.
start = searched.params.replace(kernel=kj.RBF(np.full(8, searched.params.kernel.lengthscale)))
tuned = kj.tune(start, X[train], y[train], tol=1e-3)

accuracies = []
for name, model in (("grid", start), ("gradient", tuned.params)):
    accuracies.append(np.mean(model.fit(X[train], y[train]).predict(X[test]) == y[test]))
    print(f"{name}: test accuracy {accuracies[-1]:.3f}")
print(kj.parameter_table(tuned.params))

figure, (left, middle, right) = plt.subplots(1, 3, figsize=(12, 3.8), layout="constrained")
figure.colorbar(left.imshow(searched.losses, origin="lower"), label="held-out error rate")
left.set_xticks(range(4), grid["kernel.lengthscale"])
left.set_yticks(range(4), grid["C"])
left.set(title=f"Grid: test accuracy {accuracies[0]:.2f}", xlabel="lengthscale", ylabel="C")
middle.plot(tuned.history, "o-")
middle.set(title=f"Gradient: test accuracy {accuracies[1]:.2f}", xlabel="step", ylabel="loss")
features = np.arange(1, 9)
right.bar(features - 0.2, 1 / start.kernel.lengthscale, 0.4, label="grid")
right.bar(features + 0.2, 1 / tuned.params.kernel.lengthscale, 0.4, label="gradient")
right.set(title="Relevance", xlabel="feature", ylabel="1 / lengthscale")
right.legend(loc="center right")
figure.savefig("svm_bandwidths.png", dpi=120)
print("wrote svm_bandwidths.png")
