"""Users' functions and networks as pytrees of arrays.

A Python function may close over traced values, or over arrays that change later. As a static
argument of `jax.jit` it would leak the first and go stale on the second. So each public call
traces it afresh, into a `Traced`: what it closed over becomes leaves, and its program is compared
by structure, so that an equal program finds the code that is already compiled.
"""

import inspect
import os
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, subjaxprs
from jax.sharding import AbstractMesh, get_abstract_mesh, use_abstract_mesh
from jaxtyping import PyTree

from kerneljax.core.arrays import is_traced
from kerneljax.core.closures import hoisted
from kerneljax.core.mesh import as_varying, has_mesh, retyped, varying_axes

T = TypeVar("T")


class Foreign(eqx.Module):
    """Another library's module, with the leaves that are not arrays moved into the structure."""

    arrays: PyTree
    others: tuple[Any, ...] = eqx.field(static=True)
    structure: Any = eqx.field(static=True)

    @classmethod
    def wrap(cls, tree: PyTree) -> PyTree:
        if all(eqx.is_array(leaf) for leaf in jax.tree.leaves(tree)):
            return tree
        is_dynamic = lambda node: eqx.is_array(node) or _is_closure(node)  # noqa: E731
        arrays, rest = eqx.partition(tree, is_dynamic, is_leaf=_is_closure)
        others, structure = jax.tree.flatten(rest)
        return cls(arrays, tuple(others), structure)

    def unwrap(self) -> Any:
        """The module as it was given, with the present values of its arrays."""
        rest = jax.tree.unflatten(self.structure, self.others)
        # The module may index its own arrays, and must not take a function's constants for them.
        hide = lambda f: (lambda *a, **k: f(*a, **k)) if isinstance(f, Captured) else f  # noqa: E731
        arrays = jax.tree.map(hide, self.arrays, is_leaf=_is_closure)
        return eqx.combine(arrays, rest, is_leaf=_is_closure)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.unwrap()(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in self.__dataclass_fields__:
            raise AttributeError(name)
        return getattr(self.unwrap(), name)

    def __repr__(self) -> str:
        module = self.unwrap()
        return getattr(module, "__name__", f"{type(module).__name__}(...)")


def is_library_function(function: Any) -> bool:
    """Whether it is one of JAX's or Equinox's own, such as `jnp.tanh`, which holds no state."""
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    if package == "equinox":
        return inspect.isfunction(function) and function.__closure__ is None
    name = getattr(function, "__name__", "")
    return any(getattr(module, name, None) is function for module in (jax.numpy, jax.nn))


def _is_closure(node: Any) -> bool:
    return isinstance(node, Closure | Captured)


class Program:
    """A jaxpr that equals any other of the same structure."""

    def __init__(self, closed: ClosedJaxpr, outputs: Any, origin: Hashable) -> None:
        self.jaxpr, self.outputs = closed.jaxpr, outputs
        self._key = (_fingerprint(closed.jaxpr), outputs, origin)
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
    if _fingerprint(closed.jaxpr).has_users_rule:
        origin = origin, _pullback_fingerprint(closed)
    return Traced(constants, Program(closed, jax.tree.structure(outputs), origin))


def _pullback_fingerprint(closed: ClosedJaxpr) -> Hashable:
    """What tells apart two programs that differ only in their custom derivative rules."""
    shapes = [
        jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype)
        for v in (*closed.jaxpr.constvars, *closed.jaxpr.invars)
    ]  # pyright: ignore

    def gradient(*inputs: Any) -> Any:
        def total(inputs: Any) -> Any:
            n = len(closed.consts)
            outputs = jax.core.eval_jaxpr(closed.jaxpr, inputs[:n], *inputs[n:])  # pyright: ignore
            return sum((x.sum() for x in outputs if eqx.is_inexact_array(x)), 0.0)

        return jax.grad(total, allow_int=True)(inputs)

    try:
        return _by_value(jax.make_jaxpr(gradient)(*shapes))
    except (ValueError, TypeError, NotImplementedError):  # it has no gradient, or a traced rule
        return object()


