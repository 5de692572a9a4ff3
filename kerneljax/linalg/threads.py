"""Running compiled programs side by side, since a small one keeps only one CPU core busy."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from kerneljax.core import progress
from kerneljax.core.arrays import is_single
from kerneljax.linalg.platform import device_bytes, tuning


def thread_count(executables: Sequence[Any]) -> int:
    """One for each core, within a quarter of the memory."""
    if not tuning().is_cpu:
        return 1
    needs = [compiled.memory_analysis() for compiled in executables]
    most = max(need.temp_size_in_bytes + need.output_size_in_bytes for need in needs)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(cores or 1, device_bytes() // (4 * most + 1)))


def in_threads(calls: Sequence[Callable[[], Any]], threads: int) -> list[Any]:
    """The results of `calls`, so many at a time."""
    x64 = not is_single()

    def run(call: Callable[[], Any]) -> Any:
        with jax.enable_x64(x64):  # which a new thread does not inherit
            return jax.block_until_ready(call())

    with ThreadPoolExecutor(threads) as pool:
        return list(progress.bar(pool.map(run, calls), total=len(calls), unit="task"))
