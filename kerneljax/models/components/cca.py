"""Kernel canonical correlation analysis."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import (
    epsilon,
    float_dtype,
    n_rows,
    safe_divide,
    safe_sqrt,
    weighted_mean,
)
from kerneljax.core.failure import TRUSTED_ERROR, Info, Status
from kerneljax.core.fields import Parameter, data, positive
from kerneljax.core.inputs import as_rows, check_count, shape_of
from kerneljax.core.module import Module
from kerneljax.features.base import Coordinates, FeatureMap, feature_map
from kerneljax.kernels.base import Kernel, check_kernel_type
from kerneljax.kernels.dot_product import Linear
from kerneljax.linalg.eigen import EigenSolver, Lanczos, check_eigen_solver
from kerneljax.linalg.products import dot
from kerneljax.linalg.roots import inverse_root
from kerneljax.models.components.matrix import KernelMatrix
from kerneljax.models.linear import Expansion
from kerneljax.models.regression import admit_kernel

_KERNELS = ("kernel_x", "kernel_y")
# Up to this size, a correlation that rounding hides counts as none.
_NEGLIGIBLE = 1e-2


class KernelCCA(Module):
    """Pairs of functions $f(x)$ and $g(y)$ that are most correlated on paired rows.

    With the centred kernel matrices and $R = K (K + \\text{penalty})^{-1}$, the correlations are
    the singular values of $R_x R_y$: the regularisation of Bach and Jordan. Without a penalty, a
    flexible kernel would correlate anything perfectly. A view takes O(n^3) time and O(n^2) memory,
    or O(n D^2) and O(n D) with a map to D features as its kernel, which `Linear` counts as.

    >>> x = np.linspace(-2, 2, 50)
    >>> cca = kj.KernelCCA(kj.RBF(), kj.RBF(), n_components=1, penalty=0.1).fit(x, x**2)
    >>> print(f"{cca.correlations[0]:.2f}", cca.x(x).shape)
    0.98 (50, 1)
    """

    kernel_x: Kernel
    kernel_y: Kernel
    n_components: int = 2
    penalty: Parameter = positive(default=1.0, max_ndim=0)
    solver: EigenSolver = Lanczos()

    def _adopt(self, values: dict[str, Any]) -> None:
        maps = {name: values[name] for name in _KERNELS if isinstance(values.get(name), FeatureMap)}
        super()._adopt(values | {name: phi.as_kernel() for name, phi in maps.items()})

    def validate(self) -> None:
        for name in _KERNELS:
            check_kernel_type(getattr(self, name), name)
        check_count(self.n_components, "n_components")
        check_eigen_solver(self.solver)

    def fit(self, X: Any, Y: Any, *, mask: Any = None) -> "CanonicalVariates":
        """The functions, from two views with a row for each item."""
        x, y = as_rows(X, mask=mask), as_rows(Y, "Y", mask=mask)
        if x.n != y.n:
            raise ValueError(
                f"Y has shape {shape_of(y.values)} but X has shape {shape_of(x.values)}. Their "
                "rows must be paired."
            )
        model = self.replace(
            kernel_x=admit_kernel(self.kernel_x, x), kernel_y=admit_kernel(self.kernel_y, y)
        )
        f = _fit(model, x.values, y.values, x.mask)
        f = f.replace(x=f.x.replace(columns=x.columns), y=f.y.replace(columns=y.columns))
        return f.info.deliver(f, self.solver.on_failure)


class CanonicalVariates(Module):
    """What `KernelCCA.fit` returns.

    Attributes:
        x, y: the functions of each view, with zero mean and unit variance on the fitted rows.
        correlations: regularised, largest first. Beyond the rank they and the functions are zero.
    """

    x: Expansion
    y: Expansion
    correlations: Array = data()

    @property
    def info(self) -> Info:
        return self.x.info  # pyright: ignore

    def transform(self, X: Any, Y: Any) -> tuple[Array, Array]:
        """`x(X)` and `y(Y)`, each `(m, n_components)`."""
        return self.x(X), self.y(Y)


class _View:
    """Ridge regression with an intercept on one view, factorised once."""

    def __init__(self, model: KernelCCA, kernel: Kernel, X: PyTree, kept: Array) -> None:
        if isinstance(kernel, Linear) and isinstance(X, jax.Array) and X[0].size <= len(X):
            # Its matrix would be mostly null, and rounding there would pass for correlation.
            kernel = Coordinates().as_kernel()
        if feature_map(kernel) is None:
            model.solver.reserve("KernelCCA", len(kept), 8, "Use kj.nystrom_features as kernels.")
        self.K, self.kept, self.penalty = KernelMatrix.of(kernel, X, 0), kept, model.penalty
        if self.K.features is None:
            matrix = self.K.tile(self.K.rows, self.K.rows, same=True)
            matrix = self.centred(self.centred(matrix).T)
            cancelled = weighted_mean(self.K.diagonal(), kept)
        else:
            self.features = self.centred(self.K.features)
            matrix, cancelled = dot(self.features.T, self.features), jnp.zeros(())
        root = inverse_root(matrix + model.penalty * jnp.eye(len(matrix)), (0.0,), TRUSTED_ERROR)
        self.inverse = dot(root.inverse.T, root.inverse)
        self.growth = jnp.maximum(root.growth, cancelled / model.penalty)
        # The gaps between correlations magnify a smoother's error in the variates.
        is_resolved = 3 * epsilon() * self.growth <= TRUSTED_ERROR
        self.info = root.info.require(is_resolved, Status.CANCELLATION)

    def centred(self, V: Array) -> Array:
        return self.kept[:, None] * (V - safe_divide(dot(self.kept, V), self.kept.sum()))

    def coefficients(self, V: Array) -> Array:
        if self.K.features is None:
            return self.centred(dot(self.inverse, self.centred(V)))
        return dot(self.inverse, dot(V.T, self.features).T)

    def smooth(self, V: Array) -> Array:
        """`R V`: the fitted values."""
        if self.K.features is None:
            return self.centred(V) - self.penalty * self.coefficients(V)
        return dot(self.features, self.coefficients(V))

    def variates(self, V: Array, info: Info, model: KernelCCA) -> Expansion:
        """The fit to `V`, standardised."""
        deviations = safe_sqrt(weighted_mean(self.smooth(V) ** 2, self.kept))
        weights = safe_divide(self.coefficients(V), deviations)
        shares = safe_divide(self.kept, self.kept.sum())[:, None]
        mean = self.K.function(shares, jnp.zeros(1), info)
        means = self.K @ shares if self.K.features is None else mean.weights
        parts = info.guard((weights, -dot(means[:, 0], weights)), model.solver.on_failure)
        return mean.replace(weights=parts[0], bias=parts[1])


@jax.jit
def _fit(model: KernelCCA, X: PyTree, Y: PyTree, mask: Array | None) -> CanonicalVariates:
    n = n_rows(X)
    kept = jnp.ones(n, float_dtype()) if mask is None else mask.astype(float_dtype())
    x, y = _View(model, model.kernel_x, X, kept), _View(model, model.kernel_y, Y, kept)

    def multiply(V: Array) -> Array:
        return x.smooth(y.smooth(y.smooth(x.smooth(V))))

    # The error of a smoother enters twice where there is no correlation. What its factorisation
    # adds to that is the same in every product, so it is no reason for the solver to stop early.
    hidden = epsilon() * kept.sum()
    pairs = model.solver.largest(multiply, n, model.n_components, hidden)
    # Variates are scaled to unit variance, so each correlation must stand well above that error.
    error = epsilon() * jnp.maximum(x.growth, y.growth)
    is_live = pairs.values > 30 * pairs.rounding + (2 * error / TRUSTED_ERROR) ** 2
    is_resolved = jnp.all(is_live | (pairs.values <= _NEGLIGIBLE**2))
    first = Info.of().require(kept.any(), Status.TOO_FEW_ROWS)
    for part in (x.info, y.info, pairs.info):
        first = first.also(part)
    info = pairs.info.replace(code=first.code).require(is_resolved, Status.ILL_CONDITIONED)
    V = is_live * pairs.vectors
    return CanonicalVariates(
        x.variates(V, info, model),
        y.variates(y.smooth(x.smooth(V)), info, model),
        info.guard(is_live * jnp.diagonal(pairs.power(0.5)), model.solver.on_failure),
    )
