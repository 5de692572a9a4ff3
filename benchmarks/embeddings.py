"""Embeddings and clustering, from NumPy arrays in float64, against scikit-learn."""

import functools
import sys

import jax
import numpy as np
from sklearn import cluster, datasets, decomposition, manifold
from sklearn.metrics import adjusted_rand_score

import kerneljax as kj
from benchmarks.timing import header, row, seconds

jax.config.update("jax_enable_x64", True)
peer_seconds = functools.partial(seconds, budget=0.2, warm=False)


def error(found, exact):
    return np.abs(found - exact).max() / np.abs(exact).max()


def pca(n):
    """Against each solver of the peer's that comes within 1e-8 of the exact embedding."""
    X = np.random.default_rng(0).normal(size=(n, 8))
    make = functools.partial(decomposition.KernelPCA, 10, kernel="rbf", gamma=1 / 8, random_state=0)
    options = {
        "ARPACK": {"eigen_solver": "arpack"},
        "ARPACK at 1e-9": {"eigen_solver": "arpack", "tol": 1e-9},
        "randomized": {"eigen_solver": "randomized"},
    } | ({"dense": {"eigen_solver": "dense"}} if n <= 2000 else {})
    time, fitted = seconds(kj.KernelPCA(kj.RBF(2.0), 10).fit, X)
    runs = {name: peer_seconds(make(**given).fit_transform, X) for name, given in options.items()}
    errors = {name: error(Z, runs["ARPACK"][1]) for name, (_, Z) in runs.items()}
    peers = {name: t for name, (t, _) in runs.items() if errors[name] < 1e-8}
    others = ", ".join(f"{name} {e:.0e}" for name, e in errors.items() if e)
    note = f"within {error(fitted.embedding, runs['ARPACK'][1]):.0e} of ARPACK; {others}"
    row(f"`KernelPCA`, n = {n:,}", time, peers, 2 if n == 8000 else 1, note)


def eigenmaps(n):
    X = datasets.make_swiss_roll(n, random_state=0)[0]
    time, fitted = seconds(kj.LaplacianEigenmaps(kj.RBF(1.5)).fit, X)
    peer = manifold.SpectralEmbedding(affinity="rbf", gamma=1 / 4.5, random_state=0)
    peer_time, Z = peer_seconds(peer.fit_transform, X)
    note = f"within {error(fitted.embedding, Z):.0e}"
    row(f"`LaplacianEigenmaps`, n = {n:,}", time, {"ARPACK": peer_time}, 1, note)


def clustering(n):
    X, ring = datasets.make_circles(n, noise=0.05, factor=0.4, random_state=0)
    time, fitted = seconds(kj.SpectralClustering(kj.RBF(0.1)).fit, X)
    peer_time, labels = peer_seconds(cluster.SpectralClustering(2, gamma=50).fit_predict, X)
    ours, theirs = (adjusted_rand_score(ring, found) for found in (fitted.labels, labels))
    note = f"adjusted Rand index {ours:.2f}, peer {theirs:.2f}"
    row(f"`SpectralClustering`, n = {n:,}", time, {"ARPACK": peer_time}, 1, note)


CASES = {"pca": (pca, 8000), "eigenmaps": (eigenmaps, 4000), "clustering": (clustering, 4000)}
header("Embeddings and clustering")
for name in sys.argv[1:] or CASES:
    case, large = CASES[name]
    for n in (300, large):
        case(n)
