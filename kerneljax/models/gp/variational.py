"""The stochastic variational GP of Hensman et al., for any likelihood and for minibatches."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import float_dtype, is_single, is_traced, or_ones, safe_divide, take
from kerneljax.core.failure import Info, Status
from kerneljax.core.fields import static
from kerneljax.core.inputs import Rows, as_rows, check_count, check_tolerance
from kerneljax.features.landmarks import landmark_root
from kerneljax.kernels.admission import admit
from kerneljax.kernels.base import DataScale
from kerneljax.linalg.gram import stream
from kerneljax.linalg.products import dot
from kerneljax.linalg.roots import Root, triangular_dot
from kerneljax.models.classifier import largest
from kerneljax.models.expansion import KernelExpansion
from kerneljax.models.gp.inducing import InducingModel, in_data_units, is_unharmed_by_jitter
from kerneljax.models.gp.mean import captured, mean_at
from kerneljax.models.gp.natural import MEAN, ROOT, Belief, natural_gradients, optimum
from kerneljax.models.gp.posteriors import InducingPosterior, marginal_variances
from kerneljax.models.labels import decode
from kerneljax.models.likelihoods import Categorical, Gaussian, Likelihood, Softmax
from kerneljax.optimize.tune import SearchSpace


class VariationalPosterior(InducingPosterior):
    """What `VariationalGP.condition` returns. `predict` is the mean of the latent function.

    With `Softmax`, means and variances are `(m, n_classes)` and covariances `(n_classes, m, m)`.

    >>> gp = kj.VariationalGP(4.0 * kj.RBF(2.0), inducing=4, likelihood=kj.Bernoulli())
    >>> post = gp.condition([-3, -2, 2, 3], ["low", "low", "up", "up"])
    >>> print(f"{post.predict_proba([3])[0, 1]:.1f}", post.predict_class([-3, 3]))
    0.9 ['low' 'up']
    """

    likelihood: Likelihood  # pyright: ignore

    def mean_and_variance(self, X: Any, *, include_noise: bool = False) -> tuple[Array, Array]:
        """Those of the latent function, or with `include_noise` those of a new target."""
        latent = super().mean_and_variance(X)
        return _apply(self.likelihood, "moments", *latent) if include_noise else latent

    def predict_proba(self, X: Any) -> Array:
        """The probability of each class, `(m, n_classes)`."""
        return _apply(self.likelihood, "probabilities", *self.mean_and_variance(X))

    @property
    def classes(self) -> tuple[Any, ...]:
        """The labels, in the order of the columns of `predict_proba`."""
        if not isinstance(likelihood := self.likelihood, Categorical):
            raise AttributeError(f"A {type(likelihood).__name__} likelihood has no classes.")
        return likelihood.classes or tuple(range(likelihood.n_classes))

    def predict_index(self, X: Any) -> Array:
        """The position in `classes` of the likeliest, or -1 after a failed fit. Traceable."""
        return largest(self.predict_proba(X))

    def predict_class(self, X: Any) -> np.ndarray:
        """The likeliest label."""
        return decode(self.predict_index(X), self.classes)

    def log_predictive_density(self, X: Any, y: Any) -> Array:
        """$\\log p(y_i \\mid \\text{data})$ for each new row, `(m,)`."""
        y = self.likelihood.as_targets(y, as_rows(X))
        return _apply(self.likelihood, "log_predictive_density", y, *self.mean_and_variance(X))


@jax.jit(static_argnums=1)
def _apply(likelihood: Likelihood, method: str, *arguments: Array) -> Any:
    return getattr(likelihood, method)(*arguments)


class VariationalGP(InducingModel):
    """A GP with any likelihood, through a Gaussian $q$ over its values $u$ at m inducing points.

    The ELBO is $\\sum_i E_q \\log p(y_i \\mid f_i) - KL(q \\| p)$, in O(b m^2 + m^3) for b rows.
    $q$ is whitened: $L^{-1} u \\sim N(\\text{variational\\_mean}, R R^T)$ with $L L^T = K_{zz}$ and
    $R$ = `variational_root`. It starts as the prior, and trains along with the rest. `y` is `(n,)`.

    Attributes:
        inducing: the points, which train unless `fixed`; or their number, to have them chosen from
            the data by `inducing_points`.
        likelihood: `Gaussian`, `Bernoulli`, `Softmax`, `Poisson`, `StudentT`, or your own.
        mean: a number, or a function of one point.
        batch_size: the rows that `loss` draws with its key; by default it uses all.

    >>> gp = kj.VariationalGP(kj.RBF(), inducing=[0, 1, 2], likelihood=kj.Gaussian(0.25))
    >>> print(f"{gp.with_best_q([0, 1, 2], [0, 1, 0]).elbo([0, 1, 2], [0, 1, 0]):.4f}")
    -3.5046
    """

    likelihood: Likelihood = eqx.field(default_factory=Gaussian)
    mean: Any = 0.0
    batch_size: int | None = static(None)
    variational_mean: Array = eqx.field(default=None, kw_only=True)
    variational_root: Array = eqx.field(default=None, kw_only=True)

    def validate(self) -> None:
        super().validate()
        if not isinstance(self.likelihood, Likelihood):
            raise TypeError(
                f"likelihood must be one such as kj.Bernoulli(), not {self.likelihood!r}."
            )
        if self.batch_size is not None:
            check_count(self.batch_size, "batch_size")
        if self.inducing is None:
            return
        t, m = (*self.likelihood.latent_shape, 1)[0], self.n_inducing
        for name, shape in ((MEAN, (t, m)), (ROOT, (t, m, m))):
            if getattr(self, name) is None:
                prior = np.broadcast_to(np.eye(m) if name == ROOT else 0.0, shape)
                object.__setattr__(self, name, jnp.asarray(prior, float_dtype()))
            elif getattr(self, name).shape != shape:
                raise ValueError(
                    f"{name} has shape {getattr(self, name).shape}, but {m} inducing points and "
                    f"this likelihood need {shape}. Pass None to start from the prior."
                )

    @property
    def is_random(self) -> bool:
        return self.batch_size is not None

    @property
    def default_optimizer(self) -> optax.GradientTransformation | None:
        """What `tune` uses for minibatches: natural gradients, and Adam for the rest."""
        if self.batch_size is None:
            return None
        is_free = not self.is_fixed(MEAN) and not self.is_fixed(ROOT)
        return natural_gradients() if is_free else optax.adam(0.02)

    def elbo(
        self, X: Any, y: Any, *, n_total: Any = None, mask: Any = None, return_info: bool = False
    ) -> Any:
        """The bound at the present $q$. For a minibatch, pass the whole data's size `n_total`."""
        if n_total is not None and not is_traced(n_total):
            check_count(np.asarray(n_total).item(), "n_total")
        value, info = _elbo(*self._checked(as_rows(X, mask=mask), y), n_total)
        return info.deliver_number(value, return_info)

    def loss(
        self, X: Any, y: Any, *, mask: Any = None, key: Any = None, return_info: bool = False
    ) -> Any:
        """The negative ELBO; with a `batch_size`, an unbiased estimate from rows drawn by `key`."""
        rows = as_rows(X, mask=mask)
        if self.batch_size is None or self.batch_size >= rows.n:
            value, info = _elbo(*self._checked(rows, y), None)
        elif key is None:
            raise ValueError("With a batch_size, the rows are random: pass key=jax.random.key(0).")
        else:
            value, info = _batch_elbo(*self._checked(rows, y), key)
        return info.deliver_number(-value, return_info)

    def condition(
        self,
        X: Any,
        y: Any,
        *,
        mask: Any = None,
        key: Any = None,
        tol: float | None = None,
        max_steps: int = 1000,
    ) -> VariationalPosterior:
        """The posterior at the best $q$, by natural gradient steps over all the rows.

        It is differentiated implicitly. `key` draws the inducing points, if need be.

        Args:
            tol: on the length of the natural gradient, which is about the error of $q$ in its own
                standard deviations. By default 1e-2 in float32 and 1e-5 in float64.
        """
        rows = as_rows(X, mask=mask)
        gp, info = self._solved(rows, y, key, tol, max_steps)
        return gp._posterior(info, rows.columns)

    def with_best_q(
        self,
        X: Any,
        y: Any,
        *,
        mask: Any = None,
        key: Any = None,
        tol: float | None = None,
        max_steps: int = 1000,
    ) -> "VariationalGP":
        """The model with the $q$ that `condition` finds, and nothing else changed."""
        return self._solved(as_rows(X, mask=mask), y, key, tol, max_steps)[0]

    def posterior(self) -> VariationalPosterior:
        """The posterior at the present $q$, as after training on minibatches. It reads no data."""
        self._check_placed()
        return self._posterior(None, self.columns)

    def search_space(self, X: Any, y: Any, *, mask: Any = None) -> SearchSpace:
        """How `tune` searches."""
        rows = as_rows(X, mask=mask)
        self._check_placed()
        return _VariationalSpace(rows, self.likelihood.as_targets(y, rows))

    @property
    def _q(self) -> Belief:
        return Belief(self.variational_mean, jnp.tril(self.variational_root))

    def _initialized(self, rows: Rows, y: Any, key: Array | None) -> Self:
        gp = self._placed(rows, key)
        return gp if y is None else gp.replace(likelihood=gp.likelihood.labelled_by(y, rows))

    def _check_placed(self) -> None:
        if self.inducing is None:
            raise ValueError(
                "The inducing points are not chosen yet. Call model.initialized(X) first, or pass "
                "the points as inducing."
            )

    def _checked(self, rows: Rows, y: Any) -> tuple["VariationalGP", PyTree, Array, Array | None]:
        self._check_placed()
        gp, y = self._admitted(rows), self.likelihood.as_targets(y, rows)
        if getattr(gp.likelihood, "classes", None):  # so that all labels share compiled code
            gp = gp.replace(likelihood=gp.likelihood.replace(classes=None))
        return gp, rows.values, y, rows.mask

    def _solved(
        self, rows: Rows, y: Any, key: Any, tol: float | None, max_steps: int
    ) -> tuple["VariationalGP", Info]:
        check_tolerance(tol, "tol")
        tol, gp = tol or (1e-2 if is_single() else 1e-5), self._initialized(rows, y, key)
        q, info = _best_q(*gp._checked(rows, y), tol, check_count(max_steps, "max_steps"))
        info.deliver(q)
        return gp.replace(variational_mean=q.mean, variational_root=q.root), info

    def _posterior(self, info: Info | None, columns: Any) -> VariationalPosterior:
        rows = Rows("inducing", self.inducing, None, None, None)
        gp = self.replace(kernel=admit(self.kernel, rows), mean=captured(self.mean, rows.values))
        post = _posterior(gp, info)
        post = post.replace(expansion=post.expansion.replace(columns=columns or self.columns))
        return post.info.deliver(post)


