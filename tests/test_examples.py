"""The scripts in examples/, run as users run them."""

import subprocess
import sys
from pathlib import Path

import pytest
from real_processes import torchrun

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("images.py", "Epoch 1: 40 images, 0 skipped"),
        ("language_model.py", "50 steps of (8, 128) tokens"),
        ("jax_training.py", "Accuracy: 9"),
    ],
)
def test_runs(name, expected):
    result = subprocess.run([sys.executable, EXAMPLES / name], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert expected in result.stdout


def test_distributed_training_goes_on_from_its_checkpoint_on_fewer_ranks(tmp_path):
    script = EXAMPLES / "distributed.py", tmp_path / "checkpoint"
    assert "Epoch 2, step 29" in subprocess.check_output([*torchrun(2), *script], text=True)
    assert subprocess.check_output([*torchrun(1), *script], text=True) == ""
