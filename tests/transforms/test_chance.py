"""RandomApply and RandomChoice, of examples, of batches and on the device."""

import numpy as np
import pytest
from support import frozen

import feedline as fl
from feedline import vision
from feedline.transforms import Compose, Normalize, RandomApply, RandomChoice

IMAGE = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
MIRROR, UPEND = vision.RandomHorizontalFlip(1), vision.RandomVerticalFlip(1)


def drawn(transform, sample, count, **options):
    return list(fl.Loader(fl.source([sample] * count).map(transform, **options), workers=0, seed=0))


def shares(values, size):
    return np.bincount(np.array(values, int), minlength=size) / len(values)


def adding(number):
    return Normalize(-number, 1)


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (RandomApply([adding(1), adding(2)], 0.3), [0.7, 0, 0, 0.3]),
        (RandomApply(lambda x: x + 1), [0.5, 0.5]),
        (RandomApply([RandomApply([adding(1)])]), [0.75, 0.25]),
        (RandomChoice([[], adding(1), Compose(adding(1), adding(1))]), [1 / 3] * 3),
        (RandomChoice([adding(n) for n in range(4)], [0, 3, 1, 0]), [0, 0.75, 0.25, 0]),
    ],
    ids=repr,
)
def test_the_draws_follow_the_probabilities(transform, expected):
    found = shares(drawn(transform, 0, 1000), len(expected))
    assert found == pytest.approx(expected, abs=0.05)
    assert ((found == 0) == np.equal(expected, 0)).all()


def test_listed_fields_share_the_choice_and_a_mask_is_not_left():
    choice = RandomChoice([MIRROR, UPEND, vision.RandomCrop(4)])
    sample = {"image": IMAGE, "mask": IMAGE[..., 0].astype(int)}
    results = drawn(choice, sample, 20, input_col=["image", "mask"])
    assert all(np.array_equal(each["image"][..., 0], each["mask"]) for each in results)
    assert len({each["mask"].tobytes() for each in results}) > 3
    for options in ({}, {"input_col": "image"}):
        with pytest.raises(fl.SampleError, match="would leave the field 'mask'"):
            drawn(RandomApply([MIRROR], 1), sample, 1, **options)


def mixed_kinds(batches):
    """Whether each batch was blended; a cut leaves only the two levels."""
    assert all(labels.shape == (2, 2) for _, labels in batches)
    return [len(set(np.unique(np.asarray(images))) - {0, 1}) > 0 for images, _ in batches]


def pairs(count):
    samples = [(np.full((3, 8, 8), n, np.float32), n) for n in (0, 1)]
    return fl.source(samples * count).batch(2).collate()


MIXERS = RandomChoice([vision.MixUp(1, 2), vision.CutMix(1, 2)], p=[1, 3])


def test_a_mixer_is_chosen_for_each_batch():
    batches = list(fl.Loader(pairs(120).map(MIXERS), workers=0, seed=0))
    assert np.mean(mixed_kinds(batches)) == pytest.approx(0.25, abs=0.12)


@pytest.mark.slow
def test_a_mixer_is_chosen_on_the_device():
    def batches(function):
        return list(fl.Loader(pairs(200), workers=0, seed=0, output="torch", on_device=function))

    assert np.mean(mixed_kinds(batches(MIXERS))) == pytest.approx(0.25, abs=0.1)
    assert frozen(batches(MIXERS)) == frozen(batches(MIXERS))
    nested = RandomApply([RandomApply([lambda batch, generator: None])])
    assert np.mean([each is None for each in batches(nested)]) == pytest.approx(0.25, abs=0.1)
    with pytest.raises(fl.ArgumentError, match="no on_device function"):
        batches(RandomApply([MIRROR], 0))


@pytest.mark.parametrize(
    "make",
    [
        lambda: RandomApply([MIRROR], 1.5),
        lambda: RandomApply(MIRROR, UPEND),
        lambda: RandomApply([vision.ToTensor]),
        lambda: RandomChoice([]),
        lambda: RandomChoice(MIRROR),
        *[lambda p=p: RandomChoice([MIRROR, UPEND], p) for p in ([1], [0, 0], [-1, 2], 0.5)],
    ],
)
def test_wrong_arguments_are_refused(make):
    with pytest.raises(fl.ArgumentError):
        make()


MASKED = {"image": IMAGE, "mask": IMAGE[..., 0].astype(int)}


@pytest.mark.parametrize(
    "never",
    [
        lambda step: RandomApply([step], 0),
        lambda step: RandomChoice([[], [vision.RandomGrayscale(0), step]], [1, 0]),
        lambda step: RandomApply([RandomApply([step])], 0),
        lambda step: RandomApply([vision.Views([step])], 0),
    ],
)
@pytest.mark.parametrize(
    ("step", "sample", "options", "message"),
    [
        (MIRROR, MASKED, {}, "would leave the field 'mask'"),
        (vision.Resize(4), (IMAGE, [[0, 0, 2, 2]]), {}, "would leave the field 1"),
        (vision.GaussianBlur(3), (IMAGE, IMAGE), {}, "second view"),
        (vision.RandomErasing(), MASKED, {"input_col": list(MASKED)}, "change the classes"),
    ],
)
def test_a_refusal_does_not_wait_for_its_draw(never, step, sample, options, message):
    with pytest.raises(fl.SampleError, match=message):
        drawn(never(step), sample, 1, **options)


def test_a_function_may_take_away_what_a_later_member_would_refuse():
    (image,) = drawn(RandomApply([lambda sample: sample["image"], MIRROR], 1), MASKED, 1)
    assert np.array_equal(image, IMAGE[:, ::-1])


@pytest.mark.slow
def test_a_torchvision_member_is_checked_by_the_fields_that_it_names():
    flip = pytest.importorskip("torchvision.transforms.v2").RandomHorizontalFlip(1)
    (sample,) = drawn(RandomApply([vision.Torchvision(flip, mask="mask")], 1), MASKED, 1)
    assert np.array_equal(sample["mask"], MASKED["mask"][:, ::-1])
    with pytest.raises(fl.SampleError, match="would leave the field 'mask'"):
        drawn(RandomApply([vision.Torchvision(flip)], 0), MASKED, 1)