def _prior(gp: VariationalGP) -> Root:
    return landmark_root(gp.kernel, gp.kernel.points(gp.inducing))


def _objective(
    gp: VariationalGP, prior: Root, rows: tuple, n_total: Any = None
) -> Callable[[Belief], Array]:
    """The negative ELBO as a function of `q`."""
    kernel, Z, shape = gp.kernel, gp.kernel.points(gp.inducing), gp.likelihood.latent_shape
    whiten = prior.whitening()

    def loss(q: Belief) -> Array:
        def add(block: tuple, counts: Array) -> tuple[Array, Array]:
            X, y, mask = block
            points, counts = kernel.points(X), counts if mask is None else counts * mask
            A = whiten(kernel.strict_tile(Z, points))
            mean = mean_at(gp.mean, X, shape) + dot(q.mean, A).T.reshape(len(y), *shape)
            spread = jax.vmap(lambda R: triangular_dot(R.T, A, lower=False))(q.root)
            variance = marginal_variances(kernel.diagonal(points), A, spread).reshape(mean.shape)
            terms = gp.likelihood.expected_log_density(y, mean, variance)
            # Some likelihoods only compare y, which would hide the NaN of an impossible one.
            return jnp.sum(counts * (terms + 0 * y)), jnp.sum(counts)

        total, count = stream(add, rows)
        return q.divergence() - (total if n_total is None else total * safe_divide(n_total, count))

    return loss


