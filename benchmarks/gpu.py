"""The GPU table. Name cases as arguments to run only those.

Each case has a process of its own, so that JAX and PyTorch take turns with the card's memory.
`--rehearse` checks the program itself, on the CPU at tiny sizes; its times mean nothing.
"""

import os
import subprocess
import sys
import traceback

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
REHEARSAL = "--rehearse" in sys.argv
if REHEARSAL:
    os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial.distance import cdist

import kerneljax as kj
from benchmarks.timing import duration, fact, header, once, row, seconds

rng = np.random.default_rng(0)
CARD = "cpu" if REHEARSAL else "cuda"


def size(n):
    return round(n**0.5) if REHEARSAL else n


def on_card(*arrays):
    import torch

    return [torch.tensor(np.asarray(array), device=CARD) for array in arrays]


def finished(function):
    """A PyTorch function that returns once the card is done."""
    import torch

    return lambda *args: (function(*args), torch.get_device_module(CARD).synchronize())[0]


def ceilings():
    n, length = size(8192), size(2**29)
    for dtype in ("float32", "float64"):
        with jax.enable_x64(dtype == "float64"):
            A = jax.random.normal(jax.random.key(0), (n, n)) / 1e3 + jnp.eye(n)
            product = seconds(lambda A: jnp.matmul(A, A, precision="highest"), A, budget=0.1)[0]
            fact(f"matrix product, {dtype}", f"{2 * n**3 / product / 1e12:.0f} Tflop/s", "")
    copy = seconds(jax.jit(jnp.negative), jnp.zeros(length), budget=0.1)[0]
    fact("memory, read and written", f"{8 * length / copy / 1e12:.1f} TB/s", "")


def matvec():
    import torch

    def keops(X, Y, v):
        from pykeops.torch import LazyTensor

        return ((-LazyTensor(X[:, None]).sqdist(LazyTensor(Y[None]))).exp() @ v[:, None])[:, 0]

    def chunked(X, Y, v):
        norms = -(Y * Y).sum(1)
        block = lambda A: torch.addmm(norms, A, Y.T, alpha=2).exp_() @ v * (-(A * A).sum(1)).exp()
        return torch.cat([block(A) for A in X.split(2048)])

    for n, d, target in [(size(1_000_000), 3, 2), (size(262_144), 64, 3), (size(300_007), 10, 2)]:
        X, Y = (rng.normal(size=(2, n, d)) / d**0.5).astype("float32")
        data = X, Y, rng.normal(size=n).astype("float32")
        exact = np.exp(-cdist(X[:16], Y, "sqeuclidean")) @ data[2]
        error = lambda r, e=exact: np.linalg.norm(r[:16].tolist() - e) / np.linalg.norm(e)
        ours, result = seconds(kj.RBF.from_gamma(1.0).matvec, *map(jnp.asarray, data), budget=0.2)
        peers = [("KeOps", keops, target), *[("PyTorch in chunks", chunked, 2)] * (d == 64)]
        work = f"Gaussian `matvec`, n = {n:,}, d = {d}"
        note = f"{n * n / ours:.2g} pairs/s; error {error(result):.0e}"
        for name, peer, aim in peers:
            try:
                theirs, other = seconds(finished(peer), *on_card(*data), budget=0.2)
            except Exception:  # KeOps needs a CUDA toolkit, and has no one class for its errors
                traceback.print_exc()
                fact(work, duration(ours), f"{name} did not run", note)
            else:
                row(work, ours, {name: theirs}, aim, f"{note} ({error(other):.0e})")


def likelihood(dtype):
    from benchmarks import gp

    jax.config.update("jax_enable_x64", dtype == "float64")
    X = jnp.asarray(rng.normal(size=(size(16_384), gp.D)))
    y = jnp.sin(X.sum(1)) + 0.3 * rng.normal(size=len(X))
    step, model = gp.ours(["rbf"])
    ours, (value, _) = seconds(jax.jit(step), model, X, y, budget=0.3)
    with jax.default_matmul_precision("highest"):
        peers = {"tinygp": gp.with_tinygp(["rbf"], X, y)}
    peers["GPyTorch"] = gp.with_gpytorch(["rbf"], X, y, CARD)
    gap = max(abs(result[0] / value - 1) for _, result in peers.values())
    times = {name: t for name, (t, _) in peers.items()}
    work = f"marginal likelihood and gradient, n = {len(X):,}, {dtype}"
    row(work, ours, times, 3, f"values within {gap:.0e}")


def mmd():
    import torch

    from benchmarks.mmd import GAMMAS, MMDS, mmd_by_hand, samples

    def in_pytorch(X, Y):
        def mean(A, B):
            r2 = ((A * A).sum(1)[:, None] + (B * B).sum(1) - 2 * A @ B.T).clamp_min(0)
            return sum((-gamma * r2).exp().mean() for gamma in GAMMAS)

        # One term at a time: together they do not fit the card.
        X = X.detach().requires_grad_()
        mean(X, X).backward()
        (-2 * mean(X, Y)).backward()
        return mean(Y, Y), X.grad

    data = samples(n := size(32_768), 64)
    peers = {"PyTorch": seconds(finished(in_pytorch), *on_card(*data), budget=0.1)[0]}
    torch.cuda.empty_cache()
    timed = lambda loss: seconds(jax.jit(jax.value_and_grad(loss)), *data, budget=0.2)
    with jax.default_matmul_precision("highest"):
        peers["JAX"], (_, expected) = timed(mmd_by_hand)
    for name, loss in MMDS.items():
        ours, (_, gradient) = timed(loss)
        gap = np.abs(gradient - expected).max() / np.abs(expected).max()
        work = f"MMD and gradient, {name}, n = {n:,}, d = 64"
        row(work, ours, peers, 3, f"gradients within {gap:.0e}")


