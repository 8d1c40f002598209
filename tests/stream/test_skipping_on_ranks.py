"""Bad samples before the split: all ranks skip the same ones, and only if the data is at fault."""

import gzip
import io
import json
import os
import secrets
import time
from contextlib import ExitStack
from itertools import islice

import numpy as np
import pytest
from PIL import Image
from support import is_first_time

import feedline as fl

MAY_DIFFER = "may not happen on other ranks"


def ranks_of(pipe, world_size=2, workers=0, **options):
    options = {"workers": workers, "on_error": "skip", "world_size": world_size, **options}
    return [fl.Loader(pipe, rank=rank, **options) for rank in range(world_size)]


def outcome(ranks):
    """The real samples of all steps, and the bad ones, which every rank must list alike."""
    streams = [[batch[: len(batch) - loader.info.padding] for batch in loader] for loader in ranks]
    assert len({tuple((bad.index, bad.stage) for bad in each.errors) for each in ranks}) == 1
    rows = [row for step in zip(*streams, strict=True) for batch in step for row in batch]
    return rows, [error.index for error in ranks[0].errors]


def streamed(pipe):
    return pipe.filter(lambda _: True).batch(2)


def checked(n):
    if n % 7 == 3:
        raise ValueError(f"no {n}")
    return n


def outputs(n):
    yield n
    yield checked(n) + 100


