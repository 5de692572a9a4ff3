"""What holds for every expression in the algebra, tried on random ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kerneljax as kj
from tests.helpers import close, normal, padded

pytestmark = pytest.mark.usefixtures("small_tiles")
N = 37  # three tiles, the last of them short
y = normal(N, seed=1)

numbers = st.floats(0.4, 2.5)

STATIONARY = [
    kj.RBF,
    kj.Laplacian,
    kj.InverseMultiquadric,
    lambda length: kj.Matern(length, nu=0.5),
    lambda length: kj.Matern(length, nu=2.5),
    lambda length: kj.RationalQuadratic(length, 0.6),
    lambda length: kj.PoweredExponential(length, 1.3),
    lambda length: kj.Periodic(1.3, 3 * length),
]
# An expression is a function of the unit and the origin in which the inputs are measured.
leaves = st.builds(
    lambda kind, length: lambda unit, origin: kind(unit * length),
    st.sampled_from(STATIONARY),
    numbers,
) | st.builds(
    lambda offset: (
        lambda unit, origin: (
            kj.Polynomial(2, offset).warp(lambda x: (x - origin) / unit).normalize()
        )
    ),
    numbers,
)


def combined(parts):
    def lift(operation, *operands):
        return st.builds(
            lambda number, *ks: lambda *frame: operation(number, *(k(*frame) for k in ks)),
            numbers,
            *operands,
        )

    return st.one_of(
        lift(lambda c, a, b: c * a + b, parts, parts),
        lift(lambda c, a, b: (a + c) * b, parts, parts),
        lift(lambda c, a: (c * a) ** 2, parts),
        lift(lambda c, a: (c * a.normalize()).exp(), parts),
    )


expressions = st.recursive(leaves, combined, max_leaves=4)


@jax.jit
def results(kernel, X, y, mask):
    """Each kind of sweep: a product, a factorisation, and a sum over the upper triangle."""
    product = kernel.matvec(X, X, y) @ y if mask is None else 0
    likelihood = kj.GP(kernel, 0.3).log_marginal_likelihood(X, y, mask=mask)
    return jnp.stack(
        [product, likelihood, kj.hsic(kernel, kj.Linear(), X, y, estimator="biased", mask=mask)]
    )


@pytest.mark.slow
@settings(max_examples=16, deadline=None, derandomize=True, database=None)
@given(expressions, st.sampled_from([2, 20]))
def test_a_random_expression_is_a_kernel_and_ignores_order_origin_units_and_padding(expression, d):
    X, kernel = normal(N, d) / d**0.5, expression(1.0, 0.0)
    X[5] = X[20]
    K = np.asarray(kernel(X, X))
    close(K, K.T)
    assert np.linalg.eigvalsh(K)[0] > -1e-12 * K.max() * N

    A, centred = K + 0.3 * np.eye(N), y - y.mean()
    likelihood = -(y @ np.linalg.solve(A, y) + np.linalg.slogdet(2 * np.pi * A)[1]) / 2
    dense = np.array([y @ K @ y, likelihood, centred @ K @ centred / N**2])
    order = np.random.default_rng(0).permutation(N)
    moved = expression(1e-3, 70.0), 1e-3 * X + 70
    for found in results(kernel, X, y, None), results(kernel, X[order], y[order], None):
        np.testing.assert_allclose(found, dense, rtol=1e-8)
    np.testing.assert_allclose(results(*moved, y, None), dense, rtol=1e-7)
    (rows, mask), targets = padded(X), padded(y)[0]
    np.testing.assert_allclose(results(kernel, rows, targets, mask)[1:], dense[1:], rtol=1e-8)
