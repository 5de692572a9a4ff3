"""Kernels on strings, graphs and sets, against enumeration and published values."""

import itertools
from collections import Counter

import jax
import networkx as nx
import numpy as np
import pytest
from scipy import linalg, sparse
from scipy.spatial.distance import cdist

import kerneljax as kj
from tests.helpers import KEY, close, differences, normal

WORDS = ["", "a", "abab", "bbab", "cañón", "ab\0ab", "abcabcabcab"]
SETS = [normal(size, 2, seed=size) for size in (3, 0, 1, 11, 5)]


def labelled(size, density, seed):
    graph = nx.gnp_random_graph(size, density, seed)
    nx.set_node_attributes(graph, {v: "CNO"[(v * v + seed) % 5 % 3] for v in graph}, "label")
    return graph


GRAPHS = [labelled(size, p, size) for size, p in [(0, 0), (3, 0), (5, 0.5), (7, 0.7), (10, 0.4)]]


def gram(features):
    return np.array([[sum(a[f] * b[f] for f in a) for b in features] for a in features], float)


def later(kernel, encode, items):
    """The matrix, with the short and the long items encoded apart."""
    batches = encode(items[:3]), encode(items[3:])
    return np.block([[np.asarray(kernel(a, b)) for b in batches] for a in batches])


def test_spectrum_counts_shared_substrings():
    counts = lambda words: [Counter(w[i : i + 3] for i in range(len(w) - 2)) for w in words]
    close(later(kj.Spectrum(3), kj.encode_strings, WORDS), gram(counts(WORDS)), 0)
    # Enough common substrings for several dense blocks, and rare ones for several of pieces.
    rng = np.random.default_rng(0)
    words = ["".join(map(chr, 97 + rng.zipf(1.4, rng.integers(200)) % 40)) for _ in range(300)]
    X, expected = kj.encode_strings(words), gram(counts(words))
    close(kj.Spectrum(3)(X), expected, 0)
    close(kj.Spectrum(3).diag(X), expected.diagonal(), 0)


def test_every_symbol_has_a_key_of_its_own():
    text = "".join(map(chr, range(2**16)))
    keys = np.asarray(kj.Spectrum(1).prepare(kj.encode_strings([text])).keys[0])
    assert len(np.unique(keys, axis=0)) == len(text)


@pytest.mark.parametrize("length", [1, 3, 5])
def test_subsequence_is_the_sum_over_all_subsequences(length):
    def features(word, decay):
        found = Counter()
        for places in itertools.combinations(range(len(word)), length):
            found[*(word[i] for i in places)] += decay ** (places[-1] - places[0] + 1)
        return found

    exact = lambda decay: gram([features(word, decay) for word in WORDS])
    close(later(kj.Subsequence(length, 0.6), kj.encode_strings, WORDS), exact(0.6))
    X = kj.encode_strings(WORDS)
    slope = jax.grad(lambda decay: kj.Subsequence(length, decay)(X).sum())(0.6)
    close(slope, differences(lambda d: exact(d[0]).sum(), [0.6])[0], 1e-7)


def test_the_example_of_lodhi_et_al():
    X = kj.encode_strings(["science is organized knowledge", "wisdom is organized life"])
    found = [kj.Subsequence(n, 0.5).normalize()(X)[0, 1] for n in range(2, 7)]
    np.testing.assert_allclose(found, [0.5798, 0.4785, 0.4389, 0.4057, 0.3692], atol=5e-5)


def subtrees(graph):
    found, names = Counter(), dict(graph.nodes(data="label"))
    for depth, weight in enumerate([0.5, 0.0, 2.0]):
        for name in names.values():
            found[depth, name] += weight**0.5
        names = {v: (names[v], tuple(sorted(names[u] for u in graph[v]))) for v in graph}
    return found


def paths(graph):
    name, lengths = graph.nodes(data="label"), nx.all_pairs_shortest_path_length(graph)
    return Counter((name[u], name[v], n) for u, ends in lengths for v, n in ends.items() if n)


def walks(graph, name):
    found, routes = Counter(), [(v,) for v in graph]
    for steps in range(4):
        for route in routes:
            found[*(name(graph.nodes[v]) for v in route)] += 0.3 ** (steps / 2)
        routes = [(*route, v) for route in routes for v in graph[route[-1]]]
    return found


def graphlets(graph, size):
    parts = filter(nx.is_connected, map(graph.subgraph, itertools.combinations(graph, size)))
    return Counter(tuple(sorted(degree for _, degree in part.degree)) for part in parts)


