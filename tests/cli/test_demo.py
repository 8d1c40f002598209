"""`feedline demo`, run as a user runs it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from feedline.cli.demo import write_demo_data
from feedline.datasets.arrays.array_files import write_idx

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def run_demo(*arguments, **environment):
    return subprocess.run(
        [sys.executable, "-m", "feedline.cli", "demo", *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=100,
    )


def accuracy(result):
    assert result.returncode == 0, result.stderr
    return float(re.search(r"Test accuracy: ([\d.]+)%", result.stdout)[1])


def refusal(result):
    """The error message without white space, which depends on where its lines were wrapped."""
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    assert "Training for" not in result.stdout
    return "".join(result.stderr.split())


@pytest.fixture
def folder(tmp_path):
    """A small data set, at a path that rich would take for markup."""
    folder = tmp_path / "[bold]images[" / "red]"
    folder.mkdir(parents=True)
    write_demo_data(folder, train_count=300, test_count=50)
    return folder


def test_learns_generated_data_and_removes_it(tmp_path_factory):
    temporary = tmp_path_factory.mktemp("t")  # short, because socket paths are limited
    result = run_demo(TMPDIR=str(temporary))
    assert accuracy(result) > 90
    assert re.search(r"Speed: [1-9][\d,]* samples a second", result.stdout)
    assert re.search(r"Epoch 3.* (\d+)/\1 ", result.stderr), "the progress bar didn't finish"
    assert list(temporary.iterdir()) == []


@pytest.mark.skipif(
    not FASHION_MNIST.is_dir() and os.environ.get("CI") != "true",
    reason="needs Debian's package dataset-fashion-mnist",
)
@pytest.mark.slow
def test_learns_fashion_mnist():
    result = run_demo("--data", FASHION_MNIST)
    assert accuracy(result) > 80
    assert "60,000 images" in result.stdout
    assert "10,000 images" in result.stdout


def test_prints_the_folder_as_it_is_named(folder):
    result = run_demo("--data", folder)
    assert result.returncode == 0, result.stderr
    assert f"300 images from {folder}" in result.stdout


def test_names_a_missing_folder(folder):
    missing = folder / "missing"
    assert str(missing) in refusal(run_demo("--data", missing))


def test_names_a_truncated_test_file_before_training(folder):
    file = folder / "t10k-images-idx3-ubyte"
    file.write_bytes(file.read_bytes()[:-100])
    assert file.name in refusal(run_demo("--data", folder))


def test_refuses_test_images_of_another_size(folder):
    write_idx(folder / "t10k-images-idx3-ubyte", np.zeros((50, 14, 14), np.uint8))
    assert "(1,14,14)" in refusal(run_demo("--data", folder))


def test_refuses_an_empty_data_set(folder):
    write_demo_data(folder, train_count=0)
    assert "atleastone" in refusal(run_demo("--data", folder))
