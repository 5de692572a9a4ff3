"""Many classes from two: which classes each binary machine separates, and how they then vote."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import float_dtype
from kerneljax.linalg.products import dot
from kerneljax.linalg.special import hadamard
from kerneljax.models.labels import Labels

Method = str | tuple[tuple[int, ...], ...]
_NAMES = ("ovo", "ovr", "ecoc", "crammer_singer")


def as_method(multiclass: Any) -> Method:
    """One of the names, or a code matrix as nested tuples."""
    if isinstance(multiclass, str):
        if multiclass not in _NAMES:
            raise ValueError(f"multiclass must be one of {_NAMES} or a code, not {multiclass!r}.")
        return multiclass
    code = np.asarray(multiclass)
    if code.ndim != 2 or not np.isin(code, (-1, 0, 1)).all():
        raise ValueError("A multiclass code must be a matrix of -1, 0 and 1, with a row a class.")
    has_both_signs = np.all((code > 0).any(axis=0) & (code < 0).any(axis=0))
    if not has_both_signs or len(np.unique(code, axis=0)) < len(code):
        raise ValueError("A multiclass code needs distinct rows, and -1 and 1 in each column.")
    return tuple(map(tuple, code.astype(int).tolist()))


@dataclasses.dataclass(frozen=True)
class Scheme:
    """A multiclass method for a number of classes. Two classes always take one machine."""

    method: Method
    n_classes: int

    def __post_init__(self) -> None:
        if not isinstance(self.method, str) and len(self.method) != self.n_classes:
            raise ValueError(
                f"The code has {len(self.method)} rows but y has {self.n_classes} classes."
            )

    @property
    def is_binary(self) -> bool:
        return self.n_classes == 2

    @property
    def is_joint(self) -> bool:
        """Whether the outputs are trained together, rather than as binary machines."""
        return self.method == "crammer_singer" and not self.is_binary

    @property
    def n_outputs(self) -> int:
        """The number of machines. The pairs of many classes are counted without listing them."""
        k = self.n_classes
        return k * (k - 1) // 2 if self.method == "ovo" else self.code().shape[1]

    def code(self) -> np.ndarray:
        """`(classes, machines)`: the sign that each machine should give each class, or 0."""
        k = self.n_classes
        if self.is_binary:
            return np.array([[-1], [1]])
        if not isinstance(self.method, str):
            return np.array(self.method)
        if self.method == "ovo":
            earlier, later = np.triu_indices(k, 1)
            return (np.arange(k)[:, None] == later) * 1 - (np.arange(k)[:, None] == earlier)
        if self.method in ("ovr", "crammer_singer"):
            return 2 * np.eye(k, dtype=int) - 1
        if k <= 6:  # every split of the classes: column j holds the bits of j + 1
            return 2 * (np.arange(1, 2 ** (k - 1)) >> np.arange(k)[:, None] & 1) - 1
        # Any two rows of a Hadamard matrix differ in half their entries.
        return hadamard(1 << (k - 1).bit_length())[:k, 1:]

    def scores(self, outputs: Array) -> Array:
        """From the machines' outputs, `(m,)` for two classes and else `(m, classes)`."""
        if self.is_binary or self.method in ("ovr", "crammer_singer"):
            return outputs
        code = self.code().T.astype(float_dtype())
        if self.method == "ovo":
            votes = dot(jnp.where(outputs > 0, 0.5, -0.5), code) + (self.n_classes - 1) / 2
            # The summed outputs break ties, squashed so that they cannot outweigh a vote.
            confidence = dot(outputs, code)
            return votes + confidence / (3 * (jnp.abs(confidence) + 1))
        # The mean hinge loss that each class would have had.
        losses = dot(jax.nn.relu(1 - outputs), code > 0) + dot(jax.nn.relu(1 + outputs), code < 0)
        return -losses / np.abs(code).sum(axis=0)

    def log_loss(self, outputs: Array, index: Array) -> Array:
        """A smooth stand-in for each row's error: the logistic loss of twice its margins."""
        if self.is_joint:
            return -jnp.take_along_axis(jax.nn.log_softmax(2 * outputs), index[:, None], 1)[:, 0]
        signs = jnp.asarray(self.code(), float_dtype())[index]
        losses = jax.nn.softplus(-2 * signs * outputs.reshape(signs.shape))
        return jnp.sum(losses * jnp.abs(signs), axis=1) / jnp.sum(jnp.abs(signs), axis=1)

    def each_machine(
        self, train: Callable[[Any, Array | None, Array], PyTree], labels: Labels
    ) -> tuple[PyTree, Array | None]:
        """The stacked results of `train(machine, rows, signs)`, and the rows of each machine.

        `rows` is None if it is all of them. `signs` is zero for a row that takes no part.
        """
        code, n = jnp.asarray(self.code(), float_dtype()), len(labels.index)
        if self.is_binary:
            only = train(0, None, code[labels.index, 0])
            return jax.tree.map(lambda leaf: leaf[None], only), None
        machines = jnp.arange(code.shape[1])
        if self.method != "ovo" or labels.largest >= n:
            return jax.lax.map(lambda j: train(j, None, code[labels.index, j]), machines), None
        rows, signs = _pairs(labels)
        return jax.lax.map(lambda x: train(*x), (machines, rows, signs)), rows


def _pairs(labels: Labels) -> tuple[Array, Array]:
    """The rows of each pair of classes, padded to one length, and their signs."""
    k = len(labels.classes)
    # In this order each class is one run of rows, after those that have no class.
    order = jnp.argsort(labels.index)
    edges = jnp.cumsum(jnp.bincount(labels.index + 1, length=k + 1))
    starts, counts = edges[:-1, None], jnp.diff(edges)[:, None]
    earlier, later = np.triu_indices(k, 1)
    # A pair lists its earlier class, then its later one, and then padding, whose sign is zero.
    place = jnp.arange(labels.largest)
    beyond = place - counts[earlier]
    signs = jnp.where(beyond < 0, -1, beyond < counts[later]).astype(float_dtype())
    place = jnp.where(beyond < 0, starts[earlier] + place, starts[later] + beyond)
    return order[jnp.where(signs == 0, 0, place)], signs
