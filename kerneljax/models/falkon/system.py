"""The equations that Falkon solves, and their preconditioner.

With `K = k(X, Z)`, the weights solve `H a = K^T S y` for `H = K^T S K + penalty K_zz`. A uniform
sample of the rows estimates `K^T S K`, which gives a preconditioner from two m x m factorisations.
An intercept is fitted by centring the columns of `K`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import epsilon, is_single, safe_divide, weighted_mean
from kerneljax.core.failure import Info, Status
from kerneljax.features.landmarks import landmark_root
from kerneljax.kernels.base import Kernel
from kerneljax.linalg import cg
from kerneljax.linalg.gram import outer, stream
from kerneljax.linalg.platform import tuning
from kerneljax.linalg.products import dot
from kerneljax.linalg.roots import singular_root, triangular_dot
from kerneljax.linalg.tiles import matvec
from kerneljax.models.falkon.centres import Sample

# Guesses at the rounding error of an entry of `K a`, in units of `eps k(x, x) |a|`. If float32
# fails with the first it tries the second, which regularises more.
_NOISES = (10.0, 100.0)
# The relative change in the fitted values that rounding may cause.
LARGEST_ERROR = 1.2e-2
# The rows that an accelerator sweeps at a time, in tiles.
_TILES = 32


def relative(r: Array, b: Array, x: Array) -> Array:
    """The length of `r` over that of the fitted values, which is the root of `b.x`.

    The length of `b`, which is 1, is far larger where the centres underrate some direction.
    """
    return cg.lengths(r) * jax.lax.rsqrt(jnp.clip(jnp.sum(b * x, axis=0), 1e-30, 1))


class Design(NamedTuple):
    """`K`, less `mean` in each row."""

    kernel: Kernel
    centres: PyTree
    mean: Array

    @jax.jit
    def sums(self, X: PyTree, weights: Array, Y: Array, a: Array | None, share: Any = 1.0) -> Array:
        """`K^T S (K a + share Y)`.

        On a CPU each tile is computed once for both products. An accelerator does better with two
        sweeps, because it need not write their tiles to memory.
        """
        tile, centres, is_cpu = (
            self.kernel.strict_tile,
            self.kernel.points(self.centres),
            tuning().is_cpu,
        )

        def add(block: tuple, counts: Array) -> Array:
            X, weights, Y = block
            points, U = self.kernel.points(X), share * Y
            K = tile(points, centres) if is_cpu else None
            if a is not None:
                fitted = matvec(tile, points, centres, a) if K is None else dot(K, a)
                U += fitted - dot(self.mean, a)
            U *= (weights * counts)[:, None]
            products = matvec(tile, centres, points, U) if K is None else dot(U.T, K).T
            return products - self.mean[:, None] * U.sum(axis=0)

        most = max(64, tuning().tile ** 2 // len(self.mean)) if is_cpu else _TILES * tuning().tile
        return stream(add, (X, weights, Y), most)


class Preconditioner(NamedTuple):
    """`B = W^T C^T`, for which `B^T H B` is near the identity. `W` whitens `K_zz`."""

    W: Array
    C: Array
    penalty: Array
    shift: Array  # on the diagonal of K_zz
    info: Info

    @staticmethod
    @jax.jit
    def of(
        kernel: Kernel,
        centres: Sample,
        sample: Sample,
        total: Array,
        penalty: Array,
        mean: Array,
        noise: Array,
    ) -> "Preconditioner":
        # Rounding in `K a` would pass for curvature where `H` is below about this.
        Z, kept = kernel.points(centres.X), centres.kept
        scale = weighted_mean(kernel.diagonal(Z), kept)
        least = total * (noise * epsilon() * scale) ** 2
        penalty = jnp.maximum(penalty, safe_divide(least, scale))
        shift = safe_divide(least, penalty)
        shift *= shift > 10 * epsilon() * scale
        root = landmark_root(kernel, Z, kept, shift)
        shift += root.shift
        # The sample's own mean would take a direction from it that the rows do have, and the
        # residual along it would then hide all the rest.
        centre = dot(root.inverse, mean)[:, None]
        weights = total * safe_divide(sample.kept, sample.kept.sum())

        def add(block: tuple, counts: Array) -> Array:
            K = kernel.strict_tile(Z, kernel.points(block[0]))
            return outer(triangular_dot(root.inverse, K) - centre, block[1] * counts)

        if len(sample.kept) == len(kept):  # the sample is the centres, and W K_zz is at hand
            gram = outer(root.factor.T - shift * root.inverse - centre, weights)
        else:
            gram = stream(add, (sample.X, weights))
        second = singular_root(gram + penalty * jnp.eye(len(kept)))
        info = root.info.also(second.info)
        info = info.replace(jitter=safe_divide(shift, scale))
        return Preconditioner(root.inverse, second.inverse, penalty, shift, info)

    @jax.jit
    def weights(self, v: Array) -> Array:
        """`B v`."""
        return dot(dot(v.T, self.C), self.W).T

    @jax.jit
    def reduce(self, sums: Array, v: Array | None = None) -> Array:
        """`B^T sums`. Given `v` with `sums = K^T S K B v`, it is `B^T H B v`."""
        whitened = dot(self.W, sums)
        return dot(self.C, whitened if v is None else whitened + self.penalty * dot(v.T, self.C).T)

    def product(self, sums: Callable[[Array, Array], Array], state: cg.State) -> Array:
        """What CG asks for, given `sums(a, share) = K^T S (K a + share y)`.

        A check of the residual subtracts `y` row by row. Subtracting `K^T S y` afterwards would
        cancel large sums, whose rounding `B` magnifies.
        """
        share = -safe_divide(state.checking, state.size)
        whitened = self.reduce(sums(self.weights(state.query), share), state.query)
        return whitened + state.checking * state.b

    @jax.jit
    def report(self, state: cg.State, total: Array) -> Info:
        info = Info.of(state.steps, residual=state.info.residual, jitter=self.info.jitter)  # pyright: ignore
        info = info.require(total != 0, Status.TOO_FEW_ROWS).also(self.info)
        # About how far the shift has moved the fitted values.
        pull = self.reduce(self.penalty * self.shift * self.weights(state.x))
        # Where the shift dwarfs the penalty, most of what it suppresses does not show in that.
        dwarfs = self.shift * jnp.maximum(total / 1e4, 1) > self.penalty
        limit = jnp.where(dwarfs, LARGEST_ERROR / 25, LARGEST_ERROR)
        is_faithful = jnp.all(relative(pull, state.b, state.x) <= limit)
        info = info.require(state.info.ok | ~dwarfs, Status.ILL_CONDITIONED)  # steps would not help
        info = info.also(state.info)
        return info.require(is_faithful, Status.ILL_CONDITIONED)


def noises() -> tuple[float, ...]:
    return _NOISES if is_single() else _NOISES[:1]


def is_final(state: cg.State) -> Array:
    """Whether the run converged, or would have if it had been given more steps."""
    return state.info.ok | ((state.status == Status.OUT_OF_STEPS.value) & (state.error < 1))


def targets(Y: Array, level: Array) -> Array:
    return jnp.concatenate([Y - level, jnp.ones_like(Y[:, :1])], axis=1)


def centred(model: Any, design: Design, sums: Array, total: Array) -> tuple[Design, Array]:
    """The design with its mean, and the right-hand side, from `K^T S [y - level, 1]`."""
    mean = safe_divide(sums[:, -1], total) * model.fit_intercept
    return design._replace(mean=mean), sums[:, :-1]
