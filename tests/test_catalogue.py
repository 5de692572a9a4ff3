"""The kernels on vectors beyond the basic ones, against peers and closed forms."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special
from scipy.spatial.distance import cdist
from sklearn.metrics import pairwise

import kerneljax as kj
from tests.helpers import KEY, close, differences, normal

X, Y = normal(12, 3), normal(9, 3, seed=1)
R, SCALES = cdist(X, Y) / 1.7, np.array([0.7, 1.9, 1.2])


def bessel(nu, r):
    s = np.sqrt(2 * nu) * r
    return np.exp((1 - nu) * np.log(2) - special.gammaln(nu) + nu * np.log(s) - s) * special.kve(
        nu, s
    )


def gibbs():
    a, b = (0.5 + X**2)[:, None], 0.5 + Y**2
    total = a**2 + b**2
    return np.prod(np.sqrt(2 * a * b / total) * np.exp(-((X[:, None] - Y) ** 2) / total), axis=2)


def change_points():
    gates = [special.expit(sign * (Z[:, 1] - 0.3) / 0.4) for sign in (-1, 1) for Z in (X, Y)]
    return np.outer(*gates[:2]) * np.exp(-(R**2) / 2) + 2 * np.outer(*gates[2:])


def arc_cosine(order):
    lengths = np.outer(*(np.linalg.norm(Z, axis=1) for Z in (X, Y)))
    t = np.arccos(X @ Y.T / lengths)
    rest, sin, cos = np.pi - t, np.sin(t), np.cos(t)
    shapes = rest, sin + rest * cos, 3 * sin * cos + rest * (1 + 2 * cos**2)
    return lengths**order * shapes[order] / np.pi


WAVE = np.cos(2 * np.pi * (X[:, None] - Y) @ SCALES)
INSIDE = np.maximum(1 - R / 2, 0)
CASES = {
    "sigmoid": (lambda: kj.Sigmoid(0.3, -0.2), pairwise.sigmoid_kernel(X, Y, 0.3, -0.2)),
    "similarity": (kj.CosineSimilarity, pairwise.cosine_similarity(X, Y)),
    "powered": (lambda: kj.PoweredExponential(1.7, 0.6), np.exp(-(R**0.6))),
    "matern": (lambda: kj.Matern(1.7, nu=0.8), bessel(0.8, R)),
    "mixture": (
        lambda: kj.SpectralMixture([0.4, 2.0], [SCALES, 0 * SCALES], [1.7, 3.4]),
        0.4 * np.exp(-(R**2) / 2) * WAVE + 2 * np.exp(-(R**2) / 8),
    ),
    "gibbs": (lambda: kj.Gibbs(lambda x: 0.5 + x**2), gibbs()),
    "changes": (
        lambda: kj.ChangePoints([kj.RBF(1.7), kj.Constant(2)], 0.3, 0.4, 1),
        change_points(),
    ),
    # Wendland (1995), for three dimensions.
    "wendland0": (lambda: kj.Wendland(3.4, 0), INSIDE**2),
    "wendland1": (lambda: kj.Wendland(3.4, 1), INSIDE**4 * (2 * R + 1)),
    "wendland2": (lambda: kj.Wendland(3.4, 2), INSIDE**6 * (35 * R**2 / 4 + 9 * R + 3) / 3),
    **{f"arc{n}": (lambda n=n: kj.ArcCosine(n), arc_cosine(n)) for n in range(3)},
    "weighted": (lambda: kj.WeightedSum([kj.Cosine(SCALES), kj.RBF()], [0.3, 0]), 0.3 * WAVE),
    "rbf_by_closure": (lambda: (kj.Linear() / 1.7**2).exp().normalize(), np.exp(-(R**2) / 2)),
}


@pytest.mark.parametrize("name", CASES)
def test_values(name, dtype):
    build, expected = CASES[name]
    close(build()(X, Y), expected, 1e-11 if dtype == "float64" else 1e-5)


def test_kernels_on_counts_and_codes():
    rng = np.random.default_rng(0)
    counts = rng.poisson(0.7, (15, 30)) * (np.arange(15) > 1)[:, None]
    close(kj.ChiSquared(0.3)(counts), pairwise.chi2_kernel(counts * 1.0, gamma=0.3))
    close(kj.Tanimoto()(counts > 0), 1 - cdist(counts > 0, counts > 0, "jaccard"))
    close(kj.Categorical(7.0)(counts), np.exp(-30 * cdist(counts, counts, "hamming") / 7))
    for k in (kj.ChiSquared(0.3), kj.Tanimoto(), kj.Categorical(7.0)):
        kj.testing.check_kernel(k, counts[:, :3])
    with pytest.raises(ValueError, match="X holds -1, but the inputs of ChiSquared"):
        kj.ChiSquared()([1, -1])
    assert np.isnan(jax.jit(lambda x: kj.ChiSquared().pair(x, 1.0))(-1.0))


def test_matern_of_any_order_is_the_bessel_form(dtype):
    r = np.geomspace(1e-5, 12, 60)
    for nu in (0.1, 0.5, 1.0, 1.3, 2.0, 7.7, 30.0):
        close(
            kj.GeneralMatern(1.7, nu)([0], 1.7 * r)[0],
            bessel(nu, r),
            2e-6 if dtype == "float32" else 1e-12,
        )
    close(kj.GeneralMatern(1.7, 1e7)([0], 1.7 * r)[0], np.exp(-(r**2) / 2), 1e-5)


def test_derivatives_in_the_order_and_at_zero_distance():
    slope = jax.grad(lambda nu: kj.GeneralMatern(1.0, nu).pair(0, 0.8))(1.3)
    close(slope, differences(lambda nu: bessel(nu[0], 0.8), [1.3])[0], 1e-8)
    bend = lambda k: jax.hessian(lambda x: k.pair(x, 0.0))(0.0)
    close(bend(kj.GeneralMatern(2.0, 1.05)), -1.05 / 0.05 / 4)
    close(bend(kj.Wendland(2.0, 1)), -12 / 4)  # (1 - r)^3 (3 r + 1) = 1 - 6 r^2 + ...
    close(bend(kj.Wendland(2.0, 2)), -14 / 4)


@pytest.mark.parametrize("name", ["powered", "matern", "mixture", "changes", "weighted"])
def test_fourier_features_estimate_the_kernel(name):
    build, expected = CASES[name]
    phi = kj.fourier_features(build(), 40_000, input_dim=3, key=KEY)
    close(phi(X) @ phi(Y).T, expected, 0.03)


def test_a_spectral_mixture_starts_at_the_frequencies_in_the_data():
    Z = np.random.default_rng(0).uniform(0, 30, (400, 1))
    y = (
        3 * np.sin(2 * np.pi * 0.21 * Z[:, 0])
        + np.cos(2 * np.pi * 1.3 * Z[:, 0])
        + 0.3 * normal(400)
    )
    theta = kj.unconstrain(kj.SpectralMixture.from_data(Z, y, 2))[0]
    close([v[0] for name, v in theta.items() if "frequency" in name], [0.21, 1.3], 0.005)
    close([np.exp(v) for name, v in theta.items() if name.endswith(".scale")], [4.5, 0.5], 0.1)


@pytest.mark.float32
@pytest.mark.parametrize("activation", ["relu", "erf"])
def test_analytic_kernels_are_the_limits_of_a_wide_network(activation):
    w, b, sizes = 1.7, 0.3, [(3, 1500), (1500, 1500), (1500, 1)]
    bend = {"relu": jax.nn.relu, "erf": jax.scipy.special.erf}[activation]
    layers = [[normal(*s, seed=i), normal(s[1], seed=9 + i)] for i, s in enumerate(sizes)]

    def last_hidden(layers, h):
        for W, c in layers[:-1]:
            h = bend((w / len(W)) ** 0.5 * h @ W + b**0.5 * c)
        return h

    def network(layers, x):
        return (w / 1500) ** 0.5 * last_hidden(layers, x) @ layers[-1][0] + b**0.5 * layers[-1][1]

    H, options = last_hidden(layers, X[:5]), (2, activation, w, b)
    close(w * H @ H.T / 1500 + b, kj.NNGP(*options)(X[:5]), 0.1)
    close(kj.EmpiricalNTK(network, layers)(X[:5]), kj.NTK(*options)(X[:5]), 0.1)


def test_the_relu_tangent_kernel_keeps_its_digits_at_nearby_points():
    near = X.astype("float32"), (X + 1e-4 * normal(12, 3, seed=2)).astype("float32")
    expected = kj.NTK(depth=4)(*near)
    with jax.enable_x64(False):
        close(kj.NTK(depth=4)(*near), expected, 2e-6)


def test_what_a_network_closes_over_is_not_a_parameter():
    class Line(kj.Module):
        slope: jax.Array
        activation: object

        def __call__(self, x):
            return self.activation(self.slope * x)

    gain = jnp.array([3.0])
    close(kj.EmpiricalNTK(Line(0.5, lambda h: gain * h)).pair(2, 5), 90.0)


def test_the_fisher_kernel_of_a_gaussian():
    def log_density(p, x):
        return jnp.sum(-((x - p["mean"]) ** 2) / (2 * p["sd"] ** 2) - jnp.log(p["sd"]))

    sample = 0.5 + 2 * special.ndtri((np.arange(20_000) + 0.5) / 20_000)
    u, v = (X[:, 0] - 0.5) / 2, (Y[:, 0] - 0.5) / 2
    k = kj.Fisher(log_density, {"mean": 0.5, "sd": 2.0}, sample)
    close(k(X[:, 0], Y[:, 0]), np.outer(u, v) + np.outer(u**2 - 1, v**2 - 1) / 2, 2e-3)


def test_coregionalised_outputs_are_a_kronecker_product_and_share_what_they_learn():
    k, x = kj.ICM(kj.RBF(1.7), n_outputs=2), np.linspace(0, 10, 40)
    inputs, _ = kj.stack_outputs((X, X[:, 0]), (X, X[:, 1]))
    close(k(inputs), np.kron(k.covariances[0], np.exp(-(cdist(X, X) ** 2) / 2 / 1.7**2)))
    noise = 0.05 * normal(40)
    data = kj.stack_outputs((x, np.sin(x) + noise), (x[:12], -2 * np.sin(x[:12]) + noise[-12:]))
    data = data[0], 1e5 * data[1]  # far from the kernel's own scale
    post = kj.tune(kj.GP(k, mean=kj.fixed(0.0)), *data).params.condition(*data)
    close(post.predict((x, np.ones(40))) / 1e5, -2 * np.sin(x), 0.1)
    with pytest.raises(ValueError, match=r"X holds 2, but .* output numbers, from 0 to 1"):
        post.predict(([0.0], [2]))
    with pytest.raises(ValueError, match="2 kernels but X has 3 parts"):
        k(X)


def test_the_derivative_kernel_is_the_derivative_of_the_kernel():
    base = 0.7 * kj.Matern(SCALES).warp(jnp.sinh) + kj.Polynomial(2)
    inputs, _ = kj.stack_gradients(X[:2], X[:2, 0], X[:2])
    K = np.asarray(kj.Derivative(base)(inputs)).reshape(4, 2, 4, 2)
    lifted = lambda f, i: (
        lambda *a: jnp.vstack([f(*a)[None], jax.jacfwd(f, i)(*a).T.reshape(3, -1)])
    )
    block = jax.jit(
        lifted(lambda x, y: lifted(lambda x, y: base.pair(x, y)[None], 1)(x, y)[:, 0], 0)
    )
    close(K[:, 0, :, 1], block(X[0], X[1]))
    close(K[:, 1, :, 1], block(X[1], X[1]))
    kj.testing.check_kernel(kj.Derivative(kj.Matern(SCALES)), inputs)
    with pytest.raises(ValueError, match="has a kink"):
        kj.Derivative(kj.RBF() + kj.Laplacian())


@pytest.mark.parametrize(("mean", "slope"), [(500.0, 0), (lambda x: 500 + 3 * x[0], 3)])
def test_a_gp_differentiates_its_mean(mean, slope):
    x, new = np.linspace(0, 5, 6), np.array([0.4, 3.3, 99])
    data = kj.stack_gradients(x, 500 + slope * x + np.sin(x), slope + np.cos(x))
    post = kj.GP(kj.Derivative(kj.RBF(1.5)), 1e-6, mean).condition(*data)
    close(post.predict(kj.encode_derivatives(new, 0)) - slope, np.cos(new) * (new < 5), 1e-3)


def test_the_mean_is_differentiated_within_a_tuple_of_inputs():
    k, X = kj.ICM(kj.Derivative(kj.RBF()), 1), (kj.encode_derivatives([0.0]), [0])
    post = kj.GP(k, mean=500.0).condition(X, [500.0])
    assert post.predict((kj.encode_derivatives([9.0], 0), [0])) == 0


@pytest.mark.parametrize("machine", [kj.KernelRidge, kj.SVC, kj.SVR])
def test_multiple_kernel_learning_is_sparse_and_optimal(machine):
    Z = normal(80, 4)
    y = np.sin(2 * Z[:, 0]) + 0.7 * Z[:, 2]
    y, parts = y > 0 if machine is kj.SVC else y, [kj.RBF(0.8).select(i) for i in range(4)]
    result = kj.learn_kernel_weights(machine(kj.WeightedSum(parts), 1.3), Z, y)
    weights, a = result.params.kernel.weights, result.params.fit(Z, y).weights
    assert math.isclose(weights.sum(), 1)
    assert weights[1] == 0
    assert weights[::2].min() > 0.2 > weights[3]
    # At the optimum, the kernels in use tie for the largest gain.
    gains = np.array([a @ np.exp(-((z - z[:, None]) ** 2) / 1.28) @ a for z in Z.T])
    np.testing.assert_allclose(gains[weights > 0], gains.max(), rtol=0.05)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: kj.Matern(nu=0), "nu must be a positive number"),
        (lambda: kj.ChangePoints([kj.RBF()] * 2, [0, 1]), "2 kernels need 1 locations"),
        (lambda: kj.SpectralMixture([1], [1, 2], [1]), "one entry for each component"),
        (lambda: kj.Gibbs(lambda x: x[:2])(X), "gave 2 entries but X has 3 features"),
        (lambda: kj.NTK(activation="tanh"), "activation must be"),
        (lambda: kj.Fisher(lambda p, x: p * x, 1.0)(X), "must be a scalar for each point"),
        (lambda: kj.encode_derivatives(X, 3), "feature must be from 0 to 2"),
        (lambda: kj.WeightedSum([kj.RBF()], [1, 2]), "there are 1 kernels"),
        (lambda: kj.KernelRidge(kj.Derivative(kj.RBF()), solver=kj.Falkon(9)), "fit_intercept=F"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
