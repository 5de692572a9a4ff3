"""Dealing rows into folds of one shape, so that all folds share compiled code."""

import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from kerneljax.core.arrays import is_traced
from kerneljax.core.inputs import check_count
from kerneljax.core.mesh import on_host


class Folds(NamedTuple):
    """`rows[j]` are held out in fold `j`, apart from the padding, which `counts` marks False."""

    rows: Array
    counts: Array


def as_folds(folds: Any, n: int, strata: Any, mask: Any, key: Array | None) -> Folds:
    """So many folds of the kept rows, or the folds that an array names for each row."""
    if isinstance(folds, Folds):
        return folds
    if isinstance(folds, numbers.Number):
        if check_count(folds, "folds", 2) > n:
            raise ValueError(f"folds is {folds} but X has only {n} rows.")
        return _dealt(int(folds), n, strata, mask, key)  # pyright: ignore
    if is_traced(folds):
        raise TypeError("folds sets shapes, so it cannot be traced. Close over it instead.")
    names = on_host(folds)
    if names.shape != (n,):
        raise ValueError(
            f"folds has shape {names.shape} but X has {n} rows. Pass a count, or ({n},) that names "
            "each row's fold."
        )
    _, fold, sizes = np.unique(names, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise ValueError("folds must name at least two folds, but all its entries are equal.")
    counts = np.arange(sizes.max()) < sizes[:, None]
    rows = np.zeros(counts.shape, np.int32)
    rows[counts] = np.argsort(fold, kind="stable")
    return Folds(rows, counts)  # pyright: ignore


def _dealt(folds: int, n: int, strata: Any, mask: Any, key: Array | None) -> Folds:
    """Deal the kept rows out like cards, stratum by stratum, which balances sizes and strata."""
    draws = None if key is None else jax.random.uniform(key, (n,))
    xp: Any = jnp if is_traced((strata, mask, draws)) else np  # which spares compiling a sort
    if xp is np:
        strata, mask, draws = (x if x is None else on_host(x) for x in (strata, mask, draws))
    kept = xp.ones(n, bool) if mask is None else xp.asarray(mask).astype(bool)
    within = xp.arange(n) if draws is None else xp.asarray(draws)[xp.cumsum(kept) - 1]
    order = xp.lexsort((within, xp.zeros(n, int) if strata is None else xp.asarray(strata), ~kept))
    place = np.arange(n + -n % folds).reshape(-1, folds).T
    return Folds(order[np.minimum(place, n - 1)].astype(np.int32), place < n)  # pyright: ignore
