"""Chooses between the fused sweep and XLA's tiles, for a value and for its gradient."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import is_float, is_single, is_traced
from kerneljax.core.mesh import is_tracked
from kerneljax.core.rules import with_its_rule, with_transpose
from kerneljax.linalg.fused import program
from kerneljax.linalg.fused.formula import NotFusableError
from kerneljax.linalg.platform import tuning

# A function of arrays that closes over no traced value.
Flat = Callable[..., list[Array]]


def can_fuse(shape: tuple[int, int]) -> bool:
    return shape[0] * shape[1] >= tuning().fused_pairs and min(shape) >= 64 and is_single()


def fused(whole: Callable[[], PyTree], tiled: Callable[[], PyTree], shape: tuple[int, int]) -> Any:
    """`tiled()`, by fused sweeps if the hardware and the formula allow.

    `whole()` must compute the same from the whole matrix, of this shape. It is traced, never run.
    """
    # The kernel does not say how its results vary, which a checked shard_map must know.
    if not can_fuse(shape) or any(map(is_tracked, jax.sharding.get_abstract_mesh().manual_axes)):
        return tiled()
    (flat_whole, flat_tiled), values, structure = _opened(whole, tiled)
    fast = _fastest(flat_whole, flat_tiled, shape, values)
    call = flat_tiled if fast is None else _differentiable(fast, flat_whole, flat_tiled, shape)
    return structure.unflatten(call(*values))


def _opened(*thunks: Callable[[], PyTree]) -> tuple[list[Flat], list[Array], Any]:
    """The thunks as functions of all the traced values that any of them closes over."""
    traced = [jax.make_jaxpr(thunk, return_shape=True)() for thunk in thunks]
    values = {id(c): c for closed, _ in traced for c in closed.consts if is_traced(c)}
    places = {key: place for place, key in enumerate(values)}

    def opened(closed: Any) -> Flat:
        jaxpr, sources = closed.jaxpr, [places.get(id(c)) for c in closed.consts]
        constants = [None if is_traced(c) else c for c in closed.consts]

        @jax.jit  # for its cache of traces
        def function(*args: Array) -> list[Array]:
            filled = [c if i is None else args[i] for c, i in zip(constants, sources, strict=True)]
            return jax.core.eval_jaxpr(jaxpr, filled)  # pyright: ignore

        return function

    structure = jax.tree.structure(traced[-1][1])
    return [opened(closed) for closed, _ in traced], list(values.values()), structure


def _fastest(whole: Flat, tiled: Flat, shape: tuple[int, int], like: Sequence) -> Flat | None:
    """The fused form of `whole`, which has no derivatives; None if there is none."""
    # Importing Pallas takes a while, and only this needs it.
    from kerneljax.linalg.fused.mosaic import sweep

    def attempt(*values: Array) -> tuple[list[Array], list[Array]]:
        return program.run(jax.make_jaxpr(whole)(*values), values, shape, sweep)

    try:
        closed, (outputs, _) = jax.make_jaxpr(attempt, return_shape=True)(*like)
    except NotFusableError:
        return None

    @sequential_vmap
    def on_cuda(*values: Array) -> list[Array]:
        results = jaxpr_as_fun(closed)(*values)
        results, conditions = results[: len(outputs)], results[len(outputs) :]
        if not conditions:
            return results
        return lax.cond(jnp.stack(conditions).all(), lambda: results, lambda: tiled(*values))

    return lambda *values: lax.platform_dependent(*values, cuda=on_cuda, default=tiled)


def _differentiable(fast: Flat, whole: Flat, tiled: Flat, shape: tuple[int, int]) -> Flat:
    """`fast`, with a fused gradient. Forward mode and higher derivatives come from `tiled`."""
    call = jax.custom_jvp(jax.jit(fast))

    @functools.partial(call.defjvp, symbolic_zeros=True)
    def _(primals: tuple, tangents: tuple) -> tuple[list[Array], list[Array]]:
        n = len(primals)
        moves = [
            i for i, t in enumerate(tangents) if is_float(t) and not isinstance(t, SymbolicZero)
        ]

        def varied(function: Flat, values: Sequence[Array]) -> tuple[Callable, list[Array]]:
            def at(moving: list[Array]) -> list[Array]:
                changed = dict(zip(moves, moving, strict=True))
                return function(*(changed.get(i, value) for i, value in enumerate(values)))

            return at, [values[i] for i in moves]

        def push(changes: list[Array]) -> list[Array]:
            at, moving = varied(tiled, primals)
            return jax.jvp(at, (moving,), (changes,))[1]

        def pulled(function: Flat) -> Flat:
            return lambda *args: jax.vjp(*varied(function, args[:n]))[1](list(args[n:]))[0]

        def pull(cotangents: list[Array]) -> list[Array]:
            args = *primals, *cotangents
            return (_fastest(pulled(whole), pulled(tiled), shape, args) or pulled(tiled))(*args)

        values = with_its_rule(call, *primals)
        return values, with_transpose(push, pull, [tangents[i] for i in moves], values)

    return call
