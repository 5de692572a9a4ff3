"""Kernels between the nodes of one graph: functions of its Laplacian."""

import abc
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import float_dtype
from kerneljax.core.fields import Parameter, data, positive
from kerneljax.kernels.base import TileKernel
from kerneljax.kernels.domains import rows_of
from kerneljax.kernels.pairs import Pairs
from kerneljax.kernels.structured.graph_formats import read_graph


class _NodeKernel(TileKernel):
    """$U g(\\Lambda) U^T$ for the Laplacian $U \\Lambda U^T$, scaled to a mean variance of one."""

    eigenvalues: Array = data()
    eigenvectors: Array = data()
    checks_inputs: ClassVar[bool] = True

    def _start(self, graph: Any, **parameters: Any) -> None:
        """Set all the fields: the Laplacian's eigenpairs, and a subclass's own `parameters`."""
        A = read_graph(graph).adjacency()
        # NetworkX lists nodes as they were added. If they are 0, 1, ..., they keep those numbers.
        if hasattr(graph, "is_directed") and set(graph) == set(range(len(A))):
            order = np.argsort(list(graph))
            A = A[np.ix_(order, order)]
        values, vectors = np.linalg.eigh(np.diag(A.sum(axis=1)) - A)
        parameters["eigenvalues"] = jnp.asarray(np.maximum(values, 0), float_dtype())
        parameters["eigenvectors"] = jnp.asarray(vectors, float_dtype())
        for name, value in parameters.items():
            object.__setattr__(self, name, value)

    @abc.abstractmethod
    def log_response(self, eigenvalues: Array) -> Array:
        """$\\log g$, up to a constant."""

    def prepare(self, X: PyTree) -> Array:
        # Features sqrt(g) U, with g scaled to sum to the number of nodes.
        halves = jax.nn.log_softmax(self.log_response(self.eigenvalues)) / 2
        return rows_of(self.eigenvectors, X, self, "node") * jnp.exp(halves) * len(halves) ** 0.5

    def evaluate(self, pairs: Pairs) -> Array:
        return pairs.inner(*pairs.prepared())


class Diffusion(_NodeKernel):
    """$\\exp(-\\ell^2 L / 2)$ for the Laplacian $L$, scaled to a mean variance of one.

    The inputs are node numbers. `graph` is an edge list, a matrix of weights or a NetworkX graph,
    whose nodes are numbered in its own order unless they are the numbers from 0 already. It is
    decomposed once, in O(nodes^3).

    >>> print(f"{kj.Diffusion([(0, 1)], lengthscale=1.0).pair(0, 1):.4f}")  # tanh(1/2)
    0.4621
    """

    lengthscale: Parameter = positive(max_ndim=0)

    def __init__(self, graph: Any, lengthscale: Any = 1.0) -> None:
        self._start(graph, lengthscale=lengthscale)

    def log_response(self, eigenvalues: Array) -> Array:
        return -0.5 * self.lengthscale**2 * eigenvalues


class GraphMatern(_NodeKernel):
    """$(2 \\nu / \\ell^2 + L)^{-\\nu}$ (Borovitskiy et al. 2021), otherwise like `Diffusion`.

    Both parameters train. As $\\nu$ grows it tends to `Diffusion`.

    >>> print(f"{kj.GraphMatern([(0, 1)], lengthscale=2.0, nu=1.0).pair(0, 1):.4f}")
    0.6667
    """

    lengthscale: Parameter = positive(max_ndim=0)
    nu: Parameter = positive(max_ndim=0)

    def __init__(self, graph: Any, lengthscale: Any = 1.0, nu: Any = 1.5) -> None:
        self._start(graph, lengthscale=lengthscale, nu=nu)

    def log_response(self, eigenvalues: Array) -> Array:
        return -self.nu * jnp.log1p(self.lengthscale**2 * eigenvalues / (2 * self.nu))
