"""Timing, and the table that all benchmarks print."""

import os
import statistics
import time
from pathlib import Path

import jax
import pandas as pd


def seconds(function, *args, budget=1.0, warm=True):
    """The median time of warm calls, repeated for `budget` seconds, and a result."""
    if warm:
        jax.block_until_ready(function(*args))
    time.sleep(0.15)  # BLAS and OpenMP threads of the previous contestant spin for a while
    times = []
    while sum(times) < budget or (len(times) < 3 and sum(times) < 4 * budget):
        start = time.perf_counter()
        result = jax.block_until_ready(function(*args))
        times.append(time.perf_counter() - start)
    return statistics.median(times), result


def once(function, *args):
    """The time of one call, any compiling included, and its result."""
    start = time.perf_counter()
    result = jax.block_until_ready(function(*args))
    return time.perf_counter() - start, result


def first_and_later(function, *args):
    """The times of the first call and of later ones, and a result. A slow call is repeated once."""
    first, _ = once(function, *args)
    return first, *seconds(function, *args, budget=0.08, warm=False)


def scratch_bytes(function, *args):
    """The temporary memory of the compiled function."""
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


def duration(t):
    return f"{t:.2f} s" if t >= 1 else f"{t * 1e3:.3g} ms"


def header(title):
    print(f"\n### {title}\n")
    print("| Work | kerneljax | Peers | Ratio | Target | Accuracy, memory |")
    print("|---" * 6 + "|", flush=True)


def row(work, ours, peers, target, note=""):
    """One line: our time, each peer's, and the ratio to the fastest."""
    ratio = min(peers.values()) / ours
    others = ", ".join(f"{name} {duration(t)}" for name, t in peers.items())
    verdict = f"{target:g}x" + ("" if ratio >= target else " **missed**")
    print(
        f"| {work} | {duration(ours)} | {others} | {ratio:.1f}x | {verdict} | {note} |", flush=True
    )


def fact(work, figure, target, note=""):
    """One line that has no peer."""
    print(f"| {work} | {figure} | | | {target} | {note} |", flush=True)


def dataset(name):
    """A table from the folder KERNELJAX_DATA, or None if that is not set."""
    folder = os.environ.get("KERNELJAX_DATA")
    if not folder:
        return None
    path = Path(folder) / name
    return pd.read_json(path, lines=True) if ".jsonl" in name else pd.read_csv(path)
