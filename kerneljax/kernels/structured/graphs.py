"""Kernels between whole graphs."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import float_dtype
from kerneljax.core.encoded import require
from kerneljax.core.fields import Parameter, positive
from kerneljax.core.inputs import check_count
from kerneljax.kernels.base import DataScale, TileKernel, check_choice
from kerneljax.kernels.pairs import Pairs, Points
from kerneljax.kernels.structured.graph_inputs import Graphs
from kerneljax.linalg.matches import Counts, as_hash, as_key, mix
from kerneljax.linalg.products import dot
from kerneljax.linalg.tiles import map_blocks


def _graphs(X: PyTree, kernel: Any) -> Graphs:
    return lax.stop_gradient(require(X, Graphs, kernel, "encode_graphs"))


def _present(graph: Graphs) -> Array:
    """1 for each node, and 0 for padding."""
    return (graph.labels[..., 0] != 0).astype(float_dtype())


def _over_neighbours(graph: Graphs, values: Array) -> Array:
    """For one graph, the sum of `values` over each node's neighbours."""
    # Padding joins a node 0, which is dropped, to itself.
    u, v = graph.edges.T.astype(np.int32)
    values = jnp.concatenate([jnp.zeros_like(values[:1]), values])
    return jnp.zeros_like(values).at[u].add(values[v]).at[v].add(values[u])[1:]


def _adjacency(graph: Graphs) -> Array:
    return _over_neighbours(graph, jnp.eye(len(graph.labels), dtype=float_dtype()))


class WeisfeilerLehman(TileKernel):
    """The subtree kernel of Shervashidze et al. (2011): $\\sum_h w_h \\, c_h(x) \\cdot c_h(y)$.

    $c_h$ counts the nodes by their labels after $h$ rounds, in each of which a node is relabelled
    by its own label and its neighbours'. `weights` has an entry for each round from 0 to `depth`,
    all 1 by default, and trains. A round takes time in proportion to the edges.

    >>> X = kj.encode_graphs([[(0, 1), (1, 2)], [(0, 1), (1, 2), (2, 3)]])
    >>> float(kj.WeisfeilerLehman(depth=1, weights=[1.0, 0.5])(X)[0, 1])
    15.0
    """

    depth: int = 3
    weights: Parameter = positive(default=None, allow_zero=True, max_ndim=1)

    def __post_init__(self) -> None:
        if self.weights is None:
            object.__setattr__(self, "weights", np.ones(check_count(self.depth, "depth", 0) + 1))

    def validate(self) -> None:
        if self.weights.shape != (check_count(self.depth, "depth", 0) + 1,):
            raise ValueError(
                f"weights has shape {self.weights.shape} but depth {self.depth} needs "
                f"({self.depth + 1},): one for the given labels, and one for each round."
            )

    def prepare(self, X: PyTree) -> Counts:
        def rounds(graph: Graphs) -> Array:
            def relabel(hashes: Array, _: None) -> tuple[Array, Array]:
                # A sum of hashes does not depend on the order of the neighbours.
                around = _over_neighbours(graph, mix(hashes, np.uint32(1)))
                return mix(hashes, around), as_key(hashes)

            return lax.scan(relabel, mix(as_hash(graph.labels), 0), length=self.depth + 1)[1]

        graphs = _graphs(X, self)
        return Counts(jax.vmap(rounds)(graphs), _present(graphs))

    def evaluate(self, pairs: Pairs) -> Array:
        a, b = pairs.prepared()

        def add(total: Array, level: tuple[Array, Array, Array]) -> tuple[Array, None]:
            weight, x, y = level
            return total + weight * pairs.sparse_inner(a._replace(keys=x), b._replace(keys=y)), None

        levels = self.weights, a.keys.swapaxes(0, 1), b.keys.swapaxes(0, 1)
        return lax.scan(add, jnp.zeros(pairs.shape, float_dtype()), levels)[0]

    def scaled_to(self, scale: DataScale) -> Self:
        return self.retune(weights=self.weights * scale.variance / scale.mean_diagonal(self))


class ShortestPath(TileKernel):
    """The pairs of shortest paths, one in each graph, that agree in length and in end labels.

    A path is counted once in each direction. Encode with `kj.encode_graphs(..., paths=True)`.

    >>> X = kj.encode_graphs([[(0, 1), (1, 2)], [(0, 1)]], paths=True)
    >>> float(kj.ShortestPath()(X)[0, 1])
    8.0
    """

    def prepare(self, X: PyTree) -> Counts:
        if (paths := _graphs(X, self).paths) is None:
            raise ValueError("ShortestPath needs graphs from kj.encode_graphs(..., paths=True).")
        return paths

    def evaluate(self, pairs: Pairs) -> Array:
        return pairs.sparse_inner(*pairs.prepared())