class Closure(eqx.Module):
    """A Python function held by a module, to be traced at each use."""

    function: Callable[..., Any] = eqx.field(static=True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)


class Captured(eqx.Module):
    """A `Closure` after `capture`: one trace for each kind of call that was made to it.

    A function of padded items is kept as `function` too, since a later batch may be wider.
    """

    traces: tuple[Callable[..., Any], ...]
    signatures: tuple[Hashable, ...] = eqx.field(static=True)
    name: str = eqx.field(static=True)
    function: Callable[..., Any] | None = eqx.field(static=True, default=None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arrays, signature = _split_call(args, kwargs)
        if signature in self.signatures:
            return self.traces[self.signatures.index(signature)](*arrays)
        if self.function is None or (traced := self._retraced(args, kwargs)) is None:
            raise ValueError(
                f"The function {self.name} was fitted on points of another shape or dtype than "
                f"{[jax.typeof(array) for array in arrays]}. To accept both, make it a kj.Module."
            )
        return traced(*arrays)

    def _retraced(self, args: tuple, kwargs: dict) -> Traced | None:
        """A trace for new shapes with the constants as they were fitted, if those still apply."""
        (arrays, (structure, kinds)), fitted = _split_call(args, kwargs), self.traces[0]
        old_structure, old_kinds = cast(tuple, self.signatures[0])
        if structure != old_structure or len(kinds) != len(arrays) or type(fitted) is not Traced:
            return None
        call = _on_arrays(self.function, args, kwargs)
        again = _meshless(call, *(jax.ShapeDtypeStruct(*kind) for kind in old_kinds))
        new = _meshless(call, *arrays)
        if again.program != fitted.program:
            raise ValueError(f"The function {self.name} has changed since it was fitted.")
        is_same = _by_value(again.constants) == _by_value(new.constants)
        return Traced(fitted.constants, new.program) if is_same else None

    def __repr__(self) -> str:
        return self.name


def capture(tree: T, use: Callable[[T], Any]) -> T:
    """`tree` with each `Closure` replaced by traces of the calls that `use(tree)` makes to it."""
    nodes, structure = jax.tree.flatten(tree, is_leaf=lambda node: isinstance(node, Closure))
    calls: dict[int, dict] = {i: {} for i, node in enumerate(nodes) if isinstance(node, Closure)}
    if not calls:
        return tree
    kept = {}

    def recorder(i: int) -> Closure:
        def record(*args: Any, **kwargs: Any) -> Any:
            arrays, signature = _split_call(args, kwargs)
            if signature not in calls[i]:
                call = _on_arrays(nodes[i].function, args, kwargs)
                calls[i][signature] = traced = _trace_for_any_mesh(call, arrays)
                if _has_padding(args) and not is_traced(traced):
                    kept[i] = nodes[i].function
            return retyped(calls[i][signature])(*arrays)

        return Closure(record)

    recording = [recorder(i) if i in calls else node for i, node in enumerate(nodes)]
    jax.eval_shape(lambda: use(jax.tree.unflatten(structure, recording)))
    for i, own in calls.items():
        nodes[i] = Captured(retyped(tuple(own.values())), tuple(own), repr(nodes[i]), kept.get(i))
    return jax.tree.unflatten(structure, nodes)


def _has_padding(tree: PyTree) -> bool:
    is_padded = lambda node: getattr(type(node), "is_padded", False)  # noqa: E731
    return any(map(is_padded, jax.tree.leaves(tree, is_leaf=is_padded)))


def _on_arrays(function: Any, args: tuple, kwargs: dict) -> Callable[..., Any]:
    """`function` on arguments like these, as a function of their arrays alone."""
    rest = eqx.filter((args, kwargs), _is_jax_array, inverse=True)
    layout = jax.tree.structure(eqx.filter((args, kwargs), _is_jax_array))

    def call(*arrays: Any) -> Any:
        given, named = eqx.combine(jax.tree.unflatten(layout, arrays), rest)
        return function(*given, **named)

    return call


def _meshless(function: Callable[..., Any], *args: Any) -> Traced:
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)
    with use_abstract_mesh(AbstractMesh((), ())):
        return trace(function, *shapes)


