"""Differentiable kernel methods and Gaussian processes in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from kerneljax import testing
from kerneljax.core.failure import ConvergenceWarning, Info, NumericalError, Status
from kerneljax.core.fields import data, interval, positive, static
from kerneljax.core.inputs import shard_rows
from kerneljax.core.module import Module, fixed
from kerneljax.core.parameters import parameter_table, unconstrain
from kerneljax.features.base import FeatureMap
from kerneljax.features.fourier import fourier_features
from kerneljax.features.landmarks import inducing_points
from kerneljax.features.nystrom import nystrom_features
from kerneljax.kernels.algebra import Product, Sum
from kerneljax.kernels.base import DataScale, Kernel, TileKernel
from kerneljax.kernels.custom import Custom
from kerneljax.kernels.derivative import Derivative, encode_derivatives, stack_gradients
from kerneljax.kernels.discrepancy import Energy, InverseMultiquadric, MultiscaleRBF
from kerneljax.kernels.discrete import Categorical, ChiSquared, Tanimoto
from kerneljax.kernels.distance import distance, median_distance, squared_distance
from kerneljax.kernels.dot_product import Constant, CosineSimilarity, Linear, Polynomial, Sigmoid
from kerneljax.kernels.matern import GeneralMatern, Matern
from kerneljax.kernels.nonstationary import ChangePoints, Gibbs
from kerneljax.kernels.outputs import ICM, LCM, Coregional, TensorProduct, stack_outputs
from kerneljax.kernels.precomputed import Precomputed
from kerneljax.kernels.radial import PoweredExponential, Wendland
from kerneljax.kernels.spectral import Cosine, SpectralMixture
from kerneljax.kernels.stationary import (
    RBF,
    Laplacian,
    Periodic,
    RationalQuadratic,
    Stationary,
)
from kerneljax.kernels.stein import Stein
from kerneljax.kernels.weighted import WeightedSum
from kerneljax.linalg.cholesky import Cholesky
from kerneljax.linalg.eigen import Eigh, Lanczos
from kerneljax.linalg.iterative import CG
from kerneljax.linalg.qp.solvers import SMO, ProjectedGradient
from kerneljax.models.classifier import Classifier
from kerneljax.models.embedding import mean_embedding, witness
from kerneljax.models.expansion import KernelExpansion
from kerneljax.models.falkon import Falkon
from kerneljax.models.gp.exact import GP
from kerneljax.models.gp.paths import SampledFunction
from kerneljax.models.gp.posterior import Posterior
from kerneljax.models.gp.sparse import SparseGP
from kerneljax.models.kernel_weights import learn_kernel_weights
from kerneljax.models.linear import FeatureExpansion
from kerneljax.models.ridge import KernelRidge
from kerneljax.models.svm.classification import SVC
from kerneljax.models.svm.linear import LinearSVC
from kerneljax.models.svm.newton import Newton
from kerneljax.models.svm.one_class import OneClassSVM
from kerneljax.models.svm.regression import SVR
from kerneljax.optimize.cross_validation import CrossValidation, cross_validate
from kerneljax.optimize.grid import GridSearch, grid_search
from kerneljax.optimize.minimize import Result, minimize
from kerneljax.optimize.tune import tune
from kerneljax.stats.hsic import alignment, cka, dhsic, hsic
from kerneljax.stats.independence import hsic_test
from kerneljax.stats.ksd import ksd, ksd_test
from kerneljax.stats.mmd import feature_mmd2, mmd2
from kerneljax.stats.power import mmd2_variance, mmd_power
from kerneljax.stats.selection import hsic_select
from kerneljax.stats.significance import TestResult
from kerneljax.stats.two_sample import mmd_test

if TYPE_CHECKING:
    from kerneljax.deferred import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'kerneljax' has no attribute {name!r}")
        return getattr(importlib.import_module("kerneljax.deferred"), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "CG",
    "GP",
    "ICM",
    "LCM",
    "NNGP",
    "NTK",
    "RBF",
    "SMO",
    "SVC",
    "SVR",
    "Acquisition",
    "ArcCosine",
    "BayesianOptimizer",
    "Bernoulli",
    "Calibrated",
    "CanonicalVariates",
    "Categorical",
    "ChangePoints",
    "ChiSquared",
    "Cholesky",
    "Classifier",
    "Clusters",
    "ConfidenceBound",
    "Constant",
    "ConvergenceWarning",
    "Coregional",
    "Cosine",
    "CosineSimilarity",
    "CrossValidation",
    "Custom",
    "DataScale",
    "Derivative",
    "Diffusion",
    "DiffusionMap",
    "Discriminants",
    "Eigh",
    "EmpiricalNTK",
    "Energy",
    "Falkon",
    "FeatureExpansion",
    "FeatureMap",
    "Fisher",
    "Gaussian",
    "GeneralMatern",
    "Gibbs",
    "GraphEmbedding",
    "GraphMatern",
    "Graphlet",
    "GridSearch",
    "IndependentComponents",
    "Info",
    "InverseMultiquadric",
    "Kernel",
    "KernelCCA",
    "KernelExpansion",
    "KernelFisher",
    "KernelICA",
    "KernelKMeans",
    "KernelLogistic",
    "KernelPCA",
    "KernelPerceptron",
    "KernelRidge",
    "Lanczos",
    "LaplaceGP",
    "LaplacePosterior",
    "Laplacian",
    "LaplacianEigenmaps",
    "LargestVariance",
    "Likelihood",
    "Linear",
    "LinearSVC",
    "LogExpectedImprovement",
    "Matern",
    "Module",
    "MultiscaleRBF",
    "Newton",
    "NumericalError",
    "OneClassSVM",
    "Periodic",
    "Poisson",
    "Polynomial",
    "Posterior",
    "PoweredExponential",
    "Precomputed",
    "PrincipalComponents",
    "Product",
    "ProjectedGradient",
    "RandomWalk",
    "RationalQuadratic",
    "Result",
    "SampledFunction",
    "SetMean",
    "SetRBF",
    "ShortestPath",
    "Sigmoid",
    "Softmax",
    "SparseGP",
    "SpectralClustering",
    "SpectralClusters",
    "SpectralMixture",
    "Spectrum",
    "Stationary",
    "Status",
    "Stein",
    "StudentT",
    "Subsequence",
    "Sum",
    "Tanimoto",
    "TensorProduct",
    "TestResult",
    "ThompsonSampling",
    "TileKernel",
    "VariationalGP",
    "VariationalPosterior",
    "WeightedSum",
    "WeisfeilerLehman",
    "Wendland",
    "alignment",
    "cka",
    "cross_validate",
    "data",
    "dhsic",
    "distance",
    "encode_derivatives",
    "encode_graphs",
    "encode_sets",
    "encode_strings",
    "feature_mmd2",
    "fixed",
    "fourier_features",
    "grid_search",
    "hsic",
    "hsic_select",
    "hsic_test",
    "inducing_points",
    "interval",
    "ksd",
    "ksd_test",
    "learn_kernel_weights",
    "load",
    "mean_embedding",
    "median_distance",
    "minimize",
    "mmd2",
    "mmd2_variance",
    "mmd_power",
    "mmd_test",
    "natural_gradients",
    "nystrom_features",
    "optimize_acquisition",
    "parameter_table",
    "plot",
    "positive",
    "save",
    "shard_rows",
    "squared_distance",
    "stack_gradients",
    "stack_outputs",
    "static",
    "testing",
    "tune",
    "unconstrain",
    "witness",
]
