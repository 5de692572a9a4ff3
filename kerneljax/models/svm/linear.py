"""The support vector classifier on explicit features."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import (
    as_columns,
    float_dtype,
    n_rows,
    or_ones,
    safe_sqrt,
    take,
    weighted_variance,
)
from kerneljax.core.failure import Info
from kerneljax.core.fields import Parameter, data, positive, static
from kerneljax.core.functions import Captured, Closure, capture
from kerneljax.core.inputs import Rows, as_rows, check_cast_against, check_same_features
from kerneljax.core.module import Module
from kerneljax.kernels.pairs import as_vectors
from kerneljax.linalg.platform import tuning
from kerneljax.linalg.products import dot
from kerneljax.linalg.tiles import map_rows
from kerneljax.models.expansion import unless_overflowed
from kerneljax.models.labels import Labels
from kerneljax.models.multiclass import Scheme
from kerneljax.models.svm import machine
from kerneljax.models.svm.margin import MarginClassifier, judge_labels
from kerneljax.models.svm.newton import Newton, Primal
from kerneljax.models.svm.search import KinkedSpace
from kerneljax.optimize.tune import SearchSpace


def _features(features: Any, X: PyTree) -> Array:
    if features is None:
        return as_vectors(X)
    if isinstance(features, Closure | Captured):
        # A function is captured for one shape, so it always sees one row.
        values = jax.vmap(lambda x: features(take(x, None))[0])(X)
    else:
        values = features(X)
    if jnp.shape(values)[:1] != (n_rows(X),):
        raise ValueError(f"features gave shape {jnp.shape(values)} for {n_rows(X)} rows.")
    return as_columns(values).astype(float_dtype())


class LinearFunction(Module):
    """$f(x) = \\phi(x) \\cdot w + b$, with `weights` of shape `(D,)` or `(D, t)`.

    `example` is one of the fitted inputs, against which new ones are checked.
    """

    features: Any
    example: PyTree = data()
    weights: Array = data()
    bias: Array = data()
    info: Info = data()
    columns: tuple[str, ...] | None = static(None)

    def __call__(self, X: Any) -> Array:
        rows = as_rows(X)
        check_same_features(rows, self.example, "a fitted row", self.columns)
        return unless_overflowed(_evaluate(self, rows.values), self.weights)

    def rkhs_norm(self) -> Array:
        """$|w|$, for each output."""
        return safe_sqrt(jnp.sum(self.weights**2, axis=0))

    def compact(self) -> Self:
        """Itself, since it holds no support vectors."""
        return self


class LinearSVC(MarginClassifier):
    """`SVC` with the kernel $\\phi(x) \\cdot \\phi(y)$, solved for one weight a feature.

    A fit takes some dozens of passes over the rows, so it suits millions of them. The `(n, D)`
    features are never stored. As in `SVC` the loss is the hinge, and the bias is not penalised.

    Args:
        features: $\\phi$, from `(n, d)` to `(n, D)`, such as random Fourier features; by default
            the inputs themselves. If it is a module, its parameters train.
        C, class_weight, multiclass, classes: as for `SVC`, except that there is no hard margin
            and no `"crammer_singer"`.

    >>> f = kj.LinearSVC(lambda X: X**2, C=10.0).fit([-2, -1, 0, 1, 2], [1, 0, 0, 0, 1])
    >>> print(f.predict([-3, 0.5, 3]))
    [1 0 1]
    """

    features: Any = None
    C: Parameter = positive(default=1.0, max_ndim=0)
    solver: Newton = machine.default(Newton)

    def validate(self) -> None:
        super().validate()
        if self.features is not None and (
            not callable(self.features) or hasattr(self.features, "pair")
        ):
            raise TypeError(
                f"features must be a function from inputs to features, not {self.features!r}. "
                "For a kernel, use kj.SVC."
            )
        if not isinstance(self.solver, Newton):
            raise TypeError(f"solver must be kj.Newton(), not {self.solver!r}.")
        if self.multiclass == "crammer_singer":
            raise ValueError('For multiclass="crammer_singer", use kj.SVC(kj.Linear()).')

    def train(
        self, rows: Rows, labels: Labels, weights: Array | None, scheme: Scheme, start: Any
    ) -> LinearFunction:
        use = lambda features: _features(features, take(rows.values, slice(1)))  # noqa: E731
        if hasattr(self.features, "admitted"):  # a feature map knows what its kernel can see
            features = self.features.admitted(rows)
        else:
            check_cast_against(rows)
            features = capture(self.features, use)
        if start is not None:
            if not isinstance(getattr(start, "function", None), LinearFunction):
                raise TypeError(f"start must be an earlier fit of a LinearSVC, not {start!r}.")
            shape = jax.eval_shape(use, features).shape[1], scheme.n_outputs
            if as_columns(start.weights).shape != shape:
                raise ValueError(
                    f"start has weights of shape {start.weights.shape}, but the fit has {shape}."
                )
            start = jnp.concatenate([as_columns(start.weights), start.bias.reshape(1, -1)])
        return _fit(features, self.C, self.solver, rows.values, labels, weights, start, scheme)

    def search_space(self, X: Any, y: Any, *, mask: Any = None, **_: Any) -> SearchSpace:
        """How `tune` searches."""
        return _LinearSpace(as_rows(X, mask=mask))


class _LinearSpace(KinkedSpace):
    def __init__(self, rows: Rows) -> None:
        self.X, self.weights = rows.values, or_ones(rows.weights, rows.n)

    def scaled(self, model: LinearSVC, reach: Array, keep_noise: Array) -> LinearSVC:
        X, weights = take((self.X, self.weights), slice(None, None, 1 + len(self.weights) // 1000))
        size = weighted_variance(_features(model.features, X), weights).sum()
        return model.retune(C=jnp.where(keep_noise, 256, 1) * reach / jnp.where(size > 0, size, 1))


@jax.jit
def _evaluate(f: LinearFunction, X: PyTree) -> Array:
    return map_rows(lambda X: dot(_features(f.features, X), f.weights), X, tuning().tile) + f.bias


@jax.jit(static_argnames="scheme")
def _fit(
    features: Any,
    C: Array,
    solver: Newton,
    X: PyTree,
    labels: Labels,
    weights: Array | None,
    start: Array | None,
    scheme: Scheme,
) -> LinearFunction:
    weights = or_ones(weights, len(labels.index))

    def binary(j: Any, rows: Array | None, signs: Array) -> tuple[Array, Array, Info]:
        some_X, some_weights = (X, weights) if rows is None else take((X, weights), rows)
        costs = C * some_weights * jnp.abs(signs)
        primal = Primal(jax.tree_util.Partial(_features, features), some_X, signs, costs)
        return solver.solve(primal, None if start is None else start[:, j])

    (w, bias, infos), _ = scheme.each_machine(binary, labels)
    info = judge_labels(infos.worst(), labels, weights)
    fitted = info.guard((w[0], bias[0]) if scheme.is_binary else (w.T, bias), solver.on_failure)
    return LinearFunction(features, take(X, slice(1)), *fitted, info)
