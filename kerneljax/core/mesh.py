"""Public calls on arrays that span several devices.

JAX has three kinds of mesh axis. The numerics are written for `Auto` ones, on which XLA partitions
whatever the sweeps do not split themselves. `Explicit` ones are made `Auto` for the length of a
call. `Manual` ones mean that the caller is inside a `jax.shard_map` of their own.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import (
    AbstractMesh,
    AxisType,
    NamedSharding,
    PartitionSpec,
    get_abstract_mesh,
    reshard,
    use_abstract_mesh,
)
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import is_traced

Axes = tuple[str, ...]


def mesh_of(tree: PyTree) -> AbstractMesh:
    """The mesh that is set, or else that of the arrays in `tree`. It is empty on one device."""
    meshes = [get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in _arrays(tree))]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def on_any_mesh[F: Callable[..., Any]](function: F) -> F:
    """Let a public call take arrays that are sharded in any way."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = args, kwargs
        if jax.device_count() == 1 or (mesh := mesh_of(given)).empty:
            return function(*args, **kwargs)
        if mesh.manual_axes:
            return _on_own_rows(function, given)
        if not mesh.explicit_axes:
            args, kwargs = _map_arrays(_pinned, given)
            return function(*args, **kwargs)
        types = dict.fromkeys(mesh.explicit_axes, AxisType.Auto)
        with use_abstract_mesh(mesh.update_axis_types(types)):
            args, kwargs = _map_arrays(_pinned, retyped(given))
            result = function(*args, **kwargs)
        with use_abstract_mesh(mesh):
            return _map_arrays(lambda x: _sharded_like(x, given), result)

    return cast(F, call)


def _on_own_rows(function: Callable[..., Any], given: tuple) -> Any:
    axes = varying_axes(given)
    args, kwargs = as_varying(given, axes)
    try:
        return function(*args, **kwargs)
    except (TypeError, ValueError) as error:
        if not axes or "manual ax" not in str(error):  # JAX has no class for this error
            raise
        raise ValueError(
            f"Inside jax.shard_map, {function.__name__} sees only one device's rows along {axes}. "
            "For all rows, call it outside the map on the sharded arrays. For one result a device, "
            "pass check_vma=False to the map."
        ) from error


def has_mesh(array: Any) -> bool:
    return isinstance(array, jax.Array) and not jax.typeof(array).sharding.mesh.empty


def retyped(tree: PyTree) -> PyTree:
    """With `Auto` axes in place of `Explicit` ones, if the mesh that is set has them."""

    def retype(array: Array) -> Array:
        # A tracer that is on no mesh needs it too, so that its cotangent is converted back.
        own = jax.typeof(array).sharding.mesh
        is_other = own.explicit_axes or (own.empty and is_traced(array))
        return reshard(array, PartitionSpec()) if is_other else array

    return _map_arrays(retype, tree) if get_abstract_mesh().auto_axes else tree


def _sharded_like(array: Array, given: PyTree) -> Array:
    """An axis that is as long as some sharded rows is sharded as they are."""
    spec = ()
    for rows in map(jax.typeof, _arrays(given)):
        if any(rows.sharding.spec[:1]) and rows.shape[0] in array.shape:
            spec = (None,) * array.shape.index(rows.shape[0]) + (rows.sharding.spec[0],)
    return reshard(array, PartitionSpec(*spec)) if has_mesh(array) else array


def _pinned(array: Array) -> Array:
    """A `jit` that only closes over a sharded array would else compile for one device."""
    return jax.lax.with_sharding_constraint(array, array.sharding) if _is_spread(array) else array


def _is_spread(array: Any) -> bool:
    return isinstance(array, jax.Array) and not is_traced(array) and len(array.devices()) > 1


def settled(array: Array) -> Array:
    """An input, made safe outside `on_any_mesh` too: there, `Explicit` shards are gathered."""
    sharding = jax.typeof(array).sharding
    if any(sharding.spec):
        mesh = sharding.mesh if is_traced(array) else cast(NamedSharding, array.sharding).mesh
        array = reshard(array, NamedSharding(mesh, PartitionSpec()))
    return _pinned(array)


def on_host(array: Any) -> np.ndarray:
    """`np.asarray`, even if other processes hold some of it. They must all make this call."""
    if _is_spread(array) and not array.is_fully_addressable and not array.is_fully_replicated:
        array = jax.device_put(array, NamedSharding(array.sharding.mesh, PartitionSpec()))
    return np.asarray(array)


def is_finite(array: Any) -> Any:
    """For a concrete array. Shards are tested where they lie."""
    return jnp.isfinite(array) if _is_spread(array) else np.isfinite(np.asarray(array))


def varying_axes(tree: PyTree) -> Axes:
    """Inside a `shard_map` that keeps track, the axes along which `tree` differs by device."""
    axes = get_abstract_mesh().manual_axes
    types = [jax.typeof(x).manual_axis_type for x in _arrays(tree)] if axes else []
    return tuple(axis for axis in axes if any(axis in kind.varying for kind in types))


def is_tracked(axis: str) -> bool:
    """Whether the `shard_map` over `axis` has `check_vma` on."""
    return axis in varying_axes(as_varying(jnp.zeros(()), (axis,)))


def as_varying(tree: PyTree, axes: Axes) -> PyTree:
    """Mark `tree` as differing by device, so that a gradient in it is not summed over them."""

    def mark(array: Array) -> Array:
        missing = tuple(axis for axis in axes if axis not in varying_axes(array))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    return _map_arrays(mark, tree) if axes else tree


def _arrays(tree: PyTree) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]


def _map_arrays(function: Callable[[Array], Array], tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: function(x) if isinstance(x, jax.Array) else x, tree)
