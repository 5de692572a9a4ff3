"""Batches of graphs as padded arrays, with their labels hashed."""

import functools
import hashlib
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from jaxtyping import Array

from kerneljax.core.encoded import Encoded, as_items, padded
from kerneljax.core.fields import data
from kerneljax.kernels.structured.graph_formats import Graph, read_graph
from kerneljax.linalg.matches import Counts, as_key, mix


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
    hashes = [_hashes(graph.labels) for graph in read]
    path_counts = None
    if paths:
        keys, counts = zip(*map(_paths, read, hashes, strict=True), strict=True)
        path_counts = Counts(padded(keys), padded(counts))
    edges = padded([graph.edges + 1 for graph in read])
    return Graphs(padded(list(map(as_key, hashes))), edges, path_counts)


def _hashes(labels: list[Hashable]) -> np.ndarray:
    """`(nodes, 2)`: 64 bits for each label, in the two lanes that `mix` takes."""
    return np.frombuffer(b"".join(map(_digest, labels)), "<u4").reshape(-1, 2)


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
