"""Minimising a model's own loss, from starts that suit the data."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from kerneljax.core.arrays import USE_X64, epsilon, is_single, is_traced, take
from kerneljax.core.failure import ConvergenceWarning, Status
from kerneljax.core.inputs import check_count
from kerneljax.core.mesh import on_any_mesh
from kerneljax.core.parameters import unconstrain
from kerneljax.core.programs import Traced, trace
from kerneljax.optimize.descent import Descent, Run, Theta
from kerneljax.optimize.minimize import Result, conclude

# The scaled starts: a lengthscale, as a fraction of the inputs' spread, with a noise that is scaled
# to the data too or is kept as given.
_REACHES = (1.0, 1 / 4, 1 / 16, 1 / 64) * 2
_KEEPS_NOISE = (False,) * 4 + (True,) * 4


class SearchSpace:
    """How `tune` should search for a model. This default takes the model as it is.

    A model that knows better has a method `search_space(X, y, **data)` that returns a subclass.
    """

    # Otherwise a minimum may lie on a kink, where a search stalls with a gradient that is not zero.
    is_smooth = True
    # A model with no noise to keep needs only the first half of the scaled starts.
    n_starts = len(_REACHES)

    def scaled(self, model: Any, reach: Array, keep_noise: Array) -> Any | None:
        """The model with values that suit the data."""
        return None

    def encode(self, model: Any) -> Any:
        """A model of the same structure, whose values are better ones to search over."""
        return model

    def decode(self, model: Any) -> Any:
        """The inverse of `encode`."""
        return model

    def for_search(self, model: Any) -> Any:
        """The decoded model as the search evaluates it."""
        return model

    def floor(self, model: Any) -> Array | None:
        """For an encoded model, the relative floor on its noise if it is there, and else zero."""
        return None

    def check(self, model: Any) -> None:
        """Raise if the inputs, as cast, are not good enough for this concrete model."""


@on_any_mesh
def tune(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    restarts: int = 0,
    loss: Callable[..., Any] | None = None,
    optimizer: Any = None,
    max_steps: int = 1000,
    tol: float | None = None,
    key: Array | None = None,
    **data: Any,
) -> Result:
    """Minimise `model.loss(X, y)` over the hyperparameters that are not fixed.

    It descends from the values given and from values scaled to the data, and returns the better.

    Args:
        restarts: further descents, from random points around those two. Needs `key`.
        loss: another objective, called as `loss(model, X, y, **data)`.
        optimizer, max_steps, tol: as for `minimize`.
        key: for restarts, and for a loss that is random.
        **data: passed on to the loss, such as `mask=` or `sample_weight=`.

    >>> x = np.linspace(0, 60_000, 50)
    >>> y = 1e6 + 100 * np.sin(x / 5000) + np.random.default_rng(0).normal(0, 10, 50)
    >>> gp = kj.tune(kj.GP(1.0 * kj.RBF()), x, y).params
    >>> bool(np.abs(gp.condition(x, y).predict(x) - y).max() < 30)
    True
    """
    if check_count(restarts, "restarts", 0) and key is None:
        raise ValueError("Random restarts need a key: pass key=jax.random.key(0).")
    if loss is None and not hasattr(model, "loss"):
        raise TypeError(f"tune needs a model, such as kj.GP(kernel), but got {model!r}.")
    if hasattr(model, "initialized"):  # a model whose shapes depend on the data
        model = model.initialized(X, y, mask=data.get("mask"))
    # A model's own optimiser runs on minibatches, and is meant to use all its steps.
    budgeted = optimizer is None and getattr(model, "default_optimizer", None) is not None
    optimizer = model.default_optimizer if budgeted else optimizer
    space = model.search_space(X, y, **data) if hasattr(model, "search_space") else SearchSpace()
    theta, rebuild = unconstrain(model)
    is_random = getattr(model, "is_random", False) if loss is None else _takes_key(loss)

    def evaluate(model: Any, key: Array | None) -> Any:
        keywords = data if key is None else {**data, "key": key}
        return (loss or type(model).loss)(model, X, y, **keywords)

    def decode(theta: Theta) -> Any:
        return space.decode(rebuild(theta))

    def find_starts() -> tuple[Theta, Theta | None]:
        def scaled(reach: Array, keep_noise: Array) -> Theta | None:
            start = space.scaled(rebuild(theta), reach, keep_noise)
            return None if start is None else unconstrain(space.encode(start))[0]

        # Not vmap: a batched LAPACK call deadlocks if virtual CPU devices hold all the threads.
        choices = [jnp.array(values[: space.n_starts]) for values in (_REACHES, _KEEPS_NOISE)]
        starts = jax.lax.map(lambda x: scaled(*x), choices)
        return unconstrain(space.encode(rebuild(theta)))[0], starts

    loss_key = key if is_random else None
    descent = Descent(
        lambda theta, key: evaluate(space.for_search(decode(theta)), key),
        theta,
        optimizer,
        max_steps,
        tol,
        loss_key,
    )
    given, stacked = _call(trace(find_starts))
    scaled = [] if stacked is None else [_take(stacked, i) for i in range(space.n_starts)]

    def outcome(theta: Theta) -> tuple[list[Array], Array | None]:
        return rebuild.trained(decode(theta)), space.floor(rebuild(theta))

    outcomes = trace(outcome, theta)

    def model_at(theta: Theta) -> Any:
        return rebuild.with_trained(_call(outcomes, theta)[0])

    starts = [descent.begin(given)]
    if scaled:
        space.check(model_at(scaled[0]))
        starts.append(functools.reduce(_lowest, map(descent.begin, scaled)))
    for i in range(restarts):
        centre = starts[i % 2 if scaled else 0].best
        starts.append(descent.begin(_perturbed(centre, jax.random.fold_in(key, i))))  # pyright: ignore
    run = descent.finish(starts[0])
    for start in starts[1:]:
        run = _lowest(run, descent.finish(start, run))
    expected = [Status.OUT_OF_STEPS] * budgeted + [Status.STALLED] * (not space.is_smooth)
    for status in expected:
        run = run._replace(status=run.status * (run.status != status.value))

    result = conclude(descent, run, model_at, lambda: evaluate(model, loss_key), stacklevel=4)
    # If even a start that suits the data lies on the floor, the search never had room to move.
    floors = [_call(outcomes, theta)[1] for theta in (run.best, *scaled[:1])]
    floor = None if floors[0] is None else jax.lax.stop_gradient(jnp.maximum(floors[0], floors[-1]))
    result = result.replace(info=result.info.replace(floor=floor))
    space.check(result.params)
    if is_single() and floor is not None and not is_traced(result) and float(floor) > 0:
        message = (
            f"The noise has reached {float(floor):.0e} of the kernel's variance, the least that "
            f"float32 allows; the data may call for less, or for centred inputs. {USE_X64}"
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return result


def _takes_key(loss: Callable[..., Any]) -> bool:
    return "key" in inspect.signature(loss).parameters


_take = jax.jit(take)


@jax.jit
def _call(function: Traced, *args: Any) -> Any:
    return function(*args)


@jax.jit
def _lowest(first: Run, second: Run) -> Run:
    """The run of less loss. If they tie to rounding, one that converged."""

    def score(run: Run) -> Array:
        handicap = 100 * epsilon() * jnp.abs(run.loss) * (run.status > 0)
        return jnp.nan_to_num(run.loss + handicap, nan=jnp.inf)

    # A select would have to compile a kernel for every leaf.
    return jax.lax.cond(score(second) < score(first), lambda: second, lambda: first)


@jax.jit
def _perturbed(theta: Theta, key: Array) -> Theta:
    x, unravel = ravel_pytree(theta)
    return unravel(x + jax.random.normal(key, x.shape, x.dtype))
