"""What the doctests and the tests share."""

import os

# Nearly all the suite's time is compiling. The examples run in processes of their own,
# with XLA's defaults.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kerneljax as kj


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(kj=kj, jax=jax, jnp=jnp, np=np)
