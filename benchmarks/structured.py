"""String and graph kernels, from raw inputs to the Gram matrix, against GraKeL and strkernels.

Name parts as arguments to run only those.
"""

import sys
import warnings

import numpy as np
import strkernels
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import StratifiedKFold
from sklearn.svm import SVC

import kerneljax as kj
from benchmarks.timing import dataset, duration, fact, header, once, row, seconds

# The last GraKeL that installs on this Python imports a name that NumPy has since moved.
np.ComplexWarning = np.exceptions.ComplexWarning
import grakel


def for_grakel(graphs):
    both_ways = lambda edges: {(u, v) for edge in edges for u, v in (edge, edge[::-1])}
    return [[both_ways(g["edges"]), dict(enumerate(g["node_labels"]))] for g in graphs]


def compare(work, ours, name, peer, target):
    first, _ = once(ours)
    time, K = seconds(ours, warm=False)
    theirs, expected = once(peer)
    gap = np.abs(K - expected).max() / np.abs(expected).max()
    row(work, time, {name: theirs}, target, f"within {gap:.0e}; first call {duration(first)}")


def graph_speed():
    header("Graph kernels, encoding included")
    graphs = dataset("nci1.jsonl.gz").to_dict("records")
    # GraKeL is given edge lists, which leave out a node that has no edge.
    graphs = [g for g in graphs if len({u for e in g["edges"] for u in e}) == len(g["node_labels"])]
    given = for_grakel(graphs)
    compare(
        f"Weisfeiler-Lehman, depth 5, {len(graphs):,} of NCI1",
        lambda: kj.WeisfeilerLehman(5)(kj.encode_graphs(graphs)),
        "GraKeL",
        lambda: grakel.WeisfeilerLehman(n_iter=5).fit_transform(given),
        3,
    )
    compare(
        f"shortest path, {len(graphs):,} of NCI1",
        lambda: kj.ShortestPath()(kj.encode_graphs(graphs, paths=True)),
        "GraKeL",
        lambda: grakel.ShortestPath().fit_transform(given),
        3,
    )


def string_speed():
    header("String kernels, encoding included")
    strings = dataset("splice.csv").sequence.to_numpy(str)
    # strkernels knows only the four bases, and adds up the lengths from 1.
    plain = np.array([string for string in strings if set(string) <= set("ACGT")])
    compare(
        f"spectrum of lengths 1 to 3, {len(plain):,} of splice",
        lambda: sum(map(kj.Spectrum, (1, 2, 3)))(kj.encode_strings(plain)),
        "strkernels",
        lambda: strkernels.SpectrumStringKernel(order=3, normalizer=None)(plain, plain),
        50,
    )
    # Its shorter subsequences come with the longest at no cost.
    few, peer = strings[:500], strkernels.SubsequenceStringKernel
    shorter = peer(maxlen=2, ssk_lambda=0.5, normalizer=None)(few, few)
    compare(
        "subsequences of length 3, 500 of splice",
        lambda: kj.Subsequence(3, 0.5)(kj.encode_strings(few)),
        "strkernels",
        lambda: peer(maxlen=3, ssk_lambda=0.5, normalizer=None)(few, few) - shorter,
        2,
    )


def nested_accuracy(matrices, y, costs, repeats, inner_folds):
    """10-fold accuracy, with the matrix and C chosen on the training folds."""

    def score(K, C, train, test):
        machine = SVC(C=C, kernel="precomputed", max_iter=50 * len(y))
        machine.fit(K[np.ix_(train, train)], y[train])
        return machine.score(K[np.ix_(test, train)], y[test])

    scores = []
    for seed in range(repeats):
        for train, test in StratifiedKFold(10, shuffle=True, random_state=seed).split(y, y):
            splits = StratifiedKFold(5, shuffle=True, random_state=0).split(train, y[train])
            splits = [(train[a], train[b]) for a, b in splits][:inner_folds]
            choices = [(K, C) for K in matrices for C in costs]
            best = max(choices, key=lambda choice: sum(score(*choice, *s) for s in splits))
            scores.append(score(*best, train, test))
    return np.mean(scores)


def accuracy():
    warnings.simplefilter("ignore", ConvergenceWarning)  # the largest C would take hours
    header("Graph classification, against Shervashidze et al. (2011)")
    for name, published, repeats, inner_folds, depths in [
        ("mutag.jsonl", (82.05, 87.28), 10, 5, range(11)),
        ("nci1.jsonl.gz", (82.19, 73.47), 1, 1, (2, 6, 10)),
    ]:
        table = dataset(name)
        X, y = kj.encode_graphs(table.to_dict("records"), paths=True), table.label.to_numpy()
        by_depth = [kj.WeisfeilerLehman(10, np.arange(11) <= depth) for depth in depths]
        kernels = {"Weisfeiler-Lehman": by_depth, "shortest path": [kj.ShortestPath()]}
        for (label, choices), expected in zip(kernels.items(), published, strict=True):
            matrices = [np.asarray(k.normalize()(X), float) for k in choices]
            costs = 10.0 ** np.arange(7, -8, -2) / (0.9 * len(y))  # as in the authors' scripts
            found = nested_accuracy(matrices, y, costs, repeats, inner_folds)
            fact(f"{label}, {name.partition('.')[0]}", f"{found:.2%}", f"{expected}%")


PARTS = {"graphs": graph_speed, "strings": string_speed, "accuracy": accuracy}
if __name__ == "__main__" and dataset("splice.csv") is not None:
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