def svm(n, beside_libsvm):
    from sklearn.svm import SVC

    from benchmarks.svm import synthetic

    X, y = synthetic(n + 4000, 20)
    fit, work = kj.SVC(kj.RBF.from_gamma(1 / 20)).fit, f"SVM fit, n = {n:,}, d = 20"
    first, f = once(fit, X[:n], y[:n])
    note = f"accuracy {np.mean(f.predict(X[n:]) == y[n:]):.2%}"
    if not beside_libsvm:
        return fact(work, duration(first), "60 s", f"with compiling; {note}")
    ours, _ = seconds(fit, X[:n], y[:n], warm=False)
    theirs, peer = once(SVC(gamma=1 / 20, cache_size=4000).fit, X[:n], y[:n])
    row(work, ours, {"LIBSVM": theirs}, 100, f"{note} ({peer.score(X[n:], y[n:]):.2%})")


def field(n):
    """A smooth function of three inputs, with noise of variance 0.09."""
    X = rng.standard_normal((n, 3), "float32")
    return X, np.sin(2 * X).sum(1) + 0.3 * rng.standard_normal(n, "float32")


def residual(X, y, weights):
    """`|y - (K + noise) weights| / |y|` in float64, on a sample of the rows."""
    with jax.enable_x64():
        rows, weights = slice(2048), np.asarray(weights, "float64").ravel()
        fitted = kj.RBF(0.5).matvec(X[rows], X, weights) + 0.1 * weights[rows]
        return float(np.linalg.norm(y[rows] - fitted) / np.linalg.norm(y[rows]))


CG_MODEL = lambda: kj.GP(kj.RBF(0.5), 0.1, solver=kj.CG(tol=1e-2))


def cg():
    X, y = field(size(1_000_000))
    first, post = once(CG_MODEL().condition, X, y)
    left = residual(X, y, post.expansion.weights)
    note = f"with compiling; {post.info.steps} steps, residual {left:.0e}"
    fact(f"posterior mean by CG, n = {len(X):,}, d = 3", duration(first), "60 s", note)


def cg_beside_gpytorch():
    """With KeOps, GPyTorch stores no matrix either, and so runs at any size."""
    import gpytorch
    import torch

    X, y = field(size(200_000))
    ours, post = seconds(CG_MODEL().condition, X, y, budget=0.1)
    kernel = gpytorch.kernels.keops.RBFKernel().to(CARD)
    kernel.lengthscale, settings = 0.5, gpytorch.settings

    def solve(X, y):
        limits = settings.cg_tolerance(1e-2), settings.max_cg_iterations(2000)
        with torch.no_grad(), limits[0], limits[1], settings.max_preconditioner_size(500):
            return kernel(X).add_jitter(0.1).solve(y[:, None]).cpu()

    solve(*on_card(X[:3000], y[:3000]))
    theirs, weights = once(solve, *on_card(X, y))
    note = f"residual {residual(X, y, post.expansion.weights):.0e} ({residual(X, y, weights):.0e})"
    row(f"posterior mean by CG, n = {len(X):,}", ours, {"GPyTorch with KeOps": theirs}, 2, note)


def falkon():
    n, m = size(10_000_000), size(20_000)
    X = rng.standard_normal((n + 10_000, 10), "float32")
    truth = np.sin(X[:, :3].sum(1)) + X[:, 3] * X[:, 4] / 2
    y = truth + 0.3 * rng.standard_normal(len(X), "float32")
    first, f = once(kj.KernelRidge(kj.RBF(2.0), 10.0, solver=kj.Falkon(m)).fit, X[:n], y[:n])
    error = np.sqrt(np.mean((f(X[n:]) - truth[n:]) ** 2))
    note = f"with compiling; {f.info.steps} steps, RMSE {error:.3f} from the truth"
    fact(f"Falkon, n = {n:,}, {m:,} centres, d = 10", duration(first), "60 s", note)


CASES = {
    "ceilings": ceilings,
    "matvec": matvec,
    "likelihood32": lambda: likelihood("float32"),
    "likelihood64": lambda: likelihood("float64"),
    "mmd": mmd,
    "svm": lambda: svm(size(60_000), beside_libsvm=True),
    "svm_million": lambda: svm(size(1_000_000), beside_libsvm=False),
    "cg": cg,
    "cg_gpytorch": cg_beside_gpytorch,
    "falkon": falkon,
}


def main(names):
    if unknown := set(names) - set(CASES):
        sys.exit(f"No case is named {', '.join(unknown)}. The cases are {', '.join(CASES)}.")
    if jax.default_backend() == "cpu" and not REHEARSAL:
        sys.exit("JAX finds no GPU. To check this program on the CPU, pass --rehearse.")
    if len(names) == 1:
        return CASES[names[0]]()
    place = "A rehearsal on the CPU" if REHEARSAL else "On a GPU"
    header(f"{place}; float32 unless stated, and the peer's accuracy in brackets")
    command = [sys.executable, "-u", "-m", "benchmarks.gpu", *["--rehearse"] * REHEARSAL]
    if failed := [name for name in names or CASES if subprocess.run([*command, name]).returncode]:
        sys.exit(f"These cases failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main([name for name in sys.argv[1:] if name != "--rehearse"])
