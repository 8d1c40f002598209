"""Fingerprints are equal for one script in any process, and name what differs between pipes."""

import argparse
import dataclasses
import importlib
import json
import os
import re
import subprocess
import sys
import zlib
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import feedline as fl
from feedline.fingerprint.of_pipes import fingerprint, gap, refusal
from feedline.graph.graph import Graph

START = """
import argparse, collections, dataclasses, enum, functools, json, logging, pathlib, random, re, sys
import numpy as np
import feedline as fl
from feedline.graph.graph import Graph
from feedline.fingerprint.of_pipes import fingerprint

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=pathlib.Path)
parser.add_argument("--rank", type=int)
parser.add_argument("--scale", default=2)
options = parser.parse_args()
folder = options.folder
"""
END = """
print(json.dumps({name: fingerprint(Graph(p._node), None).hex() for name, p in pipes.items()}))
"""
PLAIN = """
rng, other_rng, log = np.random.default_rng(), random.Random(), logging.getLogger("data")
STOP_WORDS, WORD = {"the", "a", "of", "in", "to"}, re.compile(r"\\w+")
Kind = enum.Enum("Kind", "A B")
Pair = collections.namedtuple("Pair", "x y")

@dataclasses.dataclass
class Scaled:
    factor: float
    kinds: frozenset = frozenset({Kind.A, Kind.B, "c", "d"})

    def __call__(self, n):
        log.debug("scaling")
        return Pair(n * self.factor * options.scale + rng.random(), other_rng.random())

class Squares:
    def __init__(self):
        self.me, self.seen = self, collections.defaultdict(list)

    def __len__(self):
        return 9

    def __getitem__(self, index):
        return index * index

@functools.cache
def words(text):
    return [w for w in WORD.findall(text) if w not in STOP_WORDS and w not in {"x", "y", "z"}]

names = [f"name{n}" for n in range(20_000)]
kept = names[: options.rank]  # marshal's bytes depend on the references to an object
vision = fl.vision
pipes = {
    "classes": fl.source(Squares()).cache().shuffle().map(Scaled(0.5)).batch(2).collate(),
    "text": fl.datasets.TextLines(folder / "text").flat_map(words).shuffle().groupby(len),
    "long list": fl.source(names).map(functools.partial(str.split, sep="e")),
    "mix": fl.mix([fl.source(np.eye(3)), fl.source(lambda: iter([[1]]))], [1, 2]).pack(4),
    "images": fl.source([b""]).map(vision.Decode()).map(vision.RandomResizedCrop(8))
        .map(vision.ToTensor()).sharding_filter(shards=1).batch(2).collate(fl.batchify.Stack()),
}
"""
LIBRARIES = """
import datasets, tokenizers, torch
from torchvision.transforms import v2

torch.manual_seed(options.rank)
tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
trainer = tokenizers.trainers.BpeTrainer(vocab_size=60, show_progress=False)
tokenizer.train([str(folder / "text")], trainer)
rows = datasets.Dataset.from_dict({"text": ["one", "two"]})
augment = v2.Compose([v2.RandomResizedCrop(8), v2.RandAugment(), v2.ToDtype(torch.float32)])
pipes = {
    "tokenizer": fl.datasets.Parquet(folder / "rows").map(lambda r: tokenizer.encode(r["text"])),
    "JSON": fl.datasets.JSONLines(folder / "text").map(tokenizer.encode),
    "dataset": fl.source(rows.map(lambda row: {"size": len(row["text"])})),
    "torchvision": fl.source(torch.ones(2, 3, 9, 9)).map(augment),
}
"""


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(PLAIN, id="plain"),
        pytest.param(LIBRARIES, id="libraries", marks=pytest.mark.slow),
    ],
)
def test_one_script_gives_the_same_in_every_process(script, tmp_path):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"text": ["one", "two"]}), tmp_path / "rows")
    (tmp_path / "text").write_text('{"text": "the quick brown fox jumps over the lazy dog"}\n')
    (tmp_path / "train.py").write_text(START + script + END)

    def run(rank):
        command = sys.executable, tmp_path / "train.py", tmp_path, f"--rank={rank}"
        output = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": str(rank)})
        return {name: bytes.fromhex(text) for name, text in json.loads(output).items()}

    first, second = run(1), run(2)
    assert [refusal(n, first[n], second[n]) for n in first if first[n] != second[n]] == []


