"""The types that a file may name. A name is only ever looked up here, never imported."""

import dataclasses
import datetime
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax

from kerneljax.core.module import Module
from kerneljax.linalg.matches import Counts
from kerneljax.models.multiclass import Scheme
from kerneljax.models.svm.origin import Origin

SEQUENCES: dict[str, type] = {"tuple": tuple, "list": list, "frozenset": frozenset}
# Class labels that JSON lacks: the type, and the ways to and from a plain value.
LABELS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
}


@functools.cache
def own_classes() -> dict[str, type]:
    """The package's modules and the records in them. Their names and fields are the format."""
    found = (c for root in (Module, Counts, Origin, Scheme) for c in _family(root))
    ours = (c for c in found if c.__module__.startswith("kerneljax.") and not inspect.isabstract(c))
    return {c.__name__: c for c in ours if not c.__module__.startswith("kerneljax.sklearn")}


def _family(cls: type) -> Iterator[type]:
    yield cls
    for child in cls.__subclasses__():
        yield from _family(child)


def field_names(cls: type) -> list[str] | None:
    """Those of a dataclass or a named tuple."""
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(cls._fields) if issubclass(cls, tuple) and hasattr(cls, "_fields") else None  # pyright: ignore


def children(node: Any) -> tuple[dict[str, Any], Any]:
    """One level of any pytree, by key, and its structure."""
    items, structure = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    return {jax.tree_util.keystr(key): child for key, child in items}, structure


def name_of(value: Any) -> str:
    """What identifies an object that cannot be stored."""
    return getattr(value, "__name__", type(value).__name__) if callable(value) else repr(value)
