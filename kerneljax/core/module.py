"""The pytree base class of kernels, models and results."""

import dataclasses
import inspect
import textwrap
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import float_dtype, is_traced, nan_unless, on_device
from kerneljax.core.fields import REAL, Constraint, static
from kerneljax.core.functions import Captured, Closure, Foreign, is_library_function
from kerneljax.core.mesh import on_any_mesh, on_host
from kerneljax.core.methods import Method, bind_as_pytrees


class Fixed(eqx.Module):
    """The mark that `fixed` puts on a value. A `Module` takes it off and remembers it."""

    value: Any


class Module(eqx.Module):
    """An immutable pytree whose leaves are all arrays, so that plain `jax.jit` accepts it.

    Declare fields as in a dataclass. Numbers and lists become arrays of the working dtype, and
    train unless wrapped in `fixed`. Fields annotated `int`, `bool` or `str` are static. Functions
    and other libraries' modules may be stored as they are.

    >>> class Bump(kj.Module):
    ...     centre: jax.Array
    ...     width: jax.Array = kj.positive(default=1.0)
    ...     order: int = 2
    >>> Bump([0, 1], width=kj.fixed(0.5))
    Bump(centre=[0, 1], width=fixed(0.5), order=2)
    """

    _fixed: frozenset[str] = eqx.field(static=True, default=frozenset(), init=False, repr=False)

    # By identity, so that `jax.jit(module.method)` can hash its argument.
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other

    if not TYPE_CHECKING:  # or any attribute would pass for valid
        # Equinox's own, in Python, slows every attribute. `bind_as_pytrees` does its job.
        __getattribute__ = object.__getattribute__

    def __init_subclass__(cls, **kwargs: Any) -> None:
        for name, annotation in inspect.get_annotations(cls).items():
            default = cls.__dict__.get(name, dataclasses.MISSING)
            is_plain = annotation in (int, bool, str, "int", "bool", "str")
            if is_plain and not isinstance(default, dataclasses.Field):
                setattr(cls, name, static(default))
        # Our methods declare `X: Any` if they take a user's rows, which may be sharded.
        for name, method in (
            list(vars(cls).items()) if cls.__module__.startswith("kerneljax.") else ()
        ):
            if inspect.isfunction(method) and method.__annotations__.get("X") is Any:
                setattr(cls, name, on_any_mesh(method))
        bind_as_pytrees(cls)
        super().__init_subclass__(**kwargs)

    def __check_init__(self) -> None:
        self._adopt({field.name: getattr(self, field.name) for field in dataclasses.fields(self)})

    def _adopt(self, values: dict[str, Any]) -> None:
        fixed_names = set(self._fixed)
        for name, value in values.items():
            metadata = self.__dataclass_fields__[name].metadata
            if isinstance(value, Fixed):
                fixed_names.add(name)
                value = value.value
            if "constraint" in metadata:
                value = as_parameter(name, value, metadata["constraint"])
            elif not metadata.get("static") and not metadata.get("data"):
                value = _as_subtree(name, value)
            object.__setattr__(self, name, value)
        object.__setattr__(self, "_fixed", frozenset(fixed_names))
        self.validate()

    def validate(self) -> None:
        """Override to check fields against each other. Runs on construction, not on unflatten."""

    def replace(self, **changes: Any) -> Self:
        """A copy with new values for some fields. A field that was fixed stays so.

        >>> kj.Matern(2.0, nu=2.5).replace(lengthscale=3)
        Matern(lengthscale=3, nu=2.5)
        """
        if unknown := changes.keys() - self.__dataclass_fields__.keys():
            raise TypeError(f"{type(self).__name__} has no field {', '.join(sorted(unknown))}.")
        # copy.copy would go through Equinox's __new__, which holds on to the copy for good.
        new = object.__new__(type(self))
        object.__setattr__(new, "__dict__", dict(vars(self)))
        new._adopt(changes)
        return new

    def retune(self, **changes: Any) -> Self:
        """Like `replace`, but leaves fixed fields as they are."""
        return self.replace(**{k: v for k, v in changes.items() if not self.is_fixed(k)})

    def is_fixed(self, name: str) -> bool:
        """Whether optimisers leave the field `name` alone."""
        return name in self._fixed or "data" in self.__dataclass_fields__[name].metadata

    def labelled(self, name: str) -> Iterator[tuple[str, Any]]:
        """The labels under which the field `name` is shown, each with its subtree."""
        yield name, getattr(self, name)

    def __repr__(self) -> str:
        items = []
        for field in dataclasses.fields(self):
            for label, value in self.labelled(field.name) if field.repr else ():
                text = describe(value)
                if field.name in self._fixed and not isinstance(value, Module | tuple):
                    text = f"fixed({text})"
                items.append(text if label.isdigit() else f"{label}={text}")
        line = ", ".join(items)
        if len(line) > 72 or "\n" in line:
            line = "\n" + textwrap.indent(",\n".join(items), "  ") + ",\n"
        return f"{type(self).__name__}({line})"


