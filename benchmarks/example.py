"""The README's example in a new process: imports, compiling, tuning and plotting."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import duration, fact, header, seconds

command = [sys.executable, str(Path(__file__).parents[1] / "examples" / "mauna_loa.py")]
with tempfile.TemporaryDirectory() as folder:
    run = lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True).returncode
    time, _ = seconds(run, warm=False, budget=4)
header("From a cold start")
fact("`examples/mauna_loa.py`", duration(time), "20 s")
