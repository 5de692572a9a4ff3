"""Each feature through each interface, at three sizes that nothing was tuned on.

A cell has the time of later calls, and the ratio to the fastest peer. `grad` is in the lengthscale,
and `vmap` is over three of them. `python -m benchmarks.wide SVC small` runs a part: the features
whose names contain an argument, at the sizes named.
"""

import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import kerneljax as kj
from benchmarks.timing import duration, first_and_later
from benchmarks.wide_cases import CASES, LENGTHSCALE, Data

SIZES = ("small", "medium", "large")
LENGTHSCALES = LENGTHSCALE * np.array([0.9, 1.0, 1.1])
COLUMNS = ("eager", "jit", "grad", "vmap", "jit, float32")


def transformed(interface, work, make, data):
    """A function and its arguments, for `work(make(lengthscale), data)`."""
    if interface == "eager":
        return work, make(LENGTHSCALE), data
    data = jax.device_put(data)
    if interface == "vmap":
        batch = jax.tree.map(lambda *leaves: jnp.stack(leaves), *map(make, LENGTHSCALES))
        return jax.jit(jax.vmap(work, (0, None))), batch, data
    gradient = jax.value_and_grad(lambda *args: jnp.sum(work(*args) ** 2))
    return jax.jit(gradient if interface == "grad" else work), make(LENGTHSCALE), data


def peer_times(case, data, interfaces):
    """The fastest peer's time for each interface that some peer can match."""
    times = {interface: [] for interface in interfaces}
    if case.in_numpy:
        time = first_and_later(case.in_numpy, data)[1]
        for interface in times.keys() - {"grad"}:
            times[interface].append(time * (len(LENGTHSCALES) if interface == "vmap" else 1))
    for interface in interfaces if case.in_jax else ():
        # Even beside an eager call the peer is jitted; it takes NumPy arrays as that does.
        work = jax.jit(case.in_jax) if interface == "eager" else case.in_jax
        times[interface].append(
            first_and_later(*transformed(interface, work, jnp.asarray, data))[1]
        )
    return {interface: min(found) for interface, found in times.items() if found}


def cells(case, n, dtype, interfaces):
    """Each interface's first call, and its text."""
    with jax.enable_x64(dtype == np.float64):
        data, make = Data.of(n, dtype), lambda lengthscale: case.model(kj.RBF(lengthscale))
        peers = peer_times(case, data, interfaces)
        for interface in interfaces:
            if interface == "grad" and not case.is_differentiable:
                yield 0, ""
                continue
            first, later, result = first_and_later(*transformed(interface, case.work, make, data))
            if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result)):
                yield first, "**failed**"
            elif interface in peers:
                ratio = peers[interface] / later
                mark = "**" * (round(ratio, 1) < (2 if n == case.sizes[-1] else 1))
                yield first, f"{duration(later)}, {mark}{ratio:.1f}x{mark}"
            else:
                yield first, duration(later)


def main(arguments):
    warnings.simplefilter("ignore")
    print("\n### Every feature and interface, d = 7\n")
    print("| Feature | n | Slowest first call |", " | ".join(COLUMNS), "|")
    print("|---" * (3 + len(COLUMNS)) + "|")
    sizes = [i for i, size in enumerate(SIZES) if size in arguments] or range(len(SIZES))
    for name in [name for name in CASES if any(part in name for part in arguments)] or CASES:
        for n in (CASES[name].sizes[i] for i in sizes):
            jax.clear_caches()
            firsts, texts = zip(
                *cells(CASES[name], n, np.float64, COLUMNS[:-1]),
                *cells(CASES[name], n, np.float32, ["jit"]),
                strict=True,
            )
            print(f"| {name} | {n:,} | {max(firsts):.1f} s |", " | ".join(texts), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
