"""Acquisitions against their definitions, and the loop on functions whose minima are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.spatial
import scipy.stats

import kerneljax as kj
from tests.helpers import KEY, close, differences, normal, regression

BRANIN_BOX, BRANIN_LEAST = np.array([(-5.0, 10.0), (0.0, 15.0)]), 0.39788735772973816
BOX = [(-2.0, 1.5), (-1.0, 2.5)]


def branin(x):
    valley = x[1] - 5.1 / (4 * np.pi**2) * x[0] ** 2 + 5 / np.pi * x[0] - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(x[0]) + 10


def posterior(lengthscale=0.9):
    return kj.GP(1.7 * kj.RBF(lengthscale), 0.02, mean=2.0).condition(*regression(12))


def run(function, bounds, steps=40, seed=0, **options):
    search = kj.BayesianOptimizer(bounds, 40, **options)
    for _ in range(steps):
        x = search.ask(key=jax.random.key(seed))
        search = search.tell(x, function(x))
    return search


def test_log_expected_improvement_is_accurate_far_into_the_tail(dtype):
    post = posterior()
    score = lambda best: kj.LogExpectedImprovement(best)(post, [[50.0, 50.0]])[0]
    for z in [3.0, -0.5, -3.9, -4.1, -40.0, -1e4]:
        # With t the improvement in deviations, phi(z - t) = phi(z) exp(z t - t^2 / 2).
        term = lambda t, power, z=z: t**power * np.exp(z * t - t * t / 2)
        reach = 15 if z > -4 else -50 / z
        chance, gain = (scipy.integrate.quad(term, 0, reach, (k,), epsabs=0)[0] for k in (0, 1))
        value, slope = jax.value_and_grad(score)(2.0 + z * 1.7**0.5)
        tolerance = 1e-4 if dtype == "float32" else 1e-10
        close(value, np.log(1.7**0.5 * gain) + scipy.stats.norm.logpdf(z), tolerance)
        close(slope, chance / gain / 1.7**0.5, 10 * tolerance)


def test_acquisitions_are_their_definitions():
    post, (X, _), new = posterior(), regression(12), normal(12, 2, seed=4)
    mean, variance = post.mean_and_variance(new)
    gap, normal_ = post(X).min() - mean, scipy.stats.norm(0, variance**0.5)
    improvement = gap * normal_.cdf(gap) + variance * normal_.pdf(gap)
    close(kj.LogExpectedImprovement()(post, new), np.log(improvement), 1e-8)
    close(kj.ConfidenceBound(1.5)(post, new), 1.5 * variance**0.5 - mean)
    close(kj.LargestVariance()(post, new), variance)
    path = post.sample_function(key=KEY, n_features=64)
    close(kj.ThompsonSampling(64)(post, new, key=KEY), -path(new))
    with pytest.raises(ValueError, match="key="):
        kj.ThompsonSampling()(post, new)


def test_the_optimiser_beats_a_fine_grid_and_stays_inside():
    post, acquisition = posterior(), kj.LogExpectedImprovement()
    for box in (BOX, [(0.3, 0.3), (-1.0, 2.5)], [(0.1, 0.7), (0.1, 0.3)]):
        x, score = kj.optimize_acquisition(acquisition, post, box, key=KEY)
        grid = np.stack(np.meshgrid(*(np.linspace(*side, 150) for side in box)), -1).reshape(-1, 2)
        assert score >= acquisition(post, grid).max() - 1e-9
        close(score, acquisition(post, x[None])[0])
        assert all(low <= value <= high for value, (low, high) in zip(x, box, strict=True))


@pytest.mark.slow
def test_the_proposal_has_a_derivative():
    def proposed(p):
        box = jnp.array([[-2.0, p[1]], [-1.0, 2.5]])
        x, score = kj.optimize_acquisition(kj.ConfidenceBound(), posterior(p[0]), box, key=KEY)
        return x.sum() + score

    p, both = np.array([0.9, -1.3]), jax.jit(jax.value_and_grad(proposed))
    close(both(p)[1], differences(lambda p: both(p)[0], p, 1e-3), 1e-3)


@pytest.mark.slow
@pytest.mark.float32
def test_branin_in_40_evaluations_with_one_compilation(compiles):
    run(branin, BRANIN_BOX, 1)
    compiles.clear()
    regrets = [run(branin, BRANIN_BOX, seed=seed).best[1] - BRANIN_LEAST for seed in range(20)]
    assert not compiles
    assert np.median(regrets) < 0.01


@pytest.mark.slow
@pytest.mark.float32
@pytest.mark.parametrize(("offset", "unit"), [(-1e9, 1e-2), (0.0, 1e-20), (0.0, 1e30)])
def test_any_units(offset, unit):
    shift, stretch = np.array([1.7e9, 0.0]), np.array([20.0, 1e-12])
    function = lambda x: offset + unit * branin((x - shift) / stretch)
    box = (BRANIN_BOX.T * stretch + shift).T
    search = run(function, box)
    x, y = search.best
    assert y == function(x)
    assert (y - offset) / unit - BRANIN_LEAST < 0.01
    assert np.all((box[:, 0] <= search.X) & (box[:, 1] >= search.X))


@pytest.mark.float32
def test_failed_constant_and_repeated_observations():
    failing = run(lambda x: np.nan if x[0] < 0 else -np.inf if x[1] > 12 else branin(x), BRANIN_BOX)
    assert failing.best[1] - BRANIN_LEAST < 0.05
    assert np.isfinite(failing.y[20:]).mean() > 0.7
    for value in (3.0, np.nan):
        X = run(lambda x, value=value: value, BRANIN_BOX, 12).X
        assert scipy.spatial.distance.pdist(X).min() > 1
    repeats = kj.BayesianOptimizer(BRANIN_BOX, 40).tell(np.ones((30, 2)), np.arange(30) % 2)
    assert np.abs(repeats.ask(key=KEY) - 1).max() > 0.1
    held = run(branin, [(np.pi, np.pi), (0, 15)], 15)
    assert np.all(held.X[:, 0] == np.pi)
    assert held.best[1] - BRANIN_LEAST < 0.01


@pytest.mark.slow
@pytest.mark.float32
def test_recommend_sees_through_a_lucky_value():
    X = np.random.default_rng(0).uniform(-1, 1, (39, 2))
    y = 4 * np.sum(X**2, axis=1) + 0.3 * normal(39)
    search = kj.BayesianOptimizer([(-1, 1)] * 2, 40).tell(X, y)
    lucky = X[np.argsort(y)[10]]
    search = search.tell(lucky, y.min() - 0.05)
    assert (search.best[0] == lucky).all()
    assert np.linalg.norm(search.recommend()) < 0.6 * np.linalg.norm(lucky)


@pytest.mark.slow
@pytest.mark.float32
def test_the_loop_runs_inside_scan_and_vmap():
    def minimum(centre):
        def step(search, _):
            x = search.ask(key=KEY)
            return search.tell(x, jnp.sum((x - centre) ** 2)), None

        search = kj.BayesianOptimizer([(-1, 2)], 14, kj.ThompsonSampling(128), 1.0 * kj.RBF(0.3))
        search = jax.lax.scan(step, search, length=14)[0]
        return search.best[0][0], search.tell(0.0, 0.0).best[1]

    found, overfull = jax.jit(jax.vmap(minimum))(jnp.array([0.3, 1.4]))
    close(found, [0.3, 1.4], 0.03)
    assert np.isnan(overfull).all()


def test_bad_input_is_named():
    search = kj.BayesianOptimizer(BOX, 2)
    for call, message in [
        (lambda: kj.BayesianOptimizer([(1, 0)], 5), "feature 0 has"),
        (lambda: kj.BayesianOptimizer([(0, np.inf)], 5), "finite"),
        (lambda: kj.BayesianOptimizer(np.zeros((2, 3)), 5), r"shape \(2, 3\)"),
        (lambda: search.tell([1, 2, 3], 0.0), r"x has shape \(3,\)"),
        (lambda: search.tell([1, 2], [0.0, 1.0]), r"y has shape \(2,\)"),
        (lambda: search.tell([1, np.nan], 0.0), "x has NaN"),
        (lambda: search.tell(np.ones((3, 2)), np.ones(3)), "budget of 2"),
        (lambda: search.best, "No evaluation"),
        (lambda: search.replace(budget=3), "new optimiser"),
        (lambda: search.replace(kernel=kj.RBF([1, 2, 3])).ask(key=KEY), "3 entries"),
        (
            lambda: kj.optimize_acquisition(search.acquisition, posterior(), [0, 1], key=KEY),
            "shape",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
