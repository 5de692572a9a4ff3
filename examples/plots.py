"""One picture from each function of `kj.plot`. Writes plots.png."""

import jax
import matplotlib.pyplot as plt
import numpy as np

import kerneljax as kj

rng, key = np.random.default_rng(0), jax.random.key(0)
x, grid = np.sort(rng.uniform(0, 8, 30)), np.linspace(0, 11, 200)
y = 0.4 * x + np.sin(3 * x) + rng.normal(0, 0.3, 30)
X, Y = rng.normal(size=(2, 80, 2)) * [[[1, 1]], [[1.8, 0.6]]]
labels = np.where(X[:, 0] * X[:, 1] > 0, "same", "other")

kernel = kj.Sum(trend=1.0 * kj.Linear(), wave=1.0 * kj.RBF(0.5))
tuned = kj.tune(kj.GP(kernel, mean=kj.fixed(0.0)), x, y)
post = tuned.params.condition(x, y)

figure, panels = plt.subplots(3, 3, figsize=(12, 9), layout="constrained")
axes = iter(panels.flat)


def show(draw, *args, **options):
    draw(*args, **options, ax=next(axes)).set_title(draw.__name__)


show(kj.plot.posterior, post, grid, data=(x, y), draws=3, key=key)
show(kj.plot.components, post, grid)
show(kj.plot.training_curve, tuned)
show(kj.plot.profile, kj.RBF(3.0) * kj.Periodic(period=2.0), grid, at=5)
show(kj.plot.gram, post.kernel, x)
show(kj.plot.decision_regions, kj.SVC(kj.RBF(), 10.0).fit(X, labels), X, labels)
show(kj.plot.witness, kj.RBF(), X[:, 0], Y[:, 0])
show(kj.plot.witness, kj.RBF(), X, Y)
show(kj.plot.null_distribution, kj.mmd_test(kj.RBF(), X, Y, key=key))
figure.savefig("plots.png", dpi=80)
print("wrote plots.png")
