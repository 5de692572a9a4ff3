"""A Gaussian process after seeing data: the interface that all methods share."""

import abc
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import as_columns, by_row
from kerneljax.core.failure import Info, OnFailure
from kerneljax.core.fields import data
from kerneljax.core.inputs import check_count
from kerneljax.core.mesh import on_any_mesh
from kerneljax.core.module import Module
from kerneljax.kernels.base import Kernel
from kerneljax.linalg.jitter import jittered_root
from kerneljax.linalg.products import dot
from kerneljax.models.expansion import unless_overflowed
from kerneljax.models.gp.mean import mean_at
from kerneljax.models.gp.paths import SampledFunction
from kerneljax.models.linear import Expansion


class Posterior(Module):
    """What `condition` returns, for any kind of GP. Predictions do not refit.

    For n fitted and m new points, the mean of an exact GP costs O(n m) and its variance O(n^2 m).
    For a sparse one, n is the number of inducing points. With t output columns, means and
    variances are `(m, t)`; the columns share one covariance.

    >>> post = kj.GP(kj.RBF(), noise_variance=0.25).condition([0.0], [1.0])
    >>> mean, variance = post.mean_and_variance([0.0])
    >>> print(f"{mean[0]:.2f} {variance[0]:.2f}")
    0.80 0.20
    """

    expansion: Expansion
    mean: Any
    noise_variance: Array | None = data()

    @property
    def kernel(self) -> Kernel:
        return self.expansion.kernel

    @property
    def info(self) -> Info:
        """The report on the solve."""
        return self.expansion.info  # pyright: ignore

    def predict(self, X: Any) -> Array:
        """The posterior mean."""
        return self._deliver(latent_mean(self, self.expansion.accept(X).values), None)

    __call__ = predict

    def mean_and_variance(self, X: Any, *, include_noise: bool = False) -> tuple[Array, Array]:
        """The mean and variance of the latent function, or with `include_noise` of a new target.

        Memory is linear in m: the covariance between new points is never formed.
        """
        X, noise = self.expansion.accept(X).values, self._noise(include_noise)
        return self._deliver(*self._compute(_mean_and_variance, X, noise))

    def covariance(self, X: Any, *, include_noise: bool = False) -> Array:
        """The `(m, m)` covariance."""
        X, noise = self.expansion.accept(X).values, self._noise(include_noise)
        return self._deliver(*self._compute(_covariance, X, noise))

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
        draws, info = self._compute(_sample, X, self._noise(include_noise), key, n_samples)
        return info.deliver_number(draws, return_info, self._on_failure)

    @on_any_mesh
    def sample_function(self, *, key: Array, n_features: int = 2048) -> SampledFunction:
        """One draw of the whole latent function, to evaluate or differentiate anywhere.

        By Matheron's rule it is a draw from the prior, made of `n_features` Fourier features, plus
        a kernel expansion that corrects it at the data. Each key draws its own frequencies, so the
        mean and covariance over keys are exact. It costs one solve, then O(n + n_features) a
        point. The kernel may combine stationary, linear and polynomial parts.

        >>> post = kj.GP(kj.RBF(), noise_variance=1e-3).condition([0.0, 1.0], [1.0, 3.0])
        >>> f = post.sample_function(key=jax.random.key(0))
        >>> print(np.round(f([0, 1])))
        [1. 3.]
        """
        f = _sample_function(self, key, check_count(n_features, "n_features"))
        return f.info.deliver(f, self._on_failure)

    def update(
        self, X: Any, y: Any, *, noise_variance: Any = None, mask: Any = None, grow: bool = True
    ) -> Self:
        """The posterior given further rows too, in O(n^2) for each. For an exact GP by Cholesky.

        Args:
            noise_variance: that of the new rows, if it is not the model's scalar.
            grow: if False, the new rows take the places of masked ones after the last that is
                kept. No shape changes then, so a loop compiles once, and can be a `scan`.

        >>> post = kj.GP(kj.RBF(), noise_variance=0.25).condition([50.0], [3.0])
        >>> print(f"{post.update([0.0], [1.0]).predict([0.0])[0]:.2f}")
        0.80
        """
        raise TypeError(
            f"A {type(self).__name__} has no factor of the data to extend. Call condition with all "
            "the rows instead."
        )

    @abc.abstractmethod
    def component(self, name: str) -> Self:
        """The posterior of one named part of the kernel. The prior mean belongs to no part."""

    # What each method supplies, on checked inputs. The report is None if nothing can fail. The
    # caller adds `noise`, beside which an error may be negligible.

    @abc.abstractmethod
    def _variance(self, X: PyTree, noise: Array | float) -> tuple[Array, Info | None]:
        """`(m,)`, or `(m, t)` if the outputs differ."""

    @abc.abstractmethod
    def _joint(self, X: PyTree, noise: Array | float) -> tuple[Array, Info | None]:
        """The covariance: `(m, m)`, or `(t, m, m)` if the outputs differ."""

    @abc.abstractmethod
    def _path(self, key: Array, n_features: int) -> SampledFunction: ...

    def _draws(
        self, X: PyTree, noise: Array | float, key: Array, n_samples: int
    ) -> tuple[Array, Info]:
        mean, prior_variance = latent_mean(self, X), self.kernel.variances(X)
        C, solved = _covariance(self, X, noise)
        if C.ndim == 2:
            draws, info = draw(mean, C, prior_variance, key, n_samples)
        else:
            each = jax.vmap(
                lambda mean, C, key: draw(mean, C, prior_variance, key, n_samples), (1, 0, 0)
            )
            draws, infos = each(mean, C, jax.random.split(key, len(C)))
            draws, info = jnp.moveaxis(draws, 0, -1), infos.worst()
        return draws, info if solved is None else solved.also(info).replace(jitter=info.jitter)

    @property
    def _on_failure(self) -> OnFailure:
        return "raise"

    def _compute(self, function: Callable[..., tuple], *arguments: Any) -> tuple:
        return function(self, *arguments)

    def _deliver(self, result: Any, info: Info | None) -> Any:
        result = result if info is None else info.deliver(result, self._on_failure)
        return unless_overflowed(result, self.expansion.weights)

    def _noise(self, include_noise: bool) -> Array | float:
        if not include_noise:
            return 0.0
        if self.noise_variance is None:
            raise ValueError(
                "The noise of this likelihood is not Gaussian, so only mean_and_variance can "
                "include it. Leave include_noise off."
            )
        if self.noise_variance.ndim:
            raise ValueError(
                "noise_variance has one value for each fitted point, so it is unknown at new ones. "
                "Leave include_noise off, and add their noise to the latent variance."
            )
        return self.noise_variance


