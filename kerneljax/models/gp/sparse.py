"""Sparse GP regression by Titsias' collapsed bound."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import as_columns, is_single, take
from kerneljax.core.failure import TRUSTED_ERROR, Info, Status
from kerneljax.core.fields import Parameter, positive
from kerneljax.core.inputs import Rows, as_rows, as_values
from kerneljax.features.landmarks import landmark_root
from kerneljax.linalg.gram import Basis, stream
from kerneljax.linalg.jitter import solver_ladder
from kerneljax.linalg.products import dot, inner
from kerneljax.linalg.roots import Root, as_inverse_root, inverse_root
from kerneljax.models.expansion import KernelExpansion
from kerneljax.models.gp.inducing import InducingModel, in_data_units, is_unharmed_by_jitter
from kerneljax.models.gp.mean import mean_at
from kerneljax.models.gp.posterior import Posterior
from kerneljax.models.gp.posteriors import InducingPosterior
from kerneljax.models.gp.search import GPSpace
from kerneljax.models.regression import survives_rounding, with_checked_noise


class SparseGP(InducingModel):
    """GP regression through m inducing points $Z$: O(n m^2) time and O(m^2) memory.

    With $Q = K_{xz} K_{zz}^{-1} K_{zx}$, it maximises a lower bound on the marginal likelihood,
    $\\log N(y \\mid \\text{mean}, Q + \\sigma^2) - \\text{tr}(K - Q) / 2 \\sigma^2$. The rows are
    streamed, for the gradient too. `y` is `(n,)` or `(n, t)`.

    Attributes:
        inducing: the points, which train unless `fixed`; or their number, to have them chosen from
            the data by `inducing_points`.
        noise_variance, mean: as for `GP`, but the noise must be positive.

    >>> gp = kj.SparseGP(kj.RBF(), inducing=[0, 1, 2], noise_variance=0.25)
    >>> print(f"{gp.elbo([0, 1, 2], [0, 1, 0]):.4f}")
    -3.5046
    """

    noise_variance: Parameter = positive(default=0.1, max_ndim=1, maskable=True)
    mean: Any = 0.0

    def is_fixed(self, name: str) -> bool:
        return super().is_fixed(name) or (name == "noise_variance" and self.noise_variance.ndim > 0)

    def elbo(self, X: Any, y: Any, *, mask: Any = None, return_info: bool = False) -> Any:
        """The bound, summed over the columns of `y`. `info` has the jitter on $K_{zz}$."""
        value, info = _elbo(*self._checked(X, y, mask)[1])
        return info.deliver_number(value, return_info)

    def loss(
        self, X: Any, y: Any, *, mask: Any = None, key: Any = None, return_info: bool = False
    ) -> Any:
        """The negative bound, which `tune` minimises."""
        value, info = self.elbo(X, y, mask=mask, return_info=True)
        return (-value, info) if return_info else -value

    def condition(self, X: Any, y: Any, *, mask: Any = None, key: Any = None) -> Posterior:
        """The posterior that attains the bound. `key` draws the inducing points, if need be."""
        rows, arguments = self._checked(X, y, mask, key)
        post = _condition(*arguments)
        post = post.replace(expansion=post.expansion.replace(columns=rows.columns))
        return post.info.deliver(post)

    def search_space(self, X: Any, y: Any, *, mask: Any = None) -> GPSpace:
        """How `tune` searches."""
        rows = as_rows(X, mask=mask)
        return _SparseSpace(rows, as_values(y, "y", rows))

    def _checked(self, X: Any, y: Any, mask: Any, key: Any = None) -> tuple[Rows, tuple]:
        rows = as_rows(X, mask=mask)
        y = as_values(y, "y", rows)
        gp = with_checked_noise(self._placed(rows, key)._admitted(rows), rows)
        return rows, (gp, rows.values, y, rows.mask)


class _SparseSpace(GPSpace):
    def encode(self, model: Any) -> Any:
        return in_data_units(super().encode(model), self.rows.values, self.weights, back=False)

    def decode(self, model: Any) -> Any:
        return super().decode(in_data_units(model, self.rows.values, self.weights, back=True))


class _Collapsed(NamedTuple):
    """With `A = W K_zx` for the prior's `W`, `posterior` is the root of `I + A A^T / noise`."""

    prior: Root
    posterior: Root
    mean: Array  # that of the whitened inducing values
    bound: Array
    info: Info
    is_resolved: Array
    n_kept: Array


def _scattered(m: int) -> np.ndarray:
    """In float32, an order by the golden ratio: eliminating neighbours magnifies rounding."""
    return np.argsort(np.arange(m) * 0.618034 % 1) if is_single() else np.arange(m)