class RandomWalk(TileKernel):
    """$\\sum_{p=0}^{\\text{steps}} \\text{decay}^p N_p$, for $N_p$ pairs of walks of p steps.

    The two walks must pass the same node labels, unless `labels` is false. The sum is finite, so
    any decay gives a kernel; below one over the product of the largest degrees, it tends to the
    geometric kernel of Gaertner et al. (2003). A pair takes O(steps nodes^3) time with labels, and
    else O(steps).

    >>> X = kj.encode_graphs([[(0, 1), (1, 2)], [(0, 1)]])
    >>> float(kj.RandomWalk(decay=0.5, steps=1)(X)[0, 1])
    10.0
    """

    decay: Parameter = positive(default=0.1, max_ndim=0)
    steps: int = 6
    labels: bool = True

    def validate(self) -> None:
        check_count(self.steps, "steps", 0)

    def prepare(self, X: PyTree) -> Array | None:
        def walks(graph: Graphs) -> Array:
            """Without labels, a graph's features are its walks of each length, decayed."""

            def extend(ends: Array, _: None) -> tuple[Array, Array]:
                return self.decay**0.5 * _over_neighbours(graph, ends), ends.sum()

            return lax.scan(extend, _present(graph), length=self.steps + 1)[1]

        graphs = _graphs(X, self)
        return None if self.labels else jax.vmap(walks)(graphs)

    def evaluate(self, pairs: Pairs) -> Array:
        if not self.labels:
            return pairs.inner(*pairs.prepared())

        def block(a: Points, b: Points) -> Array:
            x, y = _graphs(a.inputs, self), _graphs(b.inputs, self)
            A, B = jax.vmap(_adjacency)(x), jax.vmap(_adjacency)(y)
            alike = jnp.all(x.labels[:, :, None, None] == y.labels, axis=-1) * _present(y)

            def extend(ends: Array, _: None) -> tuple[Array, Array]:
                # ends[g, u, h, v] weighs the pairs of walks that end at u in g and at v in h.
                longer = jnp.einsum("gtu,guhv,hvw->gthw", A, ends, B, precision="highest")
                return self.decay * alike * longer, ends.sum(axis=(1, 3))

            return lax.scan(extend, alike, length=self.steps + 1)[1].sum(axis=0)

        nodes_a, nodes_b = (side.inputs.labels.shape[1] for side in (pairs.a, pairs.b))
        return pairs.blocks(block, nodes_a * nodes_b)


class Graphlet(TileKernel):
    """The inner product of the counts of each connected induced subgraph of `size` nodes.

    There are 2 kinds of size 3 and 6 of size 4. They are counted exactly, without labels, in
    O(edges nodes^2) time for each graph.

    >>> X = kj.encode_graphs([[(0, 1), (1, 2), (2, 0), (2, 3)]])  # a triangle and two paths
    >>> float(kj.Graphlet(size=3)(X)[0, 0])
    5.0
    """

    size: int = 4

    def validate(self) -> None:
        check_choice(self.size, "size", 3, 4)

    def prepare(self, X: PyTree) -> Array:
        graphs = _graphs(X, self)
        most = max(1, 2**20 // (graphs.labels.shape[1] * graphs.edges.shape[1]))
        return map_blocks(jax.vmap(self._counts), graphs, most)

    def _counts(self, graph: Graphs) -> Array:
        """Copies of each subgraph, less those that lie inside a denser one.

        A diamond is a clique less one edge, and a paw is a triangle with a tail.
        """

        def choose_two(x: Array) -> Array:
            return x * (x - 1) / 2

        A = _adjacency(graph)
        degrees, common = A.sum(axis=1), dot(A, A)
        at_node = jnp.sum(A * common, axis=1) / 2  # the triangles through each node
        triangles = at_node.sum() / 3
        if self.size == 3:
            return jnp.stack([choose_two(degrees).sum() - 3 * triangles, triangles])
        # The neighbours of each edge's two ends.
        u, v = (jnp.pad(A, ((1, 0), (0, 0)))[end] for end in graph.edges.T.astype(np.int32))
        cliques = jnp.sum(dot(u * v, A) * u * v) / 12
        diamonds = jnp.sum(A * choose_two(common)) / 2 - 6 * cliques
        cycles = jnp.sum(jnp.triu(choose_two(common), 1)) / 2 - diamonds - 3 * cliques
        paws = jnp.sum(at_node * (degrees - 2)) - 4 * diamonds - 12 * cliques
        stars = jnp.sum(choose_two(degrees) * (degrees - 2)) / 3 - paws - 2 * diamonds - 4 * cliques
        paths = dot(degrees - 1, dot(A, degrees - 1)) / 2 - 3 * triangles
        paths -= 2 * paws + 4 * cycles + 6 * diamonds + 12 * cliques
        return jnp.round(jnp.stack([paths, stars, cycles, paws, diamonds, cliques]))

    def evaluate(self, pairs: Pairs) -> Array:
        return pairs.inner(*pairs.prepared())
