"""Each model and its gradient lower for accelerators, at full precision and with no callback."""

import jax
import numpy as np
import pytest

import kerneljax as kj
from kerneljax.linalg import platform
from tests.zoo import MODELS

pytestmark = pytest.mark.float32


@pytest.fixture(scope="module", autouse=True)
def _accelerator_tiles():
    with platform.tuned(platform.tuning("gpu")):
        yield


@pytest.mark.parametrize("name", MODELS)
def test_lowers_for_cuda_and_tpu(name):
    step = jax.jit(jax.value_and_grad(lambda k, X, y: MODELS[name](k, X, y, None)))
    data = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(9001, 2), (9001,)])
    module = jax.export.export(step, platforms=["cuda", "tpu"])(kj.Matern(0.8), *data).mlir_module()
    assert "callback" not in module
    products = [line for line in module.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)
