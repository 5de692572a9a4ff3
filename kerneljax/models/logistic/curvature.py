"""The factors of `B = I + W^1/2 K W^1/2`, where `W` is the negative Hessian of a log-likelihood.

A softmax couples the classes. Its `B` is inverted through one matrix `B_c = I + S_c K S_c` a class
and the coupling `M = sum_c Q_c B_c^-1 Q_c` (Rasmussen and Williams, section 3.5), so the cost is
linear in their number.
"""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from kerneljax.core.arrays import take
from kerneljax.core.fields import data
from kerneljax.core.module import Module
from kerneljax.linalg import cholesky, packed
from kerneljax.linalg.cholesky import Reserve
from kerneljax.linalg.tiles import split
from kerneljax.linalg.triangle import Triangle, factorize
from kerneljax.models.logistic.link import curvature_roots


class Curvature(Module):
    """What is kept of `B`, for t latent functions.

    Attributes:
        latent: the `(n, t)` values at which `W` was taken.
        shares: `Q`, as `(t, n)`: what `link.curvature_roots` gives.
        roots: `S`, which is `Q` times the root of each row's weight.
        factors: those of the `B_c`, stacked.
        coupling: that of `M`; None for two classes.
    """

    latent: Array = data()
    shares: Array = data()
    roots: Array = data()
    factors: Triangle = data()
    coupling: Triangle | None = data()

    @classmethod
    def at(cls, K: Array, f: Array, weights: Array) -> tuple["Curvature", Array]:
        """The factors at the latent values `f`, with no gradient, and their relative error."""
        shares, roots = _roots(f, weights)

        def factorized(A: Array) -> tuple[Triangle, Array]:
            factor = factorize(A)
            return factor, cholesky.pivot_error(packed.diagonal(A), packed.diagonal(factor.tiles))

        factors, errors = _each(lambda root: factorized(_matrix(K, root)), roots)
        if len(roots) == 1:
            return cls(f, shares, roots, factors, None), errors[0]
        coupling, error = factorized(_coupling(shares, _each(Triangle.inverse_of_product, factors)))
        return cls(f, shares, roots, factors, coupling), jnp.maximum(error, errors.max())

    def log_determinant(self, reserve: Reserve, K: Array, f: Array, weights: Array) -> Array:
        """`log det B`, differentiable in the arguments, at which these factors were computed."""
        roots = _roots(self._following(f), weights)
        own, coupling = self._through(cholesky.log_determinant, reserve, K, *roots)
        return own.sum() + (0 if coupling is None else coupling)

    def differentiable(self, reserve: Reserve, K: Array, f: Array, weights: Array) -> Self:
        """The same factors, given their derivatives."""
        roots = _roots(f := self._following(f), weights)
        factors = self._through(cholesky.differentiable_factor, reserve, K, *roots)
        return type(self)(f, *roots, *factors)

    def solve(self, U: Array) -> Array:
        """`W^1/2 B^-1 U` for `U` of shape `(t, n, k)`."""
        V = _each(cholesky.solve_with, self.factors, U)
        if self.coupling is not None:
            shares = self.shares[:, :, None]
            common = cholesky.solve_with(self.coupling, jnp.sum(shares * V, axis=0))
            V -= _each(cholesky.solve_with, self.factors, shares * common)
        return self.roots[:, :, None] * V

    def precision(self, V: Array) -> Array:
        """`(K + W^-1)^-1 V` for `V` of shape `(t, n, k)`."""
        return self.solve(self.roots[:, :, None] * V)

    def whiten(self, cross: Array) -> tuple[Array, Array | None]:
        """`(t, n, m)` twice: the data lower the covariance of `f_c` by `U_c^T U_c`, and raise
        that of `f_c` with `f_d` by `V_c^T V_d`. `cross` is the kernel between fitted and new rows.
        """

        def whitened(factor: Triangle, share: Array, root: Array) -> tuple[Array, Array | None]:
            U, transposed = jax.vjp(factor.whiten, root[:, None] * cross)
            if self.coupling is None:
                return U, None
            return U, self.coupling.whiten(share[:, None] * transposed(U)[0])

        return _each(whitened, self.factors, self.shares, self.roots)

    def _following(self, f: Array) -> Array:
        """`latent`, with the derivatives of `f`, which is a last small step further on.

        A variance magnifies any mismatch between the roots and the factors by the prior's size.
        """
        return self.latent + (f - lax.stop_gradient(f))

    def _through(
        self, rule: Callable[..., Any], reserve: Reserve, K: Array, shares: Array, roots: Array
    ) -> tuple[Any, Any]:
        """A rule of `cholesky` on the `B_c` and on `M`, which are built only for a derivative."""

        def on_each(rule: Callable[..., Any]) -> Any:
            return _each(lambda root, L: rule(reserve, _matrix(K, root), L), roots, self.factors)

        if self.coupling is None:
            return on_each(rule), None
        M = _coupling(shares, on_each(cholesky.inverse_tiles))
        return on_each(rule), rule(reserve, M, self.coupling)


def _roots(f: Array, weights: Array) -> tuple[Array, Array]:
    shares = curvature_roots(f).T
    return shares, shares * jnp.sqrt(weights)


def _matrix(K: Array, root: Array) -> Array:
    return packed.plus_identity(packed.scaled(K, split(root, K.shape[1], zeros=True)))


def _coupling(shares: Array, inverses: Array) -> Array:
    # Padded rows repeat the last, whose squares sum to 1 as every row's do.
    tiled = jax.vmap(functools.partial(split, size=inverses.shape[-1]))(shares)
    return jax.vmap(packed.scaled)(inverses, tiled).sum(axis=0)


def _each(function: Callable[..., Any], *stacks: Any) -> Any:
    """`function` for each latent function in turn; with no loop if there is only one."""
    if len(jax.tree.leaves(stacks)[0]) == 1:
        return take(function(*take(stacks, 0)), None)
    return lax.map(lambda arguments: function(*arguments), stacks)
