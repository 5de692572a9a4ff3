"""NUTS over a GP's hyperparameters, with NumPyro. A dozen points leave them far from certain.

Writes nuts.png.
"""

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
from numpyro.distributions import LogNormal
from numpyro.infer import MCMC, NUTS

import kerneljax as kj

# A sampler visits matrices that are too ill-conditioned for float32.
jax.config.update("jax_enable_x64", True)

rng = np.random.default_rng(1)
x, new = rng.uniform(0, 6, 12), np.linspace(-1, 7, 200)
y = np.sin(1.5 * x) + 0.25 * rng.normal(size=12)


def gp(variance, lengthscale, noise):
    return kj.GP(variance * kj.RBF(lengthscale), noise)


def model():
    variance = numpyro.sample("variance", LogNormal(0.0, 1.0))
    lengthscale = numpyro.sample("lengthscale", LogNormal(0.0, 1.0))
    noise = numpyro.sample("noise", LogNormal(-2.0, 1.5))
    numpyro.factor("y", gp(variance, lengthscale, noise).log_marginal_likelihood(x, y))


mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=600, progress_bar=False)
mcmc.run(jax.random.key(0))
mcmc.print_summary()
draws = mcmc.get_samples()


def predict(draw):
    return gp(**draw).condition(x, y).mean_and_variance(new)


means, variances = jax.lax.map(predict, draws)
mean, deviation = means.mean(axis=0), np.sqrt(variances.mean(axis=0) + means.var(axis=0))

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
left.scatter(draws["lengthscale"], draws["noise"], s=8, alpha=0.5)
left.set(yscale="log", xlabel="lengthscale", ylabel="noise variance")
left.set(title="Posterior draws of the hyperparameters")
right.fill_between(new, mean - 2 * deviation, mean + 2 * deviation, alpha=0.2, label="2 deviations")
right.plot(new, means[::20].T, color="C0", linewidth=0.5, alpha=0.4)[0].set_label("one draw's mean")
right.plot(new, mean, color="C1", linewidth=2, label="mean")
right.plot(new, np.sin(1.5 * new), "k--", label="truth")
right.plot(x, y, "ko")
right.set(title="Predictions, averaged over the draws", xlabel="x", ylim=(-2.4, 2.1))
right.legend(loc="lower center", ncols=2)
figure.savefig("nuts.png", dpi=120)
print("wrote nuts.png")
