"""A posterior that takes further points is the one that had them from the start."""

import jax
import numpy as np
import pytest

import kerneljax as kj
from tests.helpers import close, normal, regression

pytestmark = pytest.mark.usefixtures("small_tiles")
NEW = normal(4, 2, seed=5)


def by_definition(kernel, X, y, noise, mean=0.4):
    A, cross = kernel(X) + noise * np.eye(len(y)), np.asarray(kernel(X, NEW))
    solved = np.linalg.solve(A, cross)
    return mean + solved.T @ (y - mean), kernel.diag(NEW) - np.sum(solved * cross, axis=0)


def test_growing_across_tiles_with_masks_and_known_noise():
    (X, y), kernel = regression(21), 1.7 * kj.RBF(0.8)
    noise, kept = np.r_[np.full(7, 0.2), np.linspace(0.1, 0.5, 14)], ~np.isin(range(21), [2, 6, 9])
    hidden = np.where(kept[:, None], X, np.nan)
    post = kj.GP(kernel, 0.2, mean=0.4).condition(hidden[:7], y[:7], mask=kept[:7])
    post = post.update(hidden[7:], y[7:], noise_variance=noise[7:], mask=kept[7:])
    close(post.mean_and_variance(NEW), by_definition(kernel, X[kept], y[kept], noise[kept]))
    with pytest.raises(ValueError, match="noise_variance"):
        post.update(NEW, np.zeros(4))
    with pytest.raises(ValueError, match="there are 2"):
        post.update(NEW, np.zeros(4), noise_variance=0.1, grow=False)


@pytest.mark.slow
def test_a_scan_fills_masked_rows_and_has_the_gradient():
    X, y = regression(21)

    def updated(lengthscale, room=21):
        gp = kj.GP(kj.RBF(lengthscale), 0.2, mean=0.4)
        empty = gp.condition(np.zeros((room, 2)), np.zeros(room), mask=np.zeros(room, bool))
        add = lambda post, row: (post.update(*row, grow=False), None)
        post = jax.lax.scan(add, empty, (X[:, None], y[:, None]))[0]
        return sum(post.mean_and_variance(NEW)).sum()

    def direct(lengthscale):
        return sum(by_definition(kj.RBF(lengthscale), X, y, 0.2)).sum()

    value, slope = jax.jit(jax.value_and_grad(updated))(0.8)
    close(value, direct(0.8))
    close(slope, (direct(0.80001) - direct(0.79999)) / 2e-5, 1e-6)
    assert np.isnan(jax.jit(updated, static_argnums=1)(0.8, 20))


def test_a_repeated_point_with_no_noise(dtype):
    post = kj.GP(kj.RBF(), 0.0).condition([0.0, 1.0], [1.0, 2.0])
    if dtype == "float64":
        again = post.update([0.0], [1.0])
        close(again.predict([0.0, 1.0]), [1.0, 2.0])
        assert again.info.jitter > 0
    with pytest.raises(kj.NumericalError, match="ill-conditioned"):
        post.update([0.0], [1.5])
