import time
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl

quick = settings(derandomize=True, deadline=None, max_examples=80)


def steps_of(pipe, world_size, epoch=0):
    """For each step, each rank's real samples and its count of fillers."""
    streams = []
    for rank in range(world_size):
        loader = fl.Loader(pipe, workers=0, rank=rank, world_size=world_size)
        loader.set_epoch(epoch)
        length, stream = len(loader), []
        for element in loader:
            rows, padding = np.atleast_1d(element).tolist(), loader.info.padding
            assert rows == loader.info.index.tolist()
            stream.append((rows[: len(rows) - padding], padding))
        assert len(stream) == length
        streams.append(stream)
    return list(zip(*streams, strict=True))


def samples_in(steps):
    return [sample for step in steps for real, _ in step for sample in real]


def shuffled(length):
    return fl.source(np.arange(length)).shuffle()


@quick
@given(
    st.integers(0, 30),
    st.integers(1, 5),
    st.integers(1, 4),
    st.sampled_from(["keep", "pad", "drop"]),
)
def test_every_sample_comes_once_in_contiguous_even_shares(length, size, world_size, last):
    steps = steps_of(shuffled(length).batch(size, last=last).collate(), world_size)
    kept = length - length % (size * world_size) if last == "drop" else length
    assert samples_in(steps) == list(shuffled(length))[:kept]
    is_evened = last == "keep" and size > 1 and 0 < length % (size * world_size) < world_size
    assert all(len(real) == size for step in steps[: -1 - is_evened] for real, _ in step)
    if last == "keep" and size > 1 and length >= world_size:
        assert not any(padding for step in steps for _, padding in step)
    for step in steps:
        counts = [len(real) for real, _ in step]
        assert max(counts) - min(counts) <= 1
        fillers = [size - count if last == "pad" else int(not count) for count in counts]
        assert [padding for _, padding in step] == fillers


@quick
@given(st.integers(1, 20), st.integers(1, 4), st.integers(1, 3))
def test_rollover_loses_nothing_between_epochs(length, size, world_size):
    pipe = shuffled(length).batch(size, last="rollover").collate()
    got = [x for epoch in range(3) for x in samples_in(steps_of(pipe, world_size, epoch))]
    stream = [x for epoch in range(3) for x in samples_in(steps_of(shuffled(length), 1, epoch))]
    assert got == stream[: len(stream) - len(stream) % (size * world_size)]


@quick
@given(st.integers(0, 20), st.integers(1, 5))
def test_without_a_batch_elements_are_dealt_in_turn(length, world_size):
    steps = steps_of(shuffled(length), world_size)
    assert samples_in(steps) == list(shuffled(length))
    assert len(steps) == -(-length // world_size)


def test_take_skip_and_repeat_after_the_split_count_steps():
    pipe = fl.source(range(11)).batch(2)
    steps = steps_of(pipe, 2)
    assert steps_of(pipe.skip(1).repeat(3).collate().take(5), 2) == (steps[1:] * 3)[:5]
    assert steps_of(pipe.take(2).repeat().skip(1).take(4), 2) == (steps[:2] * 3)[1:5]


def test_sharding_filter_replaces_the_split():
    pipe = fl.source(range(5)).sharding_filter().batch(2).repeat().take(3)
    streams = [list(fl.Loader(pipe, workers=0, rank=rank, world_size=2)) for rank in (0, 1)]
    assert streams == [[[0, 2], [4], [0, 2]], [[1, 3]] * 3]


def test_the_environment_is_read_at_first_use_and_arguments_win(monkeypatch):
    pipe = fl.source(range(4))
    loader = fl.Loader(pipe, workers=0)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert list(loader) == [1, 3]
    assert list(fl.Loader(pipe, workers=0, rank=0)) == [0, 2]
    assert list(fl.Loader(pipe, workers=0, world_size=1)) == list(pipe) == [0, 1, 2, 3]


@pytest.mark.parametrize(("rank", "message"), [("", "unknown"), ("2", "above"), ("x", "whole")])
def test_a_wrong_rank_is_refused(monkeypatch, rank, message):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(fl.ArgumentError, match=message):
        list(fl.Loader(fl.source([1]), workers=0))


def test_a_loader_tells_its_present_ranks_and_settles_none(monkeypatch):
    loader = fl.Loader(fl.source(range(8)), workers=0)
    assert (loader.rank, loader.world_size) == (0, 1)
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert (loader.rank, loader.world_size, list(loader)) == (2, 4, [2, 6])
    with pytest.raises(AttributeError):
        loader.rank = 0


def corpora(count):
    return [fl.source([number] * 600) for number in range(count)]


@pytest.mark.parametrize(
    "pipe",
    [
        fl.mix([corpus.sharding_filter() for corpus in corpora(2)], [1, 1]),
        fl.mix(corpora(2), [1, 1]).shuffle().sharding_filter(),
        fl.mix(corpora(2), [2, 1]).sharding_filter(),
    ],
)
def test_every_rank_gets_the_whole_mix(pipe):
    assert set(fl.Loader(pipe.repeat().take(40), workers=0, rank=1, world_size=2)) == {0, 1}


def costly(n):
    time.sleep(0.002)
    return True


@pytest.mark.parametrize(
    ("pipe", "rank", "world_size", "count"),
    [
        (fl.source(range(60)).filter(costly), 0, 2, 1),
        (fl.source(range(60)).filter(costly), 1, 2, 0),
        (fl.source(range(60)).filter(costly), 0, 1, 0),
        (fl.source(range(60)).map(costly), 0, 2, 0),
        (fl.source(range(60)).filter(bool).map(costly).map(costly).map(costly), 0, 2, 0),
        (fl.source(range(60)).filter(costly).sharding_filter(shards=2), 0, 2, 0),
    ],
)
def test_ranks_that_repeat_much_work_say_so_once(
    pipe, rank, world_size, count, monkeypatch, recwarn
):
    monkeypatch.setattr("feedline.client.stats._SECONDS_TO_JUDGE", 0.1)
    monkeypatch.setattr("feedline.client.loader._REPORT_SECONDS", 0)
    warnings.simplefilter("always")
    loader = fl.Loader(
        pipe.batch(2), workers=0, rank=rank, world_size=world_size, equal_steps=False
    )
    assert list(loader) == list(loader)
    advice = [str(each.message) for each in recwarn if "share=True" in str(each.message)]
    assert len(advice) == count
    assert all("filter(costly)" in text and "shards=n" in text for text in advice)
