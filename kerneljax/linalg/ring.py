"""Sums over tiles on several devices: the columns go round a ring, and their gradient with them."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import padded
from kerneljax.core.mesh import Axes
from kerneljax.linalg import sums
from kerneljax.linalg.sharding import Devices, Side, devices_of
from kerneljax.linalg.sums import Term, only, value_and_gradient, value_only, with_gradient

# block(the device that the columns are from, parameters, rows, columns)
Block = Callable[[Array, PyTree, Side, Side], Array]


def tile_sum(
    term: Term, parameters: PyTree, rows: Side, columns: Side | None = None, axes: Axes = ()
) -> Array:
    """`sums.tile_sum`, split over `devices_of(rows, axes)`."""
    devices = devices_of((rows, columns), axes)
    if devices is None:
        return sums.tile_sum(term, parameters, rows, columns)
    if columns is None:
        return _symmetric(
            devices, functools.partial(sums.tile_sum, term), with_gradient, parameters, rows
        )

    def block(_: Array, parameters: PyTree, own: Side, other: Side) -> Array:
        return sums.tile_sum(term, parameters, own, other)

    tour = functools.partial(_tour, devices, block, 0)
    return devices.sum(lambda *own: with_gradient(tour, (parameters, *own)), rows, columns)


def tile_sums(term: Term, parameters: PyTree, rows: Side) -> Array:
    """`sums.tile_sums`, split over the devices of `rows`."""
    if (devices := devices_of(rows)) is None:
        return sums.tile_sums(term, parameters, rows)
    return _symmetric(
        devices, functools.partial(sums.tile_sums, term), value_only, parameters, rows
    )


def _symmetric(
    devices: Devices,
    total: Callable[..., Array],
    run: Callable[..., Array],
    parameters: PyTree,
    rows: Side,
) -> Array:
    def block(source: Array, parameters: PyTree, own: Side, other: Side) -> Array:
        # Two devices see each block off the diagonal, and they take half of it each.
        is_first = devices.index() < source
        sides = (own, _half(other, 0)), (other, _half(own, 1))
        return 2 * total(parameters, *jax.tree.map(lambda a, b: jnp.where(is_first, a, b), *sides))

    tour = functools.partial(_tour, devices, block, 1)
    return devices.sum(lambda own: total(parameters, own) + run(tour, (parameters, own, own)), rows)


def _half(side: Side, which: int) -> Side:
    def cut(tree: PyTree, zeros: bool) -> PyTree:
        return jax.tree.map(lambda leaf: jnp.split(padded(leaf, 2, zeros=zeros), 2)[which], tree)

    return cut(side[0], False), cut(side[1], True)


def _tour(
    devices: Devices, block: Block, first: int, arguments: PyTree, moves: PyTree
) -> tuple[Array, PyTree]:
    """The sum of `block` over the columns of the devices that are `first` or more places on.

    Each device gets the whole gradient in its own columns, so it is only the sum of the results
    over the devices that has the right derivative.
    """

    def step(carry: PyTree, distance: Array) -> tuple[PyTree, Array]:
        (columns, gradients), source = carry, (devices.index() + distance) % devices.size
        # Else JAX may take out of the loop, and stores, what each tile needs of the rows.
        local = jax.lax.optimization_barrier((*arguments[:2], columns))
        value, changes = value_and_gradient(lambda *a: block(source, *a), local, moves)
        *kept, travelling = jax.tree.map(jnp.add, gradients, changes)
        return (devices.passed_on(columns), (*kept, devices.passed_on(travelling))), value

    columns = devices.passed_on(arguments[2]) if first else arguments[2]
    start = columns, jax.tree.map(jnp.zeros_like, only(moves, arguments))
    (_, gradients), values = jax.lax.scan(step, start, jnp.arange(first, devices.size))
    return values.sum(axis=0), gradients