@jax.jit
def _elbo(
    gp: VariationalGP, X: PyTree, y: Array, mask: Array | None, n_total: Any
) -> tuple[Array, Info]:
    prior = _prior(gp)
    value = -_objective(gp, prior, (X, y, mask), n_total)(gp._q)
    info = prior.info.require(jnp.isfinite(value), Status.NOT_FINITE)
    return info.guard(value), info


@jax.jit
def _batch_elbo(
    gp: VariationalGP, X: PyTree, y: Array, mask: Array | None, key: Array
) -> tuple[Array, Info]:
    total = len(y) if mask is None else jnp.sum(mask)
    index = jax.random.randint(key, (gp.batch_size or 1,), 0, total, "int32")
    if mask is not None:
        index = jnp.minimum(jnp.searchsorted(jnp.cumsum(mask), index + 1), len(y) - 1)
    return _elbo(gp, *take((X, y), index), None, total)


@jax.jit(static_argnums=(4, 5))
def _best_q(
    gp: VariationalGP, X: PyTree, y: Array, mask: Array | None, tol: float, max_steps: int
) -> tuple[Belief, Info]:
    def tidy(means: Array) -> Array:
        # Softmax ignores what the classes share, so natural steps are slow to remove it.
        return means - means.mean(axis=0) if isinstance(gp.likelihood, Softmax) else means

    prior = _prior(gp)
    arguments = gp, prior, (X, y, mask)
    losses = _objective(*arguments), _objective(*jax.lax.stop_gradient(arguments))
    q, info = optimum(*losses, gp._q, tidy, tol, max_steps)
    report = info.replace(code=prior.info.code, jitter=prior.info.jitter)
    if is_single() and isinstance(gp.likelihood, Gaussian):
        weights, root = dot(q.mean, prior.inverse).T, dot(prior.inverse.T, q.root[0])
        noise = gp.likelihood.noise_variance
        is_unharmed = is_unharmed_by_jitter(gp, prior, weights, root, noise, (X, y, mask))
        report = report.require(is_unharmed, Status.CROWDED)
    if isinstance(gp.likelihood, Categorical):  # jitter is noise on latent values of about 1
        report = report.require(prior.shift <= 1, Status.UNRESOLVED)
    info = report.also(info)
    return info.guard(q), info


