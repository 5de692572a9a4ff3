"""Checks for kernels of your own."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kerneljax.core.arrays import epsilon, is_float, take
from kerneljax.core.inputs import as_rows
from kerneljax.core.parameters import unconstrain
from kerneljax.kernels.base import Kernel


def check_kernel(kernel: Kernel, X: Any = None, *, n_features: int = 2) -> None:
    """Raise `AssertionError`, naming the property, unless `kernel` behaves as a kernel on `X`.

    It checks that values are finite, symmetric and positive semi-definite; that `pair`, `diag` and
    `matvec` agree with the matrix; that gradients are finite, at zero distance too; and that the
    kernel passes through `jit` and `vmap`. By default `X` is 60 points with `n_features` features.

    >>> kj.testing.check_kernel(kj.Matern([0.5, 2.0], nu=1.5))
    >>> kj.testing.check_kernel(kj.Custom(lambda x, y: jnp.tanh(x @ y)))
    Traceback (most recent call last):
    AssertionError: The kernel is not positive semi-definite: ...
    """
    if X is None:
        # Near and far points, since a kernel can be indefinite at one scale only.
        scales = np.repeat([0.3, 1.0, 2.0], 20)[:, None]
        X = (scales * np.random.default_rng(0).normal(size=(60, n_features))).astype(np.float32)
    rows = as_rows(X)
    X, K = rows.values, np.asarray(kernel(rows.values, rows.values), np.float64)
    _require(np.isfinite(K).all(), "has values that are not finite")
    tolerance = 300 * epsilon() * np.abs(K).max()

    def require_same(other: Any, expected: np.ndarray, what: str) -> None:
        gap = np.abs(np.asarray(other) - expected).max()
        _require(gap <= tolerance, f"{what}: the difference is {gap:.3g}")

    require_same(K.T, K, "is not symmetric")
    least = np.linalg.eigvalsh(K)[0]
    _require(
        least >= -tolerance * rows.n**0.5,
        f"is not positive semi-definite: its matrix has the eigenvalue {least:.3g}",
    )
    require_same(kernel.diag(X), np.diag(K), "has a diag that differs from its matrix")
    first_row = jax.vmap(lambda y: kernel.pair(take(X, 0), y))(X)
    require_same(first_row.reshape(-1), K[0], "has a pair that differs from its matrix")
    mean = kernel.matvec(X, X, np.full(rows.n, 1 / rows.n))
    require_same(mean, K.mean(axis=1), "has a matvec that differs from its matrix")

    theta, rebuild = unconstrain(kernel)
    gradients = jax.grad(lambda theta, X: rebuild(theta)(X).sum(), (0, 1), allow_int=True)
    in_theta, in_X = jax.jit(gradients)(theta, X)
    named = [*in_theta.items(), *(("the inputs", leaf) for leaf in jax.tree.leaves(in_X))]
    for name, gradient in named:
        _require(
            not is_float(gradient) or np.isfinite(gradient).all(),
            f"has a gradient in {name} that is not finite. If it takes the root of a squared "
            "distance, use kj.distance",
        )

    require_same(jax.jit(lambda k, X: k(X))(kernel, X), K, "changes under jit")
    twice = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), (kernel, X))
    require_same(jax.vmap(lambda k, X: k(X))(*twice)[1], K, "changes under vmap")


def _require(condition: Any, failure: str) -> None:
    if not condition:
        raise AssertionError(f"The kernel {failure}.")
