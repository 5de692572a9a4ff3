"""The largest eigenpairs of a positive semi-definite operator, and their implicit derivatives.

A solver finds the pairs with no gradient. The derivative comes from `A V = V L`, which involves
the gaps between the wanted eigenvalues and the others, but none among the others. Where wanted
eigenvalues repeat, single vectors have no derivative but their span has: `L` is then a block that
is diagonal only in value, so that whatever does not depend on the choice of basis comes out right.
"""

import abc
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from kerneljax.core.arrays import float_dtype, is_single, nan_unless, safe_divide
from kerneljax.core.failure import TRUSTED_ERROR, Info, OnFailure, Status, check_on_failure
from kerneljax.core.fields import static
from kerneljax.core.inputs import check_count, check_tolerance
from kerneljax.core.module import Module
from kerneljax.core.programs import Traced, trace
from kerneljax.core.rules import with_its_rule
from kerneljax.linalg import cg, lanczos, platform
from kerneljax.linalg.cg import Operator
from kerneljax.linalg.lanczos import TIE, Ritz
from kerneljax.linalg.products import dot

_TRUSTED_SHARE = 1e-2
# Up to so many rows, one call of LAPACK is quicker than iterating.
_WHOLE = 384


class Eigenpairs(NamedTuple):
    """`A V = V L`, largest first. Values and vectors are zero beyond the numerical rank.

    Attributes:
        block: `L`, `(k, k)`.
        vectors: `V`, `(n, k)`, with the signs that `orientation` gives.
        following: a lower bound on the next eigenvalue, with no gradient.
        rounding: the error to expect in an eigenvalue.
    """

    block: Array
    vectors: Array
    following: Array
    rounding: Array
    info: Info

    @property
    def values(self) -> Array:
        return jnp.diagonal(self.block)

    def power(self, exponent: float | Array) -> Array:
        """`L` to a power, `(k, k)`. Unlike powers of `values`, it has derivatives at ties."""
        is_live = self.values > 0
        values = jnp.where(is_live, self.values, 1)
        base = lax.stop_gradient(values)
        # The off-diagonal part is zero, so two terms of the series give two derivatives.
        change = (self.block - jnp.diag(base * is_live)) / base
        own = jnp.diag(jnp.diagonal(change))
        series = change - own + (exponent - 1) / 2 * (dot(change, change) - own * own)
        return is_live * (jnp.diag(values**exponent) + exponent * base**exponent * series)

    def is_resolved(self, exponent: float | Array) -> Array:
        """Whether rounding moves or hides the last of `values**exponent` by little of the first."""
        last = jnp.maximum(self.values[-1], self.rounding)
        first = jnp.maximum(self.values[0], self.rounding)
        share = safe_divide(self.rounding, last) * safe_divide(last, first) ** exponent
        return jnp.maximum(share, safe_divide(self.rounding, first)) <= _TRUSTED_SHARE


class EigenSolver(Module):
    """A way to find eigenpairs. With `on_failure="keep"` a failed result is returned as it is."""

    on_failure: OnFailure = static("raise", kw_only=True)
    max_bytes: int | None = static(None, kw_only=True)

    def validate(self) -> None:
        check_on_failure(self.on_failure)

    def reserve(self, user: str, n: int, matrices: int, remedy: str) -> None:
        """Raise unless so many `(n, n)` matrices fit."""
        platform.reserve(user, n, matrices, self.max_bytes, remedy)

    @abc.abstractmethod
    def search(self, multiply: Operator, n: int, k: int, hidden: Array) -> Ritz:
        """More than k approximate pairs, of which the first k have converged."""

    def largest(self, multiply: Operator, n: int, k: int, hidden: Array) -> Eigenpairs:
        """The k largest eigenpairs, differentiable in whatever `multiply` closes over.

        `multiply` takes `(n, t)`. `hidden` is the norm of whatever cancels inside it.
        """

        def constant(V: Array) -> Array:
            return lax.stop_gradient(trace(multiply, V))(V)

        found = self.search(constant, n, k, lax.stop_gradient(hidden))
        operator = trace(multiply, jnp.zeros((n, k), float_dtype()))
        block, vectors = _implicit(operator, found, jnp.zeros(k))
        return Eigenpairs(block, vectors, found.values[k], found.rounding, found.info)


class Eigh(EigenSolver):
    """All eigenpairs of the stored matrix: O(n^3) time and O(n^2) memory, whatever the spectrum.

    A problem that needs more than `max_bytes`, by default the device's memory, is refused before
    anything is allocated.

    >>> print(kj.KernelPCA(kj.Linear(), 1, kj.Eigh()).fit([0, 1, 2]).eigenvalues.round(3))
    [2.]
    """

    def search(self, multiply: Operator, n: int, k: int, hidden: Array) -> Ritz:
        self.reserve("Eigh", n, 5, "Use solver=kj.Lanczos(), which need not store the matrix.")
        A = multiply(jnp.eye(n, dtype=float_dtype()))
        is_finite, spare = jnp.isfinite(A).all(), (0, max(0, k + 1 - n))
        values, vectors = jnp.linalg.eigh(jnp.where(is_finite, A, 0))
        values, vectors = jnp.pad(values[::-1], spare), jnp.pad(vectors[:, ::-1], ((0, 0), spare))
        info = Info.of().require(is_finite, Status.NOT_FINITE)
        return Ritz(values, vectors, lanczos.rounding(values, hidden), info)


