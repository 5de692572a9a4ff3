"""Three rings, which no line separates, unfolded and clustered. Writes rings.png."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.metrics import adjusted_rand_score

import kerneljax as kj

rng = np.random.default_rng(0)
ring = np.repeat([0, 1, 2], [100, 200, 300])
angle, radius = rng.uniform(0, 2 * np.pi, len(ring)), 0.4 + ring + rng.normal(0, 0.07, len(ring))
X = radius[:, None] * np.c_[np.cos(angle), np.sin(angle)]

# A wide kernel sees the radius as a direction. A narrow one sees which points are connected.
pca = kj.KernelPCA(kj.RBF(1.5), n_components=3).fit(X)
clusters = kj.SpectralClustering(kj.RBF(0.15), n_clusters=3).fit(X)
print(f"adjusted Rand index {adjusted_rand_score(ring, clusters.labels):.2f}")

figure, (data, unfolded, cut) = plt.subplots(1, 3, figsize=(12, 4.3), layout="constrained")
data.scatter(*X.T, c=ring, s=10)
data.set(title="The rings", aspect="equal")
unfolded.scatter(pca.embedding[:, 0], pca.embedding[:, 2], c=ring, s=10)
unfolded.set(title="Kernel PCA", xlabel="first component", ylabel="third component")
cut.scatter(*X.T, c=clusters.labels, s=10, cmap="brg")
cut.set(title="Spectral clustering, without the labels", aspect="equal")
figure.savefig("rings.png", dpi=120)
print("wrote rings.png")
