"""The operations under which kernels are closed."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import (
    at_full_precision,
    float_dtype,
    n_rows,
    nan_unless,
    safe_divide,
    safe_sqrt,
)
from kerneljax.core.fields import Parameter, positive, static
from kerneljax.core.inputs import check_count
from kerneljax.kernels.base import DataScale, Kernel, TileKernel, check_kernel_type
from kerneljax.kernels.dot_product import Constant
from kerneljax.kernels.pairs import Need, Pairs, Points, as_vectors


class Combination(TileKernel):
    """Several kernels on the same inputs."""

    parts: tuple[Kernel, ...]

    def validate(self) -> None:
        if not self.parts:
            raise ValueError(f"A {type(self).__name__} needs at least one kernel.")
        for part in self.parts:
            check_kernel_type(part, f"Each part of a {type(self).__name__}")

    def prepare(self, X: PyTree) -> PyTree:
        return tuple(part.prepare(X) for part in self.parts)

    def needs(self) -> tuple[Need, ...]:
        return tuple(need for part in self.parts for need in part.needs())

    def _values(self, pairs: Pairs) -> list[Array]:
        return [part.evaluate(pairs.part(i)) for i, part in enumerate(self.parts)]

    def labelled(self, name: str) -> Iterator[tuple[str, Any]]:
        if name != "parts":
            return super().labelled(name)
        return ((str(i), part) for i, part in enumerate(self.parts))


class Sum(Combination):
    """The sum of kernels. Named parts can be looked up, and predicted alone by a GP.

    >>> k = kj.Sum(trend=kj.Linear(), seasonal=kj.Periodic(period=12))
    >>> k.component("seasonal")
    Periodic(lengthscale=1, period=12)
    """

    names: tuple[str | None, ...] = static()

    def __init__(self, *parts: Kernel, **named: Kernel) -> None:
        object.__setattr__(self, "parts", (*parts, *named.values()))
        object.__setattr__(self, "names", (*(None for _ in parts), *named))

    def evaluate(self, pairs: Pairs) -> Array:
        return functools.reduce(operator.add, self._values(pairs))

    def labelled(self, name: str) -> Iterator[tuple[str, Any]]:
        if name == "parts":
            for own, (index, part) in zip(self.names, super().labelled(name), strict=True):
                yield own or index, part

    def find(self, name: str) -> Kernel | None:
        own = zip(self.names, self.parts, strict=True)
        found = [part if label == name else part.find(name) for label, part in own]
        found = [part for part in found if part is not None]
        if len(found) > 1:
            return Sum(*found)
        return found[0] if found else None

    def scaled_to(self, scale: DataScale) -> Self:
        # Like parts that started alike would stay alike, so each is shorter and smaller.
        halvings, parts = 0.5 ** np.arange(len(self.parts)), []
        for part, factor in zip(self.parts, halvings, strict=True):
            variance = scale.variance * float(factor / halvings.sum())
            own = scale._replace(variance=variance, reach=scale.reach * float(factor))
            parts.append(part.scaled_to(own))
        return self.replace(parts=tuple(parts))


class Product(Combination):
    """The product of kernels, `k1 * k2`: points are alike only if every part finds them so.

    >>> kj.RBF(10.0) * kj.Periodic(period=12)
    Product(RBF(lengthscale=10), Periodic(lengthscale=1, period=12))
    """

    def __init__(self, *parts: Kernel) -> None:
        object.__setattr__(self, "parts", parts)

    def evaluate(self, pairs: Pairs) -> Array:
        return functools.reduce(operator.mul, self._values(pairs))

    def find(self, name: str) -> Kernel | None:
        for i, part in enumerate(self.parts):
            if (found := part.find(name)) is not None:
                return Product(*self.parts[:i], found, *self.parts[i + 1 :])
        return None

    def scaled_to(self, scale: DataScale) -> Self:
        # Each part is asked for the variance that those before it have left to supply.
        parts = []
        for part in self.parts:
            parts.append(part.scaled_to(scale))
            scale = scale._replace(variance=scale.variance / scale.mean_diagonal(parts[-1]))
        return self.replace(parts=tuple(parts))


class _Wrapper(TileKernel):
    """One kernel, changed."""

    kernel: Kernel

    def validate(self) -> None:
        check_kernel_type(self.kernel)

    def prepare(self, X: PyTree) -> PyTree:
        return self.kernel.prepare(X)

    def needs(self) -> tuple[Need, ...]:
        return self.kernel.needs()

    def scaled_to(self, scale: DataScale) -> Self:
        unit = scale._replace(variance=jnp.ones_like(scale.variance))
        return self.replace(kernel=self.kernel.scaled_to(unit))


class _LinearWrapper(_Wrapper):
    """A change that distributes over sums, and so keeps their components."""

    def find(self, name: str) -> Kernel | None:
        found = self.kernel.find(name)
        return None if found is None else self.replace(kernel=found)

    def scaled_to(self, scale: DataScale) -> Self:
        return self.replace(kernel=self.kernel.scaled_to(scale))


class Scaled(_LinearWrapper):
    """`scale * k(x, y)`. For a stationary kernel, `scale` is the variance."""

    scale: Parameter = positive(max_ndim=0)

    def evaluate(self, pairs: Pairs) -> Array:
        return self.scale * self.kernel.evaluate(pairs)

    def variances(self, X: PyTree) -> Array:
        return self.scale * self.kernel.variances(X)

    def spectrum(self, key: Array, n: int, input_dim: int) -> Array:
        return self.kernel.spectrum(key, n, input_dim)

    def scaled_to(self, scale: DataScale) -> Self:
        kernel = self.kernel.scaled_to(scale._replace(variance=scale.variance / self.scale))
        return self.replace(kernel=kernel).retune(
            scale=scale.variance / scale.mean_diagonal(kernel)
        )


class Power(_Wrapper):
    """`k(x, y) ** exponent`, for a positive integer: other powers need not be kernels."""

    exponent: int

    def validate(self) -> None:
        super().validate()
        check_count(self.exponent, "The exponent of a kernel")

    def evaluate(self, pairs: Pairs) -> Array:
        return self.kernel.evaluate(pairs) ** int(self.exponent)


class Exp(_Wrapper):
    """`exp(k(x, y))`."""

    def evaluate(self, pairs: Pairs) -> Array:
        return jnp.exp(self.kernel.evaluate(pairs))


def times_factors(kernel: Kernel, pairs: Pairs) -> Array:
    """`f(x) k(x, y) f(y)`, where `prepare` gave the kernel's own results and then `f`."""
    left, right = pairs.spread(*pairs.part(1).prepared())
    return left * kernel.evaluate(pairs.part(0)) * right


