"""The covariance and the pathwise draws of each method."""

import abc
import functools
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import as_columns, epsilon, is_single, is_traced, safe_divide, safe_sqrt
from kerneljax.core.failure import Info, OnFailure, Status
from kerneljax.core.fields import data, static
from kerneljax.features.fourier import draw_features
from kerneljax.kernels.base import Kernel
from kerneljax.kernels.pairs import Points
from kerneljax.linalg.cg import lengths
from kerneljax.linalg.cholesky import solve_with
from kerneljax.linalg.iterative import CG, Iterations, column_products, multiply
from kerneljax.linalg.platform import tuning
from kerneljax.linalg.products import dot, inner
from kerneljax.linalg.random import normal
from kerneljax.linalg.solver import System
from kerneljax.linalg.tiles import map_blocks, map_rows
from kerneljax.models.expansion import KernelExpansion
from kerneljax.models.gp.paths import SampledFunction
from kerneljax.models.gp.posterior import Posterior
from kerneljax.models.gp.update import update
from kerneljax.models.linear import FeatureExpansion
from kerneljax.models.regression import system

# The most numbers in the right-hand sides of one run of CG for variances.
_BUDGET = 2**23


class KernelPosterior(Posterior):
    """One whose mean is a kernel expansion."""

    expansion: KernelExpansion  # pyright: ignore
    # For a component: the kernel that was conditioned, and the names that lead from it to here.
    whole: Kernel | None = eqx.field(default=None, kw_only=True, repr=False)
    parts: tuple[str, ...] = eqx.field(default=(), kw_only=True, repr=False, static=True)

    @property
    def _whole(self) -> Kernel:
        return self.kernel if self.whole is None else self.whole

    def component(self, name: str) -> Self:
        expansion = self.expansion.replace(kernel=self.kernel.component(name))
        parts = (*self.parts, name)
        return self.replace(expansion=expansion, mean=0.0, whole=self._whole, parts=parts)

    def _cross(self, points: Points) -> Array:
        return self.kernel.strict_tile(self.kernel.points(self.expansion.X), points)

    def _prior(self, points: Points) -> Array:
        return self.kernel.strict_tile(points, points, same=True)

    @abc.abstractmethod
    def _correction(self, prior: Array, key: Array) -> tuple[Array, Info]:
        """The change in the weights, for a draw from the prior with these values at the centres."""

    def _path(self, key: Array, n_features: int) -> SampledFunction:
        f, keys = self.expansion, jax.random.split(key, 3)
        phi = draw_features(self._whole, f.X, keys[0], n_features, "plain", True)
        weights = normal(keys[1], n_features, *f.weights.shape[1:])
        change, info = self._correction(as_columns(phi.project(f.X, weights)), keys[2])
        info = self.info.also(info)
        moved = info.guard(f.weights + change.reshape(f.weights.shape), self._on_failure)
        f = f.replace(weights=moved, info=info)
        return SampledFunction(f, self.mean, phi.replace(parts=self.parts), weights)


class _ExactPosterior(KernelPosterior):
    whitener: PyTree = data()
    # 1 for each fitted row and 0 for a masked one; NaN if the fit failed.
    kept: Array = data()

    def _cross(self, points: Points) -> Array:
        return self.kept[:, None] * super()._cross(points)

    def _system(self) -> System:
        return system(self._whole, self.expansion.X, self.noise_variance, self.kept != 0)  # pyright: ignore

    @abc.abstractmethod
    def _solve(self, B: Array) -> tuple[Array, Info]: ...

    def _correction(self, prior: Array, key: Array) -> tuple[Array, Info]:
        is_kept = self.kept[:, None] != 0
        noise = jnp.where(is_kept, jnp.reshape(self.noise_variance, (-1, 1)), 0)  # pyright: ignore
        # Indexing by rank keeps masked rows from shifting the others' noise.
        errors = normal(key, *prior.shape)[jnp.cumsum(is_kept) - 1]
        return self._solve(-self.kept[:, None] * (prior + safe_sqrt(noise) * errors))


