"""Samples with several views of one scene, or from several cameras."""

import collections

import numpy as np
import pytest
from support import frozen

import feedline as fl
from feedline import transforms, vision

LEFT, RIGHT = np.random.default_rng(0).integers(0, 256, (2, 12, 16, 3), np.uint8)
SMALL, GREY = RIGHT[:6, :8], LEFT[..., 0]
MEAN, STDDEV = (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)
Pair = collections.namedtuple("Pair", "left right")


def normalized(image):
    return transforms.Normalize(MEAN, STDDEV)(vision.ToTensor()(image))


def prepared(samples, **options):
    pipe = fl.source(samples).map(vision.ToTensor(), **options)
    return pipe.map(transforms.Normalize(MEAN, STDDEV), **options)


LAYOUTS = [
    lambda f: (f(LEFT), f(RIGHT)),
    lambda f: Pair(f(LEFT), f(RIGHT)),
    lambda f: (f(LEFT), f(RIGHT), f(SMALL), 7),
    lambda f: (f(LEFT), GREY, f(RIGHT)),
    lambda f: fl.Example((f(LEFT), f(SMALL)), 7),
    lambda f: ((f(LEFT), 7), (f(RIGHT), 7)),
    lambda f: {"data": (f(LEFT), f(RIGHT)), "id": 7},
    lambda f: fl.Example(f(LEFT), RIGHT),
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_view_is_converted_and_nothing_else(layout):
    pipe, expected = prepared([layout(np.copy)] * 2), [layout(normalized)] * 2
    assert frozen(list(pipe)) == frozen(expected)
    assert frozen(pipe.batch(2).collate()[0]) == frozen(fl.source(expected).batch(2).collate()[0])


def test_views_in_columns_are_normalized():
    first, second = (np.stack([vision.ToTensor()(image)] * 2) for image in (LEFT, RIGHT))
    pipe = fl.source((first, second)).map(transforms.Normalize(MEAN, STDDEV))
    ((left, right),) = pipe.batch(2).collate()
    assert frozen([left[1], right[1]]) == frozen([normalized(LEFT), normalized(RIGHT)])


def test_listed_fields_keep_their_keys():
    pipe = prepared([{"left": LEFT, "id": 7, "right": RIGHT}], input_col=["left", "right"])
    (batch,) = pipe.batch(1).collate()
    assert list(batch) == ["left", "id", "right"]
    assert frozen(batch["right"][0]) == frozen(normalized(RIGHT))


def test_listed_views_get_one_draw_of_colours():
    pipe = fl.source([(LEFT, LEFT)] * 4).map(vision.ColorJitter(0.5, 0.5), input_col=[0, 1])
    assert all(np.array_equal(left, right) for left, right in pipe)
    assert len({left.tobytes() for left, _ in pipe}) == 4


@pytest.mark.parametrize(
    ("transform", "sample"),
    [
        (vision.ToTensor(), (GREY, GREY)),
        (transforms.Normalize(1, 2), (np.ones((1, 8, 8)), np.ones((1, 8, 8)))),
        (transforms.Normalize(1, 2), (np.ones((20, 17, 3)), np.ones((10, 17, 3)))),
        (vision.ColorJitter(0.5), (LEFT, RIGHT)),
        (vision.RandomHorizontalFlip(), (LEFT, SMALL)),
    ],
)
def test_what_may_or_may_not_be_a_view_is_refused(transform, sample):
    with pytest.raises(fl.SampleError, match=r"input_col=\[.*input_col=0"):
        list(fl.source([sample]).map(transform))
    ((_, second),) = fl.source([sample]).map(transform, input_col=0)
    assert frozen(second) == frozen(sample[1])


@pytest.mark.parametrize("shape", [(5,), (5, 3)])
def test_the_targets_of_features_are_not_normalized(shape):
    ((x, y),) = fl.source([(np.ones(shape), np.ones(shape))]).map(transforms.Normalize(1, 2))
    assert (x.max(), y.min()) == (0, 1)


@pytest.mark.slow
def test_every_view_is_normalized_on_the_device():
    import torch

    def batch(sample, **options):
        on_device = vision.NormalizeOnDevice(MEAN, STDDEV, **options)
        pipe = fl.source([sample]).batch(1).collate()
        return next(iter(fl.Loader(pipe, workers=0, output="torch", on_device=on_device)))

    expected = torch.from_numpy(normalized(RIGHT))[None]
    for found in (
        batch((LEFT, RIGHT, 7))[1],
        batch(((LEFT, RIGHT), 7))[0][1],
        batch({"left": LEFT, "right": RIGHT})["right"],
        batch({"id": 7, "a": LEFT, "b": RIGHT}, input_col=["a", "b"])["b"],
    ):
        torch.testing.assert_close(found, expected)
    assert batch((LEFT, RIGHT), input_col=0)[1].dtype == torch.uint8
    assert batch({"image": LEFT, "mask": RIGHT})["mask"].dtype == torch.uint8
    with pytest.raises(fl.ArgumentError, match="no field 'c'"):
        batch({"a": LEFT}, input_col="c")
