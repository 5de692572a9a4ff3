"""Predict a property of molecules at a temperature: a graph kernel times a kernel on numbers.

The molecules and the property are simulated. It depends on the bonds and on the branching.
Writes molecules.png.
"""

import jax
import matplotlib.pyplot as plt
import numpy as np

import kerneljax as kj

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)


def measurements(n):
    bonds, atoms, strengths = [], [], []
    for size in rng.integers(3, 14, n):
        bonds.append([(rng.integers(max(0, atom - 3), atom), atom) for atom in range(1, size)])
        atoms.append(rng.choice([*"CCCON"], size))
        polar = sum({atoms[-1][u], atoms[-1][v]} == {"C", "O"} for u, v in bonds[-1])
        strengths.append(size + 2 * polar - np.sum(np.bincount(np.ravel(bonds[-1])) > 2))
    kelvin = rng.uniform(250, 400, n)
    y = np.array(strengths) * np.exp(-(kelvin - 250) / 120) + rng.normal(0, 0.2, n)
    return {"molecule": kj.encode_graphs(bonds, atoms), "kelvin": kelvin}, y


(X, y), (X_new, y_new) = measurements(90), measurements(60)
kernel = kj.TensorProduct(molecule=kj.WeisfeilerLehman(depth=2), kelvin=kj.RBF(100.0))
gp = kj.tune(kj.GP(kernel), X, y).params
mean, variance = gp.condition(X, y).mean_and_variance(X_new, include_noise=True)
print(kj.parameter_table(gp))

figure, axes = plt.subplots(figsize=(5, 4.5), layout="constrained")
axes.axline((0, 0), slope=1, color="0.7")
axes.errorbar(y_new, mean, 2 * np.sqrt(variance), fmt=".")
axes.set(xlabel="measured", ylabel="predicted, with two deviations", title="Held-out molecules")
figure.savefig("molecules.png", dpi=120)
print("wrote molecules.png")