ENUMERATED = {
    "subtrees": (lambda: kj.WeisfeilerLehman(2, [0.5, 0, 2]), subtrees),
    "paths": (kj.ShortestPath, paths),
    "walks": (lambda: kj.RandomWalk(0.3, 3), lambda g: walks(g, lambda node: node["label"])),
    "bare_walks": (lambda: kj.RandomWalk(0.3, 3, labels=False), lambda g: walks(g, bool)),
    "graphlets3": (lambda: kj.Graphlet(3), lambda g: graphlets(g, 3)),
    "graphlets4": (lambda: kj.Graphlet(4), lambda g: graphlets(g, 4)),
}


@pytest.mark.parametrize("name", ENUMERATED)
def test_graph_kernels_match_enumeration(name):
    (build, features), encode = ENUMERATED[name], lambda gs: kj.encode_graphs(gs, paths=True)
    close(later(build(), encode, GRAPHS), gram(list(map(features, GRAPHS))))


def test_all_forms_of_a_graph_agree():
    graph = GRAPHS[3]
    A, edges, names = nx.to_numpy_array(graph), list(graph.edges), [1, 2, 1, 1, 3, 2, 1]
    renamed = nx.relabel_nodes(graph, str)
    forms = [edges, edges + [e[::-1] for e in edges], A, sparse.csr_array(A), A > 0, renamed]
    labels = [names, np.array(names), np.array(names, float), names, names, names, None]
    X = kj.encode_graphs([*forms, {"edges": edges, "node_labels": names}], labels)
    assert np.ptp(kj.WeisfeilerLehman()(X)) == 0
    by_node = dict(reversed([*enumerate(names)]))
    others = [by_node, jax.numpy.array(names), np.c_[names], {str(v): names[v] for v in graph}]
    for labels in kj.encode_graphs([set(edges), edges, A, renamed], others).labels:
        np.testing.assert_array_equal(labels, X.labels[0])
    both_ways = kj.encode_graphs([[(0, 2), (2, 0)], [(0, 2)]], ["CCO"] * 2)
    np.testing.assert_array_equal(*both_ways.edges)


def test_kernels_between_nodes_are_functions_of_the_laplacian():
    A = nx.to_numpy_array(GRAPHS[4]) * np.add.outer(*[np.linspace(0.2, 1, 10)] * 2)
    L, nodes = np.diag(A.sum(1)) - A, np.arange(10)
    unit = lambda K: K / K.diagonal().mean()
    close(kj.Diffusion(A, 0.7)(nodes), unit(linalg.expm(-0.49 * L / 2)))
    k = kj.GraphMatern(nx.from_numpy_array(A), 0.7, nu=1.3)
    close(k(nodes), unit(linalg.fractional_matrix_power(2.6 / 0.49 * np.eye(10) + L, -1.3)))
    shuffled = nx.empty_graph([3, 9, 0, 4])
    shuffled.update(nx.from_numpy_array(A))
    close(kj.GraphMatern(shuffled, 0.7, nu=1.3)(nodes), k(nodes))
    kj.testing.check_kernel(k, nodes)
    with pytest.raises(ValueError, match=r"X holds 10, but .* node numbers, from 0 to 9"):
        k([10])


def test_set_kernels_are_means_over_pairs():
    mean = lambda a, b: np.exp(-cdist(a, b, "sqeuclidean") / 0.98).sum() / max(len(a) * len(b), 1)
    K = np.array([[mean(a, b) for b in SETS] for a in SETS])
    close(later(kj.SetMean(kj.RBF(0.7)), kj.encode_sets, SETS), K)
    squares = np.add.outer(K.diagonal(), K.diagonal()) - 2 * K
    close(later(kj.SetRBF(kj.RBF(0.7), 0.4), kj.encode_sets, SETS), np.exp(-squares / 0.32))
    empty, others = kj.encode_sets([[]]), kj.encode_sets(SETS[:3])
    close(kj.SetRBF(kj.RBF(0.7), 0.4)(empty, others)[0], np.exp(-squares[1, :3] / 0.32))
    weighted = kj.encode_sets([{1, 2}, ([1], [2], [2])], [[1, 2], [1, 1, 1]])
    close(kj.SetMean(kj.Linear())(weighted), np.full((2, 2), 25 / 9))


@pytest.mark.float32
def test_a_discrepancy_that_is_lost_in_rounding_is_not_returned():
    K = kj.SetRBF(kj.Linear(), 0.5)(kj.encode_sets([[1000.1], [1000.7], [0.1], [0.7]]))
    assert np.isnan(K[:2, :2]).all()
    close(K[2:], [[0, 0, 1, np.exp(-0.72)], [0, 0, np.exp(-0.72), 1]], 1e-5)