class CholeskyPosterior(_ExactPosterior):
    """An exact posterior that keeps the factor of `K + noise`."""

    on_failure: OnFailure = static("raise")
    refines: bool = eqx.field(default=True, static=True, repr=False)

    @property
    def _on_failure(self) -> OnFailure:
        return self.on_failure

    def update(
        self, X: Any, y: Any, *, noise_variance: Any = None, mask: Any = None, grow: bool = True
    ) -> Self:
        return update(self, X, y, noise_variance, mask, grow)

    def _compute(self, function: Callable[..., tuple], *arguments: Any) -> tuple:
        # Refinement is slow to compile and seldom needed, so an eager call first tries without.
        if is_single() and not is_traced((self, arguments)):
            result, info = function(self.replace(refines=False), *arguments)
            if not is_traced(info) and info.status == Status.OK:
                return result, info
        return function(self, *arguments)

    def _variance(self, X: PyTree, noise: Array | float) -> tuple[Array, Info | None]:
        def latent(points: Points) -> tuple[Array, Array | None]:
            return self._remaining(self.kernel.diagonal(points), self._cross(points))

        variance, error = map_rows(latent, self.kernel.points(X), tuning().sum_tile)
        return self._judged(variance, error, variance + noise)

    def _joint(self, X: PyTree, noise: Array | float) -> tuple[Array, Info | None]:
        points = self.kernel.points(X)
        C, error = self._remaining(self._prior(points), self._cross(points))
        return self._judged(C, error, jnp.diagonal(C) + noise)

    def _judged(
        self, values: Array, error: Array | None, variance: Array
    ) -> tuple[Array, Info | None]:
        if error is None:
            return values, None
        is_lost = (error > 0) & (error > variance / 4)
        info = Info.of().require(~is_lost.any(), Status.ILL_CONDITIONED)
        return info.guard(values, self.on_failure), info

    def _remaining(self, prior: Array, B: Array) -> tuple[Array, Array | None]:
        """`prior - B^T A^-1 B`, or its diagonal if `prior` is a vector; and errors in float32."""
        whitened = self.whitener.whiten(B)
        rough = prior - column_products(whitened, whitened, full=prior.ndim == 2)
        if not is_single():
            return rough, None
        post, prior, B, constant = jax.lax.stop_gradient((self, prior, B, rough))
        # The factor's rounding leaves an error of up to 10 eps of the prior variance.
        is_rough = _diagonal(constant < 1000 * epsilon() * prior)
        if not self.refines:
            return rough, jnp.where(is_rough, jnp.inf, 0)
        refined, error = jax.lax.cond(
            is_rough.any(),
            lambda: post._refined(prior, B),
            lambda: (constant, jnp.zeros_like(B[0])),
        )
        return rough - constant + refined, error

    def _refined(self, prior: Array, B: Array) -> tuple[Array, Array]:
        """For any `x` with residual `r`, `b^T A^-1 b = x^T b + x^T r + r^T A^-1 r`.

        `x` averages over many rows, so their rounding hardly reaches the first two terms. The
        last is mostly rounding itself, and so measures the error, where that exceeds the prior's.
        """
        products = functools.partial(column_products, full=prior.ndim == 2)
        x = self._solve(B)[0]
        r = B - multiply(self._system(), x)
        coarse_x, coarse_B, whitened = _coarse(x), _coarse(B), self.whitener.whiten(r)
        last = products(whitened, whitened)
        small = products(coarse_x, B - coarse_B) + products(x - coarse_x, B) + products(x, r) + last
        error = _diagonal(jnp.where(last > epsilon() * prior, last, 0))
        return prior - products(coarse_x, coarse_B) - small, error

    def _solve(self, B: Array) -> tuple[Array, Info]:
        return solve_with(self.whitener, B), self.info


def _diagonal(C: Array) -> Array:
    return jnp.diagonal(C) if C.ndim == 2 else C


def _coarse(V: Array) -> Array:
    """Each column to 11 bits of its length, so that products of two sum without rounding."""
    unit = jnp.ldexp(jnp.ones((), V.dtype), jnp.frexp(lengths(V))[1] - 11)
    return jnp.round(safe_divide(V, unit)) * unit


