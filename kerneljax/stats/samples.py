"""The samples that a statistic is given: checked, weighted, and paired or pooled."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import float_dtype, n_rows, take
from kerneljax.core.encoded import concatenate_rows
from kerneljax.core.inputs import Rows, as_rows, as_weights, check_same_features, shape_of


class Sample(NamedTuple):
    """Checked inputs, with weights that are zero where masked, or None if all are equal."""

    values: PyTree
    weights: Array | None

    def mass(self) -> Array:
        """The weight of each row."""
        if self.weights is None:
            return jnp.ones(n_rows(self.values), float_dtype())
        return self.weights

    def shares(self) -> Array:
        """The weights, summing to one."""
        return self.mass() / self.total()

    def total(self) -> Any:
        """The sum of the weights."""
        return float(n_rows(self.values)) if self.weights is None else self.weights.sum()

    def count(self) -> Any:  # pyright: ignore
        """The number of rows that have weight."""
        return n_rows(self.values) if self.weights is None else jnp.sum(self.weights != 0)

    def compacted(self) -> "Sample":
        """With the rows of zero weight last, and the others in their order."""
        return self if self.weights is None else take(self, jnp.argsort(self.weights == 0))


def pooled(samples: Sequence[Sample]) -> Sample:
    """One sample after another."""
    values = concatenate_rows([sample.values for sample in samples])
    if all(sample.weights is None for sample in samples):
        return Sample(values, None)
    return Sample(values, jnp.concatenate([sample.mass() for sample in samples]))


def two_samples(
    X: Any,
    Y: Any,
    mask_x: Any,
    mask_y: Any,
    weights_x: Any = None,
    weights_y: Any = None,
    least: int = 1,
) -> tuple[list[Rows], list[Sample]]:
    """Two samples of the same kind of point, each of at least `least` rows."""
    x, y = as_rows(X, "X", mask_x, "mask_x"), as_rows(Y, "Y", mask_y, "mask_y")
    check_same_features(y, x.values, "X", x.columns)
    require_rows([x, y], least)
    weights = as_weights(weights_x, "weights_x", x), as_weights(weights_y, "weights_y", y)
    return [x, y], [Sample(x.values, weights[0]), Sample(y.values, weights[1])]


def paired(variables: dict[str, Any], mask: Any, least: int) -> tuple[list[Rows], list[Sample]]:
    """Variables that were observed together, row by row."""
    inputs = [as_rows(values, name, mask) for name, values in variables.items()]
    for rows in inputs[1:]:
        if rows.n != inputs[0].n:
            raise ValueError(
                f"{rows.name} has shape {shape_of(rows.values)} but {inputs[0].name} has shape "
                f"{shape_of(inputs[0].values)}. They must have the same number of rows."
            )
    require_rows(inputs, least)
    weights = inputs[0].weights
    return inputs, [Sample(rows.values, weights) for rows in inputs]


def require_rows(inputs: Sequence[Rows], least: int) -> None:
    for rows in inputs:
        if rows.n < least:
            raise ValueError(f"This needs at least {least} rows, but {rows.name} has {rows.n}.")


def check_estimator(estimator: str, *others: str) -> None:
    if estimator not in (known := ("unbiased", "biased", *others)):
        raise ValueError(f"estimator must be one of {known}, not {estimator!r}.")


def fewest_rows(estimator: str) -> int:
    """What a mean over the pairs within one sample needs."""
    return 1 if estimator == "biased" else 2