def _trace_for_any_mesh(function: Callable[..., Any], arrays: list[Any]) -> Callable[..., Any]:
    """A trace that is valid both inside and outside the `shard_map` of a sweep.

    It must mention no mesh, so arrays that lie on one become its arguments.
    """
    # In the caller's own shard_map no other is opened, and the types are as they will be.
    is_manual = bool(get_abstract_mesh().manual_axes)
    if not is_manual and not any(map(has_mesh, (traced := _meshless(function, *arrays)).constants)):
        return traced
    held, rebuild = hoisted(function)
    traced = (trace if is_manual else _meshless)(
        lambda held, *args: rebuild(held)(*args), as_varying(held, varying_axes(arrays)), *arrays
    )
    if not is_manual and any(map(has_mesh, traced.constants)):
        raise TypeError(
            "A function in the model uses an array on a mesh, which it keeps in an object that is "
            "not a pytree. Hold the array in a kj.Module, or close over it directly."
        )
    return jax.tree_util.Partial(_call, traced, held)


def _call(traced: Traced, held: list[Any], *args: Any) -> Any:
    return traced(as_varying(held, varying_axes(args)), *args)


def _is_jax_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array)


def _split_call(args: tuple, kwargs: dict) -> tuple[list[Any], Hashable]:
    leaves, structure = jax.tree.flatten((args, kwargs))
    kinds = tuple((x.shape, x.dtype) if _is_jax_array(x) else _by_value(x) for x in leaves)
    return [leaf for leaf in leaves if _is_jax_array(leaf)], (structure, kinds)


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
            return _by_value(np.asarray(atom.val)), atom.aval
        return numbers.setdefault(atom, len(numbers)), atom.aval

    lines: list[Hashable] = [tuple(map(name, [*jaxpr.constvars, *jaxpr.invars]))]
    has_users_rule = any(_fingerprint(inner).has_users_rule for inner in subjaxprs(jaxpr))
    for equation in jaxpr.eqns:
        parameters = equation.params.items()
        if equation.primitive.name.startswith(("custom_jvp", "custom_vjp", "custom_vmap")):
            # Their rules are new objects at every trace; the primal and its source identify them.
            parameters = [
                (key, (value, value.jaxpr.debug_info.func_src_info))
                for key, value in parameters
                if isinstance(value, ClosedJaxpr)
            ]
            sources = [source for _, (_, source) in parameters]
            has_users_rule |= not all(any(p in s for p in _LIBRARIES) for s in sources)
        atoms = tuple(map(name, [*equation.invars, *equation.outvars]))
        lines.append((equation.primitive, atoms, _by_value(list(parameters))))
    lines.append(tuple(map(name, jaxpr.outvars)))
    _fingerprints[jaxpr] = fingerprint = _Fingerprint([tuple(lines)])
    fingerprint.has_users_rule = has_users_rule
    return fingerprint


def _by_value(value: Any) -> Hashable:
    if isinstance(value, ClosedJaxpr):
        return _fingerprint(value.jaxpr), _by_value(value.consts)
    if isinstance(value, Jaxpr):
        return _fingerprint(value)
    if isinstance(value, tuple | list):
        return tuple(map(_by_value, value))
    if eqx.is_array(value):
        is_key = jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(value) if is_key else value)
        return array.shape, array.dtype, array.tobytes()
    return value if isinstance(value, Hashable) else object()
