"""What the estimators share: the float64 scope, the refusal of parameters, and input checks."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from kerneljax.core.arrays import is_float
from kerneljax.kernels.base import Kernel
from kerneljax.linalg.platform import device_bytes
from kerneljax.optimize.grid import with_value

# The dtypes that a transformer hands back as it got them.
FLOATS = (np.float64, np.float32)


def in_float64[F: Callable[..., Any]](method: F) -> F:
    """Run with x64 enabled, for this thread and this call only."""

    @functools.wraps(method)
    def scoped(*args: Any, **kwargs: Any) -> Any:
        with jax.enable_x64(True):
            return method(*args, **kwargs)

    return cast(F, scoped)


def to_host[T](tree: T) -> T:
    """With NumPy's float64 for every float leaf, which keeps its digits outside the scope."""
    return jax.tree.map(lambda x: np.asarray(x, np.float64) if is_float(x) else x, tree)


@in_float64
def to_device[T](tree: T) -> T:
    return jax.tree.map(lambda x: jnp.asarray(x) if is_float(x) else x, to_host(tree))


class Stored[T]:
    """A pytree on the device that is pickled from the host: JAX would load it as float32."""

    def __init__(self, tree: T) -> None:
        self.tree = tree

    def __getstate__(self) -> tuple[T]:
        return (to_host(self.tree),)

    def __setstate__(self, state: tuple[T]) -> None:
        self.tree = to_device(state[0])


class Wrapper(BaseEstimator):
    """Goes before one of scikit-learn's estimators among the bases of its replacement."""

    # Any other parameter must stay at its default, so that none that scikit-learn adds is ignored.
    _honoured: ClassVar[str]

    def _check_parameters(self) -> None:
        self._validate_params()
        for name, default in self._unsupported().items():
            value = getattr(self, name)
            is_all_cores = name == "n_jobs" and value == -1  # which XLA uses anyway
            if value != default and not is_all_cores:
                raise ValueError(
                    f"kerneljax's {type(self).__name__} does not support {name}={value!r}. Leave "
                    f"it at {default!r}."
                )

    @classmethod
    @functools.cache
    def _unsupported(cls) -> dict[str, Any]:
        """The defaults of scikit-learn's parameters that are not honoured."""
        return {
            name: parameter.default
            for name, parameter in inspect.signature(cls).parameters.items()
            if name not in cls._honoured.split() and hasattr(cls._namesake(), name)
        }

    @classmethod
    @functools.cache
    def _namesake(cls) -> Any:
        """scikit-learn's estimator, with its defaults."""
        return next(base for base in cls.__mro__ if not issubclass(base, Wrapper))()

    def set_params(self, **params: Any) -> Self:
        """As in scikit-learn. `kernel__lengthscale` and the like also reach our own kernels."""
        kernel = params.get("kernel", getattr(self, "kernel", None))
        if isinstance(kernel, Kernel):
            for name in [name for name in params if name.startswith("kernel__")]:
                path = name.removeprefix("kernel__").replace("__", ".")
                with jax.enable_x64(True):
                    kernel = to_host(with_value(to_device(kernel), path, params.pop(name)))
                params["kernel"] = kernel
        return super().set_params(**params)

    def _fitting(self, X: Any, *y: Any, **options: Any) -> Any:
        """Check the parameters and the data of a fit."""
        self._check_parameters()
        return validate_data(self, X, *y, **{"accept_sparse": "csr", **options})

    def _new_rows(self, X: Any, **options: Any) -> Any:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, **{"accept_sparse": "csr", **options})


def dense(X: Any) -> np.ndarray:
    """`X` as a dense array of float64."""
    if not scipy.sparse.issparse(X):
        return np.asarray(X, np.float64)
    if 4 * (needed := 8 * X.shape[0] * X.shape[1]) > device_bytes():
        raise MemoryError(
            f"A sparse X of shape {X.shape} takes {needed:,} bytes when made dense, as it must be "
            "here. Reduce its features, with TruncatedSVD say, or use scikit-learn's estimator."
        )
    return X.astype(np.float64).toarray()


def checked_weights(sample_weight: Any, X: Any) -> np.ndarray:
    """Ones if there are none, so that fits with and without weights share compiled code."""
    return _check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)


def like(X: Any, features: np.ndarray) -> np.ndarray:
    """A transformer's output, in float32 if its input was."""
    return features.astype(np.float32) if X.dtype == np.float32 else features
