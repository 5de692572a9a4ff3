"""What holds for all the scikit-learn wrappers: its checks, pickles, searches and refusals."""

import inspect
import pickle
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import kerneljax as kj
import kerneljax.sklearn as ks
from kerneljax.sklearn.buckets import bucket
from tests.helpers import close, normal, regression

pytestmark = pytest.mark.float32  # the wrappers must not need the flag
X, y = regression(83, 3)
NEW = normal(20, 3, seed=5)
NOISY = 2.0 * RBF(0.7) + WhiteKernel(0.3)
# Each with values to search over.
SEARCHES = [
    (ks.SVC(), {"C": [0.3, 30], "gamma": [0.1, 2.0], "class_weight": [None, "balanced"]}),
    (ks.SVR(), {"C": [0.3, 30], "epsilon": [0.01, 0.5], "tol": [1e-2, 1e-4]}),
    (ks.OneClassSVM(), {"nu": [0.1, 0.9]}),
    (ks.KernelRidge(kernel="rbf"), {"alpha": [0.1, 2], "gamma": [0.1, 2]}),
    (ks.GaussianProcessRegressor(NOISY), {"alpha": [1e-3, 1e-2], "normalize_y": [False, True]}),
    (
        ks.GaussianProcessClassifier(2.0 * RBF(), optimizer=None),
        {"kernel__k2__length_scale": [0.1, 3]},
    ),
    (ks.KernelPCA(2, kernel="rbf"), {"n_components": [3, 5], "gamma": [0.1, 2]}),
    (ks.Nystroem("poly", n_components=5), {"n_components": [3, 7], "degree": [2, 4]}),
    (ks.RBFSampler(n_components=45), {"n_components": [40, 60], "gamma": [0.1, 2]}),
]
MODELS = [model for model, _ in SEARCHES]
QUICK = ks.SVC | ks.KernelRidge | ks.Nystroem | ks.RBFSampler
name = lambda model: type(model).__name__ if hasattr(model, "fit") else ""


def case(model, *rest):
    return pytest.param(model, *rest, marks=() if isinstance(model, QUICK) else pytest.mark.slow)


def targets(model):
    return y > 2 if is_classifier(model) else y


