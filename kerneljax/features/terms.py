"""A composite kernel, multiplied out into a sum of products of simple ones."""

import functools
import itertools
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import safe_sqrt
from kerneljax.kernels import algebra
from kerneljax.kernels.base import Kernel
from kerneljax.kernels.dot_product import Constant, Linear, Polynomial
from kerneljax.kernels.nonstationary import ChangePoints
from kerneljax.kernels.pairs import as_vectors
from kerneljax.kernels.stationary import RBF, Periodic
from kerneljax.kernels.weighted import WeightedSum


class Term(NamedTuple):
    """`a(x) a(y) prod_j k_j(x_j, y_j)`.

    Attributes:
        factors: each `k_j`, with the inputs that it sees.
        amplitude: `a`, a scalar or one for each row.
        names: the components that the term belongs to.
    """

    factors: tuple[tuple[Kernel, PyTree], ...] = ()
    amplitude: Array | float = 1.0
    names: frozenset[str] = frozenset()

    def times(self, other: "Term") -> "Term":
        amplitude = self.amplitude * other.amplitude
        return Term(self.factors + other.factors, amplitude, self.names | other.names)


def terms(kernel: Kernel, X: PyTree) -> list[Term]:
    """The terms of `kernel` on the inputs `X`. Each warp runs once."""
    match kernel:
        case algebra.Sum():
            return [
                term.times(Term(names=frozenset([name] if name else [])))
                for name, part in zip(kernel.names, kernel.parts, strict=True)
                for term in terms(part, X)
            ]
        case algebra.Product():
            return _product([terms(part, X) for part in kernel.parts])
        case algebra.Power():
            return _product([terms(kernel.kernel, X)] * kernel.exponent)
        case algebra.Scaled():
            return _scaled(terms(kernel.kernel, X), jnp.sqrt(kernel.scale))
        case algebra.Normalized() | algebra.Modulated():
            return _scaled(terms(kernel.kernel, X), kernel.prepare(X)[1])
        case algebra.Warped() | algebra.Selected():
            return terms(kernel.kernel, kernel.prepare(X).inputs)
        case WeightedSum():
            weighted = zip(kernel.parts, safe_sqrt(kernel.weights), strict=True)
            return [term for part, root in weighted for term in _scaled(terms(part, X), root)]
        case ChangePoints():
            gated = zip(kernel.parts, kernel.prepare(X), strict=True)
            return [term for part, (_, gate) in gated for term in _scaled(terms(part, X), gate)]
        case Constant():
            return [Term(amplitude=jnp.sqrt(kernel.value))]
        case Periodic():
            return [Term(((RBF(), as_vectors(kernel.prepare(X).inputs)),))]
        case Polynomial():
            X = as_vectors(X)
            lifted = jnp.concatenate([X, jnp.full((len(X), 1), jnp.sqrt(kernel.offset))], axis=1)
            return [Term(((Linear(), lifted),) * kernel.degree)]
        case _:
            return [Term(((kernel, X),))]


def _scaled(parts: list[Term], amplitude: Array) -> list[Term]:
    return [term.times(Term(amplitude=amplitude)) for term in parts]


def _product(factors: list[list[Term]]) -> list[Term]:
    # As in `Product.find`, a name refers to the first factor that has it.
    seen, unique = frozenset(), []
    for factor in factors:
        unique.append([term._replace(names=term.names - seen) for term in factor])
        seen = seen.union(*(term.names for term in factor))
    return [functools.reduce(Term.times, choice) for choice in itertools.product(*unique)]