def fixed[T](value: T) -> T:
    """Mark a value, or a whole subtree, that `unconstrain`, `minimize` and `tune` never move.

    It stays a leaf of its module, so `jax.grad` still differentiates in it.

    >>> k = kj.Periodic(1.3, period=kj.fixed(12))
    >>> float(k.period), list(kj.unconstrain(k)[0])
    (12.0, ['lengthscale'])
    """
    if not isinstance(value, Module):
        return value if isinstance(value, Fixed) else Fixed(value)  # pyright: ignore
    # The parts are marked too, so that they stay fixed when taken out and recombined.
    marked = jax.tree.map(
        lambda node: fixed(node) if isinstance(node, Module) else node,
        value,
        is_leaf=lambda node: node is not value and isinstance(node, Module),
    )
    object.__setattr__(marked, "_fixed", frozenset(field.name for field in dynamic_fields(value)))
    return marked


def dynamic_fields(module: Module) -> list[dataclasses.Field]:
    return [field for field in dataclasses.fields(module) if not field.metadata.get("static")]


def as_parameter(name: str, value: Any, constraint: Constraint = REAL) -> Array:
    """`value` as an array of the working dtype. A traced value that is out of bounds turns NaN."""
    if isinstance(value, list | tuple) and any(isinstance(item, Fixed) for item in value):
        raise TypeError(f"Single entries of {name} cannot be fixed: wrap the whole list in fixed.")
    if is_traced(value):
        array = jnp.asarray(value, float_dtype())
        array = nan_unless(constraint.holds(array), array)
    else:
        array = on_host(value)
        if array.dtype.kind in "OUSMmc":
            raise TypeError(f"{name} must be a real number or an array of them, not {value!r}.")
        array = array.astype(float_dtype())
        if not (holds := constraint.holds(array)).all():
            found = f"has the entry {array[~holds][0]:g}" if array.ndim else f"is {array:g}"
            raise ValueError(f"{name} must be {constraint}, but {found}.")
    if constraint.max_ndim is not None and array.ndim > constraint.max_ndim:
        expected = "a scalar or a vector" if constraint.max_ndim else "a scalar"
        raise ValueError(f"{name} must be {expected}, but has shape {array.shape}.")
    return on_device(array)


def is_numeric(value: Any) -> bool:
    """Whether `value` is a number, an array or a nested list of numbers."""
    if isinstance(value, list):
        scalars = jax.tree.leaves(value, is_leaf=lambda item: not isinstance(item, list))
        return bool(scalars) and all(is_numeric(x) and np.ndim(x) == 0 for x in scalars)
    return isinstance(value, int | float | jax.Array) or hasattr(value, "__array__")


def _as_subtree(name: str, value: Any) -> PyTree:
    """`value` as a pytree that has array leaves only."""
    if value is None or isinstance(value, Module | Method | Closure | Captured | Foreign):
        return value
    if isinstance(value, Fixed):
        raise TypeError(f"Single entries of {name} cannot be fixed: wrap the whole field in fixed.")
    if eqx.is_array(value) and not jnp.issubdtype(value.dtype, jnp.number):
        return jnp.asarray(value)  # flags and keys
    if is_numeric(value):
        return as_parameter(name, value)
    if type(value) in (tuple, list, dict):
        return jax.tree.map(
            lambda item: _as_subtree(name, item), value, is_leaf=lambda item: item is not value
        )
    if jax.tree_util.all_leaves([value]):
        if isinstance(value, Callable):
            return Foreign.wrap(value) if is_library_function(value) else Closure(value)
        raise TypeError(
            f"{name} holds {value!r}, which is not an array. Declare the field with kj.static()."
        )
    is_users = lambda leaf: inspect.isfunction(leaf) and not is_library_function(leaf)  # noqa: E731
    return Foreign.wrap(jax.tree.map(lambda leaf: Closure(leaf) if is_users(leaf) else leaf, value))


def describe(value: Any) -> str:
    """Small arrays by their values, large or traced ones by their shapes."""
    if not eqx.is_array(value):
        return repr(value)
    if value.size > 12 or is_traced(value) or not jnp.issubdtype(value.dtype, jnp.number):
        return f"{value.dtype}{list(value.shape)}"
    if value.ndim == 0:
        return f"{float(value):.6g}"
    return f"[{', '.join(map(describe, np.asarray(value)))}]"
