"""A matrix that is never stored, as an elementwise formula in vectors and inner products."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from kerneljax.core.arrays import is_traced
from kerneljax.linalg.special import power_of_two

# Inner products of up to this many features are written out term by term.
_DIRECT_FEATURES = 8


class NotFusableError(Exception):
    """The computation has a step that the fused sweep cannot take."""


def _log1p(x: Array) -> Array:
    # The ratio undoes the rounding of 1 + x.
    rounded = (1 + x) - 1
    return jnp.where(rounded == 0, x, jnp.log(1 + x) * jnp.where(rounded == x, 1, x / rounded))


# By the names of JAX's primitives.
OPERATIONS: dict[str, Callable[..., Array]] = {
    name: getattr(lax, name)
    for name in (
        *("add", "sub", "mul", "div", "max", "min", "abs", "sign", "select_n"),
        *("eq", "ne", "lt", "le", "gt", "ge"),
        *("exp2", "sqrt", "rsqrt", "log", "tanh", "sin", "cos"),
    )
} | {
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "not": lax.bitwise_not,
    "log1p": _log1p,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """One of `OPERATIONS` on other formulas, or a leaf, whose operands are arrays.

    The leaves are a `"scalar"`; `"rows"` and `"columns"`, with a number for each; and `"inner"`,
    the product `a @ b.T` of two float16 matrices.
    """

    kind: str
    operands: tuple[Any, ...]

    @property
    def is_leaf(self) -> bool:
        return self.kind not in OPERATIONS


def leaves(formulas: Iterable[Formula]) -> dict[str, list[Formula]]:
    """The distinct leaves of each kind."""
    found: dict[str, list[Formula]] = {"scalar": [], "rows": [], "columns": [], "inner": []}
    for formula in nodes(formulas):
        if formula.is_leaf:
            found[formula.kind].append(formula)
    return found


def nodes(formulas: Iterable[Formula]) -> list[Formula]:
    """Each distinct part, after those that it needs."""
    seen: dict[Formula, None] = {}

    def visit(formula: Formula) -> None:
        if formula not in seen:
            for operand in () if formula.is_leaf else formula.operands:
                visit(operand)
            seen[formula] = None

    for formula in formulas:
        visit(formula)
    return list(seen)


def evaluate(formulas: list[Formula], leaf: Callable[[Formula], Array]) -> list[Array]:
    """The formulas on a block of the matrix, given that block of each leaf."""
    values: dict[Formula, Array] = {}
    for node in nodes(formulas):
        operation = OPERATIONS.get(node.kind)
        values[node] = operation(*map(values.get, node.operands)) if operation else leaf(node)
    return [values[formula] for formula in formulas]


def pieces(x: Array, count: int, dtype: Any) -> list[Array]:
    """Arrays of a short `dtype` whose sum is `x`, the largest first."""
    found = []
    for _ in range(count):
        # XLA would drop a cast there and back.
        found.append(lax.reduce_precision(x, 8, jnp.finfo(dtype).nmant))
        x = x - found[-1]
    return [piece.astype(dtype) for piece in found]


class Scaled(NamedTuple):
    """`factor * formula`. Factors are gathered, so that a pair pays for them once or not at all."""

    formula: Formula
    factor: Any = 1.0


def _is_one(factor: Any) -> bool:
    return not is_traced(factor) and factor == 1


class Builder:
    """Makes formulas, with equal ones shared, and does outside them what needs no pair."""

    def __init__(self) -> None:
        self._known: dict[tuple, Formula] = {}
        self._transposes: dict[Formula, Formula] = {}

    def node(self, kind: str, *operands: Any) -> Formula:
        return self._known.setdefault((kind, *map(id, operands)), Formula(kind, operands))

    def plain(self, value: Scaled) -> Formula:
        if _is_one(value.factor):
            return value.formula
        return self._combine(
            "mul", value.formula, self.node("scalar", np.float32(1) * value.factor)
        )

    def broadcast(self, array: Any, axis: int | None) -> Scaled:
        """A scalar, or a vector along `axis`."""
        if array.dtype not in (np.float32, np.int32, np.bool_):
            raise NotFusableError(f"values of type {array.dtype}")
        return Scaled(self.node("scalar" if axis is None else ("rows", "columns")[axis], array))

    def inner(self, a: Array, b: Array) -> Scaled:
        """`a @ b.T`, from three float16 products that together keep 22 bits of each row."""
        if a.shape[1] <= _DIRECT_FEATURES:
            terms = [
                self.apply("mul", [self.broadcast(a[:, k], 0), self.broadcast(b[:, k], 1)])
                for k in range(a.shape[1])
            ]
            while len(terms) > 1:
                terms = [self.apply("add", terms[:2]), *terms[2:]]
            return terms[0]
        units = [power_of_two(jnp.abs(x).max(axis=1, initial=2.0**-100)) / 2**13 for x in (a, b)]
        (a_high, a_low), (b_high, b_low) = (
            pieces(x / unit[:, None], 2, jnp.float16) for x, unit in zip((a, b), units, strict=True)
        )
        # Matrix units truncate their sums, so the small terms go first.
        sides = jnp.hstack([a_low, a_high, a_high]), jnp.hstack([b_high, b_low, b_high])
        product = self.node("mul", self.node("inner", *sides), self.node("rows", units[0]))
        return Scaled(self.node("mul", product, self.node("columns", units[1])))

    def apply(self, name: str, operands: list[Scaled], power: int = 2) -> Scaled:
        """An elementwise primitive of JAX."""
        first, last = operands[0], operands[-1]
        if name == "neg":
            return Scaled(first.formula, -first.factor)
        if name == "exp":
            return self.apply("exp2", [Scaled(first.formula, first.factor * math.log2(math.e))])
        if name in ("square", "integer_pow"):
            return self._power(self.plain(first), power)
        if name == "mul":
            return self._product(first, last)
        if name == "div" and (divisor := _number(last)) is not None:
            return Scaled(first.formula, first.factor / divisor)
        name = name.removesuffix("_any")
        if name not in OPERATIONS or (name == "select_n" and len(operands) != 3):
            raise NotFusableError(name)
        return Scaled(self._combine(name, *map(self.plain, operands)))

    def transposed(self, formula: Formula) -> Formula:
        if formula not in self._transposes:
            kind = {"rows": "columns", "columns": "rows"}.get(formula.kind, formula.kind)
            parts = formula.operands
            parts = parts[::-1] if formula.is_leaf else map(self.transposed, parts)
            self._transposes[formula] = self.node(kind, *parts)
        return self._transposes[formula]

    def _combine(self, name: str, *operands: Formula) -> Formula:
        kinds = {operand.kind for operand in operands} - {"scalar"}
        if kinds in (set(), {"rows"}, {"columns"}):
            arrays = jnp.broadcast_arrays(*(operand.operands[0] for operand in operands))
            return self.node(kinds.pop() if kinds else "scalar", OPERATIONS[name](*arrays))
        return self.node(name, *operands)

    def _product(self, first: Scaled, last: Scaled) -> Scaled:
        for one, other in ((first, last), (last, first)):
            if (number := _number(one)) is not None:
                return Scaled(other.formula, _times(other.factor, number))
        formula = self._combine("mul", first.formula, last.formula)
        return Scaled(formula, _times(first.factor, last.factor))

    def _power(self, base: Formula, power: int) -> Scaled:
        one = self.node("scalar", np.float32(1))
        result = base if power else one
        for _ in range(abs(power) - 1):
            result = self._combine("mul", result, base)
        return Scaled(result if power >= 0 else self._combine("div", one, result))


def _number(value: Scaled) -> Any:
    """The one float that fills the matrix, if there is one."""
    kind, (array, *_) = value.formula.kind, value.formula.operands
    return _times(value.factor, array) if kind == "scalar" and array.dtype == np.float32 else None


def _times(a: Any, b: Any) -> Any:
    return b if _is_one(a) else a if _is_one(b) else a * b
