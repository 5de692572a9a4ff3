"""How much a new observation is worth. Scores are higher where it is worth more."""

import abc
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import as_columns, epsilon
from kerneljax.core.fields import Parameter, data, positive
from kerneljax.core.inputs import check_count
from kerneljax.core.module import Module, as_parameter
from kerneljax.models.expansion import KernelExpansion
from kerneljax.models.gp.posterior import Posterior

Score = Callable[[PyTree], Array]
_TAIL = 4.0


class Acquisition(Module):
    """A score for points, given a posterior over a function that is to be minimised or learned.

    To write one, declare fields and `bind`.

    >>> class Greedy(kj.Acquisition):
    ...     def bind(self, post, key):
    ...         return lambda X: -post(X)
    >>> post = kj.GP(kj.RBF(), noise_variance=0.25).condition([0.0], [1.0])
    >>> print(f"{Greedy()(post, [0.0])[0]:.2f}")
    -0.80
    """

    @abc.abstractmethod
    def bind(self, post: Posterior, key: Array | None) -> Score:
        """The function from m points to `(m,)` scores. What they all share is computed here."""

    @property
    def seeks_minimum(self) -> bool:
        """Whether the low values of the function matter more than its high ones."""
        return True

    def __call__(self, post: Posterior, X: Any, *, key: Array | None = None) -> Array:
        """The score of each row of `X`, `(m,)`. To choose from a pool, take its `argmax`."""
        check_posterior(post)
        return self.bind(post, key)(X)


class LogExpectedImprovement(Acquisition):
    """$\\log E \\max(0, \\text{best} - f(x))$, accurate however small the improvement.

    The improvement itself underflows over most of the domain, and leaves no gradient to follow.

    Attributes:
        best: the value to improve on; by default the least posterior mean at the fitted points.

    >>> post = kj.GP(kj.RBF(), noise_variance=0.25).condition([0.0], [1.0])
    >>> print(f"{kj.LogExpectedImprovement(best=-100.0)(post, [50.0])[0]:.1f}")
    -5010.1
    """

    best: Any = data(None)

    def validate(self) -> None:
        if self.best is not None:
            object.__setattr__(self, "best", as_parameter("best", self.best))
            if self.best.ndim:
                raise ValueError(f"best must be a scalar, but has shape {self.best.shape}.")

    def bind(self, post: Posterior, key: Array | None) -> Score:
        if self.best is None and not isinstance(post.expansion, KernelExpansion):
            raise ValueError("A posterior over features keeps no fitted points. Pass best.")
        best = post(post.expansion.X).min() if self.best is None else self.best  # pyright: ignore
        return lambda X: _log_improvement(best, *_moments(post, X))


class ConfidenceBound(Acquisition):
    """`width * deviation - mean`: minus the lower bound. A larger `width` explores more.

    >>> post = kj.GP(kj.RBF(), noise_variance=0.25).condition([0.0], [1.0])
    >>> print(kj.ConfidenceBound(3.0)(post, [50.0]))
    [3.]
    """

    width: Parameter = positive(default=2.0, allow_zero=True, max_ndim=0)

    def bind(self, post: Posterior, key: Array | None) -> Score:
        def score(X: Any) -> Array:
            mean, deviation = _moments(post, X)
            return self.width * deviation - mean

        return score


class ThompsonSampling(Acquisition):
    """Minus one draw of the whole function, as by `Posterior.sample_function`. It needs a key.

    >>> post = kj.GP(kj.RBF(), noise_variance=1e-3).condition([0.0, 1.0], [1.0, 3.0])
    >>> print(kj.ThompsonSampling()(post, [0, 1], key=jax.random.key(0)).round())
    [-1. -3.]
    """

    n_features: int = 1024

    def validate(self) -> None:
        check_count(self.n_features, "n_features")

    def bind(self, post: Posterior, key: Array | None) -> Score:
        if key is None:
            raise ValueError("Thompson sampling is random: pass key=jax.random.key(0).")
        f = post.sample_function(key=key, n_features=self.n_features)
        return lambda X: -_one_output(f(X))


class LargestVariance(Acquisition):
    """The latent variance, summed over outputs: for learning the function everywhere.

    >>> post = kj.GP(kj.RBF(), noise_variance=0.25).condition([0.0], [1.0])
    >>> print(f"{kj.LargestVariance()(post, [0.0])[0]:.2f}")
    0.20
    """

    @property
    def seeks_minimum(self) -> bool:
        return False

    def bind(self, post: Posterior, key: Array | None) -> Score:
        return lambda X: as_columns(post.mean_and_variance(X)[1]).sum(axis=1)


def check_acquisition(acquisition: Any) -> None:
    if not isinstance(acquisition, Acquisition):
        raise TypeError(
            f"acquisition must be one such as kj.LogExpectedImprovement(), not {acquisition!r}."
        )


def check_posterior(post: Any) -> None:
    if not isinstance(post, Posterior):
        raise TypeError(f"post must be what a GP's condition returns, not a {type(post).__name__}.")


def _one_output(values: Array) -> Array:
    if values.size != len(values):
        raise ValueError(f"Only one output can be minimised, but there are {values.shape[1]}.")
    return values.reshape(len(values))


def _moments(post: Posterior, X: Any) -> tuple[Array, Array]:
    """The mean, and a deviation that is no less than its own rounding, so that it has a slope."""
    mean, variance = map(_one_output, post.mean_and_variance(X))
    return mean, _deviation(post.kernel, post.expansion.accept(X).values, variance)


@jax.jit
def _deviation(kernel: Any, X: PyTree, variance: Array) -> Array:
    least = jnp.maximum(epsilon() * kernel.variances(X), jnp.finfo(variance.dtype).tiny ** 0.9)
    return jnp.sqrt(jnp.maximum(variance, least))


@jax.jit
def _log_improvement(best: Array, mean: Array, deviation: Array) -> Array:
    """The improvement is `deviation * (phi(z) + z Phi(z))`, whose two terms cancel for `z << 0`."""
    z = (best - mean) / deviation
    is_tail = z < -_TAIL
    near, x = jnp.where(is_tail, 0, z), jnp.where(is_tail, -z, _TAIL)
    direct = jnp.log(jnp.exp(-(near**2) / 2) / math.sqrt(2 * math.pi) + near * ndtr(near))
    # Mills' ratio is 1 / (x + 1 / t) for Laplace's continued fraction t, so the sum is
    # phi(x) / (1 + x t).
    t = x
    for k in range(12 if epsilon() > 1e-10 else 32, 1, -1):
        t = x + k / t
    tail = -(x**2 + math.log(2 * math.pi)) / 2 - jnp.log1p(x * t)
    return jnp.log(deviation) + jnp.where(is_tail, tail, direct)
