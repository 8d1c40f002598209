"""Images with more than four channels, alone and with their masks."""

import numpy as np
import pytest

import feedline as fl
from feedline import vision
from feedline.vision.geometry import Resampler

LEVELS = np.random.default_rng(0).integers(0, 200, (40, 50, 13))
MASK = (LEVELS[..., 0] % 2 * 100).astype(np.uint8)
GEOMETRIC = [
    vision.Resize(20),
    vision.Resize((9, 9), "bicubic"),
    vision.CenterCrop(44),
    vision.RandomCrop(24, padding=3),
    vision.RandomResizedCrop(16),
    vision.RandomHorizontalFlip(1),
    vision.RandomVerticalFlip(1),
]


def changed(transform, sample, **options):
    (result,) = fl.Loader(fl.source([sample]).map(transform, **options), workers=0, seed=0)
    return result


@pytest.mark.parametrize("transform", [*GEOMETRIC, vision.GaussianBlur(5)], ids=repr)
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_each_band_changes_as_a_grey_image_does(transform, dtype):
    bands = LEVELS.astype(dtype)
    result = changed(transform, bands)
    assert (result.dtype, result.shape[2]) == (dtype, 13)
    for band in (0, 7, 12):
        grey = changed(transform, bands[..., band]).astype(float)
        np.testing.assert_allclose(result[..., band], grey, atol=1)


@pytest.mark.parametrize("transform", GEOMETRIC, ids=repr)
@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_two_dates_and_their_mask_move_with_one_draw(transform, dtype):
    bands = LEVELS.astype(dtype)
    before, after, mask = changed(transform, (bands, bands.copy(), MASK), input_col=[0, 1, 2])
    np.testing.assert_array_equal([before, after], [changed(transform, bands)] * 2)
    beside_rgb = changed(transform, (LEVELS[..., :3].astype(np.uint8), MASK), input_col=[0, 1])
    np.testing.assert_array_equal(mask, beside_rgb[1])
    assert set(np.unique(mask)) == {0, 100}


@pytest.mark.parametrize("transform", GEOMETRIC[3:], ids=repr)
def test_hundreds_of_bands_and_clips(transform):
    cube = np.tile(LEVELS[:, :40].astype(np.uint8), 50)
    result = changed(transform, np.stack([cube, cube]))
    np.testing.assert_array_equal(result[1, ..., -13:][..., :12], result[0, ..., -26:-14])
    assert vision.ToTensor()(result).shape[:2] == (2, 650)


def test_a_mask_is_not_left_and_bands_that_come_first_are_refused():
    with pytest.raises(fl.SampleError, match="would leave the field 1"):
        changed(GEOMETRIC[3], (LEVELS.astype("f"), MASK))
    with pytest.raises(fl.SampleError, match="Over 4 channels come last"):
        changed(GEOMETRIC[3], np.zeros((13, 40, 40), "f"))


@pytest.mark.parametrize(
    ("image", "size"), [(LEVELS.astype(np.uint8), (9, 9)), (MASK.astype(np.int32), MASK.shape)]
)
def test_a_resized_image_is_written_to_its_place(image, size):
    resample = Resampler("Resize", "bilinear", True)
    place = np.zeros(size + image.shape[2:], image.dtype)
    resample(image, *size, place)
    assert np.array_equal(place, resample(image, *size))
