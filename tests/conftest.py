import dataclasses
import os
from pathlib import Path

import jax
import pandas as pd
import pytest

from kerneljax.linalg import platform


@pytest.fixture(autouse=True)
def _precision(request):
    """Tests run in float64, unless marked `float32` or given the `dtype` fixture."""
    single = request.node.get_closest_marker("float32") is not None
    if "dtype" in request.fixturenames:
        single = request.getfixturevalue("dtype") == "float32"
    with jax.enable_x64(not single):
        yield


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    yield
    jax.clear_caches()


@pytest.fixture(scope="module")
def small_tiles():
    """Tiles so small that a few dozen points take every path of the sweeps."""
    small = {
        "tile": 16,
        "sum_tile": 16,
        "factor_tiles": ((float("inf"), 16),),
        "panel": 8,
        "whole": 8,
    }
    with platform.tuned(dataclasses.replace(platform.tuning(), **small)):
        yield


@pytest.fixture
def dataset():
    if "KERNELJAX_DATA" not in os.environ:
        pytest.skip("KERNELJAX_DATA is not set")
    return lambda name: pd.read_csv(Path(os.environ["KERNELJAX_DATA"]) / name)


@pytest.fixture
def compiles():
    """The list of the compilations since it was last cleared."""
    events = []

    def listen(event, duration, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
