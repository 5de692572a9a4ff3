import jax
import numpy as np
import pandas as pd
import pytest

import kerneljax as kj
from tests.helpers import close, normal, regression

FITS = {
    "gp": lambda *a, **k: kj.GP(kj.RBF(1.3)).condition(*a, **k),
    "ridge": lambda *a, **k: kj.KernelRidge(kj.RBF(1.3), 0.1).fit(*a, **k),
}
each_fit = pytest.mark.parametrize("fit", FITS.values(), ids=FITS)


@each_fit
def test_ordinary_input_gives_what_clean_input_does(fit):
    X, y = np.arange(12).reshape(6, 2) % 5, np.array([3, 1, 4, 1, 5, 9])
    expected = fit(X * 1.0, y * 1.0).predict(X * 1.0)
    frame = pd.DataFrame(X).astype({0: "Int64"})
    for inputs, targets in [(X, y), (X.tolist(), tuple(y)), (frame, pd.Series(y))]:
        assert np.array_equal(fit(inputs, targets).predict(inputs), expected)
    close(fit(X, y[:, None]).predict(X), expected[:, None])


@pytest.mark.parametrize(
    "x", [np.arange(0, 240, 6, np.uint8), np.arange(40, dtype=np.int32) * 10**4]
)
def test_integers_do_not_overflow(x, dtype):
    step = float(x[1])
    expected = np.exp(-0.5 * np.subtract.outer(np.arange(40), np.arange(40)) ** 2 / 9)
    close(kj.RBF(3 * step)(x), expected, 1e-6)
    close(jax.jit(kj.RBF(3 * step))(x), expected, 1e-6)


@each_fit
@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (np.ones((5, 2)), [1.0], r"y has shape \(1,\) but X has shape \(5, 2\)"),
        ([0, np.nan], [1, 2], "X has NaN or infinity"),
        ([0, 1], [1, np.inf], "y has NaN or infinity"),
        (np.ma.masked_equal([0, 1], 1), [1, 2], "X has NaN"),
        (np.ones((0, 2)), [], "X has no rows"),
        (1.0, [1], "X must have a leading axis"),
    ],
)
def test_bad_data_is_named(fit, X, y, message):
    with pytest.raises(ValueError, match=message):
        fit(X, y)


@pytest.mark.parametrize(
    "X", [["a", "b"], [1j, 2j], pd.date_range("2020", periods=2), [[1, 2], [3]], None]
)
def test_what_is_not_real_numbers_is_refused(X):
    with pytest.raises(TypeError, match="X must"):
        kj.RBF()(X)


@each_fit
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_features_never_broadcast(fit, transform):
    with pytest.raises(ValueError, match=r"\(3, 1\).*\(40, 2\)"):
        transform(fit(*regression()).predict)(np.ones(3))
    with pytest.raises(ValueError, match="3 entries but X has 1 features"):
        transform(kj.RBF([1, 2, 3]))(np.ones(3))
    with pytest.raises(ValueError, match=r"column 5 but X has shape \(4, 2\)"):
        transform(kj.RBF().select([5]))(np.ones((4, 2)))


@each_fit
def test_reordered_columns_are_refused(fit):
    X, y = regression()
    frame = pd.DataFrame(X, columns=["age", "dose"])
    with pytest.raises(ValueError, match=r"\('dose', 'age'\).*\('age', 'dose'\)"):
        fit(frame, y).predict(frame[["dose", "age"]])


@each_fit
def test_a_model_does_not_alias_the_callers_array(fit):
    X, y = regression()
    f, new = fit(X, y), X.copy()
    before = np.array(f.predict(new))
    X[:] = 0
    assert np.array_equal(f.predict(new), before)


def test_tuples_and_dicts_are_inputs():
    a, t = normal(6, 2), np.arange(6)
    expected = kj.RBF(2.0)(a) * kj.Matern(3.0)(t)
    close((kj.RBF(2.0).select("a") * kj.Matern(3.0).select("t"))({"a": a, "t": t}), expected)
    close((kj.RBF(2.0).select(0) * kj.Matern(3.0).select(1))((a, t)), expected)
    with pytest.raises(ValueError, match="shapes"):
        kj.RBF().select(0)((a, t[:3]))


@pytest.mark.float32
class TestTheCastToFloat32:
    seconds = 1.7e9 + np.arange(0, 360, 10.0)
    y = np.sin(np.arange(36) / 4) + 0.1 * normal(36)

    @pytest.mark.parametrize(
        "use",
        [
            lambda k, x, y: k(x),
            lambda k, x, y: k(x.astype(int)),
            lambda k, x, y: kj.GP(k).condition(x, y),
            lambda k, x, y: kj.median_distance(x),
            lambda k, x, y: kj.KernelRidge(k).fit(x, y),
            lambda k, x, y: kj.mmd2(k, x, x + 5),
            lambda k, x, y: kj.tune(kj.GP(k), x, y),
            lambda k, x, y: kj.minimize(kj.GP.loss, kj.GP(kj.fixed(k)), x, y),
        ],
    )
    def test_unix_seconds_name_x64(self, use):
        with pytest.raises(kj.NumericalError, match="jax_enable_x64"):
            use(kj.RBF(60.0), self.seconds, self.y)

    def test_rounding_that_the_kernel_cannot_see_is_accepted(self):
        x = 1.7e9 + 1e7 * normal(50)
        close(kj.RBF(3e6)(x), np.exp(-0.5 * (np.subtract.outer(x, x) / 3e6) ** 2), 1e-4)
        both = np.c_[self.seconds, self.y]
        close(kj.RBF().select([1])(both), kj.RBF()(self.y), 1e-6)

    def test_targets_lost_in_the_cast_name_x64(self):
        with pytest.raises(kj.NumericalError, match=r"y varies too little.*x64"):
            kj.KernelRidge(kj.RBF()).fit(np.arange(36), 1e9 + self.y)