def _collapse(gp: SparseGP, X: PyTree, y: Array, mask: Array | None) -> _Collapsed:
    kernel, Z = gp.kernel, gp.kernel.points(take(gp.inducing, _scattered(gp.n_inducing)))
    prior, eye = landmark_root(kernel, Z), jnp.eye(gp.n_inducing)
    basis = Basis.of(prior.inverse, prior.growth > (10 if is_single() else 1e8))

    def add(block: tuple, counts: Array) -> tuple:
        X, y, mask, noise = block
        points, counts = kernel.points(X), counts if mask is None else counts * mask
        noise = gp.noise_variance if noise is None else noise
        residual, weights = as_columns(y - mean_at(gp.mean, X, y.shape[1:])), counts / noise
        return (
            basis.moments(kernel.strict_tile(Z, points), residual, weights),
            jnp.sum(weights * kernel.diagonal(points)),
            jnp.sum(counts * jnp.log(2 * math.pi * noise)),
            jnp.sum(counts),
        )

    rows = X, y, mask, gp.noise_variance if gp.noise_variance.ndim else None
    (gram, cross, squares), trace, log_noise, count = stream(add, rows)
    # The whitening that is left to do in the basis: none in value if the basis is W, but all of
    # the derivative, since the basis is constant.
    T, left = basis.matrix, jnp.where(basis.is_needed, eye, jax.lax.stop_gradient(prior.inverse))
    change = as_inverse_root(inner(dot(T, prior.matrix), T), left)
    gram, cross = inner(dot(change, gram), change), dot(change, cross)
    posterior = inverse_root(eye + gram, solver_ladder(), TRUSTED_ERROR)
    mean, explained = posterior.solve(cross)
    misfit, lost = jnp.sum(squares - explained), trace - jnp.trace(gram)
    bound = -0.5 * (misfit + len(squares) * (log_noise + posterior.log_det + lost))
    info = prior.info.also(posterior.info)
    info = info.require(jnp.isfinite(bound), Status.NOT_FINITE)
    is_resolved = survives_rounding(jnp.maximum(squares.max(), trace), bound / len(squares), count)
    return _Collapsed(prior, posterior, mean, bound, info, is_resolved, count)


def _is_tight(collapsed: _Collapsed) -> Array:
    """Whether the jitter on the inducing points costs the bound little, going by its slope."""
    prior, posterior, mean = collapsed.prior, collapsed.posterior, collapsed.mean

    def judge() -> Array:
        # With P = I + A A^T / noise, the trace and the determinant give P - 2 I + P^-1.
        W = prior.inverse
        spread = jnp.sum(W * (dot(posterior.matrix, W) - 2 * W) + dot(posterior.inverse, W) ** 2)
        cost = prior.shift / 2 * (mean.shape[1] * spread + jnp.sum(dot(W.T, mean) ** 2))
        size = jnp.maximum(collapsed.n_kept * mean.shape[1], jnp.abs(collapsed.bound))
        return cost <= TRUSTED_ERROR * size

    return jax.lax.cond(prior.shift > 0, judge, lambda: jnp.asarray(True))


@jax.jit
def _elbo(gp: SparseGP, X: PyTree, y: Array, mask: Array | None) -> tuple[Array, Info]:
    collapsed = _collapse(gp, X, y, mask)
    info = collapsed.info.require(collapsed.is_resolved, Status.ILL_CONDITIONED)
    if is_single():
        info = info.require(_is_tight(jax.lax.stop_gradient(collapsed)), Status.CROWDED)
    return info.guard(collapsed.bound), info


@jax.jit
def _condition(gp: SparseGP, X: PyTree, y: Array, mask: Array | None) -> Posterior:
    prior, posterior, mean, _, info, *_ = _collapse(gp, X, y, mask)
    root, whitener = posterior.inverse.T, prior.inverse[:, np.argsort(_scattered(gp.n_inducing))]
    weights = dot(whitener.T, mean).reshape(len(root), *y.shape[1:])
    if is_single():
        fit = weights, dot(whitener.T, root), gp.noise_variance
        is_unharmed = is_unharmed_by_jitter(gp, prior, *fit, (X, y, mask))
        info = info.require(is_unharmed, Status.CROWDED)
    weights, root = info.guard((weights, root[None]))
    expansion = KernelExpansion(gp.kernel, gp.inducing, weights, info=info)
    return InducingPosterior(expansion, gp.mean, gp.noise_variance, whitener, root, prior.shift)
