"""Runs each benchmark in a process of its own, with no BLAS overrides to handicap the peers."""

import os
import platform
import subprocess
import sys
from importlib.metadata import distributions

# This process only names the card, and leaves its memory to the others.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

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
    "structured",
    "classification",
    "bayesopt",
    "embeddings",
    "estimators",
    "devices",
    "eager",
    "cold",
    "growth",
    "wide",
    "precision",
)
PACKAGES = ("jax", "torch", "tinygp", "gpjax", "gpytorch", "pykeops", "scikit-learn")

print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, Python {platform.python_version()}")
versions = {package.name: package.version for package in distributions()}
print(", ".join(f"{name} {versions[name]}" for name in PACKAGES if name in versions), flush=True)
environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
for name in sys.argv[1:] or BENCHMARKS:
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], env=environment, check=True)
