"""Independent component analysis with a kernel measure of dependence."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from kerneljax.core.arrays import (
    as_columns,
    float_dtype,
    safe_divide,
    safe_sqrt,
    weighted_mean,
    weighted_variance,
)
from kerneljax.core.failure import Info, OnFailure, Status, check_on_failure
from kerneljax.core.fields import Parameter, data, positive, static
from kerneljax.core.inputs import as_rows, check_cast_against, check_count, check_same_features
from kerneljax.core.module import Module
from kerneljax.features.nystrom import NystromFeatures
from kerneljax.kernels.admission import admit
from kerneljax.kernels.base import Kernel, check_kernel_type
from kerneljax.linalg.eigen import Eigh, orientation
from kerneljax.linalg.gram import outer
from kerneljax.linalg.products import dot, inner
from kerneljax.optimize.minimize import minimize

# In deviations of a source: how far the kernel's landmarks reach.
_REACH = 5.0
# The start tries so many turns of each pair of sources, within a quarter of the circle.
_TURNS, _SWEEPS = 8, 10


class KernelICA(Module):
    """Unmixes $x = A s + \\mu$ into sources $s$ that are as independent as can be.

    The inputs are standardised and whitened, and then rotated to minimise the kernel generalised
    variance, a measure of mutual information. It assumes nothing about the sources, except that at
    most one is Gaussian. A coarse search over pairs gives the start, and L-BFGS the minimum. For k
    sources, a step takes O(n k^2 n_features^2) time.

    Attributes:
        kernel: on single sources, which have unit variance. `kj.RBF()` suits most.
        n_components: by default the number of features. Sources beyond the rank are zero.
        penalty: added to the covariance of the features, relative to the kernel's variance.
        n_features: the Nystrom features of each source, on evenly spaced landmarks.

    >>> S = np.random.default_rng(0).uniform(-1, 1, (500, 2))
    >>> ica = kj.KernelICA(kj.RBF()).fit(S @ [[3, 1], [1, 1]])
    >>> print((ica.mixing / ica.mixing[1]).round())
    [[3. 1.]
     [1. 1.]]
    """

    kernel: Kernel
    n_components: int | None = static(None)
    penalty: Parameter = positive(default=2e-3, max_ndim=0)
    n_features: int = 16
    max_steps: int = 1000
    on_failure: OnFailure = static("raise", kw_only=True)

    def validate(self) -> None:
        check_kernel_type(self.kernel)
        if self.n_components is not None:
            check_count(self.n_components, "n_components")
        check_count(self.n_features, "n_features", 2)
        check_count(self.max_steps, "max_steps")
        check_on_failure(self.on_failure)

    def fit(self, X: Any, *, mask: Any = None) -> "IndependentComponents":
        """The unmixing of an array `(n, d)`."""
        rows = as_rows(X, mask=mask)
        if not isinstance(rows.values, jax.Array):
            raise TypeError(f"KernelICA unmixes the columns of an array, not {type(X).__name__}.")
        check_cast_against(rows)
        model = self.replace(kernel=admit(self.kernel, as_rows(_landmarks(self), "a source")))
        fitted = _fit(model, rows.values, rows.mask).replace(columns=rows.columns)
        return fitted.info.deliver(fitted, self.on_failure)


class IndependentComponents(Module):
    """What `KernelICA.fit` returns. Sources have unit variance, and the strongest comes first.

    Attributes:
        mean: that of the fitted rows.
        unmixing: `(n_components, d)`.
        mixing: `(d, n_components)`. The largest entry of each column is positive.
        dependence: the measure that was minimised, which is near zero for independent sources.
    """

    mean: Array = data()
    unmixing: Array = data()
    mixing: Array = data()
    dependence: Array = data()
    info: Info = data()
    columns: tuple[str, ...] | None = static(None)

    def __call__(self, X: Any) -> Array:
        """The sources: `(m, n_components)`."""
        rows = as_rows(X)
        check_same_features(rows, self.mean[None], "a row of the fitted X", self.columns)
        return inner(as_columns(rows.values - self.mean), self.unmixing)

    def transform(self, X: Any) -> Array:
        """The same as calling it."""
        return self(X)


def _landmarks(model: KernelICA) -> np.ndarray:
    return np.linspace(-_REACH, _REACH, model.n_features, dtype=float_dtype())[:, None]


@jax.jit
def _fit(model: KernelICA, X: Array, mask: Array | None) -> IndependentComponents:
    kept = jnp.ones(len(X), bool) if mask is None else mask
    shares = safe_divide(kept, kept.sum()).astype(X.dtype)
    mean, scales = weighted_mean(X, shares), safe_sqrt(weighted_variance(as_columns(X), shares))
    standard = safe_divide(as_columns(X - mean), scales)
    correlation, k = outer(standard.T, shares), model.n_components or len(scales)
    pairs = Eigh().largest(lambda V: dot(correlation, V), len(scales), k, jnp.zeros(()))
    whitening, is_live = dot(pairs.vectors, pairs.power(-0.5)), pairs.values > 0

    rotation, dependence, search = _rotation(model, dot(standard, whitening), shares, is_live)
    unmixing = safe_divide(dot(whitening, rotation), scales[:, None])
    mixing = dot(dot(pairs.vectors, pairs.power(0.5)), rotation) * scales[:, None]
    order = jnp.argsort(-jnp.sum(mixing**2, axis=0))
    unmixing, mixing = ((part * orientation(mixing))[:, order] for part in (unmixing, mixing))
    info = (
        Info.of(search.steps)
        .require(kept.any(), Status.TOO_FEW_ROWS)
        .also(pairs.info)
        .require(jnp.all(~is_live | (pairs.values > 30 * pairs.rounding)), Status.ILL_CONDITIONED)
        .also(search)
    )
    results = info.guard((mean, unmixing.T, mixing, dependence), model.on_failure)
    return IndependentComponents(*results, info)


def _rotation(
    model: KernelICA, Z: Array, shares: Array, is_live: Array
) -> tuple[Array, Array, Info]:
    """The rotation that makes the live columns of `Z` least dependent, and their dependence."""
    k, m = Z.shape[1], model.n_features
    if k == 1:
        return jnp.eye(1), jnp.zeros(()), Info.of(0)
    landmarks = jnp.asarray(_landmarks(model))
    transform = NystromFeatures(model.kernel, landmarks, jnp.ones(m)).bind()
    penalty = model.penalty * model.kernel.variances(landmarks).mean()

    def dependence(S: Array) -> Array:
        """`-log det / 2` of the features' regularised correlation matrix."""
        features = transform(S.reshape(-1, 1)).reshape(len(S), -1)
        features -= dot(shares, features)
        covariance = outer(features.T, shares) + penalty * jnp.eye(features.shape[1])
        own = covariance * np.kron(np.eye(S.shape[1], dtype=bool), np.ones((m, m), bool))
        pivots = [jnp.diagonal(jnp.linalg.cholesky(part)) for part in (own, covariance)]
        return jnp.sum(jnp.log(pivots[0] / pivots[1]))

    moves = is_live[:, None] & is_live
    start = _coarse(lambda S: lax.stop_gradient(dependence(S)), lax.stop_gradient(Z), moves)

    def turned(angles: Array) -> Array:
        """The Cayley transform."""
        half = jnp.zeros((k, k)).at[np.triu_indices(k, 1)].set(angles / 2) * moves
        return dot(start, jnp.linalg.solve(jnp.eye(k) - half + half.T, jnp.eye(k) + half - half.T))

    def loss(angles: Array) -> Array:
        # The 1 makes the tolerance absolute, as the rounding of the logarithms is.
        return 1 + dependence(dot(Z, turned(angles)))

    result = minimize(loss, jnp.zeros(k * (k - 1) // 2), max_steps=model.max_steps)
    return turned(result.params), result.loss - 1, result.info


def _coarse(dependence: Callable[[Array], Array], Z: Array, moves: Array) -> Array:
    """Turn each pair of columns by the best of a few angles, until none gains by it."""
    angles = np.arange(_TURNS) * np.pi / (2 * _TURNS)
    cos, sin = np.cos(angles), np.sin(angles)
    turns = jnp.asarray(np.array([[cos, -sin], [sin, cos]]).transpose(2, 0, 1), Z.dtype)

    def turn(rotation: Array, pair: Array) -> tuple[Array, Array]:
        S = dot(Z, rotation[:, pair])
        best = jnp.argmin(lax.map(lambda turn: dependence(dot(S, turn)), turns))
        best *= moves[pair[0], pair[1]]
        return rotation.at[:, pair].set(dot(rotation[:, pair], turns[best])), best > 0

    def sweep(state: tuple[Array, Any, Any]) -> tuple[Array, Array, Array]:
        pairs = jnp.stack(jnp.triu_indices(len(moves), 1), axis=1)
        rotation, has_moved = lax.scan(turn, state[0], pairs)
        return rotation, has_moved.any(), state[2] + 1

    start = jnp.eye(len(moves), dtype=Z.dtype), True, 0
    return lax.while_loop(lambda state: state[1] & (state[2] < _SWEEPS), sweep, start)[0]
