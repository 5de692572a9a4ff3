"""The kernel product, against KeOps: float32."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from pykeops.torch import LazyTensor
from scipy.spatial.distance import cdist

import kerneljax as kj
from benchmarks.timing import fact, header, row, scratch_bytes, seconds


def rbf(r2, exp):
    return exp(-0.5 * r2)


def matern(r2, exp):
    s = (5 * r2).sqrt() if isinstance(r2, LazyTensor) else np.sqrt(5 * r2)
    return (1 + s + (5 / 3) * r2) * exp(-s)


KERNELS = {
    "RBF": (kj.RBF(0.8), rbf),
    "Matern 5/2": (kj.Matern(0.8), matern),
    "RBF + Matern 5/2": (kj.RBF(0.8) + kj.Matern(0.8), lambda *a: rbf(*a) + matern(*a)),
}
CASES = [
    *(("RBF", 32768, d) for d in (3, 10, 64)),
    *((name, 30011, d) for name in list(KERNELS)[1:] for d in (3, 10, 64)),
]


def with_keops(formula, X, Y, v):
    X, Y, v = torch.tensor(X / np.float32(0.8)), torch.tensor(Y / np.float32(0.8)), torch.tensor(v)

    def product(n):
        r2 = LazyTensor(X[:n, None]).sqdist(LazyTensor(Y[None]))
        return (formula(r2, LazyTensor.exp) @ v[:, None]).numpy().ravel()

    product(64)  # compiles
    return seconds(product, len(X), warm=False)


header("`k.matvec`, float32")
for name, n, d in CASES:
    rng = np.random.default_rng(0)
    X, Y = (rng.normal(size=(2, n, d)) / d**0.5).astype(np.float32)
    v = rng.normal(size=n).astype(np.float32)
    kernel, formula = KERNELS[name]
    exact = formula(cdist(X[:64], Y, "sqeuclidean") / 0.8**2, np.exp) @ v
    runs = seconds(kernel.matvec, *map(jnp.asarray, (X, Y, v))), with_keops(formula, X, Y, v)
    errors = [np.linalg.norm(result[:64] - exact) / np.linalg.norm(exact) for _, result in runs]
    note = f"error {errors[0]:.0e} (KeOps {errors[1]:.0e})"
    row(f"{name}, n = {n:,}, d = {d}", runs[0][0], {"KeOps": runs[1][0]}, 8, note)

for d in (3, 10, 64):
    X, v = jnp.zeros((200_000, d)), jnp.zeros(200_000)
    gradient = jax.value_and_grad(lambda k, X, Y, v: jnp.sum(k.matvec(X, Y, v) ** 2), (0, 1, 2, 3))
    megabytes = scratch_bytes(gradient, KERNELS["RBF + Matern 5/2"][0], X, X, v) / 1e6
    fact(f"scratch with all gradients, n = 200,000, d = {d}", f"{megabytes:.0f} MB", "200 MB")
