"""examples/self_supervision.py: its ten views repeat."""

import pytest
from example_pipes import check_same_bytes, names_in, output_of

pytestmark = pytest.mark.slow


def test_it_runs():
    assert "Epoch 1: 48 large views and 192 small ones" in output_of("self_supervision.py")


def test_the_bytes_depend_on_neither_workers_nor_a_resume(tmp_path):
    example = names_in("self_supervision.py")
    first, second = check_same_bytes(example["training_pipe"](example["write_images"](tmp_path)))
    assert first != second
