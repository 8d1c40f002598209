"""`Loader(on_device=...)` and `NormalizeOnDevice`, on the CPU."""

import collections
import dataclasses

import numpy as np
import pytest
import torch

import feedline as fl
from feedline import transforms, vision

MEAN, STDDEV = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
IMAGES = np.random.default_rng(0).integers(0, 256, (4, 6, 5, 3), np.uint8)
NUMBERS = fl.source(range(16)).batch(2).collate()


def draw(batch, generator):
    return torch.randint(1 << 40, (), generator=generator).item()


def drawing(**options):
    return fl.Loader(NUMBERS, output="torch", on_device=draw, **{"workers": 0, **options})


def test_draws_differ_by_seed_epoch_step_and_rank_and_by_nothing_else():
    ranks = [drawing(rank=rank, world_size=2, seed=seed) for rank in (0, 1) for seed in (0, 1)]
    draws = [[*loader, *loader] for loader in ranks]
    assert len(set(np.ravel(draws))) == 4 * 8
    with drawing(rank=1, world_size=2, seed=1, workers=1) as loader:
        assert [*loader, next(iter(loader))] == draws[3][:5]
        resumed = drawing(rank=1, world_size=2, seed=1)
        resumed.load_state_dict(loader.state_dict())
    assert resumed.skip(1) == 1
    assert list(resumed) == draws[3][6:]


@pytest.mark.parametrize("error", [ValueError, StopIteration])
def test_an_error_names_the_step_and_leaves_the_cursor_before_it(error):
    def failing(batch, generator):
        if batch[0] == 6:
            raise error

    loader = fl.Loader(NUMBERS, workers=0, output="torch", on_device=failing)
    with pytest.raises(ValueError if error is ValueError else fl.FeedlineError, match="step 3 of"):
        list(loader)
    replay = fl.Loader(NUMBERS, workers=0)
    replay.load_state_dict(loader.state_dict())
    assert next(iter(replay)).tolist() == [6, 7]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"on_device": draw}, 'needs output="torch"'), ({"on_device": "cuda"}, "must be a function")],
)
def test_wrong_arguments_are_refused(options, message):
    with pytest.raises(fl.ArgumentError, match=message):
        fl.Loader(NUMBERS, **options)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("statistics", [(MEAN, STDDEV), (0.5, 0.25), (MEAN, 0.5)])
def test_it_normalizes_as_the_host_does(statistics, dtype):
    pipe = fl.source((IMAGES, np.arange(4)))
    on_host = pipe.map(vision.ToTensor()).map(transforms.Normalize(*statistics))
    ((expected, _),) = on_host.batch(4).collate()
    normalize = vision.NormalizeOnDevice(*statistics, dtype)
    loader = fl.Loader(pipe.batch(4).collate(), workers=0, output="torch", on_device=normalize)
    ((images, labels),) = loader
    torch.testing.assert_close(images, torch.from_numpy(expected).to(dtype or torch.float32))
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert labels.tolist() == [0, 1, 2, 3]


def test_it_finds_the_images_in_any_container():
    Pair = collections.namedtuple("Pair", "image label")
    Record = dataclasses.make_dataclass("Record", ["image", "label"], frozen=True)
    normalize, images = vision.NormalizeOnDevice(MEAN, STDDEV), torch.from_numpy(IMAGES)
    expected = normalize(images)
    assert normalize([images, 1])[0].equal(expected)
    assert normalize(Pair(images, 1)).image.equal(expected)
    assert normalize(Record(images, 1)).image.equal(expected)
    assert normalize({"jpg": images, "cls": 1})["jpg"].equal(expected)
    assert normalize({"label": 1, "data": images})["data"].equal(expected)


@pytest.mark.parametrize(
    ("batch", "found"),
    [
        (torch.zeros(2, 5, 5, 3), "torch.float32"),
        (torch.zeros(2, 3, 5, 5, dtype=torch.uint8), r"shape \(2, 3, 5, 5\)"),
        (torch.zeros(5, 5, 3, dtype=torch.uint8), r"shape \(5, 5, 3\)"),
        ({"name": ["a"]}, "a list"),
        ((), "a tuple"),
    ],
)
@pytest.mark.parametrize("mean", [MEAN, 0.5])
def test_other_data_is_refused(batch, found, mean):
    with pytest.raises(fl.ArgumentError, match=f"{found}.*leave ToTensor"):
        vision.NormalizeOnDevice(mean, 1)(batch)


def test_a_wrong_dtype_is_refused():
    for dtype in (torch.uint8, "float16"):
        with pytest.raises(fl.ArgumentError, match=r"torch\.bfloat16"):
            vision.NormalizeOnDevice(0, 1, dtype)
