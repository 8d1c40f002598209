import errno
import json
import os
import queue
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import feedline as fl
from feedline.fingerprint import lasting
from feedline.saving import writing

pytest.importorskip("pyarrow")
SUPPORT = Path(__file__).parent.parent / "support"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(writing, "LARGEST_FILE", 2000)


def ids(number):
    return np.arange(number % 9, dtype=np.int32) + 128_000


def plain(pipe):
    return [np.asarray(element).tolist() for element in pipe]


def data(folder):
    return {file.name: file.read_bytes() for file in Path(folder).glob("*.arrow")}


def times(folder):
    return {file.name: file.stat().st_mtime_ns for file in Path(folder).iterdir()}


def numbers(count=300):
    return fl.source(range(count))


PIPES = {
    "random access": lambda: numbers().map(ids),
    "filtered": lambda: numbers().filter(lambda n: n % 3 > 0).map(ids),
    "expanded": lambda: numbers(6).flat_map(lambda n: range(60 * n, 60 * n + 60)).map(ids),
    "buffered": lambda: numbers().filter(bool).skip(0).shuffle(40).map(ids),
    "drawn": lambda: numbers().shuffle().map(lambda n: np.full(n % 9, random.random())),
    "batched": lambda: numbers(900).batch(3).collate(),
    "mixed": lambda: fl.mix({"a": numbers(), "b": numbers().filter(bool)}, {"a": 1, "b": 2}).map(
        ids
    ),
}


def fill_disk_at(monkeypatch, count):
    """The disk is full when that file would get its name. Returns the files so far."""
    calls = []

    def replace(source, target):
        calls.append(target)
        if len(calls) == count:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.rename(source, target)

    monkeypatch.setattr(os, "replace", replace)
    return calls


@pytest.mark.slow
@pytest.mark.parametrize("name", PIPES)
def test_a_save_has_the_pipes_elements_and_goes_on_after_a_full_disk(name, monkeypatch):
    pipe = PIPES[name]()
    calls = fill_disk_at(monkeypatch, 0)
    assert plain(pipe.save("whole", workers=0)) == plain(pipe)
    assert len(data("whole")) > 2
    for count in range(len(calls), 0, -1 if name == "random access" else -5):
        with monkeypatch.context() as patch, pytest.raises(fl.DataError, match="No space"):
            fill_disk_at(patch, count)
            pipe.save(f"cut{count}", workers=0)
        with pytest.raises(fl.FeedlineError):
            fl.datasets.Arrow(f"cut{count}")
        pipe.save(f"cut{count}", workers=0)
        assert data(f"cut{count}") == data("whole")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["drawn", "buffered"])
def test_workers_give_the_same_bytes(name):
    PIPES[name]().save("alone", workers=0)
    PIPES[name]().save("out", workers=2)
    assert data("out") == data("alone")


def test_finished_files_are_not_made_again(monkeypatch):
    pipe = numbers().map(ids)
    with monkeypatch.context() as patch, pytest.raises(fl.DataError):
        fill_disk_at(patch, 4)
        pipe.save("out", workers=0)
    with pytest.raises(fl.ArgumentError, match="unfinished"):
        numbers().save("out", workers=0)
    before, first = times("out"), "part-000000.arrow"
    assert plain(pipe.save("out", workers=0)) == plain(pipe)
    assert times("out")[first] == before[first]


def test_overwrite_mends_a_damaged_folder():
    numbers().save("out", workers=0)
    os.unlink("out/part-000000.arrow")
    with pytest.raises(fl.DataError, match="overwrite=True"):
        numbers().save("out", workers=0)
    assert list(numbers().save("out", workers=0, overwrite=True)) == list(range(300))


def test_origins_are_the_pipes():
    Path("lines.txt").write_text("a\nbb\nccc\n")
    saved = fl.datasets.TextLines("lines.txt").skip(1).map(len).save("out", workers=0)
    ((_, info),) = fl.Loader(saved.batch(2), workers=0, with_info=True)
    assert info.origins == [[(None, os.path.abspath("lines.txt"), row)] for row in (1, 2)]


