"""One of each thing that can be saved without `like=`, and a use of it.

`python -m tests.saved FILE` writes them with their results: the record of a format.
"""

import datetime
import sys

import jax
import numpy as np
import pandas as pd

import kerneljax as kj
from tests.helpers import KEY, regression

X, y = regression(24)
NEW = X[:3] + 0.3
TABLE = pd.DataFrame(X, columns=["height", "width"])
THREE = np.array(["low", "mid", "top"])[np.argsort(np.argsort(y)) % 3]
DAYS = [datetime.date(2020, 1, 1 + int(high)) for high in y > 2]
RING = [(0, 1), (1, 2), (2, 0), (2, 3)]


def k():
    return kj.Sum(a=0.7 * kj.RBF([0.8, 1.7]), b=kj.Matern(kj.fixed(1.3), nu=1.5))


def on_vectors():
    positive = [kj.ChiSquared(0.3), kj.Tanimoto(), kj.CosineSimilarity(), kj.Energy()]
    radial = [kj.RationalQuadratic(1.3, 0.6), kj.Laplacian(1.3), kj.Periodic(1.3, 2.9)]
    radial += [kj.GeneralMatern(1.3, 2.7), kj.PoweredExponential(1.3, 1.6), kj.Wendland(3.9)]
    radial += [kj.MultiscaleRBF(1.3), kj.InverseMultiquadric(0.7), kj.Cosine(0.2)]
    others = [kj.NTK(2), kj.NNGP(2, "erf"), kj.ArcCosine(2), kj.Sigmoid(0.2, 0.1), kj.Linear() + 2]
    others += [kj.SpectralMixture([0.6], [[0.2, -0.3]], [1.3]), kj.Categorical(1.3)]
    algebra = (kj.RBF(1.4) ** 2).exp() * kj.Polynomial(2, 0.6).normalize().select([1])
    return kj.WeightedSum([*positive, *radial, *others, kj.ChangePoints([algebra, k()], 0.2, 0.6)])


def on_items():
    graph = kj.WeisfeilerLehman(2) + kj.ShortestPath() + kj.RandomWalk(0.05) + kj.Graphlet(3)
    return kj.TensorProduct(
        graph=graph,
        text=kj.Spectrum(2) + kj.Subsequence(2, 0.6),
        bag=kj.SetMean(kj.RBF(0.7)) + kj.SetRBF(kj.RBF(0.7), 1.3),
        node=kj.Diffusion(RING) + kj.GraphMatern(RING) + kj.Precomputed(np.eye(4) + 1),
        output=kj.ICM(kj.RBF(1.3), 2) + kj.LCM([kj.RBF(0.7), kj.RBF(1.9)], 2),
    )


def items():
    return {
        "graph": kj.encode_graphs([RING, RING[:2]], paths=True),
        "text": kj.encode_strings(["banana", "ananas"]),
        "bag": kj.encode_sets([X[:2], X[2:5]]),
        "node": np.array([0, 3]),
        "output": (X[:2], np.array([0, 1])),
    }


def fourier(**options):
    return kj.fourier_features(k(), 16, input_dim=2, key=KEY, **options)


def slopes():
    return kj.stack_gradients(X, y, X)


def outputs(f):
    return f(NEW)


def moments(post):
    return post.mean_and_variance(NEW)


def scores(f):
    return f(NEW), f.predict_index(NEW)


def probabilities(f):
    return f.predict_proba(NEW)


def loss(model):
    return model.loss(X, y)


