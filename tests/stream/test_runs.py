"""Operations that work on runs of elements give the same, wherever the runs are cut."""

import random
import traceback

import numpy as np
import pytest
from marks import one_quick
from support import frozen

import feedline as fl
from feedline.batchify import Packed, Pad
from feedline.graph import sequence
from feedline.ops import grouping
from feedline.stream import local

COUNT, BAD = 260, {3, 4, 77, 150, 259}


def tokens(n):
    if n in BAD:
        raise ValueError("bad")
    return np.arange(
        n, n + n * 37 % 23, dtype=np.int16 if 100 < n < 110 else np.uint8 if n < 9 else int
    )


def fields(array):
    document = {"tokens": array, "weights": array / 2}
    return dict(reversed(document.items())) if len(array) == 22 else document


def documents():
    return fl.source(range(COUNT)).map(tokens).filter(lambda array: len(array) != 5)


def numbers():
    return fl.source(np.arange(60)).filter(lambda column: column % 7 > 0, batched=True)


def mixed():
    return fl.mix({"a": documents(), "b": documents()}, {"a": 2, "b": 1}, size=len)


def buckets(pipe):
    return pipe.bucket_by_length(len, [4, 12], [5, 3, 2])


PIPES = {
    "shuffle, pack": lambda: documents().shuffle(9).pack(32, eos=1).batch(3).collate(),
    "buckets": lambda: buckets(documents()).collate(Pad(return_lengths=True)),
    "buckets, shuffle": lambda: buckets(documents()).shuffle(4),
    "windows": lambda: documents().group_by_window(len, lambda _, group: [group], window_size=2),
    "short rows": lambda: documents().pack(5, last="pad", pad=7).batch(4, last="pad"),
    "fields": lambda: documents().map(fields).pack(48, eos={"tokens": 0, "weights": 0}).batch(2),
    "whole documents": lambda: documents().pack(16, split=False, buffer_size=20).batch(3).collate(),
    "pack, shuffle": lambda: (
        documents().flat_map(lambda a: [a, a[:2]]).pack(32).shuffle(6).batch(2)
    ),
    "mix": lambda: mixed().shuffle(9).pack(32, eos=1).batch(3).collate(Packed()),
    "mix by count": lambda: (
        fl.mix({"a": documents(), "b": documents().skip(3)}, {"a": 2, "b": 1}, stop="all")
        .pack(32)
        .batch(3)
    ),
    "passes": lambda: documents().take(200).concat(documents()).repeat(2).shuffle(40).batch(9),
    "inner batch": lambda: documents().batch(3).shuffle(5).map(len).batch(2),
    "shuffle, buckets": lambda: buckets(documents().map(fields).skip(0).shuffle(30)),
}
COMBINED = {
    "zip": lambda: documents().zip(documents().map(len)).shuffle(7).batch(3),
    "zip in zip": lambda: (
        documents().zip(documents()).zip(documents(), numbers().repeat()).batch(2)
    ),
    "zip of batches": lambda: documents().take(240).zip(documents().take(240).batch(2).repeat()),
    "mux": lambda: documents().mux(documents().skip(2), numbers().repeat()).batch(4),
    "longest mux": lambda: numbers().mux(documents(), numbers().take(9), longest=True).batch(2),
    "mux, filter": lambda: documents().mux(documents()).filter(np.any).shuffle(5).batch(3),
    "by size": lambda: documents().batch_by_size(len, 40, buffer_size=30).collate(Pad()),
    "shards": lambda: documents().sharding_filter().shuffle(4).batch(3),
    "rotating shards": lambda: documents().mux(documents()).skip(1).sharding_filter().batch(3),
}


@pytest.fixture
def cut(monkeypatch):
    """Call it with a function that gives the size of each next task."""
    receive = local._LocalLane.receive
    monkeypatch.setattr(grouping, "_BYTES_BETWEEN_COPIES", 5000)

    def use(next_size):
        def receive_and_resize(lane):
            outputs = receive(lane)
            lane.task_size = next_size()
            return outputs

        monkeypatch.setattr(local._LocalLane, "receive", receive_and_resize)

    return use


def history(pipe, state=None, **options):
    """Each step's batch, origins and state; and the bad samples."""
    loader = fl.Loader(pipe, workers=0, on_error="skip", **options)
    if state:
        loader.load_state_dict(state)
    steps = [(frozen(batch), loader.info.origins, loader.state_dict()) for batch in loader]
    return steps, sorted(bad.index for bad in loader.errors)