class Lanczos(EigenSolver):
    """Block Lanczos with restarts: O(n^2 k) time a step for k eigenpairs, and O(n k) memory.

    A matrix of a few hundred rows, or hardly more than the basis, is decomposed whole by `Eigh`.

    Attributes:
        tol: a bound on the angle between each vector and the exact subspace, unless rounding
            allows no better. By default 1e-7 in float64 and 1e-5 in float32.
        max_steps: a search that needs more products with the matrix has failed.
        max_bytes: the kernel matrix is kept between steps if it fits in this, by default an
            eighth of the device's memory. Otherwise each step computes it anew.

    >>> pca = kj.KernelPCA(kj.RBF(), solver=kj.Lanczos(max_bytes=0))
    >>> bool(pca.fit(np.linspace(0, 5, 500)).info.ok)
    True
    """

    tol: float | None = static(None)
    max_steps: int = 1000

    def validate(self) -> None:
        super().validate()
        check_tolerance(self.tol, "tol")
        check_count(self.max_steps, "max_steps")

    def search(self, multiply: Operator, n: int, k: int, hidden: Array) -> Ritz:
        if n <= max(_WHOLE, 2 * lanczos.sizes(k)[1]):
            return Eigh().search(multiply, n, k, hidden)
        tol = self.tol or (1e-5 if is_single() else 1e-7)
        return lanczos.iterate(multiply, n, k, hidden, tol, self.max_steps)


def check_eigen_solver(solver: object) -> None:
    if not isinstance(solver, EigenSolver):
        raise TypeError(f"solver must be kj.Lanczos() or kj.Eigh(), not {solver!r}.")


def orientation(vectors: Array) -> Array:
    """The signs that make each column's largest entry positive.

    Of entries that are about equally large, as on symmetric data, the first decides.
    """
    sizes = jnp.abs(vectors)
    first = jnp.argmax(sizes >= (1 - 1e-4) * sizes.max(axis=0), axis=0)
    return jnp.where(jnp.take_along_axis(vectors, first[None], 0)[0] < 0, -1, 1)


@jax.custom_jvp
def _implicit(operator: Traced, found: Ritz, wanted: Array) -> tuple[Array, Array]:
    """`L` and `V`, already computed, given their derivatives. `wanted` has an entry for each."""
    values, vectors = found.values[: len(wanted)], found.vectors[:, : len(wanted)]
    is_live = values > found.rounding
    return jnp.diag(values * is_live), vectors * (is_live * orientation(vectors))


@_implicit.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    operator, found, wanted = primals
    L, V = with_its_rule(_implicit, *primals)
    k = len(wanted)
    is_live = found.values[:k] > found.rounding
    gaps = found.values[:k] - found.values[:, None]
    is_tied = jnp.abs(gaps) <= TIE * found.rounding
    in_block = is_tied[:k] & is_live & is_live[:, None]
    # The part within a block is fixed at zero, by equations of the same size as the others.
    stiffness = found.values[0]
    factors = safe_divide(1, jnp.where(is_tied, 0, gaps).at[:k].add(stiffness * in_block))

    def equations(X: Array) -> Array:
        within = dot(V, stiffness * in_block * dot(V.T, X))
        return jnp.where(is_live, dot(X, L) - operator(X) + within, X)

    def solve(_: Operator, B: Array) -> Array:
        U, live = found.vectors, jnp.where(is_live, B, 0)
        X = dot(U, factors * dot(U.T, live))
        if U.shape[1] < len(U):
            X += _beyond(lax.stop_gradient(operator), found.values[:k], U, live)
        return jnp.where(is_live, X, B)

    dAV = jax.jvp(lambda operator: operator(V), (operator,), tangents[:1])[1]
    dL = in_block * dot(V.T, dAV)
    dV = lax.custom_linear_solve(equations, dAV - dot(V, dL), solve, symmetric=True)
    return (L, V), ((dL + dL.T) / 2, dV)


def _beyond(multiply: Operator, values: Array, U: Array, B: Array) -> Array:
    """Solve `(values[j] - A) x = B[:, j]` outside the span of `U`, where it is definite."""

    def outside(X: Array) -> Array:
        return X - dot(U, dot(U.T, X))

    def shifted(X: Array) -> Array:
        return X * values - outside(multiply(outside(X)))

    state = cg.Iteration(1e-4 if is_single() else 1e-9, 5000).solve(shifted, outside(B))
    # Small gaps can put the aim out of rounding's reach.
    return nan_unless(state.error <= TRUSTED_ERROR, outside(state.solution))
