"""Class labels of any type, and the indices that compiled code sees in their place."""

import datetime
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from kerneljax.core.arrays import is_float, is_traced, on_device, or_ones, safe_divide
from kerneljax.core.fields import Constraint, data, static
from kerneljax.core.inputs import Rows, shape_of
from kerneljax.core.mesh import on_host
from kerneljax.core.module import Module, as_parameter


class Labels(Module):
    """Checked labels, which a classifier also takes as `y`, under a transform too.

    Attributes:
        index: each row's position in `classes`, or -1 if its label is none of them.
        classes: in sorted order.
        largest: a bound on the rows of any two classes together, which sets the shape of a
            one-vs-one problem.
        hidden: labels that have a class weight, but only in masked rows.
    """

    index: Array = data()
    classes: tuple[Any, ...] = static()
    largest: int = static()
    hidden: tuple[Any, ...] = static(())

    def numbered(self) -> "Labels":
        """With the classes 0, 1, ..., so that labels of all types share compiled code."""
        return self.replace(classes=tuple(range(len(self.classes))), hidden=())


def as_classes(classes: Any) -> tuple[Any, ...] | None:
    """Distinct labels, sorted, as a hashable tuple."""
    if classes is None:
        return None
    if is_traced(classes) or isinstance(classes, str | numbers.Number):
        raise TypeError(f"classes must be a concrete list of the labels, not {classes!r}.")
    given = _as_list(_as_array(list(classes)))
    if len(set(given)) != len(given) or len(given) < 2:
        raise ValueError(f"classes must hold two or more distinct labels, but is {given}.")
    return _sorted(given)


def as_labels(
    y: Any, rows: Rows, mask: Any, classes: tuple[Any, ...] | None, class_weight: Any = None
) -> Labels:
    """One label for each of `rows`. `mask` is as the user gave it, and so may be concrete."""
    values = y.index if isinstance(y, Labels) else jnp.asarray(y) if is_traced(y) else _as_array(y)
    values = values[:, 0] if values.shape[1:] == (1,) else values
    if values.shape != (rows.n,):
        raise ValueError(
            f"y has shape {values.shape} but {rows.name} has shape {shape_of(rows.values)}. "
            f"Pass y as ({rows.n},), one label a row."
        )
    if isinstance(y, Labels):
        return y
    if classes is None and is_traced((y, mask)):
        raise TypeError(
            "The classes cannot be inferred from a traced y or mask. Under jit, grad or vmap, pass "
            "them as classes=(0, 1), say."
        )
    if is_traced(values):
        return _from_traced(values, classes or ())
    return _from_concrete(np.asarray(values), mask, classes, class_weight)


def _from_traced(values: Any, classes: tuple[Any, ...]) -> Labels:
    if not all(isinstance(label, numbers.Real) for label in classes):
        raise TypeError(f"A traced y holds numbers, but classes is {classes}.")
    matches = values[:, None] == np.asarray(classes, values.dtype if is_float(values) else None)
    return Labels(jnp.where(matches.any(1), matches.argmax(1), -1), classes, len(values))


def _from_concrete(
    values: np.ndarray, mask: Any, classes: tuple[Any, ...] | None, class_weight: Any
) -> Labels:
    n = len(values)
    kept = np.ones(n, bool) if mask is None or is_traced(mask) else on_host(mask).astype(bool)
    distinct, inverse = _distinct(values[kept])
    if classes is not None:
        classes = tuple(_spelling(label, distinct) for label in classes)
    if not is_traced(mask):
        _check(distinct, classes, int(kept.sum()))
    classes = classes or _sorted(distinct)
    position = {label: i for i, label in enumerate(classes)}
    index = np.full(n, -1, np.int32)
    index[kept] = np.array([position.get(label, -1) for label in distinct], np.int32)[inverse]
    hidden = ()
    if isinstance(class_weight, tuple) and not kept.all():
        masked = set(_distinct(values[~kept])[0]) - set(classes)
        hidden = tuple(label for label, _ in class_weight if _spelling(label, masked) in masked)
    return Labels(on_device(index), classes, _pair_bound(index, len(classes)), hidden)


def _pair_bound(index: np.ndarray, n_classes: int) -> int:
    """A bound on the rows of any two classes; all rows, unless gathering so few would pay."""
    pair = np.sort(np.bincount(index[index >= 0], minlength=2))[-2:].sum()
    # In steps of about a fifth, so that like data share compiled code.
    bound = math.ceil(2 ** (math.ceil(4 * math.log2(max(pair, 1))) / 4))
    return bound if n_classes > 2 and 2 * bound <= len(index) else len(index)


def decode(index: Array, classes: tuple[Any, ...]) -> np.ndarray:
    """The labels at `index`."""
    if is_traced(index):
        raise TypeError("predict gives labels, which cannot be traced. Use predict_index.")
    if np.any((found := on_host(index)) < 0):
        raise ValueError("The outputs are NaN, so there is no label. See .info of the fit.")
    return _as_array(list(classes))[found]


