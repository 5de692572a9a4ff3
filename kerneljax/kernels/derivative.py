"""The covariance of a function's values and derivatives."""

import math
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import as_columns, by_row, float_dtype, is_float, is_traced, n_rows
from kerneljax.core.encoded import Encoded, concatenate_rows, require
from kerneljax.core.fields import data
from kerneljax.core.inputs import as_rows, as_values, check_cast_against
from kerneljax.kernels.base import (
    DataScale,
    Kernel,
    TileKernel,
    all_parts,
    check_kernel_type,
    check_no_kink,
)
from kerneljax.kernels.pairs import Pairs, Points, as_vectors


class Derivatives(Encoded):
    """Each row stands for `value * f(point) + direction . grad f(point)`."""

    points: Array = data()
    value: Array = data()
    direction: Array = data()

    def of(self, function: Callable[[Array], Array]) -> Array:
        """What the rows stand for, for a function that treats each row of points alone."""
        values, slopes = jax.jvp(function, (self.points,), (self.direction,))
        return by_row(self.value, values) * values + slopes


def levels(X: PyTree) -> Array:
    """The constant function 1 at each row: zero where the row is a derivative."""
    parts = jax.tree.leaves(X, is_leaf=lambda node: isinstance(node, Derivatives))
    values = (part.value for part in parts if isinstance(part, Derivatives))
    return math.prod(values, start=jnp.ones(n_rows(X), float_dtype()))


def has_derivatives(kernel: Kernel) -> bool:
    return any(isinstance(part, Derivative) for part in all_parts(kernel))


def encode_derivatives(X: Any, feature: Any = None) -> Derivatives:
    """Inputs for `Derivative`: the function at `X`, or its derivative there in `feature`.

    `feature` is one number, or one for each row.

    >>> k = kj.Derivative(kj.Matern(nu=2.5))
    >>> print(f"{k(kj.encode_derivatives([1]), kj.encode_derivatives([0], 0))[0, 0]:.5f}")
    0.57644
    """
    rows = as_rows(X)
    check_cast_against(rows)
    X = as_vectors(rows.values)
    if feature is None:
        return Derivatives(X, jnp.ones(rows.n, X.dtype), jnp.zeros_like(X))
    feature = jnp.full(rows.n, feature) if np.ndim(feature) == 0 else feature
    direction = as_values(feature, "feature", rows, max_ndim=1)[:, None] == jnp.arange(X.shape[1])
    is_known = direction.any(axis=1)
    if not is_traced(is_known) and not is_known.all():
        raise ValueError(f"feature must be from 0 to {X.shape[1] - 1}, as X has shape {X.shape}.")
    value = jnp.where(is_known, 0, jnp.nan)  # a traced feature can only be refused by NaN
    return Derivatives(X, value.astype(X.dtype), direction.astype(X.dtype))


def stack_gradients(X: Any, y: Any, gradients: Any) -> tuple[Derivatives, Array]:
    """Values and `(n, d)` gradients at `X` as one data set: the values, then each feature's slopes.

    >>> X, y = kj.stack_gradients([0.0, 1.0], y=[1.0, 3.0], gradients=[2.0, 2.0])
    >>> post = kj.GP(kj.Derivative(100 * kj.RBF(3.0)), 0.01).condition(X, y)
    >>> print(f"{post.predict(kj.encode_derivatives([1.0], feature=0))[0]:.1f}")
    2.0
    """
    rows, values = as_rows(X), encode_derivatives(X)
    slopes = as_columns(as_values(gradients, "gradients", rows))
    if slopes.shape != values.points.shape:
        raise ValueError(f"gradients has shape {slopes.shape} but X has {values.points.shape}.")
    inputs = [values, *(encode_derivatives(values.points, k) for k in range(slopes.shape[1]))]
    return concatenate_rows(inputs), jnp.append(as_values(y, "y", rows, max_ndim=1), slopes.T)


class Derivative(TileKernel):
    """The covariance between values and first derivatives of a function whose kernel is `kernel`.

    Its inputs come from `encode_derivatives` and `stack_gradients`. An entry costs about four of
    the kernel's own, in any dimension. A GP's mean is differentiated too.

    >>> X = kj.encode_derivatives([0.0], feature=0)
    >>> float(kj.Derivative(kj.RBF(0.5))(X)[0, 0])
    4.0
    """

    kernel: Kernel

    def validate(self) -> None:
        check_kernel_type(self.kernel)
        check_no_kink(self.kernel, "Derivative", "kj.Matern(nu=2.5) or kj.RBF")

    def prepare(self, X: PyTree) -> PyTree:
        """The floats of the kernel's own points, their slopes along the directions, the rest."""
        X = require(X, Derivatives, self, "encode_derivatives")
        split = lambda X: eqx.partition(self.kernel.points(X), is_float)  # noqa: E731
        return jax.jvp(split, (X.points,), (X.direction,), has_aux=True)

    def evaluate(self, pairs: Pairs) -> Array:
        (a, da, rest_a), (b, db, rest_b) = pairs.prepared()
        if a.inputs.shape[1:] != b.inputs.shape[1:]:
            shapes = f"{a.inputs.shape} and {b.inputs.shape}"
            raise ValueError(f"The points must have the same features, but have shapes {shapes}.")
        left, right = pairs.spread(pairs.a.inputs.value, pairs.b.inputs.value)

        # A row stands for an operator, `value + d/d(direction)`. Apply that of `b`, then of `a`.
        def on_right(a: Points) -> Array:
            def values(b: Points) -> Array:
                sides = eqx.combine(a, rest_a), eqx.combine(b, rest_b)
                inside = type(pairs)(*sides, self.kernel.needs(), strict=True)
                return jnp.asarray(self.kernel.evaluate(inside), float_dtype())

            K, slopes = jax.jvp(values, (b,), (db,))
            return K * right + slopes

        K, slopes = jax.jvp(on_right, (a,), (da,))
        return left * K + slopes

    def find(self, name: str) -> Kernel | None:
        found = self.kernel.find(name)
        return None if found is None else self.replace(kernel=found)

    def scaled_to(self, scale: DataScale) -> Self:
        return self.replace(kernel=self.kernel.scaled_to(scale._replace(X=scale.X.points)))
