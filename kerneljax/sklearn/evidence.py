"""Choosing a GP's kernel by its marginal likelihood, in scikit-learn's terms: theta and bounds."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.flatten_util import ravel_pytree
from jaxtyping import Array
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process.kernels import RBF, ConstantKernel
from sklearn.utils import check_random_state

from kerneljax.core.inputs import as_rows
from kerneljax.core.parameters import Rebuild, unconstrain
from kerneljax.kernels.admission import admit
from kerneljax.kernels.base import DataScale, Kernel
from kerneljax.sklearn.base import dense, to_device, to_host
from kerneljax.sklearn.similarity import OnDevice
from kerneljax.sklearn.translation import ignores_zeros, translated

# As fractions of the inputs' spread.
_REACHES = 4.0 ** -np.arange(5)


def with_our_kernels(estimator: Any) -> dict[str, Any]:
    """The constraints on the parameters of one of scikit-learn's GPs, widened."""
    constraints = estimator._parameter_constraints
    return constraints | {"kernel": [*constraints["kernel"], Kernel]}


def spread(X: np.ndarray) -> float:
    """The root mean square distance of the rows from their mean, or 1 if they are all one."""
    return float(np.sqrt((dense(X) - X[0]).var(axis=0).sum())) or 1.0


def default_kernel(X: np.ndarray, variance: float) -> Any:
    """scikit-learn's, with its bounds moved out as far as the data's scales call for."""

    def bounds(size: float) -> tuple[float, float]:
        return min(1e-5, 1e-3 * size), max(1e5, 1e3 * size)

    return ConstantKernel(1.0, bounds(variance)) * RBF(1.0, bounds(spread(X)))


def on_rows(kernel: Any, X: np.ndarray) -> OnDevice:
    """A GP kernel of either library, with its noise."""
    ours = to_device(kernel) if isinstance(kernel, Kernel) else translated(kernel, X.shape[1])
    return OnDevice(ours, X, ignores_zeros(kernel))


class Evidence:
    """`log_density(kernel, X, mask, *data)` as a function of theta.

    Theta is scikit-learn's for its kernels. For ours it is the values of `kj.unconstrain`, sorted
    by name, and has no bounds. `log_density` is a module-level function, compiled once a bucket.
    """

    def __init__(self, kernel: Any, X: np.ndarray, log_density: Callable, *data: Any) -> None:
        self.kernel, self.log_density = kernel, log_density
        problem = on_rows(kernel, X).problem()
        rows = as_rows(problem.X)
        self.template, self.rebuild = unconstrain(admit(problem.kernel, rows))
        self.data = jax.device_put((rows.values, problem.mask, *data))
        if isinstance(kernel, Kernel):
            self.theta = np.concatenate([[], *map(np.ravel, jax.tree.leaves(self.template))])
            self.bounds = np.tile([-np.inf, np.inf], (len(self.theta), 1))
        else:
            self.theta, self.bounds = kernel.theta, kernel.bounds

    def __call__(self, theta: Any, eval_gradient: bool = False) -> Any:
        """The value, which is minus infinity if the matrix cannot be factorised."""
        theta = np.asarray(theta, np.float64)
        if theta.shape != self.theta.shape:
            raise ValueError(f"theta has shape {theta.shape}, but the kernel's {self.theta.shape}.")
        arguments = self.log_density, eval_gradient, theta, self.template, self.rebuild, self.data
        value, gradient = jax.device_get(_evaluate(*arguments))
        if not np.isfinite(value) or not np.isfinite(gradient).all():
            value, gradient = -np.inf, np.zeros_like(theta)
        return (float(value), np.array(gradient)) if eval_gradient else float(value)

    def kernel_at(self, theta: np.ndarray) -> Any:
        """A kernel of the type that was given."""
        if not isinstance(self.kernel, Kernel):
            return self.kernel.clone_with_theta(theta)
        trained = _trained(theta, self.template, self.rebuild)
        return to_host(unconstrain(to_device(self.kernel))[1].with_trained(trained))

    def scaled_start(self, variance: float) -> np.ndarray:
        """The best of a few values of theta that suit the data's scale."""
        starts = _scaled(self.template, self.rebuild, *self.data[:2], variance)
        starts = np.clip(np.asarray(starts), *self.bounds.T)
        return max(starts, key=lambda theta: self(theta, True)[0])

    def maximise(self, estimator: Any, variance: float | None) -> Any:
        """The best kernel that the estimator's optimiser finds.

        Given the `variance` to explain, it also starts from values scaled to the data.
        """
        if estimator.optimizer is None or not len(self.theta):
            is_ours = isinstance(self.kernel, Kernel)
            return to_host(self.kernel) if is_ours else clone(self.kernel)
        starts = [self.theta] + ([] if variance is None else [self.scaled_start(variance)])
        random = check_random_state(estimator.random_state)
        for _ in range(estimator.n_restarts_optimizer):
            if isinstance(self.kernel, Kernel):
                starts.append(random.normal(starts[random.randint(2)]))
            elif np.isfinite(self.bounds).all():
                starts.append(random.uniform(self.bounds[:, 0], self.bounds[:, 1]))
            else:
                raise ValueError("n_restarts_optimizer needs finite bounds to draw starts within.")
        runs = [self._descend(estimator.optimizer, start) for start in starts]
        theta, _, trouble = min(runs, key=lambda run: run[1])
        if trouble:
            message = f"The search for the kernel's parameters did not converge: {trouble}"
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        kernel = self.kernel_at(theta)
        if not isinstance(kernel, Kernel):
            _warn_at_bounds(kernel)
        return kernel

    def _descend(self, optimizer: Any, start: np.ndarray) -> tuple[np.ndarray, float, str | None]:
        def loss(theta: np.ndarray, eval_gradient: bool = True) -> Any:
            value, gradient = self(theta, True)
            return (-value, -gradient) if eval_gradient else -value

        if callable(optimizer):
            return *optimizer(loss, start, bounds=self.bounds), None  # pyright: ignore
        result = scipy.optimize.minimize(
            loss, start, method="L-BFGS-B", jac=True, bounds=self.bounds
        )
        return result.x, result.fun, None if result.success else result.message