def as_class_weight(class_weight: Any) -> Any:
    """None, "balanced", or a mapping from labels to weights as a tuple of its items."""
    if isinstance(class_weight, Mapping):
        return tuple(class_weight.items())
    if class_weight is None or isinstance(class_weight, tuple) or _is_balanced(class_weight):
        return class_weight
    raise ValueError(
        f'class_weight must be None, "balanced" or a dict of labels, not {class_weight!r}.'
    )


def weigh(labels: Labels, class_weight: Any, weights: Array | None) -> Array | None:
    """`weights` times the weight of each row's class."""
    if class_weight is None:
        return weights
    if _is_balanced(class_weight):
        return _balanced(labels.numbered(), weights)
    given = {_spelling(label, labels.classes): weight for label, weight in class_weight}
    if unknown := [label for label in given if label not in labels.classes + labels.hidden]:
        raise ValueError(f"class_weight has {unknown}, but the classes are {labels.classes}.")
    table = [given.get(label, 1.0) for label in labels.classes]
    table = as_parameter("class_weight", table, Constraint(0.0, includes_low=True, max_ndim=1))
    return table[labels.index] * (1 if weights is None else weights)


def class_totals(labels: Labels, weights: Array) -> Array:
    """The weight of each class."""
    return jnp.sum(jax.nn.one_hot(labels.index, len(labels.classes), axis=0) * weights, axis=1)


@jax.jit
def _balanced(labels: Labels, weights: Array | None) -> Array:
    weights = or_ones(weights, len(labels.index))
    totals = class_totals(labels, weights)
    return weights * safe_divide(totals.sum(), jnp.sum(totals > 0) * totals)[labels.index]


def _is_balanced(class_weight: Any) -> bool:
    return isinstance(class_weight, str) and class_weight == "balanced"


def _as_array(y: Any) -> np.ndarray:
    """Like `np.asarray`, but it neither turns numbers into text nor unpacks tuples."""
    if isinstance(y, list | tuple):
        kinds = set(map(type, y))
        is_plain = all(issubclass(kind, numbers.Number | np.bool_ | jax.Array) for kind in kinds)
        if not is_plain and (len(kinds) > 1 or any(issubclass(kind, tuple) for kind in kinds)):
            return np.fromiter(y, object, len(y))
        if kinds == {datetime.datetime} and not any(label.tzinfo for label in y):
            return np.array(y, "M8[us]")
        if kinds == {int} and min(y) >= 0 and 2**63 <= max(y) < 2**64:  # NumPy would take floats
            return np.array(y, np.uint64)
    return on_host(y)


def _as_list(values: np.ndarray) -> list[Any]:
    if values.dtype.kind in "Mm":  # nanoseconds would become integers
        values = values.astype(f"{values.dtype.kind}8[us]")
    return values.tolist()


def _distinct(values: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """The distinct labels, and each row's position among them."""
    if values.dtype != object:
        distinct, inverse = np.unique(values, return_inverse=True)
        return _as_list(distinct), inverse
    seen: dict[Any, int] = {}
    inverse = np.array([seen.setdefault(label, len(seen)) for label in values], int)
    return list(seen), inverse


def _spelling(label: Any, among: Iterable[Any]) -> Any:
    """`label` as `among` has it: 0.1 in float32 is not 0.1 in float64, but is the same class."""
    if not isinstance(label, float | np.floating) or not label % 1:
        return label
    value, others = float(label), [other for other in among if isinstance(other, float)]
    with np.errstate(over="ignore"):
        close = [
            x for x in others if float(np.float32(x)) == value or float(np.float32(value)) == x
        ]
    return close[0] if len(close) == 1 and value not in others else label


def _sorted(labels: list[Any]) -> tuple[Any, ...]:
    try:
        return tuple(sorted(labels))
    except TypeError:  # labels of types that cannot be compared
        return tuple(sorted(labels, key=lambda label: (type(label).__name__, repr(label))))


def _is_missing(label: Any) -> bool:
    try:
        return label is None or bool(label != label) or label in (math.inf, -math.inf)
    except TypeError:  # pandas' NA
        return True


def _check(distinct: list[Any], classes: tuple[Any, ...] | None, n: int) -> None:
    if any(map(_is_missing, distinct)):
        raise ValueError("y has NaN, infinite or missing labels. Drop or mask those rows.")
    if classes is not None:
        if unknown := [label for label in distinct if label not in classes]:
            raise ValueError(f"y has the labels {unknown[:5]}, but classes is {classes}.")
        return
    if len(distinct) < 2:
        raise ValueError(
            f"y has {'one class' if n else 'no class'}, {distinct}; a classifier needs two."
        )
    is_fractional = any(isinstance(label, float) and label % 1 for label in distinct)
    if (is_fractional and len(distinct) > 2) or len(distinct) > max(20, n / 2):
        raise ValueError(
            f"y looks continuous: it has {len(distinct)} distinct values in {n} rows. Use a "
            "regression model such as kj.SVR, or list the labels as classes=."
        )
