import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import integrate, optimize, special, stats

import kerneljax as kj
from kerneljax.linalg.roots import triangular_dot
from tests.helpers import KEY, check_transforms, close, differences, normal, padded, regression

X, y = regression(40)
NEW, Z = normal(4, 2, seed=3), normal(6, 2, seed=1)
LIKELIHOODS = {
    "gaussian": (lambda: kj.Gaussian(0.3), 1.4, lambda f: stats.norm(f, 0.3**0.5)),
    "student": (lambda: kj.StudentT(0.8, 3.5), 1.4, lambda f: stats.t(3.5, f, 0.8)),
    "poisson": (kj.Poisson, 30.0, lambda f: stats.poisson(np.exp(f))),
    "bernoulli": (kj.Bernoulli, 0.0, lambda f: stats.bernoulli(special.ndtr(f))),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_likelihoods_agree_with_numerical_integration(name):
    build, target, given = LIKELIHOODS[name]
    f = np.linspace(-5.5, 6.7, 4001)
    law, density = given(f), stats.norm(0.6, 0.7**0.5).pdf(f)
    log_p = (law.logpmf if hasattr(law, "logpmf") else law.logpdf)(target)
    expect = lambda values: [integrate.trapezoid(values * density, f)]
    likelihood, q, y = build(), (jnp.array([0.6]), jnp.array([0.7])), jnp.array([target])
    close(likelihood.expected_log_density(y, *q), expect(log_p), 1e-5)
    close(likelihood.log_predictive_density(y, *q), np.log(expect(np.exp(log_p))), 1e-5)
    mean, variance = likelihood.moments(*q)
    close(mean, expect(law.mean()), 1e-5)
    close(variance, expect(law.var() + (law.mean() - mean) ** 2), 1e-5)


def test_softmax_agrees_with_sampling():
    mean, variance = np.array([[0.5, -1.0, 0.2]]), np.array([[0.7, 2.0, 0.3]])
    p = special.softmax(mean + np.sqrt(variance) * normal(400_000, 3), axis=1)
    softmax, q = kj.Softmax(3), (jnp.asarray(mean), jnp.asarray(variance))
    close(softmax.probabilities(*q)[0], p.mean(0), 0.01)
    close(softmax.expected_log_density(jnp.ones(1), *q)[0], np.log(p[:, 1]).mean(), 0.005)


def test_a_gaussian_likelihood_recovers_the_collapsed_bound(dtype):
    k, tolerance = 1.7 * kj.RBF([0.8, 1.9]), 1e-4 if dtype == "float32" else 1e-9
    (padded_X, mask), padded_y = padded(X), padded(y)[0]
    gp, sparse = kj.VariationalGP(k, Z, kj.Gaussian(0.3), 0.4), kj.SparseGP(k, Z, 0.3, 0.4)
    close(gp.with_best_q(padded_X, padded_y, mask=mask).elbo(X, y), sparse.elbo(X, y), tolerance)
    posteriors = gp.condition(padded_X, padded_y, mask=mask), sparse.condition(X, y)
    close(*(post.mean_and_variance(NEW, include_noise=True) for post in posteriors), tolerance)
    assert posteriors[0].info.steps == 1


@pytest.mark.float32
def test_crowded_inducing_points_keep_the_gradient_right():
    # At the best q the gradient is that of the collapsed bound, here the marginal likelihood.
    x = np.linspace(0, 6, 300)
    y, Z = np.sin(2 * x) + 0.1 * normal(300), np.r_[np.linspace(0, 6, 50), 0, 0]
    gp = kj.VariationalGP(1.7 * kj.RBF(0.8), Z, kj.Gaussian(0.01)).with_best_q(x, y)
    k = jax.jit(jax.grad(kj.VariationalGP.elbo))(gp, x, y).kernel

    def exact(p):
        A = p[0] * np.exp(-0.5 * (np.subtract.outer(x, x) / p[1]) ** 2) + 0.01 * np.eye(300)
        return -(y @ np.linalg.solve(A, y) + np.linalg.slogdet(A)[1]) / 2

    close([k.scale, k.kernel.lengthscale], differences(exact, [1.7, 0.8]), 0.02)


@pytest.mark.parametrize("lower", [True, False])
def test_triangular_products_skip_only_zeros(lower):
    T, B = (np.tril if lower else np.triu)(normal(601, 601)), normal(601, 3, seed=1)
    close(jax.jit(lambda T, B: triangular_dot(T, B, lower=lower))(T, B), T @ B)


def test_minibatches_are_unbiased():
    gp = kj.VariationalGP(1.7 * kj.RBF(0.8), Z, kj.Gaussian(0.3), batch_size=10)
    gp = gp.replace(variational_mean=normal(1, 6), variational_root=normal(1, 6, 6))
    halves = [gp.elbo(X[i::2], y[i::2], n_total=40) for i in (0, 1)]
    close(np.mean(halves), gp.elbo(X, y))
    (padded_X, mask), padded_y = padded(X), padded(y)[0]
    losses = jax.vmap(lambda key: gp.loss(padded_X, padded_y, mask=mask, key=key))
    draws = losses(jax.random.split(KEY, 2500))
    assert abs(draws.mean() + gp.elbo(X, y)) < 4 * draws.std() / 50
    with pytest.raises(ValueError, match="pass key="):
        gp.loss(X, y)


def test_counts_reach_the_optimum_that_scipy_finds():
    counts = np.random.default_rng(0).poisson(np.exp(3 + X[:, 0]))
    gp = kj.VariationalGP(4.0 * kj.RBF(1.5), Z, kj.Poisson())
    k, lower = gp.kernel, np.tril_indices(6)
    A = np.linalg.solve(np.linalg.cholesky(k(Z)), k(Z, X))

    def loss(p):
        R = np.zeros((6, 6))
        R[lower] = p[6:]
        mean, variance = p[:6] @ A, 4 - np.sum(A**2, 0) + np.sum((R.T @ A) ** 2, 0)
        divergence = (p @ p - 6 - np.sum(np.log(np.diag(R) ** 2))) / 2
        return divergence - np.sum(counts * mean - np.exp(mean + variance / 2))

    best = optimize.minimize(loss, np.r_[np.zeros(6), 0.1 * np.eye(6)[lower]])
    close(gp.condition(X, counts)(X), best.x[:6] @ A, 1e-4)


def test_heavy_tails_ignore_outliers():
    x = np.linspace(0, 6, 40)
    spoilt = np.sin(x) + 0.05 * normal(40) + 8 * (np.arange(40) % 10 == 4)
    post = kj.VariationalGP(kj.RBF(1.2), 10, kj.StudentT(0.1)).condition(x, spoilt)
    assert np.abs(post(x) - np.sin(x)).max() < 0.15


def test_softmax_separates_three_classes(dtype):
    labels = np.arange(90) % 3
    points = 0.5 * normal(90, 2) + 3 * np.eye(3)[labels, :2]
    post = kj.VariationalGP(9.0 * kj.RBF(2.0), 8, kj.Softmax(3)).condition(points, labels)
    p = post.predict_proba(points)
    close(p.sum(1), np.ones(90), 1e-5)
    assert np.all(p.argmax(1) == labels)
    close(post.log_predictive_density(points, labels), np.log(p[np.arange(90), labels]), 1e-4)
    if dtype == "float64":
        variance = post.mean_and_variance(NEW)[1]
        close(np.diagonal(post.covariance(NEW), axis1=1, axis2=2).T, variance)
        close(post.sample(NEW, 20_000, key=KEY).var(0), variance, 0.05)
        assert post.sample_function(key=KEY, n_features=8)(NEW).shape == (4, 3)


def test_tune_trains_on_minibatches_by_natural_gradients():
    x = np.random.default_rng(0).uniform(0, 60_000, 2000)
    truth = special.ndtr(2 * np.sin(x / 5000))
    labels = np.random.default_rng(1).uniform(size=2000) < truth
    gp = kj.VariationalGP(1.0 * kj.RBF(), 12, kj.Bernoulli(), batch_size=200)
    post = kj.tune(gp, x, np.where(labels, "yes", "no"), key=KEY, max_steps=300).params.posterior()
    assert post.classes == ("no", "yes")
    assert np.abs(post.predict_proba(x)[:, 1] - truth).mean() < 0.04


def test_impossible_targets_are_refused():
    for likelihood, bad in ((kj.Bernoulli(), 2), (kj.Poisson(), 0.5), (kj.Softmax(3), 3)):
        gp = kj.VariationalGP(kj.RBF(), [0, 1], likelihood)
        with pytest.raises(ValueError, match=f"row 1 is {bad}"):
            gp.elbo([0, 1], [0, bad])
    assert np.isnan(jax.jit(gp.elbo)(np.arange(2), np.array([0, 3])))
    with pytest.raises(ValueError, match="initialized"):
        kj.VariationalGP(kj.RBF(), 2).elbo([0, 1], [0, 1])
    with pytest.raises(ValueError, match="VariationalGP"):
        kj.natural_gradients(0.1, optax.sgd(1.0)).init({"lengthscale": 0.0})


@pytest.mark.parametrize(
    "classes", [("no", "yes"), (False, True), (1, 2), (-1, 1), ("a", "b", "c"), (1, 2, 3)], ids=str
)
def test_labels_of_any_type_give_what_their_indices_give(classes):
    index, k = np.digitize(y, [2.0, 2.6][: len(classes) - 1]), len(classes)
    gp = kj.VariationalGP(1.7 * kj.RBF(0.8), Z, kj.Bernoulli() if k == 2 else kj.Softmax(k))
    labels, plain = [classes[i] for i in index], gp.condition(X, index)
    post = gp.condition(X, labels)
    assert repr(post.classes) == repr(classes)
    assert list(post.predict_class(X)) == [classes[i] for i in plain.predict_proba(X).argmax(1)]
    # Later calls may see one class only.
    first = np.flatnonzero(index == 0)
    close(
        post.log_predictive_density(X[first], [classes[0]] * len(first)),
        plain.log_predictive_density(X[first], index[first]),
    )


def test_labels_are_checked_and_may_be_masked_or_traced():
    gp, x = kj.VariationalGP(kj.RBF(), [0, 1], kj.Bernoulli()), np.arange(3.0)
    with pytest.raises(ValueError, match=r"3 labels.*Softmax\(3\)"):
        gp.condition(x, ["a", "b", "c"])
    with pytest.raises(TypeError, match="classes="):
        gp.elbo(x, ["a", "b", "a"])
    gp = gp.replace(variational_mean=[[0.3, -0.5]])
    mask, expected = [True, True, False], gp.elbo(x[:2], [1, 0])
    labelled = gp.initialized(x, ["b", "a", None], mask=mask)
    close(labelled.elbo(x, ["b", "a", None], mask=mask), expected)
    with pytest.raises(ValueError, match="'c'"):
        labelled.elbo(x, ["a", "b", "c"])
    elbo = jax.jit(gp.replace(likelihood=kj.Bernoulli(classes=[7, 3])).elbo)
    close(elbo(x[:2], np.array([7, 3])), expected)
    assert np.isnan(elbo(x[:2], np.array([7, 4])))


def test_too_few_steps_are_reported():
    with pytest.raises(kj.NumericalError, match="Not converged after 2 steps"):
        kj.VariationalGP(kj.RBF(), Z, kj.Bernoulli()).condition(X, y > 2, max_steps=2)


@pytest.mark.slow
def test_transforms():
    def build():
        def f(p):
            gp = kj.VariationalGP(p[0] * kj.RBF(p[1]), Z[:3], kj.Poisson())
            tol = 1e-12 if jax.config.jax_enable_x64 else 1e-5
            mean, variance = gp.condition(X[:9], np.arange(9) % 3, tol=tol).mean_and_variance(NEW)
            return mean.sum() + 3 * variance.sum()

        return f, jnp.array([1.7, 0.8])

    check_transforms(build)