def mixed(n, seed=0):
    """A string, a graph and a set for each row, whose widths depend on n."""
    rng = np.random.default_rng(seed)
    return {
        "name": kj.encode_strings("".join(rng.choice([*"abc"], i)) for i in range(n)),
        "graph": kj.encode_graphs([labelled(i, 0.4, seed + i) for i in range(n)], paths=True),
        "cloud": kj.encode_sets([rng.normal(size=(i, 2)) for i in range(n)]),
    }


STRUCTURED = {
    "name": lambda: kj.Spectrum(2) + kj.Subsequence(2, 0.6),
    "graph": lambda: kj.WeisfeilerLehman(1) + kj.ShortestPath() + kj.RandomWalk() + kj.Graphlet(),
    "cloud": lambda: kj.SetRBF(kj.Matern(0.7), 0.4),
}


@pytest.mark.float32
@pytest.mark.parametrize("name", STRUCTURED)
@pytest.mark.slow
def test_they_pass_check_kernel(name):
    kj.testing.check_kernel(STRUCTURED[name]().normalize(), mixed(9)[name])


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.slow
def test_models_take_them_and_predict_on_wider_batches():
    def build(x):
        name, graph = kj.Subsequence(2, x[0]) + 0.5, kj.WeisfeilerLehman(1, x[1:3]).normalize()
        return kj.TensorProduct(name=name, graph=graph, cloud=kj.SetRBF(kj.RBF(x[3])))

    X, new, y, x = mixed(18), mixed(7, 1), normal(18), np.array([0.6, 0.4, 1.3, 0.7])
    k, loss = build(x), jax.jit(jax.value_and_grad(lambda x: kj.GP(build(x), 0.3).loss(X, y)))
    close(loss(x)[1], differences(lambda x: loss(x)[0], x), 1e-6)
    K, cross, own = np.asarray(k(X)), np.asarray(k(new, X)), np.asarray(k(new))
    close(
        kj.GP(k, 0.3).condition(X, y).predict(new), cross @ np.linalg.solve(K + 0.3 * np.eye(18), y)
    )
    table = kj.Precomputed(np.block([[K, cross.T], [cross, own]]))
    rows, others = np.arange(18), np.arange(18, 25)
    close(kj.SVC(k).fit(X, y > 0)(new), kj.SVC(table).fit(rows, y > 0)(others), 1e-6)
    close(
        kj.mmd_test(k, X, new, 9, key=KEY).null, kj.mmd_test(table, rows, others, 9, key=KEY).null
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kj.encode_strings("abc"), "a list of them, not a single str"),
        (lambda: kj.encode_strings(["a", None]), "has None in row 1"),
        (lambda: kj.Spectrum()([1, 2]), "needs inputs from kj.encode_strings"),
        (lambda: kj.Spectrum()(["a", "b"]), "kj.encode_strings"),
        (lambda: kj.RBF()(kj.encode_strings(["a"])), "needs an array of inputs"),
        (lambda: kj.encode_strings(["a"])[1], "out of bounds"),
        (lambda: kj.encode_graphs([[(0, 1), (1, 1)]]), "has a loop at node 1"),
        (lambda: kj.encode_graphs([[(0, 2)]], [[7, 7]]), r"the edge \(0, 2\), but its 2 nodes"),
        (lambda: kj.encode_graphs([np.triu(np.ones((3, 3)), 1)]), "is not symmetric"),
        (lambda: kj.encode_graphs([0.5 - 0.5 * np.eye(3)]), "has weights"),
        (lambda: kj.encode_graphs([[(0, 1)]], [{1: 7, 2: 7}]), "no label for its node 0"),
        (lambda: kj.encode_graphs([nx.DiGraph()]), "is directed"),
        (lambda: kj.encode_graphs(GRAPHS, "atom"), "lacks the node attribute 'atom'"),
        (lambda: kj.ShortestPath()(kj.encode_graphs(GRAPHS)), "paths=True"),
        (lambda: kj.WeisfeilerLehman(2, [1, 1]), r"depth 2 needs \(3,\)"),
        (lambda: kj.encode_sets([normal(2, 2), normal(2, 3)]), "must have the same features"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        call()


def test_inducing_points_that_are_discrete_do_not_train():
    named = kj.TensorProduct(kj.Spectrum(), kj.RBF()), (kj.encode_strings(["ab"]), [0.0])
    for kernel, Z in (named, (kj.ICM(kj.RBF(), 2), ([0.0], [1])), (2 * kj.Categorical(), [3])):
        assert kj.SparseGP(kernel, Z).is_fixed("inducing")
    assert not kj.SparseGP(kj.RBF(), [3]).is_fixed("inducing")
