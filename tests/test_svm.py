"""The three machines against scikit-learn's LIBSVM, the literature and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn import svm

import kerneljax as kj
from tests.helpers import check_transforms, close, differences, normal, padded, scratch_bytes

N, GAMMA = 60, 0.4
X, NEW = normal(N, 2), normal(9, 2, seed=1)
TARGETS = np.sin(1.5 * X[:, 0]) + 0.5 * X[:, 1] + 0.4 * normal(N, seed=2)
LABELS = (TARGETS > 0.2).astype(int)
WEIGHTS = np.random.default_rng(3).uniform(0.3, 2, N)
ONES = np.ones(N)


def rbf():
    return kj.RBF.from_gamma(GAMMA)


def tight(kind=kj.ProjectedGradient, **options):
    return kind(tol=1e-11, **options)


def libsvm(kind, **options):
    return kind(gamma=GAMMA, tol=1e-9, **options)


def test_svc_matches_libsvm():
    names, factors = np.array(["no", "yes"])[LABELS], {"no": 0.5, "yes": 1.7}
    f = kj.SVC(rbf(), 2.5, tight(), class_weight=factors).fit(X, names, sample_weight=WEIGHTS)
    peer = libsvm(svm.SVC, C=2.5, class_weight=factors).fit(X, names, WEIGHTS)
    close(f(NEW), peer.decision_function(NEW), 1e-5)
    assert list(f.predict(NEW)) == list(peer.predict(NEW))
    assert set(np.flatnonzero(f.weights)) == set(peer.support_)
    assert f.compact().weights.shape == peer.support_.shape
    close(f.compact()(NEW), f(NEW))


def test_balanced_class_weights():
    f = kj.SVC(rbf(), 2.5, tight(), class_weight="balanced").fit(X, TARGETS > 0.9)
    peer = libsvm(svm.SVC, C=2.5, class_weight="balanced").fit(X, TARGETS > 0.9)
    close(f(NEW), peer.decision_function(NEW), 1e-5)


def test_svr_matches_libsvm():
    both = np.c_[TARGETS, 3 * TARGETS**2]
    f = kj.SVR(rbf(), 2.5, 0.2, tight()).fit(X, both, sample_weight=WEIGHTS)
    for values, y in zip(f.predict(NEW).T, both.T, strict=True):
        close(values, libsvm(svm.SVR, C=2.5, epsilon=0.2).fit(X, y, WEIGHTS).predict(NEW), 1e-5)


def test_svr_scales_with_its_targets():
    fit = lambda s: kj.SVR(rbf(), 2.5 * s, 0.2 * s).fit(X, s * TARGETS, sample_weight=ONES)(NEW) / s
    close(fit(1e-5), fit(1.0), 3e-3)


def test_targets_inside_the_tube_give_its_middle():
    fit = lambda y: kj.SVR(rbf(), 2.5, 0.2).fit(X, y, sample_weight=ONES)(NEW)
    close(fit(3 * ONES), np.full(9, 3))
    close(fit(3 + 0.1 * LABELS), np.full(9, 3.05))


def test_one_class_matches_libsvm():
    f = kj.OneClassSVM(rbf(), 0.27, tight()).fit(X, sample_weight=WEIGHTS)
    peer = libsvm(svm.OneClassSVM, nu=0.27).fit(X, sample_weight=WEIGHTS)
    close(f(NEW), peer.decision_function(NEW), 1e-5)
    close(f.predict(NEW), peer.predict(NEW))


def test_hard_margin():
    y = X[:, 0] + 0.5 * X[:, 1] > 0.1
    model = kj.SVC(rbf(), np.inf, tight())
    f = model.fit(X, y, sample_weight=ONES)
    assert np.min((2 * y - 1) * f(X)) == pytest.approx(1)
    close(f(NEW), libsvm(svm.SVC, C=1e9).fit(X, y).decision_function(NEW), 1e-4)
    for same in (model, model.replace(C=1).replace(C=np.inf), model.replace(multiclass="ovr")):
        assert list(kj.unconstrain(same)[0]) == ["kernel.lengthscale"]
    assert "C" in kj.unconstrain(model.replace(C=1))[0]


def test_a_warm_start_saves_steps():
    fit = lambda C, start: kj.SVC(rbf(), C, tight()).fit(X, LABELS, sample_weight=ONES, start=start)
    cold = fit(2.5, np.zeros(N))
    assert cold.info.steps > 3
    assert fit(2.5, cold).info.steps <= 1
    for start in (fit(9.0, cold), 5 * normal(N)):  # outside the box, and off the constraint
        close(fit(2.5, start)(NEW), cold(NEW), 1e-7)


def test_masked_rows_and_other_input_types_change_nothing():
    (wide, mask), y = padded(X), padded(LABELS)[0]
    for model, targets in [
        (kj.SVC(rbf(), 2.5, tight()), y),
        (kj.OneClassSVM(rbf(), 0.27, tight()), None),
    ]:
        kept = None if targets is None else pd.DataFrame(LABELS)
        expected = model.fit(X.tolist(), kept, sample_weight=ONES)(NEW)
        close(model.fit(wide, targets, mask=mask)(NEW), expected, 1e-8)


def test_precomputed():
    K = np.asarray(rbf()(np.r_[X, NEW]))
    f = kj.SVC(kj.Precomputed(K), 2.5, tight()).fit(np.arange(N), LABELS)
    peer = svm.SVC(kernel="precomputed", C=2.5, tol=1e-9).fit(K[:N, :N], LABELS)
    close(f.compact()(N + np.arange(9)), peer.decision_function(K[N:, :N]), 1e-5)
    assert np.isnan(jax.jit(f)(np.array([-1, 0.5, len(K)]))).all()
    for call in (
        lambda: f([0, len(K)]),
        lambda: kj.SVR(2 * kj.Precomputed(K)).fit([0, 0.5], [0, 1]),
        lambda: kj.cross_validate(kj.SVC(kj.Precomputed(K)), np.arange(N) - 1, LABELS),
    ):
        with pytest.raises(ValueError, match="from 0 to 68"):
            call()
    with pytest.raises(ValueError, match="row numbers"):
        kj.SVC(kj.Precomputed(K)).fit(K[:N, :N], LABELS)
    with pytest.raises(ValueError, match="symmetric"):
        kj.Precomputed(np.triu(K))
    with pytest.raises(ValueError, match="square"):
        kj.Precomputed(K[1:])


def output(kind, p, X=X, weights=WEIGHTS):
    """A number that depends on the kernel, C, epsilon or nu, the weights, X and the targets."""
    kernel, solver = kj.RBF(p[0]), kj.ProjectedGradient(1e-12)
    X, weights = (
        jnp.asarray(X, p.dtype) + p[3] * normal(N, 2, seed=4),
        jnp.asarray(weights, p.dtype) + p[4] * jnp.linspace(0, 1, N),
    )
    if kind == "SVC":
        f = kj.SVC(kernel, p[1], solver).fit(X, LABELS, sample_weight=weights)
    elif kind == "SVR":
        f = kj.SVR(kernel, p[1], p[2], solver).fit(
            X, p[1] * jnp.array(TARGETS.tolist()), sample_weight=weights
        )
    else:
        f = kj.OneClassSVM(kernel, p[2], solver).fit(X, sample_weight=weights)
    return jnp.sum(jnp.sin(f(NEW)))


POINT = np.array([0.7, 1.3, 0.23, 0.1, 0.2])


@pytest.mark.slow
def test_svr_under_every_transform():
    check_transforms(lambda: (lambda p: output("SVR", p), jnp.asarray(POINT)))


@pytest.mark.parametrize("kind", ["SVC", "OneClassSVM"])
def test_gradients(kind):
    def gradient_is_right(p, X, weights=WEIGHTS, entries=slice(None)):
        expected = differences(lambda p: evaluate(p, X, weights)[0], p, 1e-6)
        gradient = evaluate(p, X, weights)[1]
        assert np.isfinite(gradient).all()
        close(gradient[entries], expected[entries], 1e-4)

    evaluate = jax.jit(jax.value_and_grad(lambda *args: output(kind, *args)))
    gradient_is_right(POINT, X)
    # Every point has a duplicate, and moving them apart is a kink.
    gradient_is_right(
        POINT * [1, 1, 1, 0, 1], np.r_[X[:30], X[:30]], entries=np.array([0, 1, 2, 4])
    )
    # A weight of zero can only rise.
    p, weights = POINT * [1, 1, 1, 1, 0], WEIGHTS * (np.arange(N) % 3 > 0)
    (low, gradient), (high, _) = (evaluate(p + h * np.eye(5)[4], X, weights) for h in (0, 1e-7))
    close(gradient[4], (high - low) / 1e-7, 1e-3)


@pytest.mark.slow
def test_the_gradient_of_an_ill_conditioned_fit_at_the_default_tolerance():
    x = 1.5 * normal(150)
    y = np.sin(1.5 * x) + 0.3 * normal(150, seed=1)

    def value(p, tol):
        f = kj.SVR(kj.RBF(p[0]), p[1], solver=kj.ProjectedGradient(tol)).fit(x, y)
        return f(NEW[:, 0]).sum()

    evaluate, p = jax.jit(jax.value_and_grad(value)), np.array([2.0, 100.0])
    expected = differences(lambda p: evaluate(p, 1e-11)[0], p)
    close(evaluate(p, kj.ProjectedGradient().tol.item())[1] / expected, np.ones(2), 1e-2)


def test_no_free_support_vector():
    y = np.median(TARGETS) < TARGETS

    def value(p):
        f = kj.SVC(kj.RBF(p[0]), p[1], tight()).fit(X, y)
        return f(NEW).sum(), f.weights

    evaluate, p = (
        jax.jit(jax.value_and_grad(value, has_aux=True)),
        np.array([(2 * GAMMA) ** -0.5, 0.01]),
    )
    (total, weights), gradient = evaluate(p)
    assert np.all(np.abs(weights) == 0.01)
    close(total, libsvm(svm.SVC, C=0.01).fit(X, y).decision_function(NEW).sum(), 1e-5)
    close(gradient, differences(lambda p: evaluate(p)[0][0], p), 1e-6)


def test_memory_is_linear_in_the_gradient_too():
    def value(scale, X, y):
        return kj.SVC(kj.RBF(scale)).fit(X, y, classes=(0, 1))(X[:5]).sum()

    shapes = [jax.ShapeDtypeStruct(shape, float) for shape in ((200_000, 20), (200_000,))]
    assert scratch_bytes(jax.grad(value), 1.0, *shapes) < 5e8


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.zeros(N), "one class"),
        (TARGETS, "continuous"),
        (np.arange(N), "continuous"),
        (np.r_[np.nan, LABELS[1:]], "NaN"),
        ([None, *"ab" * 29, "a"], "missing"),
        (LABELS[1:], r"\(59,\).*\(60, 2\)"),
    ],
)
def test_bad_labels(y, message):
    with pytest.raises(ValueError, match=message):
        kj.SVC(rbf()).fit(X, y)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: kj.SVC(rbf(), -1), "C must be positive"),
        (lambda: kj.SVR(rbf(), epsilon=-1), "epsilon"),
        (lambda: kj.OneClassSVM(rbf(), 1), "nu must be strictly between 0 and 1"),
        (lambda: kj.SVC(rbf(), solver=kj.Cholesky()), "solver"),
        (lambda: kj.SVC(rbf(), multiclass="all"), "multiclass"),
        (lambda: kj.SMO(max_steps=0), "max_steps"),
        (lambda: kj.SVC(rbf(), class_weight={5: 1}).fit(X, LABELS), "class_weight"),
        (lambda: kj.SVC(rbf(), classes=(0, 2)).fit(X, LABELS), "classes"),
        (lambda: kj.SVC(rbf()).fit(X, LABELS, start=ONES[1:]), "start"),
        (lambda: jax.jit(kj.SVC(rbf()).fit)(X, LABELS), "classes="),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_problems_without_a_solution(dtype):
    with pytest.raises(kj.NumericalError, match="finite C"):
        kj.SVC(kj.Linear(), np.inf).fit(X, LABELS, sample_weight=ONES)
    with pytest.raises(kj.NumericalError, match="finite C"):
        kj.SVC(kj.Linear(), np.inf).fit(np.zeros((N, 2)), LABELS, sample_weight=ONES)
    with pytest.raises(kj.NumericalError, match="one class"):
        kj.SVC(kj.Linear()).fit(X, LABELS, sample_weight=LABELS)
    K = normal(N, N)
    with pytest.raises(kj.NumericalError, match="not positive semi-definite"):
        kj.SVC(kj.Precomputed(K + K.T + np.eye(N))).fit(np.arange(N), LABELS)


def test_a_problem_on_which_libsvm_never_ends():
    far, model = np.c_[np.arange(4), np.full(4, 3e5)], lambda: kj.SVC(kj.Polynomial(2))
    close(model().fit(far, [0, 0, 1, 1])(far), [-3, -1, 1, 3], 2e-3)
    with jax.enable_x64(False), pytest.raises(kj.NumericalError, match="centre the inputs"):
        model().fit(far, [0, 0, 1, 1])


def test_running_out_of_steps():
    with pytest.raises(kj.NumericalError, match="after 1 steps"):
        kj.SVC(rbf(), solver=tight(max_steps=1)).fit(X, LABELS)
    f = kj.SVC(rbf(), solver=tight(max_steps=1, on_failure="keep")).fit(X, LABELS)
    assert not f.info.ok
    assert np.mean(f.predict(X) == LABELS) > 0.8


def test_a_failed_member_of_a_batch_is_nan_alone():
    model = kj.SVC(rbf(), 2.5, tight(), classes=(0, 1))
    fits = jax.jit(jax.vmap(lambda y: model.fit(X, y)))(np.array([LABELS, 0 * LABELS, 2 * LABELS]))
    index = jax.vmap(lambda f: f.predict_index(NEW))(fits)
    assert fits.info.ok.tolist() == [True, False, False]
    assert np.all(index[1:] == -1)
    close(index[0], libsvm(svm.SVC, C=2.5).fit(X, LABELS).predict(NEW))


def test_new_values_do_not_recompile(compiles):
    kj.SVC(rbf(), 2.5).fit(X, LABELS, sample_weight=ONES).predict(NEW)
    compiles.clear()
    model = kj.SVC(kj.RBF(2), 7, kj.ProjectedGradient(1e-4))
    model.fit(-X, np.array(["b", "a"])[LABELS], sample_weight=WEIGHTS).predict(NEW)
    assert not compiles


def test_heart_scale(dataset):
    table = dataset("heart_scale.csv")
    y = table.pop("label")
    f = kj.SVC(kj.RBF.from_gamma(1 / 13)).fit(table, y)
    assert f.rkhs_norm() ** 2 / 2 - np.abs(f.weights).sum() == pytest.approx(-100.877288, abs=1e-4)
    assert (np.sum(f.weights != 0), np.sum(np.abs(f.weights) == 1)) == (132, 107)
    with pytest.raises(ValueError, match="columns"):
        f.predict(table[table.columns[::-1]])


def test_svmguide1(dataset, dtype):
    train, test = dataset("svmguide1_train.csv"), dataset("svmguide1_test.csv")
    y, truth = train.pop("label"), test.pop("label")
    scale = lambda table: 2 * (table - train.min()) / (train.max() - train.min()) - 1
    for prepare, C, gamma, right in [
        (lambda t: t, 1, 0.25, 2677),
        (scale, 1, 0.25, 3846),
        (scale, 2, 2, 3875),
    ]:
        f = kj.SVC(kj.RBF.from_gamma(gamma), C).fit(prepare(train), y)
        # One scaled row lies 2e-4 from the boundary, so the published count depends on where
        # LIBSVM stopped: run to the end, it too gets 3,845.
        margins = (2 * truth.to_numpy() - 1) * f(prepare(test))
        assert np.sum(margins > 1e-3) <= right <= np.sum(margins > -1e-3)
        assert np.sum(np.abs(margins) <= 1e-3) <= 2


@pytest.mark.float32
@pytest.mark.slow
def test_unscaled_california_housing(dataset):
    table = dataset("california_housing.csv.gz").sample(7000, random_state=0).to_numpy()
    X, y = table[:, :-1], table[:, -1]
    gamma = 1 / (8 * X.var())
    for C in (1.0, 1e5):
        f = kj.SVR(kj.RBF.from_gamma(gamma), C).fit(X, y)
        assert f.info.ok
    close(f(X[:99]), svm.SVR(gamma=gamma, C=C).fit(X, y).predict(X[:99]), 1e-3)


@pytest.mark.slow
def test_a_float32_gradient_is_one_from_nearby_or_is_refused():
    x = normal(400, seed=5).astype("float32")
    y = np.sin(2 * x) + 0.5 * normal(400, seed=6) > 0

    def output(lengthscale, C):
        f = kj.SVC(kj.RBF(lengthscale), C).fit(x, y)
        return f(np.array([0.3, 1.1])).sum(), f.info

    slope = jax.jit(jax.grad(output, has_aux=True))
    nearby = [slope(0.8 * (1 + change), 100.0)[0] for change in (-3e-3, -1e-3, 0, 1e-3, 3e-3)]
    with jax.enable_x64(False):
        (single, info), (refused, report) = slope(0.8, 100.0), slope(0.8, 1000.0)
    assert info.ok
    close(single, np.clip(single, min(nearby), max(nearby)), 0.03)
    assert np.isnan(refused)
    assert report.status == kj.Status.CANCELLATION
