"""How a target depends on the latent function of a `VariationalGP`."""

import abc
import functools
import math
import reprlib
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, log_ndtr, logsumexp, ndtr
from jaxtyping import Array

from kerneljax.core.arrays import (
    float_dtype,
    is_traced,
    nan_unless,
    safe_sqrt,
    weighted_mean,
    weighted_variance,
)
from kerneljax.core.failure import NumericalError
from kerneljax.core.fields import Parameter, positive, static
from kerneljax.core.inputs import Rows, as_values, check_count
from kerneljax.core.mesh import on_host
from kerneljax.core.module import Module
from kerneljax.models.labels import as_classes, as_labels

_HERMITE_NODES, _SOBOL_NODES = 32, 128


class Likelihood(Module):
    """$p(y \\mid f)$. To write one, declare fields and `log_density`.

    Expectations over a Gaussian $f$ are by Gauss-Hermite quadrature on 32 nodes, unless a subclass
    has a closed form. `y`, `mean` and `variance` have one entry for each row.

    >>> class Exponential(kj.Likelihood):
    ...     def log_density(self, y, f):
    ...         return -f - y * jnp.exp(-f)
    >>> one = jnp.ones(1)
    >>> print(f"{Exponential().expected_log_density(one, 0 * one, one)[0]:.4f}")
    -1.6487
    """

    @abc.abstractmethod
    def log_density(self, y: Array, f: Array) -> Array:
        """$\\log p(y \\mid f)$. `f` may have a further leading axis."""

    def conditional_moments(self, f: Array) -> tuple[Array, Array]:
        """The mean and variance of a target, given `f`."""
        raise NotImplementedError(
            f"To predict targets, {type(self).__name__} must define conditional_moments(f)."
        )

    @property
    def latent_shape(self) -> tuple[int, ...]:
        """That of `f` for one row."""
        return ()

    def support(self, y: Array) -> tuple[Array, str]:
        """Whether each target is possible, and in words which ones are."""
        return jnp.ones(y.shape, bool), "real numbers"

    def latent_scale(self, y: Array, weights: Array) -> tuple[Array, Array]:
        """A mean and a variance for `f` that suit the targets, as a start for `tune`."""
        return jnp.zeros((), float_dtype()), jnp.ones((), float_dtype())

    def scaled_to(self, variance: Array) -> Self:
        """A start for `tune`, given that variance."""
        return self

    def expected_log_density(self, y: Array, mean: Array, variance: Array) -> Array:
        """$E \\log p(y \\mid f)$ for $f \\sim N(\\text{mean}, \\text{variance})$."""
        return self._expect(functools.partial(self.log_density, y), mean, variance)

    def log_predictive_density(self, y: Array, mean: Array, variance: Array) -> Array:
        """$\\log E \\, p(y \\mid f)$."""
        f, weights = self._nodes(mean, variance)
        return logsumexp(self.log_density(y, f) + jnp.log(weights)[:, None], axis=0)

    def moments(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        """The mean and variance of a new target."""
        centre = self._expect(lambda f: self.conditional_moments(f)[0], mean, variance)

        def spread(f: Array) -> Array:
            location, noise = self.conditional_moments(f)
            return noise + (location - centre) ** 2

        return centre, self._expect(spread, mean, variance)

    def probabilities(self, mean: Array, variance: Array) -> Array:
        """Those of the classes, `(n, n_classes)`."""
        raise TypeError(f"A {type(self).__name__} likelihood has no classes.")

    def as_targets(self, y: Any, rows: Rows) -> Array:
        """The user's `y` as `log_density` takes it. Under a transform, impossible ones are NaN."""
        y = as_values(y, "y", rows, max_ndim=1)
        with jax.ensure_compile_time_eval():
            is_possible, expected = self.support(y)
            is_possible = is_possible if rows.mask is None else is_possible | ~rows.mask
        if is_traced(is_possible):
            return nan_unless(is_possible, y)
        if not np.all(possible := on_host(is_possible)):
            row = int(np.argmin(possible))
            raise ValueError(
                f"For a {type(self).__name__} likelihood y must hold {expected}, but row {row} "
                f"is {on_host(y)[row]:g}."
            )
        return y

    def labelled_by(self, y: Any, rows: Rows) -> Self:
        """The likelihood with the classes of `y`, if it needs any and has none yet."""
        return self

    def _nodes(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        nodes, weights = (jnp.asarray(v, mean.dtype) for v in normal_rule(self.latent_shape))
        return mean + safe_sqrt(variance) * nodes[:, None], weights

    def _expect(self, function: Callable[[Array], Array], mean: Array, variance: Array) -> Array:
        f, weights = self._nodes(mean, variance)
        return jnp.tensordot(weights, function(f), 1, precision="highest")


@functools.cache
def normal_rule(shape: tuple[int, ...], least: int = _SOBOL_NODES) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights for a standard normal of that shape."""
    if not shape:
        nodes, weights = np.polynomial.hermite_e.hermegauss(_HERMITE_NODES)
        return nodes, weights / weights.sum()
    from scipy.stats import norm, qmc  # slow to import

    count = max(least, 1 << (4 * shape[0]).bit_length())
    half = norm.ppf(qmc.Sobol(shape[0], seed=0).random(count // 2))  # pyright: ignore
    # Mirroring and whitening make the rule exact up to the third degree.
    values, vectors = np.linalg.eigh(half.T @ half / len(half))
    half = half @ (vectors / np.sqrt(values)) @ vectors.T
    return np.concatenate([half, -half]), np.full(count, 1 / count)


class _Additive(Likelihood):
    def latent_scale(self, y: Array, weights: Array) -> tuple[Array, Array]:
        variance = weighted_variance(y, weights)
        return weighted_mean(y, weights), jnp.where(variance > 0, variance, 1)


class Gaussian(_Additive):
    """$y = f + \\varepsilon$, with normal noise.

    >>> print(f"{kj.Gaussian(0.25).log_density(1.0, 0.5):.4f}")
    -0.7258
    """

    noise_variance: Parameter = positive(default=0.1, max_ndim=0)

    def log_density(self, y: Array, f: Array) -> Array:
        return _log_normal(y - f, self.noise_variance)

    def expected_log_density(self, y: Array, mean: Array, variance: Array) -> Array:
        return self.log_density(y, mean) - variance / (2 * self.noise_variance)

    def log_predictive_density(self, y: Array, mean: Array, variance: Array) -> Array:
        return _log_normal(y - mean, variance + self.noise_variance)

    def moments(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        return mean, variance + self.noise_variance

    def scaled_to(self, variance: Array) -> Self:
        return self.retune(noise_variance=0.1 * variance)


def _log_normal(residual: Array, variance: Array) -> Array:
    return -0.5 * (residual**2 / variance + jnp.log(2 * math.pi * variance))


class StudentT(_Additive):
    """$y = f + \\text{scale} \\cdot t$, for Student's $t$ with `df` degrees of freedom.

    Its heavy tails keep outliers from dragging the fit. The variance is infinite for `df <= 2`.

    >>> print(f"{kj.StudentT(0.5, df=1.0).log_density(1.0, 0.5):.4f}")
    -1.1447
    """

    scale: Parameter = positive(default=0.3, max_ndim=0)
    df: Parameter = positive(default=4.0, max_ndim=0)

    def log_density(self, y: Array, f: Array) -> Array:
        return jax.scipy.stats.t.logpdf(y, self.df, f, self.scale)

    def log_predictive_density(self, y: Array, mean: Array, variance: Array) -> Array:
        # Nodes in f would miss a narrow likelihood. As a scale mixture of normals it is smooth:
        # the trapezoid rule runs over the logarithm of the precision, which is gamma distributed.
        half = self.df / 2
        u = jnp.sinh(jnp.linspace(-4.0, 2.2, 96))[:, None] / jnp.sqrt(jnp.maximum(half, 1))
        weights = half * (u - jnp.expm1(u)) + jnp.log(jnp.cosh(jnp.linspace(-4, 2.2, 96)))[:, None]
        terms = _log_normal(y - mean, variance + self.scale**2 * jnp.exp(-u))
        return logsumexp(terms + jax.nn.log_softmax(weights, axis=0), axis=0)

    def moments(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        excess = jnp.where(self.df > 2, self.df - 2, 1)
        return mean, variance + jnp.where(self.df > 2, self.scale**2 * self.df / excess, jnp.inf)

    def scaled_to(self, variance: Array) -> Self:
        return self.retune(scale=0.3 * jnp.sqrt(variance))


class Poisson(Likelihood):
    """Counts with rate $e^f$.

    >>> print(f"{kj.Poisson().log_density(2.0, 0.0):.4f}")
    -1.6931
    """

    def log_density(self, y: Array, f: Array) -> Array:
        return y * f - jnp.exp(f) - gammaln(y + 1)

    def expected_log_density(self, y: Array, mean: Array, variance: Array) -> Array:
        return y * mean - jnp.exp(mean + variance / 2) - gammaln(y + 1)

    def log_predictive_density(self, y: Array, mean: Array, variance: Array) -> Array:
        # A large count pins f down, so the nodes go where the integrand is: about its mode.
        variance = jnp.maximum(variance, jnp.finfo(mean.dtype).eps)

        def newton(_: int, f: Array) -> Array:
            return f + (y - jnp.exp(f) - (f - mean) / variance) / (jnp.exp(f) + 1 / variance)

        mode = jax.lax.fori_loop(0, 30, newton, jnp.maximum(mean, jnp.log(y + 0.5)))
        mode, width = jax.lax.stop_gradient((mode, 1 / (jnp.exp(mode) + 1 / variance)))
        offsets, weights = self._nodes(jnp.zeros_like(mode), width)
        ratio = _log_normal(mode - mean + offsets, variance) - _log_normal(offsets, width)
        return logsumexp(self.log_density(y, mode + offsets) + ratio, axis=0, b=weights[:, None])

    def moments(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        rate = jnp.exp(mean + variance / 2)
        return rate, rate + jnp.expm1(variance) * rate**2

    def support(self, y: Array) -> tuple[Array, str]:
        return (y >= 0) & (y == jnp.round(y)), "counts: whole numbers from 0"

    def latent_scale(self, y: Array, weights: Array) -> tuple[Array, Array]:
        return jnp.log(weighted_mean(y, weights) + 0.01), jnp.ones((), float_dtype())


class Categorical(Likelihood):
    """One over labels of any type. `log_density` sees their positions in `classes`.

    Attributes:
        classes: the labels, in sorted order. Without them, `y` holds the positions themselves.
    """

    classes: tuple[Any, ...] | None = static(None, kw_only=True)
    n_classes: eqx.AbstractVar[int]  # pyright: ignore

    def validate(self) -> None:
        check_count(self.n_classes, "n_classes", 2)
        object.__setattr__(self, "classes", classes := as_classes(self.classes))
        if classes is not None and len(classes) != self.n_classes:
            raise ValueError(
                f"This {type(self).__name__} likelihood has {self.n_classes} classes, but there "
                f"are {len(classes)} labels, {reprlib.repr(classes)}. Use "
                f"kj.Softmax({len(classes)})."
            )

    def as_targets(self, y: Any, rows: Rows) -> Array:
        if self.classes is not None:
            index = as_labels(y, rows, rows.mask, self.classes).index
            targets = jnp.where(index < 0, jnp.nan, index).astype(float_dtype())
            return targets if rows.mask is None else jnp.where(rows.mask, targets, 0)
        try:
            return super().as_targets(y, rows)
        except (TypeError, ValueError) as error:
            # A minibatch may lack a class, so the labels are never inferred here.
            error.add_note(
                "For other labels, pass classes= to the likelihood, or call "
                "model.initialized(X, y) on all the rows first."
            )
            raise

    def labelled_by(self, y: Any, rows: Rows) -> Self:
        if self.classes is not None or is_traced((y, rows.mask)):
            return self
        try:
            with jax.ensure_compile_time_eval():
                is_signed = np.any(on_host(super().as_targets(y, rows)) < 0)
        except TypeError, ValueError, NumericalError:
            return self.replace(classes=as_labels(y, rows, rows.mask, None).classes)
        if self.n_classes == 2 and on_host(y).dtype == bool:
            return self.replace(classes=(False, True))
        return self.replace(classes=(-1, 1)) if is_signed else self


class Bernoulli(Categorical):
    """Two classes, of which the later has probability $\\Phi(f)$: the probit link.

    The labels are 0 and 1, -1 and 1, or any two: `condition` and `tune` infer them, and under a
    transform they are passed as `classes=`.

    >>> print(f"{jnp.exp(kj.Bernoulli().log_density(1.0, 1.0)):.4f}")
    0.8413
    """

    n_classes: int = eqx.field(default=2, static=True, init=False, repr=False)

    def log_density(self, y: Array, f: Array) -> Array:
        return log_ndtr(jnp.where(y > 0, f, -f))

    def log_predictive_density(self, y: Array, mean: Array, variance: Array) -> Array:
        return self.log_density(y, mean / jnp.sqrt(1 + variance))

    def probabilities(self, mean: Array, variance: Array) -> Array:
        margin = mean / jnp.sqrt(1 + variance)
        return ndtr(jnp.stack([-margin, margin], axis=1))

    def moments(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        no, yes = self.probabilities(mean, variance).T
        return yes, yes * no

    def support(self, y: Array) -> tuple[Array, str]:
        return (y == 1) | (y == jnp.where(jnp.any(y < 0), -1, 0)), "0 and 1, or -1 and 1"


class Softmax(Categorical):
    """Classes with one latent function each, and $p(y = c) \\propto e^{f_c}$.

    The labels are indices from 0, or of any type as for `Bernoulli`. Means and variances are
    `(n, n_classes)`. Expectations are over 128 or more fixed quasi-random nodes, and need no key.

    >>> print(f"{jnp.exp(kj.Softmax(4).log_density(jnp.ones(1), jnp.zeros((1, 4))))[0]:.2f}")
    0.25
    """

    n_classes: int  # pyright: ignore

    @property
    def latent_shape(self) -> tuple[int, ...]:
        return (self.n_classes,)

    def log_density(self, y: Array, f: Array) -> Array:
        is_own = y[:, None] == jnp.arange(self.n_classes)
        return jnp.sum(jnp.where(is_own, f, 0), axis=-1) - logsumexp(f, axis=-1)

    def probabilities(self, mean: Array, variance: Array) -> Array:
        return self._expect(jax.nn.softmax, mean, variance)

    def moments(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        p = self.probabilities(mean, variance)
        return p, p * (1 - p)

    def support(self, y: Array) -> tuple[Array, str]:
        is_class = (y >= 0) & (y < self.n_classes) & (y == jnp.round(y))
        return is_class, f"class indices from 0 to {self.n_classes - 1}"
