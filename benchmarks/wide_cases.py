"""The features that `benchmarks.wide` times, each with the same work done by its peers."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tinygp
from sklearn import (
    cluster,
    decomposition,
    gaussian_process,
    kernel_approximation,
    kernel_ridge,
    manifold,
    metrics,
    svm,
)

import kerneljax as kj
from benchmarks.mmd import squared_distances

D, LENGTHSCALE, NOISE, KEY = 7, 2.3, 0.2, jax.random.key(0)
GAMMA = 0.5 / LENGTHSCALE**2
RBF = {"kernel": "rbf", "gamma": GAMMA}


class Data(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    labels: np.ndarray
    new: np.ndarray

    @classmethod
    def of(cls, n, dtype):
        rng = np.random.default_rng(n)
        X, new = rng.normal(size=(2, n, D)).astype(dtype)
        y = np.sin(X[:, 0] + X[:, 1]) + 0.3 * X[:, 2] * X[:, 3] + 0.3 * rng.normal(size=n)
        return cls(X, y.astype(dtype), 1 * (y > 0), new)


class Case(NamedTuple):
    """`work(model(kernel), data)` beside `in_jax(lengthscale, data)` and `in_numpy(data)`."""

    sizes: tuple[int, int, int]
    model: Callable
    work: Callable
    in_jax: Callable | None = None
    in_numpy: Callable | None = None
    is_differentiable: bool = True


def gram(lengthscale, A, B):
    return jnp.exp(-0.5 * squared_distances(A / lengthscale, B / lengthscale))


def tiny_gp(lengthscale, d):
    kernel = tinygp.kernels.ExpSquared(lengthscale, tinygp.kernels.L2Distance())
    return tinygp.GaussianProcess(kernel, d.X, diag=NOISE)


def tiny_matern(lengthscale, d):
    return tinygp.kernels.Matern52(lengthscale, tinygp.kernels.L2Distance())(d.X, d.new)


def sklearn_posterior(d):
    kernel = gaussian_process.kernels.RBF(LENGTHSCALE)
    gp = gaussian_process.GaussianProcessRegressor(kernel, alpha=NOISE, optimizer=None)
    return gp.fit(d.X, d.y).predict(d.new, return_std=True)[1] ** 2


def sklearn_laplace(d):
    kernel = gaussian_process.kernels.RBF(LENGTHSCALE)
    gp = gaussian_process.GaussianProcessClassifier(kernel, optimizer=None)
    return gp.fit(d.X, d.labels).predict_proba(d.new)


def mmd_by_hand(lengthscale, d):
    means = (gram(lengthscale, *pair).mean() for pair in ((d.X, d.X), (d.new, d.new), (d.X, d.new)))
    return next(means) + next(means) - 2 * next(means)


def hsic_by_hand(lengthscale, d):
    K, L = (gram(lengthscale, Z, Z) for Z in (d.X, d.y[:, None]))
    return jnp.mean((K - K.mean(0) - K.mean(1, keepdims=True) + K.mean()) * L)


def itself(kernel):
    return kernel


def regress(model, d):
    return model.fit(d.X, d.y)(d.new)


def classify(model, d):
    return model.fit(d.X, d.labels)(d.new)


def embed(model, d):
    return model.fit(d.X).embedding


def inducing(k):
    return kj.fixed(np.random.default_rng(1).normal(size=(64, D)))


SQUARE, CUBIC, LINEAR = (101, 1100, 5300), (101, 1100, 3100), (101, 1100, 90_000)
CLASSES = {"classes": (0, 1)}
CASES = {
    "`RBF` matrix": Case(
        SQUARE,
        itself,
        lambda k, d: k(d.X, d.new),
        lambda lengthscale, d: gram(lengthscale, d.X, d.new),
        lambda d: metrics.pairwise.rbf_kernel(d.X, d.new, GAMMA),
    ),
    "`Matern` matrix": Case(
        SQUARE, lambda k: kj.Matern(k.lengthscale, nu=2.5), lambda k, d: k(d.X, d.new), tiny_matern
    ),
    "`matvec`": Case(
        SQUARE,
        itself,
        lambda k, d: k.matvec(d.new, d.X, d.y),
        lambda lengthscale, d: gram(lengthscale, d.new, d.X) @ d.y,
    ),
    "`GP.loss`": Case(
        CUBIC,
        lambda k: kj.GP(k, NOISE),
        lambda gp, d: gp.loss(d.X, d.y),
        lambda lengthscale, d: -tiny_gp(lengthscale, d).log_probability(d.y),
    ),
    "`GP` mean and variance": Case(
        CUBIC,
        lambda k: kj.GP(k, NOISE),
        lambda gp, d: gp.condition(d.X, d.y).mean_and_variance(d.new)[1],
        lambda lengthscale, d: tiny_gp(lengthscale, d).predict(d.y, d.new, return_var=True)[1],
        sklearn_posterior,
    ),
    "`KernelRidge`": Case(
        CUBIC,
        lambda k: kj.KernelRidge(k, NOISE, fit_intercept=False),
        regress,
        lambda lengthscale, d: tiny_gp(lengthscale, d).predict(d.y, d.new),
        lambda d: kernel_ridge.KernelRidge(NOISE, **RBF).fit(d.X, d.y).predict(d.new),
    ),
    "`SVC`": Case(
        SQUARE,
        lambda k: kj.SVC(k, **CLASSES),
        classify,
        in_numpy=lambda d: svm.SVC(**RBF).fit(d.X, d.labels).decision_function(d.new),
    ),
    "`SVR`": Case(
        SQUARE, kj.SVR, regress, in_numpy=lambda d: svm.SVR(**RBF).fit(d.X, d.y).predict(d.new)
    ),
    "`OneClassSVM`": Case(
        SQUARE,
        lambda k: kj.OneClassSVM(k, 0.3),
        lambda model, d: model.fit(d.X)(d.new),
        in_numpy=lambda d: svm.OneClassSVM(nu=0.3, **RBF).fit(d.X).decision_function(d.new),
    ),
    "`LaplaceGP`": Case(
        CUBIC,
        lambda k: kj.LaplaceGP(k, **CLASSES),
        lambda gp, d: gp.condition(d.X, d.labels).predict_proba(d.new),
        in_numpy=sklearn_laplace,
    ),
    "`KernelPCA`": Case(
        CUBIC,
        lambda k: kj.KernelPCA(k, 3),
        embed,
        in_numpy=lambda d: decomposition.KernelPCA(3, **RBF).fit_transform(d.X),
    ),
    "`LaplacianEigenmaps`": Case(
        CUBIC,
        kj.LaplacianEigenmaps,
        embed,
        in_numpy=lambda d: manifold.SpectralEmbedding(affinity="rbf", gamma=GAMMA).fit_transform(
            d.X
        ),
    ),
    "`SpectralClustering`": Case(
        CUBIC,
        kj.SpectralClustering,
        lambda model, d: model.fit(d.X).labels,
        in_numpy=lambda d: cluster.SpectralClustering(2, gamma=GAMMA).fit_predict(d.X),
        is_differentiable=False,
    ),
    "`fourier_features`, 256": Case(
        LINEAR,
        itself,
        lambda k, d: kj.fourier_features(k, 256, D, key=KEY)(d.X),
        in_numpy=lambda d: kernel_approximation.RBFSampler(
            gamma=GAMMA, n_components=256
        ).fit_transform(d.X),
    ),
    "`nystrom_features`, 96": Case(
        LINEAR,
        itself,
        lambda k, d: kj.nystrom_features(k, d.X, 96, method="uniform", key=KEY)(d.X),
        in_numpy=lambda d: kernel_approximation.Nystroem(n_components=96, **RBF).fit_transform(d.X),
    ),
    "`mmd2`": Case(SQUARE, itself, lambda k, d: kj.mmd2(k, d.X, d.new, "biased"), mmd_by_hand),
    "`hsic`": Case(SQUARE, itself, lambda k, d: kj.hsic(k, k, d.X, d.y, "biased"), hsic_by_hand),
    # No peer does these, or the benchmark of their own has the comparison.
    "`mmd_test`": Case(
        CUBIC,
        itself,
        lambda k, d: kj.mmd_test(k, d.X, d.new, permutations=199, key=KEY).statistic,
        is_differentiable=False,
    ),
    "`ksd`": Case(SQUARE, itself, lambda k, d: kj.ksd(k, jnp.negative, d.X)),
    "`GP` by `CG`": Case(
        CUBIC,
        lambda k: kj.GP(k, NOISE, solver=kj.CG()),
        lambda gp, d: gp.condition(d.X, d.y).predict(d.new),
    ),
    "`Falkon`, 64": Case(LINEAR, lambda k: kj.KernelRidge(k, 5.0, solver=kj.Falkon(64)), regress),
    "`SparseGP.loss`, 64": Case(
        LINEAR, lambda k: kj.SparseGP(k, inducing(k), NOISE), lambda gp, d: gp.loss(d.X, d.y)
    ),
    "`KernelLogistic`": Case(CUBIC, lambda k: kj.KernelLogistic(k, **CLASSES), classify),
    "`KernelFisher`": Case(CUBIC, lambda k: kj.KernelFisher(k, **CLASSES), classify),
    "`KernelCCA`": Case(
        CUBIC, lambda k: kj.KernelCCA(k, k, 1), lambda model, d: model.fit(d.X, d.y).correlations
    ),
    "`KernelKMeans`": Case(
        CUBIC,
        kj.KernelKMeans,
        lambda model, d: model.fit(d.X, key=KEY).labels,
        is_differentiable=False,
    ),
    "`KernelPerceptron`": Case(
        CUBIC, lambda k: kj.KernelPerceptron(k, **CLASSES), classify, is_differentiable=False
    ),
}
