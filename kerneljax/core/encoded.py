"""Inputs that are not vectors, as padded arrays."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import float_dtype, is_traced, n_rows, take
from kerneljax.core.module import Module


class Encoded(Module):
    """Items with a leading axis on each leaf, which index like an array.

    Further axes are padded with zeros, each batch to its own width. Leaves are floats, so that
    `jax.grad` takes a fitted model that holds them.
    """

    is_padded: ClassVar[bool] = True

    def __len__(self) -> int:
        return n_rows(self)

    def __getitem__(self, index: Any) -> Self:
        # NumPy refuses an index that is out of range, where JAX would clamp it.
        return take(self, index if is_traced(index) else np.arange(len(self))[index])


def require[E: Encoded](X: Any, kind: type[E], kernel: Any, maker: str) -> E:
    if not isinstance(X, kind):
        raise TypeError(
            f"{type(kernel).__name__} needs inputs from kj.{maker}, but got "
            f"{'an array' if isinstance(X, jax.Array) else type(X).__name__}."
        )
    return X


def as_items(items: Any, name: str) -> list[Any]:
    if isinstance(items, str | bytes | dict) or hasattr(items, "edges"):
        raise TypeError(f"{name} must be a list of them, not a single {type(items).__name__}.")
    if getattr(items, "columns", None) is not None:
        raise TypeError(f"{name} must be one column, not a table of shape {items.shape}.")
    if not (items := list(items)):
        raise ValueError(f"{name} has no items.")
    return items


def padded(items: Sequence[np.ndarray], filler: Any = 0) -> Array:
    """Ragged arrays stacked. The width is a multiple of 8, so that like batches compile once."""
    lengths = np.array([len(item) for item in items])
    width = max(8, -(-lengths.max() // 8) * 8)
    stacked = np.full((len(items), width, *items[0].shape[1:]), filler, float_dtype())
    stacked[np.arange(width) < lengths[:, None]] = np.concatenate(items)
    return jnp.asarray(stacked)


def concatenate_rows(batches: Sequence[PyTree]) -> PyTree:
    """One batch after another, with encoded items padded to the widest."""

    def join(*leaves: Array) -> Array:
        shape = np.max([leaf.shape for leaf in leaves], axis=0)
        widths = ([(0, 0), *((0, int(extra)) for extra in (shape - x.shape)[1:])] for x in leaves)
        return jnp.concatenate(list(map(jnp.pad, leaves, widths, strict=True)))

    return jax.tree.map(join, *batches)
