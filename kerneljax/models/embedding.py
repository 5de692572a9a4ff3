"""Samples as functions: kernel mean embeddings, and the difference of two."""

from typing import Any

import jax
import jax.numpy as jnp

from kerneljax.core.failure import Info, Status
from kerneljax.core.inputs import Rows, as_rows, as_weights
from kerneljax.kernels.admission import admit
from kerneljax.kernels.base import Kernel, check_kernel_type
from kerneljax.models.expansion import KernelExpansion
from kerneljax.stats.samples import Sample, pooled, two_samples


def mean_embedding(
    kernel: Kernel, X: Any, *, weights: Any = None, mask: Any = None
) -> KernelExpansion:
    """$\\mu(t) = E \\, k(x, t)$, the mean over the rows of `X`.

    >>> print(kj.mean_embedding(kj.Linear(), [1, 5])([10]))
    [30.]
    """
    check_kernel_type(kernel)
    rows = as_rows(X, mask=mask)
    sample = Sample(rows.values, as_weights(weights, "weights", rows))
    return _expansion(admit(kernel, rows), rows, [sample])


def witness(
    kernel: Kernel,
    X: Any,
    Y: Any,
    *,
    weights_x: Any = None,
    weights_y: Any = None,
    mask_x: Any = None,
    mask_y: Any = None,
) -> KernelExpansion:
    """$\\mu_X - \\mu_Y$: positive where `X` is denser. Its `rkhs_norm` is the biased MMD.

    >>> print(np.sign(kj.witness(kj.RBF(), [0, 1], [4, 5])([0.5, 4.5])))
    [ 1. -1.]
    """
    check_kernel_type(kernel)
    rows, samples = two_samples(X, Y, mask_x, mask_y, weights_x, weights_y)
    return _expansion(admit(kernel, *rows), rows[0], samples)


def _expansion(kernel: Kernel, rows: Rows, samples: list[Sample]) -> KernelExpansion:
    f, info = _signed_means(kernel, samples)
    return info.deliver(f.replace(columns=rows.columns))


@jax.jit
def _signed_means(kernel: Kernel, samples: list[Sample]) -> tuple[KernelExpansion, Info]:
    weights = jnp.concatenate([(-1) ** i * sample.shares() for i, sample in enumerate(samples)])
    X = pooled(samples).values
    info = Info.of().require(jnp.isfinite(weights).all(), Status.TOO_FEW_ROWS)
    # Nothing else would evaluate the kernel, and so find that it does not suit the rows.
    jax.eval_shape(kernel.variances, X)
    return KernelExpansion(kernel, X, weights, info=info), info