@pytest.mark.parametrize("seed", one_quick(range(4)))
@pytest.mark.parametrize("name", PIPES)
def test_batches_and_states_do_not_depend_on_the_cuts(name, seed, cut):
    pipe, rng, options = PIPES[name](), random.Random(seed), {"rank": seed % 2, "world_size": 2}
    cut(lambda: 1)
    steps, errors = history(pipe, **options)
    assert steps[-1][2]["save_point"] != steps[0][2]["save_point"]
    cut(lambda: rng.choice([1, 2, 7, 30, 100]))
    found, found_errors = history(pipe, **options)
    assert found == steps
    assert name == "mix" or (found_errors == errors and set(errors) == BAD)
    step = rng.randrange(len(steps) // 2, len(steps))
    assert history(pipe, steps[step][2], **options)[0] == steps[step + 1 :]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", COMBINED)
def test_runs_are_combined_and_dealt_as_single_elements_are(name, seed, cut, monkeypatch):
    pipe, rng = COMBINED[name](), random.Random(seed)
    options = {"rank": seed % 2, "world_size": 2, "equal_steps": False}
    cut(lambda: rng.choice([1, 2, 7, 30, 100]))
    steps, errors = history(pipe, **options)
    step = rng.randrange(len(steps) // 2, len(steps))
    assert history(pipe, steps[step][2], **options)[0] == steps[step + 1 :]
    cut(lambda: 1)
    monkeypatch.setattr(sequence, "reads_in_bulk", lambda node: False)
    assert errors and history(pipe, **options) == (steps, errors)


@pytest.mark.parametrize("name", ["shuffle, pack", "short rows", "fields", "whole documents"])
def test_rows_made_together_are_those_made_one_by_one(name):
    rows = PIPES[name]()._node
    while rows.name != "pack":
        rows = rows.input
    alone, together = fl.Pipe(rows), fl.Pipe(rows).batch(7)
    expected = list(fl.Loader(alone.take(COUNT * 9), workers=0, on_error="skip"))
    batches = fl.Loader(together, workers=0, on_error="skip")
    assert frozen([row for batch in batches for row in batch]) == frozen(expected)


def test_a_bad_sample_is_raised_after_the_same_steps(cut):
    pipe, rng = buckets(fl.source(range(10, 100)).map(tokens)), random.Random(0)

    def steps_before_error():
        steps = []
        with pytest.raises(fl.SampleError, match="sample 67"):
            steps.extend(map(frozen, pipe))
        return steps

    cut(lambda: 1)
    expected = steps_before_error()
    cut(lambda: rng.randint(1, 40))
    assert len(expected) > 20 and steps_before_error() == expected


@pytest.mark.parametrize("size", [1, 7, 100, 1000])
def test_a_buffer_shuffles_runs_as_it_shuffles_single_elements(size, cut, monkeypatch):
    """The dtypes and the order of fields change along the stream, and the buffer keeps them."""
    cut(lambda: 13)
    pipe = documents().map(fields).skip(0).shuffle(size, seed=1).batch(5)
    in_runs = history(pipe)
    monkeypatch.setattr(sequence, "reads_in_bulk", lambda node: False)
    assert in_runs == history(pipe)


def test_buckets_reach_pad_as_columns_and_give_the_same(monkeypatch):
    rows = [np.arange(n, n + n * 7 % 300, dtype=np.int32) for n in range(200)]
    batches = fl.source(rows).bucket_by_length(len, [100, 257], [5, 3, 2])
    pad = Pad(-1, "int64", round_to=8, return_lengths=True)
    expected = [pad(batch) for batch in batches]
    monkeypatch.setattr(Pad, "combine", None)
    assert frozen(list(batches.collate(pad))) == frozen(expected)


def test_a_resume_refills_a_buffer_without_waiting_inside_the_reader(monkeypatch):
    pipe = PIPES["pack, shuffle"]()
    steps, _ = history(pipe)
    wait, callers = local._LocalLane.wait, set()

    def note_callers(lane, deadline=None):
        if not lane.has_part:
            callers.update(frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
        wait(lane, deadline)

    monkeypatch.setattr(local._LocalLane, "wait", note_callers)
    assert history(pipe, steps[20][2])[0] == steps[21:]
    assert callers and not callers & {"stream", "_poll_restored", "_run_stage"}
