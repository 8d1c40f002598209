"""Faults of order and content that users of other loaders meet."""

import collections
import dataclasses
import os
import time

import numpy as np
import pytest
from real_processes import wait_until

import feedline as fl
from feedline.protocol.codec import Codec


def test_each_rank_sees_every_class_of_sorted_data():
    pipe = fl.source(np.arange(1000) // 100).shuffle().batch(50).collate()
    for rank in range(4):
        first = next(iter(fl.Loader(pipe, workers=0, rank=rank, world_size=4)))
        assert len(set(first.tolist())) >= 9


def test_seeds_share_no_shuffle_an_epoch_apart():
    loaders = [fl.Loader(fl.source(range(50)).shuffle(), workers=0, seed=seed) for seed in range(4)]
    assert len({tuple(loader) for loader in loaders for _ in range(4)}) == 16


def test_unequal_shards_and_a_filter_leave_three_ranks_in_step():
    shards = fl.source([range(100), range(100, 117)]).flat_map(iter)
    pipe = shards.filter(lambda n: n >= 90).batch(4)
    steps = [len([*fl.Loader(pipe, workers=0, rank=rank, world_size=3)]) for rank in range(3)]
    assert steps == [3, 3, 3]


@pytest.mark.parametrize("world_size", [2, 4, 32])
def test_each_validation_sample_counts_once(world_size):
    counted = []
    for rank in range(world_size):
        loader = fl.Loader(
            fl.source(range(21)).batch(4), workers=0, rank=rank, world_size=world_size
        )
        counted += [n for batch in loader for n in batch[: len(batch) - loader.info.padding]]
    assert sorted(counted) == list(range(21))


def test_other_workers_go_on_past_a_slow_sample_and_order_holds(tmp_path):
    def read(n):
        while n == 0 and len(os.listdir(tmp_path)) < 10:
            time.sleep(0.01)
        (tmp_path / str(n)).touch()
        return n

    with fl.Loader(fl.source(range(40)).map(read).batch(1), workers=2) as loader:
        assert list(loader) == [[n] for n in range(40)]


@pytest.mark.parametrize("finish", [lambda pipe: pipe, lambda pipe: pipe.filter(bool)])
def test_the_next_epochs_first_batch_is_made_before_it_is_asked_for(tmp_path, finish):
    def read(n):
        (tmp_path / f"{fl.context().epoch}-{n}").touch()
        return True

    with fl.Loader(finish(fl.source(range(40)).map(read)).batch(4), workers=2) as loader:
        list(loader)
        wait_until((tmp_path / "1-3").exists)


def test_200_small_arrays_cost_the_trainer_no_more_frames_or_buffers_than_one():
    codec, dtypes = Codec(), [np.float32, np.int64]
    frames = codec.encode({str(n): np.ones((8, n + 1), dtypes[n % 2]) for n in range(200)})
    assert len(frames) == len(codec.encode(np.ones(8)))
    assert len({id(array.base) for array in codec.decode(frames).values()}) == 1


def test_an_odd_shape_in_a_nested_field_is_named():
    samples = [{"meta": {"box": np.zeros((2, 5 if n == 6 else 4))}} for n in range(8)]
    loader = fl.Loader(fl.source(samples).shuffle().batch(8).collate(), workers=1)
    with loader, pytest.raises(fl.SampleError) as caught:
        list(loader)
    assert caught.value.index == 6
    assert all(text in str(caught.value) for text in ("meta", "box", "(2, 4)", "(2, 5)"))


def test_types_survive_collation_and_the_journey():
    Pair = collections.namedtuple("Pair", "text nothing")

    @dataclasses.dataclass
    class Sample:
        pair: Pair
        numbers: collections.OrderedDict

    samples = [
        Sample(Pair(text, None), collections.OrderedDict(x=number))
        for text, number in [("a", 1), ("a longer one", 2.5)]
    ]
    with fl.Loader(fl.source(samples).batch(2).collate(), workers=1) as loader:
        (batch,) = loader
    kinds = type(batch), type(batch.pair), type(batch.numbers)
    assert kinds == (Sample, Pair, collections.OrderedDict)
    assert batch.pair.text == ["a", "a longer one"] and batch.pair.nothing in (None, [None, None])
    assert batch.numbers["x"].tolist() == [1, 2.5]


def test_only_bad_samples_stop_at_max_errors_and_show_the_first():
    pipe = fl.source(range(1000)).map(lambda n: [][n]).batch(4)
    loader = fl.Loader(pipe, workers=2, on_error="skip", max_errors=3)
    with loader, pytest.raises(fl.SampleError, match=r"(?s)sample 0: IndexError.*max_errors=3"):
        list(loader)
