"""Pictures of kernels, models and tests. They need matplotlib: install the `plot` extra.

Each function draws on `ax`, or on a new figure, and returns the axes.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Array

from kerneljax.core.inputs import as_rows, check_count
from kerneljax.kernels.algebra import Sum
from kerneljax.kernels.base import Kernel, all_parts
from kerneljax.models import embedding
from kerneljax.models.expansion import KernelExpansion
from kerneljax.models.gp.posterior import Posterior
from kerneljax.optimize.minimize import Result
from kerneljax.stats.significance import TestResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def posterior(
    post: Posterior,
    x: Any,
    *,
    data: tuple[Any, Any] | None = None,
    draws: int = 0,
    key: Array | None = None,
    include_noise: bool = False,
    label: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The mean and a band of two deviations over one input `x`, for each output.

    Args:
        data: points `(x, y)` to scatter.
        draws: how many joint draws of the latent function to add; they need a `key`.
    """
    if check_count(draws, "draws", 0) and key is None:
        raise ValueError("draws are random: pass key=jax.random.key(0).")
    x, ax = np.sort(_columns(x, "x", 1)[:, 0]), _axes(ax)
    moments = post.mean_and_variance(x, include_noise=include_noise)
    means, variances = (np.asarray(moment).reshape(len(x), -1).T for moment in moments)
    paths = post.sample(x, draws, key=key) if key is not None and draws else np.empty(0)
    paths = np.asarray(paths).reshape(draws, len(x), len(means))
    for mean, spread, own in zip(means, 2 * np.sqrt(variances), paths.T, strict=True):
        colour = ax.plot(x, mean, label=label)[0].get_color()
        ax.fill_between(x, mean - spread, mean + spread, color=colour, alpha=0.2, linewidth=0)
        ax.plot(x, own, color=colour, linewidth=0.6, alpha=0.6)
    if data is not None:
        ax.plot(_columns(data[0], "data[0]", 1), np.asarray(data[1]), "k.", markersize=3)
    return ax


