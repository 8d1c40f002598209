"""Small text and table files that would take hours, or all memory, are refused under a cap."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from text_files import saved, skipping

import feedline as fl
from feedline.datasets import CSV, Arrow, JSONLines, Parquet, TextLines
from feedline.datasets.lines import csv_rows, delimited, json_lines, text
from feedline.datasets.tables import arrow_ipc, parquet

CHILD = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
import feedline as fl
from feedline.datasets import *
for call in sys.argv[1:]:
    try:
        for _ in eval(call):
            pass
    except fl.FeedlineError as error:
        print(repr(str(error)), flush=True)
    else:
        print("read", flush=True)
"""


def check_refusals(folder, expected):
    child = subprocess.run(
        [sys.executable, "-c", CHILD, *expected], cwd=folder, capture_output=True, text=True
    )
    assert child.returncode == 0, child.stdout + child.stderr
    for (call, words), message in zip(expected.items(), child.stdout.splitlines(), strict=True):
        assert words in message, call


def endless(start, piece):
    """Zstandard frames that hold 64 GiB."""
    frame = pa.compress(piece * ((1 << 24) // len(piece)), "zstd", asbytes=True)
    return pa.compress(start, "zstd", asbytes=True) + frame * 4096


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps memory so")
def test_text(tmp_path):
    with saved(tmp_path, "a", "line").open("ab") as file:
        file.truncate(1 << 30)
    saved(tmp_path, endless(b"[1]\n[2]\n", b"a"), "line.jsonl.zst")
    saved(tmp_path, endless(b"a,b\n1,2\n", b","), "line.csv.zst")
    saved(tmp_path, endless(b'a,b\n1,"x\n', b"1," + b"y" * 999 + b"\n"), "quote.csv.zst")
    saved(tmp_path, ",".join(f"c{n}" for n in range(10**6)) + "\n" + "1," * 10**6, "wide")
    saved(tmp_path, "a,b\n1,2\n" + "ab," * 20_000_000, "cells")
    saved(tmp_path, "[" + "[]," * 20_000_000 + "[]]", "lists")
    too_long = "over 67,108,864 characters"
    expected = {
        "TextLines('line', scan=False)": f"line 1: {too_long}",
        "JSONLines('line.jsonl.zst')": f"line 3: {too_long}",
        "CSV('line.csv.zst')": f"line 3: {too_long}",
        "CSV('quote.csv.zst')": "line 2: a quotation mark is not closed within",
        "CSV('wide')": "1,000,000 columns, and the limit is 500,000",
        "CSV('cells')": "line 3: over 4,194,304 cells",
        "JSONLines('lists')": "line 1: over 4,194,304 lists and objects",
    }
    check_refusals(tmp_path, expected)


def write_arrow(path, columns, **options):
    table = pa.table(columns)
    with pa.ipc.new_stream(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as w:
        w.write_table(table)
    return path


def one_list(items):
    return pa.LargeListArray.from_arrays([0, len(items)], items)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps memory so")
def test_tables(tmp_path):
    nulls = pa.Array.from_buffers(pa.null(), 1 << 30, [None])
    starts = np.zeros(1 << 14, np.int32)
    views = pa.ListViewArray.from_arrays(starts, starts + (1 << 16), np.zeros(1 << 16))
    texts = pa.array(["a" * (1 << 20)], pa.string_view())
    buffers = [None, pa.py_buffer(texts.buffers()[1].to_pybytes()[:16] * 4096), texts.buffers()[2]]
    columns = {
        "nulls": one_list(nulls),
        "runs": one_list(pa.RunEndEncodedArray.from_arrays([1 << 30], [0.5])),
        "views": one_list(views),
        "texts": one_list(pa.Array.from_buffers(texts.type, 4096, buffers)),
    }
    expected = {}
    for name, column in columns.items():
        for compression in None, "zstd":
            path = write_arrow(
                tmp_path / f"{name}{compression}", {"x": column}, compression=compression
            )
            expected[f"Arrow({path.name!r}).batch(1).collate()"] = "the limit is 1,073,741,824"
    zeros = one_list(pa.array(np.zeros(1 << 23, np.int8)))
    pq.write_table(pa.table({str(n): zeros for n in range(20)}), tmp_path / "zeros")
    expected["Parquet('zeros')"] = "the limit is 1,073,741,824"
    # Each of these rows is within the limit.
    repeated = {"x": pa.DictionaryArray.from_arrays(starts, ["a" * (1 << 23)])}
    write_arrow(tmp_path / "repeated", repeated, compression="zstd")
    pq.write_table(
        pa.table(repeated),
        tmp_path / "p",
        store_schema=False,
        dictionary_pagesize_limit=1 << 30,
        write_statistics=False,
    )
    expected |= {"Arrow('repeated')": "read", "Parquet('p').take(20)": "read"}
    check_refusals(tmp_path, expected)


def test_the_pages_that_are_held_together_have_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "LARGEST_PAGES", 100_000)
    table = pa.table({name: np.arange(10_000) for name in "ab"})
    pq.write_table(table, tmp_path / "large", use_dictionary=False)
    pq.write_table(table, tmp_path / "small", use_dictionary=False, data_page_size=1000)
    assert len(list(Parquet(tmp_path / "small"))) == 10_000
    assert len(list(Parquet(tmp_path / "large", ["a"]))) == 10_000
    with pytest.raises(fl.SampleError, match=r"pages unpack to 160,0\d\d bytes.*columns="):
        list(Parquet(tmp_path / "large"))


def test_dictionaries_count_towards_a_record_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_ipc, "LARGEST_BATCH", 100_000)
    columns = {name: pa.array(["a" * 60_000]).dictionary_encode() for name in "ab"}
    with pytest.raises(fl.SampleError, match="the limit is 100,000"):
        list(Arrow(write_arrow(tmp_path / "t", columns, compression="zstd")))


@pytest.mark.parametrize("scan", [True, False])
def test_only_a_compressed_file_is_given_up_for_its_long_lines(tmp_path, monkeypatch, scan):
    monkeypatch.setattr(text, "LONGEST_LINE", 10)
    monkeypatch.setattr(text, "MOST_PASSED_OVER", 15)
    body = b"a\n%s\nb\n%s\nc\n" % (b"x" * 50, b"y" * 50)
    assert skipping(TextLines(saved(tmp_path, body), scan=scan))[0] == ["a", "b", "c"]
    rows, errors = skipping(
        TextLines(saved(tmp_path, pa.compress(body, "zstd", asbytes=True), "a.zst"), scan=scan)
    )
    assert rows == ["a", "b"] and "line 4: " in errors[-1] and "rest of the file" in errors[-1]


def test_what_is_within_quotes_counts_towards_no_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "MOST_CONTAINERS", 2)
    rows, (error,) = skipping(JSONLines(saved(tmp_path, '["\\\\", "\\"[[{"]\n[[], {}]\n')))
    assert rows == [["\\", '"[[{']] and "line 2: over 2 lists" in error
    monkeypatch.setattr(csv_rows, "MOST_CELLS_IN_ROW", 3)
    rows, (error,) = skipping(CSV(saved(tmp_path, 'a,b\n1,2,3,4\n5,",,,,"\n')))
    assert rows == [{"a": 5, "b": ",,,,"}] and "line 2: over 3 cells" in error


def test_some_columns_of_a_file_that_is_too_wide_can_be_read(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "MOST_COLUMNS", 2)
    with pytest.raises(fl.DataError, match=r"3 columns, and the limit is 2.*columns="):
        CSV(path := saved(tmp_path, "a,b,c\n1,2,3\n"))
    assert list(CSV(path, ["c"])) == [{"c": 3}]
