"""`feedline inspect` over several steps and ranks, with the documents' text."""

import gzip
import json
import sys
from itertools import islice

import numpy as np
import pytest
from click.testing import CliRunner
from saved import write_folder

import feedline as fl
from feedline.cli.inspect import inspect
from feedline.cli.options import load_pipe
from feedline.graph.origins import as_origins
from feedline.graph.rows import Rows

PIPES = """
import feedline as fl
from feedline import datasets

def text(row):
    return row if isinstance(row, str) else row["text"]

def mixed(*sources):
    inputs = {f"in{n}": source.shuffle().map(text) for n, source in enumerate(sources)}
    return fl.mix(inputs, dict.fromkeys(inputs, 1), "never")

def lines():
    plain, packed = datasets.TextLines("a.txt"), datasets.JSONLines("b.jsonl.gz")
    return mixed(plain, packed, datasets.TextLines("a.txt", scan=False)).batch(3)

def tables():
    sources = datasets.Parquet("c.parquet"), datasets.CSV("d.csv")
    return mixed(*sources).sharding_filter(shards=2).batch(3)

def saved():
    return datasets.Arrow("saved").batch(2)

odd = fl.source([{"text": "[red]a\\x1b[2J\\x9b\\n" + "z" * 400, "id": "first"}])
iterated = fl.source(lambda: iter(["a"]))
short = fl.source(range(5)).batch(2)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "shown.py").write_text(PIPES)
    (tmp_path / "a.txt").write_text("".join(f"line {n}\n\n" for n in range(30)))
    rows = "".join(f'{{"text": "object {n}"}}\n' for n in range(30))
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(rows.encode()))
    (tmp_path / "d.csv").write_text("n,text\n" + "".join(f"{n},cell {n}\n" for n in range(30)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield tmp_path
    sys.modules.pop("shown", None)


def run(name, options, status=0):
    result = CliRunner().invoke(inspect, [f"shown:{name}", *options.split()])
    assert result.exit_code == status, (result.output, result.exception)
    return result.output


def write_table(folder):
    import pyarrow.parquet

    table = pyarrow.table({"text": [f"row {n}" for n in range(30)]})
    pyarrow.parquet.write_table(table, folder / "c.parquet", row_group_size=7)


def texts(step):
    return [sample["text"] for row in step["rows"] for sample in row["samples"]]


@pytest.mark.parametrize("name", ["lines", pytest.param("tables", marks=pytest.mark.slow)])
def test_the_text_is_what_each_rank_was_given(name, folder):
    if name == "tables":
        write_table(folder)
    ranks = [fl.Loader(load_pipe(f"shown:{name}"), workers=0, rank=n, world_size=2) for n in (0, 1)]
    given = [list(islice(rank, 6)) for rank in ranks]
    output = run(name, "--step 3-5 --rank all --world-size 2 --text --json")
    found = [(s["step"], s["rank"], texts(s)) for s in map(json.loads, output.splitlines())]
    assert found == [(step, rank, given[rank][step]) for step in (3, 4, 5) for rank in (0, 1)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "name", "word"),
    [
        ("Parquet", "c.parquet", "row"),
        ("JSONLines", "b.jsonl.gz", "object"),
        ("TextLines", "a.txt", "line"),
        ("CSV", "d.csv", "cell"),
    ],
)
def test_a_saved_folder_shows_the_original_files(source, name, word, folder):
    write_table(folder)
    loader = fl.Loader(getattr(fl.datasets, source)(name).batch(30), workers=0)
    next(iter(loader))
    info = loader.info
    codes = (info.index if info._origins is None else info._origins).tolist()
    origins = as_origins([[codes[29], codes[0]], [codes[14]]])
    rows = Rows(np.arange(2, dtype=np.uint64), origins, [1, 2])
    write_folder(folder / "saved", [[rows]], info._codes)
    step = json.loads(run("saved", "--step 0 --text --json"))
    assert texts(step) == [f"{word} {n}" for n in (29, 0, 14)]
    (folder / name).unlink()
    assert run("saved", "--step 0 --text").count("Can't be read") == 3


def test_text_stays_text():
    shown = run("odd", "--step 0 --text").splitlines()[3]
    assert shown.startswith(r"    | [red]a\x1b[2J\x9b\nzz") and shown.endswith("... (412 in all)")
    output = run("odd", "--step 0 --text --json")
    assert output.rstrip().isprintable() and texts(json.loads(output))[0].endswith("z" * 400)


def test_a_field_is_chosen_and_what_cannot_be_read_is_said():
    assert run("odd", "--step 0 --field id").endswith("| first\n")
    assert "not 'body'. Check --field" in run("odd", "--step 0 --field body")
    assert "Can't be read: DataError: an iterable" in run("iterated", "--step 0 --text")


def test_a_range_ends_with_the_epoch():
    output = run("short", f"--step 1-{10**30}", 1)
    assert output.count("Step ") == 2 and "ends before step 3" in output
    for options in "--step 3-1", "--step -1", "--step 1-", "--step 0 --rank some":
        assert "Invalid value" in run("short", options, 2)
