"""Differentiable kernel methods and Gaussian processes in JAX."""

from kerneljax import testing
from kerneljax.core.failure import ConvergenceWarning, Info, NumericalError, Status
from kerneljax.core.fields import data, interval, positive, static
from kerneljax.core.module import Module, fixed
from kerneljax.core.parameters import parameter_table, unconstrain
from kerneljax.kernels.algebra import Custom, Product, Sum
from kerneljax.kernels.base import DataScale, Kernel, TileKernel
from kerneljax.kernels.distance import distance, median_distance, squared_distance
from kerneljax.kernels.dot_product import Constant, Linear, Polynomial
from kerneljax.kernels.stationary import (
    RBF,
    Laplacian,
    Matern,
    Periodic,
    RationalQuadratic,
    Stationary,
)
from kerneljax.linalg.cholesky import Cholesky
from kerneljax.models.expansion import KernelExpansion
from kerneljax.models.gp.exact import GP
from kerneljax.models.gp.posterior import Posterior
from kerneljax.models.ridge import KernelRidge
from kerneljax.optimize.minimize import Result, minimize
from kerneljax.optimize.tune import tune
from kerneljax.stats.mmd import mmd2

__all__ = [
    "GP",
    "RBF",
    "Cholesky",
    "Constant",
    "ConvergenceWarning",
    "Custom",
    "DataScale",
    "Info",
    "Kernel",
    "KernelExpansion",
    "KernelRidge",
    "Laplacian",
    "Linear",
    "Matern",
    "Module",
    "NumericalError",
    "Periodic",
    "Polynomial",
    "Posterior",
    "Product",
    "RationalQuadratic",
    "Result",
    "Stationary",
    "Status",
    "Sum",
    "TileKernel",
    "data",
    "distance",
    "fixed",
    "interval",
    "median_distance",
    "minimize",
    "mmd2",
    "parameter_table",
    "positive",
    "squared_distance",
    "static",
    "testing",
    "tune",
    "unconstrain",
]
