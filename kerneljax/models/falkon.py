"""Falkon: kernel ridge on m centres, by conjugate gradients.

With `K = k(X, Z)`, the weights solve `H a = K^T S y` for `H = K^T S K + penalty K_zz`. The centres
are a sample of the rows, so `K^T S K` is about `(sum S / m) K_zz^2`, which gives a preconditioner
from two m x m factorisations. An intercept is fitted by centring the columns of `K`.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from kerneljax.core import progress
from kerneljax.core.arrays import (
    as_columns,
    dot,
    epsilon,
    float_dtype,
    is_single,
    n_rows,
    safe_divide,
    take,
)
from kerneljax.core.failure import Info, Status
from kerneljax.core.fields import static
from kerneljax.core.inputs import as_rows, as_values, as_weights, check_count
from kerneljax.features.landmarks import landmark_root, uniform_ranks, uniform_rows
from kerneljax.kernels.admission import admit
from kerneljax.kernels.base import Kernel
from kerneljax.linalg import cg
from kerneljax.linalg.cholesky import TRUSTED_ERROR
from kerneljax.linalg.gram import outer, stream
from kerneljax.linalg.iterative import check_tolerance
from kerneljax.linalg.jitter import least_jitter
from kerneljax.linalg.platform import tuning
from kerneljax.linalg.roots import singular_root
from kerneljax.linalg.solver import Inverse, Solver, System
from kerneljax.linalg.tiles import matvec
from kerneljax.models.expansion import KernelExpansion

# Guesses at the rounding error of an entry of `K a`, in units of `eps k(x, x) |a|`. If float32
# fails with the first it tries the second, which regularises more.
_NOISES = (10.0, 100.0)
# The relative change in the fitted values that rounding may cause.
_LARGEST_ERROR = 1.2e-2
# The rows that an accelerator sweeps at a time, in tiles.
_TILES = 32


class Falkon(Solver):
    """A solver of `KernelRidge` that looks for $f$ in the span of m rows drawn uniformly.

    It takes O(m^3), then O(n m) a step, and O(m^2) memory. A memory-mapped `X` is read in chunks
    at each step, so it may be larger than memory. The `key` of `fit` draws the centres; without
    one they are always the same. The fit is differentiated implicitly.

    Attributes:
        n_centers: m, or the number of rows if that is less.
        tol: the bound on the relative residual of the preconditioned system, which is about the
            relative error of the fitted values. By default 1e-6 in float64, and in float32
            3e-3, or about 1e-2 if rounding allows no better.
        max_steps: a solve that needs more has failed.
        chunk_bytes: how much of a memory-mapped `X` is read at a time.

    >>> x = np.linspace(0, 10, 5000)
    >>> f = kj.KernelRidge(kj.RBF(), 0.1, solver=kj.Falkon(30)).fit(x, np.sin(x))
    >>> print(f"{f([2.0])[0]:.2f}", f.weights.shape)
    0.91 (30,)
    """

    n_centers: int = 1024
    tol: float | None = static(None)
    max_steps: int = 1000
    chunk_bytes: int = 2**24

    def validate(self) -> None:
        super().validate()
        check_tolerance(self.tol, "tol")
        for name in ("n_centers", "max_steps", "chunk_bytes"):
            check_count(getattr(self, name), name)

    @property
    def is_random(self) -> bool:
        return True

    def invert(self, system: System, key: Array | None) -> Inverse:
        raise TypeError("kj.Falkon is a solver of KernelRidge. For a GP, use kj.SparseGP or kj.CG.")

    def centres(self, X: PyTree, weights: Array, key: Array | None) -> tuple[PyTree, Array]:
        """The centres, and 1 for each, or 0 for those left over when the rows run out."""
        rows, is_real = uniform_rows(weights > 0, min(self.n_centers, len(weights)), key)
        return take(X, rows), is_real.astype(weights.dtype)

    def iteration(self) -> cg.Iteration:
        tol = self.tol or (TRUSTED_ERROR if is_single() else 1e-6)
        enough = _LARGEST_ERROR * (self.tol is None and is_single())
        return cg.Iteration(tol, self.max_steps, jnp.asarray, _measure, enough)


def _measure(b: Array, x: Array, r: Array, _: Array) -> Array:
    return _relative(r, b, x)


def _relative(r: Array, b: Array, x: Array) -> Array:
    """The length of `r` over that of the fitted values, which is the root of `b.x`.

    The length of `b`, which is 1, is far larger where the centres underrate some direction.
    """
    return cg.lengths(r) * jax.lax.rsqrt(jnp.clip(jnp.sum(b * x, axis=0), 1e-30, 1))


class _Design(NamedTuple):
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


class _Preconditioner(NamedTuple):
    """`B = W^T C^T`, for which `B^T H B` is near the identity. `W` whitens `K_zz`."""

    W: Array
    C: Array
    penalty: Array
    shift: Array
    floor: Array  # the part of `penalty * shift` that is not needed to factorise K_zz
    info: Info

    @staticmethod
    @jax.jit
    def of(
        kernel: Kernel,
        Z: PyTree,
        kept: Array,
        total: Array,
        penalty: Array,
        mean: Array,
        noise: Array,
    ) -> "_Preconditioner":
        # Rounding in `K a` would pass for curvature where `H` is below about this.
        shares = safe_divide(kept, kept.sum())
        scale = dot(shares, kernel.variances(Z))
        least = total * (noise * epsilon() * scale) ** 2
        penalty = jnp.maximum(penalty, safe_divide(least, scale))
        shift = safe_divide(least, penalty)
        shift *= shift > 10 * epsilon() * scale
        root = landmark_root(kernel, kernel.points(Z), kept, shift)
        floor, shift = penalty * shift, shift + root.shift
        features = root.factor - shift * root.inverse.T  # K_zz W^T
        # The centres' own mean would take a direction from them that the rows do have, and the
        # residual along it would then hide all the rest.
        features -= dot(root.inverse, mean)
        second = singular_root(outer(features.T, total * shares) + penalty * jnp.eye(len(kept)))
        info = root.info.require(second.info.ok, second.info.code)
        info = info.replace(jitter=safe_divide(shift, scale))
        return _Preconditioner(root.inverse, second.inverse, penalty, shift, floor, info)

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
        info = info.require(total != 0, Status.TOO_FEW_ROWS).require(self.info.ok, self.info.code)
        # About how far the floor on `H` has moved the fitted values.
        pull = self.reduce(self.floor * self.weights(state.x))
        # Where the floor dwarfs the penalty, most of what it suppresses does not show in that.
        dwarfs = total * self.floor > 1e4 * self.penalty**2
        limit = jnp.where(dwarfs, _LARGEST_ERROR / 25, _LARGEST_ERROR)
        is_faithful = jnp.all(_relative(pull, state.b, state.x) <= limit)
        info = info.require(state.info.ok | ~dwarfs, Status.ILL_CONDITIONED)  # steps would not help
        info = info.require(state.info.ok, state.info.code)
        return info.require(is_faithful, Status.ILL_CONDITIONED)


def solve(
    model: Any, X: PyTree, Y: Array, weights: Array, key: Array | None
) -> tuple[PyTree, Array, Array, Info]:
    """The centres, their weights and the bias of a `KernelRidge`, for rows on the device."""
    kernel, solver, total = model.kernel, model.solver, jnp.sum(weights)
    Z, kept = solver.centres(X, weights, key)
    level = safe_divide(dot(weights, Y), total) * model.fit_intercept
    design = _Design(kernel, Z, jnp.zeros_like(kept))
    design, rhs = _centred(model, design, design.sums(X, weights, _targets(Y, level), None), total)
    rows, constant = (X, weights, Y - level), jax.lax.stop_gradient
    sums = functools.partial(constant(design).sums, *constant(rows))
    problem = constant((kernel, Z, kept, total, model.penalty, design.mean))

    def attempt(noise: Array) -> tuple[tuple[_Preconditioner, Array, Info], Array]:
        B = _Preconditioner.of(*problem, noise)
        state = solver.iteration().run(functools.partial(B.product, sums), B.reduce(constant(rhs)))
        return (B, B.weights(state.solution), B.report(state, problem[3])), _is_final(state)

    B, a, info = least_jitter(attempt, _noises())[1]

    def gradient(a: Array) -> Array:
        points = kernel.points(Z)
        K = kernel.strict_tile(points, points, same=True)
        return design.sums(*rows, a, -1.0) + model.penalty * dot(K, a) + B.penalty * B.shift * a

    def solve_for_derivative(_: Any, rhs: Array) -> Array:
        state = solver.iteration().solve(
            lambda v: B.reduce(sums(B.weights(v), 0.0), v), B.reduce(rhs)
        )
        return state.info.guard(B.weights(state.solution), solver.on_failure)

    a = cg.as_root(gradient, a, solve_for_derivative)
    return Z, a, level - dot(design.mean, a), info


def _noises() -> tuple[float, ...]:
    return _NOISES if is_single() else _NOISES[:1]


def _is_final(state: cg.State) -> Array:
    """Whether the run converged, or would have if it had been given more steps."""
    return state.info.ok | ((state.status == Status.OUT_OF_STEPS.value) & (state.error < 1))


def _targets(Y: Array, level: Array) -> Array:
    return jnp.concatenate([Y - level, jnp.ones_like(Y[:, :1])], axis=1)


def _centred(model: Any, design: _Design, sums: Array, total: Array) -> tuple[_Design, Array]:
    """The design with its mean, and the right-hand side, from `K^T S [y - level, 1]`."""
    mean = safe_divide(sums[:, -1], total) * model.fit_intercept
    return design._replace(mean=mean), sums[:, :-1]


def fit_from_host(
    model: Any, X: np.ndarray, y: Any, sample_weight: Any, mask: Any, key: Array | None
) -> KernelExpansion:
    """The same fit, with a loop on the host that hands the device one chunk of rows at a time."""
    solver, n = model.solver, len(X)
    per_row = {"y": y, "sample_weight": sample_weight, "mask": mask}
    for name, values in per_row.items():
        per_row[name] = values = None if values is None else np.asanyarray(values)
        shape = () if values is None else values.shape
        if (name == "y" or values is not None) and shape[:1] != (n,):
            raise ValueError(f"{name} has shape {shape} but X has shape {X.shape}.")
    size = max(1, solver.chunk_bytes // max(1, X[:1].nbytes))

    def chunks(check: bool = False) -> Iterator[tuple[PyTree, Array, Array]]:
        for start in progress.bar(range(0, max(n, 1), size), unit="chunk"):
            part, label = slice(start, start + size), f"[{start}:{min(start + size, n)}]"
            y, weights, mask = (None if v is None else v[part] for v in per_row.values())
            # Casting first spares the study of what the cast loses, which is needed only once.
            rows = as_rows(X[part] if check else X[part].astype(float_dtype()), f"X{label}", mask)
            if check:
                admit(model.kernel, rows)
            weights = as_weights(weights, f"sample_weight{label}", rows)
            weights = jnp.ones(rows.n, float_dtype()) if weights is None else weights
            yield rows.values, weights, as_columns(as_values(y, f"y{label}", rows))

    def over_chunks(term: Callable[..., Array], check: bool = False) -> Array:
        # Waiting for each chunk keeps the next ones from piling up on the device.
        parts = (np.asarray(term(*chunk), np.float64) for chunk in chunks(check))
        return jnp.asarray(sum(parts), float_dtype())

    sums = over_chunks(lambda X, weights, Y: dot(weights, _targets(Y, jnp.zeros(()))), check=True)
    total, level = sums[-1], safe_divide(sums[:-1], sums[-1]) * model.fit_intercept
    Info.of().require(total != 0, Status.TOO_FEW_ROWS).deliver(None)
    rows, kept = _host_centres(n, per_row["sample_weight"], per_row["mask"], solver.n_centers, key)
    Z = as_rows(X[rows])
    design = _Design(admit(model.kernel, Z), Z.values, jnp.zeros_like(kept))
    sums = over_chunks(lambda X, weights, Y: design.sums(X, weights, _targets(Y, level), None))
    design, rhs = _centred(model, design, sums, total)

    def products(a: Array, share: Array) -> Array:
        return over_chunks(lambda X, weights, Y: design.sums(X, weights, Y - level, a, share))

    def attempt(noise: float) -> tuple[_Preconditioner, cg.State]:
        problem = design.kernel, Z.values, kept, total, model.penalty, design.mean
        B = _Preconditioner.of(*problem, jnp.asarray(noise))
        state = _begin(solver, B.reduce(rhs))
        with progress.bar(unit="step") as bar:
            while state.is_running:
                state = _advance(solver, state, B.product(products, state))
                bar.update()
        return B, state

    B, state = attempt(_noises()[0])
    for noise in _noises()[1:]:
        B, state = (B, state) if _is_final(state) else attempt(noise)
    info, outputs = B.report(state, total), np.shape(per_row["y"])[1:]
    a = B.weights(state.solution)
    info.deliver(None, solver.on_failure)
    shaped = a.reshape(n_rows(a), *outputs), (level - dot(design.mean, a)).reshape(outputs)
    return KernelExpansion(design.kernel, Z.values, *shaped, info)


def _host_centres(
    n: int, weights: Any, mask: Any, m: int, key: Array | None
) -> tuple[np.ndarray, Array]:
    """The rows that `Falkon.centres` would choose, and their flags."""
    kept = None
    if weights is not None or mask is not None:
        flags = [np.ravel(values) > 0 for values in (weights, mask) if values is not None]
        kept = np.flatnonzero(np.logical_and.reduce(flags))
    ranks, is_real = uniform_ranks(jnp.asarray(n if kept is None else len(kept)), min(m, n), key)
    return np.asarray(ranks) if kept is None else kept[ranks], is_real.astype(float_dtype())


@jax.jit
def _begin(solver: Falkon, rhs: Array) -> cg.State:
    return solver.iteration().begin(rhs)


@jax.jit
def _advance(solver: Falkon, state: cg.State, product: Array) -> cg.State:
    return solver.iteration().advance(state, product)