def log_marginal_likelihood(gp: Any, theta: Any, eval_gradient: bool, clone_kernel: bool) -> Any:
    """The method of that name, for a fitted GP."""
    if theta is None:
        if eval_gradient:
            raise ValueError("eval_gradient needs a theta.")
        return gp.log_marginal_likelihood_value_
    evidence = gp._evidence(gp.kernel_)
    result = evidence(theta, eval_gradient)
    if not clone_kernel:
        gp.kernel_ = evidence.kernel_at(np.asarray(theta, np.float64))
    return result


def _warn_at_bounds(kernel: Any) -> None:
    names = [p.name for p in kernel.hyperparameters if not p.fixed for _ in range(p.n_elements)]
    for row, side in np.argwhere(np.isclose(kernel.bounds, kernel.theta[:, None])):
        warnings.warn(
            f"{names[row]} ended at its {('lower', 'upper')[side]} bound, "
            f"{np.exp(kernel.bounds[row, side]):.3g}. A wider range may fit better.",
            ConvergenceWarning,
            stacklevel=5,
        )


def _kernel(theta: Array, template: dict, rebuild: Rebuild) -> Kernel:
    return rebuild(ravel_pytree(template)[1](theta))


@jax.jit
def _trained(theta: Any, template: dict, rebuild: Rebuild) -> list[Array]:
    return rebuild.trained(_kernel(theta, template, rebuild))


@partial(jax.jit, static_argnums=(0, 1))
def _evaluate(
    log_density: Callable, eval_gradient: bool, theta: Any, template: dict, rebuild: Any, data: Any
) -> tuple[Array, Array]:
    def value(theta: Array) -> Array:
        return log_density(_kernel(theta, template, rebuild), *data)

    return jax.value_and_grad(value)(theta) if eval_gradient else (value(theta), 0 * theta)


@jax.jit
def _scaled(template: dict, rebuild: Rebuild, X: Array, mask: Array, variance: float) -> Array:
    def start(reach: Array) -> Array:
        scale = DataScale(X, mask.astype(X.dtype), jnp.asarray(variance, X.dtype), reach)
        return ravel_pytree(unconstrain(rebuild(template).scaled_to(scale))[0])[0]

    return jax.lax.map(start, _REACHES)
