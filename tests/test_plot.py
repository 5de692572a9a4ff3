"""The pictures hold the right numbers, and the progress bars know when to be silent."""

import io
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import kerneljax as kj
from kerneljax.core import progress
from tests.helpers import KEY, close, normal

x, X = np.linspace(0, 5, 20), normal(30, 2)


@pytest.fixture
def ax():
    return Figure().subplots()


def test_posterior_and_components(ax):
    post = kj.GP(kj.Sum(line=kj.Linear(), wave=kj.RBF(0.7)), 0.2).condition(x, np.sin(x))
    assert kj.plot.posterior(post, x[::-1], data=(x, np.sin(x)), draws=3, key=KEY, ax=ax) is ax
    mean, variance = post.mean_and_variance(x)
    close(ax.lines[0].get_xydata(), np.c_[x, mean])
    close(ax.collections[0].get_paths()[0].vertices[:, 1].max(), max(mean + 2 * variance**0.5))
    close([line.get_ydata() for line in ax.lines[1:4]], post.sample(x, 3, key=KEY))
    ax.clear()
    lines = {line.get_label(): line for line in kj.plot.components(post, x, ax=ax).lines}
    close(lines["line"].get_ydata() + lines["wave"].get_ydata(), mean)
    with pytest.raises(ValueError, match=r"needs 1 column, but has shape \(30, 2\)"):
        kj.plot.posterior(post, X, ax=ax)


def test_kernels(ax):
    line = kj.plot.profile(kj.RBF(0.7), x, at=2, ax=ax).lines[0]
    close(line.get_ydata(), np.exp(-((x - 2) ** 2) / 0.98))
    close(kj.plot.gram(kj.Linear(), X, ax=ax).images[0].get_array(), X @ X.T)


def test_decision_regions(ax):
    y = np.where(X[:, 0] > 0.3, "right", "left")
    f = kj.SVC(kj.RBF(1.3), 3.0).fit(X, y)
    _, left, _, rings, contours = kj.plot.decision_regions(f, X, y, ax=ax).collections
    close(left.get_offsets(), X[y == "left"])
    close(rings.get_offsets(), X[f.weights != 0])
    for level, line in zip([-1, 0, 1], contours.get_paths(), strict=True):
        assert np.abs(f(line.vertices[:9]) - level).max() < 0.01


def test_a_compact_svm_keeps_its_rings_and_a_perceptron_has_no_margins(ax):
    y = np.where(X[:, 0] > 0.3, "right", "left")
    f = kj.SVC(kj.RBF(1.3), 3.0).fit(X, y).compact()
    *_, rings, contours = kj.plot.decision_regions(f, X, ax=ax).collections
    close(rings.get_offsets(), f.function.X)
    assert list(contours.levels) == [-1, 0, 1]
    f = kj.KernelPerceptron(9 * kj.RBF(1.3)).fit(X, y)
    assert list(kj.plot.decision_regions(f, X, ax=ax).collections[-1].levels) == [0]


@pytest.mark.slow
def test_regions_of_clusters(ax):
    f = kj.KernelKMeans(kj.RBF(1.3), 3).fit(X)
    mesh, *points = kj.plot.decision_regions(f, X, f.labels, ax=ax).collections
    assert set(np.unique(mesh.get_array())) == {0, 1, 2}
    assert [len(own.get_offsets()) for own in points] == list(f.sizes)


def test_pictures_that_would_mislead_are_refused(ax):
    table, y = pd.DataFrame(X, columns=["a", "b"]), np.where(X[:, 0] > 0.3, "right", "left")
    f, swapped = kj.SVC(kj.RBF(1.3), 3.0).fit(table, y), table[["b", "a"]]
    with pytest.raises(ValueError, match="has columns"):
        kj.plot.decision_regions(f, swapped, y, ax=ax)
    with pytest.raises(ValueError, match="has columns"):
        kj.plot.witness(kj.Linear(), table, swapped, ax=ax)
    with pytest.raises(ValueError, match=r"y has the labels \[False, True\]"):
        kj.plot.decision_regions(f, table, y == "left", ax=ax)
    with pytest.raises(TypeError, match="predicts no classes"):
        kj.plot.decision_regions(kj.KernelExpansion(kj.Linear(), X, X[:, 0]), X, ax=ax)


def test_witness_null_and_history(ax):
    at, values = kj.plot.witness(kj.Linear(), x, x - 2, ax=ax).lines[0].get_data()
    close(values, 2 * at)
    ax.clear()
    result = kj.TestResult(jnp.array(9.0), jnp.array(0.05), jnp.asarray(x), kj.Info.of())
    kj.plot.null_distribution(result, ax=ax)
    assert (sum(bar.get_height() for bar in ax.patches), ax.lines[0].get_xdata()[0]) == (20, 9)
    result = kj.minimize(lambda p: (p - 3) ** 2, 0.0)
    close(kj.plot.training_curve(result, ax=ax).lines[-1].get_ydata(), result.history)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_on_a_terminal_only(is_terminal, monkeypatch):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setattr(sys, "stderr", stream := Stream())
    monkeypatch.setattr(progress, "DELAY", 0)
    kj.grid_search(kj.KernelRidge(kj.RBF()), {"penalty": [0.1, 1]}, x, np.sin(x), folds=2)
    kj.minimize(lambda p: (p - 3) ** 2, 0.0)
    long_call = jax.jit(lambda A: jax.lax.fori_loop(0, 200, lambda _, A: jnp.sin(A @ A), A))
    progress.wait_for(long_call(jnp.eye(300)))
    shown = [text in stream.getvalue() for text in ("0/2", "0/1000", "computing")]
    assert shown == [is_terminal] * 3
    assert is_terminal or not stream.getvalue()