def test_an_empty_pipe_is_saved():
    assert list(numbers(3).filter(lambda n: n > 5).save("out", workers=0)) == []


def test_what_does_not_matter_leaves_the_folder_alone(monkeypatch):
    Path("lines.txt").write_text("a\nbb\n")
    Path("deeper").mkdir()
    fl.datasets.TextLines("lines.txt").map(lambda line: len(line)).save("out", workers=0)
    before = times("out")
    monkeypatch.chdir("deeper")
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    again = fl.datasets.TextLines("../lines.txt").map(lambda line: len(line))
    assert list(again.save("../out", workers=3, overwrite=True)) == [1, 2]
    assert times("../out") == before


def test_a_field_may_be_named_like_the_folder_of_saves():
    pipe = fl.source([{"tokens": 1}]).map(lambda row: row["tokens"])
    for name in ("a", "b", "a", "b"):
        assert list(pipe.save(f"tokens/{name}", workers=0)) == [1]


@pytest.mark.parametrize(
    "make",
    [
        lambda: fl.datasets.TextLines("texts/a.txt"),
        lambda: numbers(1).map(lambda n: Path("texts/a.txt").read_text()),
        lambda: numbers(1).map(lambda n: Path("texts", "a" + ".txt" * (n + 1)).read_text()),
        lambda: fl.source(["texts/a.txt"] * 70).read_files().map(lambda pair: pair[1].decode()),
    ],
    ids=["source", "named in code", "in a named folder", "named in data"],
)
def test_a_changed_file_is_refused(make):
    Path("texts").mkdir()
    Path("texts/a.txt").write_text("old")
    make().save("out", workers=0)
    Path("texts/a.txt").write_text("new")
    os.utime("texts/a.txt", (1, 1))
    with pytest.raises(fl.ArgumentError, match=r"a\.txt has changed.*overwrite=True"):
        make().save("out", workers=0)
    assert make().save("out", workers=0, overwrite=True)[0] == "new"


def test_a_changed_remote_file_is_refused(monkeypatch):
    fsspec = pytest.importorskip("fsspec")
    url = f"file://{Path('a.txt').absolute()}"
    with fsspec.open(url, "w") as file:
        file.write("old")
    for _ in range(2):
        fl.datasets.TextLines(url).save("out", workers=0)
    os.utime("a.txt", (1, 1))
    with pytest.raises(fl.ArgumentError, match=r"a\.txt has changed"):
        fl.datasets.TextLines(url).save("out", workers=0)


def test_changed_code_options_and_libraries_are_refused(monkeypatch):
    def pipe(step=1, count=5):
        return numbers().map(lambda n: n + step).take(count)

    pipe().save("out", workers=0)
    for other, difference in [
        (pipe(step=2), "step is 1 in the folder, and 2 here"),
        (pipe(count=6), "take, count is 5 in the folder, and 6 here"),
        (numbers().map(lambda n: n - 1).take(5), "its code differs"),
    ]:
        with pytest.raises(fl.ArgumentError, match=difference):
            other.save("out", workers=0)
    installed = lasting._installed
    monkeypatch.setattr(lasting, "_installed", lambda n: "9" if n == "numpy" else installed(n))
    with pytest.raises(fl.ArgumentError, match=r"numpy was \S+ then, and is 9 now"):
        pipe().save("out", workers=0)


def test_an_incomplete_fingerprint_never_matches(monkeypatch):
    channel = queue.Queue()
    pipe = numbers(2).map(lambda n: n + channel.qsize())
    assert list(pipe.save("out", workers=0)) == [0, 1]
    with pytest.raises(fl.ArgumentError, match="reaches a Queue"):
        pipe.save("out", workers=0)
    channel.put(0)
    assert list(pipe.save("out", workers=0, overwrite=True)) == [1, 2]
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(fl.ArgumentError, match="ranks can't tell"):
        pipe.save("out", workers=0, overwrite=True)


