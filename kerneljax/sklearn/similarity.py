"""Whatever `kernel=` was given, as a padded problem to fit and as a function to predict with."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array
from sklearn.metrics.pairwise import pairwise_kernels

from kerneljax.core.arrays import on_device
from kerneljax.core.failure import NumericalError
from kerneljax.core.inputs import as_rows
from kerneljax.features.base import feature_map
from kerneljax.kernels.admission import admit
from kerneljax.kernels.algebra import Sum
from kerneljax.kernels.base import Kernel
from kerneljax.kernels.dot_product import Linear
from kerneljax.kernels.precomputed import Precomputed
from kerneljax.linalg.products import dot
from kerneljax.sklearn import buckets
from kerneljax.sklearn.base import Stored, dense, to_device
from kerneljax.sklearn.translation import ignores_zeros, is_translatable, named, translated

Function = Callable[[Any], np.ndarray]


class Problem(NamedTuple):
    """The arguments of a fit, with the rows padded to their bucket."""

    kernel: Kernel
    X: np.ndarray
    mask: np.ndarray

    def padded(self, values: np.ndarray) -> np.ndarray:
        return buckets.padded(values, len(self.mask))


class Similarity(abc.ABC):
    """A kernel together with the training rows."""

    @abc.abstractmethod
    def problem(self) -> Problem: ...

    @abc.abstractmethod
    def gram(self, index: np.ndarray) -> np.ndarray:
        """The matrix of some of the rows."""

    @abc.abstractmethod
    def expansion(self, index: np.ndarray, weights: np.ndarray, bias: Any = 0.0) -> Function:
        """`X -> k(X, rows[index]) @ weights + bias`, for a matrix of weights. It can be pickled."""


class OnDevice(Similarity):
    """One of our kernels, with the inputs measured from `origin`."""

    def __init__(self, kernel: Kernel, X: Any, ignores_zeros: bool, origin: Any = None) -> None:
        self.kernel, self.X, self.origin = kernel, dense(X), origin
        n, d = self.X.shape
        self.width = buckets.feature_bucket(n, d) if ignores_zeros else d

    @property
    def is_primal(self) -> bool:
        """Whether the features themselves are cheaper to work with than the kernel matrix."""
        return type(self.kernel) is Linear and self.X.shape[1] < len(self.X)

    def about(self, origin: np.ndarray) -> "OnDevice":
        moved = OnDevice(self.kernel, self.X - origin, False, origin)
        moved.width = self.width
        return moved

    def problem(self) -> Problem:
        mask = buckets.row_mask(len(self.X))
        # A model would solve a feature map's kernel in its own space, with no weight for each row.
        kernel = self.kernel if feature_map(self.kernel) is None else Sum(self.kernel)
        return Problem(kernel, buckets.padded_rows(self.X, len(mask), self.width), mask)

    def gram(self, index: np.ndarray) -> np.ndarray:
        rows = buckets.padded_rows(self.X[index], buckets.bucket(len(index)), self.width)
        return _finite(np.array(np.asarray(self.kernel(rows))[: len(index), : len(index)]))

    def expansion(self, index: np.ndarray, weights: np.ndarray, bias: Any = 0.0) -> Function:
        if type(self.kernel) is Linear:
            return Affine(self.X[index].T @ weights, bias, self.origin)
        return _Blocks(self, index, weights, bias)


class OnHost(Similarity):
    """A Python function of two sets of rows, or with None the inputs as the kernel's values."""

    def __init__(self, function: Callable[..., Any] | None, X: Any) -> None:
        self.function, self.X = function, X
        if function is None and X.shape[0] != X.shape[1]:
            raise ValueError(f"A precomputed kernel must be square, but X has shape {X.shape}.")

    def problem(self) -> Problem:
        K = self.gram(None)
        mask = buckets.row_mask(len(K))
        rows = np.where(mask, np.arange(len(mask)), 0.0)[:, None]
        matrix: Any = buckets.padded(K, len(mask), len(mask))
        return Problem(Precomputed(matrix), rows, mask)

    def gram(self, index: np.ndarray | None) -> np.ndarray:
        if self.function is None:
            return dense(self.X if index is None else self.X[index][:, index])
        rows = self.X if index is None else self.X[index]
        return _matrix(self.function, rows, rows)

    def expansion(self, index: np.ndarray, weights: np.ndarray, bias: Any = 0.0) -> Function:
        if self.function is None:
            return _Columns(None, None, index, weights, bias)
        if isinstance(self.function, _Pairwise):
            return _Columns(self.function, self.X[index], slice(None), weights, bias)
        # A function of matrices may know the training rows only as a whole.
        return _Columns(self.function, self.X, index, weights, bias)


