"""RandomErasing."""

import numpy as np
import pytest

import feedline as fl
from feedline import vision
from feedline.errors import ArgumentError
from feedline.transforms import Normalize

WHITE = np.full((24, 40, 3), 255, np.uint8)


def results(sample, *transforms, count=10, **columns):
    pipe = fl.source([sample] * count)
    for transform in transforms:
        pipe = pipe.map(transform, **columns)
    return list(pipe)


def box_of(erased):
    rows, columns = erased.any(1).nonzero()[0], erased.any(0).nonzero()[0]
    assert erased.sum() == len(rows) * len(columns)
    return rows[0], columns[0], len(rows), len(columns)


@pytest.mark.slow
def test_the_boxes_are_distributed_as_torchvisions():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        erasing = v2.RandomErasing(0.7)
        theirs = [erasing(torch.ones(1, 24, 40))[0].numpy() == 0 for _ in range(3000)]
    ours = [image[..., 0] == 0 for image in results(WHITE, vision.RandomErasing(0.7), count=3000)]
    own, other = (np.array([box_of(e) for e in each if e.any()]) for each in (ours, theirs))
    assert len(own) == pytest.approx(2100, abs=80)
    shares = [(boxes[..., None] <= np.arange(40)).mean(0) for boxes in (own, other)]
    assert np.abs(shares[0] - shares[1]).max() < 0.06


def test_each_layout_gets_the_same_box_and_a_value_for_each_channel():
    erasing, clip = vision.RandomErasing(1, value=(1, 2, 3)), np.stack([WHITE] * 2)
    plain = np.array(results(WHITE, erasing))
    assert set(map(tuple, plain.reshape(-1, 3))) == {(1, 2, 3), (255, 255, 255)}
    assert (WHITE == 255).all()
    planar = results(WHITE.transpose(2, 0, 1).astype(np.float32), erasing)
    assert np.array_equal(np.moveaxis(planar, 1, 3), plain)
    assert np.array_equal(results(clip, erasing), np.stack([plain] * 2, 1))
    planar_clips = results(clip.transpose(0, 3, 1, 2), erasing)
    assert np.array_equal(np.moveaxis(planar_clips, 2, 4), np.stack([plain] * 2, 1))
    assert np.array_equal(results(WHITE[..., 0], vision.RandomErasing(1, value=1)), plain[..., 0])


def test_noise_is_normal_for_floats_and_uniform_for_bytes():
    noise = vision.RandomErasing(1, value="random")
    floats = np.array(results(WHITE, vision.ToTensor(), Normalize(0, 0.01), noise, count=30))
    assert floats.dtype == np.float32
    assert (floats[floats < 99].mean(), floats[floats < 99].std()) == pytest.approx(
        (0, 1), abs=0.05
    )
    levels = np.array(results(WHITE, noise, count=30))
    assert levels[levels < 255].mean() == pytest.approx(127, abs=3)
    for first, second in results(np.stack([WHITE] * 2), noise):
        assert np.array_equal(first, second)


def test_a_mask_beside_the_image_is_kept_and_a_listed_one_refused():
    sample, erasing = (WHITE, np.ones((24, 40), np.int64)), vision.RandomErasing(1)
    assert all(mask.all() and not image.all() for image, mask in results(sample, erasing))
    with pytest.raises(fl.SampleError, match="looks like a mask"):
        results(sample, erasing, input_col=[0, 1])


@pytest.mark.parametrize(
    ("value", "message"), [((1, 2), "2 numbers"), (0.5, "no level"), (-1, "no level")]
)
def test_a_value_that_does_not_fit_is_refused_whatever_is_drawn(value, message):
    with pytest.raises(ValueError, match=message):
        vision.RandomErasing(0, value=value)(WHITE)


@pytest.mark.parametrize("wrong", [{"p": 2}, {"scale": (0, 2)}, {"value": "noise"}, {"value": ()}])
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises(ArgumentError, match=f"RandomErasing: {next(iter(wrong))}"):
        vision.RandomErasing(**wrong)
