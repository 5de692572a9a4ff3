"""Reading graphs in the forms that people have them, and encoding them."""

import functools
import hashlib
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from kerneljax.core.encoded import Encoded, as_items, padded
from kerneljax.core.fields import data
from kerneljax.linalg.matches import Counts, as_key, mix


class Graph(NamedTuple):
    """One undirected graph on the host. `edges` has each once, as a row of two node numbers."""

    edges: np.ndarray
    weights: list[float]
    labels: list[Hashable]

    def adjacency(self) -> np.ndarray:
        A = np.zeros((len(self.labels),) * 2)
        A[tuple(self.edges.T)] = self.weights
        return A + A.T


def read_graph(graph: Any, labels: Any = None, name: str = "graph", key: str = "label") -> Graph:
    """From an edge list, an adjacency matrix, a NetworkX graph or a dict with `"edges"`."""
    if isinstance(graph, dict):
        if "edges" not in graph:
            raise ValueError(f"{name} is a dict, so it needs 'edges', but has {list(graph)}.")
        graph, labels = graph["edges"], graph.get("node_labels") if labels is None else labels
    if hasattr(graph, "is_directed"):
        if graph.is_directed() or graph.is_multigraph():
            raise ValueError(f"{name} is directed or a multigraph. Pass networkx.Graph(graph).")
        numbers = {node: number for number, node in enumerate(graph)}
        edges = [(numbers[u], numbers[v]) for u, v in graph.edges]
        weights = [weight for *_, weight in graph.edges(data="weight", default=1)]
        labels = [label for _, label in graph.nodes(data=key)] if labels is None else labels
        size, nodes = len(numbers), list(graph)
    else:
        edges, weights, size = _edges(graph, name, None if labels is None else len(labels))
        nodes = range(size)
    labels = [None] * size if labels is None else _in_order(labels, nodes, name)
    found = {(u, v) if u < v else (v, u): w for (u, v), w in zip(edges, weights, strict=True)}
    for (u, v), weight in found.items():
        if not 0 <= u < v < size or u % 1 or v % 1 or not 0 < weight < math.inf:
            raise ValueError(f"{name} {_fault(u, v, weight, size)}.")
    return Graph(np.array([*found], int).reshape(-1, 2), [*found.values()], labels)


def _in_order(labels: Any, nodes: Sequence[Hashable], name: str) -> list[Hashable]:
    """A label for each node, from a sequence, a column or a mapping from the nodes."""
    if len(labels) != len(nodes):
        raise ValueError(f"{name} has {len(nodes)} nodes but {len(labels)} node labels.")
    if isinstance(labels, Mapping):
        if missing := [node for node in nodes if node not in labels]:
            raise ValueError(f"{name} has no label for its node {missing[0]!r}.")
        return [labels[node] for node in nodes]
    if not hasattr(labels, "__array__"):
        return list(labels)
    array = np.asarray(labels)
    if array.ndim != 2:
        return array.tolist()
    return [row[0] if len(row) == 1 else tuple(row) for row in array.tolist()]


def _fault(u: float, v: float, weight: float, size: int) -> str:
    if u == v:
        return f"has a loop at node {u:g}. Remove it"
    if not 0 < weight < math.inf:
        return f"has an edge of weight {weight:g}, which must be positive and finite"
    return f"has the edge ({u:g}, {v:g}), but its {size} nodes are numbered from 0"


