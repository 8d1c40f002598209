"""The scripts in examples/, run as users run them. Those for torchrun have tests of their own."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        pytest.param("images.py", "Epoch 1: 40 images, 0 skipped", marks=pytest.mark.slow),
        pytest.param("packed_training.py", "Epoch 1: 400 answers", marks=pytest.mark.slow),
        pytest.param("jax_training.py", "Accuracy: 9", marks=pytest.mark.slow),
    ],
)
def test_runs(name, expected):
    result = subprocess.run([sys.executable, EXAMPLES / name], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert expected in result.stdout
