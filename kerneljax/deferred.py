"""Public names that load at first use. Each class costs a millisecond or two to define."""

import kerneljax.plot as plot  # `from kerneljax import` would ask the package, which asks here
from kerneljax.io.archive import load, save
from kerneljax.kernels.gradients import EmpiricalNTK, Fisher
from kerneljax.kernels.neural import NNGP, NTK, ArcCosine
from kerneljax.kernels.structured.graph_inputs import encode_graphs
from kerneljax.kernels.structured.graphs import Graphlet, RandomWalk, ShortestPath, WeisfeilerLehman
from kerneljax.kernels.structured.nodes import Diffusion, GraphMatern
from kerneljax.kernels.structured.sets import SetMean, SetRBF, encode_sets
from kerneljax.kernels.structured.strings import Spectrum, Subsequence, encode_strings
from kerneljax.models.bayesopt.acquisition import (
    Acquisition,
    ConfidenceBound,
    LargestVariance,
    LogExpectedImprovement,
    ThompsonSampling,
)
from kerneljax.models.bayesopt.loop import BayesianOptimizer
from kerneljax.models.bayesopt.proposal import optimize_acquisition
from kerneljax.models.calibration import Calibrated
from kerneljax.models.components.cca import CanonicalVariates, KernelCCA
from kerneljax.models.components.fisher import Discriminants, KernelFisher
from kerneljax.models.components.ica import IndependentComponents, KernelICA
from kerneljax.models.components.kmeans import Clusters, KernelKMeans
from kerneljax.models.components.pca import KernelPCA, PrincipalComponents
from kerneljax.models.components.spectral import (
    DiffusionMap,
    GraphEmbedding,
    LaplacianEigenmaps,
    SpectralClustering,
    SpectralClusters,
)
from kerneljax.models.gp.laplace import LaplaceGP, LaplacePosterior
from kerneljax.models.gp.natural import natural_gradients
from kerneljax.models.gp.variational import VariationalGP, VariationalPosterior
from kerneljax.models.likelihoods import Bernoulli, Gaussian, Likelihood, Poisson, Softmax, StudentT
from kerneljax.models.logistic.regression import KernelLogistic
from kerneljax.models.perceptron import KernelPerceptron

__all__ = [
    "NNGP",
    "NTK",
    "Acquisition",
    "ArcCosine",
    "BayesianOptimizer",
    "Bernoulli",
    "Calibrated",
    "CanonicalVariates",
    "Clusters",
    "ConfidenceBound",
    "Diffusion",
    "DiffusionMap",
    "Discriminants",
    "EmpiricalNTK",
    "Fisher",
    "Gaussian",
    "GraphEmbedding",
    "GraphMatern",
    "Graphlet",
    "IndependentComponents",
    "KernelCCA",
    "KernelFisher",
    "KernelICA",
    "KernelKMeans",
    "KernelLogistic",
    "KernelPCA",
    "KernelPerceptron",
    "LaplaceGP",
    "LaplacePosterior",
    "LaplacianEigenmaps",
    "LargestVariance",
    "Likelihood",
    "LogExpectedImprovement",
    "Poisson",
    "PrincipalComponents",
    "RandomWalk",
    "SetMean",
    "SetRBF",
    "ShortestPath",
    "Softmax",
    "SpectralClustering",
    "SpectralClusters",
    "Spectrum",
    "StudentT",
    "Subsequence",
    "ThompsonSampling",
    "VariationalGP",
    "VariationalPosterior",
    "WeisfeilerLehman",
    "encode_graphs",
    "encode_sets",
    "encode_strings",
    "load",
    "natural_gradients",
    "optimize_acquisition",
    "plot",
    "save",
]
