"""Learn features that predict a target but not a nuisance variable. Writes independence.png."""

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import kerneljax as kj

rng = np.random.default_rng(0)
target, nuisance = rng.uniform(-1, 1, size=(2, 800))
X = np.tanh(np.c_[target, nuisance, target * nuisance] @ rng.normal(size=(3, 6)) / 2)
train, test = slice(400), slice(400, None)


def represent(encoder, X):
    # Standardised, since shrinking the features would lower HSIC without removing anything.
    Z = jax.vmap(encoder)(X)
    return (Z - Z.mean(0)) / Z.std(0)


def loss(params, penalty):
    Z = represent(params["encoder"], X[train])
    error = jnp.mean((Z @ params["head"] - target[train]) ** 2)
    return error + penalty * kj.hsic(kj.RBF(1.0), kj.RBF(0.5), Z, nuisance[train], "biased")


start = {"encoder": eqx.nn.MLP(6, 2, 16, 1, jnp.tanh, key=jax.random.key(0)), "head": jnp.zeros(2)}
figure, panels = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for axes, penalty in zip(panels, (0.0, 1.0), strict=True):
    params = kj.minimize(loss, start, penalty, tol=1e-4).params
    Z = represent(params["encoder"], X[test])
    pvalue = kj.hsic_test(kj.RBF(1.0), kj.RBF(0.5), Z, nuisance[test], key=jax.random.key(1)).pvalue
    explained = 1 - np.var(Z @ params["head"] - target[test]) / np.var(target[test])
    dots = axes.scatter(*Z.T, c=nuisance[test], s=12, cmap="coolwarm")
    axes.set(title=f"penalty {penalty:g}: $R^2$ = {explained:.2f}, independence p = {pvalue:.3f}")
figure.colorbar(dots, label="nuisance variable")
figure.suptitle("Held-out features")
figure.savefig("independence.png", dpi=120)
print("wrote independence.png")
