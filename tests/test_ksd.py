import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kerneljax as kj
from tests.helpers import close, normal


def score(x):
    return -(x**3) + jnp.roll(x, 1)


@pytest.mark.parametrize(
    "build",
    [
        lambda: kj.InverseMultiquadric([0.7, 1.9, 1.2]),
        lambda: 0.4 * kj.RBF(1.3) + kj.Matern(0.8, nu=1.5),
        lambda: kj.RBF(1.3).warp(jnp.tanh) * kj.Polynomial(2, 0.5),
    ],
)
def test_is_the_stein_operator_applied_twice(build):
    kernel, X = build(), normal(12, 3)

    def u(x, y):
        k, dx, dy = kernel.pair, jax.grad(kernel.pair, 0), jax.grad(kernel.pair, 1)
        mixed = jnp.trace(jax.jacfwd(dx, 1)(x, y))
        return score(x) @ score(y) * k(x, y) + score(x) @ dy(x, y) + score(y) @ dx(x, y) + mixed

    U = jax.jit(jax.vmap(jax.vmap(u, (None, 0)), (0, None)))(X, X)
    close(kj.ksd(kernel, score, X, "biased"), U.mean())
    close(kj.ksd(kernel, score, X), (U.sum() - np.trace(U)) / (12 * 11))


def test_the_stein_kernel_has_mean_zero_under_its_density():
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)
    K = kj.Stein(kj.RBF(1.3), lambda x: -(x - 1) / 4)([0.3, 2.0], 1 + 2 * nodes)
    assert np.abs(K @ weights).max() < 1e-9


def test_a_kink_or_a_log_density_is_refused():
    with pytest.raises(ValueError, match="kink"):
        kj.ksd(2.0 * kj.Matern(nu=0.5), score, normal(5, 3))
    with pytest.raises(ValueError, match="gradient of the log density"):
        kj.ksd(kj.RBF(), lambda x: -x @ x / 2, normal(5, 3))
