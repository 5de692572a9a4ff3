"""A Gaussian process after seeing data."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import as_columns, by_row, dot
from kerneljax.core.failure import Info
from kerneljax.core.fields import data
from kerneljax.core.inputs import check_count
from kerneljax.core.module import Module
from kerneljax.kernels.base import Kernel
from kerneljax.kernels.pairs import Points
from kerneljax.linalg.jitter import jittered_root
from kerneljax.linalg.platform import tuning
from kerneljax.linalg.tiles import map_rows
from kerneljax.models.expansion import KernelExpansion, evaluate
from kerneljax.models.gp.mean import mean_at


class Posterior(Module):
    """What `GP.condition` returns. It keeps its factorisation, so predictions do not refit.

    For n fitted and m new points, the mean costs O(n m) and the variance O(n^2 m). With t output
    columns, means and variances are `(m, t)`; the columns share one covariance.

    >>> post = kj.GP(kj.RBF(), noise_variance=0.25).condition([0.0], [1.0])
    >>> mean, variance = post.mean_and_variance([0.0])
    >>> print(f"{mean[0]:.2f} {variance[0]:.2f}")
    0.80 0.20
    """

    expansion: KernelExpansion
    mean: Any
    noise_variance: Array = data()
    whitener: PyTree = data()
    # 1 for each fitted row and 0 for a masked one; NaN if the fit failed.
    kept: Array = data()

    @property
    def kernel(self) -> Kernel:
        return self.expansion.kernel

    @property
    def info(self) -> Info:
        """The report on the solve."""
        return self.expansion.info  # pyright: ignore

    def predict(self, X: Any) -> Array:
        """The posterior mean."""
        return _mean(self, self.expansion.accept(X).values)

    __call__ = predict

    def mean_and_variance(self, X: Any, *, include_noise: bool = False) -> tuple[Array, Array]:
        """The mean and variance of the latent function, or with `include_noise` of a new target.

        Memory is linear in m: the covariance between new points is never formed.
        """
        return _mean_and_variance(self, self.expansion.accept(X).values, self._noise(include_noise))

    def covariance(self, X: Any, *, include_noise: bool = False) -> Array:
        """The `(m, m)` covariance."""
        return _covariance(self, self.expansion.accept(X).values, self._noise(include_noise))

    def sample(
        self,
        X: Any,
        n_samples: int = 1,
        *,
        key: Array,
        include_noise: bool = False,
        return_info: bool = False,
    ) -> Any:
        """Joint draws, `(n_samples, m)` or `(n_samples, m, t)`, in O(m^3). Reports its jitter."""
        X, n_samples = self.expansion.accept(X).values, check_count(n_samples, "n_samples")
        draws, info = _sample(self, X, self._noise(include_noise), key, n_samples)
        return info.deliver_number(draws, return_info)

    def component(self, name: str) -> Self:
        """The posterior of one named part of the kernel. The prior mean belongs to no part."""
        expansion = self.expansion.replace(kernel=self.kernel.component(name))
        return self.replace(expansion=expansion, mean=0.0)

    def _noise(self, include_noise: bool) -> Array | None:
        if include_noise and self.noise_variance.ndim:
            raise ValueError(
                "noise_variance has one value for each fitted point, so it is unknown at new ones. "
                "Leave include_noise off, and add their noise to the latent variance."
            )
        return self.noise_variance if include_noise else None

    def _whitened_cross(self, points: Points) -> Array:
        """`W` such that the data explain `W^T W` of the prior covariance of `points`."""
        cross = self.kernel.strict_tile(self.kernel.points(self.expansion.X), points)
        return self.whitener.whiten(self.kept[:, None] * cross)


@jax.jit
def _mean(post: Posterior, X: PyTree) -> Array:
    residual = evaluate(post.expansion, X)
    return mean_at(post.mean, X, residual.shape[1:]) + residual


@jax.jit
def _mean_and_variance(post: Posterior, X: PyTree, noise: Array | None) -> tuple[Array, Array]:
    def latent(points: Points) -> Array:
        return post.kernel.diagonal(points) - jnp.sum(post._whitened_cross(points) ** 2, axis=0)

    variance = jnp.maximum(map_rows(latent, post.kernel.points(X), tuning().sum_tile), 0)
    variance = variance if noise is None else variance + noise
    mean = _mean(post, X)
    return mean, jnp.broadcast_to(by_row(variance, mean), mean.shape)


@jax.jit
def _covariance(post: Posterior, X: PyTree, noise: Array | None) -> Array:
    points = post.kernel.points(X)
    whitened = post._whitened_cross(points)
    C = post.kernel.strict_tile(points, points, same=True) - dot(whitened.T, whitened)
    variance = jnp.maximum(jnp.diagonal(C), 0) + (0 if noise is None else noise)
    return jnp.where(jnp.eye(len(C), dtype=bool), variance, (C + C.T) / 2)


@jax.jit(static_argnames="n_samples")
def _sample(
    post: Posterior, X: PyTree, noise: Array | None, key: Array, n_samples: int
) -> tuple[Array, Info]:
    prior_variance = post.kernel.diagonal(post.kernel.points(X))
    return draw(_mean(post, X), _covariance(post, X, noise), prior_variance, key, n_samples)


def draw(
    mean: Array, covariance: Array, prior_variance: Array, key: Array, n_samples: int
) -> tuple[Array, Info]:
    """Gaussian draws. The covariance was rounded at the prior's scale, so jitter is on that too."""
    scale = jnp.maximum(prior_variance.mean(), jnp.diagonal(covariance).mean())
    root, info = jittered_root(covariance, scale)
    normal = jax.random.normal(key, (len(mean), n_samples, *mean.shape[1:]), mean.dtype)
    deviations = dot(root, as_columns(normal)).reshape(normal.shape).swapaxes(0, 1)
    return info.guard(mean + deviations), info
