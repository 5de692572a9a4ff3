"""Kernel logistic regression."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import as_columns, or_ones, safe_divide, weighted_mean
from kerneljax.core.fields import Parameter, positive
from kerneljax.core.inputs import Rows
from kerneljax.core.module import Module
from kerneljax.kernels.admission import admit
from kerneljax.kernels.base import Kernel, check_kernel_type
from kerneljax.linalg.cholesky import Cholesky
from kerneljax.models.classifier import Classifier
from kerneljax.models.expansion import KernelExpansion
from kerneljax.models.labels import Labels, class_totals
from kerneljax.models.logistic import link, newton
from kerneljax.models.multiclass import Scheme
from kerneljax.models.svm import machine
from kerneljax.models.svm.margin import MarginClassifier, judge_labels
from kerneljax.models.svm.origin import centre_of, measured_from
from kerneljax.models.svm.search import CostSpace, MachineSpace

# The intercept of a class with no rows would be minus infinity. This stands in for it.
_ABSENT = -50.0


class KernelLogistic(MarginClassifier):
    """Minimises $|f|^2 / 2 - C \\sum_i s_i \\log p(y_i \\mid f(x_i) + b)$, with weights $s$.

    With two classes $p$ is the sigmoid of one function, and with more it is the softmax of one
    function a class. The intercept is not penalised. For each function a fit takes O(n^3) time
    and O(n^2) memory. It is differentiable in the kernel, `C`, the sample weights and `X`.

    Args:
        class_weight: a dict from labels to factors on `C`, or `"balanced"`.
        classes: the labels, which are needed under a transform; `fit` takes them too.

    >>> f = kj.KernelLogistic(kj.RBF(2.0), C=10.0).fit([0, 1, 3, 4], ["low", "low", "up", "up"])
    >>> print(f.predict([0.5, 5]), f.predict_proba([2]).round(2))
    ['low' 'up'] [[0.5 0.5]]
    """

    kernel: Kernel
    C: Parameter = positive(default=1.0, max_ndim=0)
    solver: Cholesky = Cholesky()
    multiclass: Any = eqx.field(default="ovr", static=True, init=False, repr=False)

    def validate(self) -> None:
        super().validate()
        check_kernel_type(self.kernel)
        newton.check_solver(self.solver)

    def train(
        self, rows: Rows, labels: Labels, weights: Array | None, scheme: Scheme, start: Any
    ) -> KernelExpansion:
        shape = (rows.n,) if scheme.is_binary else (rows.n, scheme.n_classes)
        start = machine.as_start(start, rows, shape)
        return _fit(
            admit(self.kernel, rows), self.C, self.solver, rows.values, labels, weights, start
        )

    def classifier(self, function: Any, scheme: Scheme, classes: tuple[Any, ...]) -> Classifier:
        return Classifier(function, Multinomial(scheme.method, scheme.n_classes), classes, Odds())

    def search_space(
        self, X: Any, y: Any, *, sample_weight: Any = None, mask: Any = None, **_: Any
    ) -> MachineSpace:
        """How `tune` searches."""
        return _LogisticSpace(X, sample_weight, mask)


@dataclasses.dataclass(frozen=True)
class Multinomial(Scheme):
    """Outputs that are log-odds, so that the held-out loss is the negative log-likelihood."""

    def log_loss(self, outputs: Array, index: Array) -> Array:
        return -link.log_likelihoods(link.as_targets(index, self.n_classes), as_columns(outputs))


class Odds(Module):
    """The probabilities of scores that are log-odds."""

    def __call__(self, scores: Array) -> Array:
        return jnp.exp(link.log_probabilities(as_columns(scores)))


class _LogisticSpace(CostSpace):
    is_smooth = True


@jax.jit
def _fit(
    kernel: Kernel,
    C: Array,
    solver: Cholesky,
    X: PyTree,
    labels: Labels,
    weights: Array | None,
    start: Array | None,
) -> KernelExpansion:
    targets = link.as_targets(labels.index, len(labels.classes))
    weights = or_ones(weights, len(targets))
    centre = centre_of(kernel, X, weights)
    centred = measured_from(centre, X)
    instead = "kj.Calibrated(kj.SVC(kernel)), which does not store the matrix"
    K, _ = newton.kernel_matrix(kernel, centred, targets, solver, instead)

    is_binary = targets.shape[1] == 1
    offset, gauge = jnp.zeros(1), jnp.zeros((1, 1))
    if not is_binary:
        # A softmax ignores what the intercepts share. Any penalty settles that, and one of about
        # the size of their curvature keeps their equations well conditioned.
        is_present = class_totals(labels, weights) > 0
        spread = weighted_mean(kernel.variances(centred), weights) + safe_divide(
            1, C * weights.sum()
        )
        gauge = (jnp.outer(is_present, is_present) + jnp.diag(~is_present * 1.0)) / spread
        offset = jnp.where(is_present, 0, _ABSENT)
    offsets = jnp.broadcast_to(offset, targets.shape).astype(K.dtype)
    problem = newton.Problem(K, targets, C * weights, offsets, jax.lax.stop_gradient(gauge))
    (w, bias), _, info = newton.find_minimum(
        problem, solver.tolerance, None if start is None else as_columns(start)
    )
    found = (w[:, 0], bias[0]) if is_binary else (w, bias + offset)
    info = judge_labels(info, labels, weights)
    return machine.fitted(kernel, X, centre, *info.guard(found, solver.on_failure), info)
