"""The ways in which kernel libraries commonly fail their users, tried on every model."""

import gc
import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest

import kerneljax as kj
from tests.helpers import KEY, close, normal, padded, scratch_bytes
from tests.models import CLASSIFIERS, DENSE, FITS, UNSUPERVISED, targets_for
from tests.zoo import Gibbs

X = np.round(20 * normal(30, 2))
LENGTH = 26.0
each_model = pytest.mark.parametrize("name", FITS)


def fit(name, inputs=X, y=None, length=LENGTH, **options):
    y = targets_for(name, X / LENGTH) if y is None else y
    return FITS[name](kj.RBF(length), inputs, y, **options)


@each_model
def test_bad_data_is_named(name):
    y, spoilt = targets_for(name, X), np.where(X[3, 1] == X, np.inf, X)
    cases = [(spoilt, y, "X has NaN or infinity"), (X[:0], y[:0], "X has no rows")]
    if name not in UNSUPERVISED:
        cases += [(X, y[:1], r"(?i)y has shape \(1,.*\(30, 2\)"), (X, y * np.nan, "(?i)y has NaN")]
    for inputs, targets, message in cases:
        with pytest.raises(ValueError, match=message):
            fit(name, inputs, targets)
    with pytest.raises(ValueError, match="3 entries but X has 2 features"):
        fit(name, length=[1, 2, 3])


@each_model
@pytest.mark.float32
def test_unix_seconds_name_x64(name):
    with pytest.raises(kj.NumericalError, match="jax_enable_x64"):
        fit(name, X + 1.7e9)


@each_model
@pytest.mark.slow
def test_the_form_of_the_data_changes_nothing(name, compiles):
    y, frame = targets_for(name, X / LENGTH), pd.DataFrame(X.astype(int), columns=["age", "dose"])
    expected, own = fit(name)(X), X.copy()
    assert np.ptp(expected) > 0

    compiles.clear()
    close(fit(name, X.astype(np.int8).tolist(), y.tolist())(X), expected, 0)
    close(fit(name, 1e-4 * X + 300, length=1e-4 * LENGTH)(1e-4 * X + 300), expected, 1e-5)
    f = fit(name, own)
    own[:] = 0
    close(f(X), expected, 0)
    assert not compiles

    with pytest.raises(ValueError, match=r"\(30, 1\).*, 2\)"):
        f(X[:, 0])
    f = fit(name, frame, pd.Series(y))
    close(f(frame), expected, 0)
    with pytest.raises(ValueError, match=r"\('dose', 'age'\).*\('age', 'dose'\)"):
        f(frame[["dose", "age"]])
    (rows, mask), targets = padded(X), padded(y)[0]
    close(fit(name, rows, targets, mask=mask)(X), expected, 1e-5)

    # These share the compiled code: a constant feature, and near or exact duplicates.
    line = fit(name, X * [1, 0])(X * [1, 0])
    close(fit(name, X * [1, 0] + [0, 3e5])(X * [1, 0] + [0, 3e5]), line, 1e-5)
    repeated = np.tile(X[:10], (3, 1))
    assert np.isfinite(fit(name, repeated + 1e-8 * normal(30, 2))(X)).all()
    assert np.isfinite(fit(name, repeated)(X)).all()
    if name not in CLASSIFIERS:
        assert not np.isnan(fit(name, 0 * X, 0 * y + 3)(X)).any()


LOW_RANK = {
    "sparse": lambda k, noise, x, y: kj.SparseGP(k, 12, noise).condition(x, y),
    "variational": lambda k, noise, x, y: kj.VariationalGP(k, 12, kj.Gaussian(noise)).condition(
        x, y
    ),
    "falkon": lambda k, noise, x, y: kj.KernelRidge(k, noise, solver=kj.Falkon(12)).fit(x, y),
    "nystrom": lambda k, noise, x, y: kj.GP(
        kj.nystrom_features(k, x, 12, key=KEY), noise
    ).condition(x, y),
    "fourier": lambda k, noise, x, y: kj.GP(
        kj.fourier_features(k, 32, 1, key=KEY), noise
    ).condition(x, y),
}


