"""Bayesian optimisation of the Branin function, which has three equal minima.

Writes branin.png.
"""

import jax
import matplotlib.pyplot as plt
import numpy as np

import kerneljax as kj

LEAST, MINIMA = 5 / (4 * np.pi), np.array([[-np.pi, 12.275], [np.pi, 2.275], [3 * np.pi, 2.475]])


def branin(u, v):
    valley = v - 5.1 / (4 * np.pi**2) * u**2 + 5 / np.pi * u - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(u) + 10


search = kj.BayesianOptimizer([(-5, 10), (0, 15)], budget=40)
for _ in range(search.budget):
    x = search.ask(key=jax.random.key(0))
    search = search.tell(x, branin(*x))
x, y = search.best
print(f"best value {y:.5f} at {x.round(3)}; the minimum is {LEAST:.5f}")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4.4), layout="constrained")
u, v = np.meshgrid(np.linspace(-5, 10, 200), np.linspace(0, 15, 200))
left.contourf(u, v, np.log(branin(u, v)), 20, cmap="Greys", alpha=0.6)
left.scatter(*MINIMA.T, marker="+", s=400, color="C3")
order = np.arange(1, search.budget + 1)
points = left.scatter(*search.X.T, c=order, edgecolors="k", clip_on=False)
figure.colorbar(points, ax=left, label="evaluation")
left.set(title="Where it looked; crosses mark the minima", xlabel="u", ylabel="v", aspect="equal")
right.semilogy(order, search.y - LEAST, ".", color="0.6", label="each value")
right.step(order, np.minimum.accumulate(search.y) - LEAST, where="post", label="best so far")
right.set(title="Distance above the minimum", xlabel="evaluation")
right.legend()
figure.savefig("branin.png", dpi=120)
print("wrote branin.png")
