"""Kernel Fisher discriminant analysis, by a ridge regression on the class indicators."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import epsilon, safe_divide, safe_sqrt
from kerneljax.core.failure import TRUSTED_ERROR, Status
from kerneljax.core.fields import Parameter, data, positive, static
from kerneljax.core.inputs import check_count
from kerneljax.linalg.cholesky import Cholesky
from kerneljax.linalg.eigen import Eigh
from kerneljax.linalg.products import dot
from kerneljax.linalg.solver import Solver
from kerneljax.models.classifier import Classifier
from kerneljax.models.components.matrix import MatrixModel
from kerneljax.models.expansion import KernelExpansion
from kerneljax.models.falkon import Falkon
from kerneljax.models.labels import Labels, as_classes, as_labels
from kerneljax.models.linear import Expansion
from kerneljax.models.multiclass import Scheme
from kerneljax.models.regression import check_solver
from kerneljax.models.ridge import KernelRidge
from kerneljax.models.svm.machine import as_loss
from kerneljax.models.svm.margin import judge_labels
from kerneljax.optimize.cross_validation import cross_validate

# The log-probability of a class that has no rows.
_NEVER = -1e30


class KernelFisher(MatrixModel):
    """Maximises the scatter between classes over that within them plus $\\text{penalty}\\,|f|^2$.

    That is linear discriminant analysis in feature space. It costs one `KernelRidge` fit with a
    column for each class, and takes the same solvers and feature maps.

    Attributes:
        n_components: how many discriminants `transform` gives; by default one less than the
            classes, beyond which they are zero. Predictions always use all.
        classes: the labels, which are needed under a transform; `fit` takes them too.

    >>> f = kj.KernelFisher(kj.RBF(), penalty=0.1).fit([0, 1, 4, 5, 8, 9], list("aabbaa"))
    >>> print(f.predict([4.5, 8.5]), f.transform([4.5, 8.5]).shape)
    ['b' 'a'] (2, 1)
    """

    penalty: Parameter = positive(default=1.0, max_ndim=0)
    n_components: int | None = static(None)
    solver: Solver = Cholesky()
    classes: Any = eqx.field(default=None, static=True, kw_only=True, converter=as_classes)

    def validate(self) -> None:
        super().validate()
        check_solver(self.solver)
        if self.n_components is not None:
            check_count(self.n_components, "n_components")
        object.__setattr__(self, "classes", as_classes(self.classes))

    def labels(self, X: Any, y: Any, *, mask: Any = None, classes: Any = None) -> Labels:
        """`y`, checked and encoded. `fit` and `loss` take the result as `y`, under `jit` too."""
        rows = self._checked(X, None, mask)[1]
        return as_labels(y, rows, mask, as_classes(classes) or self.classes)

    def fit(
        self, X: Any, y: Any, *, sample_weight: Any = None, mask: Any = None, classes: Any = None
    ) -> "Discriminants":
        """The fitted classifier, for `(n,)` labels of any type."""
        model, rows, weights = self._checked(X, sample_weight, mask)
        labels = as_labels(y, rows, mask, as_classes(classes) or self.classes)
        f = _fit(model.replace(classes=None), rows.values, labels.numbered(), weights)
        parts = {x: getattr(f, x).replace(columns=rows.columns) for x in ("function", "projection")}
        return f.info.deliver(f.replace(classes=labels.classes, **parts), self.solver.on_failure)

    def loss(
        self,
        X: Any,
        y: Any,
        *,
        folds: Any = 5,
        sample_weight: Any = None,
        mask: Any = None,
        classes: Any = None,
        key: Array | None = None,
        return_info: bool = False,
    ) -> Any:
        """The cross-validated mean of `-log p(y | x)`. See `cross_validate` for `folds`."""
        labels = self.labels(X, y, mask=mask, classes=classes).numbered()
        options = {"folds": folds, "sample_weight": sample_weight, "mask": mask, "key": key}
        result = cross_validate(self.replace(classes=None), X, labels, metric=_log_loss, **options)
        return as_loss(self, result, return_info)


class Discriminants(Classifier):
    """What `KernelFisher.fit` returns. Its scores are log-odds, for classes that are Gaussian.

    Attributes:
        projection: the discriminants, of unit variance within the classes, penalty included.
        eigenvalues: the ratio of scatters that each attains.
    """

    projection: Any = data(None)
    eigenvalues: Any = data(None)

    def transform(self, X: Any) -> Array:
        """The coordinates along the discriminants: `(m, n_components)`."""
        return self.projection(X)

    def predict_proba(self, X: Any) -> Array:
        """The probability of each class: `(m, classes)`."""
        if self.calibration is not None:
            return super().predict_proba(X)
        return jnp.exp(_log_probabilities(self(X)))


@jax.jit
def _log_probabilities(scores: Array) -> Array:
    return jax.nn.log_softmax(scores if scores.ndim == 2 else jnp.stack([0 * scores, scores], 1))


def _log_loss(f: Discriminants, X: PyTree, index: Array) -> Array:
    own = jnp.take_along_axis(_log_probabilities(f(X)), index[:, None], 1)[:, 0]
    return -jnp.where(own < _NEVER / 2, 0, own)  # the only row of its class tells nothing


@jax.jit
def _fit(model: KernelFisher, X: PyTree, labels: Labels, weights: Array) -> Discriminants:
    c, Y = len(labels.classes), jax.nn.one_hot(labels.index, len(labels.classes))
    priors = safe_divide(dot(weights, Y), weights.sum())
    trivial, is_present = safe_sqrt(priors), priors > 0
    # Indicators of unit variance, less their means.
    centring = jnp.diag(1.0 * is_present) - jnp.outer(trivial, trivial)
    coding = safe_divide(centring, trivial[:, None])
    targets, ridge = dot(Y, coding), KernelRidge(model.kernel, model.penalty, solver=model.solver)
    f = ridge.fit(X, targets, sample_weight=weights, mask=weights != 0)

    # An exact fit's weighted residuals are its weights times the penalty, with no cancellation.
    is_exact = isinstance(f, KernelExpansion) and not isinstance(model.solver, Falkon)
    errors = model.penalty * f.weights if is_exact else weights[:, None] * (targets - f.outputs(X))
    within = dot(targets.T, errors) / weights.sum()
    within = (within + within.T) / 2
    filler = jax.lax.stop_gradient(jnp.trace(within)) * (jnp.eye(c) - centring)
    precision = dot(dot(centring, jnp.linalg.inv(within + filler)), centring)
    ratios = precision - centring
    pairs = Eigh().largest(
        lambda V: dot(ratios, V), c, model.n_components or c - 1, 100 * jnp.ones(())
    )

    scores = dot(precision, coding.T)
    log_priors = jnp.where(is_present, jnp.log(jnp.where(is_present, priors, 1)), _NEVER)
    offsets = log_priors - jnp.sum(dot(coding, ratios) * coding, axis=1) / 2
    if c == 2:
        scores, offsets = scores[:, 1] - scores[:, 0], offsets[1] - offsets[0]
    directions = dot(pairs.vectors, pairs.power(0.5) + pairs.power(-0.5))

    info = judge_labels(f.info, labels, weights).also(pairs.info)  # pyright: ignore
    is_resolved = is_exact | (epsilon() * jnp.abs(precision).max() <= TRUSTED_ERROR)
    info = info.require(is_resolved, Status.ILL_CONDITIONED)

    def combined(matrix: Array, offsets: Array | float) -> Expansion:
        parts = dot(f.weights, matrix), dot(f.bias, matrix) + offsets
        coefficients, bias = info.guard(parts, model.solver.on_failure)
        return f.replace(weights=coefficients, bias=bias, info=info)

    return Discriminants(
        combined(scores, offsets),
        Scheme("ovr", c),
        labels.classes,
        projection=combined(directions, 0.0),
        eigenvalues=info.guard(pairs.values, model.solver.on_failure),
    )
