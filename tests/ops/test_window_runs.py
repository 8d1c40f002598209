"""Windows are cut from whole runs and columns, and a batch of them collates field by field."""

from itertools import islice
from operator import itemgetter

import numpy as np
import pytest

import feedline as fl
from feedline.columns import values
from feedline.graph.reader import Reader
from feedline.ops import windowing

LENGTHS = 40, 1, 2, 7, 3, 31, 4
ROWS = [
    {"run": f"r{run % 2}", "n": n, "x": np.full(2, n, "f4")}
    for run, length in enumerate(LENGTHS)
    for n in range(length)
]
SOURCES = {"indexed": fl.source(ROWS), "stream": fl.source(ROWS).filter(lambda row: True)}
either = pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
run_of = itemgetter("run")


def steps_of(pipe, state=None, **options):
    with fl.Loader(pipe, seed=0, **{"workers": 0} | options) as loader:
        if state:
            loader.load_state_dict(state)
        return [
            (repr(batch), loader.info.origins, len(loader.errors), loader.state_dict())
            for batch in loader
        ]


@pytest.mark.slow
@pytest.mark.parametrize(("most", "within"), [(1, run_of), (5, None), (1000, run_of)])
def test_runs_give_the_windows_and_states_of_single_elements(most, within, monkeypatch):
    def cut_short(reader, peek=Reader.peek):
        return run.cut(0, most) if hasattr(run := peek(reader), "cut") else run

    monkeypatch.setattr(Reader, "peek", cut_short)
    monkeypatch.setattr(windowing, "_BYTES_AT_ONCE", 1000)
    source = SOURCES["stream"].map(lambda row: row | {"n": row["n"] + 0 // (row["n"] - 20)})
    options = {"on_error": "skip", "max_errors": 9}
    # After a filter, a state holds the snapshot of each step if windows are this short.
    for size, stride, pad in [(1, 3, False), (2, 9, True), (3, 2, True), (5, 3, False)]:
        pipe = source.window(size, stride, within=within, pad=pad).batch(1)
        monkeypatch.setattr(windowing.Window, "in_bulk", False)
        expected = steps_of(pipe, **options)
        monkeypatch.setattr(windowing.Window, "in_bulk", True)
        assert steps_of(pipe, **options) == expected
        for done in range(1, len(expected), len(expected) // 3 + 1):
            resumed = steps_of(pipe, expected[done - 1][-1], **options)
            assert [step[:2] for step in resumed] == [step[:2] for step in expected[done:]]


@either
@pytest.mark.parametrize("optimize", "01")
def test_a_batch_of_windows_collates_field_by_field(source, optimize, monkeypatch):
    monkeypatch.setenv("FEEDLINE_OPTIMIZE", optimize)
    batch = next(iter(source.window(3, within=run_of).batch(2).collate()))
    assert batch["n"].tolist() == [[0, 1, 2], [1, 2, 3]]
    assert (batch["x"].shape, batch["x"].dtype) == ((2, 3, 2), "f4")
    assert batch["run"] == [["r0"] * 3] * 2


@either
@pytest.mark.parametrize(
    "between",
    [
        lambda pipe: pipe.shuffle(8).skip(0),
        lambda pipe: pipe.filter(lambda window: window[0]["n"] % 4 == 0),
        lambda pipe: fl.mix([pipe, pipe.take(9)], [1, 1]),
    ],
)
def test_windows_stay_windows_while_they_are_only_passed_on(source, between):
    windows = between(source.window(3, 6, pad=True))
    assert repr(list(windows.batch(4).collate())) == repr(
        list(windows.collate().batch(4).collate())
    )


def test_the_lists_that_a_map_returns_are_not_windows():
    (batch,) = fl.source([{"n": 0}, {"n": 1}]).window(2).map(list).batch(1).collate()
    assert batch == [[{"n": 0}, {"n": 1}]]


def test_a_window_that_cannot_be_stacked_is_named():
    rows = [{"x": np.zeros(1 + (n == 5))} for n in range(6)]
    with pytest.raises(fl.SampleError, match=r"Window 1 can.t be.*\['x'\] has shape \(2,\)"):
        list(fl.source(rows).window(3, 3).batch(2).collate())


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("size", [3, 200])
def test_a_buffer_may_hold_stacked_windows_beside_those_of_a_resume(size, workers, monkeypatch):
    pipe = SOURCES["stream"].window(size, within=run_of, pad=True).shuffle(6).batch(4).collate()
    monkeypatch.setenv("FEEDLINE_OPTIMIZE", "0")
    expected = steps_of(pipe)
    monkeypatch.setenv("FEEDLINE_OPTIMIZE", "1")
    assert steps_of(pipe, workers=workers) == expected
    assert steps_of(pipe, expected[14][-1], workers=workers) == expected[15:]


def test_a_stream_copies_no_row_for_each_of_its_windows(monkeypatch):
    pipe = SOURCES["stream"].window(8, within=run_of).batch(16).collate()
    copies, copy = [], values.safe_copy
    monkeypatch.setattr(values, "safe_copy", lambda value: copies.append(1) or copy(value))
    assert sum(len(batch["n"]) for batch in islice(pipe, 9)) == 57
    assert 0 < len(copies) < 3 * len(ROWS)


@pytest.mark.parametrize("in_bulk", [False, True])
def test_before_a_zip_a_bad_sample_fails_its_windows(in_bulk, monkeypatch):
    monkeypatch.setattr(windowing.Window, "in_bulk", in_bulk)
    numbers = fl.source(lambda: iter(range(6))).map(lambda n: n + 0 // (n - 2))
    pairs = numbers.window(2).zip(fl.source(range(5)))
    with fl.Loader(pairs, workers=0, on_error="skip", max_errors=2) as loader:
        assert list(loader) == [([0, 1], 0), ([3, 4], 3), ([4, 5], 4)]
