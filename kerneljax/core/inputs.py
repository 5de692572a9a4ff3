"""The one way in for users' data: conversion, and checks of shapes and of concrete values."""

import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import (
    USE_X64,
    by_row,
    float_dtype,
    is_float,
    is_traced,
    n_rows,
    on_device,
)
from kerneljax.core.failure import NumericalError
from kerneljax.core.mesh import is_finite, on_host, settled


class Rows(NamedTuple):
    """Checked inputs, with what only the host knows about them."""

    name: str
    values: PyTree
    mask: Array | None
    columns: tuple[str, ...] | None
    # For each leaf, what the cast to float32 took off its values, where that may matter.
    rounding: list[np.ndarray | None] | None

    @property
    def n(self) -> int:
        return n_rows(self.values)

    @property
    def weights(self) -> Array | None:
        """The mask as ones and zeros, if there is one."""
        return None if self.mask is None else self.mask.astype(float_dtype())


def as_rows(X: Any, name: str = "X", mask: Any = None, mask_name: str = "mask") -> Rows:
    """`X` as `(n, d)` floats, or as a pytree of arrays with a leading axis `n`."""
    is_plain = _is_array_like(X)
    # A module is an encoding of our own making, whose integers are meant as such.
    keep_integers = not is_plain and not isinstance(X, tuple | dict)
    leaves, structure = jax.tree.flatten(
        X, is_leaf=lambda node: is_plain or isinstance(node, list) or not _is_container(node)
    )
    arrays = [as_numbers(leaf, name) for leaf in leaves]
    shapes = [array.shape for array in arrays]
    if not shapes or () in shapes or len({shape[0] for shape in shapes}) > 1:
        found = f"shape {shapes[0]}" if len(shapes) == 1 else f"shapes {shapes}"
        raise ValueError(f"{name} must have a leading axis with one row a point, but has {found}.")
    if shapes[0][0] == 0 or (is_plain and 0 in shapes[0]):
        raise ValueError(f"{name} has no {'features' if shapes[0][0] else 'rows'}: {shapes[0]}.")
    if is_plain and arrays[0].ndim == 1:
        arrays = [arrays[0][:, None]]
    mask = _as_mask(mask, mask_name, name, shapes[0])
    cast = [
        array if keep_integers and not is_float(array) else _cast(array, name, mask)
        for array in arrays
    ]
    rounding = None
    if not is_traced(mask):
        lost = [_rounding(*pair, mask) for pair in zip(arrays, cast, strict=True)]
        if any(error is not None for error in lost):
            rounding = lost
    values = jax.tree.unflatten(structure, [on_device(array) for array in cast])
    if mask is not None:
        mask = on_device(mask)
        values = _fill_masked(values, mask)
    columns = (
        tuple(str(column) for leaf in leaves for column in getattr(leaf, "columns", ())) or None
    )
    return Rows(name, values, mask, columns, rounding)


def as_values(values: Any, name: str, rows: Rows, *, max_ndim: int = 2) -> Array:
    """One number, or one row of numbers, for each of `rows`; zero where masked."""
    array = as_numbers(values, name)
    if max_ndim == 1 and array.shape[1:] == (1,):
        array = array[:, 0]
    if not 1 <= array.ndim <= max_ndim or len(array) != rows.n or 0 in array.shape:
        expected = f"({rows.n},)" + (f" or ({rows.n}, t)" if max_ndim == 2 else "")
        raise ValueError(
            f"{name} has shape {array.shape} but {rows.name} has shape {shape_of(rows.values)}. "
            f"Pass {name} as {expected}."
        )
    cast = _cast(array, name, rows.mask)
    # Models subtract the mean from their targets, so those need their variation intact.
    if name == "y" and not is_traced((array, rows.mask)) and array.dtype != cast.dtype:
        kept = slice(None) if rows.mask is None else on_host(rows.mask)
        exact = on_host(array)[kept].astype(np.float64)
        error = exact - on_host(cast)[kept]
        if len(exact) and _drowns(exact, error):
            raise NumericalError(
                f"{name} varies too little for its size to survive the cast to float32. Subtract "
                f"an offset from it. {USE_X64}"
            )
    if rows.mask is None:
        return on_device(cast)
    return jnp.where(by_row(rows.mask, cast), cast, 0)  # pyright: ignore


def as_weights(weights: Any, name: str, rows: Rows) -> Array | None:
    """Non-negative weights, zero where masked; None if there are neither weights nor a mask."""
    if weights is None:
        return rows.weights
    values = as_values(weights, name, rows, max_ndim=1)
    if is_traced(values):
        return values * jnp.where(values < 0, jnp.nan, 1)
    if (smallest := np.min(on_host(values))) < 0:
        raise ValueError(f"{name} must be non-negative, but its least entry is {smallest:g}.")
    return values