@jax.jit
def _posterior(gp: VariationalGP, info: Info | None) -> VariationalPosterior:
    prior, (mean, root) = _prior(gp), gp._q
    info = prior.info if info is None else info
    weights = dot(mean, prior.inverse).T.reshape(gp.n_inducing, *gp.likelihood.latent_shape)
    weights, root = info.guard((weights, root))
    expansion = KernelExpansion(gp.kernel, gp.inducing, weights, info=info)
    noise = gp.likelihood.noise_variance if isinstance(gp.likelihood, Gaussian) else None
    return VariationalPosterior(
        expansion, gp.mean, noise, prior.inverse, root, prior.shift, gp.likelihood
    )


class _VariationalSpace(SearchSpace):
    """Measures the inducing points and a numeric mean in the data's own units."""

    def __init__(self, rows: Rows, y: Array) -> None:
        self.rows, self.y = rows, y
        self.weights = or_ones(rows.weights, rows.n)

    def _latent_scale(self, gp: VariationalGP) -> tuple[Array, Array]:
        return jax.lax.stop_gradient(gp.likelihood.latent_scale(self.y, self.weights))

    def scaled(self, model: VariationalGP, reach: Array, keep_noise: Array) -> VariationalGP:
        centre, variance = self._latent_scale(model)
        kernel = model.kernel.scaled_to(DataScale(self.rows.values, self.weights, variance, reach))
        model = model.replace(kernel=kernel).retune(likelihood=model.likelihood.scaled_to(variance))
        return model if callable(model.mean) else model.retune(mean=centre + 0 * model.mean)

    def encode(self, model: VariationalGP) -> VariationalGP:
        centre, variance = self._latent_scale(model)
        if not callable(model.mean):
            model = model.retune(mean=(model.mean - centre) / jnp.sqrt(variance))
        return in_data_units(model, self.rows.values, self.weights, back=False)

    def decode(self, model: VariationalGP) -> VariationalGP:
        centre, variance = self._latent_scale(model)
        if not callable(model.mean):
            model = model.retune(mean=centre + jnp.sqrt(variance) * model.mean)
        return in_data_units(model, self.rows.values, self.weights, back=True)

    def check(self, model: VariationalGP) -> None:
        if self.rows.rounding is not None:
            admit(model.kernel, self.rows)
