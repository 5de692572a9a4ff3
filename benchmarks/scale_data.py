"""The protocol of Wang et al. (2019): a random 64/16/20 split, with x and y standardised."""

import numpy as np

from benchmarks.timing import dataset


def split(name, dtype):
    """Training inputs and targets, then those for testing; None without the data."""
    if (table := dataset(f"wilson_{name}.csv.gz")) is None:
        return None
    table = table.drop(columns="fold").sample(frac=1, random_state=0)
    n, tested = int(0.64 * len(table)), len(table) // 5
    table = (table - table[:n].mean()) / table[:n].std().where(lambda s: s > 0, 1)
    X, y = table.drop(columns="y").to_numpy(dtype), table["y"].to_numpy(dtype)
    return X[:n], y[:n], X[-tested:], y[-tested:]


def rmse(predictions, truth):
    return float(np.sqrt(np.mean((np.asarray(predictions) - truth) ** 2)))
