"""The scalable methods beside their peers. Name cases to run only those; `ours` skips the peers."""

import re
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import kerneljax as kj
from benchmarks.scale_data import rmse, split
from benchmarks.timing import duration, fact, header, row, scratch_bytes, seconds

ALONE = "ours" in sys.argv


def once(function):
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start, result


def report(work, ours, peers, target, note):
    if peers:
        row(work, ours, peers, target, note)
    else:
        fact(work, duration(ours), f"{target}x", note)


def synthetic(n, dtype, d=8):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, d), dtype)
    return X, np.sin(X.sum(1) / 2) + 0.3 * rng.standard_normal(n, dtype)


def collapsed():
    for lengthscale in (2.0, 6.0):
        with jax.enable_x64(True):
            X, y = map(jnp.asarray, synthetic(32_768, "float64"))
            gp = kj.SparseGP(1.5 * kj.RBF([lengthscale] * 8), X[:512], 0.1)
            step = jax.value_and_grad(kj.SparseGP.elbo)
            ours, (value, _) = seconds(jax.jit(step), gp, X, y)
            sizes = (jax.ShapeDtypeStruct((2**20, *a.shape[1:]), a.dtype) for a in (X, y))
            small, large = (scratch_bytes(step, gp, *data) / 1e6 for data in ((X, y), sizes))
            results = {} if ALONE else peers().collapsed(X, y, lengthscale)
        gap = max([abs(result / float(value) - 1) for _, result in results.values()], default=0)
        note = f"values within {gap:.0e}; scratch {small:.0f} MB, and {large:.0f} MB at n = 2²⁰"
        work = f"collapsed bound and gradient, n = 32,768, m = 512, lengthscale {lengthscale:g}"
        report(f"{work}, float64", ours, {k: t for k, (t, _) in results.items()}, 5, note)


def exact():
    if (data := split("kin40k", "float32")) is None:
        return
    X, y, new, truth = data
    kernel, noise, times, note, tol = kj.Matern(4.0, nu=1.5), 1e-3, {}, "", 1e-2

    def residual(weights):
        error = kernel.matvec(X, X, weights) + noise * weights - y
        return float(np.linalg.norm(error) / np.linalg.norm(y))

    if not ALONE:
        times["GPyTorch"], (mean, weights) = once(lambda: peers().exact(X, y, new, 4.0, noise))
        tol = min(tol, residual(weights))
        note = f"; GPyTorch's {residual(weights):.1e}, {rmse(mean, truth):.3f}"
    gp = kj.GP(kernel, noise, solver=kj.CG(tol=tol))

    def predict(X, y, new):
        post = gp.condition(X, y)
        return post(new), post.expansion.weights, post.info.steps

    compiled = jax.jit(predict).lower(X, y, new).compile()
    ours, (mean, weights, steps) = once(lambda: compiled(X, y, new))
    memory = compiled.memory_analysis().temp_size_in_bytes / 1e6
    note = f"residual {residual(weights):.1e}, RMSE {rmse(mean, truth):.3f}{note}"
    work = "exact posterior mean, kin40k, float32"
    report(work, ours, times, 3, f"{note}; {steps} steps, {memory:.0f} MB")


def ridge():
    for dtype in ("float64", "float32"):
        if (data := split("kin40k", dtype)) is None:
            return
        X, y, new, truth = data
        times, note = {}, ""
        with jax.enable_x64(dtype == "float64"):
            model = kj.KernelRidge(kj.RBF.from_gamma(0.15), 0.003, solver=kj.Falkon(4000, 1e-2))

            def predict(model=model, X=X, y=y, new=new):
                f = model.fit(X, y)
                return f(new), f.info.steps

            ours, (mean, steps) = seconds(predict, budget=0.3)
        if not ALONE:
            times["scikit-learn"], theirs = once(lambda d=data: peers().ridge(*d[:3]))
            note = f", scikit-learn's {rmse(theirs, truth):.4f}"
        note = f"RMSE {rmse(mean, truth):.4f}{note}; {steps} steps"
        report(f"ridge on 4,000 centres, kin40k, {dtype}", ours, times, 4, note)


def variational():
    with jax.enable_x64(True):
        X, y = map(jnp.asarray, synthetic(8 * 1024, "float64"))
        gp = kj.VariationalGP(1.5 * kj.RBF([2.0] * 8), X[:1024], kj.Gaussian(0.1))
        (theta, rebuild), optimizer = kj.unconstrain(gp), optax.adam(0.01)

        def step(state, batch):
            loss = lambda theta: -rebuild(theta).elbo(*batch, n_total=len(y))
            value, gradient = jax.value_and_grad(loss)(state[0])
            updates, moments = optimizer.update(gradient, state[1])
            return (optax.apply_updates(state[0], updates), moments), value

        batches = X.reshape(8, 1024, 8), y.reshape(8, 1024)
        epoch = jax.jit(lambda theta: jax.lax.scan(step, (theta, optimizer.init(theta)), batches))
        ours, (_, losses) = seconds(epoch, theta)
        results = {} if ALONE else peers().variational(*batches)
    gap = max([abs(first / float(losses[0]) - 1) for _, first in results.values()], default=0)
    work = "variational epoch by Adam, 8 batches of 1,024, m = 1,024, float64"
    report(work, ours, {k: t for k, (t, _) in results.items()}, 2, f"first losses within {gap:.0e}")


def features():
    """In a process of its own, so that its peak memory is its own."""
    command = [sys.executable, "-m", "benchmarks.scale", "features_here"]
    subprocess.run(command, check=True)


def features_here():
    X, y = synthetic(2_000_000, "float32")
    phi = kj.fourier_features(kj.RBF(3.0), 1024, 8, key=jax.random.key(0))
    fit, times = jax.jit(kj.KernelRidge(phi, 0.1).fit), {}
    for n in (250_000, 2_000_000):
        compiled = fit.lower(X[:n], y[:n]).compile()
        times[n], f = once(lambda run=compiled, n=n: run(X[:n], y[:n]))
    # The peak that getrusage gives would include the parent process's.
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    beyond = int(peak) * 1024 - X.nbytes - y.nbytes
    note = (
        f"whole process {beyond / 1e6:.0f} MB beyond the data; an eighth of the rows takes "
        f"{duration(times[250_000])}; RMSE {rmse(f(X[:9999]), y[:9999]):.3f} at noise 0.3"
    )
    work = "random-feature ridge, 2,000,000 rows, D = 1,024, float32"
    fact(work, duration(times[2_000_000]), "under 1 GB; linear", note)


def peers():
    from benchmarks import scale_peers  # slow to import, and it would count in the peak memory

    return scale_peers


CASES = ("collapsed", "exact", "ridge", "variational", "features")
chosen = [name for name in sys.argv[1:] if name != "ours"] or CASES
if chosen != ["features_here"]:
    header("Scalable methods")
for case in chosen:
    globals()[case]()