@jax.jit
def latent_mean(post: Posterior, X: PyTree) -> Array:
    """`post(X)` on checked inputs."""
    residual = post.expansion.outputs(X)
    return mean_at(post.mean, X, residual.shape[1:]) + residual


@jax.jit
def _mean_and_variance(
    post: Posterior, X: PyTree, noise: Array | float
) -> tuple[tuple[Array, Array], Info | None]:
    mean, (variance, info) = latent_mean(post, X), post._variance(X, noise)
    variance = jnp.maximum(variance, 0) + noise
    return (mean, jnp.broadcast_to(by_row(variance, mean), mean.shape)), info


@jax.jit
def _covariance(post: Posterior, X: PyTree, noise: Array | float) -> tuple[Array, Info | None]:
    C, info = post._joint(X, noise)
    variance = jnp.maximum(C, 0) + noise
    return jnp.where(jnp.eye(C.shape[-1], dtype=bool), variance, (C + C.mT) / 2), info


@jax.jit(static_argnums=4)
def _sample(
    post: Posterior, X: PyTree, noise: Array | float, key: Array, n_samples: int
) -> tuple[Array, Info]:
    return post._draws(X, noise, key, n_samples)


@jax.jit(static_argnames="n_features")
def _sample_function(post: Posterior, key: Array, n_features: int) -> SampledFunction:
    return post._path(key, n_features)


def draw(
    mean: Array, covariance: Array, prior_variance: Array, key: Array, n_samples: int
) -> tuple[Array, Info]:
    """Gaussian draws. The covariance was rounded at the prior's scale, so jitter is on that too."""
    scale = jnp.maximum(prior_variance.mean(), jnp.diagonal(covariance).mean())
    root, info = jittered_root(covariance, scale)
    normal = jax.random.normal(key, (len(mean), n_samples, *mean.shape[1:]), mean.dtype)
    deviations = dot(root, as_columns(normal)).reshape(normal.shape).swapaxes(0, 1)
    return info.guard(mean + deviations), info
