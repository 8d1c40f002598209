"""examples/captions.py."""

import numpy as np
import pytest
from example_pipes import check_same_bytes, names_in, output_of
from PIL import ImageColor

import feedline as fl

pytestmark = pytest.mark.slow


@pytest.fixture
def pipe(tmp_path):
    example = names_in("captions.py")
    return example["training_pipe"](example["write_shards"](tmp_path))


def test_it_runs():
    assert "Epoch 1: 36 pairs, 0 skipped" in output_of("captions.py")


def test_the_bytes_are_the_same_on_any_workers_and_through_a_resume(pipe):
    first, second = check_same_bytes(pipe)
    assert first != second


def test_each_caption_stays_with_its_image(pipe):
    pairs = [pair for batch in fl.Loader(pipe, workers=0) for pair in zip(*batch, strict=True)]
    assert len(pairs) == 36
    for image, tokens in pairs:
        _, colour, _ = bytes((tokens[tokens > 0] - 1).tolist()).decode().split()
        middle = image[:, 112, 112] * (0.269, 0.261, 0.276) + (0.481, 0.458, 0.408)
        np.testing.assert_allclose(middle * 255, ImageColor.getrgb(colour), atol=4)