def of(pipe, timeout=None):
    return fingerprint(Graph(pipe._node), timeout)


def capturing(value):
    return fl.source(range(4)).map(lambda n: (n, value))


def with_attribute(value):
    class Shift:
        by = value

        def __call__(self, n):
            return n + self.by[0]

    return fl.source(range(4)).map(Shift())


def with_options(scale):
    options = argparse.Namespace(data=SimpleNamespace(scale=scale))
    return fl.source(range(4)).map(lambda n: n * options.data.scale)


def with_one_changed(items, value):
    items[len(items) // 2 + 1] = value
    return items


def passing_on(options):
    return fl.source(range(4)).map(lambda n: dict(n=n, **vars(options)))


class Shift:
    def __init__(self, by):
        self.by = by

    def __call__(self, n):
        return n + self.by.amount

    def __len__(self):
        return 1

    __getitem__ = __call__


@dataclasses.dataclass
class Row:
    number: int
    tags: list


FILES = [f"/data/{n}.tar" for n in range(20_000)]
PAIRS = [(path, 1) for path in FILES[:10_000]]
ROWS = [Row(n, [n]) for n in range(5000)]
ANNOTATIONS = [
    {"objects": [{"box": [n, j], "mask": [[1.0]]} for j in range(15)]} for n in range(4000)
]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda r: fl.source(FILES[:64][r::8]), "source, data.columns.0 differs"),
        (lambda r: fl.source(FILES[r::8]), "source, data.columns differs"),
        (lambda r: fl.source(with_one_changed(FILES[:], str(r))), "columns differs"),
        (lambda r: fl.source(list(map(Path, FILES[:999][r::9]))), "columns differs"),
        (lambda r: fl.source(with_one_changed(PAIRS[:], ("a", r))), "columns differs"),
        (lambda r: fl.source(with_one_changed(PAIRS[:], (r, "a")[:: 1 - 2 * r])), "differs"),
        (lambda r: fl.source(with_one_changed(ROWS[:], Row(1, [r]))), "columns differs"),
        (lambda r: fl.source(with_one_changed(ROWS[:], {"tags": {"a", r}})), "columns differs"),
        (lambda r: capturing([[[1], [2, 3]], [[1, 2], [3]]][r] * 50), "value differs"),
        (lambda r: capturing([[1, True][r]] * 99), "value differs"),
        (lambda r: capturing(dict.fromkeys("ab"[:: 1 - 2 * r])), "value.the keys differs"),
        (lambda r: capturing(np.ma.array([1, 2], mask=[0, r])), "value.its state"),
        (lambda r: capturing(sliding_window_view(np.arange(99) // (98 + r), 9)[::-1]), "differs"),
        (lambda r: fl.source(ANNOTATIONS).map(Shift(r)), "function.by is 0 there, and 1 here"),
        (lambda r: fl.source(Shift(fl.source([r]).shuffle())), "data.by.*inputs.0.data"),
        (lambda r: passing_on(argparse.Namespace(by=r)), "options.by is 0 there, and 1 here"),
        (lambda r: fl.source([1]).map(Shift(argparse.Namespace(amount=r))), "by.amount is 0"),
        (lambda r: fl.source(range(r, 8, 2)), r"range\(0, 8, 2\) there"),
        (lambda r: fl.source([1]).map([lambda n: n + 1, lambda n: n - 1][r]), "code differs"),
        (lambda r: fl.source([1]).map([lambda n: n + 1, lambda n: n + 2][r]), "code differs"),
        (lambda r: fl.source([1]).map([abs, str][r]), r"map\(abs\) there, and map\(str\) here"),
        (lambda r: fl.source([1]).map(lambda n, by=r: n + by), "defaults.* is 0 there, and 1"),
        (lambda r: fl.source([1]).map(partial(round, ndigits=r)), "ndigits is 0 there, and 1"),
        (lambda r: fl.source([1]).batch(2 + r), "batch_size is 2 there, and 3 here"),
        (lambda r: fl.source([1]).shuffle(seed=r), "seed is 0 there, and 1 here"),
        (lambda r: fl.source([1]).map(fl.vision.Resize(8 + r)), "8 there, and 9 here"),
        (lambda r: fl.source([1]).take(1) if r else fl.source([1]), "nothing there, and take"),
        (capturing, "value is 0 there, and 1 here"),
        (lambda r: capturing({"lengths": [5, r]}), "value.lengths.1 is 0 there"),
        (lambda r: capturing({"a", str(r)}), "value differs"),
        (lambda r: capturing(with_one_changed(dict.fromkeys(range(9999), 0), r)), "value differs"),
        (lambda r: capturing(re.compile("ab"[r])), "value.arguments.0 differs"),
        (lambda r: capturing(with_one_changed(np.zeros(99_999), r)), "value differs"),
        (lambda r: fl.source(np.zeros(4, ["int32", "float32"][r])), "int32 .* there, .*float32"),
        (lambda r: with_attribute((r,)), "by.0 is 0 there, and 1 here"),
        (with_options, "scale is 0 there, and 1 here"),
    ],
)
def test_a_difference_is_named(build, message):
    first, second = of(build(0)), of(build(1))
    assert of(build(0)) == first != second
    assert re.search(message, refusal("run", first, second))


def test_the_time_out_is_compared():
    pipe = fl.source([1])
    assert "timeout is None there, and 2.0 here" in refusal("run", of(pipe), of(pipe, 2))


@pytest.mark.slow
def test_tensors_are_compared():
    import torch

    zeros, ones = (capturing(torch.full((3,), n, dtype=torch.bfloat16)) for n in (0, 1))
    assert "function.value differs" in refusal("run", of(zeros), of(ones))


def test_large_data_is_not_looked_up_on_disk(monkeypatch):
    looked_up, stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda path, **how: looked_up.append(path) or stat(path, **how))
    paths = [f"data/{n}.jpg" for n in range(30_000)]
    # A terabyte, which could never be hashed or copied whole.
    array = np.broadcast_to(np.arange(1024, dtype=np.int32), (1 << 28, 1024))
    pairs = [(path, 1) for path in paths]
    for data in (paths, pairs, set(paths), dict.fromkeys(paths, "a.jpg"), array):
        assert len(of(capturing(data))) < 2000
    assert len(looked_up) < 200


