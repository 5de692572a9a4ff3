"""The peers' side of `benchmarks.scale`."""

import gpytorch
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

from benchmarks.timing import seconds


def _torch_kernel(lengthscale):
    kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ard_num_dims=8)).double()
    kernel.base_kernel.lengthscale, kernel.outputscale = lengthscale, 1.5
    return kernel


def _torch_noise(variance):
    likelihood = gpytorch.likelihoods.GaussianLikelihood().double()
    likelihood.noise = variance
    return likelihood


class _Exact(gpytorch.models.ExactGP):
    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(0 * x[:, 0], self.kernel(x))


def _gpjax_model(lengthscale):
    import gpjax

    kernel = gpjax.kernels.RBF(lengthscale=jnp.full(8, lengthscale), variance=1.5)
    prior = gpjax.gps.Prior(mean_function=gpjax.mean_functions.Zero(), kernel=kernel)
    return prior * gpjax.likelihoods.Gaussian(obs_stddev=0.1**0.5)


def collapsed(X, y, lengthscale):
    """Each peer's time and bound."""
    import equinox as eqx
    import gpjax
    import paramax

    q = gpjax.variational_families.CollapsedVariationalGaussian(_gpjax_model(lengthscale), X[:512])
    bound = lambda q, data: gpjax.objectives.collapsed_elbo(paramax.unwrap(q), data)
    step, data = eqx.filter_jit(eqx.filter_value_and_grad(bound)), gpjax.Dataset(X, y[:, None])
    time, (value, _) = seconds(step, q, data, budget=0.5)

    X, y = torch.tensor(np.asarray(X)), torch.tensor(np.asarray(y))
    model = _Exact(X, y, _torch_noise(0.1))
    model.kernel = gpytorch.kernels.InducingPointKernel(
        _torch_kernel(lengthscale), X[:512].clone(), model.likelihood
    )
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)

    def torch_step():
        model.zero_grad()
        value = likelihood(model(X), y) * len(y)
        value.backward()
        return value.item()

    return {"GPJax": (time, float(value)), "GPyTorch": seconds(torch_step, budget=0.5)}


def exact(X, y, new, lengthscale, noise):
    """GPyTorch's CG at its defaults: the predictions and the weights."""
    model = _Exact(torch.tensor(X), torch.tensor(y), _torch_noise(noise).float())
    model.kernel = gpytorch.kernels.MaternKernel(1.5)
    model.kernel.lengthscale = lengthscale
    with torch.no_grad(), gpytorch.settings.skip_posterior_variances():
        mean = model.eval()(torch.tensor(new)).mean.numpy()
        return mean, model.prediction_strategy.mean_cache.numpy()


def ridge(X, y, new):
    features = Nystroem(gamma=0.15, n_components=4000, random_state=0)
    return make_pipeline(features, Ridge(alpha=0.003)).fit(X, y).predict(new)


def variational(X, y):
    """Each peer's time for an epoch of Adam over the batches, and its first loss."""
    import equinox as eqx
    import gpjax
    import paramax

    q = gpjax.variational_families.WhitenedVariationalGaussian(_gpjax_model(2.0), X[0])
    (theta, rest), adam = eqx.partition(q, eqx.is_inexact_array), optax.adam(0.01)

    def step(state, batch):
        data = gpjax.Dataset(batch[0], batch[1][:, None], n_total=y.size)
        loss = lambda theta: -gpjax.objectives.elbo(paramax.unwrap(eqx.combine(theta, rest)), data)
        value, gradient = jax.value_and_grad(loss)(state[0])
        updates, moments = adam.update(gradient, state[1])
        return (optax.apply_updates(state[0], updates), moments), value

    epoch = jax.jit(lambda theta: jax.lax.scan(step, (theta, adam.init(theta)), (X, y)))
    time, (_, losses) = seconds(epoch, theta, budget=0.5)

    X, y = torch.tensor(np.asarray(X)), torch.tensor(np.asarray(y))

    class Model(gpytorch.models.ApproximateGP):
        def __init__(self):
            q = gpytorch.variational.CholeskyVariationalDistribution(1024, mean_init_std=0)
            super().__init__(gpytorch.variational.VariationalStrategy(self, X[0].clone(), q))
            self.kernel = _torch_kernel(2.0)

        forward = _Exact.forward

    bound = gpytorch.mlls.VariationalELBO(_torch_noise(0.1), Model().double(), y.numel())
    optimizer, history = torch.optim.Adam(bound.parameters(), 0.01), []

    def torch_epoch():
        for inputs, targets in zip(X, y, strict=True):
            optimizer.zero_grad()
            loss = -bound(bound.model(inputs), targets)
            loss.backward()
            optimizer.step()
            history.append(loss.item() * y.numel())
        return history[0]

    return {"GPJax": (time, float(losses[0])), "GPyTorch": seconds(torch_epoch, budget=0.5)}
