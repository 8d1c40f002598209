"""What a function has made isn't thrown away because a part or a task is full."""

import numpy as np
import pytest

import feedline as fl
from feedline.graph.rows import Rows
from feedline.plan.unused_inputs import MadeInputs, UnusedInputs

MEGABYTE = bytes(1 << 20)


@pytest.fixture
def noted(tmp_path):
    """A function that notes its calls in a file, and what reads that."""
    log = tmp_path / "calls"

    def note(number):
        with open(log, "a") as file:
            file.write(f"{number}\n")
        return number

    return note, lambda: sorted(map(int, log.read_text().split()))


def uneven(number):
    return [(number, n, MEGABYTE) for n in range(7 if number % 10 == 9 else number % 2)]


EXPANSIONS = {
    "flat_map": lambda pipe: pipe.flat_map(uneven),
    "unbatch": lambda pipe: pipe.map(uneven).unbatch(),
    "after a filter": lambda pipe: pipe.filter(lambda n: n % 3 > -1).flat_map(uneven),
}


@pytest.mark.parametrize("expand", EXPANSIONS.values(), ids=EXPANSIONS)
def test_each_input_of_an_expansion_is_made_once(noted, expand):
    note, calls = noted
    loader = fl.Loader(expand(fl.source(range(60)).map(note)), workers=0)
    found = [(row[:2], loader.info.origins[0][0].index) for row in loader]
    assert found == [(row[:2], n) for n in range(60) for row in uneven(n)]
    assert calls() == list(range(60))


@pytest.mark.slow
def test_workers_make_a_long_input_once(noted):
    note, calls = noted
    pipe = fl.source(range(6)).map(note).flat_map(lambda n: (MEGABYTE for _ in range(16)))
    with fl.Loader(pipe, workers=2, epochs=1) as loader:
        assert sum(1 for _ in loader) == 6 * 16
    assert calls() == list(range(6))


def test_a_growing_task_loses_no_large_results(noted):
    note, calls = noted
    pipe = fl.source(range(150)).map(lambda n: (note(n), MEGABYTE)).filter(lambda pair: False)
    assert not list(pipe)
    assert calls() == list(range(150))


def test_unused_inputs_of_many_lanes_take_bounded_memory():
    unused, one = UnusedInputs(), np.zeros(1, np.int64)
    for lane in range(100):
        unused.keep(lane, MadeInputs(range(3, 4), Rows(one, one, [MEGABYTE]), {}))
    assert not unused.take(99, 4)
    kept = [lane for lane in range(100) if unused.take(lane, 3)]
    assert kept == list(range(100 - 31, 100))
