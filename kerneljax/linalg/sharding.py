"""Running a sweep on several devices, each on its own share of the rows.

A sweep asks `devices_of` its rows, and hands them a call to itself: inside that call there is one
device. Nothing here knows about tiles or kernels.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import n_rows, padded, take
from kerneljax.core.closures import hoisted
from kerneljax.core.mesh import Axes, as_varying, mesh_of, varying_axes

# Points and their weights. Padding has weights of zero, and must add nothing.
Side = tuple[PyTree, PyTree]


class Transposed(NamedTuple):
    """Marks a matrix that has a column for each row, and is too large to copy."""

    matrix: Array


def along_rows(function: Callable[[Array, int], Any], rows: PyTree) -> PyTree:
    """`function(leaf, axis)` for each leaf, with the axis along which its rows lie."""

    def visit(node: Any) -> Any:
        is_marked = isinstance(node, Transposed)
        return Transposed(function(node.matrix, 1)) if is_marked else function(node, 0)

    return jax.tree.map(visit, rows, is_leaf=lambda node: isinstance(node, Transposed))


def window(rows: PyTree, start: Any, size: int) -> PyTree:
    """`size` consecutive rows."""
    return along_rows(lambda x, axis: lax.dynamic_slice_in_dim(x, start, size, axis), rows)


class Devices(NamedTuple):
    """The devices along some axes of a mesh, in a ring."""

    mesh: AbstractMesh
    axes: Axes

    @property
    def size(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    def map(self, function: Callable[..., PyTree], rows: PyTree, *sides: Side) -> PyTree:
        """`function(rows, *sides)` on each device's share of them, with a result for each row."""
        results = self._run(lambda own, *rest: function(own[0], *rest), (rows, None), *sides)
        return take(results, slice(n_rows(rows)))

    def sum(self, function: Callable[..., PyTree], *sides: Side) -> PyTree:
        """The sum over the devices of `function(*sides)` on their shares."""
        parts = self._run(lambda *shares: take(function(*shares), None), *sides)
        return jax.tree.map(lambda part: part.sum(axis=0), parts)

    def _run(self, function: Callable[..., PyTree], *sides: Side) -> PyTree:
        shared, rebuild = hoisted(function)
        shares = [(self._even(points), self._even(w, zeros=True)) for points, w in sides]

        def local(shared: list[Array], shares: list[Side]) -> PyTree:
            return rebuild(shared)(*shares)

        if not self.mesh.manual_axes:
            specs = PartitionSpec(), along_rows(lambda _, axis: self._spec(axis), shares)
            options = {"mesh": self.mesh, "in_specs": specs, "out_specs": self._spec(0)}
            return jax.shard_map(local, check_vma=False, **options)(shared, shares)
        # In the caller's own shard_map, every device holds all the rows.
        sizes = [n_rows(side) // self.size for side in shares]
        own = [window(side, self.index() * n, n) for side, n in zip(shares, sizes, strict=True)]
        return lax.all_gather(local(shared, own), self.axes, tiled=True)

    def _even(self, rows: PyTree, *, zeros: bool = False) -> PyTree:
        return along_rows(lambda x, axis: padded(x, self.size, axis, zeros=zeros), rows)

    def _spec(self, axis: int) -> PartitionSpec:
        return PartitionSpec(*[None] * axis, self.axes)

    def spread(self, array: Array, axis: int = 0) -> Array:
        """Have XLA keep a share of `array` on each device."""
        return lax.with_sharding_constraint(array, NamedSharding(self.mesh, self._spec(axis)))

    def matvec(self, product: Callable[..., Array], rows: PyTree, columns: Side) -> Array:
        """`product(rows, *columns)`, which is a sum over the columns for each row."""
        # A side that is no larger than a share of the other is kept whole on every device.
        if n_rows(columns) * self.size <= n_rows(rows):
            return self.map(lambda own: product(own, *columns), rows)
        if n_rows(rows) * self.size <= n_rows(columns):
            return self.sum(lambda own: product(rows, *own), columns)

        def band(rows: PyTree, columns: Side) -> Array:
            # The gradient fetches each share again, and so need not store them all.
            @functools.partial(jax.checkpoint, prevent_cse=False)  # pyright: ignore
            def part(source: Array) -> Array:
                return product(rows, *self.fetched(columns, source))

            sources = jnp.arange(self.size)
            zeros = jnp.zeros_like(columns[1], shape=(n_rows(rows), *columns[1].shape[1:]))
            return lax.scan(lambda total, i: (total + part(i), None), zeros, sources)[0]

        return self.map(band, rows, columns)

    # What a device calls while it works on its share.

    def index(self) -> Array:  # pyright: ignore
        return lax.axis_index(self.axes)

    def passed_on(self, share: PyTree) -> PyTree:
        """The share of the next device in the ring."""
        return lax.ppermute(share, self.axes, [((i + 1) % self.size, i) for i in range(self.size)])

    def fetched(self, share: PyTree, source: Array) -> PyTree:
        """The share of the device `source`."""

        def fetch(leaf: Array) -> Array:
            own = jnp.where(self.index() == source, leaf, jnp.zeros_like(leaf))
            return lax.psum(own, self.axes).astype(leaf.dtype)

        return as_varying(jax.tree.map(fetch, share), varying_axes(share))


def devices_of(rows: PyTree, axes: Axes = ()) -> Devices | None:
    """The devices that are to share a sweep over `rows`, or None if there is only one.

    Those are all of the mesh. In the caller's own `shard_map` they are those along `axes`, all of
    which must hold the same rows.
    """
    mesh = mesh_of(rows)
    is_ours = not mesh.manual_axes and not mesh.explicit_axes
    devices = Devices(mesh, mesh.axis_names if is_ours else axes)
    return devices if devices.size > 1 and not (is_ours and _is_taken(mesh)) else None


def _is_taken(mesh: AbstractMesh) -> bool:
    """Whether a `vmap` over a sharded batch of problems has the devices already."""
    probe = jax.shard_map(
        lambda: None, mesh=mesh, in_specs=(), out_specs=None, axis_names=set(mesh.axis_names)
    )
    try:
        jax.eval_shape(probe)
    except ValueError:
        return True
    return False
