"""What every feature map is, and the kernel that it defines."""

import abc
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import as_columns
from kerneljax.core.failure import Info, Status
from kerneljax.core.inputs import Rows, as_rows
from kerneljax.core.module import Module
from kerneljax.kernels.admission import admit
from kerneljax.kernels.algebra import Scaled
from kerneljax.kernels.base import DataScale, Kernel, TileKernel
from kerneljax.kernels.pairs import Pairs
from kerneljax.linalg.platform import tuning
from kerneljax.linalg.products import dot
from kerneljax.linalg.stored import rows_of
from kerneljax.linalg.tiles import map_rows

Transform = Callable[[PyTree], Array]


class FeatureMap(Module):
    """A map from n points to `(n, D)` features. To write one, declare fields and `transform`.

    `kj.GP` and `kj.KernelRidge` take one in place of a kernel, and then solve in feature space in
    O(n D^2) time and O(D^2) memory. For other methods, pass `phi.as_kernel()`.

    >>> class Powers(kj.FeatureMap):
    ...     def transform(self, X):
    ...         return X ** jnp.arange(1, 3)
    >>> print(Powers()([3]), Powers().as_kernel()([1], [2]))
    [[3. 9.]] [[6.]]
    """

    @abc.abstractmethod
    def transform(self, X: PyTree) -> Array:
        """The features of a batch of checked inputs, one row each."""

    def __call__(self, X: Any) -> Array:
        """The features, `(n, D)`."""
        rows = as_rows(X)
        features, info = _features(self.admitted(rows), rows.values)
        return info.deliver(features)

    def as_kernel(self) -> "FeatureKernel":
        """The kernel $\\phi(x) \\cdot \\phi(y)$."""
        return FeatureKernel(self)

    # Hooks.

    def bind(self) -> Transform:
        """`transform`, with the work done that does not depend on the inputs."""
        return self.transform

    def check(self, rows: Rows) -> None:
        """Raise unless the inputs are of the kind that the map was made for."""

    def scaled_to(self, scale: DataScale) -> Self:
        """A start for `tune` that suits the data."""
        return self

    def component(self, name: str) -> Self:
        """The share of these features that belongs to one named part of their kernel."""
        raise KeyError(f"No component is named {name!r} in {self!r}.")

    # What models call.

    def admitted(self, rows: Rows) -> Self:
        """The map, checked against `rows` and with its closures captured."""
        self.check(rows)
        return admit(self.as_kernel(), rows).features  # pyright: ignore

    def can_resolve(self, noise: Array) -> Array:
        """Whether any jitter in the features is harmless in a fit with this noise or penalty."""
        return jnp.asarray(True)

    def project(self, X: PyTree, weights: Array) -> Array:
        """`phi(X) @ weights` on checked inputs, without storing the features."""
        transform = self.bind()
        return map_rows(lambda block: dot(transform(block), weights), X, tuning().tile)


class Coordinates(FeatureMap):
    """The inputs themselves."""

    def transform(self, X: Array) -> Array:
        return as_columns(X)


class KernelFeatures(FeatureMap):
    """Features that approximate `kernel`. Its parameters train; what was drawn does not."""

    kernel: Kernel

    def scaled_to(self, scale: DataScale) -> Self:
        return self.replace(kernel=self.kernel.scaled_to(scale))


class FeatureKernel(TileKernel):
    """$\\phi(x) \\cdot \\phi(y)$: what `FeatureMap.as_kernel` returns."""

    features: FeatureMap

    def prepare(self, X: PyTree) -> Array:
        return self.features.transform(X)

    def evaluate(self, pairs: Pairs) -> Array:
        return pairs.inner(pairs.a.prepared, pairs.b.prepared)

    def scaled_to(self, scale: DataScale) -> Self:
        return self.replace(features=self.features.scaled_to(scale))

    def variances(self, X: PyTree) -> Array:
        transform = self.features.bind()
        return map_rows(lambda block: jnp.sum(transform(block) ** 2, axis=1), X, tuning().tile)


class _Rescaled(FeatureMap):
    features: FeatureMap
    scale: Array

    def transform(self, X: PyTree) -> Array:
        return self.bind()(X)

    def bind(self) -> Transform:
        transform = self.features.bind()
        return lambda X: jnp.sqrt(self.scale) * transform(X)

    def check(self, rows: Rows) -> None:
        self.features.check(rows)

    def can_resolve(self, noise: Array) -> Array:
        return self.features.can_resolve(noise / self.scale)

    def component(self, name: str) -> Self:
        return self.replace(features=self.features.component(name))


def feature_map(kernel: Kernel) -> FeatureMap | None:
    """The features of a `FeatureKernel`, or of a multiple of one. None for other kernels."""
    if isinstance(kernel, Scaled) and (features := feature_map(kernel.kernel)) is not None:
        return _Rescaled(features, kernel.scale)
    return kernel.features if isinstance(kernel, FeatureKernel) else None


@jax.jit
def _features(phi: FeatureMap, X: PyTree) -> tuple[Array, Info]:
    features = rows_of(phi.bind(), X, 4 * tuning().tile)
    means = dot(features, jnp.full(features.shape[1], 1 / features.shape[1]))  # quick to test
    return features, Info.of().require(jnp.isfinite(means).all(), Status.NOT_FINITE)
