"""Rows that travel as columns have the order, origins and states of rows that travel singly."""

import json
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import frozen

import feedline as fl
from feedline import datasets
from feedline.datasets import blocks
from feedline.datasets.tables import arrow_rows

SIZES = [150, 7, 64, 33, 201, 16]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Each file is one block, as Parquet and as JSON Lines."""
    monkeypatch.setattr(arrow_rows, "_MOST_ROWS", 37)
    monkeypatch.setattr(blocks, "_TABLE_BYTES", 500)
    for number, size in enumerate(SIZES):
        rows = [
            {"n": 1000 * number + n, "text": f"t{n}", "maybe": None if n == 40 else n}
            for n in range(size)
        ]
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / f"{number}.parquet")
        (tmp_path / f"{number}.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in rows))
    return tmp_path


def with_rows_in_files(pipe):
    loader = fl.Loader(pipe.batch(10).collate(), workers=0, with_info=True)
    return [(frozen(batch), [each.index for (each,) in info.origins]) for batch, info in loader]


@pytest.mark.parametrize("buffer_size", [None, 1, 50, 64, 300])
def test_columns_are_shuffled_as_single_rows_are(folder, buffer_size):
    tables = datasets.Parquet(folder / "*.parquet").shuffle(buffer_size)
    lines = datasets.JSONLines(folder / "*.jsonl", scan=False).shuffle(buffer_size)
    assert with_rows_in_files(tables) == with_rows_in_files(lines)


@pytest.mark.parametrize("steps", [1, 6, 23])
@pytest.mark.parametrize("then", [lambda p: p, lambda p: p.skip(0).shuffle(40)])
def test_a_resume_goes_on_within_a_table(folder, steps, then):
    pipe = then(datasets.Parquet(folder / "*.parquet").shuffle(100)).batch(9)
    first, second = fl.Loader(pipe, workers=0), fl.Loader(pipe, workers=0)
    batches = list(islice(first, steps))
    second.load_state_dict(first.state_dict())
    assert batches + list(second) == list(pipe)


def test_small_rows_mix_over_far_more_than_ten_thousand(tmp_path):
    pq.write_table(pa.table({"n": np.arange(300_000)}), tmp_path / "a.parquet")
    pipe = datasets.Parquet(tmp_path / "a.parquet").shuffle().batch(100_000).collate()
    first, *others = (batch["n"] for batch in pipe)
    assert first[:100].max() > 250_000
    assert np.array_equal(np.sort(np.concatenate([first, *others])), np.arange(300_000))


def test_large_rows_fill_a_window_sooner(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "_WINDOW_BYTES", 1000)
    monkeypatch.setattr(blocks, "_LARGEST_WINDOW_BYTES", 21_000)
    pq.write_table(pa.table({"n": range(100), "x": [bytes(920)] * 100}), tmp_path / "a.parquet")
    order = [row["n"] for row in datasets.Parquet(tmp_path / "a.parquet").shuffle()]
    assert sorted(order[:21]) == list(range(21)) != order[:21]
