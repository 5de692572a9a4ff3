"""What the two sparse GPs share: their inducing points."""

import numbers
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import as_columns, epsilon, safe_divide, weighted_mean, weighted_variance
from kerneljax.core.failure import TRUSTED_ERROR
from kerneljax.core.inputs import Rows, as_rows, check_count, check_same_features
from kerneljax.core.module import Fixed, Module
from kerneljax.features.landmarks import choose
from kerneljax.kernels.admission import admit
from kerneljax.kernels.base import Kernel, check_kernel_type
from kerneljax.kernels.discrete import Categorical
from kerneljax.linalg.gram import stream
from kerneljax.linalg.products import dot
from kerneljax.linalg.roots import Root
from kerneljax.models.gp.mean import captured, check_mean, mean_at

# The share of the targets, in root mean square, that a fit may leave out and still count as exact.
_NEGLIGIBLE = 2e-2
# The share of the targets' spread by which jitter may pull the mean, in root mean square. The
# whole change from float64 is then about 1% or less.
_LARGEST_PULL = 2.5e-3


class InducingModel(Module):
    """A GP that is summarised by its values at m points. `inducing` is those points, or m."""

    kernel: Kernel
    inducing: Any = 256
    n_inducing: int = eqx.field(static=True, default=0, init=False)
    columns: tuple[str, ...] | None = eqx.field(static=True, default=None, init=False, repr=False)
    mean: eqx.AbstractVar[Any]  # pyright: ignore

    def _adopt(self, values: dict[str, Any]) -> None:
        given = values.get("inducing")
        if given is not None:
            mark = Fixed if isinstance(given, Fixed) else lambda value: value
            given = given.value if isinstance(given, Fixed) else given
            if isinstance(given, numbers.Number):
                values |= {"inducing": mark(None), "n_inducing": check_count(given, "inducing")}
            else:
                rows = as_rows(given, "inducing")
                values |= {"inducing": mark(rows.values), "n_inducing": rows.n}
                values |= {"columns": rows.columns or self.columns}
        super()._adopt(values)

    def validate(self) -> None:
        check_kernel_type(self.kernel)
        check_mean(self.mean)
        if not self.n_inducing:
            raise TypeError("inducing must be an array of points, or the number to choose.")

    def is_fixed(self, name: str) -> bool:
        return super().is_fixed(name) or (name == "inducing" and self._is_discrete())

    def _is_discrete(self) -> bool:
        """Whether the inputs cannot move by small steps: encoded items, codes, rows of a table."""
        is_encoded = lambda node: isinstance(node, Module)  # noqa: E731
        is_picky = lambda k: isinstance(k, Categorical) or getattr(k, "checks_inputs", False)  # noqa: E731
        searches = (is_encoded, self.inducing), (is_picky, self.kernel)
        return any(any(map(test, jax.tree.leaves(tree, is_leaf=test))) for test, tree in searches)

    def initialized(
        self, X: Any, y: Any = None, *, mask: Any = None, key: Array | None = None
    ) -> Self:
        """The model with inducing points chosen from `X`, if it has only their number so far.

        They are drawn by randomly pivoted Cholesky, as by `inducing_points`, and are at most as
        many as the rows. A likelihood over classes takes its labels from `y`. `tune` and
        `condition` call this themselves.
        """
        return self._initialized(as_rows(X, mask=mask), y, key)

    def _initialized(self, rows: Rows, y: Any, key: Array | None) -> Self:
        return self._placed(rows, key)

    def _placed(self, rows: Rows, key: Array | None = None) -> Self:
        if self.inducing is not None:
            return self
        kernel, m = admit(self.kernel, rows), min(self.n_inducing, rows.n)
        Z = choose(kernel, rows.values, rows.mask, key, m, "pivoted")[0]
        return self.replace(inducing=Z).replace(columns=rows.columns)

    def _admitted(self, rows: Rows) -> Self:
        check_same_features(rows, self.inducing, "inducing", self.columns)
        centres = Rows("inducing", self.inducing, None, None, None)
        kernel, mean = admit(self.kernel, rows, centres), captured(self.mean, rows.values)
        if kernel is self.kernel and mean is self.mean:
            return self
        return self.replace(kernel=kernel, mean=mean)


def is_unharmed_by_jitter(
    gp: InducingModel, prior: Root, weights: Array, root: Array, noise: Array, rows: tuple
) -> Array:
    """Whether the jitter on the inducing points leaves the mean with these `weights` as it is.

    It acts as noise on their values, and pulls the weights by `shift * root root^T weights`. Where
    Cholesky too would refuse, at a noise below the kernel's rounding, most of what it suppresses
    does not show in that; the mean must then leave next to nothing of the targets unexplained.
    """
    arguments = gp, prior, as_columns(weights), root, noise, rows
    gp, prior, weights, root, noise, rows = jax.lax.stop_gradient(arguments)
    pull = dot(root, dot(root.T, prior.shift * weights))

    def add(block: tuple, counts: Array) -> tuple[Array, Array]:
        X, y, mask = block
        y = as_columns(y - mean_at(gp.mean, X, y.shape[1:]))
        counts = counts if mask is None else counts * mask
        K = gp.kernel.strict_tile(gp.kernel.points(X), gp.kernel.points(gp.inducing))
        terms = [dot(K, pull) ** 2, (y - dot(K, weights)) ** 2, y**2, y]
        return dot(counts, jnp.stack(terms)), jnp.sum(counts)

    def judge() -> Array:
        (moved, left, squares, total), count = stream(add, rows)
        spread = jnp.maximum(squares - total * safe_divide(total, count), 100 * epsilon() * squares)
        scale = jnp.mean(jnp.diagonal(prior.matrix))
        is_coarse = epsilon() * scale > TRUSTED_ERROR * jnp.mean(noise)
        is_still = ~is_coarse & (moved <= _LARGEST_PULL**2 * spread)
        return jnp.all(is_still | (left <= _NEGLIGIBLE**2 * spread))

    return jax.lax.cond(prior.shift > 0, judge, lambda: jnp.asarray(True))


def in_data_units(model: InducingModel, X: PyTree, weights: Array, *, back: bool) -> Any:
    """For `tune`: the inducing points measured from the inputs' mean, in units of their spread."""
    if model.is_fixed("inducing"):
        return model

    def convert(Z: Array, X: Array) -> Array:
        centre, variance = weighted_mean(X, weights), weighted_variance(X, weights)
        spread = jnp.sqrt(jnp.where(variance > 0, variance, 1))
        centre, spread = jax.lax.stop_gradient((centre, spread))
        return centre + spread * Z if back else (Z - centre) / spread

    return model.replace(inducing=jax.tree.map(convert, model.inducing, X))
