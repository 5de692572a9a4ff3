"""Kernel k-means and the methods on the kernel's graph."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.spatial
from sklearn import cluster, datasets, manifold
from sklearn.metrics import adjusted_rand_score

import kerneljax as kj
from kerneljax.models.components.kmeans import _lloyd
from kerneljax.models.components.matrix import KernelMatrix
from tests.helpers import KEY, close, normal, padded

X = datasets.make_blobs(60, 3, centers=4, cluster_std=0.6, center_box=(-2, 2), random_state=1)[0]
NEW = X[:5] + 0.3 * normal(5, 3)
RINGS, RING = datasets.make_circles(400, noise=0.04, factor=0.4, random_state=0)


@pytest.mark.float32
def test_linear_kmeans_is_scikit_learns():
    weights = 1 + np.arange(60) % 3
    peer = cluster.KMeans(4, n_init=30, tol=0, random_state=0).fit(X, sample_weight=weights)
    clusters = kj.KernelKMeans(kj.Linear(), 4).fit(X, sample_weight=weights, key=KEY)
    order = list(dict.fromkeys(peer.labels_))
    assert np.array(order)[clusters.labels].tolist() == peer.labels_.tolist()
    assert np.array(order)[clusters.predict(NEW)].tolist() == peer.predict(NEW).tolist()
    close(clusters.inertia, peer.inertia_, 1e-5)
    close(clusters.transform(NEW), peer.transform(NEW)[:, order], 1e-5)


@pytest.mark.float32
def test_clusters_beyond_the_distinct_rows_stay_empty():
    clusters = kj.KernelKMeans(kj.Linear(), 4).fit(np.tile(X[:2], (30, 1)), key=KEY)
    assert clusters.labels.tolist() == [0, 1] * 30
    assert clusters.sizes.tolist() == [30, 30, 0, 0]
    assert clusters.predict(0 * NEW).max() < 2
    assert np.isinf(clusters(NEW)[:, 2:]).all()


@pytest.mark.float32
def test_clusters_that_float32_cannot_tell_apart_are_refused():
    # Two distant groups give a large scatter, but each has to be split where rounding is coarse.
    groups, halves = np.arange(60) % 2, np.arange(60) // 2 % 2
    near = 0.1 * normal(60, 3) + halves[:, None]
    fit = lambda far: kj.KernelKMeans(kj.Linear(), 4).fit(near + far, key=KEY)
    assert fit(10 * groups[:, None]).labels.tolist() == [0, 1, 2, 3] * 15
    for distance in (1e3, 1e5):
        with pytest.raises(kj.NumericalError, match="x64"):
            fit(distance * (2 * groups[:, None] - 1))


def test_a_cluster_that_empties_restarts():
    # Both rows of the middle cluster are nearer to another centre.
    K = KernelMatrix.of(kj.Linear(), jnp.array([[0.0], [1], [9], [10.5]]))
    labels, info = _lloyd(K, jnp.ones(4), jnp.array([[0], [1], [1], [2]]), 3, 20)
    assert info.ok
    assert adjusted_rand_score(labels, [0, 0, 1, 2]) == 1


@pytest.mark.slow
def test_restarts_find_a_lower_minimum_and_masked_rows_do_not_move_them():
    data = normal(60, 3)
    one, many = (kj.KernelKMeans(kj.RBF(1.3), 7, starts).fit(data) for starts in (1, 10))
    assert many.inertia < one.inertia
    rows, mask = padded(data)
    labels = np.asarray(kj.KernelKMeans(kj.RBF(1.3), 7).fit(rows, mask=mask).labels)
    assert labels[mask].tolist() == many.labels.tolist()
    assert np.all(labels[~mask] == -1)


@pytest.mark.parametrize("outlier", [0, 7])
def test_eigenmaps_are_scikit_learns_and_extend_to_the_fitted_rows(outlier, dtype):
    data, tolerance = X.copy(), 1e-3 if dtype == "float32" else 1e-6
    data[X[:, 0].argmax(), 0] += outlier
    peer = manifold.SpectralEmbedding(3, affinity="rbf", gamma=0.4, random_state=0)
    graph = kj.LaplacianEigenmaps(kj.RBF.from_gamma(0.4), 3).fit(data)
    close(graph.embedding, peer.fit_transform(data), tolerance)
    close(graph(data), graph.embedding, tolerance)


def test_eigenmaps_in_float32_are_right_or_refused_in_every_component():
    line = X * [1, 0.1, 0.1]  # so that the later components are far fainter than the first
    fit = lambda length: kj.LaplacianEigenmaps(kj.RBF.from_gamma(0.5 / length**2), 3).fit(line)
    exact = fit(2.0).embedding
    assert fit(30.0).info.ok
    with jax.enable_x64(False):
        close(fit(2.0).embedding, exact, 0.01)
        with pytest.raises(kj.NumericalError, match="x64"):
            fit(30.0)


@pytest.mark.float32
def test_a_diffusion_of_no_time_is_refused_if_float32_loses_a_component():
    line = X * [1, 0, 0]
    assert kj.DiffusionMap(kj.RBF(10.0), 3).fit(line).info.ok
    with pytest.raises(kj.NumericalError, match="x64"):
        kj.DiffusionMap(kj.RBF(10.0), 3, time=0.0).fit(line)


@pytest.mark.parametrize("alpha", [0.0, 0.6])
def test_diffusion_distances_are_those_between_walks(alpha):
    K = np.asarray(kj.RBF(0.7)(X))
    W = K / np.outer(K.sum(1), K.sum(1)) ** alpha
    walks = np.linalg.matrix_power(W / W.sum(1, keepdims=True), 3) / np.sqrt(W.sum(1) / W.sum())
    graph = kj.DiffusionMap(kj.RBF(0.7), 62, time=3, alpha=alpha).fit(X)
    distances = lambda Z: scipy.spatial.distance.pdist(np.asarray(Z))
    close(distances(graph.embedding), distances(walks))
    close(graph(X), graph.embedding)
    assert not graph.embedding[:, 59:].any()
    assert not graph(X + 100).any()


@pytest.mark.float32
def test_spectral_clustering_separates_rings():
    clusters = kj.SpectralClustering(kj.RBF(0.1)).fit(RINGS)
    assert adjusted_rand_score(clusters.labels, RING) == 1
    new, ring = datasets.make_circles(400, noise=0.04, factor=0.4, random_state=1)
    assert clusters.predict(new).tolist() == (ring ^ RING[0]).tolist()


@pytest.mark.slow
def test_spectral_clustering_is_scikit_learns():
    peer = cluster.SpectralClustering(4, gamma=0.4, random_state=0).fit(X)
    clusters = kj.SpectralClustering(kj.RBF.from_gamma(0.4), 4).fit(X)
    assert adjusted_rand_score(clusters.labels, peer.labels_) == 1


def test_a_kernel_that_makes_no_graph_is_refused():
    with pytest.raises(kj.NumericalError, match="negative"):
        kj.DiffusionMap(kj.Linear()).fit(X)
    model = kj.LaplacianEigenmaps(kj.RBF.from_gamma(0.4), 3)
    for pieces in (np.arange(60) % 5, np.arange(60) == 0):
        with pytest.raises(kj.NumericalError, match="separate pieces"):
            model.fit(X + 100 * pieces[:, None])
    assert model.fit(X + 100 * (np.arange(60) % 4)[:, None]).info.ok
