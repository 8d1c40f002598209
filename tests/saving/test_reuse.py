"""Whether a script that runs again, or on another rank, gets its folder back."""

import argparse
import dataclasses
import glob
from collections import UserDict
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import feedline as fl

pa = pytest.importorskip("pyarrow")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


def saved(pipe):
    return list(pipe.save("out", workers=0))


def read(path):
    return Path(path).expanduser().read_text()


def one():
    return fl.source(range(1))


PATH = "texts/a_0.txt"
NAMING = {
    "f-string": lambda: one().map(lambda n: read(f"texts/a_{n}.txt")),
    "format": lambda: one().map(lambda n: read("texts/a_{n:d}.txt".format_map({"n": n}))),
    "pattern": lambda: one().map(lambda n: read(glob.glob("texts/*.txt")[n])),
    "home": lambda: one().map(lambda n: read("~/texts/a_0.txt")),
    "array": lambda: fl.source(np.array([PATH])).map(read),
    "bytes array": lambda: fl.source(np.array([PATH], "S")).map(lambda p: read(p.decode())),
    "table": lambda: fl.source(pa.table({"p": [None, PATH]})).skip(1).map(lambda r: read(r["p"])),
    "struct": lambda: fl.source(pa.table({"p": [{"q": [PATH]}]})).map(
        lambda row: read(row["p"]["q"][0])
    ),
}


@pytest.mark.parametrize("name", NAMING)
def test_a_changed_file_is_noticed_however_it_is_named(name):
    Path("texts").mkdir()
    Path(PATH).write_text("old")
    assert saved(NAMING[name]()) == saved(NAMING[name]()) == ["old"]
    Path(PATH).write_text("newer")
    with pytest.raises(fl.ArgumentError, match=r"a_0\.txt has changed"):
        saved(NAMING[name]())


def test_only_files_with_a_paths_beginning_count():
    Path("texts").mkdir()
    Path(PATH).write_text("old")
    saved(NAMING["f-string"]())
    Path("texts/log.txt").write_text("new")
    assert saved(NAMING["f-string"]()) == ["old"]


@dataclasses.dataclass(frozen=True)
class Options:
    step: int
    local_rank: int
    output_dir: str


def add_step(number, args):
    return number + args.step


def add_rank(number, args):
    return number + args.local_rank


def add_all(number, args):
    return number + sum(each for each in vars(args).values() if isinstance(each, int))


@pytest.mark.parametrize("kind", [argparse.Namespace, Options])
def test_options_that_are_passed_on_may_hold_the_rank_and_the_output_folder(kind):
    def pipe(step, rank):
        return one().map(partial(add_step, args=kind(step=step, local_rank=rank, output_dir="run")))

    Path("run").mkdir()
    saved(pipe(1, 0))
    Path("run/checkpoint").touch()
    assert saved(pipe(1, 1)) == [1]
    with pytest.raises(fl.ArgumentError, match="step is 1 in the folder, and 2 here"):
        saved(pipe(2, 0))


@pytest.mark.parametrize("function", [add_rank, add_all])
def test_such_an_option_counts_if_code_may_read_it(function):
    saved(one().map(partial(function, args=Options(1, 0, "run"))))
    with pytest.raises(fl.ArgumentError, match="local_rank is 0 in the folder, and 1 here"):
        saved(one().map(partial(function, args=Options(1, 1, "run"))))


@pytest.mark.slow
def test_a_transformers_tokenizer_counts_by_what_decides_its_ids():
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "?": 1}, "?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained("model")
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    texts = fl.source(["a", "b"])
    pipe = texts.map(lambda text: tokenizer(text, truncation=True, max_length=8)["input_ids"])
    assert saved(pipe) == [[0], [1]]
    Path("model/weights").touch()
    assert saved(pipe) == [[0], [1]]

    direct = texts.map(lambda text: tokenizer.backend_tokenizer.encode(text).ids)
    direct.save("direct", workers=0)
    tokenizer.backend_tokenizer.no_truncation()
    with pytest.raises(fl.ArgumentError, match="other elements"):
        direct.save("direct", workers=0)
    tokenizer.add_tokens(["b"])
    with pytest.raises(fl.ArgumentError, match="other elements"):
        saved(pipe)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_tokenizers_kind_of_dict_is_saved_as_a_plain_one(workers):
    pipe = fl.source(range(3)).map(lambda n: UserDict(input_ids=[n] * n))
    rows = list(pipe.save("out", workers=workers))
    assert rows == [{"input_ids": [n] * n} for n in range(3)] and type(rows[0]) is dict
