"""scikit-learn's kernel estimators, computed by kerneljax: change the import and nothing else.

Each is a subclass of its namesake, with the same parameters and fitted attributes. They take and
return NumPy arrays, and compute in float64 whatever JAX's global setting is.
"""

import importlib.util

if importlib.util.find_spec("sklearn") is None:
    raise ModuleNotFoundError(
        "kerneljax.sklearn needs scikit-learn: pip install scikit-learn", name="sklearn"
    )

from kerneljax.sklearn.decomposition import KernelPCA
from kerneljax.sklearn.features import Nystroem, RBFSampler
from kerneljax.sklearn.gp_classification import GaussianProcessClassifier
from kerneljax.sklearn.gp_regression import GaussianProcessRegressor
from kerneljax.sklearn.ridge import KernelRidge
from kerneljax.sklearn.svm import SVC, SVR, OneClassSVM

__all__ = [
    "SVC",
    "SVR",
    "GaussianProcessClassifier",
    "GaussianProcessRegressor",
    "KernelPCA",
    "KernelRidge",
    "Nystroem",
    "OneClassSVM",
    "RBFSampler",
]
