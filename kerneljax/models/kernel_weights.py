"""Multiple kernel learning: the sparse, convex combination of kernels that fits best."""

import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

from kerneljax.core.arrays import is_traced
from kerneljax.core.failure import ConvergenceWarning, Info, Status
from kerneljax.core.inputs import check_count, check_tolerance
from kerneljax.kernels.weighted import WeightedSum
from kerneljax.models.expansion import KernelExpansion
from kerneljax.optimize.minimize import Result


def learn_kernel_weights(
    model: Any, X: Any, y: Any = None, *, tol: float = 1e-2, max_steps: int = 200, **data: Any
) -> Result:
    """The weights of a model's `WeightedSum`, summing to one, at which its own objective is least.

    This is the convex problem of Rakotomamonjy et al. (2008), for SVMs and ridge. Kernels that do
    not help get a weight of exactly zero. Weights are comparable only between kernels of one scale,
    such as normalised ones. A step is one fit, and it is not traceable.

    Args:
        tol: at the optimum, every kernel in use lowers the objective as fast as the best one does.
            The search stops when none falls short of the best by more than this fraction. The
            `loss` of the result is the shortfall that is left.
        max_steps: after this many, the last weights are returned with a `ConvergenceWarning`.
        **data: passed on to `fit`, such as `mask=` or `sample_weight=`.

    >>> X = np.random.default_rng(0).normal(size=(60, 2))
    >>> k = kj.WeightedSum([kj.Linear().select(0), kj.Linear().select(1)])
    >>> print(kj.learn_kernel_weights(kj.KernelRidge(k, 1.0), X, X[:, 1]).params.kernel.weights)
    [0. 1.]
    """
    check_tolerance(tol, "tol")
    if not isinstance(getattr(model, "kernel", None), WeightedSum) or not hasattr(model, "fit"):
        raise TypeError("model must be an SVM or a KernelRidge whose kernel is a kj.WeightedSum.")
    if is_traced((model, X, y)):
        raise TypeError("learn_kernel_weights cannot be used under jit, grad or vmap.")

    def at(weights: np.ndarray) -> Any:
        return model.replace(kernel=model.kernel.replace(weights=weights))

    def gains(weights: np.ndarray) -> np.ndarray:
        """Twice the rate at which each weight lowers the objective: `a.K_m a`."""
        f = at(weights).fit(*([X] if y is None else [X, y]), **data)
        f = getattr(f, "function", f)  # a classifier holds its expansion
        parts = (KernelExpansion(part, f.X, f.weights) for part in f.kernel.parts)
        return np.array([np.sum(part.rkhs_norm() ** 2) for part in parts], float)

    # Projected gradient, with the step of Barzilai and Borwein.
    weights = np.full(len(model.kernel.parts), 1 / len(model.kernel.parts))
    gain, gaps = gains(weights), []
    step = 1 / (gain.max() or 1)
    for _ in range(check_count(max_steps, "max_steps")):
        gaps.append(1 - gain[weights > 0].min() / gain.max() if gain.any() else 0.0)
        if gaps[-1] <= tol:
            break
        ahead = jnp.asarray(weights + step * (gain - gain.max()))
        trial = np.asarray(optax.projections.projection_simplex(ahead), float)
        move, new_gain = trial - weights, gains(trial)
        bend = move @ (gain - new_gain)
        # The mean of the slopes at the two ends tells whether the objective fell.
        if move @ (gain + new_gain - 2 * gain.mean()) > 0:
            weights, gain, step = trial, new_gain, move @ move / bend if bend > 0 else 4 * step
        else:
            step /= 4
    info = Info.of(len(gaps), residual=gaps[-1]).require(gaps[-1] <= tol, Status.OUT_OF_STEPS)
    if not info.ok:
        message = f"The gap is {gaps[-1]:.2g} after {max_steps} steps. Raise max_steps or tol."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return Result([at(weights)], jnp.asarray(gaps[-1]), jnp.asarray(gaps), info)
