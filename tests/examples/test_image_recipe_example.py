"""examples/image_recipe.py."""

import pytest
from example_pipes import check_same_bytes, names_in, output_of

pytestmark = pytest.mark.slow


def test_it_runs():
    assert "Epoch 1: 40 images of 4 classes" in output_of("image_recipe.py")


def test_the_bytes_are_the_same_on_any_workers_and_through_a_resume(tmp_path):
    example = names_in("image_recipe.py")
    first, second = check_same_bytes(example["training_pipe"](example["write_images"](tmp_path)))
    assert first != second
