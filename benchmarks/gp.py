"""The marginal likelihood and its gradient in the hyperparameters: float64, d = 8.

Arguments pick cases by their position.
"""

import sys

import equinox as eqx
import gpytorch
import jax
import jax.numpy as jnp
import numpy as np
import tinygp
import torch

import kerneljax as kj
from benchmarks.timing import header, row, scratch_bytes, seconds

D, LENGTHSCALE, VARIANCE, NOISE = 8, 2.0, 1.5, 0.1
PARTS = {"RBF": ["rbf"], "Matern 5/2": ["matern"], "RBF + Matern 5/2": ["rbf", "matern"]}
CASES = [
    *(("RBF", n) for n in (256, 1024, 4096)),
    *((name, n) for name in list(PARTS)[1:] for n in (263, 1109, 4211)),
]


def ours(parts):
    kinds = {"rbf": kj.RBF, "matern": kj.Matern}
    gp = kj.GP(sum(VARIANCE * kinds[part]([LENGTHSCALE] * D) for part in parts), NOISE)
    return jax.value_and_grad(kj.GP.log_marginal_likelihood), gp


def with_tinygp(parts, X, y):
    kinds = {"rbf": tinygp.kernels.ExpSquared, "matern": tinygp.kernels.Matern52}

    def likelihood(p, X, y):
        terms = [
            v
            * tinygp.transforms.Linear(1 / scale, kinds[part](distance=tinygp.kernels.L2Distance()))
            for part, (v, scale) in zip(parts, p[0], strict=True)
        ]
        return tinygp.GaussianProcess(sum(terms[1:], terms[0]), X, diag=p[1]).log_probability(y)

    p = [(VARIANCE, jnp.full(D, LENGTHSCALE)) for _ in parts], NOISE
    return seconds(jax.jit(jax.value_and_grad(likelihood)), p, X, y)


def with_gpjax(parts, X, y):
    import gpjax
    import paramax

    kinds = {"rbf": gpjax.kernels.RBF, "matern": gpjax.kernels.Matern52}
    terms = [kinds[part](lengthscale=jnp.full(D, LENGTHSCALE), variance=VARIANCE) for part in parts]
    prior = gpjax.gps.Prior(
        mean_function=gpjax.mean_functions.Zero(), kernel=sum(terms[1:], terms[0]), jitter=0.0
    )
    model = prior * gpjax.likelihoods.Gaussian(obs_stddev=NOISE**0.5)
    step = eqx.filter_value_and_grad(
        lambda m, d: gpjax.objectives.conjugate_mll(paramax.unwrap(m), d)
    )
    return seconds(eqx.filter_jit(step), model, gpjax.Dataset(X, y[:, None]))


def with_gpytorch(parts, X, y, device="cpu"):
    X, y = (torch.tensor(np.asarray(array), device=device) for array in (X, y))
    kinds = {"rbf": gpytorch.kernels.RBFKernel, "matern": gpytorch.kernels.MaternKernel}
    terms = [gpytorch.kernels.ScaleKernel(kinds[p](ard_num_dims=D)).double() for p in parts]
    for term in terms:
        term.base_kernel.lengthscale, term.outputscale = LENGTHSCALE, VARIANCE

    class Model(gpytorch.models.ExactGP):
        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(torch.zeros_like(y), self.kernel(x))

    model = Model(X, y, gpytorch.likelihoods.GaussianLikelihood().double())
    model.kernel, model.likelihood.noise = sum(terms[1:], terms[0]), NOISE
    model = model.to(device, X.dtype)
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)

    def step():
        with gpytorch.settings.max_cholesky_size(10**9):
            model.zero_grad()
            value = likelihood(model(X), y) * len(y)
            value.backward()
            return (value.item(),)

    return seconds(step)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    header("Marginal likelihood and gradient, float64, d = 8, a lengthscale for each feature")
    for name, n in [CASES[int(i)] for i in sys.argv[1:]] or CASES:
        rng = np.random.default_rng(0)
        X = jnp.asarray(rng.normal(size=(n, D)))
        y = jnp.sin(X.sum(1)) + 0.3 * rng.normal(size=n)
        step, gp = ours(PARTS[name])
        time, (value, _) = seconds(jax.jit(step), gp, X, y)
        peers = {"tinygp": with_tinygp, "GPJax": with_gpjax, "GPyTorch": with_gpytorch}
        results = {peer: run(PARTS[name], X, y) for peer, run in peers.items()}
        gap = max(abs(result[0] / value - 1) for _, result in results.values())
        memory = scratch_bytes(step, gp, X, y) / (8 * n * n)
        target = 5 if n >= 4096 else 3 if n >= 1024 else 2
        times = {peer: t for peer, (t, _) in results.items()}
        row(f"{name}, n = {n:,}", time, times, target, f"values within {gap:.0e}; {memory:.1f} n²")
