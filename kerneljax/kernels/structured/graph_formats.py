"""Reading one graph, in any of the forms that people have them."""

import math
from collections.abc import Hashable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np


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
    """From an edge list, an adjacency matrix, a NetworkX graph or a dict with `"edges"`.

    Without `labels`, those of a NetworkX graph are its node attribute `key`. `name` is for errors.
    """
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
    """What is wrong with an edge, in words."""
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
    is_square = array.ndim == 2 and array.shape == array.T.shape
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
