"""A compressed file is scanned only as far as its samples depend on it."""

import gzip
import json

import pytest
from support import frozen

from feedline import datasets
from feedline.datasets.lines import text

ROWS = 1500


@pytest.fixture
def lines_read(monkeypatch):
    read, decoded = [], text.decoded

    def counted(*arguments):
        for line in decoded(*arguments):
            read.append(line)
            yield line

    monkeypatch.setattr(text, "decoded", counted)
    return read


def written(folder, name, lines):
    """The compressed file, and a plain one, which is always scanned whole."""
    (folder / name).write_text(content := "".join(f"{line}\n" for line in lines))
    (folder / f"{name}.gz").write_bytes(gzip.compress(content.encode()))
    return folder / f"{name}.gz", folder / name


@pytest.mark.parametrize(
    ("columns", "most"),
    [
        (["text"], 101),
        (["text", "late"], 301),
        (["text", "n"], ROWS),
        (["ids"], ROWS),
        (None, ROWS),
    ],
)
def test_json_lines_stop_once_no_column_can_change(columns, most, tmp_path, lines_read):
    rows = [{"text": str(n), "n": n, "ids": [n]} for n in range(ROWS)]
    rows[299]["late"], rows[-1] = "word", {"text": 1, "n": 0.5, "ids": [0.5], "last": 1}
    packed, plain = written(tmp_path, "a.jsonl", map(json.dumps, rows))
    source = datasets.JSONLines(packed, columns)
    assert most - 1 <= len(lines_read) <= most
    assert frozen(list(source)) == frozen(list(datasets.JSONLines(plain, columns)))


@pytest.mark.parametrize("is_typed", [False, True])
def test_csv_stops_if_all_types_are_given(is_typed, tmp_path, lines_read):
    packed, plain = written(tmp_path, "a.csv", ["n,x", *["1,2"] * 2 * ROWS, "1,0.5"])
    types = {"n": int, "x": float} if is_typed else {"n": int}
    source = datasets.CSV(packed, types=types)
    assert (len(lines_read) < 2 * ROWS) == is_typed
    assert frozen(list(source)) == frozen(list(datasets.CSV(plain, types=types)))