@pytest.mark.float32
@pytest.mark.slow
@pytest.mark.parametrize("name", LOW_RANK)
def test_low_rank_fits_ignore_the_targets_units_and_refuse_what_float32_cannot_hold(name):
    x = np.linspace(0, 1, 30)
    y, fit = np.sin(6 * x), LOW_RANK[name]
    expected = fit(1.0 * kj.RBF(0.3), 1e-2, x, y)(x)
    close(1e4 * fit(1e-8 * kj.RBF(0.3), 1e-10, x, 1e-4 * y)(x), expected, 1e-3)
    if name != "fourier":  # which factorises no kernel matrix
        with pytest.raises(kj.NumericalError, match="jax_enable_x64"):
            fit(100.0 * kj.RBF(), 1e-4, x, y)


@pytest.mark.float32
@pytest.mark.slow
def test_a_gp_classifier_predicts_the_largest_probability_far_from_the_data():
    post, new = kj.LaplaceGP(kj.RBF()).condition(normal(4, 2), [0, 0, 1, 1]), 3 * normal(500, 2)
    assert (post.predict(new) == post.predict_proba(new).argmax(axis=1)).all()


@pytest.mark.float32
@pytest.mark.slow
def test_a_variational_classifier_refuses_a_kernel_that_rounds_to_a_constant():
    rows, gp = np.c_[range(4), [3e5] * 4], kj.VariationalGP(kj.Polynomial(2), 4, kj.Bernoulli())
    with pytest.raises(kj.NumericalError, match="lost to rounding"):
        gp.condition(rows, [0, 0, 1, 1])


@pytest.mark.parametrize("name", DENSE)
def test_an_oversized_dense_problem_is_refused(name):
    many = np.tile(X, (20_000, 1))
    with pytest.raises(MemoryError, match=r"bytes for 600,000 rows.* Use "):
        fit(name, many, targets_for(name, many))


@pytest.mark.float32
@pytest.mark.slow
@pytest.mark.parametrize(
    "use",
    [
        lambda k, X: k.matvec(X, X, X[:, 0]).sum(),
        lambda k, X: kj.mmd2(k, X, X + 1),
        lambda k, X: kj.hsic(k, k, X, X + 1),
        lambda k, X: kj.SparseGP(k, X[:256]).loss(X, X[:, 0]),
        lambda k, X: kj.GP(k).condition(X[:2000], X[:2000, 0]).mean_and_variance(X)[1].sum(),
    ],
    ids=["matvec", "mmd", "hsic", "sparse", "variance"],
)
def test_a_sum_of_kernels_that_have_only_pair_keeps_to_its_tiles(use):
    # One tile with an axis of features would take 1.3 GB, and the matrix 1.6 GB.
    X = jax.ShapeDtypeStruct((20_000, 300), "float32")
    k = Gibbs(0.3) + Gibbs(0.7) + Gibbs(1.9)
    assert scratch_bytes(jax.value_and_grad(use, (0, 1)), k, X) < 400e6


@pytest.mark.slow
def test_a_thousand_calls_leave_memory_flat(compiles):
    y = X[:, 0] / LENGTH

    def calls(count):
        for i, length in enumerate(np.linspace(20, 30, count)):
            scale = np.full(2, length / 25)
            k = kj.RBF(length) if i % 10 else kj.RBF(25.0).warp(lambda x, s=scale: s * x)
            kj.GP(k).condition(X, y).predict(X).block_until_ready()
        gc.collect()
        return len(jax.live_arrays()), tracemalloc.get_traced_memory()[0]

    calls(3)
    compiles.clear()
    tracemalloc.start()
    try:
        (arrays, size), (arrays_later, size_later) = calls(100), calls(1000)
    finally:
        tracemalloc.stop()
    assert (compiles, arrays_later) == ([], arrays)
    assert size_later - size < 100e3
