"""MMD and HSIC losses with their gradients, against the forms that people write by hand."""

import jax
import jax.numpy as jnp
import numpy as np

import kerneljax as kj
from benchmarks.timing import fact, header, row, scratch_bytes, seconds

GAMMAS = (0.125, 0.25, 0.5, 1.0, 2.0)


def squared_distances(A, B):
    return jnp.maximum(jnp.sum(A**2, 1)[:, None] + jnp.sum(B**2, 1) - 2 * A @ B.T, 0)


def mmd_by_hand(X, Y):
    def mean(A, B):
        r2 = squared_distances(A, B)
        return sum(jnp.exp(-gamma * r2) for gamma in GAMMAS).mean()

    return mean(X, X) + mean(Y, Y) - 2 * mean(X, Y)


def hsic_by_hand(X, Y):
    K, L = (jnp.exp(-0.5 * squared_distances(Z, Z)) for Z in (X, Y))
    return jnp.mean((K - K.mean(0) - K.mean(1, keepdims=True) + K.mean()) * L)


def samples(n, d):
    X, Y = np.random.default_rng(0).normal(size=(2, n, d)) / d**0.5
    return jnp.asarray(X), jnp.asarray(0.6 * X + Y + 0.3 / d**0.5)


def compare(work, losses, by_hand, data, target):
    timed = lambda loss: seconds(jax.jit(jax.value_and_grad(loss)), *data, budget=0.4)
    peer, (_, expected) = timed(by_hand)
    for name, loss in losses.items():
        time, (_, gradient) = timed(loss)
        gap = np.abs(gradient - expected).max() / np.abs(expected).max()
        row(f"{name}, {work}", time, {"by hand": peer}, target, f"gradients within {gap:.0e}")


five = sum(kj.RBF.from_gamma(gamma) for gamma in GAMMAS)
MMDS = {
    "sum of five `RBF`": lambda X, Y: kj.mmd2(five, X, Y, "biased"),
    "`MultiscaleRBF`": lambda X, Y: 5 * kj.mmd2(kj.MultiscaleRBF(1.0), X, Y, "biased"),
}
HSICS = {"HSIC": lambda X, Y: kj.hsic(kj.RBF(), kj.RBF(), X, Y, "biased")}

if __name__ == "__main__":
    header("Five-bandwidth MMD and HSIC, value and gradient in one sample, float32")
    for n, d in [(4096, 64), (3701, 50), *((n, d) for n in (64, 200, 512) for d in (2, 64, 784))]:
        compare(f"n = {n:,}, d = {d}", MMDS, mmd_by_hand, samples(n, d), 4 if n > 512 else 1)
    step = jax.value_and_grad(MMDS["sum of five `RBF`"])
    megabytes = scratch_bytes(step, *samples(100_000, 64)) / 1e6
    fact("MMD scratch, n = 100,000, d = 64", f"{megabytes:.0f} MB", "300 MB")
    for n, d in [(4096, 2), (4096, 10), (3701, 64)]:
        compare(f"n = {n:,}, d = {d}", HSICS, hsic_by_hand, samples(n, d), 3)
