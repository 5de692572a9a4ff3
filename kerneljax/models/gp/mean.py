"""The prior mean of a GP: a constant, one constant for each output, or a function of one point."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import at_full_precision, float_dtype, n_rows, take
from kerneljax.core.functions import capture
from kerneljax.kernels.derivative import Derivatives


def mean_at(mean: Any, X: PyTree, outputs: tuple[int, ...] | None = None) -> Array:
    """The mean at each row, `(n, *outputs)`. With no `outputs`, the mean itself decides them."""
    parts, structure = jax.tree.flatten(X, is_leaf=lambda node: isinstance(node, Derivatives))
    for i, part in enumerate(parts):
        if isinstance(part, Derivatives):
            at = lambda x, i=i: jax.tree.unflatten(structure, [*parts[:i], x, *parts[i + 1 :]])  # noqa: E731
            return part.of(lambda points, at=at: mean_at(mean, at(points), outputs))
    n = n_rows(X)
    if callable(mean):
        values = jnp.asarray(jax.vmap(at_full_precision(mean))(X), float_dtype())
    else:
        values = jnp.broadcast_to(mean, (n, *mean.shape))
    own = () if values.size == n else values.shape[1:]
    outputs = own if outputs is None else outputs
    if len(own) > 1 or own not in ((), outputs):
        raise ValueError(
            f"mean has shape {own} for each point but y has shape {(n, *outputs)}. It must be a "
            "scalar, or have one entry for each column of y."
        )
    return jnp.broadcast_to(values.reshape(n, *(own or [1] * len(outputs))), (n, *outputs))


def captured(mean: Any, X: PyTree) -> Any:
    return capture(mean, lambda mean: mean_at(mean, take(X, slice(1))))


def check_mean(mean: Any) -> None:
    if not callable(mean) and not isinstance(mean, jax.Array):
        raise TypeError(f"mean must be a number, a vector or a function, not {mean!r}.")