def test_overwrite_keeps_other_files_and_the_pipes_input():
    Path("theirs").mkdir()
    Path("theirs/notes.arrow").write_text("kept")
    with pytest.raises(fl.ArgumentError, match=r"notes\.arrow"):
        numbers().save("theirs", workers=0, overwrite=True)
    Path("theirs/feedline.json").write_text("{}")
    with pytest.raises(fl.ArgumentError, match="no save's folder"):
        numbers().save("theirs", workers=0, overwrite=True)
    assert sorted(os.listdir("theirs")) == ["feedline.json", "notes.arrow"]

    saved = numbers().map(ids).save("out", workers=0)
    Path("out/notes.txt").write_text("kept")
    with pytest.raises(fl.ArgumentError, match="reads"):
        saved.map(len).save("out", workers=0, overwrite=True)
    assert len(plain(saved)) == 300
    assert list(numbers(2).save("out", workers=0, overwrite=True)) == [0, 1]
    assert Path("out/notes.txt").read_text() == "kept" and len(data("out")) == 1


def test_the_manifest_has_no_secrets():
    token = "hunter2-token"
    numbers(2).map(lambda n: n + len(token)).save("out", workers=0)
    assert not any(token.encode() in file.read_bytes() for file in Path("out").iterdir())


def test_what_cannot_be_saved_is_refused_before_any_work():
    for pipe, path, message in [
        (numbers().repeat(), "out", "never ends"),
        (numbers().sharding_filter(shards=2), "out", "fixed shards"),
        (numbers(), "s3://bucket/out", "local"),
    ]:
        with pytest.raises(fl.ArgumentError, match=message):
            pipe.save(path)
    assert os.listdir() == []


def test_bad_samples_are_named_and_listed_once():
    pipe = numbers().map(lambda n: ids(n + 0 // (n % 100 - 90)))
    with pytest.raises(fl.SampleError, match=r'(?s)sample 90.*on_error="skip"'):
        pipe.save("out", workers=0)
    with pytest.raises(fl.SampleError, match="max_errors=2"):
        pipe.save("out", workers=0, on_error="skip", max_errors=2)
    assert len(pipe.save("out", workers=0, on_error="skip")) == 297
    listed = json.loads(Path("out", "feedline.json").read_text())["bad_samples"]
    assert [bad["index"] for bad in listed] == [90, 190, 290]
    with pytest.raises(fl.ArgumentError, match="3 bad samples"):
        pipe.save("out", workers=0)


SCRIPT = """
import feedline as fl
def double(n):
    if n == 0:
        print("working", flush=True)
    return 2 * n
pipe = fl.source(range(500)).map(double)
if __name__ == "__main__":
    print(sum(pipe.save("out", workers=1, overwrite=True)))
"""


@pytest.mark.slow
def test_ranks_do_the_work_once_and_each_get_all():
    Path("train.py").write_text(SCRIPT)
    environments = [os.environ | {"RANK": str(rank), "WORLD_SIZE": "3"} for rank in range(3)]
    command = sys.executable, "train.py"
    ranks = [subprocess.Popen(command, env=each, stdout=subprocess.PIPE) for each in environments]
    words = sorted(word for rank in ranks for word in rank.communicate()[0].decode().split())
    assert words == ["249500"] * 3 + ["working"]


@pytest.mark.slow
def test_the_command():
    Path("to_save.py").write_text(SCRIPT)
    command = sys.executable, "-m", "feedline.cli", "save", "to_save.py:pipe", "out"
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("working\nout has 500 elements.\n", "")


def test_a_terminal_gets_a_progress_bar(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr("feedline.progress.DELAY_SECONDS", 0)
    numbers(20).save("out", workers=0)
    assert "20 of 20" in capsys.readouterr().err


@pytest.mark.slow
def test_a_short_soak():
    command = sys.executable, SUPPORT / "soak.py", "--save", "--seconds=0"
    result = subprocess.run(command, capture_output=True, text=True)
    assert "equal one without kills" in result.stdout, result.stderr
    assert "x kill writer" in result.stdout
