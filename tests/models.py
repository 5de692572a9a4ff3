"""Every model as `FITS[name](kernel, X, y, mask=)`, which gives a function of points."""

import numpy as np

import kerneljax as kj
from tests.helpers import KEY, normal

TIGHT = 1e-9


def fitting(make, **fixed):
    return lambda k, X, y, **options: make(k).fit(X, y, **fixed, **options)


def conditioning(make):
    return lambda k, X, y, **options: make(k).condition(X, y, **options)


def on_inducing(make):
    """Uniform points are the same in both dtypes, where pivots need not be."""

    def fit(k, X, y, **options):
        Z = kj.inducing_points(k, X, 12, method="uniform", **options)
        return make(k, Z).condition(X, y, **options)

    return fit


def unsupervised(make, **fixed):
    return lambda k, X, y, **options: make(k).fit(X, **fixed, **options)


def tight():
    return kj.ProjectedGradient(tol=TIGHT)


REGRESSORS = {
    "gp": conditioning(lambda k: kj.GP(k, 0.2)),
    "gp_by_cg": conditioning(lambda k: kj.GP(k, 0.2, solver=kj.CG())),
    "sparse": on_inducing(lambda k, Z: kj.SparseGP(k, Z, 0.2)),
    "variational": on_inducing(lambda k, Z: kj.VariationalGP(k, Z, kj.Gaussian(0.2))),
    "ridge": fitting(lambda k: kj.KernelRidge(k, 0.2)),
    "falkon": fitting(lambda k: kj.KernelRidge(k, 0.2, solver=kj.Falkon(12))),
    "svr": fitting(lambda k: kj.SVR(k, 3.0, solver=tight())),
    "cca": lambda k, X, y, **options: kj.KernelCCA(k, kj.RBF(0.8), 1).fit(X, y, **options).x,
}
CLASSIFIERS = {
    "svc": fitting(lambda k: kj.SVC(k, 3.0, tight())),
    "calibrated": lambda k, X, y, **options: (
        kj.Calibrated(kj.SVC(k, 3.0, tight())).fit(X, y, **options).predict_proba
    ),
    "logistic": fitting(lambda k: kj.KernelLogistic(k, 3.0)),
    "perceptron": fitting(kj.KernelPerceptron),
    "laplace": conditioning(lambda k: kj.LaplaceGP(3.0 * k)),
    "fisher": fitting(lambda k: kj.KernelFisher(k, 0.2)),
}
UNSUPERVISED = {
    "one_class": unsupervised(lambda k: kj.OneClassSVM(k, 0.3, tight())),
    "pca": unsupervised(kj.KernelPCA),
    "k_means": unsupervised(kj.KernelKMeans, key=KEY),
    "eigenmaps": unsupervised(kj.LaplacianEigenmaps),
    "diffusion": unsupervised(kj.DiffusionMap),
    "mean": lambda k, X, y, **options: kj.mean_embedding(k, X, **options),
}
FITS = REGRESSORS | CLASSIFIERS | UNSUPERVISED
DENSE = ("gp", "ridge", "logistic", "laplace", "fisher")


def targets_for(name, X):
    y = np.sin(1.5 * X[:, 0]) + 0.5 * X[:, -1] + 0.2 * normal(len(X), seed=9)
    return 1.0 * (y > 0) if name in CLASSIFIERS else y