# How to make each, and how to use it.
CASES = {
    "kernels": (on_vectors, lambda kernel: kernel(np.floor(np.abs(3 * X[:4])))),
    "items": (lambda: kj.KernelRidge(on_items()).fit(items(), [1, 4]), lambda f: f(items())),
    "gp": (lambda: kj.GP(k(), 0.3, mean=kj.fixed(0.4)), loss),
    "posterior": (lambda: kj.GP(k(), 0.3, mean=0.4).condition(TABLE, y), moments),
    "component": (lambda: kj.GP(k(), 0.3, mean=0.4).condition(X, y).component("a"), moments),
    "iterative": (lambda: kj.GP(k(), 0.3, solver=kj.CG()).condition(X, y), moments),
    "on_features": (lambda: kj.GP(fourier(), 0.3).condition(X, y), moments),
    "fastfood": (lambda: fourier(method="fastfood"), outputs),
    "sparse": (lambda: kj.SparseGP(k(), X[:5], 0.3).condition(X, y), moments),
    "variational": (
        lambda: kj.VariationalGP(k(), X[:5], kj.Bernoulli()).condition(X, y > 2),
        moments,
    ),
    "path": (
        lambda: kj.GP(k(), 0.3).condition(X, y).sample_function(key=KEY, n_features=16),
        outputs,
    ),
    "ridge": (lambda: kj.KernelRidge(k(), 0.3).fit(X, y), outputs),
    "nystrom": (lambda: kj.KernelRidge(kj.nystrom_features(k(), X, 6, key=KEY)).fit(X, y), outputs),
    "slopes": (
        lambda: kj.KernelRidge(kj.Derivative(kj.RBF(1.3))).fit(*slopes()),
        lambda f: f(slopes()[0]),
    ),
    "svc": (lambda: kj.SVC(kj.Linear(), 3.0).fit(X, DAYS).compact(), scores),
    "calibrated": (lambda: kj.Calibrated(kj.SVC(k(), 3.0)).fit(X, THREE), probabilities),
    "isotonic": (lambda: kj.Calibrated(kj.LinearSVC(), "isotonic").fit(X, y > 2), probabilities),
    "svr": (lambda: kj.SVR(k(), 3.0).fit(X, y), outputs),
    "one_class": (lambda: kj.OneClassSVM(k(), 0.3).fit(X), outputs),
    "laplace": (lambda: kj.LaplaceGP(k()).condition(X, y > 2), probabilities),
    "softmax": (lambda: kj.LaplaceGP(k()).condition(X, THREE), probabilities),
    "logistic": (lambda: kj.KernelLogistic(k(), 3.0).fit(X, THREE), probabilities),
    "perceptron": (lambda: kj.KernelPerceptron(k()).fit(X, y > 2), scores),
    "search": (
        lambda: kj.BayesianOptimizer([(-3, 3)] * 2, 30, kj.ConfidenceBound()).tell(X, y),
        lambda search: search.best,
    ),
    "pca": (lambda: kj.KernelPCA(k(), 2).fit(X), outputs),
    "fisher": (lambda: kj.KernelFisher(k(), 0.3).fit(X, THREE), lambda f: f.transform(NEW)),
    "cca": (lambda: kj.KernelCCA(k(), kj.RBF(1.3)).fit(X, y), lambda f: f.x(NEW)),
    "ica": (lambda: kj.KernelICA(kj.RBF(1.3), 1).fit(X), outputs),
    "kmeans": (lambda: kj.KernelKMeans(k(), 3).fit(X), outputs),
    "spectral": (lambda: kj.SpectralClustering(k(), 3).fit(X), lambda f: f.predict(NEW)),
    "tuned": (lambda: kj.tune(kj.GP(kj.RBF()), X, y), lambda result: loss(result.params)),
    "test": (lambda: kj.mmd_test(k(), X, X + 1, permutations=9, key=KEY), lambda r: r.pvalue),
    "unfitted": (
        lambda: [
            kj.Calibrated(kj.SVC(k(), np.inf, kj.SMO(), class_weight={"low": 2}, multiclass="ovr")),
            kj.LinearSVC(),
            kj.SVR(k()),
            kj.OneClassSVM(k()),
            kj.KernelRidge(k(), solver=kj.Falkon(9)),
            kj.SparseGP(k(), X[:5]),
            *(kj.VariationalGP(k(), X[:5], f()) for f in (kj.Gaussian, kj.StudentT, kj.Poisson)),
            kj.VariationalGP(k(), X[:5], kj.Softmax(3)),
            kj.LaplaceGP(k()),
            kj.KernelLogistic(k()),
            kj.KernelPerceptron(k()),
            kj.LogExpectedImprovement(0.3),
            kj.ThompsonSampling(),
            kj.LargestVariance(),
            kj.KernelPCA(k(), 2, solver=kj.Eigh()),
            *(model(k()) for model in (kj.KernelFisher, kj.KernelICA, kj.KernelKMeans)),
            *(model(k()) for model in (kj.LaplacianEigenmaps, kj.DiffusionMap)),
            kj.SpectralClustering(k()),
            kj.KernelCCA(k(), k()),
        ],
        lambda models: [kj.unconstrain(model)[0] for model in models],
    ),
}

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    made = {name: make() for name, (make, _) in CASES.items()}
    kj.save(sys.argv[1], {name: (thing, CASES[name][1](thing)) for name, thing in made.items()})
