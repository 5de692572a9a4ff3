"""Rounding sizes up, so that all folds, and batches of any length, share compiled code."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kerneljax.linalg.platform import tuning
from kerneljax.sklearn.base import dense

_STEP = 128
# Up to this many rows, compiling once more costs far more than computing with spare features.
_FEW_ROWS = 1024


def bucket(n: int) -> int:
    """The rows that a fit on `n` is padded to. The step stays under 1/16 of a large n."""
    step = max(_STEP, 1 << max(n.bit_length() - 5, 0))
    return n + -n % step


def feature_bucket(n: int, d: int) -> int:
    """The features that `n` rows of `d` are padded to, for a kernel that ignores zeros."""
    if n > _FEW_ROWS:
        return d
    return 4 if d <= 4 else 12 if d <= 12 else d + -d % 32


def output_bucket(t: int) -> int:
    return 1 if t == 1 else 8 if t <= 8 else t + -t % 32


def block_size(n: int) -> int:
    """One of two sizes for the blocks in which `n` rows are taken."""
    return _STEP if n <= 2 * _STEP else tuning().sum_tile


def padded(array: np.ndarray, *shape: int) -> np.ndarray:
    """With zeros at the ends of the leading axes."""
    result = np.zeros(shape + array.shape[len(shape) :], array.dtype)
    result[tuple(map(slice, array.shape))] = array
    return result


def padded_rows(X: np.ndarray, n: int, d: int) -> np.ndarray:
    """With features of zero, and copies of the first row, at which any kernel is finite."""
    result = padded(X, n, d)
    result[len(X) :] = result[0]
    return result


def row_mask(n: int) -> np.ndarray:
    return np.arange(bucket(n)) < n


def by_blocks(function: Callable[[np.ndarray], Any], X: Any, d: int, t: int) -> np.ndarray:
    """The first `t` columns of `function`, which sees blocks of rows with `d` features."""
    m, size = X.shape[0], block_size(X.shape[0])
    result, pending = np.empty((m, t)), None
    for start in (*range(0, m, size), None):
        # The device works on one block while the host copies the one before.
        ready = pending
        if start is not None:
            pending = start, function(padded_rows(dense(X[start : start + size]), size, d))
        if ready is not None:
            values = np.asarray(ready[1]).reshape(size, -1)
            result[ready[0] : ready[0] + size] = values[: m - ready[0], :t]
    return result
