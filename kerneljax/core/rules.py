"""Keeping hand-written derivatives alive for second derivatives."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from kerneljax.core.arrays import float_dtype


def with_its_rule(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, for a `custom_jvp` function that is called from a derivative rule.

    When JAX differentiates a `scan`, it replaces such calls by their bodies, and a Hessian would
    silently miss their rules. It never looks inside a linear solve. So the value is posed as the
    `y` of `y - s f = 0, s = 1`, which costs nothing and has the derivative of `f`.
    """
    value = function(*jax.lax.stop_gradient(args))

    def shifted(sign: int, f: Any, pair: tuple[Any, Any]) -> tuple[Any, Any]:
        return jax.tree.map(lambda y, f: y + sign * pair[1] * f, pair[0], f), pair[1]

    # Only the part for s would differ in the transpose, and s is constant.
    return jax.lax.custom_linear_solve(
        lambda pair: shifted(-1, function(*args), pair),
        (jax.tree.map(jnp.zeros_like, value), jnp.ones((), float_dtype())),
        lambda _, pair: shifted(1, value, pair),
        symmetric=True,
    )[0]
