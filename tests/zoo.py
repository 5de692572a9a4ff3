"""One of each kernel and model, at parameters that are not 1. The shared suites run them all."""

import equinox as eqx
import jax
import jax.numpy as jnp

import kerneljax as kj


class Gibbs(kj.Kernel):
    rate: jax.Array = kj.positive()

    def pair(self, x, y):
        a, b = (1 + self.rate * p**2 for p in (x, y))
        total = a**2 + b**2
        return jnp.prod(jnp.sqrt(2 * a * b / total) * jnp.exp(-((x - y) ** 2) / total))


def mlp():
    return eqx.nn.MLP(2, 2, 2, 1, activation=jnp.tanh, key=jax.random.key(0))


# Each is a function, so that it is built in the precision of the test. They take 2 features.
KERNELS = {
    "rbf": lambda: kj.RBF([0.7, 1.9]),
    "matern12": lambda: kj.Matern(1.3, nu=0.5),
    "matern32": lambda: kj.Matern([0.7, 1.9], nu=1.5),
    "matern52": lambda: kj.Matern(1.3, nu=2.5),
    "laplacian": lambda: kj.Laplacian([0.7, 1.9]),
    "rational": lambda: kj.RationalQuadratic(1.3, alpha=0.6),
    "periodic": lambda: kj.Periodic(1.3, period=[1.7, 2.9]),
    "linear": lambda: 0.4 * kj.Linear() + 0.3,
    "polynomial": lambda: kj.Polynomial(3, offset=0.6),
    "sum": lambda: kj.Sum(a=0.3 * kj.RBF(0.6), b=kj.Matern(1.4, nu=1.5) * kj.RBF(2.2)),
    "power_exp": lambda: (kj.RBF(1.4) ** 2).exp(),
    "normalize": lambda: kj.Polynomial(2, offset=0.6).normalize(),
    "modulate_select": lambda: kj.RBF(0.8).select([1]).modulate(lambda x: jnp.cos(x[0])),
    "warp": lambda: kj.RBF(0.4).warp(mlp()),
    "multiscale": lambda: kj.MultiscaleRBF(1.3, n_scales=7),
    "multiquadric": lambda: kj.InverseMultiquadric([0.7, 1.9]),
    "energy": kj.Energy,
    "stein": lambda: kj.Stein(kj.RBF([0.7, 1.9]), score=lambda x: -(x**3)),
    "any_order": lambda: kj.GeneralMatern(1.3, nu=2.7),
    "radial": lambda: kj.PoweredExponential(1.3, 1.6) + kj.Wendland([2.7, 3.9], order=2),
    "waves": lambda: kj.SpectralMixture([0.6], [[0.2, -0.3]], [1.3]) * kj.Gibbs(jnp.cosh),
    "changes": lambda: kj.ChangePoints([kj.CosineSimilarity(), kj.Tanimoto()], 0.2, 0.6),
    "networks": lambda: kj.WeightedSum([kj.NTK(2), kj.NNGP(2, "erf"), kj.ArcCosine(2)]),
    "gradients": lambda: kj.Fisher(lambda p, x: -jnp.cosh(p @ x), [0.3, 0.6], [[1, 2], [3, 0]]),
    "pair_only": lambda: Gibbs(0.3),
    "custom": lambda: kj.Custom(lambda p, x, y: jnp.exp(p * x @ y), 0.3),
}


def _posterior(k, X, y, mask):
    post = kj.GP(k, 0.3, mean=0.4).condition(X, y, mask=mask)
    mean, variance = post.mean_and_variance(jnp.array([[0.1, 0.2], [1.0, -0.5]]))
    return mean.sum() + 3 * variance.sum()


def _ridge(k, X, y, mask):
    f = kj.KernelRidge(k, 0.3).fit(X, y, mask=mask, sample_weight=1 + jnp.sin(y) ** 2)
    return f(jnp.array([[0.1, 0.2]])).sum() + f.rkhs_norm()


def _draw(k, X, y, mask):
    post = kj.GP(k, 0.3).condition(X, y, mask=mask)
    root = post.sample(jnp.array([[0.1, 0.2], [1.0, -0.5]]), 2, key=jax.random.key(0))
    return root.sum()


def _laplace(k, X, y, mask):
    gp = kj.LaplaceGP(k, mean=0.4, classes=(0, 1, 2))
    return gp.loss(X, 1 * (y > 1.2) + (y > 2.2), mask=mask)


def _at_new_points(fitted):
    return jnp.sin(fitted(jnp.array([[0.1, 0.2], [1.0, -0.5]]))).sum()


def _discriminants(k, X, y, mask):
    f = kj.KernelFisher(k, 0.3).fit(X, 1 * (y > 1.7) + (y > 2.4), mask=mask, classes=(0, 1, 2))
    return _at_new_points(f) + _at_new_points(f.transform)


# Scalars of (kernel, X, y, mask).
MODELS = {
    "likelihood": lambda k, X, y, mask: kj.GP(k, 0.3, mean=0.4).loss(X, y, mask=mask),
    "leave_one_out": lambda k, X, y, mask: kj.GP(k, 0.3).leave_one_out_loss(X, y, mask=mask),
    "posterior": _posterior,
    "draw": _draw,
    "laplace": _laplace,
    "ridge": _ridge,
    "ridge_loss": lambda k, X, y, mask: kj.KernelRidge(k, 0.3).loss(X, y, mask=mask),
    "mmd": lambda k, X, y, mask: kj.mmd2(k, X, 0.5 * X + y[:, None], mask_x=mask, mask_y=mask),
    "mmd_power": lambda k, X, y, mask: kj.mmd_power(k, X, X + y[:, None], mask_x=mask, mask_y=mask),
    "hsic": lambda k, X, y, mask: kj.hsic(k, kj.RBF(0.6), X, y, mask=mask),
    "pca": lambda k, X, y, mask: _at_new_points(kj.KernelPCA(k).fit(X, mask=mask)),
    "ksd": lambda k, X, y, mask: kj.ksd(k, lambda x: 1 - x, X + y[:, None], mask=mask),
}
# Their random numbers depend on the dtype.
RANDOM = {"draw"}
# Like MODELS, but they share most of their code with PCA and get a shorter suite.
COMPONENTS = {
    "fisher": _discriminants,
    "cca": lambda k, X, y, mask: _at_new_points(kj.KernelCCA(k, k).fit(X, y, mask=mask).x),
    "kmeans": lambda k, X, y, mask: _at_new_points(kj.KernelKMeans(k).fit(X, mask=mask)),
    "eigenmaps": lambda k, X, y, mask: _at_new_points(kj.LaplacianEigenmaps(k).fit(X, mask=mask)),
    "diffusion": lambda k, X, y, mask: _at_new_points(kj.DiffusionMap(k).fit(X, mask=mask)),
    "ica": lambda k, X, y, mask: _at_new_points(kj.KernelICA(k).fit(X, mask=mask)),
}
