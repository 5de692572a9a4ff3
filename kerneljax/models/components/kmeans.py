"""Kernel k-means."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import epsilon, is_single, safe_divide, safe_sqrt
from kerneljax.core.failure import TRUSTED_ERROR, Info, OnFailure, Status, check_on_failure
from kerneljax.core.fields import data, static
from kerneljax.core.inputs import check_count
from kerneljax.linalg.products import dot
from kerneljax.models.components.matrix import Fitted, KernelMatrix, MatrixModel, are_equal
from kerneljax.models.expansion import unless_overflowed


class KernelKMeans(MatrixModel):
    """Minimises $\\sum_i s_i |\\phi(x_i) - \\mu_{c_i}|^2$ over the clusters $c$, with weights $s$.

    Lloyd's algorithm runs from `n_starts` draws of greedy k-means++, and the best run is kept. A
    step of all runs is one product with $K$: O(n^2), or O(n D) with a map to D features as the
    kernel. A cluster that loses all its rows restarts from the row that is worst served. One stays
    empty only if there are fewer distinct rows than clusters, and is then never predicted.

    Attributes:
        max_steps: the fit has failed if its best run needs more.
        max_bytes: $K$ is stored if it fits in this, by default an eighth of the device's memory.

    >>> clusters = kj.KernelKMeans(kj.RBF(2.0), n_clusters=2).fit([0, 9, 1, 8])
    >>> print(clusters.labels, clusters.predict([7, 2]))
    [0 1 0 1] [1 0]
    """

    n_clusters: int = 2
    n_starts: int = 10
    max_steps: int = 1000
    max_bytes: int | None = static(None, kw_only=True)
    on_failure: OnFailure = static("raise", kw_only=True)

    def validate(self) -> None:
        super().validate()
        for name in ("n_clusters", "n_starts", "max_steps"):
            check_count(getattr(self, name), name)
        check_on_failure(self.on_failure)

    def fit(
        self, X: Any, *, sample_weight: Any = None, mask: Any = None, key: Array | None = None
    ) -> "Clusters":
        """The clusters. Without a key the starts are always the same."""
        model, rows, weights = self._checked(X, sample_weight, mask)
        fitted = fit_clusters(model, rows.values, weights, key).named(rows)
        return fitted.info.deliver(fitted, self.on_failure)


class Clusters(Fitted):
    """What `KernelKMeans.fit` returns. Clusters are numbered in the order of their first rows.

    Attributes:
        function: $2 \\phi(x) \\cdot \\mu_c - |\\mu_c|^2$, which is largest for the nearest centre.
        sizes: the weight in each cluster.
        inertia: the objective. Like `function`, it is differentiable with the clusters held fixed.
    """

    assignment: Array = data()  # `labels`, as floats
    sizes: Array = data()
    inertia: Array = data()

    @property
    def labels(self) -> Array:
        """The cluster of each fitted row; -1 if it has no weight, or after a failed fit."""
        return jnp.nan_to_num(self.assignment, nan=-1).astype(int)

    def __call__(self, X: Any) -> Array:
        """The distance in feature space from each centre, `(m, n_clusters)`; infinite if empty."""
        return _distances(self, self._scores(X))

    def transform(self, X: Any) -> Array:
        """The same as calling it."""
        return self(X)

    def predict(self, X: Any) -> Array:
        """The nearest clusters, or -1 after a failed fit. Traceable."""
        return nearest_centre(self.sizes, self._scores(X)[0])

    def _scores(self, X: Any) -> tuple[Array, Array]:
        results = _scores(self, self.function.accept(X).values)
        return unless_overflowed(results, self.function.weights)


@jax.jit
def _scores(clusters: Clusters, X: PyTree) -> tuple[Array, Array]:
    return clusters.function.outputs(X), clusters.function.kernel.variances(X)


@jax.jit
def _distances(clusters: Clusters, scores: tuple[Array, Array]) -> Array:
    return jnp.where(clusters.sizes == 0, jnp.inf, safe_sqrt(scores[1][:, None] - scores[0]))


@jax.jit
def nearest_centre(sizes: Array, scores: Array) -> Array:
    """The cluster of the largest score, of those that are not empty."""
    best = jnp.argmax(jnp.where(sizes > 0, scores, -jnp.inf), axis=1)
    return jnp.where(jnp.isnan(scores).any(axis=1), -1, best)


@jax.jit
def fit_clusters(model: KernelKMeans, X: PyTree, weights: Array, key: Array | None) -> Clusters:
    """`KernelKMeans.fit` on checked inputs."""
    K, k, n = KernelMatrix.of(model.kernel, X, model.max_bytes), model.n_clusters, len(weights)
    keys = jax.random.split(jax.random.key(0) if key is None else key, model.n_starts)
    constants = lax.stop_gradient((K, weights))
    starts = jax.vmap(lambda key: _seed(*constants, k, key), out_axes=1)(keys)
    labels, info = _lloyd(*constants, starts, k, model.max_steps)

    firsts = jnp.full(k, n).at[labels].min(jnp.where(weights > 0, jnp.arange(n), n))
    labels = jnp.argsort(jnp.argsort(firsts))[labels]
    members = jax.nn.one_hot(labels, k) * weights[:, None]
    sizes, total = members.sum(axis=0), dot(weights, K.diagonal())
    shares = safe_divide(members, sizes)
    products = K @ shares
    norms = jnp.sum(shares * products, axis=0)
    inertia = total - dot(sizes, norms)

    # What one cluster would leave: the scale on which distances have to be resolved.
    scatter = total - safe_divide(dot(dot(weights, products), sizes), weights.sum())
    noise = 4 * epsilon() * jnp.abs(total)
    is_resolved = (noise <= TRUSTED_ERROR * scatter) & _are_apart(dot(shares.T, products), sizes)
    if is_single():
        # Rounding can also merge two clusters, and so leave one empty.
        is_resolved &= (sizes > 0).all() | are_equal(X, weights, jnp.sort(firsts)[labels])
    info = (
        Info.of(info.steps)
        .require(weights.any(), Status.TOO_FEW_ROWS)
        .require(jnp.isfinite(inertia), Status.NOT_FINITE)
        .require(inertia >= -8 * noise, Status.INDEFINITE_KERNEL)
        .require(is_resolved | are_equal(X, weights), Status.CANCELLATION)
        .also(info)
    )
    assignment = jnp.where(weights > 0, labels, -1).astype(weights.dtype)
    results = 2 * shares, -norms, assignment, sizes, jnp.maximum(inertia, 0)
    coefficients, bias, *results = info.guard(results, model.on_failure)
    return Clusters(K.function(coefficients, bias, info), *results)


def _are_apart(products: Array, sizes: Array) -> Array:
    """Whether rounding moves each border by little of the distance between its two centres."""
    norms = jnp.diagonal(products)[:, None] + jnp.diagonal(products)
    is_pair = jnp.triu((sizes[:, None] > 0) & (sizes > 0), 1)
    return jnp.all(epsilon() * norms <= 2 * TRUSTED_ERROR * (norms - 2 * products), where=is_pair)


def _seed(K: KernelMatrix, weights: Array, k: int, key: Array) -> Array:
    """The labels of k-means++, in which each centre is the best of a few draws."""
    diagonal, trials = K.diagonal(), 2 + int(math.log(k))

    def add(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        nearest, labels = state
        # Drawing from the running total makes rows without weight change nothing.
        odds = jnp.cumsum(weights * jnp.where(j == 0, 1, nearest))
        chance = 1 - jax.random.uniform(jax.random.fold_in(key, j), (trials,), "float32")
        chance = jnp.where(j == 0, chance[0], chance)
        drawn = jnp.minimum(jnp.sum(odds[:, None] < chance * odds[-1], axis=0), len(odds) - 1)
        distances = jnp.maximum(diagonal[:, None] + diagonal[drawn] - 2 * K.columns(drawn), 0)
        best = distances[:, jnp.argmin(dot(weights, jnp.minimum(distances, nearest[:, None])))]
        is_nearer = best < nearest - _noise(diagonal)
        return jnp.where(is_nearer, best, nearest), jnp.where(is_nearer, j, labels)

    return lax.fori_loop(0, k, add, (diagonal + jnp.inf, jnp.zeros(len(weights), int)))[1]


def _lloyd(
    K: KernelMatrix, weights: Array, labels: Array, k: int, max_steps: int
) -> tuple[Array, Info]:
    """The best of the runs from `(n, runs)` labels."""
    (n, runs), diagonal = labels.shape, K.diagonal()[:, None]
    is_kept, noise = weights[:, None] > 0, _noise(diagonal)

    def step(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        labels = state[0]
        members = jax.nn.one_hot(labels, k) * weights[:, None, None]
        sizes = members.sum(axis=0)
        shares = safe_divide(members, sizes)
        products = (K @ shares.reshape(n, -1)).reshape(shares.shape)
        norms = jnp.where(sizes > 0, jnp.sum(shares * products, axis=0), jnp.inf)
        distances = norms - 2 * products
        own = jnp.take_along_axis(distances, labels[..., None], 2)[..., 0]
        # A row moves only for more than rounding, or it could go back and forth for ever.
        new = jnp.where(distances.min(axis=2) < own - noise, distances.argmin(axis=2), labels)
        excess = jnp.where(is_kept, own + diagonal - 4 * noise, 0)
        is_worst = (jnp.arange(n)[:, None] == excess.argmax(axis=0)) & (excess > 0)
        new = jnp.where(is_worst & (sizes == 0).any(axis=1), sizes.argmin(axis=1), new)
        return new, jnp.any(is_kept & (new != labels), axis=0), dot(weights, own), state[3] + 1

    start = labels, jnp.ones(runs, bool), jnp.zeros(runs, weights.dtype), jnp.zeros((), int)
    labels, moves, costs, steps = lax.while_loop(
        lambda state: state[1].any() & (state[3] < max_steps), step, start
    )
    best = jnp.argmin(costs)
    return labels[:, best], Info.of(steps).require(~moves[best], Status.OUT_OF_STEPS)


def _noise(diagonal: Array) -> Array:
    return 8 * epsilon() * jnp.abs(diagonal)
