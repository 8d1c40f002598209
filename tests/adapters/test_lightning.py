"""A resume under Lightning is exact, with nothing added to the trainer."""

import subprocess
import sys

import pytest
from real_processes import SUPPORT


@pytest.mark.slow
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_resumed_runs_get_the_batches_of_unbroken_ones(package, tmp_path):
    command = [sys.executable, SUPPORT / "lightning_resumes.py", tmp_path, package]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr[-6000:]
