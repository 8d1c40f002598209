"""Short iterables of `interleave` share a lane, which changes nothing but the cost."""

import json
from collections import Counter
from itertools import count, islice

import pytest

import feedline as fl
from feedline.stream import openings
from feedline.stream.local import LocalExecutor
from tests.support.random_graphs import interleaved


def outputs(number):
    """Mostly few, sometimes none, and now and then more than one part holds, or than two do."""
    length = {20: 300, 45: 700, 46: 600}.get(number, number % 5)
    return [(number, ordinal) for ordinal in range(length)]


def fragile(number):
    for output in outputs(number % 20):
        if number in (17, 33, 34) and output[1] == 1:
            raise ValueError("torn")
        yield output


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


def test_an_endless_iterable_holds_up_no_later_one():
    pipe = fl.source(range(60)).interleave(lambda n: count(100) if n == 30 else [n], 2)
    assert [n for n in islice(pipe, 200) if n < 100] == [n for n in range(60) if n != 30]


@pytest.mark.slow
@pytest.mark.parametrize("function", [outputs, fragile])
def test_states_origins_and_bad_samples_are_those_of_separate_lanes(function, monkeypatch):
    pipe = fl.source(range(70)).interleave(function, 3).shuffle(5).batch(7)

    def steps():
        with fl.Loader(pipe, workers=0, on_error="skip") as loader:
            return [
                (
                    batch,
                    list(loader.info.origins),
                    json.dumps(loader.state_dict()),
                    len(loader.errors),
                )
                for batch in loader
            ]

    shared = steps()
    assert shared[-1][-1] == (3 if function is fragile else 0)
    monkeypatch.setattr(openings, "_SHORT_IN_A_ROW", 1000)
    assert shared == steps()
