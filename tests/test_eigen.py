"""The eigen-solvers, on matrices whose spectrum is known by construction."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kerneljax as kj
from tests.helpers import close, differences, normal

N, K = 400, 4  # enough rows for Lanczos to iterate
BASIS = np.linalg.qr(normal(N, N))[0]
TAIL = np.linspace(1, 0, N)
SPECTRA = {
    "clustered": 5 - 1e-3 * np.arange(N),
    "repeated": np.r_[7, 7, 7, 4, 3, 3, 3, TAIL[7:]],
    "tied_at_the_cut": np.r_[7, 6, 5, 4, 4, 4, TAIL[6:]],
    "graded": 7 * 0.1 ** np.arange(N),
    "rank_two": np.r_[7, 4, np.zeros(N - 2)],
    "indefinite": np.r_[7, 4, -TAIL[2:] * 9],
    "flat": np.full(N, 3.0),
    "zero": np.zeros(N),
    "tiny": 1e-25 * np.r_[7, 6, 5, 4, TAIL[4:]],
}


@jax.jit
def largest(solver, A):
    return solver.largest(lambda V: A @ V, N, K, jnp.zeros(()))


def matrix(name):
    return (BASIS * SPECTRA[name]) @ BASIS.T


@pytest.mark.parametrize("solver", [kj.Eigh(), kj.Lanczos()], ids=["eigh", "lanczos"])
@pytest.mark.parametrize("name", SPECTRA)
def test_finds_the_largest_pairs(name, solver, dtype):
    pairs, tolerance = largest(solver, matrix(name)), 3e-5 if dtype == "float32" else 1e-8
    values, V = np.maximum(np.sort(SPECTRA[name])[::-1][:K], 0), np.asarray(pairs.vectors)
    assert pairs.info.ok
    close(pairs.values, values, tolerance)
    close(V.T @ V, np.diag(1.0 * (values > 0)), tolerance)
    assert np.abs(matrix(name) @ V - V * values).max() <= tolerance * values[0]
    assert np.all(V.max(axis=0) >= -V.min(axis=0))


def test_vectors_stay_orthogonal_over_many_restarts(dtype):
    """The first pairs converge at once, and their residuals are then rounding alone."""
    spectrum = np.r_[900 - np.arange(8), 1 - 1e-3 * np.arange(40), 0.95 * np.linspace(1, 0, 7952)]
    search = lambda d: kj.Lanczos().largest(lambda V: d[:, None] * V, 8000, 10, jnp.zeros(()))
    pairs, tolerance = jax.jit(search)(spectrum), 3e-5 if dtype == "float32" else 1e-12
    assert pairs.info.ok
    assert pairs.info.steps > 16
    close(pairs.vectors.T @ pairs.vectors, np.eye(10), tolerance)
    close(pairs.values, spectrum[:10], tolerance)


def test_a_search_that_is_cut_short_or_meets_nan_says_so():
    assert largest(kj.Lanczos(), np.nan * matrix("flat")).info.status == kj.Status.NOT_FINITE
    short = largest(kj.Lanczos(max_steps=2), matrix("clustered"))
    assert short.info.status == kj.Status.OUT_OF_STEPS


@pytest.mark.slow
@pytest.mark.parametrize("solver", [kj.Eigh(), kj.Lanczos()], ids=["eigh", "lanczos"])
def test_derivatives_where_eigenvalues_repeat(solver):
    """`V sqrt(L) V^T` is smooth although three wanted values are equal, and three unwanted ones."""
    E, W = normal(2, N, N, seed=1) / N, normal(N, N, seed=2)
    E += E.mT

    def f(x):
        pairs = largest(solver, matrix("repeated") + x[0] * E[0] + x[1] * E[1])
        return jnp.sum(W * (pairs.vectors @ pairs.power(0.5) @ pairs.vectors.T))

    def exact(x):
        values, V = np.linalg.eigh(matrix("repeated") + x[0] * E[0] + x[1] * E[1])
        return np.sum(W * ((V[:, -K:] * values[-K:] ** 0.5) @ V[:, -K:].T))

    # JAX drops a nested derivative rule inside a scan, unless it is protected.
    gradient, x = jax.grad(lambda x: jax.lax.map(f, x[None])[0]), np.zeros(2)
    hessian, slope = jax.jit(jax.jacfwd(lambda x: (gradient(x),) * 2, has_aux=True))(x)
    close(slope, differences(exact, x, 1e-3), 1e-6)
    close(hessian, differences(lambda x: differences(exact, x, 1e-2), x, 1e-2), 1e-4)
