"""Bound methods as pytrees. Equinox's own take 100 microseconds to make, several times a call."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import equinox as eqx
import jax

_FUNCTIONS = FunctionType, type(jax.jit(lambda: None))


@jax.tree_util.register_pytree_node_class
class Method:
    """A method with its module as the one child, so that it can be an argument of a transform."""

    __slots__ = ("__func__", "__self__", "__weakref__")

    def __init__(self, function: Callable[..., Any], module: Any) -> None:
        self.__func__, self.__self__ = function, module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def tree_flatten(self) -> tuple[tuple[Any], Callable[..., Any]]:
        return (self.__self__,), self.__func__

    @classmethod
    def tree_unflatten(cls, function: Callable[..., Any], children: tuple[Any]) -> "Method":
        return cls(function, *children)

    # To `help`, `inspect` and `pickle` it is the plain method.

    @property
    def __wrapped__(self) -> MethodType:
        return MethodType(self.__func__, self.__self__)

    __doc__ = property(lambda self: self.__func__.__doc__)  # pyright: ignore

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__"):
            raise AttributeError(name)
        return getattr(self.__func__, name)

    def __reduce__(self) -> Any:
        return getattr, (self.__self__, self.__name__)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Method) and self.__wrapped__ == other.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return f"{type(self.__self__).__name__}.{self.__name__}"


class _Binder:
    """Stands for a function in a class, and gives a `Method` where Python gives a bound method."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)  # pyright: ignore
        self.function = function

    def __get__(self, module: Any, _: type | None = None) -> Any:
        return self.function if module is None else Method(self.function, module)


def bind_as_pytrees(cls: type) -> None:
    """Make each method that `cls` defines, or takes from a plain mixin, bind as a `Method`."""
    sources = [base for base in cls.__mro__ if base is cls or not issubclass(base, eqx.Module)]
    for name in [name for base in sources for name in vars(base) if not name.startswith("__")]:
        if isinstance(member := inspect.getattr_static(cls, name), _FUNCTIONS):
            setattr(cls, name, _Binder(member))
