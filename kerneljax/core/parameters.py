"""The trainable leaves of a pytree: finding them, showing them and freeing them of constraints."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import is_float
from kerneljax.core.fields import REAL, Constraint
from kerneljax.core.functions import Captured, Foreign
from kerneljax.core.module import Fixed, Module, as_parameter, describe, dynamic_fields, is_numeric


class _Leaf(NamedTuple):
    name: str
    value: Any
    constraint: Constraint | None  # None for data
    is_fixed: bool

    @property
    def trains(self) -> bool:
        return self.constraint is not None and not self.is_fixed and is_float(self.value)


def _leaves(
    node: Any, path: tuple[str, ...] = (), constraint: Constraint | None = REAL, fixed: bool = False
) -> Iterator[_Leaf]:
    """The leaves under `node`, in the order in which JAX flattens them."""
    if isinstance(node, Module):
        for field in dynamic_fields(node):
            is_data = constraint is None or "data" in field.metadata
            own = None if is_data else field.metadata.get("constraint", REAL)
            for label, child in node.labelled(field.name):
                yield from _leaves(child, (*path, label), own, fixed or node.is_fixed(field.name))
    elif isinstance(node, Fixed):
        yield from _leaves(node.value, path, constraint, True)
    elif isinstance(node, Foreign):
        yield from _leaves(node.arrays, path, constraint, fixed)
    elif isinstance(node, Captured):
        yield from _leaves(node.traces, path, None, True)
    elif jax.tree_util.all_leaves([node]):
        yield _Leaf(".".join(path), node, constraint, fixed)
    else:
        for keys, child in jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node):
            label = jax.tree_util.keystr(keys, simple=True)
            yield from _leaves(child, (*path, label), constraint, fixed)


def _with_arrays(tree: PyTree) -> PyTree:
    """`tree` with the numbers in its plain containers as arrays; modules see to their own."""

    def convert(path: Any, node: Any) -> Any:
        name = jax.tree_util.keystr(path, simple=True, separator=".") or "params"
        if isinstance(node, Fixed):
            return Fixed(_with_arrays(node.value)) if isinstance(node.value, float | list) else node
        if isinstance(node, bool) or (
            eqx.is_array(node) and not jnp.issubdtype(node.dtype, jnp.number)
        ):
            return node
        return as_parameter(name, node) if is_numeric(node) else node

    return jax.tree.map_with_path(convert, tree, is_leaf=lambda x: isinstance(x, eqx.Module))


class Rebuild(eqx.Module):
    """The inverse of `unconstrain`. A pytree, which holds the values that do not train."""

    kept: PyTree
    structure: Any = eqx.field(static=True)
    slots: tuple[tuple[str, Constraint] | None, ...] = eqx.field(static=True)

    def __call__(self, theta: dict[str, Array]) -> Any:
        slots = filter(None, self.slots)
        return self.with_trained([constraint.from_free(theta[name]) for name, constraint in slots])

    def trained(self, tree: PyTree) -> list[Array]:
        """The trainable leaves of a tree of this structure, on their natural scale."""
        return [leaf for slot, leaf in zip(self.slots, jax.tree.leaves(tree), strict=True) if slot]

    def with_trained(self, values: list[Array]) -> Any:
        """The inverse of `trained`."""
        kept = self.kept.unwrap() if isinstance(self.kept, Foreign) else self.kept
        new = iter(values)
        leaves = [next(new) if slot else old for slot, old in zip(self.slots, kept, strict=True)]
        return jax.tree.unflatten(self.structure, leaves)


def unconstrain(tree: PyTree) -> tuple[dict[str, Array], Rebuild]:
    """The trainable values of `tree` on the real line, by name, and the map back to a `tree`.

    Fixed values and data are not in `theta` at all, so that not even weight decay moves them.

    >>> theta, rebuild = kj.unconstrain(2.0 * kj.RBF(kj.fixed(3.0)))
    >>> print(f"{theta['scale']:.4f}")
    0.6931
    >>> rebuild({"scale": 0.0})
    Scaled(kernel=RBF(lengthscale=fixed(3)), scale=1)
    """
    tree = _with_arrays(tree)
    theta, slots, kept = {}, [], []
    for leaf in _leaves(tree):
        name = leaf.name
        if leaf.trains and leaf.constraint is not None:
            while name in theta:  # {"a.b": 1, "a": {"b": 2}}
                name += "'"
            theta[name] = leaf.constraint.to_free(leaf.value)
        slots.append((name, leaf.constraint) if leaf.trains else None)
        kept.append(None if leaf.trains else leaf.value)
    return theta, Rebuild(Foreign.wrap(kept), jax.tree.structure(tree), tuple(slots))


def unmarked(tree: PyTree) -> PyTree:
    """`tree` with the `fixed` marks taken off the values in its plain containers."""
    return jax.tree.map(
        lambda node: node.value if isinstance(node, Fixed) else node,
        tree,
        is_leaf=lambda node: isinstance(node, Fixed | Module),
    )


def parameter_table(tree: PyTree) -> str:
    """The name, value and constraint of each parameter, as text.

    >>> print(kj.parameter_table(kj.GP(2.0 * kj.RBF([1, 3]), mean=kj.fixed(0.0))))
    parameter                  value   constraint
    kernel.kernel.lengthscale  [1, 3]  positive
    kernel.scale               2       positive
    noise_variance             0.1     non-negative
    mean                       0       fixed
    """
    rows = [("parameter", "value", "constraint")] + [
        (leaf.name, describe(leaf.value), "fixed" if leaf.is_fixed else str(leaf.constraint))
        for leaf in _leaves(_with_arrays(tree))
        if leaf.constraint is not None and is_float(leaf.value)
    ]
    names, values = (max(len(row[i]) for row in rows) for i in (0, 1))
    return "\n".join(f"{name:{names}}  {value:{values}}  {kind}" for name, value, kind in rows)
