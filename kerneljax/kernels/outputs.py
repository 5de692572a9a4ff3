"""Kernels over several inputs or several outputs."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from kerneljax.core.encoded import concatenate_rows
from kerneljax.core.fields import Parameter, positive
from kerneljax.core.inputs import (
    as_rows,
    as_values,
    check_cast_against,
    check_count,
    check_same_features,
)
from kerneljax.kernels.algebra import Product, Sum
from kerneljax.kernels.base import Kernel, TileKernel, check_kernel_type
from kerneljax.kernels.domains import rows_of
from kerneljax.kernels.pairs import Pairs
from kerneljax.linalg.products import dot


class TensorProduct(Product):
    """$k_1(x_1, y_1) k_2(x_2, y_2) \\cdots$ on tuple inputs, or by keyword on dict inputs.

    >>> k = kj.TensorProduct(name=kj.Spectrum(1), dose=kj.Linear())
    >>> print(k({"name": kj.encode_strings(["ab", "bb"]), "dose": [1, 3]}))
    [[ 2.  6.]
     [ 6. 36.]]
    """

    def __init__(self, *kernels: Kernel, **named: Kernel) -> None:
        if kernels and named:
            raise ValueError("Pass the kernels by position for tuples, or by name for dicts.")
        for kernel in (*kernels, *named.values()):
            check_kernel_type(kernel, "Each part of a TensorProduct")
        keyed = named.items() if named else enumerate(kernels)
        super().__init__(*(kernel.select(key) for key, kernel in keyed))

    def prepare(self, X: PyTree) -> PyTree:
        # Otherwise an entry or a column that has no kernel would be ignored.
        count = len(X) if isinstance(X, tuple | dict) else getattr(X, "shape", [1])[-1]
        if count != len(self.parts):
            raise ValueError(
                f"TensorProduct has {len(self.parts)} kernels but X has {count} parts."
            )
        return super().prepare(X)


class Coregional(TileKernel):
    """$B_{ij}$ for the output numbers i and j, where $B = W W^T + \\text{diag}(\\kappa)$.

    Attributes:
        mixing: $W$, `(n_outputs, rank)`.
        variances_apart: $\\kappa$, `(n_outputs,)` or a scalar.

    >>> print(kj.Coregional([[1.0], [-2.0]], [3.0, 5.0]).covariance)
    [[ 4. -2.]
     [-2.  9.]]
    """

    mixing: Parameter
    variances_apart: Parameter = positive(default=0.1, max_ndim=1)
    checks_inputs: ClassVar[bool] = True

    def validate(self) -> None:
        shapes = jnp.shape(self.mixing), self.variances_apart.shape
        if len(shapes[0]) != 2 or shapes[1] not in ((), shapes[0][:1]):
            raise ValueError(
                "mixing must be (n_outputs, rank), and variances_apart a scalar or (n_outputs,), "
                f"but they have shapes {shapes[0]} and {shapes[1]}."
            )

    @property
    def covariance(self) -> Array:
        """$B$, `(n_outputs, n_outputs)`."""
        return dot(self.mixing, self.mixing.T) + self.variances_apart * jnp.eye(len(self.mixing))

    def prepare(self, X: PyTree) -> Array:
        # B is the Gram matrix of the rows of [W, diag(sqrt(kappa))].
        apart = jnp.sqrt(self.variances_apart) * jnp.eye(len(self.mixing))
        return rows_of(jnp.hstack([self.mixing, apart]), X, self, "output")

    def evaluate(self, pairs: Pairs) -> Array:
        return pairs.inner(*pairs.prepared())


class LCM(Sum):
    """The linear model of coregionalisation, $\\sum_q k_q(x, y) B_{q, ij}$, on `(X, output)`.

    Each $B_q$ is a scale times a `Coregional` of this rank. `stack_outputs` makes the inputs.

    >>> k = kj.LCM([kj.RBF(), kj.Matern()], n_outputs=3)
    >>> k(([0.0, 0.5], [2, 0])).shape, k.covariances.shape
    ((2, 2), (2, 3, 3))
    """

    def __init__(self, kernels: Sequence[Kernel], n_outputs: int, rank: int = 1) -> None:
        shape = len(kernels), check_count(n_outputs, "n_outputs"), check_count(rank, "rank")
        # Columns that started alike would stay alike.
        mixings = np.random.default_rng(0).normal(1, 0.5, shape) / (2 * rank * len(kernels)) ** 0.5
        apart = np.full(n_outputs, 0.5 / max(len(kernels), 1))
        terms = zip(kernels, mixings, strict=True)
        # The scale takes the units of the targets, which an optimiser would find slowly through W.
        super().__init__(*(TensorProduct(k, 1.0 * Coregional(W, apart)) for k, W in terms))

    @property
    def covariances(self) -> Array:
        """Each $B_q$: `(kernels, n_outputs, n_outputs)`."""
        factors = [term.parts[1].kernel for term in self.parts]  # pyright: ignore
        return jnp.stack([factor.scale * factor.kernel.covariance for factor in factors])


class ICM(LCM):
    """The intrinsic model of coregionalisation, $k(x, y) B_{ij}$: an `LCM` of one kernel.

    >>> kj.ICM(kj.RBF(), n_outputs=2).covariances.shape
    (1, 2, 2)
    """

    def __init__(self, kernel: Kernel, n_outputs: int, rank: int = 1) -> None:
        super().__init__([kernel], n_outputs, rank)


def stack_outputs(*observations: tuple[Any, Any]) -> tuple[tuple[PyTree, Array], Array]:
    """`(X, y)` for each output, at inputs of its own, as one data set `((X, output), y)`.

    >>> (X, output), y = kj.stack_outputs(([0, 1], [5, 6]), ([2], [7]))
    >>> print(output, y)
    [0. 0. 1.] [5. 6. 7.]
    """
    inputs = [as_rows(X, f"X of output {i}") for i, (X, _) in enumerate(observations)]
    for rows in inputs:
        check_same_features(rows, inputs[0].values, inputs[0].name, inputs[0].columns)
        check_cast_against(rows)
    ys = [
        as_values(y, "y", rows, max_ndim=1)
        for rows, (_, y) in zip(inputs, observations, strict=True)
    ]
    numbers = jnp.concatenate([jnp.full_like(y, i) for i, y in enumerate(ys)])
    return (concatenate_rows([rows.values for rows in inputs]), numbers), jnp.concatenate(ys)
