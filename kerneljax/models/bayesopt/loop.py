"""Bayesian optimisation as a loop of `ask` and `tell`."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from kerneljax.core.arrays import float_dtype, is_traced, nan_unless, safe_divide
from kerneljax.core.failure import Info, Status
from kerneljax.core.fields import static
from kerneljax.core.inputs import as_rows, check_count
from kerneljax.core.module import Module
from kerneljax.kernels.admission import admit
from kerneljax.kernels.base import Kernel, check_kernel_type
from kerneljax.models.bayesopt import precise, proposal, surrogate
from kerneljax.models.bayesopt.acquisition import (
    Acquisition,
    LogExpectedImprovement,
    check_acquisition,
)
from kerneljax.models.gp.posterior import Posterior

_DESIGN_CANDIDATES = 32


def _state() -> Any:
    return eqx.field(default=None, kw_only=True, repr=False, metadata={"data": True})


class BayesianOptimizer(Module):
    """Minimises a costly function inside a box: `ask` for a point, evaluate it, and `tell`.

    Each `ask` refits a GP and its hyperparameters, in O(budget^3). Its arrays have a row for each
    evaluation of the `budget`, so the whole loop compiles once, and can run inside `scan` and
    `vmap`. Outside a transform, points and values are NumPy float64 and keep all their digits.

    Args:
        bounds: `(d, 2)`, a low and a high for each feature, in any units. They may be equal.
        budget: the most evaluations that will be told.
        acquisition: it sees the unit cube, and values of unit variance whose high tail is
            compressed. With `LargestVariance()` the loop learns the function everywhere instead.
        kernel: on the unit cube. Its values are the centres of their priors. By default a Matern
            5/2 with a lengthscale for each feature.
        n_initial: so many points are spread over the box first; by default `2 d + 2`, up to a
            third of the budget. So are later ones, until two values differ.

    >>> search = kj.BayesianOptimizer([(0, 10)], budget=12)
    >>> search = search.tell([1, 4, 9], [4.0, 1.0, np.nan])
    >>> x, y = search.best
    >>> print(x, y)
    [4.] 1.0
    """

    bounds: Any = eqx.field(metadata={"data": True})
    budget: int
    acquisition: Acquisition = eqx.field(default_factory=LogExpectedImprovement)
    kernel: Kernel | None = None
    n_initial: int | None = static(None)
    # These, and `bounds` too, have a last axis of terms that add up to the number: see `precise`.
    points: Array = _state()
    values: Array = _state()
    count: Array = _state()

    def __post_init__(self) -> None:
        if self.points is not None:
            return
        bounds = precise.split(proposal.as_bounds(self.bounds), "bounds")
        budget, d = check_count(self.budget, "budget"), len(bounds)
        shapes = {"points": (budget, d, precise.PARTS), "values": (budget, precise.PARTS)}
        for name, shape in (shapes | {"count": ()}).items():
            object.__setattr__(self, name, jnp.asarray(np.zeros(shape, float_dtype())))
        object.__setattr__(self, "bounds", jnp.asarray(bounds))
        if self.kernel is None:
            object.__setattr__(self, "kernel", surrogate.default_kernel(d))
        if self.n_initial is None:
            object.__setattr__(self, "n_initial", min(2 * d + 2, max(budget // 3, 2)))

    def validate(self) -> None:
        check_acquisition(self.acquisition)
        check_kernel_type(self.kernel)
        check_count(self.n_initial, "n_initial", 0)
        if self.points.shape[:2] != (self.budget, len(self.bounds)) or self.bounds.ndim != 3:
            raise ValueError("For other bounds or another budget, tell X and y to a new optimiser.")

    def ask(self, *, key: Array) -> Any:
        """The point `(d,)` to evaluate next. One key serves the whole loop.

        Until the next `tell`, other keys give other points only by chance, or by Thompson sampling.
        """
        u, info = _ask(self._admitted(), key)
        bounds = precise.join(self.bounds)
        xp: Any = jnp if is_traced((u, bounds)) else np
        (low, high), u = bounds.T, xp.asarray(info.deliver(u))
        x = low + u * (high - low)
        return xp.where((u == 1) | (x > high), high, x)

    def tell(self, x: Any, y: Any) -> Self:
        """The optimiser that also knows the value `y` at `x`, or values `(m,)` at points `(m, d)`.

        A value that is NaN or infinite marks a failed evaluation. Points may repeat.
        """
        points, values, d = precise.split(x, "x"), precise.split(y, "y"), len(self.bounds)
        shapes, m = (points.shape[:-1], values.shape[:-1]), values.size // precise.PARTS
        allowed = [(m, d), *[(d,)] * (m == 1), *[(m,)] * (d == 1), *[()] * (m == d == 1)]
        if shapes[0] not in allowed or shapes[1] not in ((), (m,), (m, 1)):
            raise ValueError(
                f"x has shape {shapes[0]} and y has shape {shapes[1]}, but bounds has {d} "
                f"features. Pass ({d},) and a number, or (m, {d}) and (m,)."
            )
        if not is_traced(points) and not np.isfinite(points).all():
            raise ValueError("x has NaN or infinity. Only y may, for a failed evaluation.")
        told = 0 if is_traced(self.count) else float(self.count)
        if told + m > self.budget:
            raise ValueError(
                f"The budget of {self.budget} has no room for {m} more after {told:g}. Tell X and "
                "y to a new optimiser with a larger budget."
            )
        new = points.reshape(m, d, precise.PARTS), values.reshape(m, precise.PARTS)
        points, values, count = _appended((self.points, self.values), new, self.count)
        return self.replace(points=points, values=values, count=count)

    @property
    def X(self) -> Any:
        """The points told so far. Under a transform there are `budget`, and the rest are NaN."""
        return self._told(self.points)

    @property
    def y(self) -> Any:
        """Their values."""
        return self._told(self.values)

    @property
    def best(self) -> tuple[Any, Any]:
        """The point with the least value told, and that value."""
        X, y = self.X, self.y
        xp: Any = jnp if is_traced((X, y)) else np
        if xp is np and not np.isfinite(y).any():
            raise ValueError("No evaluation has succeeded yet, so there is no best point.")
        row = xp.argmin(xp.where(xp.isfinite(y), y, np.inf))
        factor = xp.where(xp.isfinite(y[row]), 1, np.nan)
        return X[row] * factor, y[row] * factor

    def recommend(self) -> Any:
        """The point told whose posterior mean is least. If values are noisy, `best` is lucky."""
        X, fallback = self.X, self.best[0]
        row, info = _least_mean(self._admitted())
        if is_traced((row, X)):
            return info.guard(jnp.asarray(X)[row] + 0 * fallback)
        return X[int(info.deliver(row))]

    def _told(self, parts: Array) -> Any:
        if not is_traced((parts, self.count)):
            if np.isnan(count := float(self.count)):
                raise ValueError("Under a transform, tell was given a NaN point or too many.")
            return precise.join(parts)[: int(count)]
        return jnp.where(self._is_told, parts.sum(axis=-1).T, jnp.nan).T

    @property
    def _is_told(self) -> Array:
        return jnp.arange(self.budget) < self.count

    def _admitted(self) -> Self:
        centre = as_rows(np.full((1, len(self.bounds)), 0.5, float_dtype()), "the unit cube")
        kernel = admit(self.kernel, centre)
        return self if kernel is self.kernel else self.replace(kernel=kernel)


@jax.jit
def _appended(old: tuple[Array, Array], new: tuple[Array, Array], count: Array) -> tuple:
    rows, total = count.astype(int) + jnp.arange(len(new[0])), count + len(new[0])
    is_valid = (total <= len(old[0])) & jnp.isfinite(new[0]).all()
    stored = (a.at[rows].set(b, mode="drop") for a, b in zip(old, new, strict=True))
    return *stored, jnp.where(is_valid, total, jnp.nan)


def _in_unit_cube(search: BayesianOptimizer) -> tuple[Array, Array]:
    """The points, and the cube's high corner, which is 0 for a feature that is held."""
    low, high = search.bounds[:, 0], search.bounds[:, 1]
    width = precise.difference(high, low)
    U = safe_divide(precise.difference(search.points, low), width)
    return jnp.where(search._is_told[:, None], U, 0), (width > 0).astype(U.dtype)


