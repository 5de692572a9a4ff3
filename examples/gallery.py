"""Each kernel on the line: its values from one point, above three draws from its prior.

Writes gallery.png.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.special import softmax

import kerneljax as kj

x, rng = np.linspace(-3, 3, 160), np.random.default_rng(0)
CHAIN = [(node, node + 1) for node in range(159)]
KERNELS = {
    "RBF": kj.RBF(0.7),
    "Matern(nu=0.5), Laplacian": kj.Matern(0.7, nu=0.5),
    "Matern(nu=1.5)": kj.Matern(0.7, nu=1.5),
    "GeneralMatern(nu=0.9)": kj.GeneralMatern(0.7, nu=0.9),
    "RationalQuadratic": kj.RationalQuadratic(0.5, alpha=0.3),
    "PoweredExponential": kj.PoweredExponential(power=1.7),
    "Wendland": kj.Wendland(1.5),
    "Periodic": kj.Periodic(period=2.0),
    "Cosine": kj.Cosine(0.5),
    "SpectralMixture": kj.SpectralMixture([0.7, 0.3], [0.3, 2.0], [2.0, 1.0]),
    "Gibbs": kj.Gibbs(lambda x: 0.1 + (x + 3) ** 2 / 20),
    "ChangePoints": kj.ChangePoints([kj.RBF(), kj.Matern(0.2, nu=0.5)], 0.0, width=0.1),
    "Linear": kj.Linear(),
    "Polynomial(3)": kj.Polynomial(3),
    "ArcCosine(2)": kj.ArcCosine(2),
    "NNGP(2, 'erf')": kj.NNGP(2, "erf", 4.0, 1.0),
    "NTK(3)": kj.NTK(3),
    "Categorical, on floor(x)": (kj.Categorical(), np.floor(x)),
    "ChiSquared, on softmax(x, -x)": (kj.ChiSquared(3.0), softmax(np.c_[x, -x], axis=1)),
    "Diffusion, on a chain": (kj.Diffusion(CHAIN, 15.0), np.arange(160)),
}

figure = plt.figure(figsize=(13, 11), layout="constrained")
for cell, (name, entry) in zip(figure.subfigures(4, 5).flat, KERNELS.items(), strict=True):
    kernel, inputs = entry if isinstance(entry, tuple) else (entry, x)
    K = np.asarray(kernel(inputs), float)
    values, vectors = np.linalg.eigh(K)
    root = vectors * np.sqrt(values * (values > 1e-7 * values[-1]))
    above, below = cell.subplots(2, sharex=True, height_ratios=[1, 2])
    above.plot(x, K[np.searchsorted(x, 1)], "k")
    above.set_title(name, fontsize=10)
    below.plot(x, root @ rng.normal(size=(len(x), 3)), linewidth=1)
figure.savefig("gallery.png", dpi=80)
print("wrote gallery.png")
