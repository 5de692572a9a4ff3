"""The Laplace classifier against scikit-learn, and against its definition in dense algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.integrate
import scipy.special
import scipy.stats
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import RBF

import kerneljax as kj
from kerneljax.models.logistic.link import expected_probabilities
from tests.helpers import KEY, close, normal, padded

NEW = normal(4, 2, seed=5)


def labelled(classes, n=30):
    X = normal(n, 2)
    score = np.sin(1.5 * X[:, 0]) + X[:, 1] + 0.5 * normal(n, seed=1)
    return X, np.argsort(np.argsort(score)) * classes // n


def model(variance=6.0, **options):
    return kj.LaplaceGP(variance * kj.RBF([0.8, 1.7]), **options)


def by_definition(gp, X, y):
    """For a softmax: the evidence, and the mean and covariance at NEW, class after class."""
    classes = y.max() + 1
    K, cross, prior = (
        np.kron(np.eye(classes), gp.kernel(*pair)) for pair in [(X, X), (X, NEW), (NEW, NEW)]
    )
    targets, mean = np.eye(classes)[y].T.ravel(), np.repeat(gp.mean, len(X))
    a, eye = np.zeros(len(K)), np.eye(len(K))
    for _ in range(60):
        p = scipy.special.softmax((K @ a + mean).reshape(classes, -1), axis=0)
        stacked = np.vstack([np.diag(row) for row in p])
        W = np.diag(p.ravel()) - stacked @ stacked.T
        a += 0.5 * np.linalg.solve(eye + W @ K, targets - p.ravel() - a)
    evidence = targets @ np.log(p.ravel()) - (a @ K @ a + np.linalg.slogdet(eye + W @ K)[1]) / 2
    covariance = prior - cross.T @ np.linalg.solve(eye + W @ K, W @ cross)
    return evidence, cross.T @ a + np.repeat(gp.mean, len(NEW)), covariance


@pytest.mark.parametrize("n", [30, pytest.param(150, marks=pytest.mark.slow)])
def test_two_classes_match_scikit_learn(n):
    X, y = labelled(2, n)
    peer = GaussianProcessClassifier(6.0 * RBF([0.8, 1.7]), optimizer=None).fit(X, y)
    expected, slopes = peer.log_marginal_likelihood(peer.kernel_.theta, eval_gradient=True)
    value, gradient = jax.value_and_grad(lambda gp: gp.log_marginal_likelihood(X, y))(model())
    close(value, expected)
    k = gradient.kernel
    close(np.r_[6.0 * k.scale, np.array([0.8, 1.7]) * k.kernel.lengthscale], slopes, 1e-6)
    post = model().condition(X, y)
    close(post.mean_and_variance(NEW), peer.latent_mean_and_variance(NEW), 1e-6)
    close(post.predict_proba(NEW), peer.predict_proba(NEW), 1e-3)  # the peer approximates
    assert (post.predict(NEW) == peer.predict(NEW)).all()


@pytest.mark.parametrize(("mean", "variance"), [(0.7, 0.0), (-2.0, 3.0), (20.0, 900.0), (-25, 2.0)])
def test_probabilities_are_the_integral_at_any_variance(mean, variance):
    integrand = lambda z: scipy.special.expit(mean + variance**0.5 * z) * scipy.stats.norm.pdf(z)
    expected = scipy.integrate.quad(integrand, -12, 12, epsabs=0, epsrel=1e-11, limit=500)[0]
    p = expected_probabilities(jnp.full((1, 1), mean, float), jnp.full((1, 1, 1), variance))[0]
    close(p[1], expected, 1e-7)
    close(p.sum(), 1.0)


def test_three_classes_match_the_definition():
    X, y = labelled(3)
    gp = model(mean=[0.3, -0.2, 0.6])
    evidence, mean, covariance = by_definition(gp, X, y)
    close(gp.log_marginal_likelihood(X, y), evidence)
    post = gp.condition(X, y)
    close(post.mean_and_variance(NEW), [v.reshape(3, 4).T for v in (mean, np.diag(covariance))])
    draws = np.random.default_rng(0).multivariate_normal(mean, covariance, 400_000)
    p = scipy.special.softmax(draws.reshape(-1, 3, 4), axis=1).mean(axis=0).T
    close(post.predict_proba(NEW), p, 4e-3)
    assert (post.predict(NEW) == p.argmax(axis=1)).all()


@pytest.mark.slow
def test_draws_heed_the_covariance_between_classes():
    X, y = labelled(3)
    gp = model(mean=[0.3, -0.2, 0.6])
    _, mean, covariance = by_definition(gp, X, y)
    post = gp.condition(X, y)
    close(post.covariance(NEW), np.einsum("cicj->cij", covariance.reshape(3, 4, 3, 4)))
    path = lambda key: post.sample_function(key=key, n_features=64)(NEW)
    paths = jax.jit(jax.vmap(path))(jax.random.split(KEY, 8000))
    for draws in (post.sample(NEW, 8000, key=KEY), paths):
        flat = np.asarray(draws).transpose(0, 2, 1).reshape(-1, 12)
        close(flat.mean(axis=0), mean, 0.05)
        close(np.cov(flat.T), covariance, 0.06)


def test_labels_of_any_type_and_masked_rows():
    X, y = labelled(2, 23)
    (rows, mask), names = padded(X), np.array(["no", "yes", "hidden"])
    post = model().condition(rows, names[padded(y, fill=2)[0].astype(int)], mask=mask)
    peer = GaussianProcessClassifier(6.0 * RBF([0.8, 1.7]), optimizer=None).fit(X, names[y])
    assert post.classes == ("no", "yes")
    assert (post.predict(NEW) == peer.predict(NEW)).all()
    close(post.mean_and_variance(NEW), peer.latent_mean_and_variance(NEW), 1e-6)
    nothing = model(mean=0.4).condition(rows, np.zeros(30), mask=0 * mask, classes=(0, 1))
    close(nothing.mean_and_variance(NEW), np.repeat([[0.4], [6.0]], 4, axis=1))


@pytest.mark.slow
@pytest.mark.parametrize("classes", [2, 3])
def test_float32_is_right_or_refused(classes):
    X, y = labelled(classes, 150)
    probabilities = lambda v: kj.LaplaceGP(v * kj.RBF(3.0)).condition(X, y).predict_proba(NEW)
    expected = {variance: probabilities(variance) for variance in (1e-6, 30.0, 1e3)}
    with jax.enable_x64(False):
        for variance, exact in expected.items():
            close(probabilities(variance), exact, 3e-3)
        for variance in (1e5, 1e9):
            with pytest.raises(kj.NumericalError, match="jax_enable_x64"):
                probabilities(variance)


@pytest.mark.slow
@pytest.mark.float32
def test_tune_reaches_the_evidence_of_scikit_learn_in_any_units():
    X, y = labelled(2)
    expected = GaussianProcessClassifier(1.0 * RBF()).fit(X, y).log_marginal_likelihood()
    result = kj.tune(kj.LaplaceGP(1.0 * kj.RBF(), mean=kj.fixed(0.0)), 1e4 * X + 3e4, y)
    close(-result.loss, expected, 1e-4)


def test_bad_input_is_named():
    X, y = labelled(2)
    with pytest.raises(ValueError, match=r"y has shape \(29,\) but X has shape \(30, 2\)"):
        model().condition(X, y[1:])
    with pytest.raises(ValueError, match="one class"):
        model().loss(X, 0 * y)
    with pytest.raises(TypeError, match="classes="):
        jax.jit(model().loss)(X, y)
    with pytest.raises(TypeError, match=r"kj\.Cholesky"):
        model(solver=kj.CG())
    with pytest.raises(MemoryError, match="VariationalGP"):
        model(solver=kj.Cholesky(max_bytes=1000)).condition(X, y)
    frame = pd.DataFrame(X, columns=["u", "v"])
    with pytest.raises(ValueError, match="columns"):
        model().condition(frame, y).predict(frame[["v", "u"]])
