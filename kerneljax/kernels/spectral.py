"""Kernels that oscillate."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from kerneljax.core.fields import Parameter
from kerneljax.core.inputs import as_rows, as_values, check_count
from kerneljax.core.module import Fixed
from kerneljax.kernels.algebra import Sum
from kerneljax.kernels.base import TileKernel
from kerneljax.kernels.pairs import Pairs, as_vectors
from kerneljax.kernels.stationary import RBF, per_feature

# The most rows, and frequencies for each row, of the periodograms that `from_data` takes.
_ROWS, _FREQUENCIES = 2000, 2


class Cosine(TileKernel):
    """$\\cos(2 \\pi f \\cdot (x - y))$: a plane wave of frequency $f$, which may have either sign.

    For the cosine of the angle between two vectors, use `CosineSimilarity`.

    >>> print(f"{kj.Cosine(frequency=0.25).pair(1, 3):.1f}")
    -1.0
    """

    frequency: Parameter = 1.0  # pyright: ignore

    def evaluate(self, pairs: Pairs) -> Array:
        frequency = per_feature("frequency", self.frequency, pairs.a.inputs)
        return jnp.cos(pairs.sum_of_terms(jnp.subtract, 2 * jnp.pi * frequency))

    def spectrum(self, key: Array, n: int, input_dim: int) -> Array:
        ones = jnp.ones((n, input_dim), self.frequency.dtype)
        return 2 * jnp.pi * per_feature("frequency", self.frequency, ones) * ones


class SpectralMixture(Sum):
    """$\\sum_q w_q \\, \\text{RBF}(\\ell_q) \\, \\text{Cosine}(f_q)$ (Wilson and Adams 2013).

    Each argument has an entry for each component; a frequency or a lengthscale may be a vector. Its
    loss has many minima, so start from `from_data`.

    >>> k = kj.SpectralMixture([2.0, 1.0], frequencies=[0.5, 0.0], lengthscales=[1.0, 1.0])
    >>> print(f"{k.pair(0, 1):.4f}")
    -0.6065
    """

    def __init__(self, weights: Any, frequencies: Any, lengthscales: Any) -> None:
        entries = [
            list(map(Fixed, values.value)) if isinstance(values, Fixed) else list(values)
            for values in (weights, frequencies, lengthscales)
        ]
        if len({*map(len, entries)}) > 1:
            raise ValueError(
                "weights, frequencies and lengthscales need one entry for each component, but "
                f"have {', '.join(str(len(values)) for values in entries)}."
            )
        super().__init__(*(RBF(s) * Cosine(f) * w for w, f, s in zip(*entries, strict=True)))

    @classmethod
    def from_data(cls, X: Any, y: Any, n_components: int = 4) -> Self:
        """A start from the waves that, taken one at a time, explain most of `y`. Not traceable.

        `X` is `(n, d)` and `y` is `(n,)`. Waves are fitted by least squares, so the spacing may be
        uneven. Beyond 2,000 rows, that many are drawn.

        >>> x = np.linspace(0, 10, 101)
        >>> k = kj.SpectralMixture.from_data(x, np.sin(np.pi * x), n_components=1)
        >>> print(f"{k.pair(0, 2) / k.pair(0, 0):.1f}")  # one period apart
        0.9
        """
        rows, count = as_rows(X), check_count(n_components, "n_components")
        X, y = as_vectors(rows.values), as_values(y, "y", rows, max_ndim=1)
        kept = np.sort(np.random.default_rng(0).permutation(rows.n)[:_ROWS])
        X, y = np.asarray(X, float)[kept], np.asarray(y, float)[kept]
        X, y, spans = X - X.mean(axis=0), y - y.mean(), np.ptp(X, axis=0)
        spans, least_weight = np.where(spans > 0, spans, 1), 1e-3 * (y.var() or 1)
        weights, frequencies = [], []
        for _ in range(count):
            frequency, wave = _strongest_wave(X, y, spans)
            weights.append(max(wave.var(), least_weight))
            frequencies.append(frequency)
            y = y - wave
        return cls(weights, frequencies, [spans / 2] * count)


def _strongest_wave(X: np.ndarray, y: np.ndarray, spans: np.ndarray) -> tuple[np.ndarray, Any]:
    """A frequency and its fit to `y`, searched one feature at a time; twice if they are several."""
    n, d = X.shape
    # In cycles over a feature's span, up to the most that so many points on a grid could show.
    most = max(4, int(_FREQUENCIES * n ** (1 / d)))
    cycles = np.arange(0 if d == 1 else -most, most) / (2 * _FREQUENCIES)
    frequency, wave = np.zeros(d), np.zeros_like(y)
    for feature in [*range(d)] * min(d, 2):
        candidates = np.tile(frequency, (len(cycles), 1))
        candidates[:, feature] = cycles / spans[feature]
        frequency, wave = _best_wave(X, y, candidates)
    return frequency, wave


def _best_wave(X: np.ndarray, y: np.ndarray, candidates: np.ndarray) -> tuple[np.ndarray, Any]:
    """The frequency whose sinusoid fits `y` best, and that fit."""
    phases = 2 * np.pi * candidates @ X.T
    basis = np.stack([np.cos(phases), np.sin(phases)], axis=1)
    projections = basis @ y
    gram = basis @ basis.swapaxes(1, 2) + 1e-3 * len(y) * np.eye(2)
    amplitudes = np.linalg.solve(gram, projections[..., None])[..., 0]
    best = np.argmax(np.sum(amplitudes * projections, axis=1))
    return candidates[best], amplitudes[best] @ basis[best]
