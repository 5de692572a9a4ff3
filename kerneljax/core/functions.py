"""Users' functions and networks as pytrees of arrays.

A Python function may close over traced values, or over arrays that change later. As a static
argument of `jax.jit` it would leak the first and go stale on the second. So each public call
traces it afresh, into a `Traced`: what it closed over becomes leaves, and its program is compared
by structure, so that an equal program finds the code that is already compiled.
"""

import inspect
import math
from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Any, cast

import equinox as eqx
import jax
import numpy as np
from jax.sharding import AbstractMesh, get_abstract_mesh, use_abstract_mesh
from jaxtyping import PyTree

from kerneljax.core.arrays import at_full_precision, is_traced
from kerneljax.core.closures import hoisted
from kerneljax.core.mesh import as_varying, has_mesh, retyped, varying_axes
from kerneljax.core.programs import Traced, by_value, trace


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
        # The module may index its own arrays, and must not take a function's constants for them.
        hide = lambda f: (lambda *a, **k: f(*a, **k)) if isinstance(f, Captured) else f  # noqa: E731
        return jax.tree.map(hide, self.whole(), is_leaf=_is_closure)

    def whole(self) -> Any:
        """The inverse of `wrap`."""
        rest = jax.tree.unflatten(self.structure, self.others)
        return eqx.combine(self.arrays, rest, is_leaf=_is_closure)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.unwrap()(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in self.__dataclass_fields__:
            raise AttributeError(name)
        return getattr(self.unwrap(), name)

    def __reduce__(self) -> Any:
        # An Equinox module's structure does not survive pickling, though the module does.
        named = lambda x: _NameInJax(name) if (name := _name_in_jax(x)) else x  # noqa: E731
        return _unpickled, (jax.tree.map(named, self.whole(), is_leaf=_is_closure),)

    def __repr__(self) -> str:
        module = self.unwrap()
        return getattr(module, "__name__", f"{type(module).__name__}(...)")


class _NameInJax(str):
    """Stands in for a function such as `relu`, which pickle cannot find by its own name."""


def _unpickled(tree: PyTree) -> PyTree:
    found = lambda x: attrgetter(x)(jax) if isinstance(x, _NameInJax) else x  # noqa: E731
    return Foreign.wrap(jax.tree.map(found, tree, is_leaf=_is_closure))


def _name_in_jax(function: Any) -> str | None:
    name = getattr(function, "__name__", "")
    homes = (home for home in ("numpy", "nn") if vars(getattr(jax, home)).get(name) is function)
    return next((f"{home}.{name}" for home in homes), None)


def is_library_function(function: Any) -> bool:
    """Whether it is one of JAX's or Equinox's own, such as `jnp.tanh`, which holds no state."""
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    if package == "equinox":
        return inspect.isfunction(function) and function.__closure__ is None
    return _name_in_jax(function) is not None


def _is_closure(node: Any) -> bool:
    return isinstance(node, Closure | Captured)


class Closure(eqx.Module):
    """A Python function held by a module, to be traced at each use."""

    function: Callable[..., Any] = eqx.field(static=True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)


class Captured(eqx.Module):
    """A `Closure` after `capture`: one trace for each kind of call that was made to it.

    The `function` itself is kept if it can be pickled by name, or takes padded items, since a
    later batch of those may be wider. Any other would make an equal closure compile anew.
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
        arrays, (structure, kinds) = _split_call(args, kwargs)
        fitted = cast(Traced, self.traces[0])
        old_structure, old_kinds = cast(tuple, self.signatures[0])
        if structure != old_structure or len(kinds) != len(arrays) or type(fitted) is not Traced:
            return None
        call = _on_arrays(self.function, args, kwargs)
        again = _meshless(call, *(jax.ShapeDtypeStruct(*kind) for kind in old_kinds))
        new = _meshless(call, *arrays)
        if again.program != fitted.program:
            raise ValueError(f"The function {self.name} has changed since it was fitted.")
        is_same = by_value(again.constants) == by_value(new.constants)
        return Traced(fitted.constants, new.program) if is_same else None

    def calls(self) -> list[tuple[tuple, dict]]:
        """Arguments of each kind that it was traced for, filled with arbitrary fixed numbers."""

        def filled(kind: Any) -> Any:
            if not (isinstance(kind, tuple) and len(kind) == 2 and isinstance(kind[1], np.dtype)):
                return kind
            values = 0.5 + 0.4 * np.sin(1.0 + np.arange(math.prod(kind[0])))
            return jax.numpy.asarray(values.reshape(kind[0]).astype(kind[1]))

        signatures = cast(list[tuple], self.signatures)
        return [jax.tree.unflatten(layout, map(filled, kinds)) for layout, kinds in signatures]

    def is_batched(self) -> bool:
        """Whether `vmap` has given the arrays that it closed over a new axis."""
        traces: list[Any] = [f for f in self.traces if isinstance(f, Traced)]
        pairs = (zip(f.constants, f.program.jaxpr.invars, strict=False) for f in traces)
        return any(np.shape(x) != slot.aval.shape for own in pairs for x, slot in own)

    def __copy__(self) -> "Captured":
        return self

    def __deepcopy__(self, memo: dict) -> "Captured":
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.function is None or self.is_batched():
            raise TypeError(
                f"A model that was fitted with the function {self.name} cannot be pickled. Use "
                "kj.save, or make the function a kj.Module."
            )
        return recaptured, (Closure(self.function), self.calls(), jax.tree.leaves(self))

    def __repr__(self) -> str:
        return self.name


def capture[T](tree: T, use: Callable[[T], Any]) -> T:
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
                if (has_padding(args) or _has_name(nodes[i].function)) and not is_traced(traced):
                    kept[i] = nodes[i].function
            return retyped(calls[i][signature])(*arrays)

        return Closure(record)

    recording = [recorder(i) if i in calls else node for i, node in enumerate(nodes)]
    jax.eval_shape(lambda: use(jax.tree.unflatten(structure, recording)))
    for i, own in calls.items():
        nodes[i] = Captured(retyped(tuple(own.values())), tuple(own), repr(nodes[i]), kept.get(i))
    return jax.tree.unflatten(structure, nodes)


def recaptured(function: Closure | Captured, calls: list, constants: list[Any]) -> Captured:
    """`function` as traced for `calls`, with the arrays that it once closed over if they fit."""
    captured = cast(Captured, capture(function, lambda f: [f(*a, **k) for a, k in calls]))
    own, structure = jax.tree.flatten(captured)
    fit = list(map(np.shape, own)) == list(map(np.shape, constants))
    return jax.tree.unflatten(structure, constants) if fit else captured


def _has_name(function: Any) -> bool:
    return inspect.isfunction(function) and "<" not in function.__qualname__


def has_padding(tree: PyTree) -> bool:
    """Whether it holds encoded strings, graphs or sets."""
    is_padded = lambda node: getattr(type(node), "is_padded", False)  # noqa: E731
    return any(map(is_padded, jax.tree.leaves(tree, is_leaf=is_padded)))


def _on_arrays(function: Any, args: tuple, kwargs: dict) -> Callable[..., Any]:
    """`function` on arguments like these, as a function of their arrays alone."""
    rest = eqx.filter((args, kwargs), _is_jax_array, inverse=True)
    layout = jax.tree.structure(eqx.filter((args, kwargs), _is_jax_array))

    def call(*arrays: Any) -> Any:
        given, named = eqx.combine(jax.tree.unflatten(layout, arrays), rest)
        return at_full_precision(function)(*given, **named)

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


def _split_call(args: tuple, kwargs: dict) -> tuple[list[Any], tuple]:
    leaves, structure = jax.tree.flatten((args, kwargs))
    kinds = tuple((x.shape, x.dtype) if _is_jax_array(x) else by_value(x) for x in leaves)
    return [leaf for leaf in leaves if _is_jax_array(leaf)], (structure, kinds)
