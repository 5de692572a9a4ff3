"""Runs a program that was traced on a whole kernel matrix, without forming that matrix.

Each value of the matrix's shape becomes a formula. Sums over formulas, and their products with
vectors, wait until nothing else can be done, and then share as few sweeps as possible.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxprs_in_params
from jaxtyping import Array

from kerneljax.core.arrays import is_traced
from kerneljax.linalg.fused.formula import Builder, Formula, NotFusableError, Scaled

# Each formula times its matrix, which has a row for each column. The first argument is the shape.
Sweep = Callable[[tuple[int, int], list[tuple[Formula, Array]]], list[Array]]

_CALLS = ("jit", "custom_jvp_call", "remat2", "checkpoint", "closed_call", "eval_jaxpr")
_COPIES = ("stop_gradient", "copy", "copy_p")


@dataclasses.dataclass(eq=False)
class _Slot:
    value: Any = None


class _Step(NamedTuple):
    equation: JaxprEqn
    inputs: list[_Slot]
    outputs: list[_Slot]


class _Request(NamedTuple):
    """`finish(formula @ matrix)` is the value of `slot`."""

    shape: tuple[int, int]
    formula: Formula
    matrix: Array
    finish: Callable[[Array], Array]
    slot: _Slot


def run(
    closed: ClosedJaxpr, arguments: Sequence[Array], shape: tuple[int, int], sweep: Sweep
) -> tuple[list[Array], list[Array]]:
    """The program's outputs, and conditions that must hold for them to be right.

    Of a `cond` that involves the matrix, only the last branch is run: the one for `True`.
    """
    program = _Program(shape, sweep)
    outputs = program.inline(closed, list(map(_Slot, arguments)))
    program.compute([*outputs, *(slot for slot, _ in program.assumptions)])
    if any(isinstance(slot.value, Scaled) for slot in outputs):
        raise NotFusableError("the matrix is an output")
    conditions = [slot.value >= branch for slot, branch in program.assumptions]
    return [slot.value for slot in outputs], conditions


class _Program:
    def __init__(self, shape: tuple[int, int], sweep: Sweep) -> None:
        self.shape, self.sweep, self.build = shape, sweep, Builder()
        self.steps: list[_Step] = []
        self.assumptions: list[tuple[_Slot, int]] = []
        self.requests: dict[bool, list[_Request]] = {False: [], True: []}
        self.vectors: dict[int, tuple[Any, Any]] = {}

    def is_large(self, equation: JaxprEqn) -> bool:
        sizes = [
            math.prod(getattr(v.aval, "shape", ())) for v in [*equation.invars, *equation.outvars]
        ]
        inside = (inner for jaxpr in jaxprs_in_params(equation.params) for inner in jaxpr.eqns)
        return max(sizes, default=0) >= math.prod(self.shape) or any(map(self.is_large, inside))

    def inline(self, closed: Any, inputs: list[_Slot]) -> list[_Slot]:
        """Append the steps of a jaxpr, and of the calls in it that involve the matrix."""
        jaxpr = getattr(closed, "jaxpr", closed)
        constants = map(_Slot, getattr(closed, "consts", ()))
        slots = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read(v: Any) -> _Slot:
            return _Slot(np.asarray(v.val, _dtype(v))) if isinstance(v, Literal) else slots[v]

        for equation in jaxpr.eqns:
            name, parameters = equation.primitive.name, equation.params
            inputs = list(map(read, equation.invars))
            if name == "cond" and self.is_large(equation):
                self.assumptions.append((inputs[0], len(parameters["branches"]) - 1))
                outputs = self.inline(parameters["branches"][-1], inputs[1:])
            elif name in _CALLS and self.is_large(equation):
                outputs = self.inline(parameters.get("jaxpr") or parameters["call_jaxpr"], inputs)
            else:
                outputs = [_Slot() for _ in equation.outvars]
                self.steps.append(_Step(equation, inputs, outputs))
            slots.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def compute(self, wanted: list[_Slot]) -> None:
        needed, waiting = set(wanted), []
        for step in reversed(self.steps):
            if needed.intersection(step.outputs):
                needed.update(step.inputs)
                waiting.insert(0, step)
        while waiting:
            steps, waiting = waiting, []
            for step in steps:
                if any(slot.value is None for slot in step.inputs):
                    waiting.append(step)
                else:
                    self.take(step)
            for requests in filter(None, self.requests.values()):
                self.serve(requests)
                requests.clear()

    def serve(self, requests: list[_Request]) -> None:
        for shape in {request.shape for request in requests}:
            alike = [request for request in requests if request.shape == shape]
            results = self.sweep(shape, [(request.formula, request.matrix) for request in alike])
            for request, result in zip(alike, results, strict=True):
                request.slot.value = request.finish(result)

    def take(self, step: _Step) -> None:
        equation, values = step.equation, [slot.value for slot in step.inputs]
        primitive = equation.primitive
        if not self.is_large(equation):
            results = primitive.bind(*values, **primitive.get_bind_params(equation.params))
            results = results if primitive.multiple_results else [results]
            for slot, result in zip(step.outputs, results, strict=True):
                slot.value = result
        elif len(step.outputs) != 1:
            raise NotFusableError(primitive.name)
        elif _shape(equation.outvars[0]) in (self.shape, self.shape[::-1]):
            step.outputs[0].value = self.formula(equation, values)
        else:
            self.request(equation, values, step.outputs[0])

    def formula(self, equation: JaxprEqn, values: list[Any]) -> Scaled:
        """The result of an equation that has the shape of the matrix."""
        name, parameters, result = equation.primitive.name, equation.params, equation.outvars[0]
        shape, dtype = _shape(result), _dtype(result)
        is_stored = not any(isinstance(value, Scaled) for value in values)
        if name == "iota":
            axis = parameters["dimension"]
            return self.build.broadcast(jnp.arange(shape[axis], dtype=dtype), axis)
        if name == "broadcast_in_dim" and is_stored:
            is_flat = np.ndim(values[0]) == 1
            return self.operand(
                values[0], parameters["broadcast_dimensions"][0] if is_flat else None
            )
        if name == "dot_general" and is_stored and dtype == np.float32:
            contracted, batch = parameters["dimension_numbers"]
            if batch[0] or any(
                v.ndim != len(c) + 1 for v, c in zip(values, contracted, strict=True)
            ):
                raise NotFusableError("a batch of products")
            return self.build.inner(*map(_contracting_last, values, contracted))
        operands = [self.operand(value) for value in values]
        types = list(map(_dtype, equation.invars))
        if name in _COPIES or (name == "convert_element_type" and types == [dtype]):
            return operands[0]
        if name == "convert_element_type" and types == [bool]:
            ends = (self.operand(np.asarray(end, dtype)) for end in (0, 1))
            return self.build.apply("select_n", [operands[0], *ends])
        if name == "transpose" and parameters["permutation"] == (1, 0):
            return operands[0]._replace(formula=self.build.transposed(operands[0].formula))
        if np.int32 in types and name not in ("add", "eq", "ne", "lt", "le", "gt", "ge"):
            raise NotFusableError(f"{name} of integers")
        return self.build.apply(name, operands, parameters.get("y", 2))

    def operand(self, value: Any, axis: int | None = None) -> Scaled:
        """A formula for an array that broadcasts against the matrix."""
        if isinstance(value, Scaled):
            return value
        if value.size == 1:
            number = value if is_traced(value) else np.asarray(value)
            return self.build.broadcast(number.reshape(()), None)
        if value.size != max(value.shape):
            raise NotFusableError("a stored matrix")
        # One vector for each array, so that its uses share a leaf.
        if id(value) not in self.vectors:
            self.vectors[id(value)] = value, value.ravel()
        axis = int(np.argmax(value.shape)) if axis is None else axis
        return self.build.broadcast(self.vectors[id(value)][1], axis)

    def request(self, equation: JaxprEqn, values: list[Any], slot: _Slot) -> None:
        """Put off a reduction of a formula, as its product with a matrix."""
        name, parameters = equation.primitive.name, equation.params
        sides = [i for i, value in enumerate(values) if isinstance(value, Scaled)]
        if len(sides) != 1:
            raise NotFusableError(name)
        side = sides[0]
        value, shape = values[side], _shape(equation.invars[side])
        dtype = _dtype(equation.outvars[0])
        if name == "dot_general" and dtype == np.float32:
            (contracted, batch), other = parameters["dimension_numbers"], values[1 - side]
            if batch[0] or len(contracted[0]) != 1 or other.ndim > 2:
                raise NotFusableError("a batch of products")
            axes, matrix = contracted[side], _contracting_last(other, contracted[1 - side]).T
            shaped = lambda x: (x.T if side else x).reshape(_shape(equation.outvars[0]))  # noqa: E731
        elif (name, dtype) in (("reduce_sum", np.float32), ("reduce_and", bool)):
            axes = parameters["axes"]
            matrix = jnp.ones((shape[max(axes)], 1), np.float32)
            total = jnp.sum if len(axes) == 2 else jnp.ravel
            shaped = total if name == "reduce_sum" else lambda x: total(x) == 0
            if name == "reduce_and":  # counts the exceptions
                ends = (self.operand(np.asarray(end, np.float32)) for end in (1, 0))
                value = self.build.apply("select_n", [value, *ends])
        else:
            raise NotFusableError(name)
        formula, factor = value
        if flips := max(axes) == 0:
            formula, shape = self.build.transposed(formula), shape[::-1]
        request = _Request(shape, formula, matrix, lambda x: shaped(factor * x), slot)
        self.requests[flips].append(request)


def _shape(variable: Any) -> Any:
    return variable.aval.shape


def _dtype(variable: Any) -> Any:
    return variable.aval.dtype


def _contracting_last(array: Any, axes: Sequence[int]) -> Array:
    """An operand of a product as a matrix, with its contracted axes as the second."""
    moved = jnp.moveaxis(array, axes, range(array.ndim - len(axes), array.ndim))
    return moved.reshape(-1, math.prod(array.shape[axis] for axis in axes))