def components(
    post: Posterior, x: Any, names: Sequence[str] | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """The band of each named part of the kernel, by default of all."""
    sums = (part for part in all_parts(post.kernel) if isinstance(part, Sum))
    names = names or list(dict.fromkeys(name for part in sums for name in part.names if name))
    if not names:
        raise ValueError("The kernel has no named parts. Build it as kj.Sum(trend=..., rest=...).")
    ax = _axes(ax)
    for name in names:
        posterior(post.component(name), x, label=name, ax=ax)
    ax.legend()
    return ax


def gram(kernel: Kernel, X: Any, Y: Any = None, *, ax: "Axes | None" = None) -> "Axes":
    """The matrix `kernel(X, Y)` as an image."""
    K, ax = np.asarray(kernel(X, Y)), _axes(ax)
    ax.figure.colorbar(ax.imshow(K, interpolation="nearest"), ax=ax)
    return ax


def profile(
    kernel: Kernel, x: Any, *, at: float = 0.0, label: str | None = None, ax: "Axes | None" = None
) -> "Axes":
    """`k(x, at)` over one input `x`."""
    x, ax = np.sort(_columns(x, "x", 1)[:, 0]), _axes(ax)
    ax.plot(x, kernel(x, [at])[:, 0], label=label)
    ax.set(xlabel="x", ylabel=f"k(x, {at:g})")
    return ax


def decision_regions(
    f: Any, X: Any, y: Any = None, *, resolution: int = 200, ax: "Axes | None" = None
) -> "Axes":
    """Where a classifier or a one-class SVM predicts what, around the points `X` of two features.

    Support vectors are ringed, and a two-class SVM's margins are dashed.
    """
    X, ax = _columns(X, "X", 2), _axes(ax)
    across, up, grid = _grid(X, resolution)
    if hasattr(f, "predict_index"):
        classes, index = f.classes, np.asarray(f.predict_index(grid))
    else:
        classes, index = (-1, 1), np.asarray(f.predict(grid)) > 0
    colours, edges = [f"C{i}" for i in range(len(classes))], np.arange(len(classes) + 1) - 0.5
    ax.contourf(across, up, index.reshape(across.shape), edges, colors=colours, alpha=0.2)
    if y is None:
        ax.scatter(*X.T, s=10, color="0.3")
    else:
        for label, colour in zip(classes, colours, strict=True):
            ax.scatter(*X[np.ravel(y) == label].T, s=10, color=colour, label=str(label))
        ax.legend()

    function = getattr(f, "function", f)
    is_sparse = isinstance(function, KernelExpansion) and not np.all(function.weights)
    if is_sparse:
        support = np.asarray(function.compact().X)
        ax.scatter(*support.T, s=50, facecolors="none", edgecolors="k", linewidths=0.6)
    if len(classes) == 2:
        levels = [-1, 0, 1] if is_sparse and function is not f else [0]
        styles = ["--" if level else "-" for level in levels]
        scores = np.asarray(f(grid)).reshape(across.shape)
        ax.contour(across, up, scores, levels, colors="k", linestyles=styles, linewidths=0.8)
    return ax


def witness(
    kernel: Kernel, X: Any, Y: Any, *, resolution: int = 200, ax: "Axes | None" = None
) -> "Axes":
    """Two samples of one or two features, and their witness: positive where `X` is denser."""
    X, Y, ax = _columns(X, "X", 1, 2), _columns(Y, "Y", 1, 2), _axes(ax)
    f = embedding.witness(kernel, X, Y)
    *mesh, grid = _grid(np.concatenate([X, Y]), resolution)
    values = np.asarray(f(grid)).reshape(mesh[0].shape)
    if len(mesh) == 1:
        ax.plot(*mesh, values, "k", label="witness")
        ax.axhline(0, color="0.7", linewidth=0.8)
        for sample, name, colour, height in (X, "X", "C3", 0.96), (Y, "Y", "C0", 0.04):
            rug = sample[:, 0], np.full(len(sample), height)
            ax.plot(*rug, "|", color=colour, label=name, transform=ax.get_xaxis_transform())
    else:
        levels = np.linspace(-1, 1, 22) * (np.abs(values).max() or 1)
        filled = ax.contourf(*mesh, values, levels, cmap="RdBu_r", alpha=0.7)
        ax.figure.colorbar(filled, ax=ax, format="%.2g", ticks=[levels[0], 0, levels[-1]])
        for sample, name, colour in (X, "X", "darkred"), (Y, "Y", "navy"):
            ax.scatter(*sample.T, s=5, color=colour, label=name)
    ax.legend()
    return ax


def null_distribution(result: TestResult, *, ax: "Axes | None" = None) -> "Axes":
    """A test's resampled statistics, and the observed one."""
    null, statistic, ax = np.asarray(result.null), float(result.statistic), _axes(ax)
    # Statistics that aggregate kernels are at least 1, with a long tail.
    is_wide = null.min() > 0 and max(null.max(), statistic) > 100 * null.min()
    bins = np.geomspace(null.min(), null.max(), 31) if is_wide else 30
    ax.hist(null, bins, color="0.7", label="under the null")  # pyright: ignore
    ax.axvline(statistic, color="C3", label=f"observed, p = {float(result.pvalue):.3g}")
    ax.set(xlabel="statistic", ylabel="count", xscale="log" if is_wide else "linear")
    ax.legend()
    return ax


def training_curve(result: Result, *, label: str | None = None, ax: "Axes | None" = None) -> "Axes":
    """The loss after each step of `tune` or `minimize`."""
    ax = _axes(ax)
    ax.plot(np.asarray(result.history), label=label)
    ax.set(xlabel="step", ylabel="loss")
    ax.locator_params(axis="x", integer=True)
    return ax


def _axes(ax: "Axes | None") -> "Axes":
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1] if ax is None else ax


def _columns(X: Any, name: str, *allowed: int) -> np.ndarray:
    """`X` on the host, in its own precision, so that a model can still check its cast."""
    as_rows(X, name)
    array = np.asarray(X, float)
    array = array.reshape(len(array), -1)
    if array.shape[1] not in allowed:
        features = " or ".join(map(str, allowed))
        raise ValueError(
            f"To be drawn, {name} needs {features} columns, but has shape {array.shape}."
        )
    return array


def _grid(X: np.ndarray, resolution: int) -> list[np.ndarray]:
    """Each coordinate on a mesh around the points, and then the mesh as rows."""
    room = 0.1 * np.where(np.ptp(X, axis=0) > 0, np.ptp(X, axis=0), 1)
    ticks = np.linspace(X.min(0) - room, X.max(0) + room, check_count(resolution, "resolution", 2))
    mesh = np.meshgrid(*ticks.T)
    return [*mesh, np.stack(mesh, axis=-1).reshape(-1, len(mesh))]