def _targets(search: BayesianOptimizer) -> tuple[Array, Array]:
    return surrogate.standardized(search.values, search._is_told, search.acquisition.seeks_minimum)


def _fit(search: BayesianOptimizer, U: Array, y: Array) -> Posterior:
    return surrogate.fit(search.kernel, U, y, search._is_told)  # pyright: ignore


@jax.jit
def _ask(search: BayesianOptimizer, key: Array) -> tuple[Array, Info]:
    key = jax.random.fold_in(key, search.count.astype("int32"))
    (U, upper), (y, do_differ) = _in_unit_cube(search), _targets(search)

    def modelled() -> tuple[Array, Info]:
        counts = proposal.STARTS, proposal.CANDIDATES, proposal.MAX_STEPS
        corners = jnp.stack([0 * upper, upper])
        u, _, info = proposal.propose(search.acquisition, _fit(search, U, y), corners, key, *counts)
        return u, info

    def spread() -> tuple[Array, Info]:
        # Distances wrap around, or else the farthest candidate would always be by a wall.
        candidates = upper * jax.random.uniform(key, (_DESIGN_CANDIDATES, len(upper)), "float32")
        gaps = jnp.abs(candidates[:, None] - U)
        distances = jnp.sum(jnp.minimum(gaps, jnp.abs(1 - gaps)) ** 2, axis=2)
        nearest = jnp.min(distances, axis=1, where=search._is_told, initial=jnp.inf)
        return candidates[jnp.argmax(nearest)], Info.of()

    u, info = jax.lax.cond(do_differ & (search.count >= search.n_initial), modelled, spread)  # pyright: ignore
    info = info.require(jnp.isfinite(search.count), Status.NOT_FINITE)
    return nan_unless(info.ok, u), info


@jax.jit
def _least_mean(search: BayesianOptimizer) -> tuple[Array, Info]:
    U = _in_unit_cube(search)[0]
    post, is_good = _fit(search, U, _targets(search)[0]), jnp.isfinite(search.values[:, 0])
    return jnp.argmin(jnp.where(search._is_told & is_good, post(U), jnp.inf)), post.info
