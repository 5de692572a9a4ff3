"""What the doctests and the tests share."""

import os
from importlib.metadata import version

# Nearly all the suite's time is compiling. The examples run in processes of their own,
# with XLA's defaults.
flags = "--xla_backend_optimization_level=0"
if version("jaxlib").startswith("0.10."):  # later versions lack these older, quicker emitters
    flags += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", flags)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its threads spin while the cores are busy
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the workers share a GPU

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kerneljax as kj

jax.config.update("jax_num_cpu_devices", 4)  # for the tests of sharding


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(kj=kj, jax=jax, jnp=jnp, np=np)
