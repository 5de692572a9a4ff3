"""Detect drift that leaves the mean and variance alone, and see where it is. Writes drift.png."""

import jax
import matplotlib.pyplot as plt
import numpy as np

import kerneljax as kj

rng = np.random.default_rng(0)
before = rng.normal(size=800)
after = 0.88 * rng.choice([-1, 1], 600) + 0.475 * rng.normal(size=600)

result = kj.mmd_test(None, before, after, key=jax.random.key(0))
witness = kj.witness(result.kernel, before, after)
print(f"p = {result.pvalue:.3f}, seen best by {result.kernel}")

figure, (data, null) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
grid = np.linspace(-4, 4, 200)
for sample, label in [(before, "before"), (after, "after")]:
    data.hist(sample, grid[::6], density=True, alpha=0.5, label=label)
data.plot(grid, 2 * witness(grid), "k", label="witness, doubled")
data.set(title="The witness is positive where mass was lost")
data.legend()
null.hist(result.null, np.geomspace(1, 1000, 40), color="gray", label="permutations")
null.axvline(result.statistic, color="red", label="observed")
null.set(xscale="log", title=f"Aggregated statistic: p = {result.pvalue:.3f}")
null.legend()
figure.savefig("drift.png", dpi=120)
print("wrote drift.png")
