"""examples/pretraining.py under torchrun: a changed mixture repeats and loses no document."""

import json
import runpy
import shutil
import subprocess
from collections import Counter
from itertools import groupby, islice
from pathlib import Path

import pytest
from real_processes import torchrun

import feedline as fl

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
FIRST = {"web": 6, "code": 3, "books": 1}
SECOND = {"web": 2, "code": 1, "books": 1, "math": 4}


def train(folder, ranks, steps, weights, options=()):
    """What the ranks logged, in the order of steps and ranks."""
    arguments = [folder, str(steps), *(f"{name}={weight}" for name, weight in weights.items())]
    command = [*torchrun(ranks), EXAMPLES / "pretraining.py", *arguments, *options]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-6000:]
    logs = sorted(folder.glob("steps-*.jsonl"))
    by_rank = [list(map(json.loads, log.read_text().splitlines())) for log in logs]
    for log in logs:
        log.unlink()
    assert len(by_rank) == ranks
    return [entry for step in zip(*by_rank, strict=True) for entry in step]


@pytest.fixture(autouse=True)
def _corpora(tmp_path):
    runpy.run_path(str(EXAMPLES / "write_corpora.py"))["write_corpora"](tmp_path)


@pytest.fixture
def tiny_model(tmp_path):
    """The example's options for a model that learns in a few steps, and takes many in seconds."""
    from transformers import GPT2Config, GPT2LMHeadModel

    GPT2LMHeadModel(GPT2Config(n_embd=32, n_layer=1, n_head=2)).save_pretrained(tmp_path / "tiny")
    return ["--model", tmp_path / "tiny", "--learning-rate", "0.02"]


def documents_in(entries):
    """Each document once, although one that is cut lies in several rows."""
    pieces = [tuple(origin) for entry in entries for row in entry["origins"] for origin in row]
    return [origin for origin, _ in groupby(pieces)]


@pytest.mark.slow
def test_no_document_is_repeated_or_lost(tmp_path, tiny_model):
    before = train(tmp_path, 1, 20, FIRST, tiny_model)
    after = train(tmp_path, 2, 40, SECOND, tiny_model)
    assert [step for step, _ in groupby(e["step"] for e in before + after)] == list(range(40))
    assert after[-1]["loss"] < before[0]["loss"] / 2

    trained = documents_in(before + after)
    assert len(set(trained)) == len(trained)
    example, lengths = runpy.run_path(str(EXAMPLES / "pretraining.py")), {}
    for name in SECOND:
        own = [origin for origin in trained if origin[0] == name]
        alone = fl.Loader(example["documents"](tmp_path, {name: 1}), workers=0)
        for tokens, expected in zip(islice(alone, len(own)), own, strict=True):
            ((origin,),) = alone.info.origins
            assert (origin.input, origin.path, origin.index) == expected
            lengths[expected] = len(tokens)
    # Every token of every document was trained on, up to where the last one is cut.
    spare = sum(lengths.values()) + len(lengths) - 40 * 12 * example["LENGTH"]
    assert 0 <= spare <= lengths[trained[-1]]

    switch = len(documents_in(before))
    for weights, documents in (FIRST, trained[:switch]), (SECOND, trained[switch:]):
        tokens = Counter()
        for origin in documents:
            tokens[origin[0]] += lengths[origin]
        assert tokens.keys() == weights.keys()
        for name, weight in weights.items():
            share = tokens.total() * weight / sum(weights.values())
            assert abs(tokens[name] - share) <= max(lengths.values())


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("shards", [None, 6])
def test_one_rank_goes_on_from_a_distributed_checkpoint_of_two(tmp_path, shards, tiny_model):
    """Without shards it trains the example's own model, DistilGPT-2."""
    options, steps = (["--shards", str(shards), *tiny_model], 7) if shards else ([], 1)
    entries = train(tmp_path, 2, steps, FIRST, options)
    written = {file: file.stat().st_mtime_ns for file in tmp_path.glob("tokens/*/*.arrow")}
    entries += train(tmp_path, 1, 2 * steps, FIRST, options)
    assert written and written == {file: file.stat().st_mtime_ns for file in written}
    # Its folder would be kept for several runs of the tests, and has a gigabyte.
    shutil.rmtree(tmp_path / "checkpoint")
    trained = [row for entry in entries for row in entry["origins"]]
    assert len(trained) == (7 * 4 + 7 * 2 if shards else 2 * 12)

    example = runpy.run_path(str(EXAMPLES / "pretraining.py"))
    unbroken = fl.Loader(example["batches"](tmp_path, FIRST, 1, shards), workers=0)
    rows = (row for _ in unbroken for row in unbroken.info.origins)
    assert trained == [
        [[o.input, o.path, o.index] for o in row] for row in islice(rows, len(trained))
    ]
