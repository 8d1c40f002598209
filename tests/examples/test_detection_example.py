"""examples/detection.py: its boxes and masks stay on what they mark."""

import numpy as np
import pytest
from example_pipes import check_same_bytes, names_in, output_of

import feedline as fl

pytestmark = pytest.mark.slow


@pytest.fixture
def pipe(tmp_path):
    example = names_in("detection.py")
    return example["training_pipe"](example["write_images"](tmp_path))


def test_it_runs():
    assert "Epoch 1: 24 images" in output_of("detection.py")


def test_the_bytes_depend_on_neither_workers_nor_a_resume(pipe):
    first, second = check_same_bytes(pipe)
    assert first != second


def test_each_box_has_its_labels_colour_and_class(pipe):
    checked = 0
    for batch in fl.Loader(pipe, workers=0, seed=0):
        images, is_pixel = batch["image"]
        assert images.shape[1] % 32 == images.shape[2] % 32 == 0
        assert np.array_equal(is_pixel, batch["mask"] != 255)
        for row, place in np.argwhere(batch["labels"] >= 0):
            x, y = batch["boxes"][row, place].reshape(2, 2).mean(axis=0).astype(int)
            label = batch["labels"][row, place]
            assert batch["mask"][row, y, x] == images[row, y, x].argmax() + 1 == label
            checked += 1
    assert checked > 15