def shard_rows(mesh: Mesh, *arrays: Any, fill: float = np.nan) -> tuple[Array, ...]:
    """Arrays from the host, split by rows over all devices of `mesh`, and last a mask of the rows.

    JAX needs equal shares, so the arrays are padded with `fill`: pass the mask on as `mask=`. For
    `matvec` and predictions, which take no mask, use `fill=0`. Every process gives the same arrays.
    They may be memory-mapped, and each process reads only its own rows.

    >>> mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    >>> X, y, mask = kj.shard_rows(mesh, [0, 1, 2], [0, 1, 0])
    >>> print(f"{kj.GP(kj.RBF(), 0.25).log_marginal_likelihood(X, y, mask=mask):.4f}")
    -3.5046
    """
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a mesh, as from jax.make_mesh, not {type(mesh).__name__}.")
    sources = [on_host(as_numbers(array, f"array {i}")) for i, array in enumerate(arrays)]
    shapes = [source.shape for source in sources]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0] or not shapes[0][0]:
        raise ValueError(f"The arrays must have the same, nonzero number of rows, not {shapes}.")
    n, sharding = shapes[0][0], NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    share = -(-n // mesh.size)

    def place(name: str, source: np.ndarray) -> Array:
        def read(index: Any) -> np.ndarray:
            exact = source[index[0]]
            dtype, filler = (bool, False) if exact.dtype == bool else (float_dtype(), fill)
            cast = np.full((share, *source.shape[1:]), filler, dtype)
            values = cast[: len(exact)]
            values[:] = exact
            if exact.size and exact.dtype != cast.dtype:
                kept = np.isfinite(values).reshape(len(exact), -1).all(axis=1)
                check_cast_against(Rows(name, values, kept, None, [_rounding(exact, values, kept)]))  # pyright: ignore
            return cast

        return jax.make_array_from_callback((share * mesh.size, *source.shape[1:]), sharding, read)

    placed = [place(f"array {i}", source) for i, source in enumerate(sources)]
    return *placed, place("mask", np.broadcast_to(True, n))


def check_cast_against(rows: Rows, length: Any = None) -> None:
    """Raise if the cast moved rows apart by much of `length`, by default each feature's spread."""
    if rows.rounding is None or is_traced((rows.values, length)):
        return
    kept = slice(None) if rows.mask is None else on_host(rows.mask)
    for leaf, error in zip(jax.tree.leaves(rows.values), rows.rounding, strict=True):
        if error is not None:
            moved = np.ptp(error[kept], axis=0)
            scale = (
                on_host(leaf)[kept].std(axis=0, dtype=np.float64)
                if length is None
                else np.asarray(length)
            )
            if np.any(moved > 4e-3 * scale):
                raise NumericalError(
                    f"The cast to float32 moves {rows.name} by up to {moved.max():.3g}, too much "
                    f"beside its spread. Subtract an offset from {rows.name}. {USE_X64}"
                )


def check_count(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
    return int(value)


def check_tolerance(value: Any, name: str) -> None:
    if value is not None and not (isinstance(value, numbers.Real) and 0 < float(value) < 1):
        raise ValueError(f"{name} must be a number between 0 and 1, not {value!r}.")


def check_same_features(
    rows: Rows, other: PyTree, other_name: str, other_columns: tuple[str, ...] | None
) -> None:
    """Raise unless the points of `rows` are of the same kind as those of `other`."""
    if None not in (rows.columns, other_columns) and rows.columns != other_columns:
        raise ValueError(
            f"{rows.name} has columns {rows.columns} but {other_name} has {other_columns}."
        )
    if _point_shapes(rows.values) != _point_shapes(other):
        raise ValueError(
            f"{rows.name} has shape {shape_of(rows.values)} but {other_name} has shape "
            f"{shape_of(other)}. Their points must have the same features."
        )


def shape_of(values: PyTree) -> Any:
    return jax.tree.map(np.shape, values)


def _point_shapes(values: PyTree) -> Any:
    # Encoded strings, graphs and sets are each padded to their own size, so only the type counts.
    leaves, structure = jax.tree.flatten(
        values, is_leaf=lambda node: not isinstance(node, tuple | dict)
    )
    return structure, [x.shape[1:] or (1,) if hasattr(x, "dtype") else type(x) for x in leaves]


def _is_container(node: Any) -> bool:
    return not jax.tree_util.all_leaves([node])


def _is_array_like(X: Any) -> bool:
    if isinstance(X, tuple):
        return all(isinstance(leaf, numbers.Number) for leaf in jax.tree.leaves(X)) and not any(
            isinstance(item, list | dict) for item in X
        )
    return isinstance(X, list) or not _is_container(X) or X is None


def as_numbers(values: Any, name: str) -> Any:
    """A NumPy array of the dtype given, or a JAX array if `values` is one or is traced."""
    if isinstance(values, jax.Array) or is_traced(values):
        array = settled(values if isinstance(values, jax.Array) else jnp.asarray(values))
    elif hasattr(values, "toarray"):
        raise TypeError(f"{name} is a sparse matrix. Pass {name}.toarray().")
    elif isinstance(values, np.ma.MaskedArray):
        array = np.ma.filled(values.astype(np.float64), np.nan)
    else:
        try:
            array = np.asarray(values)
            if array.dtype == object:
                if values is None or any(isinstance(item, str) for item in array.flat):
                    raise ValueError("it holds text" if array.ndim else "it is None")
                array = array.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind in "USMmc":
        hint = " For a string kernel, use kj.encode_strings." * (array.dtype.kind == "U")
        raise TypeError(f"{name} must hold real numbers, but has dtype {array.dtype}.{hint}")
    return array


def _as_mask(mask: Any, name: str, of: str, shape: tuple[int, ...]) -> Any:
    if mask is None:
        return None
    array = as_numbers(mask, name)
    if array.shape != shape[:1]:
        raise ValueError(f"{name} has shape {array.shape} but {of} has shape {shape}.")
    if array.dtype != bool and not is_traced(array) and not np.isin(on_host(array), (0, 1)).all():
        raise ValueError(f"{name} must hold True or False for each row.")
    return array.astype(bool)


def _cast(array: Any, name: str, mask: Any) -> Any:
    """`array` in the working dtype, copied if the user could still change it."""
    with np.errstate(over="ignore"):
        is_ready = isinstance(array, jax.Array) and array.dtype == float_dtype()
        cast = array if is_ready and not array.weak_type else array.astype(float_dtype())
    if is_traced((cast, mask)):
        return cast
    finite = is_finite(cast)
    if finite.all():
        return cast
    bad = ~on_host(finite.reshape(len(cast), -1).all(axis=1))
    bad &= True if mask is None else on_host(mask)
    if bad.any():
        row = int(np.argmax(bad))
        if is_finite(array)[row].all():
            raise NumericalError(f"Row {row} of {name} overflows float32. {USE_X64}")
        raise ValueError(f"{name} has NaN or infinity in {bad.sum()} rows, first in row {row}.")
    return cast


def _drowns(values: np.ndarray, error: np.ndarray) -> bool:
    """Whether `error` varies by over 5% as much as a column of `values`."""
    # A deviation is at least the range over sqrt(2n), which is quicker to find.
    if np.abs(error).max() * (2 * len(values)) ** 0.5 <= 0.05 * np.ptp(values, axis=0).min():
        return False
    return bool(np.any(error.std(0) > 0.05 * values.std(0) + 1e-12 * np.abs(values).max(0)))


def _rounding(exact: Any, cast: Any, mask: Any) -> np.ndarray | None:
    """What the cast lost, or None if that is small in itself and beside the points' spacing."""
    if is_traced((exact, cast)) or exact.dtype == cast.dtype or cast.dtype != np.float32:
        return None
    exact = np.asarray(on_host(exact), np.float64)
    kept = exact if mask is None else exact[on_host(mask)]
    if not len(kept):
        return None
    with np.errstate(invalid="ignore"):
        error = exact - on_host(cast)
    if mask is not None:
        error[~on_host(mask)] = 0
    spacing = (kept.max(axis=0) - kept.min(axis=0)) / len(kept)
    harmless = np.abs(error).max(axis=0) <= np.minimum(1e-6, 1e-3 * spacing)
    return None if harmless.all() else error.astype(np.float32)


@jax.jit
def _fill_masked(values: PyTree, mask: Array) -> PyTree:
    """Overwrite masked rows with a kept one, where any kernel and its gradient are finite."""

    def fill(leaf: Array) -> Array:
        # To index sharded rows by a traced number, XLA would gather them all.
        is_first = by_row(jnp.arange(len(mask)) == jnp.argmax(mask), leaf)
        first = jnp.sum(jax.lax.stop_gradient(leaf), 0, where=is_first).astype(leaf.dtype)
        filler = jnp.nan_to_num(first, posinf=0, neginf=0)
        return jnp.where(by_row(mask, leaf), leaf, filler)

    return jax.tree.map(fill, values)
