"""Traces of functions that are compared by structure, so that equal ones share compiled code."""

import os
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal, subjaxprs


class Program:
    """A jaxpr that equals any other of the same structure."""

    def __init__(self, closed: Jaxpr, outputs: Any, origin: Hashable) -> None:
        # Its constants become its first inputs. Else JAX's caches would keep the data alive.
        self.jaxpr, self.outputs = closed.with_consts([]), outputs
        self._key = (_fingerprint(closed), len(closed.consts), outputs, origin)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key


class Traced(eqx.Module):
    """A function as it stood when traced, for arguments of one shape."""

    constants: list[Any]
    program: Program = eqx.field(static=True)

    def __call__(self, *args: Any) -> Any:
        leaves = jax.core.eval_jaxpr(self.program.jaxpr, self.constants, *jax.tree.leaves(args))  # pyright: ignore
        return jax.tree.unflatten(self.program.outputs, leaves)


def trace(function: Callable[..., Any], *args: Any) -> Traced:
    """Trace `function` for arguments shaped like `args`."""
    # JAX caches traces by function, so a new lambda is what makes this one fresh.
    closed, outputs = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*args)
    constants = [c if isinstance(c, jax.Array) else np.array(c) for c in closed.consts]
    origin = getattr(function, "__code__", None)
    if _fingerprint(closed).has_users_rule:
        origin = origin, _pullback_fingerprint(closed)
    return Traced(constants, Program(closed, jax.tree.structure(outputs), origin))


def _pullback_fingerprint(closed: Jaxpr) -> Hashable:
    """What tells apart two programs that differ only in their custom derivative rules."""
    slots: list[Any] = [*closed.constvars, *closed.invars]
    shapes = [jax.ShapeDtypeStruct(slot.aval.shape, slot.aval.dtype) for slot in slots]

    def gradient(*inputs: Any) -> Any:
        def total(inputs: Any) -> Any:
            n = len(closed.consts)
            outputs = jax.core.eval_jaxpr(closed, inputs[:n], *inputs[n:])  # pyright: ignore
            return sum((x.sum() for x in outputs if eqx.is_inexact_array(x)), 0.0)

        return jax.grad(total, allow_int=True)(inputs)

    try:
        return by_value(jax.make_jaxpr(gradient)(*shapes))
    except ValueError, TypeError, NotImplementedError:  # it has no gradient, or a traced rule
        return object()


class _Fingerprint(frozenset):
    """A one-element set around a nested tuple: unlike the tuple, it caches its hash."""

    has_users_rule = False


_LIBRARIES = tuple(
    os.path.dirname(path) + os.sep for path in (jax.__file__, os.path.dirname(__file__))
)


_fingerprints: weakref.WeakKeyDictionary[Any, _Fingerprint] = weakref.WeakKeyDictionary()


def _fingerprint(jaxpr: Jaxpr) -> _Fingerprint:
    if jaxpr in _fingerprints:
        return _fingerprints[jaxpr]
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return by_value(np.asarray(atom.val)), atom.aval
        return numbers.setdefault(atom, len(numbers)), atom.aval

    lines: list[Hashable] = [tuple(map(name, [*jaxpr.constvars, *jaxpr.invars]))]
    has_users_rule = any(_fingerprint(inner).has_users_rule for inner in subjaxprs(jaxpr))
    for equation in jaxpr.eqns:
        parameters = equation.params.items()
        if equation.primitive.name.startswith(("custom_jvp", "custom_vjp", "custom_vmap")):
            # Their rules are new objects at every trace; the primal and its source identify them.
            parameters = [
                (key, (value, value.debug_info.func_src_info))
                for key, value in parameters
                if isinstance(value, Jaxpr)
            ]
            sources = [source for _, (_, source) in parameters]
            has_users_rule |= not all(any(p in s for p in _LIBRARIES) for s in sources)
        atoms = tuple(map(name, [*equation.invars, *equation.outvars]))
        lines.append((equation.primitive, atoms, by_value(list(parameters))))
    lines.append(tuple(map(name, jaxpr.outvars)))
    _fingerprints[jaxpr] = fingerprint = _Fingerprint([tuple(lines)])
    fingerprint.has_users_rule = has_users_rule
    return fingerprint


def by_value(value: Any) -> Hashable:
    if isinstance(value, Jaxpr):
        return _fingerprint(value), by_value(value.consts)
    if isinstance(value, tuple | list):
        return tuple(map(by_value, value))
    if eqx.is_array(value):
        is_key = jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(value) if is_key else value)
        return array.shape, array.dtype, array.tobytes()
    return value if isinstance(value, Hashable) else object()