def outputs(model, X):
    if isinstance(model, ks.GaussianProcessRegressor):
        return np.stack(model.predict(X, return_std=True))
    methods = ("transform", "predict_proba", "decision_function", "predict")
    return getattr(model, next(method for method in methods if hasattr(model, method)))(X)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "model", [*(getattr(ks, name)() for name in ks.__all__), ks.SVR(kernel="precomputed")], ids=name
)
def test_scikit_learns_checks(model):
    # As for LIBSVM: a solve to `tol` cannot match a solve on repeated rows to seven digits.
    is_svm = isinstance(model, ks.SVC | ks.SVR | ks.OneClassSVM)
    checks = [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")]
    check_estimator(model, expected_failed_checks=dict.fromkeys(checks if is_svm else (), "tol"))


@pytest.mark.parametrize(("model", "grid"), [case(*search) for search in SEARCHES], ids=name)
def test_a_search_compiles_nothing_after_its_first_fit(model, grid, compiles):
    steps = [StandardScaler(), clone(model), *[Ridge()] * hasattr(model, "transform")]
    pipeline, prefix = make_pipeline(*steps), name(model).lower()
    pipeline.fit(X[:50, :2], targets(model)[:50]).predict(NEW[:1, :2])
    compiles.clear()
    grid = {f"{prefix}__{key}": values for key, values in grid.items()}
    search = GridSearchCV(
        pipeline, grid, scoring="neg_mean_squared_error", cv=3, error_score="raise"
    )
    search.fit(X, 1 * targets(model)).predict(NEW)
    assert not compiles
    assert np.ptp(search.cv_results_["mean_test_score"]) > 0


@pytest.mark.parametrize("model", [case(model) for model in MODELS], ids=name)
def test_a_pickle_keeps_float64_without_the_flag(model):
    offset = 0 if isinstance(model, ks.Nystroem) else 1.7e9  # at which float32 has one row only
    model, new = clone(model).fit(X + offset, targets(model)), NEW + offset
    before = outputs(model, new)
    assert not jax.config.jax_enable_x64
    assert (type(before), before.dtype) == (np.ndarray, np.float64)
    assert np.ptp(before, axis=int(before.shape == (2, 20))).min() > 1e-3
    assert_array_equal(outputs(pickle.loads(pickle.dumps(model)), new), before)


@pytest.mark.slow
def test_a_new_process_loads_our_tuned_kernel_and_imports_scikit_learn_only_if_asked(tmp_path):
    model = ks.GaussianProcessRegressor(1.0 * kj.RBF(), alpha=0.04).fit(X + 1.7e9, y)
    expected = model.predict(NEW + 1.7e9, return_std=True), float(model.kernel_.scale)
    (tmp_path / "gp").write_bytes(pickle.dumps((model, NEW + 1.7e9, expected)))
    script = f"""
import pickle, sys, jax, kerneljax, numpy as np
assert "sklearn" not in sys.modules
model, new, (predictions, scale) = pickle.load(open({str(tmp_path / "gp")!r}, "rb"))
np.testing.assert_allclose(model.predict(new, return_std=True), predictions, rtol=1e-11)
assert float(model.kernel_.scale) == scale and not jax.config.jax_enable_x64
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_a_search_reaches_the_parameters_of_our_kernels():
    model = ks.KernelRidge(kernel=kj.RBF())
    ours = GridSearchCV(model, {"kernel__lengthscale": [0.3, 1.7]}, cv=2).fit(X, y)
    gammas = {"gamma": [0.5 / 0.3**2, 0.5 / 1.7**2]}
    named = GridSearchCV(ks.KernelRidge(kernel="rbf"), gammas, cv=2).fit(X, y)
    close(ours.cv_results_["mean_test_score"], named.cv_results_["mean_test_score"])
    with pytest.raises(ValueError, match="has no 'width'"):
        model.set_params(kernel__width=1.0)


def test_data_frames():
    frame = pd.DataFrame(X, columns=list("abc"))
    model = ks.KernelPCA(2).set_output(transform="pandas").fit(frame)
    assert list(model.transform(frame).columns) == ["kernelpca0", "kernelpca1"]
    with pytest.raises(ValueError, match="feature names"):
        model.transform(frame[list("bac")])


@pytest.mark.parametrize(
    ("model", "parameter", "value"),
    [
        (ks.SVC(), "shrinking", False),
        (ks.SVR(), "verbose", True),
        (ks.OneClassSVM(), "max_iter", 0),
        (ks.SVC(kernel=kj.RBF()), "gamma", 0.1),
        (ks.KernelRidge(kernel=kj.RBF()), "kernel_params", {"lengthscale": 2}),
        (ks.Nystroem(n_components=5), "n_jobs", 2),
        (ks.KernelPCA(), "iterated_power", 3),
        (ks.GaussianProcessClassifier(), "warm_start", True),
        (ks.GaussianProcessClassifier(), "max_iter_predict", 3),
        (ks.SVC(), "C", -1),
        (ks.RBFSampler(), "gamma", -1),
    ],
    ids=name,
)
def test_what_is_not_supported_is_refused(model, parameter, value):
    with pytest.raises(ValueError, match=parameter):
        model.set_params(**{parameter: value}).fit(X, targets(model))


@pytest.mark.parametrize("model", MODELS, ids=name)
def test_the_parameters_are_scikit_learns(model):
    assert inspect.signature(type(model)) == inspect.signature(type(model._namesake()))
    assert type(model._namesake()).__module__.startswith("sklearn.")
    assert name(model._namesake()) == name(model)


def test_buckets_are_few_and_tight():
    sizes = np.arange(2048, 2**17)
    buckets = np.array([bucket(int(n)) for n in sizes])
    assert np.all((buckets >= sizes) & (buckets < sizes * 17 / 16))
    assert len(np.unique(buckets)) <= 16 * 6 + 1
