"""Nystrom features: the kernel, projected onto the span of its values at some landmarks."""

from typing import Any, Self

import jax
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import epsilon, is_single, weighted_mean
from kerneljax.core.failure import TRUSTED_ERROR, Info
from kerneljax.core.fields import data, static
from kerneljax.core.inputs import Rows, as_rows, check_count, check_same_features
from kerneljax.core.mesh import on_any_mesh
from kerneljax.features.base import KernelFeatures, Transform
from kerneljax.features.landmarks import Method, check_method, choose, landmark_root
from kerneljax.kernels.admission import admit
from kerneljax.kernels.base import Kernel, check_kernel_type


class NystromFeatures(KernelFeatures):
    """What `nystrom_features` returns."""

    landmarks: PyTree = data()
    kept: Array = data()
    columns: tuple[str, ...] | None = static(None)
    parts: tuple[str, ...] = static(())

    @property
    def n_features(self) -> int:
        return len(self.kept)

    @property
    def info(self) -> Info:
        """The report on factorising the landmarks' kernel matrix, with its jitter."""
        return _info(self.replace(kernel=admit(self.kernel, as_rows(self.landmarks))))

    def transform(self, X: PyTree) -> Array:
        return self.bind()(X)

    def bind(self) -> Transform:
        root = landmark_root(self.kernel, self.kernel.points(self.landmarks), self.kept)
        whiten = root._replace(inverse=root.info.guard(root.inverse)).whitening()
        kernel = self.kernel
        for name in self.parts:
            kernel = kernel.component(name)
        landmarks = kernel.points(self.landmarks)
        return lambda X: whiten(kernel.strict_tile(landmarks, kernel.points(X))).T

    def check(self, rows: Rows) -> None:
        check_same_features(rows, self.landmarks, "the landmarks' X", self.columns)

    def can_resolve(self, noise: Array) -> Array:
        """Jitter is noise on the landmarks' values, which matters where Cholesky too would fail."""
        if not is_single():
            return super().can_resolve(noise)
        phi, noise = jax.lax.stop_gradient((self, noise))
        scale = weighted_mean(phi.kernel.variances(phi.landmarks), phi.kept)
        is_coarse = epsilon() * scale > TRUSTED_ERROR * noise
        return jax.lax.cond(is_coarse, lambda: _info(phi).jitter == 0, lambda: ~is_coarse)

    def component(self, name: str) -> Self:
        self.kernel.component(name)
        return self.replace(parts=(*self.parts, name))

    def __repr__(self) -> str:
        return f"NystromFeatures({self.kernel!r}, n_features={self.n_features})"


@on_any_mesh
def nystrom_features(
    kernel: Kernel,
    X: Any,
    n_features: int,
    *,
    key: Array,
    method: Method = "pivoted",
    mask: Any = None,
) -> NystromFeatures:
    """$\\phi(x) = L^{-1} k(Z, x)$ with $L L^T = k(Z, Z)$, for m = `n_features` rows $Z$ of `X`.

    It takes any kernel. `phi(X) @ phi(Y).T` never overstates a variance, and is exact on the
    landmarks up to `phi.info.jitter`. A call costs O(m^3), and O(m^2) a point; `phi.kernel` has
    gradients and trains. If `X` has fewer than m rows, the last features are zero.

    Args:
        method: how the landmarks are drawn. "pivoted" is randomly pivoted Cholesky: in proportion
            to the variance still unexplained. "leverage" goes by ridge leverage scores. Both take
            O(n m^2), on a uniform sample if `n m` exceeds 2^25. "uniform" costs nothing.

    >>> phi = kj.nystrom_features(kj.RBF(2.0), np.arange(9), 9, key=jax.random.key(0))
    >>> print(f"{(phi([0]) @ phi([2]).T)[0, 0]:.3f}")
    0.607
    """
    check_kernel_type(kernel)
    check_method(method)
    rows, m = as_rows(X, mask=mask), check_count(n_features, "n_features")
    admitted = admit(kernel, rows)
    landmarks, kept = choose(admitted, rows.values, rows.mask, key, m, method)
    phi = NystromFeatures(kernel, landmarks, kept, rows.columns)
    return _info(phi.replace(kernel=admitted)).deliver(phi)


@jax.jit
def _info(phi: NystromFeatures) -> Info:
    return landmark_root(phi.kernel, phi.kernel.points(phi.landmarks), phi.kept).info
