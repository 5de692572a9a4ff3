"""Folds, cross-validation, the grid search, and tuning the machines."""

import jax
import numpy as np
import pytest
from sklearn import svm
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.model_selection import GridSearchCV, PredefinedSplit, cross_val_predict

import kerneljax as kj
from kerneljax.optimize.folds import as_folds
from tests.helpers import KEY, close, differences, normal, padded, regression

X, Y = regression(62)
LABELS = np.where(Y > 2.2, "high", "low")
FOLD = np.random.default_rng(0).integers(0, 3, 62)


@pytest.mark.parametrize("key", [None, KEY])
def test_folds_are_even_stratified_and_blind_to_masked_rows(key):
    strata = (Y > 2.2).astype(int)
    rows, counts = as_folds(5, 62, strata, None, key)
    assert sorted(rows[counts]) == list(range(62))
    for stratum in (0, 1):
        assert np.ptp(np.sum((strata[rows] == stratum) & counts, axis=1)) <= 1
    wide, mask = padded(strata, fill=0)
    traced = jax.jit(lambda s, mask: as_folds(5, 69, s, mask, key))(wide, mask)
    close((traced.rows[:, :13] - 2)[counts], rows[counts])


def test_a_gp_matches_scikit_learn():
    peer = GaussianProcessRegressor(kernels.RBF(0.8), alpha=0.3, optimizer=None)
    errors = (cross_val_predict(peer, X, Y, cv=PredefinedSplit(FOLD)) - Y) ** 2
    (wide, mask), y, fold = padded(X), padded(Y)[0], padded(FOLD, fill=1)[0]
    result = kj.cross_validate(kj.GP(kj.RBF(0.8), 0.3), wide, y, folds=fold, mask=mask)
    close(result.values, padded(errors, fill=0)[0])
    close(result.loss, errors.mean())
    close(result.losses, [errors[j == FOLD].mean() for j in range(3)])


def test_as_many_folds_as_rows_is_leave_one_out():
    ridge, weights = kj.KernelRidge(kj.RBF(0.8), 0.3), np.linspace(0.5, 2, 62)
    result = kj.cross_validate(ridge, X, Y, folds=62, sample_weight=weights)
    close(result.loss, ridge.loss(X, Y, sample_weight=weights))


def test_a_grid_matches_scikit_learn_and_compiles_once(compiles):
    costs, scales = [0.1, 1, 10], np.array([0.2, 0.7, 3])
    grid, model = {"C": costs, "kernel.lengthscale": scales}, kj.SVC(kj.RBF(), solver=kj.SMO(1e-8))
    kj.cross_validate(model, X, LABELS, folds=FOLD)
    compiles.clear()
    result = kj.grid_search(model, grid, X, LABELS, folds=FOLD)
    assert len(compiles) <= 1
    shares = np.bincount(FOLD) / 62
    peer = GridSearchCV(
        svm.SVC(tol=1e-8), {"C": costs, "gamma": 0.5 / scales**2}, cv=PredefinedSplit(FOLD)
    )
    table = peer.fit(X, LABELS).cv_results_
    errors = 1 - sum(shares[j] * table[f"split{j}_test_score"] for j in range(3)).reshape(3, 3)
    close(result.losses, errors)
    i, j = costs.index(result.params.C), list(scales).index(result.params.kernel.lengthscale)
    assert errors[i, j] == pytest.approx(errors.min())


def test_outliers_are_measured_by_the_error_rate():
    is_inlier, wrong = np.abs(X[:, 0]) < 1.2, np.zeros(62)
    for held in (j == FOLD for j in range(3)):
        peer = svm.OneClassSVM(gamma=0.5, nu=0.2).fit(X[~held & is_inlier])
        wrong[held] = (peer.predict(X[held]) > 0) != is_inlier[held]
    close(kj.cross_validate(kj.OneClassSVM(kj.RBF(), 0.2), X, is_inlier, folds=FOLD).values, wrong)


def test_a_model_without_sample_weights_says_so():
    with pytest.raises(TypeError, match="GP takes no sample_weight"):
        kj.cross_validate(kj.GP(kj.RBF()), X, Y, sample_weight=Y**2)