def test_every_byte_of_a_large_array_counts():
    array = np.zeros((3, 9 << 20), np.uint16)
    before = of(fl.source(array))
    array[1, 12345] = 1
    assert of(fl.source(array)) != before


def test_items_that_refer_to_each_other_are_all_seen():
    def pipe(label):
        rows = [{"label": 0} for _ in range(3000)]
        for row in rows:
            row["all"] = rows
        rows[1234]["label"] = label
        return fl.source(rows)

    assert of(pipe(0)) == of(pipe(0)) != of(pipe(1))


def test_options_that_the_code_does_not_read_may_differ():
    def pipes(rank):
        options = argparse.Namespace(amount=2, rank=rank, device=f"cuda:{rank}")
        by_name = fl.source([1]).map(lambda n: n + options.amount)
        return of(by_name), of(fl.source([1]).map(Shift(options)))

    assert pipes(0) == pipes(1)


@pytest.mark.parametrize(
    "write", [lambda p, n: p.write_text(f"{n}\n"), lambda p, n: np.save(p, [n])]
)
def test_a_file_that_was_rewritten_with_the_same_size_differs(write, tmp_path):
    def written(number):
        write(path := tmp_path / "data.npy", number)
        os.utime(path, (number, number))
        return of((fl.datasets.TextLines if path.stat().st_size < 9 else fl.datasets.Npy)(path))

    assert written(1) == written(1) != written(2)


def test_a_relative_path_counts_with_its_folder(tmp_path, monkeypatch):
    def within(name):
        (tmp_path / name / "vocabulary").mkdir(parents=True)
        monkeypatch.chdir(tmp_path / name)
        return of(fl.source([1]).map(lambda n: os.listdir("vocabulary"))), of(capturing("a.b"))

    first, second = within("first"), within("second")
    assert first[0] != second[0]
    assert first[1] == second[1]