GOOD = [n for n in range(30) if n % 7 != 3]
NUMBERS = fl.source(range(30))
CASES = {
    "map": (streamed(NUMBERS.map(checked)), GOOD),
    "filter": (NUMBERS.filter(lambda n: checked(n) >= 0).batch(2), GOOD),
    "flat_map": (NUMBERS.flat_map(outputs).batch(2), [*range(30), *(n + 100 for n in GOOD)]),
    "inner batch": (NUMBERS.map(checked).batch(4).unbatch().batch(2), GOOD),
    "iterable": (streamed(fl.source(lambda: iter(range(30))).map(checked)), GOOD),
    "between buffers": (
        streamed(NUMBERS.flat_map(lambda n: [n]).shuffle(4).map(checked))
        .unbatch()
        .shuffle(5)
        .batch(2),
        GOOD,
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_every_rank_leaves_out_and_lists_the_same_also_after_a_resume(case):
    pipe, good = CASES[case]
    rows, errors = outcome(ranks_of(pipe, 1))
    assert (sorted(rows), sorted(errors)) == (good, [3, 10, 17, 24])
    assert outcome(ranks_of(pipe, 3)) == (rows, errors)
    assert outcome(ranks_of(pipe, 2, on_error="replace")) == (rows, errors)
    for steps in range(len(rows) // 4):
        first, _ = ranks_of(pipe)
        list(islice(first, steps))
        resumed = ranks_of(pipe, 3)
        for loader in resumed:
            loader.load_state_dict(first.state_dict())
        rest, later = outcome(resumed)
        assert rest == rows[4 * steps :]
        listed = [error.index for error in first.errors] + later
        assert listed == errors


@pytest.mark.parametrize(
    ("case", "share"),
    [
        ("flat_map", True),
        pytest.param("flat_map", False, marks=pytest.mark.slow),
        pytest.param("between buffers", True, marks=pytest.mark.slow),
        pytest.param("inner batch", True, marks=pytest.mark.slow),
    ],
)
def test_workers_and_sharing_skip_the_same(case, share, service):
    def run(**options):
        with ExitStack() as stack:
            ranks = list(map(stack.enter_context, ranks_of(CASES[case][0], **options)))
            list(islice(ranks[0], 2))
            state = ranks[0].state_dict()
            for loader in ranks:
                loader.load_state_dict(state)
            return outcome(ranks), outcome(ranks)

    assert run(workers=None, address=service, share=share and secrets.token_hex(4)) == run()


def jpeg():
    file = io.BytesIO()
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file, "JPEG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "decode"),
    [
        (jpeg(), fl.vision.Decode()),
        (jpeg(), lambda data: Image.open(io.BytesIO(data)).convert("L")),
        (gzip.compress(b"text" * 9), gzip.decompress),
        (b'{"text": "words"}', json.loads),
    ],
    ids=["Decode", "PIL", "gzip", "JSON"],
)
def test_what_cant_be_decoded_is_skipped(data, decode):
    samples = [data, data[: len(data) * 2 // 3], data, b"nonsense", data[:-8] + bytes(8), data]
    pipe = streamed(fl.source(samples).map(decode).map(lambda _: 1))
    rows, errors = outcome(ranks_of(pipe))
    assert (rows, errors) == outcome(ranks_of(pipe, 1))
    assert errors[:2] == [1, 3]


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("kind", ["JSON line", "gzip", "Parquet"])
def test_a_damaged_file_is_skipped(kind, is_shuffled, tmp_path):
    import pyarrow.parquet

    paths = [tmp_path / f"{n}.{'parquet' if kind == 'Parquet' else 'gz'}" for n in range(3)]
    for n, path in enumerate(paths):
        path.write_bytes(gzip.compress(b'{"n": %d}\n' % n))
        if kind == "Parquet":
            pyarrow.parquet.write_table(pyarrow.table({"n": [n]}), path)
    damaged = paths[1].read_bytes()[:4] + b"\xff" * 20 + paths[1].read_bytes()[24:]
    paths[1].write_bytes(gzip.compress(b'{"n": \n') if kind == "JSON line" else damaged)
    source = (fl.datasets.Parquet if kind == "Parquet" else fl.datasets.JSONLines)(paths)
    pipe = (source.shuffle() if is_shuffled else source).batch(1)
    rows, errors = outcome(ranks_of(pipe))
    assert (sorted(row["n"] for row in rows), len(errors)) == ([0, 2], 1)
    paths[1].unlink()
    with pytest.raises(fl.SampleError, match=MAY_DIFFER):
        outcome(ranks_of(pipe))


class ReadTimeout(Exception):
    pass


def caused(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "error",
    [
        OSError("the share is gone"),
        FileNotFoundError(2, "No such file"),
        ConnectionResetError(),
        TimeoutError(),
        ReadTimeout(),
        ModuleNotFoundError("no codec"),
        MemoryError(),
        caused(ValueError("unreadable"), OSError(5, "I/O error")),
        ExceptionGroup("both", [ValueError(), MemoryError()]),
    ],
    ids=lambda error: type(error).__name__,
)
def test_what_may_differ_between_hosts_raises(error):
    def fails(n):
        if n == 5:
            raise error
        return n

    pipe = streamed(fl.source(range(9)).map(fails))
    assert outcome(ranks_of(pipe, 1))[1] == [5]
    for loader in ranks_of(pipe):
        batches = iter(loader)
        next(batches)
        with pytest.raises(fl.SampleError, match=rf"(?s)map\(fails\) .* sample 5.*{MAY_DIFFER}"):
            next(batches)


@pytest.mark.parametrize(
    "build",
    [
        lambda once: streamed(NUMBERS.map(once)),
        lambda once: NUMBERS.flat_map(lambda n: map(once, [n])).batch(2),
        lambda once: NUMBERS.map(once).batch(4).unbatch().batch(2),
        lambda once: streamed(streamed(NUMBERS).unbatch().map(once)),
    ],
)
def test_a_failure_that_doesnt_recur_raises(build, tmp_path):
    def once(n):
        if n == 5 and is_first_time(tmp_path / "failed"):
            raise ValueError("by chance")
        return n

    with pytest.raises(fl.SampleError, match=f"(?s)by chance.*{MAY_DIFFER}"):
        list(ranks_of(build(once))[0])


@pytest.mark.slow
@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize(
    ("fault", "timeout"), [(lambda: os._exit(9), None), (lambda: time.sleep(60), 0.5)]
)
def test_a_workers_death_or_a_time_out_raises(fault, timeout, share):
    pipe = streamed(NUMBERS.map(lambda n: fault() if n == 5 else n))
    options = {"workers": 1, "timeout": timeout, "share": share and secrets.token_hex(4)}
    with (
        ranks_of(pipe, **options)[1] as loader,
        pytest.raises(fl.SampleError, match=f"(?s)sample 5.*{MAY_DIFFER}"),
    ):
        list(loader)
