"""Every choice that depends on the hardware."""

import contextlib
import contextvars
import dataclasses
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import jax

from kerneljax.core.arrays import float_dtype


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Tile sizes and methods for one kind of device.

    Attributes:
        tile: the side of a tile in a kernel product.
        sum_tile: the side of a tile in a sum, whose gradient keeps several tiles alive.
        factor_tiles: pairs of the largest n and the largest side of its Cholesky tiles.
        whole: the largest matrix that goes to LAPACK or cuSOLVER in one call.
        panel: the width of the panels by which a diagonal tile is factorised.
        direct_features: up to this many features, distances come from differences.
        rough_features: the same for kernels with a kink at zero distance.
        features_a_pass: how many features' differences are summed in one pass over a tile.
        is_cpu: whether to work around the code that XLA generates for CPUs.
    """

    tile: int
    sum_tile: int
    factor_tiles: tuple[tuple[float, int], ...]
    whole: int
    panel: int
    direct_features: int
    rough_features: int
    features_a_pass: int
    is_cpu: bool


# A CPU tile stays in cache; from a side of about 224, XLA spreads its products over the cores.
# Panels are small enough that OpenBLAS starts no threads, which would spin and starve XLA's.
_CPU = Tuning(
    tile=1024,
    sum_tile=512,
    factor_tiles=((384, 64), (700, 128), (2048, 288), (6000, 384), (float("inf"), 512)),
    whole=128,
    panel=16,
    direct_features=4,
    rough_features=12,
    features_a_pass=12,
    is_cpu=True,
)
# On an accelerator a tile must be large enough to hide the launch of its kernels.
_ACCELERATOR = Tuning(
    tile=8192,
    sum_tile=4096,
    factor_tiles=((float("inf"), 2048),),
    whole=2048,
    panel=2048,
    direct_features=16,
    rough_features=16,
    features_a_pass=16,
    is_cpu=False,
)

_override: contextvars.ContextVar[Tuning | None] = contextvars.ContextVar("tuning", default=None)


def tuning(backend: str | None = None) -> Tuning:
    """The choices for `backend`, by default the one that JAX computes on."""
    if backend is None and (chosen := _override.get()):
        return chosen
    return _CPU if (backend or jax.default_backend()) == "cpu" else _ACCELERATOR


@contextlib.contextmanager
def tuned(choices: Tuning) -> Iterator[None]:
    """Trace with other choices, as when lowering for another device. Clears JAX's caches."""
    token = _override.set(choices)
    jax.clear_caches()
    try:
        yield
    finally:
        _override.reset(token)
        jax.clear_caches()


def device_bytes() -> int:
    """The memory of the default device. For a CPU, the host's, or any cap on the process."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"]
    return _host_bytes()


@functools.cache
def _host_bytes() -> int:
    limits = [2**63]
    if sys.platform != "win32":
        import resource

        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
        limits += [resource.getrlimit(cap)[0] for cap in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # of a container
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limit for limit in limits if limit > 0)


def reserve(user: str, n: int, matrices: int, max_bytes: int | None, remedy: str) -> None:
    """Raise unless so many `(n, n)` matrices fit in `max_bytes`, by default the device's memory."""
    needed = matrices * n * n * float_dtype().itemsize
    if needed > (limit := device_bytes() if max_bytes is None else max_bytes):
        raise MemoryError(
            f"{user} needs about {needed:,} bytes for {n:,} rows, but max_bytes is "
            f"{int(limit):,}. {remedy}"
        )
