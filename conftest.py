"""What the doctests and the tests share."""

import os

# Nearly all the suite's time is compiling. The examples run in processes of their own,
# with XLA's defaults.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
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
