"""How time, memory and compiling grow with ten times the rows, beside each docstring's claim.

Growth is given as a power of n. Memory is the compiled program's scratch, in float32.
"""

import math
import sys

import jax
import numpy as np

import kerneljax as kj
from benchmarks.timing import duration, once, seconds
from benchmarks.wide_cases import CASES, LENGTHSCALE, Data

# The smaller n, and the powers that are claimed for time and for memory.
CLAIMS = {
    "`matvec`": (6000, 2, 1),
    "`mmd2`": (6000, 2, 1),
    "`hsic`": (6000, 2, 1),
    "`ksd`": (3000, 2, 1),
    "`mmd_test`": (1500, 2, 1),
    "`GP.loss`": (1300, 3, 2),
    "`GP` mean and variance": (1000, 3, 2),
    "`KernelRidge`": (1300, 3, 2),
    "`LaplaceGP`": (800, 3, 2),
    "`KernelFisher`": (1000, 3, 2),
    "`SVC`": (5000, 2, 1),
    "`SVR`": (3000, 2, 1),
    "`KernelPCA`": (1300, 2, 2),
    "`KernelKMeans`": (800, 2, 2),
    "`GP` by `CG`": (2000, 2, 1),
    "`Falkon`, 64": (100_000, 1, 1),
    "`SparseGP.loss`, 64": (200_000, 1, 1),
    "`fourier_features`, 256": (50_000, 1, 1),
    "`nystrom_features`, 96": (100_000, 1, 1),
}


def measure(case, n):
    arguments = case.model(kj.RBF(LENGTHSCALE)), jax.device_put(Data.of(n, np.float32))
    compiling, compiled = once(lambda: jax.jit(case.work).lower(*arguments).compile())
    time, result = seconds(compiled, *arguments, budget=0.1, warm=False)
    if not np.isfinite(result).all():
        raise SystemExit(f"The result at n = {n:,} is not finite.")
    return time, max(compiled.memory_analysis().temp_size_in_bytes, 1), compiling


print("\n### Growth from n to 10n rows, d = 7\n")
print("| Feature | 10n | Time | Its power (claim) | Scratch | Its power (claim) | Compiling |")
print("|---" * 7 + "|")
for name in [name for name in CLAIMS if any(part in name for part in sys.argv[1:])] or CLAIMS:
    n, *claims = CLAIMS[name]
    small, large = (measure(CASES[name], rows) for rows in (n, 10 * n))
    time, memory = (f"{math.log10(large[i] / small[i]):.1f} ({claims[i]})" for i in (0, 1))
    cells = [name, f"{10 * n:,}", duration(large[0]), time, f"{large[1] / 1e6:.0f} MB", memory]
    print("|", " | ".join(cells), f"| {small[2]:.1f} s, {large[2]:.1f} s |", flush=True)
