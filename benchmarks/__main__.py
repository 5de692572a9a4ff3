"""Runs each benchmark in a process of its own, with no BLAS overrides to handicap the peers."""

import os
import platform
import subprocess
import sys
from importlib.metadata import version

import jax

BENCHMARKS = (
    "gp",
    "matvec",
    "ridge",
    "example",
    "accuracy",
    "mmd",
    "significance",
    "svm",
    "scale",
    "scale_accuracy",
)
PACKAGES = ("jax", "torch", "tinygp", "gpjax", "gpytorch", "pykeops", "scikit-learn")

print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, Python {platform.python_version()}")
print(", ".join(f"{name} {version(name)}" for name in PACKAGES), flush=True)
environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
for name in sys.argv[1:] or BENCHMARKS:
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], env=environment, check=True)