def test_the_order_of_a_grids_names_only_orders_its_axes():
    model, grid = kj.KernelRidge(kj.RBF()), {"kernel.lengthscale": [0.1, 2], "kernel": [kj.RBF(5)]}
    losses = kj.grid_search(model, grid, X, Y).losses
    close(losses, kj.grid_search(model, dict(reversed(grid.items())), X, Y).losses.T)
    assert losses[0, 0] > 2 * losses[1, 0]


def test_a_grid_over_named_parts_skips_failures():
    model = kj.SVC(kj.Sum(flat=1.0 * kj.Linear()))
    with pytest.warns(kj.ConvergenceWarning, match="2 of the 4.*finite C"):
        result = kj.grid_search(
            model, {"kernel.flat.scale": [1e-6, 2], "C": [np.inf, 1]}, X, LABELS
        )
    assert np.isnan(result.losses).tolist() == [[True, False]] * 2
    assert result.params.kernel.component("flat").scale == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: kj.cross_validate(m, X, Y, folds=1), "folds"),
        (lambda m: kj.cross_validate(m, X, Y, folds=63), "62 rows"),
        (lambda m: kj.cross_validate(m, X, Y, folds=FOLD[1:]), r"\(61,\)"),
        (lambda m: kj.cross_validate(m, X, Y, metric=lambda f, X, y: y.sum()), "each of the 13"),
        (lambda m: kj.cross_validate(m, X), "metric"),
        (lambda m: kj.grid_search(m, {"gamma": [1]}, X, Y), "kernel.lengthscale"),
        (lambda m: kj.grid_search(m, {"C": 1}, X, Y), "list"),
        (lambda m: kj.grid_search(m, {"C": [-1]}, X, Y), "positive"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(kj.SVR(kj.RBF()))


def test_the_loss_of_a_classifier_and_its_gradient():
    def loss(p):
        return kj.SVC(kj.RBF(p[0]), p[1], kj.ProjectedGradient(1e-11)).loss(X, LABELS, folds=FOLD)

    evaluate, p = jax.jit(jax.value_and_grad(loss)), np.array([0.5, 2.5])
    peer, split = svm.SVC(gamma=2, C=2.5, tol=1e-9), PredefinedSplit(FOLD)
    margins = cross_val_predict(peer, X, LABELS, cv=split, method="decision_function")
    close(evaluate(p)[0], np.logaddexp(0, np.where(LABELS == "low", -2, 2) * margins).mean(), 1e-5)
    close(evaluate(p)[1], differences(lambda p: evaluate(p)[0], p), 1e-5)


@pytest.mark.float32
@pytest.mark.slow
def test_tune_finds_the_scale_of_a_regression():
    x = np.linspace(0, 60_000, 80)
    curve = 1e6 + 100 * np.sin(x / 5000)
    y = curve + 10 * normal(80)
    assert np.abs(kj.tune(kj.SVR(kj.RBF()), x, y).params.fit(x, y)(x) - curve).max() < 20


@pytest.mark.float32
@pytest.mark.slow
def test_tune_finds_the_hole_in_a_ring():
    angle = np.linspace(0, 2 * np.pi, 120)
    ring = 500 * np.c_[np.cos(angle), np.sin(angle)] + 40 * normal(120, 2)
    f = kj.tune(kj.OneClassSVM(kj.RBF(), kj.fixed(0.1)), ring).params.fit(ring)
    assert f.predict([[0, 0], [500, 0], [0, -500], [900, 0]]).tolist() == [-1, 1, 1, -1]


@pytest.mark.float32
def test_tune_regularises_a_primal_machine():
    wide = normal(60, 20)
    y = wide[:, 0] + normal(60, seed=1) > 0
    result = kj.tune(kj.LinearSVC(C=5.0), wide, y)
    assert result.params.C < 0.5
    assert result.loss <= min(kj.LinearSVC(C=C).loss(wide, y) for C in np.logspace(-3, 1, 9)) + 1e-3
