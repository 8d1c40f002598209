"""`window` over a table's rows, which it cuts as columns."""

from operator import itemgetter

import pyarrow as pa
import pytest

import feedline as fl


@pytest.mark.slow
def test_runs_are_found_however_the_reads_of_keys_are_cut():
    table = pa.table({"n": range(4100), "run": [n // 7 for n in range(4100)]})
    windows = fl.source(table).window(7, within=itemgetter("run"))
    assert [window[0]["n"] for window in windows] == list(range(0, 4094, 7))


@pytest.mark.parametrize("widths", [(2, 2, 2), (1, 3, 2), (0, 0, 0)])
@pytest.mark.parametrize("has_objects", [False, True])
def test_each_window_has_its_own_copies(widths, has_objects):
    states = pa.array([[n] * width for n, width in enumerate(widths)], pa.list_(pa.int64()))
    table = pa.table({"state": states} | ({"tags": [["a"]] * 3} if has_objects else {}))

    def changed(window):
        for row in window:
            row["state"] += 1
            row.get("tags", []).append("b")
        return [(row["state"].tolist(), row.get("tags")) for row in window]

    rows = [([n + 1] * w, ["a", "b"] if has_objects else None) for n, w in enumerate(widths)]
    (batch,) = fl.source(table).window(2, pad=True).map(changed).batch(3)
    assert batch == [rows[:2], rows[1:], [rows[2]] * 2]
