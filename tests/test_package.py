"""What importing does, and what the manual must list."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import kerneljax as kj


def test_importing_starts_no_device_and_loads_no_extra():
    # The number of devices can be set only until the first of them starts.
    script = (
        "import sys, jax, kerneljax; jax.config.update('jax_num_cpu_devices', 3);"
        "assert jax.device_count('cpu') == 3;"
        "assert not {'matplotlib', 'sklearn', 'pandas'} & set(sys.modules);"
        "assert 'kerneljax.models.components' not in sys.modules;"  # it loads at first use
        "assert kerneljax.plot.gram and kerneljax.KernelPCA"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_api_pages_list_every_public_name():
    pages = Path(__file__).parents[1].glob("docs/api/*.md")
    listed = re.findall(r"^::: kerneljax\.(\w+)", "".join(p.read_text() for p in pages), re.M)
    assert set(listed) - {"sklearn"} == set(kj.__all__)
    assert all(hasattr(kj, name) for name in kj.__all__)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the cap")
def test_a_cap_on_the_process_limits_dense_problems():
    script = (
        "import resource, numpy as np, kerneljax as kj;"
        "resource.setrlimit(resource.RLIMIT_DATA, (3 * 10**9, -1));"
        "kj.GP(kj.RBF()).condition(np.arange(30_000), np.zeros(30_000))"
    )
    command = [sys.executable, "-c", script]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    errors = subprocess.run(command, env=environment, capture_output=True, text=True).stderr
    assert "for 30,000 rows, but max_bytes is 3,000,000,000" in errors
