"""A network inside a kernel learns a jump that a stationary kernel can only ring around.

Writes deep_kernel.png.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import kerneljax as kj

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)
x, grid = rng.uniform(-2, 2, 80), np.linspace(-2, 2, 400)
y = np.sign(x) + 0.3 * np.sin(2 * x) + rng.normal(0, 0.05, 80)


def train(loss, params):
    return kj.minimize(loss, params, tol=1e-2).params


# With Equinox, the network is part of the kernel, and its weights train with the rest.
network = eqx.nn.MLP(1, 2, 8, 1, activation=jnp.tanh, key=jax.random.key(0))
as_module = train(lambda gp: gp.loss(x, y), kj.GP(1.0 * kj.RBF().warp(network)))


# With Flax and its like, the parameters are apart, and the warp closes over them.
def apply(weights, x):
    return jnp.tanh(x * weights["slopes"] + weights["shifts"]) @ weights["mixing"]


def with_closure(params):
    gp, weights = params
    return gp.replace(kernel=gp.kernel.warp(lambda x: apply(weights, x)))


weights = {"slopes": rng.normal(size=8), "shifts": rng.normal(size=8), "mixing": np.eye(8, 2)}
params = train(lambda params: with_closure(params).loss(x, y), (kj.GP(1.0 * kj.RBF()), weights))

models = {
    "RBF": train(lambda gp: gp.loss(x, y), kj.GP(1.0 * kj.RBF())),
    "warped by a module": as_module,
    "warped by a closure": with_closure(params),
}
figure, panels = plt.subplots(1, 3, figsize=(11, 3.6), sharey=True, layout="constrained")
for axes, (name, gp) in zip(panels, models.items(), strict=True):
    kj.plot.posterior(gp.condition(x, y), grid, data=(x, y), include_noise=True, ax=axes)
    axes.set(title=f"{name}\nlog marginal likelihood {-gp.loss(x, y):.0f}", xlabel="x")
figure.savefig("deep_kernel.png", dpi=120)
print("wrote deep_kernel.png")
