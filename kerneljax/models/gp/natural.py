"""Natural gradients for a Gaussian `N(mean, root root^T)`, with `root` lower triangular."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array

from kerneljax.core.arrays import epsilon
from kerneljax.core.failure import Info, Status
from kerneljax.linalg import cg
from kerneljax.linalg.jitter import least_jitter
from kerneljax.linalg.products import dot
from kerneljax.linalg.roots import factor_and_inverse

MEAN, ROOT = "variational_mean", "variational_root"


class Belief(NamedTuple):
    """t independent Gaussians: means `(t, m)` and roots `(t, m, m)`. Or a gradient in them."""

    mean: Array
    root: Array

    def divergence(self) -> Array:
        """The KL divergence from the standard normal."""
        squares = jnp.diagonal(self.root, axis1=1, axis2=2) ** 2
        below = jnp.sum(jnp.tril(self.root, -1) ** 2)
        return (jnp.sum(self.mean**2 + squares - 1 - jnp.log(squares)) + below) / 2

    def local(self, gradient: "Belief") -> "Belief":
        """`gradient` in the coordinates of `moved`, where the Fisher information is about I."""
        slope = jnp.tril(dot(self.root.mT, jnp.tril(gradient.root)))
        return Belief(dot(gradient.mean[:, None], self.root)[:, 0], slope)

    def moved(self, step: "Belief") -> "Belief":
        shift = dot(self.root, step.mean[:, :, None])[:, :, 0]
        return Belief(self.mean + shift, self.root + dot(self.root, jnp.tril(step.root)))


def natural_step(q: Belief, gradient: Belief, rate: Any) -> Belief:
    """Move the natural parameters down the gradient of a loss in the mean parameters.

    The precision becomes `R^-T (I + rate G) R^-1`, with `G = 2 R^T (dloss / dS) R`. Should that be
    indefinite, as a heavy-tailed likelihood can make it, `(rate G)^2 / 2` is added.
    """

    def one(arguments: tuple[Belief, Array, Array]) -> Belief:
        (mean, root), mean_gradient, slope = arguments
        G, eye = rate * (slope + jnp.tril(slope, -1).T), jnp.eye(len(slope))

        def attempt(share: Array) -> tuple[Array, Array]:
            M = eye + lax.cond(share > 0, lambda: G + share * dot(G, G), lambda: G)
            # Factorising in reverse order leaves the new root lower triangular.
            W = factor_and_inverse(M[::-1, ::-1])[1]
            return W[::-1, ::-1].T, jnp.max(jnp.sum(W * W, axis=0)) < 100

        root = dot(root, least_jitter(attempt, (0.0, 0.5))[1])
        return Belief(mean - rate * dot(root, dot(mean_gradient, root)), root)

    q = lax.stop_gradient(q._replace(root=jnp.tril(q.root)))
    gradient = lax.stop_gradient(gradient)
    return lax.map(one, (q, gradient.mean, q.local(gradient).root))


def natural_gradients(
    step_size: Any = 0.1, optimizer: optax.GradientTransformation | None = None
) -> optax.GradientTransformation:
    """An optax optimiser for a `VariationalGP`, as `unconstrain` or `tune` present it.

    The variational distribution takes natural gradient steps, at O(m^3) each. With a Gaussian
    likelihood and all the rows, one step of size 1 is optimal. The loss must be the negative ELBO
    of all the data, not its mean over rows.

    Args:
        step_size: between 0 and 1, or an optax schedule.
        optimizer: for all other parameters; by default Adam at 0.02.

    >>> X, y = [0, 1, 2], [0, 1, 0]
    >>> theta, rebuild = kj.unconstrain(kj.VariationalGP(kj.RBF(), X, kj.Gaussian(0.25)))
    >>> import optax
    >>> optimizer = kj.natural_gradients(1.0, optax.set_to_zero())
    >>> gradient = jax.grad(lambda theta: rebuild(theta).loss(X, y))(theta)
    >>> updates, _ = optimizer.update(gradient, optimizer.init(theta), theta)
    >>> print(f"{rebuild(optax.apply_updates(theta, updates)).elbo(X, y):.4f}")
    -3.5046
    """
    if isinstance(step_size, int | float) and not 0 < step_size <= 1:
        raise ValueError(f"step_size must be above 0 and at most 1, but is {step_size}.")
    others = optax.with_extra_args_support(optax.adam(0.02) if optimizer is None else optimizer)

    def pairs(theta: Any) -> list[tuple[str, str]]:
        names = theta if isinstance(theta, dict) else {}
        found = [(name, name.removesuffix(MEAN) + ROOT) for name in names if name.endswith(MEAN)]
        if not found or any(root not in names for _, root in found):
            raise ValueError(
                "natural_gradients needs the parameters of a VariationalGP, as kj.unconstrain "
                f"gives them, with {MEAN} and {ROOT} not fixed."
            )
        return found

    def rest(theta: Any) -> dict[str, Array]:
        own = {name for pair in pairs(theta) for name in pair}
        return {name: value for name, value in theta.items() if name not in own}

    def init(theta: Any) -> Any:
        return jnp.zeros((), int), others.init(rest(theta))

    def update(gradient: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        count, inner_state = state
        updates, inner_state = others.update(rest(gradient), inner_state, rest(params), **extra)
        rate, updates = step_size(count) if callable(step_size) else step_size, dict(updates)  # pyright: ignore
        for names in pairs(params):
            q, slope = (Belief(*(tree[name] for name in names)) for tree in (params, gradient))
            new = natural_step(q, slope, rate)
            updates |= {name: b - a for name, a, b in zip(names, q, new, strict=True)}
        return updates, (count + 1, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)  # pyright: ignore


class _Search(NamedTuple):
    q: Belief
    loss: Array
    gradient: Belief
    distance: Array  # the length of the natural gradient: about that to the optimum, in deviations
    velocity: Array
    streak: Array
    rate: Array
    steps: Array


def optimum(
    loss: Callable[[Belief], Array],
    constant_loss: Callable[[Belief], Array],
    start: Belief,
    tidy: Callable[[Array], Array],
    tol: float,
    max_steps: int,
) -> tuple[Belief, Info]:
    """The minimiser of `loss`, differentiable in what it closes over.

    `constant_loss` is the same without gradients, and `tidy` a map of the means that cannot
    raise it. A step that does not help is halved; the mean has momentum while steps do.
    """

    def advance(s: _Search) -> _Search:
        # The first pass only evaluates the start.
        q = natural_step(s.q, s.gradient, s.rate)
        q = q._replace(
            mean=tidy(q.mean + jnp.maximum(s.streak - 3, 0) / (s.streak + 1) * s.velocity)
        )
        value, gradient = jax.value_and_grad(constant_loss)(q)
        distance = jnp.sqrt(sum(jnp.sum(part**2) for part in q.local(gradient)))
        rounding = _rounding(value)
        is_level = (value <= s.loss + rounding) & (distance < s.distance)
        helps = ((value < s.loss - rounding) | is_level) & jnp.isfinite(distance)
        rate = jnp.minimum(1.2 * s.rate, 1)
        taken = _Search(
            q, value, gradient, distance, q.mean - s.q.mean, s.streak + 1, rate, s.steps
        )
        rate = s.rate * jnp.where(s.streak > 3, 0.8, jnp.where(value < s.loss + 1e3, 0.5, 0.1))
        refused = s._replace(streak=0 * s.streak, rate=rate)
        new = jax.tree.map(lambda a, b: jnp.where(helps, a, b), taken, refused)
        return new._replace(steps=s.steps + 1)

    def goes_on(s: _Search) -> Array:
        is_stuck = (s.rate < 1e-2 / (1 + s.distance) ** 2) | ((s.steps == 0) & ~(s.loss < jnp.inf))
        return (s.distance > tol) & (s.steps < max_steps) & ~(is_stuck & (s.steps >= 0))

    start = lax.stop_gradient(start)
    zero, one = jax.tree.map(jnp.zeros_like, start), jnp.ones((), start.mean.dtype)
    first = _Search(start, one * jnp.inf, zero, one * jnp.inf, zero.mean, 0 * one, one, -one)
    s = lax.while_loop(goes_on, advance, first)
    # Where the loss could fall by no more than its own rounding, nothing better can be found.
    is_done = (s.distance <= tol) | ((s.steps < max_steps) & (s.distance**2 < _rounding(s.loss)))
    info = (
        Info.of(s.steps, residual=s.distance)
        .require(jnp.isfinite(s.loss), Status.NOT_FINITE)
        .require(is_done | (s.steps < max_steps), Status.OUT_OF_STEPS)
        .require(is_done, Status.STALLED)
    )
    return _with_derivative(loss, s.q, tol, max_steps), info


def _rounding(loss: Array) -> Array:
    return 30 * epsilon() * (jnp.abs(loss) + 1)


def _with_derivative(loss: Callable[[Belief], Array], q: Belief, tol: float, steps: int) -> Belief:
    """The gradient stays zero at the optimum, so its change is a solve with the Hessian."""
    t, m = q.mean.shape

    def unpack(v: Array) -> Belief:
        return Belief(v[: t * m].reshape(t, m), v[t * m :].reshape(t, m, m))

    def slope(v: Array) -> Array:
        # The upper triangles do nothing, and are held at zero.
        upper = lambda v: jnp.sum(jnp.triu(unpack(v).root, 1) ** 2) / 2  # noqa: E731
        return jax.grad(lambda v: loss(q.moved(unpack(v))) + upper(v))(v)

    def solve(hessian: Callable[[Array], Array], b: Array) -> Array:
        iteration = cg.Iteration(min(tol, cg.default_tolerance(None)), steps)
        state = iteration.solve(lambda v: hessian(v[:, 0])[:, None], b[:, None])
        return state.info.guard(state.solution[:, 0])

    zero = jnp.zeros(t * m * (m + 1), q.mean.dtype)
    return q.moved(unpack(cg.as_root(slope, zero, solve)))
