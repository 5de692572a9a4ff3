"""Pictures of kernels, models and tests. They need matplotlib: install the `plot` extra.

Each function draws on `ax`, or on a new figure, and returns the axes.

>>> from matplotlib.figure import Figure
>>> ax = kj.plot.profile(kj.RBF(2.0), np.linspace(-5, 5), ax=Figure().subplots())
>>> ax.get_ylabel()
'k(x, 0)'
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Array

from kerneljax.core.inputs import as_rows, check_count
from kerneljax.kernels.algebra import Sum
from kerneljax.kernels.base import Kernel, all_parts
from kerneljax.models import embedding
from kerneljax.models.components.kmeans import Clusters
from kerneljax.models.components.spectral import SpectralClusters
from kerneljax.models.expansion import KernelExpansion
from kerneljax.models.gp.posterior import Posterior
from kerneljax.models.labels import as_labels
from kerneljax.models.svm.one_class import Region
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
    x, ax = _abscissae(x), _axes(ax)
    moments = post.mean_and_variance(x, include_noise=include_noise)
    means, variances = (np.asarray(moment).reshape(len(x), -1).T for moment in moments)
    paths = post.sample(x, draws, key=key) if key is not None and draws else np.empty(0)
    paths = np.asarray(paths).reshape(draws, len(x), len(means))
    for i, (mean, variance, own) in enumerate(zip(means, variances, paths.T, strict=True)):
        name = f"{label} {i}" if label and len(means) > 1 else label
        colour, spread = ax.plot(x, mean, label=name)[0].get_color(), 2 * np.sqrt(variance)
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
    x, ax = _abscissae(x), _axes(ax)
    ax.plot(x, kernel(x, [at])[:, 0], label=label)
    ax.set(xlabel="x", ylabel=f"k(x, {at:g})")
    return ax


def decision_regions(
    f: Any, X: Any, y: Any = None, *, resolution: int = 200, ax: "Axes | None" = None
) -> "Axes":
    """Where a classifier, clustering or one-class SVM predicts what, around `X` of two features.

    With `y` the points are coloured by their labels. `resolution` is the side of the grid that is
    predicted. Support vectors are ringed, and a two-class SVM's margins are dashed.
    """
    given, X = X, _columns(X, "X", 2)
    is_one_class, is_clustering = type(f) is Region, type(f) in (Clusters, SpectralClusters)
    if not (is_one_class or is_clustering or hasattr(f, "predict_index")):
        raise TypeError(f"A {type(f).__name__} predicts no classes, so it has no regions.")
    f.predict(given)  # The model checks the names of the columns, which the grid lacks.
    across, up, grid = _grid(X, resolution)
    classes, index = _predicted(f, grid)
    colours, edges, ax = _colours(len(classes)), np.arange(len(classes) + 1) - 0.5, _axes(ax)
    # A mesh, since contours of the index would put a sliver of class 1 between 0 and 2.
    ax.pcolormesh(across, up, index.reshape(across.shape), **_shading(colours, edges))
    if y is None:
        ax.scatter(*X.T, s=10, color="0.3")
    else:
        known = np.asarray(as_labels(y, as_rows(X), None, classes).index)
        for i, label in enumerate(classes):
            ax.scatter(*X[known == i].T, s=10, color=colours[i], label=str(label))
        ax.legend()

    support, has_margins = _support(getattr(f, "function", f))
    if support is not None and not is_clustering:
        ax.scatter(*support.T, s=50, facecolors="none", edgecolors="k", linewidths=0.6)
    if len(classes) == 2 and not is_clustering:
        levels = [-1, 0, 1] if has_margins and not is_one_class else [0]
        styles = ["--" if level else "-" for level in levels]
        scores = np.asarray(f(grid)).reshape(across.shape)
        ax.contour(across, up, scores, levels, colors="k", linestyles=styles, linewidths=0.8)
    return ax


def _predicted(f: Any, grid: np.ndarray) -> tuple[tuple[Any, ...], np.ndarray]:
    """The classes, and the position among them of each prediction."""
    if hasattr(f, "predict_index"):
        return f.classes, np.asarray(f.predict_index(grid))
    index = np.asarray(f.predict(grid))
    if isinstance(f, Region):
        return (-1, 1), index > 0
    return tuple(range(max(index.max(), np.max(f.labels), 1) + 1)), index


def _support(function: Any) -> tuple[np.ndarray | None, bool]:
    """Its support vectors, if it has any, and whether it has margins.

    An SVM is known by its outputs: no support vector lies beyond the margin, and some lie on it.
    """
    if not isinstance(function, KernelExpansion):
        return None, False
    compact = function.compact()
    furthest = np.max(np.sign(compact.weights) * np.asarray(compact(compact.X)))
    is_svm = isinstance(function, Region) or abs(furthest - 1) < 0.01
    if not is_svm and np.all(function.weights):
        return None, False
    return np.asarray(compact.X), bool(furthest < 1.01)


def _colours(n: int) -> list[Any]:
    from matplotlib import colormaps

    return [f"C{i}" for i in range(n)] if n <= 10 else list(colormaps["turbo"](np.arange(n) / n))


def _shading(colours: list[Any], edges: np.ndarray) -> dict[str, Any]:
    """The options of a mesh that has a pale shade of each class's colour."""
    from matplotlib.colors import from_levels_and_colors, to_rgb

    pale = [0.8 + 0.2 * np.array(to_rgb(colour)) for colour in colours]
    shades, norm = from_levels_and_colors(edges, pale)  # pyright: ignore
    return {"cmap": shades, "norm": norm, "rasterized": True}


def witness(
    kernel: Kernel, X: Any, Y: Any, *, resolution: int = 200, ax: "Axes | None" = None
) -> "Axes":
    """Two samples of one or two features, and their witness: positive where `X` is denser."""
    f = embedding.witness(kernel, X, Y)
    X, Y, ax = _columns(X, "X", 1, 2), _columns(Y, "Y", 1, 2), _axes(ax)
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
        needed = "1 column" if allowed == (1,) else f"{' or '.join(map(str, allowed))} columns"
        raise ValueError(f"To be drawn, {name} needs {needed}, but has shape {array.shape}.")
    return array


def _abscissae(x: Any) -> np.ndarray:
    """One feature in order, so that a line through its values does not double back."""
    return np.sort(_columns(x, "x", 1)[:, 0])


def _grid(X: np.ndarray, resolution: int) -> list[np.ndarray]:
    """Each coordinate on a mesh around the points, and then the mesh as rows."""
    room = 0.1 * np.where(np.ptp(X, axis=0) > 0, np.ptp(X, axis=0), 1)
    ticks = np.linspace(X.min(0) - room, X.max(0) + room, check_count(resolution, "resolution", 2))
    mesh = np.meshgrid(*ticks.T)
    return [*mesh, np.stack(mesh, axis=-1).reshape(-1, len(mesh))]
