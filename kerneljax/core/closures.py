"""The arrays that a function closes over, so that they can be passed as arguments.

An array on a mesh should enter `shard_map` as an argument, with its sharding stated. There
`jax.closure_convert` does not help, because a trace made outside the map is not valid inside it.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array

Function = Callable[..., Any]


def hoisted(function: Function) -> tuple[list[Array], Callable[[list[Array]], Function]]:
    """The arrays in `function`, and what makes a copy of it that has others in their place."""
    found: dict[int, Array] = {}
    _with_arrays(lambda array: found.setdefault(id(array), array), function)

    def rebuild(arrays: list[Array]) -> Function:
        replacements = dict(zip(found, arrays, strict=True))
        return _with_arrays(lambda array: replacements[id(array)], function)

    return list(found.values()), rebuild


def _with_arrays(change: Callable[[Array], Array], tree: Any, parents: tuple = ()) -> Any:
    """`jax.tree.map` on arrays, which also looks into closures, partials and bound methods."""

    def visit(node: Any) -> Any:
        inside = functools.partial(_with_arrays, change, parents=(*parents, node))
        if isinstance(node, jax.Array):
            return change(node)
        if isinstance(node, functools.partial):
            return functools.partial(inside(node.func), *inside(node.args), **inside(node.keywords))
        if isinstance(node, types.MethodType):
            return types.MethodType(node.__func__, inside(node.__self__))
        if not isinstance(node, types.FunctionType) or node in parents:
            return node
        cells = node.__closure__ and tuple(_refilled(cell, inside) for cell in node.__closure__)
        scope = node.__globals__ | inside(_own_globals(node))
        copy = types.FunctionType(node.__code__, scope, None, inside(node.__defaults__), cells)
        copy.__kwdefaults__ = node.__kwdefaults__
        return copy

    return jax.tree.map(visit, tree)


def _own_globals(function: types.FunctionType) -> dict[str, Any]:
    """The globals that it names, but for functions from elsewhere. Our own code keeps no arrays."""
    scope, module = function.__globals__, function.__module__ or ""
    if module.partition(".")[0] in ("kerneljax", "jax", "equinox"):
        return {}
    named = {name: scope[name] for name in function.__code__.co_names if name in scope}
    return {
        name: value
        for name, value in named.items()
        if not isinstance(value, types.FunctionType) or value.__module__ == module
    }


def _refilled(cell: types.CellType, change: Function) -> types.CellType:
    is_unassigned = cell == types.CellType()
    return cell if is_unassigned else types.CellType(change(cell.cell_contents))
