"""Minimising any loss over any pytree of parameters."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from kerneljax.core.arrays import float_dtype, is_traced, nan_unless
from kerneljax.core.failure import ConvergenceWarning, Info, NumericalError, Status
from kerneljax.core.fields import data
from kerneljax.core.functions import Foreign
from kerneljax.core.inputs import as_rows
from kerneljax.core.module import Module, describe, is_numeric
from kerneljax.core.parameters import unconstrain, unmarked
from kerneljax.optimize.descent import Descent, Run, Theta


class Result(Module):
    """What `minimize` and `tune` return.

    Attributes:
        params: the best point, in the structure that was given.
        loss: the loss there.
        history: the loss at the start and after each step. Under a transform it has
            `max_steps + 1` entries, and is NaN beyond the last step.
        info: `ok` if the run converged, and the `steps` that it took.
    """

    found: Any = data()
    loss: Array = data()
    history: Array = data()
    info: Info = data()

    @property
    def params(self) -> Any:
        return self.found.unwrap()[0] if isinstance(self.found, Foreign) else self.found[0]

    def __repr__(self) -> str:
        return f"Result(loss={describe(self.loss)}, info={self.info}, params={self.params})"


def minimize(
    loss: Callable[..., Any],
    params: Any,
    *args: Any,
    optimizer: Any = None,
    max_steps: int = 1000,
    tol: float | None = None,
    key: Array | None = None,
) -> Result:
    """Minimise `loss(params, *args)` over the values in `params` that are not fixed.

    Constrained values stay in bounds. It works under `jit` and `vmap`, is differentiable in
    `args` through the optimality condition, and compiles once for losses of the same structure.

    Args:
        optimizer: L-BFGS by default, or any optax optimiser, which sees `unconstrain`'s dict.
        max_steps: after this many, the best point is returned with a `ConvergenceWarning`.
        tol: stop when steps change the loss by less than this fraction. By default 1e-9 in
            float64 and 1e-6 in float32.
        key: passed on as `loss(..., key=)`. L-BFGS always passes this one. An optax optimiser
            passes a new one at each step, and then returns its last point.

    >>> loss = lambda k, target: (k.pair(0, 1) - target) ** 2
    >>> result = kj.minimize(loss, kj.RBF(3.0), np.exp(-2.0))
    >>> print(f"{result.params.lengthscale:.2f}", result.info.ok)
    0.50 True
    """

    def call(params: Any, args: Any, key: Array | None) -> Any:
        return loss(unmarked(params), *args, **({} if key is None else {"key": key}))

    theta, rebuild = unconstrain(params)
    arrays = [_as_argument(arg) for arg in args]
    descent = Descent(
        lambda theta, key: call(rebuild(theta), arrays, key), theta, optimizer, max_steps, tol, key
    )
    run = descent.finish(descent.begin(theta))
    result = conclude(descent, run, rebuild, lambda: call(rebuild(theta), args, key))
    if not is_traced(result) and any(map(_is_rounded, args)):
        # Only an eager call can tell whether the kernel sees what the cast to float32 lost.
        call(result.params, args, key)
    return result


def conclude(
    descent: Descent,
    run: Run,
    rebuild: Callable[[Theta], Any],
    eager_loss: Callable[[], Any],
    stacklevel: int = 3,
) -> Result:
    """The result of a finished run, with the warning or error that it calls for."""
    theta, loss = descent.minimum(run)
    info, theta = _report(run, theta)
    result = Result(Foreign.wrap((rebuild(theta),)), loss, run.history, info)
    if is_traced(result):
        return result.replace(history=run.history[: descent.max_steps + 1])
    if np.isnan(float(run.loss)):
        eager_loss()  # which raises a better error, if it knows the cause
        raise NumericalError(f"The loss or its gradient is not finite at the start. {info.message}")
    if info.status != Status.OK:
        warnings.warn(info.message, ConvergenceWarning, stacklevel=stacklevel)
    return result.replace(history=jax.device_put(np.asarray(run.history)[: int(run.steps) + 1]))


@jax.jit
def _report(run: Run, theta: Theta) -> tuple[Info, Theta]:
    info = Info.of(steps=jnp.maximum(run.steps, 0)).require(run.status == 0, run.status)
    return info, nan_unless(~jnp.isnan(run.loss), theta)


def _as_argument(arg: Any) -> Any:
    """Data as JAX arrays, so that new values do not recompile. Anything else is left as it is."""
    if isinstance(arg, int | jax.Array) or not is_numeric(arg) or is_traced(arg):
        return arg
    array = np.asarray(arg)
    if array.dtype.kind not in "biuf" or isinstance(arg, np.ma.MaskedArray):
        return arg
    is_wide = array.dtype.kind in "iu" and array.size and np.abs(array).max() >= 2**31
    return jnp.asarray(array.astype(float_dtype()) if is_wide else array)


def _is_rounded(arg: Any) -> bool:
    if is_numeric(arg):
        with contextlib.suppress(TypeError, ValueError):  # not rows of numbers
            return as_rows(arg).rounding is not None
    return False
