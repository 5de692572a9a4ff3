"""How `tune` searches over a GP."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kerneljax.core.arrays import epsilon, weighted_mean
from kerneljax.core.inputs import Rows
from kerneljax.models.gp.mean import mean_at
from kerneljax.models.regression import RegressionSpace


class GPSpace(RegressionSpace):
    """Measures a numeric mean from the targets' mean, in units of their spread."""

    def __init__(self, rows: Rows, y: Array) -> None:
        super().__init__(rows, rows.weights, "noise_variance")
        self.y = y

    def _trains_mean(self, gp: Any) -> bool:
        return not callable(gp.mean) and not gp.is_fixed("mean")

    def _centre(self, gp: Any) -> Array:
        """The targets' mean, shaped like the GP's."""
        first = self.y[jnp.argmax(self.weights)]  # shifting by it makes a constant's mean exact
        means = first + weighted_mean(self.y - first, self.weights)
        return means.reshape(gp.mean.shape) if means.size == gp.mean.size else means.mean()

    def _variance(self, gp: Any) -> Array:
        """What the kernel and the noise have to explain. For constant targets, a token amount."""
        mean = self._centre(gp) if self._trains_mean(gp) else gp.mean
        residual = self.y - mean_at(mean, self.rows.values, self.y.shape[1:])
        variance, size = (weighted_mean(v**2, self.weights).mean() for v in (residual, self.y))
        token = epsilon() * jnp.where(size > 0, size, 1)
        return jax.lax.stop_gradient(jnp.where(variance > 0, variance, token))

    def least_noise(self, model: Any) -> Array:
        # Without the second term, constant targets would send every variance to zero.
        fixed_part = 0 if callable(model.mean) else 1e-2 * self._variance(model)
        return super().least_noise(model) + self.relative_floor * fixed_part

    def scaled(self, model: Any, reach: Array, keep_noise: Array) -> Any:
        variance = self._variance(model)
        share = self.varying_share(model.kernel.scaled_to(self.data_scale(variance, reach)))
        kernel = model.kernel.scaled_to(self.data_scale(variance / share, reach))
        model = self.with_noise(model.replace(kernel=kernel), 0.1 * variance, keep_noise)
        return (
            model.replace(mean=self._best_mean(model, 0.1 * variance))
            if self._trains_mean(model)
            else model
        )

    def _best_mean(self, gp: Any, noise: Array) -> Array:
        """The generalised least-squares mean of some rows: for a line, its intercept."""
        rows, kept, K = self.sample(gp.kernel)
        noise += 100 * epsilon() * jnp.max(K)
        u = jnp.linalg.solve(jnp.outer(kept, kept) * K + noise * jnp.eye(len(K)), kept)
        centre = self._centre(gp)
        shift = weighted_mean(self.y[rows] - centre, u)
        return centre + (shift.reshape(centre.shape) if shift.size == centre.size else shift.mean())

    def encode(self, model: Any) -> Any:
        model = super().encode(model)
        if not self._trains_mean(model):
            return model
        return model.replace(mean=(model.mean - self._centre(model)) / self._variance(model) ** 0.5)

    def decode(self, model: Any) -> Any:
        model = super().decode(model)
        if not self._trains_mean(model):
            return model
        return model.replace(mean=self._centre(model) + self._variance(model) ** 0.5 * model.mean)