def _edges(graph: Any, name: str, size: int | None) -> tuple[list, list[float], int]:
    """The edges, their weights and the number of nodes, which for an edge list is any `size`."""
    graph = graph.toarray() if hasattr(graph, "toarray") else graph
    try:
        array = np.asarray([*graph] if isinstance(graph, Set) else graph, float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be pairs of node numbers, or a matrix: {error}") from None
    array = array if array.size else np.zeros((0, 2))
    is_square = array.ndim == 2 and array.shape[0] == array.shape[1]
    is_adjacency = is_square and np.array_equal(array, array.T)
    # Two edges look like a matrix too, unless its diagonal or the number of nodes tells.
    if is_adjacency and (len(array) != 2 or (size in (None, 2) and not array.diagonal().any())):
        edges = np.argwhere(np.triu(array))
        return edges.tolist(), array[tuple(edges.T)].tolist(), len(array)
    if array.shape[1:] != (2,):
        found = "is not symmetric" if is_square else f"has shape {array.shape}"
        raise ValueError(f"{name} must be an edge list or a symmetric matrix, but {found}.")
    size = int(np.nanmax(array, initial=-1)) + 1 if size is None else size
    return array.tolist(), [1] * len(array), size


class Graphs(Encoded):
    """Graphs, from `encode_graphs`.

    Attributes:
        labels: the key of each node's label, `(n, nodes, 2)`.
        edges: the two node numbers, each plus one, `(n, edges, 2)`.
        paths: if asked for, the counts of shortest paths by their length and their ends' labels.
    """

    labels: Array = data()
    edges: Array = data()
    paths: Counts | None = data(None)


def encode_graphs(graphs: Iterable[Any], node_labels: Any = None, *, paths: bool = False) -> Graphs:
    """Undirected, unweighted graphs as inputs for the kernels between graphs.

    Labels are hashed, so batches that are encoded apart go together, whatever they hold.

    Args:
        graphs: each an edge list, an adjacency matrix, a NetworkX graph, or a dict with `"edges"`
            and perhaps `"node_labels"`. Edge attributes are not read.
        node_labels: for each graph, a number or string for each node, in order or in a dict. For
            NetworkX graphs it may name an attribute; by default `"label"`, where there is one.
        paths: also find all shortest paths, which `ShortestPath` needs.

    >>> X = kj.encode_graphs([[(0, 1), (1, 2)], [(0, 1)]], node_labels=["COC", "CO"])
    >>> print(kj.WeisfeilerLehman(depth=0)(X))
    [[5. 3.]
     [3. 2.]]
    """
    graphs, key = as_items(graphs, "graphs"), "label"
    if isinstance(node_labels, str):
        key, node_labels = node_labels, None
        for row, graph in enumerate(graphs):
            if not hasattr(graph, "nodes") or any(key not in d for d in graph.nodes.values()):
                raise ValueError(f"Graph {row} lacks the node attribute {key!r}.")
    node_labels = [None] * len(graphs) if node_labels is None else list(node_labels)
    if len(node_labels) != len(graphs):
        raise ValueError(f"There are {len(graphs)} graphs but {len(node_labels)} node_labels.")
    read = []
    for row, (graph, labels) in enumerate(zip(graphs, node_labels, strict=True)):
        read.append(read_graph(graph, labels, f"Graph {row}", key))
        if not hasattr(graph, "nodes") and set(read[-1].weights) - {1}:
            raise ValueError(f"Graph {row} has weights, which these kernels ignore. Pass A != 0.")
    hashes = [
        np.frombuffer(b"".join(map(_digest, graph.labels)), "<u4").reshape(-1, 2) for graph in read
    ]
    found = Counts(*map(padded, zip(*map(_paths, read, hashes), strict=True))) if paths else None
    return Graphs(padded(list(map(as_key, hashes))), padded([g.edges + 1 for g in read]), found)


@functools.lru_cache(4096)
def _digest(label: Any) -> bytes:
    """The same in every process, and for 1, 1.0 and `np.int64(1)`."""
    label = label.item() if isinstance(label, np.generic) else label
    if isinstance(label, tuple):
        text = b"".join(map(_digest, label))
    elif label is None or isinstance(label, str):
        text = repr(label).encode()
    elif isinstance(label, int | float) and label % 1 == 0:
        text = b"%d" % label
    else:
        raise TypeError(f"Node labels must be whole numbers, strings or tuples, not {label!r}.")
    return hashlib.blake2b(text, digest_size=8).digest()


def _paths(graph: Graph, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The keys and counts of (label, label, distance) over ordered pairs of connected nodes."""
    if not len(graph.edges):
        return np.zeros((0, 2), np.float32), np.zeros(0)
    kinds, kind = np.unique(hashes.view("<u8")[:, 0], return_inverse=True)
    distances = _distances(graph.adjacency() > 0)
    u, v = np.nonzero(distances)
    shape = len(kinds), len(kinds), len(kind)
    triples = np.ravel_multi_index((kind[u], kind[v], distances[u, v].astype(int)), shape)
    triples, counts = np.unique(triples, return_counts=True)
    (first, last, distance), kinds = np.unravel_index(triples, shape), kinds[:, None].view("<u4")
    return as_key(mix(mix(kinds[first], kinds[last]), distance.astype(np.uint32)[:, None])), counts


def _distances(is_edge: np.ndarray) -> np.ndarray:
    """Between all nodes, and zero where there is no path: Seidel's (1995) halving by products."""
    A = is_edge.astype(float)
    within_two = (is_edge | (A @ A > 0)) & ~np.eye(len(A), dtype=bool)
    if np.array_equal(within_two, is_edge):
        return A
    halves = _distances(within_two)
    return 2 * halves - (halves @ A < halves * A.sum(axis=0))
