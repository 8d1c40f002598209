"""JSONLines against `json`."""

import gzip
import json
import math
import random

import numpy as np
import pyarrow as pa
import pytest
from support import frozen
from text_files import json_lines, saved, skipping

import feedline as fl
from feedline import datasets
from feedline.datasets import JSONLines


def random_value(rng, depth=0):
    scalars = [None, True, 1, 1.0, -0.0, 2.5, 2**53 + 1, 2**70, "", "a\u2028é\n", "\ud800"]
    kind = rng.randrange(3) if depth < 3 else 0
    if kind == 1:
        return [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    if kind == 2:
        return {key: random_value(rng, depth + 1) for key in rng.sample("abcd", rng.randrange(4))}
    return rng.choice(scalars)


@pytest.mark.parametrize("name", ["data", "data.gz"])
def test_nested_values_come_as_written(tmp_path, name):
    rng = random.Random(0)
    rows = [
        {"call": {"ticker": "ABC"}},
        {"call": {"city": "Oslo", "n": 1}},
        {"call": {"n": 1.5, "city": None}},
        {"call": [{"limit": 3}, {"limit": "all"}]},
        *({"call": random_value(rng)} for _ in range(300)),
    ]
    body = json_lines(rows).encode()
    path = saved(tmp_path, gzip.compress(body) if ".gz" in name else body, name)
    assert json_lines(JSONLines(path)) == json_lines(rows)


def test_every_valid_line_is_a_sample(tmp_path):
    rng = random.Random(1)
    values = [random_value(rng) for _ in range(300)]
    path = saved(tmp_path, json_lines(values))
    assert json_lines(JSONLines(path, scan=False)) == json_lines(values)
    for sample, value in zip(JSONLines(path), values, strict=True):
        expected = {key: value.get(key) for key in sample} if type(value) is dict else value
        assert json.dumps(sample) == json.dumps(expected)


def test_workers_deliver_what_was_written(tmp_path):
    rng = random.Random(2)
    rows = [{"v": random_value(rng)} for _ in range(100)]
    with fl.Loader(JSONLines(saved(tmp_path, json_lines(rows))).batch(10), workers=1) as loader:
        assert json_lines(row for batch in loader for row in batch) == json_lines(rows)


def test_the_top_level_has_the_columns_that_pyarrow_finds(tmp_path):
    first = [{"n": 1, "x": 1, "ids": [1, 2], "v": [1], "none": []}, {}]
    second = [{"x": 0.5, "ids": [], "v": [0.5, None], "s": "a"}, {"ids": [1, None], "n": 2}]
    paths = [saved(tmp_path, json_lines(rows), str(n)) for n, rows in enumerate([first, second])]
    rows, nan = list(JSONLines(paths)), np.float64(math.nan)
    expected = {
        "n": [1, None, None, 2],
        "x": [np.float64(1), nan, np.float64(0.5), nan],
        "ids": [np.array([1, 2]), None, np.array([], np.int64)],
        "v": [np.array([1.0]), None, np.array([0.5, nan]), None],
        "s": [None, None, "a", None],
    }
    for name, values in expected.items():
        assert frozen([row[name] for row in rows][: len(values)]) == frozen(values)
    assert (rows[3]["ids"], rows[0]["none"]) == ([1, None], [])
    assert {tuple(row) for row in rows} == {tuple(f.name for f in pa.array(first + second).type)}


def test_no_number_is_rounded_and_no_bool_becomes_one(tmp_path):
    rows = [
        {"x": 2**53 + 1, "v": [2**53 + 1], "ids": [2**64], "b": True},
        {"x": 0.5, "v": [0.5], "ids": [1], "b": 0.5},
    ]
    first, second = JSONLines(saved(tmp_path, json_lines(rows)))
    assert json.dumps(first) == json.dumps(rows[0])
    assert (second["v"].dtype, second["ids"].dtype) == (np.float64, np.int64)


@pytest.mark.parametrize("scan", [True, False])
def test_lists_stack_by_row(tmp_path, scan):
    rows = [
        {"boxes": [[1, 2], [3, 4]], "meta": {"size": [1, 2]}, "ids": [1, 2], "tags": ["a", "b"]},
        {"boxes": [[5, 6], [7, 8]], "meta": {"size": [3, 4]}, "ids": [3, 4], "tags": ["c", "d"]},
    ]
    (batch,) = JSONLines(saved(tmp_path, json_lines(rows)), scan=scan).batch(2).collate()
    assert batch["boxes"].tolist() == [row["boxes"] for row in rows]
    assert batch["meta"]["size"].tolist() == batch["ids"].tolist() == [[1, 2], [3, 4]]
    assert batch["tags"] == [["a", "b"], ["c", "d"]]


@pytest.mark.parametrize("scan", [True, False])
def test_columns(tmp_path, scan):
    path = saved(tmp_path, '{"a": 1, "b": "x", "c": 3}\n[1]\n{"a": 2}\n')
    rows, (error,) = skipping(JSONLines(path, ["b", "a"], scan=scan))
    assert json.dumps(rows) == json.dumps([{"b": "x", "a": 1}, {"b": None, "a": 2}])
    assert "line 2: not a JSON object" in error
    with pytest.raises(fl.ArgumentError, match="list of one or more names"):
        JSONLines(path, "a", scan=scan)


def test_a_misspelt_column_is_refused_with_those_there_are(tmp_path):
    with pytest.raises(fl.DataError, match=r"has \['text'\], not \['txt'\]"):
        JSONLines(saved(tmp_path, '{"text": 1}\n'), ["txt"])


@pytest.mark.parametrize("name", ["data", "data.gz"])
@pytest.mark.slow
def test_a_line_cut_anywhere_is_one_bad_sample(tmp_path, name):
    line = '{"a": [1, "é"]}'.encode()
    for place in range(3):
        for size in range(1, len(line)):
            body = b"\n".join(line[:size] if n == place else line for n in range(3))
            path = saved(tmp_path, gzip.compress(body) if ".gz" in name else body, name)
            rows, (error,) = skipping(JSONLines(path))
            assert rows == [{"a": [1, "é"]}] * 2
            assert f"{path}, line {place + 1}: " in error


def test_a_line_that_json_gives_up_on_is_one_bad_sample(tmp_path):
    path = saved(tmp_path, f"1\n{'[' * 100_000}\n{'9' * 5000}\n2\n")
    rows, errors = skipping(JSONLines(path))
    assert (rows, ["not JSON" in error for error in errors]) == ([1, 2], [True, True])


def test_a_line_cut_within_a_string_is_named_with_its_column(tmp_path):
    (path := tmp_path / "cut.jsonl").write_text('{"a": "b')
    with pytest.raises(fl.SampleError, match=r"line 1: not JSON \(.* at column 7\)"):
        list(JSONLines(path))


def test_a_json_document_is_named(tmp_path):
    rows = [{"a": n, "b": "x"} for n in range(3)]
    with pytest.raises(fl.DataError, match=r"line 1: not JSON .* on each line"):
        JSONLines(saved(tmp_path, json.dumps(rows, indent=1)))


@pytest.mark.parametrize("scan", [True, False])
@pytest.mark.parametrize(("name", "item"), [("data", {"x": 1}), ("texts.json", "a")])
def test_a_file_that_is_one_array_is_refused(tmp_path, name, item, scan):
    with pytest.raises(fl.FeedlineError, match=f"{name} is one JSON array"):
        list(JSONLines(saved(tmp_path, json.dumps([item] * 2), name), scan=scan))


@pytest.mark.parametrize("scan", [True, False])
def test_a_short_shard_of_conversations_is_no_array_of_samples(tmp_path, scan):
    chat = [{"role": "user"}, {"role": "assistant"}]
    paths = [saved(tmp_path, json_lines([chat] * n), f"{n}.jsonl") for n in (1, 2)]
    assert list(JSONLines(paths, scan=scan)) == [chat] * 3
    assert list(JSONLines(paths[1], scan=scan)) == [chat] * 2


def test_keys_that_are_data_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.lines.json_lines, "MOST_KEYS", 5)
    path = saved(tmp_path, json_lines({f"id{n}": n} for n in range(9)))
    with pytest.raises(fl.DataError, match=r"line 6: over 5 different keys.*scan=False"):
        JSONLines(path)
    assert len(JSONLines(path, ["id8"])) == 9
    paths = [saved(tmp_path, json_lines([{f"id{n}": n}]), str(n)) for n in range(9)]
    with pytest.raises(fl.DataError, match="5: with the files before it, over 5"):
        JSONLines(paths)
