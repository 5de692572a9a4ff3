"""The types that a file may name. A name is only ever looked up here, never imported."""

import dataclasses
import datetime
import decimal
import fractions
import functools
import importlib
import inspect
import re
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from kerneljax.core.module import Module
from kerneljax.linalg.matches import Counts
from kerneljax.models.multiclass import Scheme
from kerneljax.models.svm.origin import Origin

SEQUENCES: dict[str, type] = {"tuple": tuple, "list": list, "set": set, "frozenset": frozenset}


class LabelType(NamedTuple):
    """A type of class label that JSON lacks, with the ways to and from a value that it has."""

    cls: type
    to_plain: Callable[[Any], Any]
    from_plain: Callable[[Any], Any]


def _in_iso_format(cls: Any) -> LabelType:
    return LabelType(cls, cls.isoformat, cls.fromisoformat)


LABELS = {
    "bytes": LabelType(bytes, bytes.hex, bytes.fromhex),
    "datetime": _in_iso_format(datetime.datetime),  # before date, of which it is a subclass
    "date": _in_iso_format(datetime.date),
    "time": _in_iso_format(datetime.time),
    "decimal": LabelType(decimal.Decimal, str, decimal.Decimal),
    "fraction": LabelType(fractions.Fraction, str, fractions.Fraction),
    "uuid": LabelType(uuid.UUID, str, uuid.UUID),
    "timedelta": LabelType(
        datetime.timedelta,
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
}


@functools.cache
def own_classes() -> dict[str, type]:
    """The package's modules and the records in them. Their names and fields are the format."""
    importlib.import_module("kerneljax.deferred")  # so that every class is defined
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
    return {jax.tree_util.keystr(key, simple=True): child for key, child in items}, structure


def settings(structure: Any) -> list[str]:
    """The plain values and functions that a pytree node keeps in its structure."""
    kept = jax.tree.leaves(structure.node_data()[1])
    return [name_of(x) for x in kept if callable(x) or isinstance(x, int | float | str)]


def name_of(value: Any) -> str:
    """What identifies an object that cannot be stored, the same in every process."""
    if isinstance(value, functools.partial):
        named = (f"{key}={name_of(item)}" for key, item in sorted(value.keywords.items()))
        return f"{name_of(value.func)}({', '.join([*map(name_of, value.args), *named])})"
    if callable(value) and hasattr(value, "__name__"):
        return value.__name__
    if type(value).__repr__ is object.__repr__:
        return type(value).__name__
    return re.sub(r" at 0x\w+", "", repr(value))
