"""Exact Gaussian process regression."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import as_columns, by_row, is_traced, take, weighted_mean
from kerneljax.core.failure import Info, Status
from kerneljax.core.fields import Parameter, positive
from kerneljax.core.inputs import Rows, as_rows, as_values, check_count
from kerneljax.core.mesh import on_host
from kerneljax.features.base import FeatureMap
from kerneljax.linalg.cholesky import Cholesky
from kerneljax.linalg.iterative import CG
from kerneljax.linalg.solver import Inverse, Solver
from kerneljax.models.expansion import KernelExpansion
from kerneljax.models.gp.mean import captured, check_mean, mean_at
from kerneljax.models.gp.posterior import Posterior, draw
from kerneljax.models.gp.posteriors import CholeskyPosterior, FeaturePosterior, IterativePosterior
from kerneljax.models.gp.search import GPSpace
from kerneljax.models.linear import FeatureExpansion, LinearFit, is_short_of_one, left_out, regress
from kerneljax.models.regression import (
    KernelModel,
    admit_kernel,
    check_solver,
    explicit_features,
    invert,
    survives_rounding,
    with_checked_noise,
)


class GP(KernelModel):
    """$y = f(x) + \\varepsilon$, with $f \\sim GP(\\text{mean}, k)$ and Gaussian noise.

    `y` is `(n,)`, or `(n, t)` for independent outputs that share the kernel. By Cholesky, all
    methods take O(n^3) time and O(n^2) memory; `solver=kj.CG()` stores no matrix. With a map to D
    features as the kernel, they take O(n D^2) time and O(D^2) memory.

    Attributes:
        noise_variance: a scalar, which trains, or one known value for each point, which does not.
        mean: a number, one for each output, or a function of one point.

    >>> gp = kj.GP(kj.RBF(), noise_variance=0.25)
    >>> print(f"{gp.log_marginal_likelihood([0, 1, 2], [0, 1, 0]):.4f}")
    -3.5046
    """

    noise_variance: Parameter = positive(default=0.1, allow_zero=True, max_ndim=1, maskable=True)
    mean: Any = 0.0
    solver: Solver = Cholesky()

    def validate(self) -> None:
        super().validate()
        check_solver(self.solver)
        check_mean(self.mean)

    @property
    def is_random(self) -> bool:
        """Whether `loss` needs a key."""
        return self.solver.is_random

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
        kernel, mean = admit_kernel(self.kernel, rows), captured(self.mean, rows.values)
        if kernel is self.kernel and mean is self.mean:
            return self
        return self.replace(kernel=kernel, mean=mean)

    def _checked(self, X: Any, y: Any, mask: Any) -> tuple[Rows, tuple]:
        rows = as_rows(X, mask=mask)
        y = as_values(y, "y", rows)
        gp = with_checked_noise(self._admitted(rows), rows)
        is_known = explicit_features(self) is not None and not is_traced(gp.noise_variance)
        if is_known and not np.all(on_host(gp.noise_variance)):
            raise ValueError("With a feature map as the kernel, noise_variance must be positive.")
        return rows, (gp, rows.values, y, rows.mask)


def _residual(gp: GP, X: PyTree, y: Array, mask: Array | None) -> tuple[Array, Array]:
    """`y` less its mean, as columns, and 1 for each row that is kept."""
    residual = as_columns(y - mean_at(gp.mean, X, y.shape[1:]))
    if mask is None:
        return residual, jnp.ones(len(y), y.dtype)
    return jnp.where(mask[:, None], residual, 0), mask.astype(y.dtype)


def _inverse(gp: GP, X: PyTree, mask: Array | None, key: Any) -> Inverse:
    return invert(gp.solver, gp.kernel, X, gp.noise_variance, mask, key)


def _regress(gp: GP, features: FeatureMap, X: PyTree, residual: Array, kept: Array) -> LinearFit:
    """In feature space the weights have a standard normal prior, which is a penalty of 1."""
    weights, penalty = kept / gp.noise_variance, jnp.ones(())
    fit = regress(features.bind(), X, residual, weights, penalty, False)
    is_resolved = features.can_resolve(1 / weighted_mean(weights, kept))
    return fit._replace(info=fit.info.require(is_resolved, Status.ILL_CONDITIONED))


@jax.jit
def _log_marginal_likelihood(
    gp: GP, X: PyTree, y: Array, mask: Array | None, key: Any
) -> tuple[Array, Info]:
    residual, kept = _residual(gp, X, y, mask)
    if (features := explicit_features(gp)) is None:
        value, info = _inverse(gp, X, mask, key).log_density(residual)
    else:
        fit = _regress(gp, features, X, residual, kept)
        log_det = fit.log_det + jnp.sum(kept * jnp.log(2 * math.pi * gp.noise_variance))
        value = -0.5 * jnp.sum(fit.minimum + log_det)
        is_resolved = survives_rounding(fit.squares.max(), value / len(fit.squares), kept.sum())
        info = fit.info.require(is_resolved, Status.ILL_CONDITIONED)
    return info.guard(value, gp.solver.on_failure), info


@jax.jit
def _leave_one_out_loss(gp: GP, X: PyTree, y: Array, mask: Array | None) -> tuple[Array, Info]:
    # Left out, y_i has variance 1 / P_ii and error a_i / P_ii, with P = A^-1 and a = P y.
    residual, kept = _residual(gp, X, y, mask)
    if (features := explicit_features(gp)) is None:
        inverse = _inverse(gp, X, mask, None)
        precision, (weights, info) = inverse.diagonal()[:, None], inverse.solve(residual)
    else:
        transform, noise = features.bind(), jnp.reshape(gp.noise_variance, (-1, 1))
        fit = _regress(gp, features, X, residual, kept)
        errors, spread = left_out(transform, fit, X, residual)
        weights, precision = errors / noise, (1 - (kept * spread)[:, None] / noise) / noise
        info = fit.info.require(is_short_of_one(1 - precision * noise), Status.ILL_CONDITIONED)
    terms = 0.5 * (weights * (weights / precision) - jnp.log(precision) + math.log(2 * math.pi))
    value = jnp.sum(terms, where=None if mask is None else by_row(mask, terms))
    return info.guard(value, gp.solver.on_failure), info


@jax.jit
def _condition(gp: GP, X: PyTree, y: Array, mask: Array | None, key: Any) -> Posterior:
    residual, kept = _residual(gp, X, y, mask)
    if (features := explicit_features(gp)) is not None:
        fit, on_failure = _regress(gp, features, X, residual, kept), gp.solver.on_failure
        weights, root = fit.info.guard((fit.weights, fit.root), on_failure)
        shaped = weights.reshape(len(root), *y.shape[1:]), jnp.zeros((), y.dtype)
        expansion = FeatureExpansion(features, *shaped, take(X, slice(1)), fit.info)
        return FeaturePosterior(expansion, gp.mean, gp.noise_variance, root, on_failure)
    inverse = _inverse(gp, X, mask, key)
    weights, info = inverse.solve(residual)
    weights, kept = info.guard((weights.reshape(y.shape), kept), gp.solver.on_failure)
    expansion = KernelExpansion(gp.kernel, X, weights, info=info)
    fields = expansion, gp.mean, gp.noise_variance, inverse.whitener(), kept
    if isinstance(gp.solver, CG):
        return IterativePosterior(*fields, gp.solver)
    return CholeskyPosterior(*fields, gp.solver.on_failure)


@jax.jit(static_argnames="n_samples")
def _sample(gp: GP, X: PyTree, key: Array, n_samples: int) -> tuple[Array, Info]:
    K = gp.kernel(X)
    return draw(mean_at(gp.mean, X), K, jnp.diagonal(K), key, n_samples)
