"""Prepares docstrings for the API pages."""

import dataclasses
import inspect
import re

import griffe

import kerneljax as kj


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if not obj.docstring:
            return
        # Markdown would take `>>>` for a quotation.
        text = re.sub(r"(?ms)^(>>> .*?)(?=\n\n|\Z)", r"```pycon\n\1\n```", obj.docstring.value)
        # Griffe reads the source, and so cannot tell that a module is a dataclass.
        cls = getattr(kj, obj.name, None) if obj.is_class else None
        if cls and f"{cls.__module__}.{cls.__name__}" == obj.path and _is_made_by_users(cls):
            text = f"```python\n{obj.name}{_signature(cls)}\n```\n\n{text}"
        obj.docstring.value = text


def _is_made_by_users(cls: type) -> bool:
    if not dataclasses.is_dataclass(cls) or inspect.isabstract(cls):
        return False
    return not hasattr(cls, "info") and "info" not in cls.__dataclass_fields__


def _signature(cls: type) -> str:
    parameters = []
    for parameter in list(inspect.signature(cls.__init__).parameters.values())[1:]:
        field, default = cls.__dataclass_fields__.get(parameter.name), parameter.default
        if field and field.default_factory is not dataclasses.MISSING:
            default = field.default_factory()
        if isinstance(default, kj.Module):
            default = _Text(f"{type(default).__name__}()")
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters))


class _Text(str):
    __repr__ = str.__str__
