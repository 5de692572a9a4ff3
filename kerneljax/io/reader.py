"""From a description back to a pytree. Whatever is code comes from the user's `like`."""

import contextlib
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from kerneljax.core.arrays import USE_X64, float_dtype
from kerneljax.core.functions import Captured, Closure, Foreign, recaptured
from kerneljax.core.module import Module
from kerneljax.features.base import FeatureKernel, FeatureMap
from kerneljax.io.classes import (
    LABELS,
    SEQUENCES,
    children,
    field_names,
    name_of,
    own_classes,
    settings,
)
from kerneljax.kernels.algebra import Sum
from kerneljax.kernels.base import Kernel, all_parts

# Where `like` has no counterpart to a node. None will not do, since a field may hold it.
NOTHING: Any = object()
# What a fitted model takes over from its model beside kernels, and can hold a user's code.
_SHARED = ("mean", "likelihood", "classes")
Shared = dict[str, list[Any]]


class Reader:
    """Walks a description and the user's `like` side by side.

    Where `like` has the saved type, the two are matched field by field. But a fitted model may be
    read like the kernel or model that it was fitted from, which has other fields. Its parts are
    then offered by name, in `shared`, to whichever fields of the fitted model they went into.

    Attributes:
        was_single: whether the file was written without x64, so that its float32 is widened.
    """

    def __init__(
        self, arrays: Mapping[str, np.ndarray], was_single: bool, shared: Shared | None = None
    ) -> None:
        self.arrays, self.was_single, self.shared = arrays, was_single, shared or {}
        self._used_shared = False

    def read(self, node: Any, like: Any, path: str = "") -> Any:
        """What `node` describes. `path` names it in errors."""
        if not isinstance(node, dict):
            return node
        kind, value = next(iter(node.items()))
        if kind in ("array", "numpy", "scalar"):
            return self._array(kind, node, like, path)
        if kind == "key":
            return jax.random.wrap_key_data(self.read(node["data"], NOTHING, path), impl=value)
        if kind in LABELS:
            return LABELS[kind].from_plain(value)
        if kind in SEQUENCES:
            return SEQUENCES[kind](self._items(value, like, path))
        if kind == "dict":
            items = {self.read(key, NOTHING, path): item for key, item in value}
            likes = like if isinstance(like, dict) else {}
            return {k: self.read(v, likes.get(k, NOTHING), f"{path}.{k}") for k, v in items.items()}
        if kind == "class":
            return self._own(own_classes()[value], node["fields"], like, path)
        if kind == "foreign":
            return Foreign.wrap(self.read(value, _plain(like), path))
        return self._code(kind, node, like, path)

    def _array(self, kind: str, node: dict, like: Any, path: str) -> Any:
        array = self.arrays[f"array_{node[kind]}"].view(jnp.dtype(node["dtype"]))
        array = array.reshape(node["shape"])
        if like is not NOTHING and like is not None and getattr(like, "shape", ()) != array.shape:
            found = f"shape {like.shape}" if eqx.is_array(like) else name_of(like)
            raise _mismatch(path, f"an array of shape {array.shape}", found)
        if kind != "array":
            return array if kind == "numpy" else array[()]
        narrow = jax.dtypes.canonicalize_dtype(array.dtype)
        is_exact = narrow == array.dtype or (
            array.dtype.kind in "iu" and np.array_equal(array.astype(narrow), array)
        )
        if not is_exact:
            raise ValueError(
                f"The file holds {array.dtype}, which JAX would round to {narrow}. {USE_X64}"
            )
        is_working = self.was_single and array.dtype == np.float32
        return jnp.asarray(array, float_dtype() if is_working else None)

    def _items(self, items: list, like: Any, path: str) -> list[Any]:
        likes = list(like) if isinstance(like, tuple | list) else []
        if len(likes) != len(items):
            if any(isinstance(item, eqx.Module) for item in likes):
                raise _mismatch(path, f"{len(items)} parts", len(likes))
            likes = [NOTHING] * len(items)
        return [self.read(item, likes[i], f"{path}.{i}") for i, item in enumerate(items)]

    def _own(self, cls: type, fields: dict, like: Any, path: str) -> Any:
        """One of our classes. For a fitted model, `like` may be what it was fitted from."""
        if issubclass(cls, Kernel) or not isinstance(like, Module) or type(like) is cls:
            return self._record(cls, fields, like, path)
        inside = Reader(self.arrays, self.was_single, _shared_parts(like))
        record = inside._record(cls, fields, NOTHING, path)
        if not inside._used_shared:
            raise _mismatch(path, cls.__name__, type(like).__name__)
        return record

    def _first_match(self, node: Any, likes: list[Any], path: str) -> Any:
        """`node`, read like the first of `likes` that fits; or else the error of the first."""
        self._used_shared, reader = True, Reader(self.arrays, self.was_single)
        try:
            return reader.read(node, likes[0], path)
        except ValueError:
            for like in likes[1:]:
                with contextlib.suppress(ValueError):
                    return reader.read(node, like, path)
            raise

    def _record(self, cls: Any, fields: dict, like: Any, path: str) -> Any:
        """An instance made as JAX would make it, with no constructor run."""
        if like is not NOTHING and like is not None and type(like) is not cls:
            raise _mismatch(path, cls.__name__, type(like).__name__)
        if set(fields) != set(names := field_names(cls) or ()):
            raise ValueError(f"{cls.__name__} has the fields {names}, but the file {list(fields)}.")
        values = {}
        for name, field in fields.items():
            own = getattr(like, name, NOTHING)
            is_model = not issubclass(cls, Kernel) and isinstance(field, dict)
            if own is NOTHING and is_model and name in self.shared and "array" not in field:
                values[name] = self._first_match(field, self.shared[name], f"{path}.{name}")
            else:
                values[name] = self.read(field, own, f"{path}.{name}")
        if issubclass(cls, tuple):
            return cls(**values)
        record = object.__new__(cls)
        object.__setattr__(record, "__dict__", values)
        return record

    def _code(self, kind: str, node: dict, like: Any, path: str) -> Any:
        """A class, function or object that is not ours."""
        name = node[kind]
        if like is NOTHING:
            raise ValueError(
                f"The file holds {name}{_at(path)}, whose code is not stored. Pass like=, with the "
                "kernel or model that has it (a label goes in its classes=), or with an object "
                "like the one that was saved."
            )
        if kind == "function" and isinstance(like, Closure | Captured):
            return self._function(node, like, path)
        if kind == "closure" and isinstance(like, Captured) and like.name == name:
            return like
        if kind == "closure" and isinstance(like, Closure) and name_of(like.function) == name:
            return like
        if kind == "object" and name_of(like) == name:
            return like
        if kind == "custom" and type(like).__name__ == name:
            return self._record(type(like), node["fields"], like, path)
        if kind == "pytree" and type(like).__name__ == name:
            likes, structure = children(like)
            if list(likes) != list(parts := node["children"]):
                raise _mismatch(path, list(parts), list(likes))
            if settings(structure) != node["settings"]:
                raise _mismatch(path, f"a {name} with {node['settings']}", settings(structure))
            return jax.tree.unflatten(
                structure, [self.read(parts[k], likes[k], f"{path}.{k}") for k in parts]
            )
        raise _mismatch(path, name, name_of(like.function if isinstance(like, Closure) else like))

    def _function(self, node: dict, like: Closure | Captured, path: str) -> Captured:
        """The user's function with the saved arrays, provided that it gives the saved results."""
        constants, results = (self.read(node[k], NOTHING, path) for k in ("constants", "results"))
        is_traced = isinstance(like, Captured)
        calls = like.calls() if is_traced else self.read(node["calls"], NOTHING, path)
        function = recaptured(like, calls, constants)
        found = jax.tree.leaves([function(*args, **kwargs) for args, kwargs in calls])
        if len(found) != len(results) or not all(map(self._agree, found, results, strict=True)):
            raise ValueError(
                f"The function {like!r}{_at(path)} of like= gives other values than the one that "
                "was saved."
            )
        return function

    def _agree(self, found: Any, saved: Any) -> bool:
        found, saved = np.asarray(found, float), np.asarray(saved, float)
        size = np.abs(saved[np.isfinite(saved)]).max(initial=0)
        room = (1e-4 if self.was_single else 1e-10) * size
        return found.shape == saved.shape and np.allclose(found, saved, 0, room, equal_nan=True)


def _shared_parts(like: Module) -> Shared:
    """For each field of a fitted model, the parts of `like` that may have gone into it."""
    if isinstance(like, FeatureMap):
        return _shared_parts(like.as_kernel()) | {"features": [like]}
    if isinstance(like, Kernel):
        names = (name for part in all_parts(like) if isinstance(part, Sum) for name in part.names)
        components = [part for name in names if name and (part := like.find(name)) is not None]
        features = {"features": [like.features]} if isinstance(like, FeatureKernel) else {}
        return {"kernel": [like, *components], "whole": [like]} | features
    parts: Shared = {}
    for name in like.__dataclass_fields__:
        value = getattr(like, name)
        if name in _SHARED and value is not None:
            parts[name] = [value]
        elif isinstance(value, Module if name == "model" else Kernel | FeatureMap):
            for field, own in _shared_parts(value).items():
                parts.setdefault(field, []).extend(own)
    return parts


def _plain(like: Any) -> Any:
    return like.whole() if isinstance(like, Foreign) else like


def _at(path: str) -> str:
    return f" at {path.lstrip('.')}" if path else ""


def _mismatch(path: str, saved: Any, given: Any) -> ValueError:
    return ValueError(f"The file has {saved}{_at(path)}, but like= has {given}.")