class IterativePosterior(_ExactPosterior):
    """An exact posterior that keeps a preconditioner, and runs CG for each batch of variances."""

    solver: CG  # pyright: ignore

    @property
    def _on_failure(self) -> OnFailure:
        return self.solver.on_failure

    def _inverse(self) -> Iterations:
        return Iterations(self._system(), self.solver, self.whitener)

    def _variance(self, X: PyTree, noise: Array | float) -> tuple[Array, Info]:
        inverse = self._inverse()

        def latent(points: Points) -> tuple[Array, Info]:
            prior = self.kernel.diagonal(points)
            explained, info = inverse.explained(self._cross(points), prior)
            return prior - explained, jax.tree.map(lambda x: jnp.full(len(prior), x), info)

        most = min(max(_BUDGET // len(self.kept), 16), tuning().sum_tile)
        variance, infos = map_blocks(latent, self.kernel.points(X), most)
        return self._guarded(variance, jax.lax.stop_gradient(infos).worst())

    def _joint(self, X: PyTree, noise: Array | float) -> tuple[Array, Info]:
        points = self.kernel.points(X)
        prior = self._prior(points)
        explained, info = self._inverse().explained(
            self._cross(points), jnp.diagonal(prior), full=True
        )
        return self._guarded(prior - explained, info)

    def _guarded(self, values: Array, info: Info) -> tuple[Array, Info]:
        info = info if self._on_failure == "keep" else self.info.also(info)
        return info.guard(values, self._on_failure), info

    def _solve(self, B: Array) -> tuple[Array, Info]:
        return self._inverse().solve(B)


class InducingPosterior(KernelPosterior):
    """One that knows the data only through the function's values `u` at inducing points.

    Attributes:
        whitener: `W`, with `W u` standard normal under the prior.
        root: `R`, with `R R^T` the posterior covariance of `W u`: `(1, m, m)`, or one an output.
        shift: the jitter on the inducing points' kernel matrix, in its units.
    """

    whitener: Array = data()
    root: Array = data()
    shift: Array = data()

    def _variance(self, X: PyTree, noise: Array | float) -> tuple[Array, None]:
        def latent(points: Points) -> Array:
            A = dot(self.whitener, self._cross(points))
            return marginal_variances(self.kernel.diagonal(points), A, dot(self.root.mT, A))

        variance = map_rows(latent, self.kernel.points(X), tuning().sum_tile)
        return variance[:, 0] if len(self.root) == 1 else variance, None

    def _joint(self, X: PyTree, noise: Array | float) -> tuple[Array, None]:
        points = self.kernel.points(X)
        A = dot(self.whitener, self._cross(points))
        B = dot(self.root.mT, A)
        C = self._prior(points) - dot(A.T, A) + dot(B.mT, B)
        return C[0] if len(self.root) == 1 else C, None

    def _correction(self, prior: Array, key: Array) -> tuple[Array, Info]:
        own, jitter = normal(key, 2, *prior.shape)
        drawn = dot(self.root, own.T[:, :, None])[:, :, 0].T
        whitened = dot(self.whitener, prior + safe_sqrt(self.shift) * jitter)
        return dot(self.whitener.T, drawn - whitened), self.info


def marginal_variances(prior: Array, A: Array, spread: Array) -> Array:
    """`(rows, t)`, from the whitened cross-covariance `A`, and `R^T A` for each of t roots."""
    return (prior - jnp.sum(A**2, axis=0) + jnp.sum(spread**2, axis=1)).T


class FeaturePosterior(Posterior):
    """One over the weights of a feature map, whose covariance is `root^T root`."""

    expansion: FeatureExpansion  # pyright: ignore
    root: Array = data()
    on_failure: OnFailure = static("raise")

    @property
    def _on_failure(self) -> OnFailure:
        return self.on_failure

    def component(self, name: str) -> Self:
        features = self.expansion.features.component(name)
        return self.replace(expansion=self.expansion.replace(features=features), mean=0.0)

    def _variance(self, X: PyTree, noise: Array | float) -> tuple[Array, None]:
        transform = self.expansion.features.bind()

        def latent(X: Any) -> Array:
            return jnp.sum(inner(transform(X), self.root) ** 2, axis=1)

        return map_rows(latent, X, tuning().tile), None

    def _joint(self, X: PyTree, noise: Array | float) -> tuple[Array, None]:
        whitened = inner(self.expansion.features.transform(X), self.root)
        return inner(whitened, whitened), None

    def _path(self, key: Array, n_features: int) -> SampledFunction:
        f = self.expansion
        weights = f.weights + dot(self.root.T, normal(key, *f.weights.shape))
        return SampledFunction(f.replace(weights=weights), self.mean)
