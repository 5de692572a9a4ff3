"""Statistics inside a caller's `jax.shard_map`, where each device sees only its part of a batch."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.sharding import get_abstract_mesh
from jaxtyping import Array

from kerneljax.core.arrays import is_float
from kerneljax.core.failure import Info, Status
from kerneljax.core.mesh import Axes, is_tracked, on_any_mesh, varying_axes

AxisName = str | Axes | None


def over_global_batch[F: Callable[..., Any]](*samples: tuple[str, ...]) -> Callable[[F], F]:
    """Hand a statistic the rows of all devices, and as `axis_name` the axes that they came from.

    Each of `samples` names the arguments that describe the same rows.
    """

    def decorate(function: F) -> F:
        signature, inner = inspect.signature(function), on_any_mesh(function)

        @functools.wraps(function)
        def call(*args: Any, axis_name: AxisName = None, **kwargs: Any) -> Any:
            if not get_abstract_mesh().manual_axes and not axis_name:
                return inner(*args, **kwargs)
            others = signature.bind(*args, **kwargs).arguments
            groups = [{name: others.pop(name, None) for name in names} for names in samples]
            axes, rows = _batch_axes(axis_name, groups, others), {}
            for group in groups:
                # A sample that is known to be the same on all devices is whole already.
                along = tuple(a for a in axes if a in varying_axes(group) or not is_tracked(a))
                rows |= jax.lax.all_gather(_as_arrays(group), along, tiled=True) if along else group
            # The devices agree already. The mean lets JAX know that.
            return jax.lax.pmean(inner(**others, **rows, axis_name=axes), axes)

        return cast(F, call)

    return decorate


def of_one_kernel(kernel: Any, axes: Axes, value: Array, info: Info) -> tuple[Array, Info]:
    """The result, failed if the devices that each summed some of its pairs differ in `kernel`."""
    if not axes:
        return value, info
    leaves = filter(is_float, jax.tree.leaves(jax.lax.stop_gradient(kernel)))
    sizes = jnp.array([jnp.abs(leaf).sum() for leaf in leaves], value.dtype)
    is_same = jax.lax.pmin(sizes, axes) >= (1 - 1e-5) * jax.lax.pmax(sizes, axes)
    info = info.require(is_same.all(), Status.KERNELS_DIFFER)
    return info.guard(value), info


def never_pooled[F: Callable[..., Any]](function: F) -> F:
    """Refuse a part of a batch, whose statistic could be mistaken for that of the whole."""
    inner = on_any_mesh(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        rows = [arg for arg in (*args, *kwargs.values()) if not _is_setting(arg)]
        if axes := varying_axes(rows):
            raise ValueError(
                f"Inside jax.shard_map, {function.__name__} would see only one device's rows along "
                f"{axes}. For all rows, call it outside the map on the sharded arrays. For one "
                "result a device, pass check_vma=False to the map."
            )
        return inner(*args, **kwargs)

    return cast(F, call)


def _is_setting(argument: Any) -> bool:
    is_key = isinstance(argument, jax.Array) and jnp.issubdtype(argument.dtype, jax.dtypes.prng_key)
    return is_key or callable(argument)


def _batch_axes(axis_name: AxisName, rows: Any, others: Any) -> Axes:
    """The mesh axes over which the batch is split: as named, or else as the rows show."""
    manual = get_abstract_mesh().manual_axes
    if axis_name is not None:
        axes = (axis_name,) if isinstance(axis_name, str) else tuple(axis_name)
        if not set(axes) <= set(manual):
            raise ValueError(
                f"axis_name is {axis_name!r}, but the axes of the enclosing jax.shard_map are "
                f"{manual}. Outside one, leave it out: sharded arrays are taken whole."
            )
        return axes
    axes = varying_axes(rows)
    if not all(map(is_tracked, manual)):
        reason = "this map does not track which values differ between devices"
    elif set(axes) & set(varying_axes(others)):
        reason = "the kernel differs between devices too"
    else:
        return axes
    raise ValueError(
        f"The rows may or may not be parts of one batch, because {reason}. Pass as axis_name the "
        "axis over which the batch is split, or () for the statistic of each device's own rows."
    )


def _as_arrays(tree: Any) -> Any:
    return jax.tree.map(jnp.asarray, tree, is_leaf=lambda node: isinstance(node, list))
