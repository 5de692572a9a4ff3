"""Kernels whose features are the gradient of a function in its parameters."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import at_full_precision, epsilon, float_dtype, is_float, n_rows
from kerneljax.core.fields import data
from kerneljax.core.functions import Captured
from kerneljax.core.inputs import as_rows
from kerneljax.kernels.base import TileKernel
from kerneljax.kernels.pairs import Pairs
from kerneljax.linalg.products import dot


class _GradientKernel(TileKernel):
    function: Callable[..., Any]
    params: Any = None

    def validate(self) -> None:
        if not callable(self.function):
            raise TypeError(f"function must be callable, not {self.function!r}.")
        if not jax.tree.leaves(self.function if self.params is None else self.params):
            raise ValueError(
                f"{type(self).__name__} needs parameters: pass a module, or a function of "
                "(params, x) and its params."
            )

    def gradients(self, X: PyTree) -> Array:
        """`(n, outputs, parameters)`."""
        # What a module's functions close over is constant.
        is_closure = lambda node: isinstance(node, Captured)  # noqa: E731
        tree = self.function if self.params is None else self.params
        moving, rest = eqx.partition(tree, is_float, is_leaf=is_closure)

        def outputs(moving: PyTree, x: PyTree) -> Array:
            whole = eqx.combine(moving, rest, is_leaf=is_closure)
            return jnp.ravel(whole(x) if self.params is None else self.function(whole, x))

        leaves = jax.tree.leaves(
            jax.vmap(jax.jacrev(at_full_precision(outputs)), (None, 0))(moving, X)
        )
        return jnp.concatenate([x.reshape(*x.shape[:2], -1) for x in leaves], 2, float_dtype())

    def evaluate(self, pairs: Pairs) -> Array:
        return pairs.inner(*pairs.prepared())


class EmpiricalNTK(_GradientKernel):
    """$\\nabla_\\theta f(x) \\cdot \\nabla_\\theta f(y)$, summed over the outputs of $f$.

    Pass a module that takes one point, or `function(params, x)` and its `params`. The gradients are
    stored: O(n outputs parameters) memory.

    >>> line = lambda p, x: p[0] + p[1] * x
    >>> float(kj.EmpiricalNTK(line, [0.3, 0.7]).pair(2, 3))
    7.0
    """

    def prepare(self, X: PyTree) -> Array:
        return self.gradients(X).reshape(n_rows(X), -1)


class Fisher(_GradientKernel):
    """$s(x)^T F^{-1} s(y)$ for $s = \\nabla_\\theta \\log p$ (Jaakkola and Haussler 1998).

    Pass a module that gives the log density of one point, or `function(params, x)` and its
    `params`. The information $F$ is the mean of $s s^T$ over `sample`, best drawn from the model;
    without one it is the identity.

    >>> log_p = lambda mean, x: -jnp.sum((x - mean) ** 2) / 2
    >>> print(f"{kj.Fisher(log_p, 1.0, sample=[-1, 3]).pair(3, 5):.3f}")
    2.000
    """

    sample: PyTree = data(None)

    def __post_init__(self) -> None:
        if self.sample is not None:
            object.__setattr__(self, "sample", as_rows(self.sample, "sample").values)

    def _scores(self, X: PyTree) -> Array:
        gradients = self.gradients(X)
        if gradients.shape[1] != 1:
            raise ValueError(
                f"The log density must be a scalar for each point, but has {gradients.shape[1]} "
                "entries. Sum it over the features."
            )
        return gradients[:, 0]

    def prepare(self, X: PyTree) -> Array:
        if self.sample is None:
            return self._scores(X)
        S = self._scores(self.sample)
        information = dot(S.T, S) / len(S)
        # The ridge lets parameters be redundant, as the logits of a mixture are.
        sizes = jnp.diagonal(information)
        ridge = jnp.where(sizes > 0, 100 * epsilon() * sizes, 1)
        root = jnp.linalg.cholesky(information + jnp.diag(ridge))
        return jax.scipy.linalg.solve_triangular(root, self._scores(X).T, lower=True).T
