"""The data-frame operations and the traced pipe."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import feedline as fl
from feedline.columns.values import weigh
from feedline.lazy import require

ROWS = [(i, i % 3) for i in range(7)]


def traced(rows=ROWS, size=3):
    return fl.source(rows).to_dataframes_pipe(size, ["i", "j"])


def sizes(pipe):
    return [len(frame) for frame in pipe.raw_iterator()]


@pytest.mark.parametrize(
    "expression",
    [
        lambda d: d["i"] * 2 + d.j,
        lambda d: (1 - d.i) / 2 + 7 // (d.j + 1) + 2**d.j % 3,
        lambda d: (d.i > 2) & ~(d.j == 1) | (d.i <= 0),
        lambda d: np.float32(2) * np.sqrt(abs(-d.i)),
        lambda d: "row " + d.i.astype(str).str.zfill(2),
        lambda d: d.i.map({0: 5}).fillna(value=d.j).clip(upper=4),
        lambda d: d[["i", "j"]].sum(axis=1),
        lambda d: round(d.loc[:, "i"] / 3, 1),
        lambda d: d.apply(lambda row: row.i - row.j, axis=1) + d.i.apply(abs),
        lambda d: d[["i", "j"]].max(axis="columns") + d.iloc[:, 1] + d.eval("i + j"),
        lambda d: d.i.astype(str).str.cat(d.j.astype(str)).str[:1].str.count("1"),
        lambda d: 5,
        lambda d: "text",
    ],
)
def test_tracing_gives_what_pandas_gives(expression):
    pipe, frame = traced(), pd.DataFrame(ROWS, columns=["i", "j"])
    pipe["k"], frame["k"] = expression(pipe), expression(frame)
    pd.testing.assert_frame_equal(pd.concat(pipe.raw_iterator(), ignore_index=True), frame)


@pytest.mark.parametrize(
    "expression",
    [
        lambda d: d.i - d.i.mean(),
        lambda d: d["i"].rank(),
        lambda d: (d.i * 2).cumsum(),
        lambda d: d.i.shift(1),
        lambda d: d.i.rolling(2),
        lambda d: d.i.groupby(d.j),
        lambda d: d.i.to_numpy().std(),
        lambda d: np.max(d.i),
        lambda d: np.add.accumulate(d.i),
        lambda d: d.sort_values("j"),
        lambda d: d.drop_duplicates(),
        lambda d: d.sum(),
        lambda d: d.apply(lambda column: column / column.max()),
        lambda d: d.dropna(axis=1),
        lambda d: d.query("i > i.mean()"),
        lambda d: d.i.isin(d.j),
        lambda d: d.j.astype("category").cat.codes,
        lambda d: d.j.astype(str).str.get_dummies(),
        lambda d: d.i.iloc[0],
        lambda d: d.iloc[:2],
        lambda d: d[:2],
        lambda d: d.i.size,
        lambda d: d.shape[0],
    ],
)
def test_what_looks_across_rows_is_refused(expression):
    with pytest.raises(fl.ArgumentError, match=r"one frame at a time.*beforehand.*map\(fn\)"):
        expression(traced())


def test_statements_take_effect_in_order_and_leave_earlier_pipes_alone():
    pipe = traced()
    before, old = pipe.dataframes_as_tuples(), pipe.i
    pipe.i += 10
    pipe["old"] = old
    pipe.loc[pipe.j == 1, "old"] = -1
    del pipe["j"]
    assert list(pipe[pipe.i < 13].rename(columns=str.upper)) == [(10, 0), (11, -1), (12, 2)]
    assert list(before) == ROWS


@pytest.mark.slow
def test_a_long_trace_runs_in_workers(service):
    pipe = traced(ROWS[:1])
    for _ in range(300):
        pipe["i"] = pipe.i + 1
    with fl.Loader(pipe, address=service) as loader:
        assert list(loader) == [(300, 0)]


def test_rows_unpickle_in_a_new_process():
    row = next(iter(fl.source([(1, 2)]).to_dataframes_pipe(columns=["a", "not a name"])))
    assert type(pickle.loads(pickle.dumps(row))) is type(row)
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer))"
    shown = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(row))
    assert shown == b"Row(a=1, _1=2)\n"


@pytest.mark.parametrize(
    ("elements", "columns", "rows"),
    [
        ([1, 2], [0], [(1,), (2,)]),
        (["ab"], [0], [("ab",)]),
        ([{"a": 1, "b": "x"}], ["a", "b"], [(1, "x")]),
        ([fl.Example(1, 2)], ["data", "target"], [(1, 2)]),
        (np.eye(2), [0, 1], [(1, 0), (0, 1)]),
    ],
)
def test_elements_become_rows(elements, columns, rows):
    pipe = fl.source(elements).to_dataframes_pipe()
    assert (list(next(pipe.raw_iterator()).columns), list(pipe)) == (columns, rows)


@pytest.mark.parametrize("empty", [traced([]), traced().filter(lambda row: False)])
def test_empty_input_gives_empty_output(empty):
    assert list(empty.shuffle().dataframes_per_row().dataframes_concat()) == []
    assert list(empty.batch(2)) == []


@pytest.mark.parametrize("labels", [["name"], ["name", "small"]])
def test_regrouping_keeps_labels_and_dtypes(labels):
    frame = pd.DataFrame(
        {
            "name": list("abcde"),
            "small": np.arange(5, dtype=np.uint8),
            "single": np.linspace(0, 1, 5, dtype=np.float32),
            "kind": pd.Categorical(list("xyxyx")),
            "gaps": pd.array([1, None, 3, 4, 5], "Int64"),
            "when": pd.date_range("2020-01-01", periods=5, tz="UTC"),
            "pixels": list(np.zeros((5, 2, 2))),
        }
    ).set_index(labels)
    pipe = fl.source([frame[:0], frame[:2], frame[2:]]).dataframes_shuffle()
    assert sizes(pipe) == [2, 2, 1]
    pd.testing.assert_frame_equal(pd.concat(pipe.raw_iterator()).sort_index(), frame)


def test_filter_takes_a_traced_mask():
    pipe = traced()
    kept = pipe.filter(pipe.j != 1)
    assert (list(kept), sizes(kept)) == ([row for row in ROWS if row[1] != 1], [3, 2])


def test_shuffle_follows_the_loaders_seed_and_epoch():
    rows = [(i, 0) for i in range(20)]

    def epochs(seed):
        with fl.Loader(traced(rows, 10).shuffle(), workers=0, seed=seed) as loader:
            return list(loader), list(loader)

    first, second = epochs(1)
    assert (first, second) == epochs(1)
    assert sorted(first) == rows != first != second
    assert first != epochs(2)[0]


def test_batches_hold_rows_and_their_frame():
    batches = list(traced().batch(2, drop_last=True))
    assert batches == [ROWS[0:2], ROWS[2:4], ROWS[4:6]]
    assert batches[1].frame.to_dict("split")["index"] == [2, 0]
    assert next(iter(traced().batch(2).collate())).i.tolist() == [0, 1]


def test_collate_converts_the_listed_columns_and_makes_arrays_of_the_rest():
    frames = traced().as_datapipe()
    for batches in (traced().batch(3), frames, frames.batch(1)):
        first = next(iter(batches.collate({"i": sum})))
        assert (first.i, first.j.tolist()) == (3, [0, 1, 2])


def test_ranks_share_the_rows_of_each_step():
    def share(rank):
        with fl.Loader(traced().batch(2), workers=0, rank=rank, world_size=2) as loader:
            return list(loader)

    assert (share(0), share(1)) == ([ROWS[0:2], ROWS[4:6]], [ROWS[2:4], ROWS[6:]])


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda d: d.collate(), r"\.batch\(n\)"),
        (lambda d: d.i + traced().i, "two pipes"),
        (lambda d: d.i > 1 and d.j > 1, "Use &"),
        (lambda d: list(d.i), "not a pipe"),
        (lambda d: d.dropna(inplace=True), "Assign its result"),
        (lambda d: d.pop("i"), "in place"),
        (lambda d: d.dataframes_concat(0), "at least 1"),
        (lambda d: d.to_dataframes_pipe(columns="ab"), "must be a list"),
        (lambda d: d.as_datapipe().repeat().dataframes_shuffle(), "buffer_size"),
        (lambda d: d.batch(2).collate({"i": 1}), "column 'i'"),
        (lambda d: list(d.batch(2).collate({"x": sum})), "no column 'x'"),
        (lambda d: list(fl.source([1]).trace_as_dataframe()), "to_dataframes_pipe"),
    ],
)
def test_misuse_is_named(misuse, words):
    with pytest.raises(fl.FeedlineError, match=words):
        misuse(traced())


def test_a_missing_extra_is_named_with_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match=r"pip install 'pandas>=[\d.]+' 'pyarrow>="):
        traced()
    with pytest.raises(fl.FeedlineError):
        require("pandas", "tables")


def test_a_frame_is_weighed_by_a_few_of_its_rows():
    frame = pd.DataFrame({"number": range(1000), "text": ["x" * 92] * 1000})
    assert 100_000 <= weigh(frame) < 101_000
    assert 0 < weigh(frame.iloc[:0]) < weigh(frame.iloc[:1]) < 1000


@pytest.mark.parametrize("dtype", ["bool", "uint64", "float16", "float32"])
def test_rows_of_one_dtype_become_the_same_frames_without_a_series_for_each_column(
    dtype, monkeypatch
):
    cells = np.array([[0.1, 7], [0, 2], [3, 0], [1, 1]]).astype(dtype)
    cells[0, 1] = 2**64 - 1 if dtype == "uint64" else 1
    frame = pd.DataFrame(cells, index=list("wxyz"), columns=["a", "b"])
    monkeypatch.setattr(pd.DataFrame, "items", None)
    first, second = (batch.frame for batch in fl.source([frame]).trace_as_dataframe().batch(2))
    monkeypatch.undo()
    pd.testing.assert_frame_equal(pd.concat([first, second]), frame, check_exact=True)
    first.columns.name = "changed"
    assert second.columns.name is None
