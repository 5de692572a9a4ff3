"""From a pytree to a description that JSON can hold, and a list of arrays."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from kerneljax.core.functions import Captured, Closure, Foreign
from kerneljax.core.mesh import on_host
from kerneljax.io.classes import (
    LABELS,
    SEQUENCES,
    children,
    field_names,
    name_of,
    own_classes,
    settings,
)


class Writer:
    """Describes each node as a plain value, or as a dict whose first key is its kind."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        # An array that occurs twice is stored once. It is kept here, so that its id is not reused.
        self._seen: dict[int, tuple[Any, dict]] = {}

    def describe(self, node: Any, is_held: bool = True) -> Any:
        """The description of `node`.

        An unknown object that `is_held` by a model is taken for code, and only its name is kept.
        Elsewhere it would be data that is lost, so it is refused.
        """
        kind = type(node)
        if node is None or kind in (bool, int, float, str):
            return node
        if eqx.is_array(node):
            if id(node) not in self._seen:
                self._seen[id(node)] = node, self._array(node)
            return self._seen[id(node)][1]
        if kind in SEQUENCES.values():
            items = sorted(node, key=repr) if kind in (set, frozenset) else node
            return {kind.__name__: [self.describe(item, is_held) for item in items]}
        if kind is dict:
            return {"dict": [[self.describe(x, is_held) for x in pair] for pair in node.items()]}
        for name, label in LABELS.items():
            if isinstance(node, label.cls):
                return {name: label.to_plain(node)}
        if kind is Foreign:
            return {"foreign": self.describe(node.whole())}
        if kind is Captured:
            return self._function(node)
        if kind is Closure:
            return {"closure": name_of(node.function)}
        is_ours = own_classes().get(kind.__name__) is kind
        if not is_ours and jax.tree_util.all_leaves([node]):
            if not is_held:
                raise TypeError(
                    f"A {kind.__name__} is not a pytree, so its contents cannot be saved. Convert "
                    "it to arrays, or use pickle."
                )
            return {"object": name_of(node)}
        if is_ours or isinstance(node, eqx.Module):
            names = field_names(kind) or ()
            fields = {name: self.describe(getattr(node, name)) for name in names}
            return {"class" if is_ours else "custom": kind.__name__, "fields": fields}
        parts, structure = children(node)
        parts = {key: self.describe(child) for key, child in parts.items()}
        return {"pytree": kind.__name__, "settings": settings(structure), "children": parts}

    def _array(self, array: Any) -> dict[str, Any]:
        if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            data = self._array(jax.random.key_data(array))
            return {"key": str(jax.random.key_impl(array)), "data": data}
        values = on_host(array)
        if values.dtype.hasobject or values.dtype.names or isinstance(array, np.ma.MaskedArray):
            raise TypeError("A masked array, or one of objects or records, cannot be saved.")
        # NumPy's own format does not know bfloat16.
        self.arrays.append(
            values.view(f"u{values.itemsize}") if values.dtype.kind == "V" else values
        )
        kind = "array" if isinstance(array, jax.Array) else "numpy"
        kind = "scalar" if isinstance(array, np.generic) else kind
        return {kind: len(self.arrays) - 1, "dtype": str(values.dtype), "shape": values.shape}

    def _function(self, function: Captured) -> dict[str, Any]:
        """No code is stored: only its arrays, and results by which to know it again."""
        if function.is_batched():
            raise TypeError(
                f"The model was fitted under vmap and holds the function {function.name}, which "
                "closes over arrays. Save its members one by one, or make the function a kj.Module."
            )
        calls = function.calls()
        results = jax.tree.leaves([function(*args, **kwargs) for args, kwargs in calls])
        parts = {"calls": calls, "constants": jax.tree.leaves(function), "results": results}
        return {"function": function.name} | {k: self.describe(v) for k, v in parts.items()}