def test_a_variable_of_the_environment_counts_if_the_code_reads_it(monkeypatch):
    def with_variable(name, value):
        monkeypatch.setenv(name, value)
        return of(fl.source([1]).map(lambda n: os.environ.get("SPLIT")))

    assert with_variable("SPLIT", "a") == with_variable("OTHER", "b") != with_variable("SPLIT", "b")


HELPERS = """
import feedline_limits
TABLE, UNUSED = {"a": 1}, 0
def cut(row, options):
    return row[: options.longest * feedline_limits.scale() * TABLE["a"]]
"""


@pytest.fixture
def helpers(tmp_path, monkeypatch):
    (tmp_path / "feedline_helpers.py").write_text(HELPERS)
    (tmp_path / "feedline_limits.py").write_text("def scale(): return 1")
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("feedline_helpers")
    for name in ("feedline_helpers", "feedline_limits"):
        sys.modules.pop(name, None)


def test_what_the_code_reaches_in_other_modules_counts(helpers, monkeypatch):
    options = argparse.Namespace(longest=8)
    pipe = fl.source(["abc"]).map(lambda row: helpers.cut(row, options))
    seen = [of(pipe)]
    helpers.UNUSED = 1
    assert of(pipe) == seen[0]
    for change in (
        lambda: setattr(options, "longest", 3),
        lambda: helpers.TABLE.update(a=2),
        lambda: monkeypatch.setattr(helpers.feedline_limits, "scale", lambda: 2),
    ):
        change()
        assert of(pipe) not in seen
        seen.append(of(pipe))


def test_a_module_that_only_the_workers_import_counts_by_its_source(helpers, tmp_path):
    def cut(row):
        import feedline_helpers

        return feedline_helpers.cut(row, None)

    del sys.modules["feedline_helpers"], sys.modules["feedline_limits"]
    before = of(pipe := fl.source(["abc"]).map(cut))
    assert of(pipe) == before
    (tmp_path / "feedline_limits.py").write_text("def scale(): return 2")
    assert of(pipe) != before


@pytest.mark.parametrize(
    ("pipe", "reason"),
    [
        (capturing(n for n in "ab"), "a generator"),
        (fl.source(["1"]).map(lambda text: eval(text)), r"a call of eval\(\) in <lambda>"),
    ],
)
def test_an_incomplete_one_says_so_and_equals_no_other(pipe, reason):
    first, second = of(pipe), of(pipe)
    assert first != second
    assert re.search(
        f"can't be compared: operation 1, .* reaches {reason}", refusal("a", first, second)
    )
    assert gap(first)
    assert not gap(of(capturing(1)))


def test_no_string_enters_it_as_it_is():
    secret = "token-of-trial-1"
    options = argparse.Namespace(token=secret)
    for value in (secret, secret.encode(), Path(secret), {secret: 1}, np.str_(secret), options):
        assert secret.encode() not in zlib.decompress(of(capturing(value)))


@pytest.mark.slow
def test_a_refused_share_shows_no_token(own_tmpdir):
    def loader(token):
        pipe = fl.source(range(4)).map(lambda n: n + 0 * len(token))
        return fl.Loader(pipe, share="trials", workers=1)

    with loader("token-of-trial-1") as first, loader("token-of-trial-2") as second:
        assert next(iter(first)) == 0
        with pytest.raises(fl.ArgumentError, match=r"function\.token differs\. ") as refused:
            next(iter(second))
    assert "token-of" not in str(refused.value)


@pytest.mark.slow
def test_a_runs_loaders_over_other_files_get_their_own_batches(own_tmpdir, tmp_path, monkeypatch):
    def loader(name):
        (tmp_path / name).write_text(f"{name} 0\n{name} 1\n")
        rows = fl.datasets.TextLines(tmp_path / name)
        return fl.Loader(fl.source(lambda: map(str.upper, rows)).batch(2), share=True, workers=1)

    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", "1")
    with loader("train") as train, loader("short") as short:
        assert next(iter(train)) == ["TRAIN 0", "TRAIN 1"]
        assert next(iter(short)) == ["SHORT 0", "SHORT 1"]
