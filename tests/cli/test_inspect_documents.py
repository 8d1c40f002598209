"""`feedline inspect` over several steps and ranks, with the documents' text."""

import gzip
import json
import sys
from itertools import islice

import pytest
from click.testing import CliRunner

import feedline as fl
from feedline.cli.inspect import inspect
from feedline.cli.options import load_pipe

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
    rows = getattr(fl.datasets, source)(name).shuffle()
    rows.map(lambda row: row if isinstance(row, str) else row["text"]).batch(5).save(
        "saved", workers=0
    )
    steps = map(json.loads, run("saved", "--step 0-2 --text --json").splitlines())
    shown = [text for step in steps for text in texts(step)]
    assert shown == [text for batch in fl.datasets.Arrow("saved") for text in batch]
    assert sorted(shown) == sorted(f"{word} {n}" for n in range(30))
    (folder / name).unlink()
    assert run("saved", "--step 0 --text").count("Can't be read") == 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "name", "options"),
    [
        ("TextLines", "a.txt", {"keep_blank": True}),
        ("TextLines", "a.txt", {"keep_blank": True, "scan": False}),
        ("TextLines", "d.csv", {}),
        ("CSV", "d.csv", {"skip_rows": 1}),
        ("CSV", "d.csv", {"names": ["n", "text"], "types": {"n": str}}),
    ],
)
def test_a_saved_folder_shows_no_row_that_was_counted_otherwise(source, name, options):
    getattr(fl.datasets, source)(name, **options).save("saved", workers=0)
    assert run("saved", "--step 1 --text").count("may have counted rows otherwise") == 2


@pytest.mark.slow
def test_a_saved_folder_shows_no_row_of_a_changed_file(folder):
    fl.datasets.TextLines("a.txt").save("saved", workers=0)
    (folder / "a.txt").write_text("a new line\n" + (folder / "a.txt").read_text())
    assert run("saved", "--step 1 --text").count("has changed since the save") == 2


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
