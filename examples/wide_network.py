"""Gradient descent on a wide network learns what ridge on its neural tangent kernel predicts.

Writes wide_network.png.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import kerneljax as kj

WEIGHT, BIAS = 2.0, 1.0
x, grid = np.linspace(-2, 2, 7)[:, None], np.linspace(-3, 3, 200)[:, None]
y = np.sin(2 * x[:, 0])


def network(params, x):
    (W, b), (V, c) = params
    hidden = jax.nn.relu(WEIGHT**0.5 * x @ W + BIAS**0.5 * b)
    return (WEIGHT / len(V)) ** 0.5 * hidden @ V + BIAS**0.5 * c


@jax.jit
def learned(start):
    """The change in the network that gradient descent makes, if that change is to fit the data."""
    change = lambda params, x: network(params, x) - network(start, x)
    gradient = jax.grad(lambda params: jnp.sum((change(params, x) - y) ** 2) / 2)
    step = lambda _, params: jax.tree.map(lambda p, g: p - 0.04 * g, params, gradient(params))
    return change(jax.lax.fori_loop(0, 3000, step, start), grid)


ntk = kj.NTK(depth=1, weight_variance=WEIGHT, bias_variance=BIAS)
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
for width in (8, 2048):
    W, b, V = np.random.default_rng(0).normal(size=(3, width))
    start = (W[None], b), (V, 0.0)
    left.plot(grid, kj.EmpiricalNTK(network, start)(grid, [1.0]), label=f"width {width}")
    right.plot(grid, learned(start))
left.plot(grid, ntk(grid, [1.0]), "k--", label="infinite width")
right.plot(grid, kj.KernelRidge(ntk, 1e-3, fit_intercept=False).fit(x, y)(grid), "k--", x, y, "ko")
left.set(xlabel="x", title="the tangent kernel k(x, 1)")
right.set(xlabel="x", title="the trained network, and ridge")
left.legend()
figure.savefig("wide_network.png", dpi=120)
print("wrote wide_network.png")
