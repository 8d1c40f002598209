"""`text.Tokenize` in a pipe."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import frozen
from tokenizers import Tokenizer

import feedline as fl
from feedline.fingerprint import of_pipes
from feedline.graph.graph import Graph
from feedline.text import Tokenize

TEXTS = [f"text {n}: " + "a caf\xe9! " * (n * 37 % 190) for n in range(300)]


def by_hand(tokenizer, text):
    return np.array(tokenizer.encode(text).ids, np.int32)


@pytest.mark.parametrize(
    ("row", "field"),
    [(str, "text"), (lambda t: {"n": 1, "body": t}, "body"), (lambda t: (1, t), 1)],
)
def test_each_row_becomes_its_ids(small, row, field):
    texts = ["", *TEXTS[:20]]
    found = list(fl.source(list(map(row, texts))).map(Tokenize(small, field)))
    assert frozen(found) == frozen([by_hand(small, text) for text in texts])
    assert all(ids.dtype == np.int32 and ids.flags.writeable for ids in found)


def test_a_task_takes_one_call(small, monkeypatch):
    calls, encode = [], Tokenize._encode
    monkeypatch.setattr(Tokenize, "_encode", lambda *a: calls.append(len(a[1])) or encode(*a))
    list(fl.source(TEXTS[:64]).map(Tokenize(small)).batch(32))
    assert sum(calls) == 64 and min(calls) >= 16


def test_other_fields_can_be_kept(small):
    rows = fl.source([{"n": n, "text": text} for n, text in enumerate(TEXTS[:9])])
    found = list(rows.map(Tokenize(small), "text", "ids"))
    assert frozen(found) == frozen([row | {"ids": by_hand(small, row["text"])} for row in rows])


@pytest.mark.parametrize("in_bulk", [True, False])
def test_each_listed_field_and_each_text_of_a_list_is_tokenized(small, in_bulk, monkeypatch):
    monkeypatch.setattr(Tokenize, "_ids_of" if in_bulk else "apply_columns", None)
    rows = [{"n": n, "query": TEXTS[n], "others": list(TEXTS[: n % 3])} for n in range(9)]
    found = list(fl.source(rows).map(Tokenize(small), ["query", "others"]))
    for row in rows:
        row["query"] = by_hand(small, row["query"])
        row["others"] = [by_hand(small, text) for text in row["others"]]
    assert frozen(found) == frozen(rows)


@pytest.mark.parametrize(
    ("bad", "why"),
    [
        (None, "the element is None"),
        ({"text": None}, "the field 'text' is None"),
        ({"text": ["a", "b"]}, "is a list"),
        (["a", None], "item 1 of the list is None"),
        ({"text": "a\ud83d"}, "lone surrogate .* at character 1"),
        ({"body": "a"}, r"no field 'text', only \['body'\]"),
    ],
)
def test_a_bad_row_is_one_named_sample(small, bad, why):
    rows = [{"text": text} for text in TEXTS[:12]]
    pipe = fl.source([*rows[:5], bad, *rows[5:]]).map(Tokenize(small))
    with pytest.raises(fl.SampleError, match=f"Tokenize.*sample 5.*{why}"):
        list(pipe)
    with fl.Loader(pipe.batch(4), workers=0, on_error="skip") as loader:
        found = [ids for batch in loader for ids in batch]
    assert frozen(found) == frozen([by_hand(small, text) for text in TEXTS[:12]])


def test_a_subclass_is_called(small):
    class Lowered(Tokenize):
        def __call__(self, text):
            return super().__call__(text.lower())

    assert frozen(list(fl.source(["A"] * 9).map(Lowered(small)))) == frozen(
        [by_hand(small, "a")] * 9
    )


def test_what_is_no_usable_tokenizer_is_refused(small, tmp_path):
    (tmp_path / "other.json").write_text("{}")
    for path in (tmp_path / "missing.json", tmp_path / "other.json", tmp_path):
        with pytest.raises(fl.ArgumentError, match="can't load the tokenizer"):
            Tokenize(path)
    with pytest.raises(fl.ArgumentError, match="in a map of your own"):
        Tokenize(str.split)
    small.model.dropout = 0.1
    with pytest.raises(fl.ArgumentError, match="dropout"):
        Tokenize(small)


def test_the_fingerprint_follows_the_content(small, byte_level, tmp_path):
    def fingerprint(function):
        found = of_pipes.fingerprint(Graph(fl.source(["a"]).map(function)._node), None)
        assert of_pipes.gap(found) is None
        return found

    used = Tokenize(small)
    first = fingerprint(used)
    used("a")
    small.enable_truncation(2)
    small.enable_padding(length=9)
    small.save(str(file := tmp_path / "tokenizer.json"))
    same = [used, pickle.loads(pickle.dumps(used)), *map(Tokenize, [small, file, tmp_path])]
    assert set(map(fingerprint, same)) == {first}
    assert len(Tokenize(file)("one two three")) > 9
    others = [Tokenize(small, "body"), Tokenize(small, add_special_tokens=True)]
    small.add_tokens(["new"])
    file.write_text(json.dumps(byte_level(ends="b")))
    others += Tokenize(small), Tokenize(file)
    assert len({first, *map(fingerprint, others)}) == 5


@pytest.mark.slow
def test_parquet_text_is_packed_as_by_a_plain_function_and_resumes(small, tmp_path):
    pq.write_table(pa.table({"text": TEXTS}), tmp_path / "a.parquet", row_group_size=40)
    content = small.to_str()

    def pipe(function, collate):
        rows = fl.datasets.Parquet(tmp_path / "a.parquet").shuffle()
        tokens = rows.filter(lambda row: len(row["text"]) > 99).map(function).shuffle(50)
        return tokens.pack(512, eos=0).batch(8).collate(collate)

    plain, packed = Tokenizer.from_str(content), fl.batchify.Packed()
    by_rows = pipe(lambda row: by_hand(plain, row["text"]), lambda rows: packed(rows))
    fast = pipe(Tokenize(small), packed)
    with fl.Loader(by_rows, workers=0, seed=1) as loader:
        due = list(map(frozen, loader))
    with fl.Loader(fast, workers=2, seed=1) as loader:
        batches = iter(loader)
        found = [frozen(next(batches)) for _ in range(len(due) // 2)]
        state = json.loads(json.dumps(loader.state_dict()))
    with fl.Loader(fast, workers=1, seed=1) as loader:
        loader.load_state_dict(state)
        assert found + list(map(frozen, loader)) == due


@pytest.mark.slow
def test_a_process_starts_no_thread_imports_no_transformers_and_can_fork(small):
    script = """
import os, pickle, sys, feedline as fl
function = pickle.load(sys.stdin.buffer)
texts, before = ["a long text " * 50_000] * 4, (os.listdir("/proc/self/task"), dict(os.environ))
count = len(function._encode(texts).values)
assert (os.listdir("/proc/self/task"), dict(os.environ)) == before
assert "transformers" not in sys.modules
if not os.fork():
    os._exit(len(function._encode(texts).values) != count)
assert os.wait()[1] == 0
"""
    function = pickle.dumps(Tokenize(small))
    subprocess.run([sys.executable, "-c", script], input=function, check=True)
