"""An endless pipe goes on through the frameworks' epochs, fits and resumes."""

import subprocess
import sys

import pytest
from real_processes import SUPPORT


@pytest.mark.slow
def test_no_step_is_lost_or_repeated(tmp_path):
    command = [sys.executable, SUPPORT / "endless_runs.py", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr[-6000:]
