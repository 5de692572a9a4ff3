"""Help with JAX's transforms: hand-written derivatives that nest, branches, and loops."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array

from kerneljax.core.arrays import float_dtype
from kerneljax.core.mesh import as_varying, varying_axes


def with_its_rule(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, for a `custom_jvp` function that is called from a derivative rule.

    When JAX differentiates a `scan`, it replaces such calls by their bodies, and a Hessian would
    silently miss their rules. It never looks inside a linear solve. So the value is posed as the
    `y` of `y - s f = 0, s = 1`, which costs nothing and has the derivative of `f`.
    """
    value = function(*jax.lax.stop_gradient(args))

    def shifted(sign: int, f: Any, pair: tuple[Any, Any]) -> tuple[Any, Any]:
        return jax.tree.map(lambda y, f: y + sign * pair[1] * f, pair[0], f), pair[1]

    def equations(pair: tuple[Any, Any]) -> tuple[Any, Any]:
        f = function(*args)
        # JAX transposes a solve only if every leaf has a tangent, so give each one of zero.
        nothing = 0 * pair[1] * sum(leaf.sum() for leaf in jax.tree.leaves(f))
        return jax.tree.map(lambda leaf: leaf + nothing, shifted(-1, f, pair))

    # Only the part for s would differ in the transpose, and s is constant.
    start = jax.tree.map(jnp.zeros_like, value), jnp.ones((), float_dtype())
    start = as_varying(start, varying_axes(args))
    solve = lambda _, pair: shifted(1, value, pair)  # noqa: E731
    return jax.lax.custom_linear_solve(equations, start, solve, symmetric=True)[0]


@custom_vmap
def in_whole_batch(condition: Array) -> Array:
    """One decision for all members under `vmap`, where `cond` would else run both branches."""
    return condition


@in_whole_batch.def_vmap
def _(_size: int, _batched: list[bool], condition: Array) -> tuple[Array, bool]:
    return in_whole_batch(condition.all()), False


def repeat[T](step: Callable[[T], tuple[T, Array]], state: T, most: Any) -> T:
    """Take steps, each of which also says whether to go on: at least one, and at most `most`."""

    def goes_on(carry: tuple) -> Array:
        _, wants_more, count = carry
        return wants_more & (count < most)

    def counted(carry: tuple) -> tuple:
        state, _, count = carry
        return *step(state), count + 1

    return jax.lax.while_loop(goes_on, counted, (state, True, 0))[0]
