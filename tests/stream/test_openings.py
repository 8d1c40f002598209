"""`interleave`'s short iterables share a lane and long ones go in bulk, which only saves time."""

import json
from collections import Counter
from itertools import count, islice

import pytest
from random_graphs import interleaved

import feedline as fl
from feedline.graph.sequence import SequenceState
from feedline.ops import combining
from feedline.stream import openings
from feedline.stream.local import LocalExecutor


def outputs(number):
    """Mostly few, sometimes none, and now and then more than one part holds, or than two do."""
    length = {20: 300, 45: 700, 46: 600}.get(number, number % 5)
    return [(number, ordinal) for ordinal in range(length)]


def fragile(number):
    for output in outputs(number % 20):
        if number in (17, 33, 34) and output[1] == 1:
            raise ValueError("torn")
        yield output


def steps_of(pipe):
    with fl.Loader(pipe, workers=0, on_error="skip") as loader:
        return [
            (batch, list(loader.info.origins), json.dumps(loader.state_dict()), len(loader.errors))
            for batch in loader
        ]


def test_short_iterables_take_few_lanes_and_are_each_opened_once(monkeypatch):
    lanes, opened, open_lane = [], Counter(), LocalExecutor.open_lane
    monkeypatch.setattr(LocalExecutor, "open_lane", lambda *a: lanes.append(a) or open_lane(*a))
    monkeypatch.setattr("feedline.plan.expansion._PART_SECONDS", 100)
    pipe = fl.source(range(200)).interleave(lambda n: opened.update([n]) or [n, n], 3)
    assert list(pipe) == list(interleaved(([n, n] for n in range(200)), 3, 1))
    assert len(lanes) < 15
    assert set(opened.values()) == {1}


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_long_iterables_among_short_ones_keep_their_turns(workers):
    with fl.Loader(fl.source(range(90)).interleave(outputs, 3, 2), workers=workers) as loader:
        assert list(loader) == list(interleaved(map(outputs, range(90)), 3, 2))


def test_an_input_that_is_used_up_by_reading_loses_no_outputs():
    def opened(number):
        return {"all": outputs(number) if number % 9 else (each for each in outputs(number))}

    pipe = fl.source(range(90)).map(opened).interleave(lambda sample: sample["all"], 3)
    assert list(pipe) == list(interleaved(map(outputs, range(90)), 3, 1))


def test_an_endless_iterable_holds_up_no_later_one():
    pipe = fl.source(range(60)).interleave(lambda n: count(100) if n == 30 else [n], 2)
    assert [n for n in islice(pipe, 200) if n < 100] == [n for n in range(60) if n != 30]


@pytest.mark.slow
@pytest.mark.parametrize("function", [outputs, fragile])
def test_states_origins_and_bad_samples_are_those_of_separate_lanes(function, monkeypatch):
    pipe = fl.source(range(70)).interleave(function, 3).shuffle(5).batch(7)
    shared = steps_of(pipe)
    assert shared[-1][-1] == (3 if function is fragile else 0)
    monkeypatch.setattr(openings, "_SHORT_IN_A_ROW", 1000)
    assert shared == steps_of(pipe)


@pytest.mark.slow
@pytest.mark.parametrize("block_length", [1, 3])
@pytest.mark.parametrize("is_mapped", [False, True])
def test_long_iterables_go_in_bulk_with_the_same_steps(block_length, is_mapped, monkeypatch):
    def long(number):
        yield from range(1000 * number, 1000 * number + 330 + 50 * number)
        if number == 1:
            raise ValueError("torn")

    pipe = fl.source(range(4)).interleave(long, 3, block_length)
    pipe = (pipe.random_map(lambda n, rng: (n, rng.random())) if is_mapped else pipe).batch(37)
    singles, forwarded = [], SequenceState.forwarded
    monkeypatch.setattr(SequenceState, "forwarded", lambda *a: singles.append(1) or forwarded(*a))
    in_bulk = steps_of(pipe)
    assert len(singles) < 500
    monkeypatch.setattr(combining, "_MOST_INPUTS_IN_BULK", 0)
    assert in_bulk == steps_of(pipe)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_an_error_in_the_shared_lane_is_raised_in_its_turn(workers):
    def torn(number):
        yield from [number] * 3
        if number == 150:
            raise ValueError("torn")

    found, pipe = [], fl.source(range(200)).interleave(torn, 4)
    with fl.Loader(pipe, workers=workers) as loader, pytest.raises(fl.SampleError, match="150"):
        found.extend(loader)
    assert found == list(interleaved(([n] * 3 for n in range(152)), 4, 1))
