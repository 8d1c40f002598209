"""Sources print what they read, and show a bar while they are made."""

import io
import sys

import numpy as np
import pytest

from feedline import datasets, progress
from feedline.datasets.lines import scans


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("cat/a.jpg", "dog/b.jpg"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(b"image")
    for name in "abc":
        (tmp_path / f"{name}.csv").write_text("x,y\n1,2\n")
    (tmp_path / "a.jsonl").write_text('{"text": "a", "id": 1}\n')
    (tmp_path / "empty.txt").touch()
    (tmp_path / "no rows.tsv").write_text("\t".join("abcdefghij") + "\n")
    np.save("a.npy", np.arange(2000))
    return tmp_path


PRINTED = {
    "CSV @/a.csv and 2 more files: a stream of unknown length; columns x, y": "*.csv",
    "CSV: a stream of unknown length; columns a, b, c, d, e, f, g, h and 2 more": "no rows.tsv",
    "JSONLines @/a.jsonl: 1 element; columns text, id": "a.jsonl",
    "TextLines @/a.csv and 1 more file: 4 elements": "{a,b}.csv",
    "TextLines @/empty.txt: 0 elements": "empty.txt",
    "ImageFolder @/cat/a.jpg and 1 more file: 2 elements": ".",
    "Files @/a.csv and 2 more files: 3 elements": "*.csv",
    "Npy @/a.npy: 2,000 elements": "a.npy",
}


@pytest.mark.parametrize(("text", "paths"), PRINTED.items())
def test_a_source_prints_its_files_length_and_columns(folder, text, paths):
    source = getattr(datasets, text.split()[0].rstrip(":"))(paths)
    assert repr(source) == f"<{text.replace('@', str(folder))}>"


@pytest.mark.slow
def test_parquet_prints_the_length_in_its_footers(folder):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"x": [1, 2]}), "a.parquet")
    expected = f"<Parquet {folder}/a.parquet: a stream of 2 elements; columns x>"
    assert repr(datasets.Parquet("a.parquet")) == expected


@pytest.mark.parametrize("source", [datasets.TarShards, datasets.Files])
def test_no_secret_is_printed(source):
    url = "http://me:hunter2@127.0.0.1:9/a.tar?signature=abcdef"
    text = repr(source(url, storage_options={"token": "opensesame"}))
    assert text.startswith(f"<{source.__name__} http://") and "127.0.0.1:9/a.tar" in text
    assert not any(word in text for word in ("hunter2", "abcdef", "opensesame", "options"))


def test_a_half_built_source_prints():
    assert "Parquet object at" in repr(object.__new__(datasets.Parquet))


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
def test_a_terminal_gets_a_bar_in_place_of_the_log(folder, monkeypatch, caplog, stream):
    monkeypatch.setattr(sys, "stderr", stderr := stream())
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(scans, "_QUIET_SECONDS", 0)
    datasets.TextLines("*.csv")
    lines = [line.rpartition("\r")[2] for line in stderr.getvalue().splitlines()]
    assert any("listing files" in line for line in lines) == (stream is Terminal)
    assert any("scanning" in line and "3 of 3" in line for line in lines) == (stream is Terminal)
    assert bool(caplog.messages) == (stream is not Terminal)
