"""The kernel perceptron."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import epsilon, or_ones, safe_divide, take
from kerneljax.core.failure import TRUSTED_ERROR, Info, Status
from kerneljax.core.inputs import Rows, check_count
from kerneljax.kernels.admission import admit
from kerneljax.kernels.base import Kernel, check_kernel_type
from kerneljax.kernels.pairs import Points
from kerneljax.models.expansion import KernelExpansion
from kerneljax.models.labels import Labels
from kerneljax.models.multiclass import Scheme, as_method
from kerneljax.models.svm import machine
from kerneljax.models.svm.margin import MarginClassifier, judge_labels
from kerneljax.models.svm.search import MachineSpace


class KernelPerceptron(MarginClassifier):
    """Passes over the rows in order, and at each mistake adds $s_i y_i (k(x_i, x) + 1)$ to $f$.

    A mistake costs n kernel values, and a correct row nothing; memory is O(n). `info.steps` counts
    the mistakes, and `info.residual` is the share of rows that the last $f$ still gets wrong.
    The outputs are differentiable wherever the sequence of mistakes does not change.

    Args:
        epochs: the passes.
        averaged: whether to return the mean of $f$ over all visits. If the classes overlap, the
            last $f$ depends mostly on the last few rows.
        class_weight, multiclass, classes: as for `SVC`, but one-vs-rest by default.

    >>> X, y = [[0, 0], [1, 1], [0, 1], [1, 0]], ["same", "same", "other", "other"]
    >>> print(kj.KernelPerceptron(kj.RBF(0.5)).fit(X, y).predict(X))
    ['same' 'same' 'other' 'other']
    """

    kernel: Kernel
    epochs: int = 50
    averaged: bool = True
    multiclass: Any = eqx.field(default="ovr", static=True, kw_only=True, converter=as_method)

    def validate(self) -> None:
        super().validate()
        check_kernel_type(self.kernel)
        check_count(self.epochs, "epochs")
        if self.multiclass == "crammer_singer":
            raise ValueError('A perceptron takes multiclass="ovr", "ovo", "ecoc" or a code.')

    def train(
        self, rows: Rows, labels: Labels, weights: Array | None, scheme: Scheme, start: Any
    ) -> KernelExpansion:
        if start is not None:
            raise TypeError("A perceptron always starts from zero, so it takes no start.")
        # A pair's rows are not gathered, because that would sort them by class.
        problem = admit(self.kernel, rows), rows.values, labels.replace(largest=rows.n), weights
        return _fit(*problem, self.epochs, self.averaged, scheme)

    def search_space(
        self, X: Any, y: Any, *, sample_weight: Any = None, mask: Any = None, **_: Any
    ) -> MachineSpace:
        """How `tune` searches."""
        return MachineSpace(X, sample_weight, mask)


@jax.jit(static_argnames="scheme")
def _fit(
    kernel: Kernel,
    X: PyTree,
    labels: Labels,
    weights: Array | None,
    epochs: Any,
    averaged: Any,
    scheme: Scheme,
) -> KernelExpansion:
    weights, points = or_ones(weights, len(labels.index)), kernel.points(X)

    def binary(_: Any, __: Any, signs: Array) -> tuple[Array, Info]:
        steps = signs * weights
        last, mean, info = _count_mistakes(*lax.stop_gradient((kernel, points, steps)), epochs)
        return steps * jnp.where(averaged, mean, last), info

    (w, infos), _ = scheme.each_machine(binary, labels)
    w, info = w[0] if scheme.is_binary else w.T, judge_labels(infos.worst(), labels, weights)
    return machine.fitted(kernel, X, None, *info.guard((w, w.sum(axis=0))), info)


def _count_mistakes(
    kernel: Kernel, points: Points, steps: Array, epochs: Array
) -> tuple[Array, Array, Info]:
    """Each row's mistakes, at the end and on average over the visits. A step of 0 skips a row."""
    rows, takes_part = jnp.arange(len(steps)), steps != 0
    progress = safe_divide(jnp.cumsum(takes_part) - 1, takes_part.sum())

    def wrong(f: Array) -> Array:
        return takes_part & (jnp.sign(steps) * f <= 0)

    def next_mistake(f: Array, epoch: Array, row: Array) -> tuple[Array, Array]:
        later = wrong(f) & (rows > row)
        wraps = ~later.any()
        epoch = jnp.where(wrong(f).any(), epoch + wraps, epochs)
        return epoch, jnp.argmax(jnp.where(wraps, wrong(f), later))

    def correct(state: tuple) -> tuple:
        # The bias is kept apart: it is often zero, and would round away a faint kernel's sign.
        f, bias, last, mean, epoch, row = state
        f += steps[row] * kernel.strict_tile(points, take(points, row[None]))[:, 0]
        bias, remaining = bias + steps[row], 1 - (epoch + progress[row]) / epochs
        counts = last.at[row].add(1), mean.at[row].add(remaining)
        return f, bias, *counts, *next_mistake(f + bias, epoch, row)

    zeros = jnp.zeros_like(steps)
    state = zeros, zeros[0], zeros, zeros, *next_mistake(zeros, jnp.zeros((), int), jnp.array(-1))
    f, bias, last, mean, _, _ = lax.while_loop(lambda state: state[4] < epochs, correct, state)
    f += bias
    rounding = epsilon() * jnp.linalg.norm(last * steps * (kernel.diagonal(points) + 1))
    typical = jnp.max(jnp.abs(f), where=takes_part, initial=0)
    info = (
        Info.of(last.sum(), residual=safe_divide(wrong(f).sum(), takes_part.sum()))
        .require(jnp.isfinite(f).all(), Status.NOT_FINITE)
        .require((rounding <= TRUSTED_ERROR * typical) | (typical == 0), Status.CANCELLATION)
    )
    return last, mean, info