def similarity(
    kernel: Any, X: Any, settings: dict[str, Any], extra: dict | None = None, *, pairs: bool = True
) -> Similarity:
    """The meaning of an estimator's `kernel` on its training rows.

    Args:
        settings: the `gamma`, `degree` and `coef0` of a name.
        extra: the keywords of a function.
        pairs: whether a function takes two single rows, and not two matrices.
    """
    if isinstance(kernel, Kernel):
        return OnDevice(to_device(kernel), X, False)
    if isinstance(kernel, str):
        if kernel == "precomputed":
            return OnHost(None, X)
        if (ours := named(kernel, **settings)) is not None:
            return OnDevice(ours, X, True)
        return OnHost(_Pairwise(kernel, {"filter_params": True, **settings}), dense(X))
    if not extra and is_translatable(kernel):
        ours = translated(kernel, X.shape[1], noisy=False)
        return OnDevice(ours, X, ignores_zeros(kernel))
    return OnHost(_Pairwise(kernel, extra or {}) if pairs else kernel, X)


def check_no_settings(estimator: Any) -> None:
    """Our kernels hold their own parameters, so a search over `gamma` would change nothing."""
    if not isinstance(estimator.kernel, Kernel):
        return
    defaults = estimator._namesake()
    for name in ("gamma", "degree", "coef0", "kernel_params"):
        if (value := getattr(estimator, name, None)) != getattr(defaults, name, None):
            raise ValueError(
                f"{name}={value!r} has no effect on the kernel {estimator.kernel!r}. Set the "
                "kernel's own parameters, such as kernel__lengthscale."
            )


class _Pairwise(NamedTuple):
    metric: Any
    keywords: dict[str, Any]

    def __call__(self, X: Any, Y: Any) -> np.ndarray:
        return pairwise_kernels(X, Y, metric=self.metric, **self.keywords)


def _matrix(function: Callable[..., Any], X: Any, Y: Any) -> np.ndarray:
    K = dense(function(X, Y))
    if K.shape != (shape := (count(X), count(Y))):
        raise ValueError(f"The kernel gave a matrix of shape {K.shape}, where {shape} is needed.")
    return _finite(K)


def count(X: Any) -> int:
    return X.shape[0] if hasattr(X, "shape") else len(X)


def _finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise NumericalError("The kernel is NaN or infinite on these inputs. Scale them down.")
    return values


class Affine(NamedTuple):
    """What an expansion in the linear kernel adds up to."""

    slopes: np.ndarray
    bias: Any = 0.0
    origin: np.ndarray | None = None

    def __call__(self, X: Any) -> np.ndarray:
        return (X if self.origin is None else dense(X) - self.origin) @ self.slopes + self.bias


class _Columns(NamedTuple):
    function: Callable[..., Any] | None
    rows: Any
    chosen: Any
    weights: np.ndarray
    bias: Any

    def __call__(self, X: Any) -> np.ndarray:
        K = X if self.function is None else _matrix(self.function, X, self.rows)
        return K[:, self.chosen] @ self.weights + self.bias


class _Blocks:
    """An expansion in blocks of one size, so that no number of centres or of rows recompiles."""

    def __init__(self, source: OnDevice, index: np.ndarray, weights: np.ndarray, bias: Any) -> None:
        self.width, self.origin = source.width, source.origin
        self.bias, self.n_outputs = bias, weights.shape[1]
        size, columns = buckets.block_size(len(source.X)), buckets.output_bucket(self.n_outputs)
        blocks = [
            (
                buckets.padded_rows(source.X[index[i : i + size]], size, self.width),
                buckets.padded(weights[i : i + size], size, columns),
            )
            for i in range(0, len(index), size)
        ]
        self.stored = Stored((source.kernel, jax.tree.map(on_device, blocks)))

    def __call__(self, X: Any) -> np.ndarray:
        kernel, blocks = self.stored.tree
        shape = buckets.block_size(X.shape[0]), buckets.output_bucket(self.n_outputs)
        zeros = on_device(np.zeros(shape))

        def outputs(block: np.ndarray) -> Array:
            rows = as_rows(block)
            admitted, total = admit(kernel, rows), zeros
            for centres, weights in blocks:
                total = _add_block(total, admitted, rows.values, centres, weights)
            return total

        X = X if self.origin is None else dense(X) - self.origin
        values = buckets.by_blocks(outputs, X, self.width, self.n_outputs)
        values += self.bias
        return _finite(values)


@jax.jit
def _add_block(total: Array, kernel: Kernel, X: Array, centres: Array, weights: Array) -> Array:
    return total + dot(kernel.strict_tile(kernel.points(X), kernel.points(centres)), weights)
