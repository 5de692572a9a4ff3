"""What the doctests and the tests share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kerneljax as kj


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(kj=kj, jax=jax, jnp=jnp, np=np)
