"""What kernel ridge and the GP share: their linear system, and how `tune` searches over them."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import (
    epsilon,
    float_dtype,
    is_single,
    n_rows,
    or_ones,
    safe_divide,
    take,
    weighted_mean,
)
from kerneljax.core.failure import TRUSTED_ERROR
from kerneljax.core.inputs import Rows, as_weights, shape_of
from kerneljax.core.module import Module
from kerneljax.features.base import FeatureMap, feature_map
from kerneljax.kernels.admission import admit
from kerneljax.kernels.base import DataScale, Kernel, check_kernel_type
from kerneljax.kernels.distance import spread_rows
from kerneljax.linalg.cholesky import Cholesky
from kerneljax.linalg.solver import Inverse, Solver, System
from kerneljax.optimize.tune import SearchSpace


def invert(
    solver: Solver, kernel: Kernel, X: PyTree, noise: Array, mask: Array | None, key: Array | None
) -> Inverse:
    """The inverse of `k(X, X) + diag(noise)`."""
    return solver.invert(system(kernel, X, noise, mask), key)


def system(kernel: Kernel, X: PyTree, noise: Array, mask: Array | None) -> System:
    points, n = kernel.points(X), n_rows(X)
    mask = jnp.ones(n, bool) if mask is None else mask
    noise = jnp.broadcast_to(noise, (n,))
    return System(kernel.strict_tile, points, kernel.diagonal(points), noise, mask)


def explicit_features(model: Any) -> FeatureMap | None:
    """The feature map in whose space a direct solver works, if the model's kernel is one."""
    return feature_map(model.kernel) if isinstance(model.solver, Cholesky) else None


class KernelModel(Module):
    """A model of one kernel, for which a feature map may stand."""

    kernel: Kernel

    def _adopt(self, values: dict[str, Any]) -> None:
        if isinstance(kernel := values.get("kernel"), FeatureMap):
            values = values | {"kernel": kernel.as_kernel()}
        super()._adopt(values)

    def validate(self) -> None:
        check_kernel_type(self.kernel)


def admit_kernel(kernel: Kernel, rows: Rows) -> Kernel:
    if (features := feature_map(kernel)) is not None:
        features.check(rows)
    return admit(kernel, rows)


def with_checked_noise(model: Any, rows: Rows) -> Any:
    """The model with its noise checked against the rows, and made harmless in masked ones."""
    noise = model.noise_variance
    if noise.shape not in ((), (rows.n,)):
        raise ValueError(
            f"noise_variance has shape {noise.shape} but X has shape "
            f"{shape_of(rows.values)}. Pass a scalar, or one value for each row."
        )
    if not noise.ndim:
        return model
    noise = as_weights(noise, "noise_variance", rows)
    return model.replace(noise_variance=noise if rows.mask is None else noise + ~rows.mask)  # pyright: ignore


def survives_rounding(largest: Array, value: Array, count: Array) -> Array:
    """Whether a log-density of `count` rows can be trusted, given the sums that cancel in it."""
    return epsilon() * largest <= TRUSTED_ERROR * jnp.maximum(count, jnp.abs(value))


def check_solver(solver: Any) -> None:
    if not isinstance(solver, Solver):
        raise TypeError(f"solver must be a solver, such as kj.Cholesky(), not {solver!r}.")


class RegressionSpace(SearchSpace):
    """Keeps the field `noise` of a model above a floor that follows the kernel's variance.

    On noise-free data the loss falls as long as the noise does, and the search would otherwise
    end among matrices that cannot be factorised.
    """

    def __init__(self, rows: Rows, weights: Array | None, noise: str) -> None:
        self.rows, self.noise = rows, noise
        self.weights = or_ones(weights, rows.n)
        self.relative_floor = 1e-4 if is_single() else 1e-11

    def data_scale(self, variance: Any = 1.0, reach: Any = 1.0) -> DataScale:
        return DataScale(self.rows.values, self.weights, jnp.asarray(variance), jnp.asarray(reach))

    def least_noise(self, model: Any) -> Array:
        return self.relative_floor * self.data_scale().mean_diagonal(model.kernel)

    def sample(self, kernel: Kernel) -> tuple[Array, Array, Array]:
        """Some kept rows spread through the data: their indices, weights of 0 or 1, and matrix."""
        rows, kept = spread_rows(self.weights > 0, min(self.rows.n, 64))
        points = kernel.points(take(self.rows.values, rows))
        return rows, kept.astype(float_dtype()), kernel.strict_tile(points, points, same=True)

    def varying_share(self, kernel: Kernel) -> Array:
        """The share of the kernel's variance that an intercept cannot explain, or 1 if none.

        For a linear kernel on inputs far from the origin, it is tiny.
        """
        _, kept, K = self.sample(kernel)
        own = weighted_mean(jnp.diagonal(K), kept)
        share = 1 - safe_divide(weighted_mean(weighted_mean(K, kept), kept), own)
        return jnp.where(share > 8 * epsilon(), share, 1)

    def with_noise(self, model: Any, noise: Array, keep: Array) -> Any:
        given = getattr(model, self.noise)
        return model.retune(**{self.noise: jnp.where(keep, given, noise)})

    def for_search(self, model: Any) -> Any:
        # A search can end right on the limit of what the solver trusts; the fit must be inside.
        solver = getattr(model, "solver", None)
        if not isinstance(solver, Cholesky):
            return model
        return model.replace(solver=solver.replace(tolerance=0.8 * solver.tolerance))

    def encode(self, model: Any) -> Any:
        if model.is_fixed(self.noise):
            return model
        least = self.least_noise(model)
        return model.replace(
            **{self.noise: jnp.maximum(getattr(model, self.noise) - least, 0.05 * least)}
        )

    def decode(self, model: Any) -> Any:
        if model.is_fixed(self.noise):
            return model
        return model.replace(**{self.noise: getattr(model, self.noise) + self.least_noise(model)})

    def floor(self, model: Any) -> Array | None:
        if model.is_fixed(self.noise):
            return None
        least = self.relative_floor * self.data_scale().mean_diagonal(model.kernel)
        is_there = getattr(model, self.noise) < 0.1 * least
        return self.relative_floor * is_there.astype(float_dtype())

    def check(self, model: Any) -> None:
        if self.rows.rounding is not None:
            admit(model.kernel, self.rows)
