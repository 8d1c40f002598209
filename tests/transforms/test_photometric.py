"""Blur, grey, solarizing, jitter and the vertical flip, beside torchvision's and on clips."""

import hashlib

import numpy as np
import pytest

import feedline as fl
from feedline import vision

IMAGE = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
# The name, the arguments, and the largest difference in grey levels. torchvision rounds grey down.
CASES = [
    *[("GaussianBlur", (23, sigma), 1) for sigma in (0.1, 0.45, 0.8, 1.15, 2.0)],
    ("GaussianBlur", ((3, 9), 2.0), 1),
    ("RandomGrayscale", (1,), 1),
    ("RandomSolarize", (128, 1), 0),
    ("RandomVerticalFlip", (1,), 0),
]
RANDOM = [
    vision.GaussianBlur(9),
    vision.RandomGrayscale(0.5),
    vision.RandomSolarize(100),
    vision.RandomVerticalFlip(),
    vision.ColorJitter(0.4, 0.4, 0.2, 0.1),
]


def drawn(transform, image, count):
    return list(fl.Loader(fl.source([image] * count).map(transform), workers=0, seed=0))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "arguments", "levels"), CASES)
@pytest.mark.parametrize("is_float", [False, True])
def test_it_is_torchvisions(name, arguments, levels, is_float):
    import torch
    from torchvision.transforms import v2

    image = IMAGE / np.float32(255) if is_float else IMAGE
    arguments = (0.5, 1) if is_float and name == "RandomSolarize" else arguments
    expected = getattr(v2, name)(*arguments)(torch.from_numpy(image).permute(2, 0, 1))
    found = getattr(vision, name)(*arguments)(image)
    assert found.dtype == image.dtype
    difference = np.abs(found.astype(float) - expected.permute(1, 2, 0).numpy())
    assert difference.max() <= (2e-4 if is_float else levels)


@pytest.mark.parametrize(
    "transform",
    [vision.RandomGrayscale(0.3), vision.RandomSolarize(9, 0.3), vision.RandomVerticalFlip(0.3)],
    ids=repr,
)
def test_it_is_applied_with_its_probability(transform):
    image = IMAGE[:2, :2]
    changed = [(each != image).any() for each in drawn(transform, image, 1000)]
    assert np.mean(changed) == pytest.approx(0.3, abs=0.05)


def test_sigma_is_uniform_and_the_same_for_both_axes():
    dot = np.pad(np.ones((1, 1)), 2)
    blurred = np.array(drawn(vision.GaussianBlur(3, (0.5, 2)), dot, 600))
    np.testing.assert_allclose(blurred[:, 2, 1], blurred[:, 1, 2])
    sigmas = np.sqrt(0.5 / np.log(blurred[:, 2, 2] / blurred[:, 2, 1]))
    assert np.abs(np.sort(sigmas) - np.linspace(0.5, 2, 600)).max() < 0.1


@pytest.mark.parametrize("transform", RANDOM, ids=repr)
@pytest.mark.parametrize("channels", [1, 3])
def test_a_clips_frames_share_one_draw(transform, channels):
    clip = np.stack([IMAGE, IMAGE // 2])[..., :channels]
    frames = [drawn(transform, frame, 8) for frame in clip]
    np.testing.assert_array_equal(drawn(transform, clip, 8), np.stack(frames, 1), strict=True)


@pytest.mark.parametrize("transform", RANDOM, ids=repr)
def test_channels_may_come_first(transform):
    expected = np.moveaxis(drawn(transform, IMAGE, 8), 3, 1)
    np.testing.assert_array_equal(drawn(transform, np.moveaxis(IMAGE, 2, 0), 8), expected)


def test_the_jitter_keeps_its_draws_and_bytes():
    # Greys have no hue or saturation, so no processor's rounding of floats shows.
    ramp = np.arange(256, dtype=np.uint8).reshape(16, 16)
    found = np.array(drawn(RANDOM[-1], ramp, 20))
    assert hashlib.sha256(found).hexdigest()[:16] == "06fca3c6766bcea8"


@pytest.mark.parametrize("transform", RANDOM[:3], ids=repr)
def test_a_listed_mask_is_refused(transform):
    pipe = fl.source([(IMAGE, IMAGE[..., 0])]).map(transform, input_col=[0, 1])
    with pytest.raises(fl.SampleError, match=f"{type(transform).__name__} would change the class"):
        list(pipe)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: vision.GaussianBlur(4), fl.ArgumentError, "must be odd"),
        (lambda: vision.GaussianBlur(3, 0), fl.ArgumentError, "sigma"),
        (lambda: vision.GaussianBlur(3, (2, 1)), fl.ArgumentError, "sigma"),
        (lambda: vision.RandomSolarize(256), fl.ArgumentError, "threshold"),
        (lambda: vision.RandomVerticalFlip(2), fl.ArgumentError, "RandomVerticalFlip: p"),
        (lambda: vision.GaussianBlur(3)(IMAGE.astype(int)), TypeError, "can't blur int64"),
        (lambda: vision.RandomSolarize(9)(IMAGE / np.float32(255)), ValueError, "Divide it"),
        (lambda: vision.RandomGrayscale()(np.zeros((20, 20, 13), "f")), TypeError, "grey or RGB"),
    ],
)
def test_mistakes_are_named(call, error, text):
    with pytest.raises(error, match=text):
        call()
