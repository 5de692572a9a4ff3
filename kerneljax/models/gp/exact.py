"""Exact Gaussian process regression."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import as_columns, by_row
from kerneljax.core.failure import Info
from kerneljax.core.fields import Parameter, positive
from kerneljax.core.inputs import Rows, as_rows, as_values, check_count, shape_of
from kerneljax.core.module import Module
from kerneljax.kernels.admission import admit
from kerneljax.kernels.base import Kernel, check_kernel_type
from kerneljax.linalg.cholesky import Cholesky
from kerneljax.linalg.solver import Inverse, Solver
from kerneljax.models.expansion import KernelExpansion
from kerneljax.models.gp.mean import captured, mean_at
from kerneljax.models.gp.posterior import Posterior, draw
from kerneljax.models.gp.search import GPSpace
from kerneljax.models.regression import check_solver, invert


class GP(Module):
    """$y = f(x) + \\varepsilon$, with $f \\sim GP(\\text{mean}, k)$ and Gaussian noise.

    `y` is `(n,)`, or `(n, t)` for independent outputs that share the kernel. By Cholesky, all
    methods take O(n^3) time and O(n^2) memory.

    Attributes:
        noise_variance: a scalar, which trains, or one known value for each point, which does not.
        mean: a number, one for each output, or a function of one point.

    >>> gp = kj.GP(kj.RBF(), noise_variance=0.25)
    >>> print(f"{gp.log_marginal_likelihood([0, 1, 2], [0, 1, 0]):.4f}")
    -3.5046
    """

    kernel: Kernel
    noise_variance: Parameter = positive(default=0.1, allow_zero=True, max_ndim=1)
    mean: Any = 0.0
    solver: Solver = Cholesky()

    def validate(self) -> None:
        check_kernel_type(self.kernel)
        check_solver(self.solver)
        if not callable(self.mean) and not isinstance(self.mean, jax.Array):
            raise TypeError(f"mean must be a number, a vector or a function, not {self.mean!r}.")

    def is_fixed(self, name: str) -> bool:
        return super().is_fixed(name) or (name == "noise_variance" and self.noise_variance.ndim > 0)

    def log_marginal_likelihood(
        self, X: Any, y: Any, *, mask: Any = None, key: Any = None, return_info: bool = False
    ) -> Any:
        """$\\log N(y \\mid \\text{mean}, K + \\text{noise})$, summed over the columns of `y`."""
        value, info = _log_marginal_likelihood(*self._checked(X, y, mask)[1], key)
        return info.deliver_number(value, return_info, self.solver.on_failure)

    def loss(
        self, X: Any, y: Any, *, mask: Any = None, key: Any = None, return_info: bool = False
    ) -> Any:
        """The negative log marginal likelihood, which `tune` minimises."""
        value, info = self.log_marginal_likelihood(X, y, mask=mask, key=key, return_info=True)
        return (-value, info) if return_info else -value

    def leave_one_out_loss(
        self, X: Any, y: Any, *, mask: Any = None, return_info: bool = False
    ) -> Any:
        """$-\\sum_i \\log p(y_i \\mid y_{-i})$, which suffers less from a misspecified kernel.

        To tune by it: `kj.tune(gp, X, y, loss=kj.GP.leave_one_out_loss)`.
        """
        value, info = _leave_one_out_loss(*self._checked(X, y, mask)[1])
        return info.deliver_number(value, return_info, self.solver.on_failure)

    def condition(self, X: Any, y: Any, *, mask: Any = None, key: Any = None) -> Posterior:
        """The posterior given the data."""
        rows, arguments = self._checked(X, y, mask)
        post = _condition(*arguments, key)
        post = post.replace(expansion=post.expansion.replace(columns=rows.columns))
        return post.info.deliver(post, self.solver.on_failure)

    def sample(self, X: Any, n_samples: int = 1, *, key: Array, return_info: bool = False) -> Any:
        """Draws of the latent function from the prior, `(n_samples, m)`. `info` has the jitter."""
        rows, n_samples = as_rows(X), check_count(n_samples, "n_samples")
        draws, info = _sample(self._admitted(rows), rows.values, key, n_samples)
        return info.deliver_number(draws, return_info)

    def search_space(self, X: Any, y: Any, *, mask: Any = None) -> GPSpace:
        """How `tune` searches."""
        rows = as_rows(X, mask=mask)
        return GPSpace(rows, as_values(y, "y", rows))

    def _admitted(self, rows: Rows) -> "GP":
        kernel, mean = admit(self.kernel, rows), captured(self.mean, rows.values)
        if kernel is self.kernel and mean is self.mean:
            return self
        return self.replace(kernel=kernel, mean=mean)

    def _checked(self, X: Any, y: Any, mask: Any) -> tuple[Rows, tuple]:
        rows = as_rows(X, mask=mask)
        y = as_values(y, "y", rows)
        if self.noise_variance.shape not in ((), (rows.n,)):
            raise ValueError(
                f"noise_variance has shape {self.noise_variance.shape} but X has shape "
                f"{shape_of(rows.values)}. Pass a scalar, or one value for each row."
            )
        return rows, (self._admitted(rows), rows.values, y, rows.mask)


def _factorize(gp: GP, X: PyTree, y: Array, mask: Array | None, key: Any) -> tuple[Inverse, Array]:
    """The inverse of the covariance of `y`, and `y` less its mean, as columns."""
    residual = as_columns(y - mean_at(gp.mean, X, y.shape[1:]))
    residual = residual if mask is None else jnp.where(mask[:, None], residual, 0)
    return invert(gp.solver, gp.kernel, X, gp.noise_variance, mask, key), residual


@jax.jit
def _log_marginal_likelihood(
    gp: GP, X: PyTree, y: Array, mask: Array | None, key: Any
) -> tuple[Array, Info]:
    inverse, residual = _factorize(gp, X, y, mask, key)
    value, info = inverse.log_density(residual)
    return info.guard(value, gp.solver.on_failure), info


@jax.jit
def _leave_one_out_loss(gp: GP, X: PyTree, y: Array, mask: Array | None) -> tuple[Array, Info]:
    # Left out, y_i has variance 1 / P_ii and error a_i / P_ii, with P = A^-1 and a = P y.
    inverse, residual = _factorize(gp, X, y, mask, None)
    weights, info = inverse.solve(residual)
    precision = inverse.diagonal()[:, None]
    terms = 0.5 * (weights * (weights / precision) - jnp.log(precision) + math.log(2 * math.pi))
    value = jnp.sum(terms, where=None if mask is None else by_row(mask, terms))
    return info.guard(value, gp.solver.on_failure), info


@jax.jit
def _condition(gp: GP, X: PyTree, y: Array, mask: Array | None, key: Any) -> Posterior:
    inverse, residual = _factorize(gp, X, y, mask, key)
    weights, info = inverse.solve(residual)
    kept = jnp.ones(len(y), y.dtype) if mask is None else mask.astype(y.dtype)
    weights, kept = info.guard((weights.reshape(y.shape), kept), gp.solver.on_failure)
    expansion = KernelExpansion(gp.kernel, X, weights, info=info)
    return Posterior(expansion, gp.mean, gp.noise_variance, inverse.whitener(), kept)


@jax.jit(static_argnames="n_samples")
def _sample(gp: GP, X: PyTree, key: Array, n_samples: int) -> tuple[Array, Info]:
    K = gp.kernel(X)
    return draw(mean_at(gp.mean, X), K, jnp.diagonal(K), key, n_samples)
