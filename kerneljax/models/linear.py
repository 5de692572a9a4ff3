"""Regression in the space of a feature map: O(n D^2) time and O(D^2) memory."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import epsilon, safe_divide, safe_sqrt, take, weighted_mean
from kerneljax.core.failure import TRUSTED_ERROR, Info, Status
from kerneljax.core.fields import data, static
from kerneljax.core.inputs import Rows, as_rows, check_same_features
from kerneljax.core.module import Module
from kerneljax.features.base import FeatureMap, Transform
from kerneljax.features.landmarks import uniform_rows
from kerneljax.kernels.base import Kernel
from kerneljax.linalg.gram import Basis, Moments, outer, stream
from kerneljax.linalg.jitter import solver_ladder
from kerneljax.linalg.platform import tuning
from kerneljax.linalg.products import dot, inner
from kerneljax.linalg.roots import inverse_root, singular_root
from kerneljax.linalg.tiles import map_rows
from kerneljax.models.expansion import KernelExpansion, unless_overflowed

_STRIDE = 8


class FeatureExpansion(Module):
    """$f(x) = \\phi(x) \\cdot w + b$: a `KernelExpansion` whose size does not grow with the data.

    Attributes:
        features: $\\phi$.
        weights: `(D,)`, or `(D, t)` for t outputs.
        bias: a scalar, or `(t,)`.
        info: the report of the fit that made it.

    >>> phi = kj.fourier_features(kj.RBF(), 64, input_dim=1, key=jax.random.key(0))
    >>> kj.KernelRidge(phi).fit(np.arange(1000), np.arange(1000)).weights.shape
    (64,)
    """

    features: FeatureMap
    weights: Array = data()
    bias: Array = data()
    example: PyTree = data()  # one fitted row
    info: Info | None = data(None)
    columns: tuple[str, ...] | None = static(None)

    @property
    def kernel(self) -> Kernel:
        return self.features.as_kernel()

    def __call__(self, X: Any) -> Array:
        """The real-valued outputs: `(m,)` or `(m, t)`."""
        return unless_overflowed(self.outputs(self.accept(X).values), self.weights)

    def predict(self, X: Any) -> Array:
        """The predicted targets."""
        return self(X)

    def accept(self, X: Any) -> Rows:
        """Check new inputs against those that were fitted."""
        rows = as_rows(X)
        check_same_features(rows, self.example, "a row of the fitted X", self.columns)
        self.features.admitted(rows)
        return rows

    @jax.jit
    def outputs(self, X: PyTree) -> Array:
        """`f(X)` on checked inputs."""
        return self.features.project(X, self.weights) + self.bias

    def rkhs_norm(self) -> Array:
        """$|w|$, for each output."""
        return safe_sqrt(jnp.sum(self.weights**2, axis=0))

    def compact(self) -> Self:
        """The same function: there are no centres to drop."""
        return self


Expansion = KernelExpansion | FeatureExpansion


class LinearFit(NamedTuple):
    """The minimiser of `sum_i s_i (y_i - phi_i.w - b)^2 + penalty |w|^2`.

    Attributes:
        root: `R`, with `R^T R = H^-1` for `H = Phi^T S Phi + penalty I`.
        centre: what was taken off the features in `H`; zero without an intercept.
        log_det: that of `H`.
        minimum: the objective there, for each output.
        squares: the objective at `w = 0`.
    """

    weights: Array
    bias: Array
    root: Array
    centre: Array
    log_det: Array
    minimum: Array
    squares: Array
    info: Info


class _Lead(NamedTuple):
    """A change of features that whitens every eighth, and takes what those explain off the rest.

    A kernel's spectrum decays, so this removes most of the ill-conditioning that many rows bring,
    for an eighth of the cost of whitening all. The fields are the columns in which it and its
    inverse differ from the identity.
    """

    columns: Array
    inverse_columns: Array

    def __call__(self, A: Array) -> Array:
        is_lead = np.arange(len(A))[:, None] % _STRIDE == 0
        return jnp.where(is_lead, 0, A) + dot(self.columns, A[::_STRIDE])

    def undo(self, A: Array) -> Array:
        return _Lead(self.inverse_columns, self.columns)(A)

    @property
    def log_det(self) -> Array:
        return jnp.sum(jnp.log(jnp.diagonal(self.columns[::_STRIDE])))


def regress(
    transform: Transform, X: PyTree, Y: Array, weights: Array, penalty: Array, intercept: bool
) -> LinearFit:
    """One pass over the rows."""
    lead, basis, centre = jax.lax.stop_gradient(_pilot(transform, X, weights, penalty, intercept))
    level = jax.lax.stop_gradient(weighted_mean(Y, weights)) * intercept

    def add(block: tuple, counts: Array) -> Moments:
        X, Y, weights = block
        targets = jnp.concatenate([Y - level, jnp.ones_like(Y[:, :1])], axis=1)
        return basis.moments(lead((transform(X) - centre).T), targets, weights * counts)

    gram, cross, squares = stream(add, (X, Y, weights))
    cross, sums, squares, total = cross[:, :-1], cross[:, -1:], squares[:-1], squares[-1]
    T = dot(basis.matrix, lead(jnp.eye(len(gram))))
    if intercept:
        # The pilot's centre was close, so that little cancels in moving to the exact one.
        offset, rise = safe_divide(sums, total), weighted_mean(Y - level, weights)
        gram, cross = gram - offset * sums.T, cross - sums * rise
        centre += lead.undo(jax.scipy.linalg.solve_triangular(basis.matrix, offset, lower=True))[
            :, 0
        ]
        level += rise
    H = gram + penalty * inner(T, T)
    root = inverse_root(H, solver_ladder(), TRUSTED_ERROR)
    solution, explained = root.solve(cross)
    solution, R, minimum = dot(solution.T, T).T, dot(root.inverse, T), squares - explained
    log_det = root.log_det - 2 * (jnp.sum(jnp.log(jnp.diagonal(basis.matrix))) + lead.log_det)
    info = root.info.require(jnp.isfinite(solution).all(), Status.NOT_FINITE)
    bias = level - dot(centre, solution)
    return LinearFit(solution, bias, R, centre, log_det, minimum, squares, info)


def _pilot(
    transform: Transform, X: PyTree, weights: Array, penalty: Array, intercept: bool
) -> tuple[_Lead, Basis, Array]:
    """From a sample of the rows: two changes of basis, the second only if needed, and a centre."""
    size = jax.eval_shape(lambda: transform(take(X, slice(1)))).shape[1]
    rows, is_real = uniform_rows(weights > 0, min(len(weights), 2 * size), None)
    sample, shares = transform(take(X, rows)), weights[rows] * is_real
    shares *= safe_divide(jnp.sum(weights), jnp.sum(shares))
    centre = weighted_mean(sample, shares) * intercept
    H = outer((sample - centre).T, shares) + penalty * jnp.eye(size)
    order, r = np.argsort(np.arange(size) % _STRIDE > 0, kind="stable"), len(H[::_STRIDE])
    root, back = singular_root(jax.lax.stop_gradient(H)[order][:, order]), np.argsort(order)
    L, W = (jnp.where(root.info.ok, M, jnp.eye(size)) for M in (root.factor, root.inverse))
    columns = jnp.concatenate([W[:r, :r], -dot(L[r:, :r], W[:r, :r])])
    growth = jnp.max(jnp.sum(L[r:, r:] ** 2, axis=1) * jnp.sum(W[r:, r:] ** 2, axis=0), initial=1)
    rest = jax.scipy.linalg.block_diag(jnp.eye(r), W[r:, r:])[back][:, back]
    # Jitter hides the growth.
    is_needed = (root.shift > 0) | (epsilon() * growth > min(1e-3, epsilon() ** 0.4 / 2))
    return _Lead(columns[back], L[back, :r]), Basis.of(rest, is_needed), centre


def left_out(transform: Transform, fit: LinearFit, X: PyTree, Y: Array) -> tuple[Array, Array]:
    """Each row's residual, and `phi^T H^-1 phi`, from which its leverage follows."""

    def at(X: PyTree) -> tuple[Array, Array]:
        features = transform(X)
        spread = jnp.sum(inner(features - fit.centre, fit.root) ** 2, axis=1)
        return dot(features, fit.weights) + fit.bias, spread

    fitted, spread = map_rows(at, X, tuning().tile)
    return Y - fitted, spread


def is_short_of_one(leverages: Array) -> Array:
    """Whether `1 - leverage`, by which a left-out residual is divided, survives rounding."""
    return jnp.all(TRUSTED_ERROR * (1 - leverages) >= 3 * epsilon())
