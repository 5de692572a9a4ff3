"""What a model asks of a solver: the system `K + diag(noise)`, and operations with its inverse."""

import abc
from typing import NamedTuple

from jaxtyping import Array, PyTree

from kerneljax.core.failure import Info, OnFailure, check_on_failure
from kerneljax.core.fields import static
from kerneljax.core.module import Module
from kerneljax.linalg.tiles import Tile


class System(NamedTuple):
    """`A = K + diag(noise)` on the rows that `mask` keeps, and the identity on the others."""

    tile: Tile
    points: PyTree
    kernel_diagonal: Array
    noise: Array
    mask: Array


class Inverse(abc.ABC):
    """Differentiable operations with `A^-1`. Right-hand sides are `(n, t)`, zero where masked."""

    @abc.abstractmethod
    def solve(self, B: Array) -> tuple[Array, Info]:
        """`A^-1 B`."""

    @abc.abstractmethod
    def log_density(self, R: Array) -> tuple[Array, Info]:
        """The sum over the columns `r` of `log N(r | 0, A)`."""

    @abc.abstractmethod
    def diagonal(self) -> Array:
        """The diagonal of `A^-1`."""

    @abc.abstractmethod
    def whitener(self) -> PyTree:
        """What a posterior keeps of the work done: a factor, or a preconditioner."""


class Solver(Module):
    """A way to solve a `System`. With `on_failure="keep"` a failed result is returned as it is."""

    on_failure: OnFailure = static("raise", kw_only=True)

    def validate(self) -> None:
        check_on_failure(self.on_failure)

    @property
    def is_random(self) -> bool:
        """Whether a model's loss depends on a key."""
        return False

    @abc.abstractmethod
    def invert(self, system: System, key: Array | None) -> Inverse:
        """Do the work that all operations with the inverse share."""