class Normalized(_Wrapper):
    """`k(x, y) / sqrt(k(x, x) k(y, y))`."""

    def prepare(self, X: PyTree) -> PyTree:
        points = self.kernel.points(X)
        diagonal = self.kernel.diagonal(points)
        # One over an overflow would pass for zero.
        factors = nan_unless(jnp.isfinite(diagonal), safe_divide(1, safe_sqrt(diagonal)))
        return points.prepared, factors

    def evaluate(self, pairs: Pairs) -> Array:
        return times_factors(self.kernel, pairs)


class Modulated(_LinearWrapper):
    """`f(x) k(x, y) f(y)`."""

    function: Callable[[Any], Any]

    def prepare(self, X: PyTree) -> PyTree:
        factors = jnp.asarray(jax.vmap(at_full_precision(self.function))(X), float_dtype())
        if factors.size != n_rows(X):
            raise ValueError(
                f"modulate needs a scalar for each point, but got shape {factors.shape[1:]}."
            )
        return self.kernel.prepare(X), factors.reshape(-1)

    def evaluate(self, pairs: Pairs) -> Array:
        return times_factors(self.kernel, pairs)


class _InputMap(_LinearWrapper):
    """A kernel on transformed inputs."""

    def transform(self, X: PyTree) -> PyTree:
        """The new inputs, row by row."""
        raise NotImplementedError

    def _new_inputs(self, X: PyTree) -> PyTree:
        Z = self.transform(X)
        if not isinstance(Z, jax.Array):
            return Z
        return (Z[:, None] if Z.ndim == 1 else Z).astype(float_dtype())

    def prepare(self, X: PyTree) -> Points:
        return self.kernel.points(self._new_inputs(X))

    def needs(self) -> tuple[Need, ...]:
        return ()  # its distances are between other points than those of the parts around it

    def evaluate(self, pairs: Pairs) -> Array:
        return self.kernel.evaluate(pairs.mapped(self.kernel.needs()))

    def scaled_to(self, scale: DataScale) -> Self:
        return super().scaled_to(scale._replace(X=self._new_inputs(scale.X)))


class Warped(_InputMap):
    """`k(f(x), f(y))`. The function runs once a point."""

    function: Callable[[Any], Any]

    def transform(self, X: PyTree) -> PyTree:
        return jax.vmap(at_full_precision(self.function))(X)


class Selected(_InputMap):
    """`k` on some columns of the inputs, or on one entry of tuple or dict inputs."""

    columns: tuple[int | str, ...] = static()

    def __post_init__(self) -> None:
        columns = np.atleast_1d(self.columns)  # pyright: ignore
        if columns.ndim != 1 or not columns.size or columns.dtype.kind not in "iuU":
            raise ValueError(f"select needs column indices, or one key, not {self.columns!r}.")
        object.__setattr__(self, "columns", tuple(columns.tolist()))

    def transform(self, X: PyTree) -> PyTree:
        if isinstance(X, dict | tuple):
            keys = list(X) if isinstance(X, dict) else list(range(len(X)))
            if len(self.columns) != 1 or self.columns[0] not in keys:
                raise ValueError(f"select got {list(self.columns)}, but needs one of {keys}.")
            return X[self.columns[0]]  # pyright: ignore
        X = as_vectors(X)
        for column in self.columns:
            if isinstance(column, str) or not -X.shape[1] <= column < X.shape[1]:
                raise ValueError(
                    f"select asks for column {column!r} but X has shape {X.shape}. Pass positions "
                    f"from 0 to {X.shape[1] - 1}."
                )
        return X[:, np.array(self.columns)]


def add(left: Any, right: Any) -> Sum:
    """One flat sum, so that `k1 + k2 + k3` has three parts. A number stands for a `Constant`."""
    parts, names = (), ()
    for term in (left, right):
        term = term if isinstance(term, Kernel) else Constant(term)
        parts += term.parts if isinstance(term, Sum) else (term,)
        names += term.names if isinstance(term, Sum) else (None,)
    return Sum(*parts).replace(names=names)


def multiply(kernel: Kernel, other: Any) -> Kernel:
    """One flat product, or for a number a `Scaled` kernel."""
    if not isinstance(other, Kernel):
        return Scaled(kernel, other)
    left, right = (k.parts if isinstance(k, Product) else (k,) for k in (kernel, other))
    return Product(*left, *right)
