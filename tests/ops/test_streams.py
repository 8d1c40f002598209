"""Element and sequence operations. Functions are local, so that they reach workers by value."""

import json
import os
import random
import signal
import threading
import time
import tracemalloc
from collections import deque
from itertools import count, islice

import numpy as np
import pytest
from real_processes import descendants
from support import epoch_of

import feedline as fl
from feedline import transforms
from feedline.coordinator.lane import BUDGET_BYTES
from feedline.plan import expansion
from feedline.plan.plan import Plan


def numbers(n=10):
    return fl.source(range(n))


def stream(n=10):
    return fl.source(lambda: range(n))


def total(merge=None):
    return fl.Reducer(lambda key: 0, lambda state, x: state + x, lambda state: state, merge)


def failing_on(*bad):
    return lambda x: 1 // 0 if x in bad else x


@pytest.fixture
def register():
    names = []

    def register(name, cls):
        fl.functional_datapipe(name)(cls)
        names.append(name)

    yield register
    for name in names:
        del fl.Pipe.functions[name]
        delattr(fl.Pipe, name)


MEANINGS = {
    "filter takes NumPy's bools": (
        lambda: fl.source(np.arange(5)).filter(lambda x: x > 2),
        [3, 4],
    ),
    "unbatch opens all levels": (lambda: numbers(3).batch(2).batch(2).unbatch(-1), [0, 1, 2]),
    "unbatch leaves inner batches": (
        lambda: numbers(4).batch(2).batch(2).unbatch().map(transforms.Stack()).map(list),
        [[0, 1], [2, 3]],
    ),
    "demux drops None": (lambda: numbers(5).demux(2, lambda x: x % 2 or None, True)[1], [1, 3]),
    "groupby drops small evictions": (
        lambda: numbers(5).groupby(lambda x: x, buffer_size=3, group_size=2, drop_remaining=True),
        [[3], [4]],
    ),
    "the reducer's keys ascend": (
        lambda: numbers().group_by_reducer(lambda x: -(x % 3), total()),
        [15, 12, 18],
    ),
    "part windows ascend": (
        lambda: numbers(5).group_by_window(lambda x: -(x % 2), lambda *pair: [pair], 4),
        [(-1, [1, 3]), (0, [0, 2, 4])],
    ),
    "a boundary opens its bucket": (
        lambda: numbers(7).bucket_by_length(lambda x: x, [3], [2, 3]),
        [[0, 1], [3, 4, 5], [2], [6]],
    ),
    "buckets drop their rest": (
        lambda: numbers(7).bucket_by_length(lambda x: x, [3], [2, 3], drop_remainder=True),
        [[0, 1], [3, 4, 5]],
    ),
    "interleave refills in turn": (
        lambda: fl.source([1, 2, 3]).interleave(lambda x: [x] * 3, 2, 2),
        [1, 1, 2, 2, 1, 2, 3, 3, 3],
    ),
    "an endless iterable": (lambda: fl.source(count).skip(2).take(3), [2, 3, 4]),
    "take stops before a bad sample": (lambda: stream().map(failing_on(2)).take(2), [0, 1]),
}


@pytest.mark.parametrize("name", MEANINGS)
def test_meaning(name):
    make, expected = MEANINGS[name]
    assert list(make()) == expected


def test_pack_tells_documents_apart():
    rows = fl.source([[1, 2], [], [3, 4, 5, 6, 7]]).pack(4, eos=0, last="drop")
    assert [{name: field.tolist() for name, field in row.items()} for row in rows] == [
        {"tokens": [1, 2, 0, 0], "segment_ids": [1, 1, 1, 2], "positions": [0, 1, 2, 0]},
        {"tokens": [3, 4, 5, 6], "segment_ids": [1, 1, 1, 1], "positions": [0, 1, 2, 3]},
    ]


@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (lambda: fl.source(iter([1])), "function that makes it"),
        (lambda: fl.source({1, 2}), "sorted"),
        (lambda: stream().select([0]), "Move it before"),
        (lambda: stream().sample(1), "Move it before"),
        (lambda: stream().batch(2, last="rollover"), 'last="drop"'),
        (lambda: stream().repeat().concat(stream()), r"take\(n\)"),
        (lambda: numbers().repeat().group_by_reducer(abs, total()), r"take\(n\)"),
        (lambda: numbers().group_by_reducer(abs, sum), "feedline.Reducer"),
        (lambda: numbers().groupby(abs, group_size=5, buffer_size=4), "<= buffer_size"),
        (lambda: numbers().group_by_window(abs, max), "either window_size"),
        (lambda: numbers().bucket_by_length(abs, [3], [2]), "one batch size more"),
        (lambda: numbers().bucket_by_length(abs, [3, 3], [2, 2, 2]), "ascend"),
        (lambda: numbers().interleave(range, 0), "cycle_length"),
        (lambda: numbers().batch(2).unbatch().map(transforms.Stack()), r"Put \.batch"),
    ],
)
def test_a_graph_that_cannot_work_is_refused_when_built(make, remedy):
    with pytest.raises(fl.ArgumentError, match=remedy):
        make()


@pytest.mark.parametrize(
    ("pipe", "message"),
    [
        (numbers().filter(lambda x: x), "filter.*True or False"),
        (numbers().flat_map(lambda x: x), "flat_map.*use map"),
        (numbers().unbatch(), "unbatch.*Lower unbatch_level"),
        (numbers().demux(2, lambda x: None)[0], "demux.*drop_none=True"),
        (numbers().groupby(lambda x: x, buffer_size=3, group_size=2), "groupby.*buffer_size=3"),
        (numbers().groupby(lambda x: (x, [])), "groupby.*can't be a key"),
        (numbers().groupby(lambda x: (x, float("nan"))), "groupby.*can't be a key"),
        (numbers().group_by_reducer(lambda x: x or "a", total()), "keys of one type"),
        (numbers().group_by_window(abs, max, window_size_func=abs), "window size of key 0"),
        (fl.source([[0.5]]).pack(1), "pack.*integers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_use_names_the_operation(pipe, message):
    with pytest.raises(fl.FeedlineError, match=message):
        list(pipe)


def test_the_length_of_a_stream():
    assert len(numbers().repeat().shuffle(4).take(9).batch(2)) == 5
    assert len(fl.Loader(stream().batch(2).repeat().take(7), workers=0)) == 7
    with pytest.raises(TypeError, match=r"counted ahead.*count\(\)"):
        len(stream().take(3))


def test_a_torch_iterable_dataset_is_read_once_an_epoch(service, tmp_path):
    import torch

    class Lines(torch.utils.data.IterableDataset):
        def __len__(self):
            return 3

        def __iter__(self):
            return iter("abc")

    assert list(fl.source(Lines())) == ["a", "b", "c"]

    def lines():
        with open(tmp_path / "opened", "a") as log:
            log.write("x")
        yield from range(3000)

    with fl.Loader(fl.source(lines).map(abs).shuffle(9).batch(100), address=service) as loader:
        for epoch in (1, 2):
            assert sorted(x for batch in loader for x in batch) == list(range(3000))
            assert (tmp_path / "opened").read_text() == "x" * epoch


def test_take_closes_the_lanes_of_an_endless_input(service, monkeypatch):
    monkeypatch.setattr(Plan, "needs_sequencer", lambda *_: False)  # so that its lanes are here
    pipe = fl.source(count).map(abs).interleave(count, 2).take(4).concat(stream(99_999)).batch(4)
    with fl.Loader(pipe, address=service) as loader:
        assert list(islice(loader, 2)) == [[0, 1, 1, 2], [0, 1, 2, 3]]
        assert sum(lane.asked > 0 for lane in loader._executor.lanes.values()) == 1


def test_merging_does_not_depend_on_the_workers(service):
    values = fl.source(np.random.default_rng(0).random(5000) * 1e9)
    pipe = values.group_by_reducer(lambda x: int(x) % 3, total(lambda a, b: a + b))
    with fl.Loader(pipe, address=service) as loader:
        assert list(loader) == list(pipe)
    assert list(pipe) == pytest.approx(list(values.group_by_reducer(lambda x: int(x) % 3, total())))


def test_users_operations_run_where_their_kind_says(register, service):
    class Tag:
        def __init__(self, source, times=1):
            self.source, self.times = source, times

        def __len__(self):
            return len(self.source) * self.times

        def __iter__(self):
            for x in self.source:
                yield from [(*x, os.getpid())] * self.times

    register("in_order", Tag)
    register("one_each", type("OneEach", (Tag,), {"kind": "one-to-one"}))
    register("some_each", type("SomeEach", (Tag,), {"kind": "element"}))
    source = numbers(3).map(lambda x: (x,))
    assert len(source.one_each()) == 3
    with fl.Loader(source.one_each().in_order().some_each(times=2), address=service) as loader:
        places = [(x, *(pid == os.getpid() for pid in pids)) for x, *pids in loader]
    assert places == [(x, False, True, False) for x in (0, 0, 1, 1, 2, 2)]
    with pytest.raises(fl.SampleError, match='kind = "element"'):
        list(source.one_each(2))
    with pytest.raises(fl.ArgumentError, match="exists already"):
        register("map", Tag)
    with pytest.raises(TypeError, match="size"):
        source.in_order(size=2)


def test_a_users_operation_may_ask_for_the_length_of_its_input(register):
    class Fractions:
        def __init__(self, source):
            self.source, self.length = source, len(source)

        def __iter__(self):
            return (x / self.length for x in self.source)

    class Nested(Fractions):
        def __init__(self, source):
            self.source = source.map(abs)

    register("fractions", Fractions)
    register("nested", Nested)
    assert list(numbers(4).fractions()) == [0, 0.25, 0.5, 0.75]
    with pytest.raises(TypeError, match="pass the number"):
        numbers().sharding_filter().fractions()
    with pytest.raises(AttributeError, match="before this one"):
        numbers().nested()


def test_elements_that_cannot_reach_the_workers_say_so(service):
    locks = fl.Reducer(lambda key: 0, max, lambda state: threading.Lock())
    pipe = numbers().group_by_reducer(abs, locks).map(id)
    with (
        fl.Loader(pipe, address=service) as loader,
        pytest.raises(fl.FeedlineError, match=r"map\(id\) can't be sent.*workers=0"),
    ):
        list(loader)


@pytest.mark.parametrize("source", [numbers, stream])
def test_branches_see_the_same_draws(source):
    drawn = source(100).shuffle(20).map(lambda x: (x, random.random()))
    left, right = drawn.fork(2)
    assert [x for batch in left.batch(7) for x in batch] == list(right.filter(bool)) == list(drawn)
    low, high = drawn.demux(2, lambda x: int(random.random() < 0.5))
    assert sorted([*low, *high]) == sorted(drawn)


def test_forks_and_filters_hand_out_plain_copies():
    def spoil(row):
        assert type(row) is np.ndarray
        row += 100
        return row

    data = np.arange(12).reshape(6, 2)
    left, right = fl.source(data).fork(2)
    pipe = left.map(spoil).zip(right).batch(4, last="rollover")
    loader = fl.Loader(pipe, workers=0)
    pairs = np.array([pair for _ in range(2) for batch in loader for pair in batch])
    assert (pairs[:, 1] == [*data, *data]).all() and (pairs[:, 0] == pairs[:, 1] + 100).all()
    padded = fl.source(data).filter(lambda row: row[0] < 2).map(spoil).batch(3, last="pad")
    assert next(iter(padded.collate())).tolist() == [[100, 101]] * 3


def test_draws_in_a_long_generator_do_not_depend_on_its_parts(monkeypatch, service):
    def draws(x):
        yield from range(300 * (x % 2))
        yield from (random.random() + np.random.rand() for _ in range(300))

    pipe = numbers(8).flat_map(draws).batch(500)
    expected = list(pipe)
    with fl.Loader(pipe, address=service) as loader:
        assert list(loader) == expected
    monkeypatch.setattr(expansion, "_FIRST_PART", 7)
    assert list(pipe) == expected


def test_three_ranks_take_equal_steps_through_filter_and_pack():
    documents = numbers(200).shuffle().filter(lambda x: x % 3 > 0).map(lambda x: [x] * (x % 7))
    rows = documents.pack(8, eos=0, last="drop").map(lambda row: row["tokens"].tolist())
    loaders = [fl.Loader(rows.batch(4), workers=0, rank=r, world_size=3) for r in range(3)]
    seen = []
    for step in zip(*loaders, strict=True):
        for batch, loader in zip(step, loaders, strict=True):
            seen += batch[: len(batch) - loader.info.padding]
    assert seen == list(rows) and len(seen) % 12


def test_a_state_after_flat_map_and_map_fits_another_world_size():
    pipe = numbers(50).flat_map(lambda x: [3 * x, 3 * x + 1, 3 * x + 2]).map(abs)
    loader = fl.Loader(pipe, workers=0)
    list(islice(loader, 100))
    resumed = fl.Loader(pipe, workers=0, rank=1, world_size=2)
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == list(range(101, 150, 2))


# With each: the most elements that it holds.
HOLDING = {
    "filter": (lambda pipe: pipe.filter(lambda x: x % 2 == 0), 0),
    "flat_map": (lambda pipe: pipe.flat_map(lambda x: [x, x]).filter(lambda x: x >= 0), 0),
    "shuffle": (lambda pipe: pipe.filter(lambda x: True).skip(0).shuffle(50).map(abs), 50),
    "groupby": (lambda pipe: pipe.groupby(lambda x: x % 7, buffer_size=20).unbatch(), 20),
    "window": (lambda pipe: pipe.group_by_window(lambda x: x % 3, lambda key, xs: xs, 4), 12),
    "bucket": (lambda pipe: pipe.bucket_by_length(lambda x: x and 9, [1], [2, 3]), 4),
    "pack": (lambda pipe: pipe.map(lambda x: [x] * 3).pack(4).map(lambda r: r["tokens"][0]), 2),
    "interleave": (lambda pipe: pipe.interleave(lambda x: [x, x], 4), 4),
    "demux": (lambda pipe: fl.Pipe.mux(*pipe.demux(2, lambda x: x % 2)), 2),
}


@pytest.mark.parametrize("name", HOLDING)
def test_resume_reads_again_only_what_was_held(name):
    operation, held = HOLDING[name]
    reads = []
    pipe = operation(numbers(1000).map(lambda x: reads.append(x) or x)).batch(10)
    loader = fl.Loader(pipe, workers=0)
    steps = [(batch, json.dumps(loader.state_dict()), max(reads)) for batch in loader]
    for step in range(0, len(steps), len(steps) // 4):
        _, state, furthest = steps[step]
        reads.clear()
        loader.load_state_dict(json.loads(state))
        assert list(loader) == [batch for batch, _, _ in steps[step + 1 :]]
        # Each stage adds a gap between bookmarks and what it reads ahead, here of groups of four.
        margin = 500 if name in ("groupby", "window") else 250
        assert len({x for x in reads if x <= furthest}) <= 2 * held + margin


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_bad_samples_in_the_shared_prefix_are_filtered_out(on_error):
    pipe = numbers(100).map(failing_on(3, 40, 99)).flat_map(lambda x: [x]).filter(bool).batch(4)
    good = [x for x in range(1, 99) if x not in (3, 40)]
    loader = fl.Loader(pipe, workers=0, on_error=on_error)
    steps = [(batch, loader.state_dict()) for batch in loader]
    assert [x for batch, _ in steps for x in batch] == good
    assert [error.index for error in loader.errors] == [3, 40, 99]
    for step, (_, state) in enumerate(steps, 1):
        loader.load_state_dict(state)
        assert [x for batch in loader for x in batch] == good[4 * step :]
    first_rank = list(fl.Loader(pipe, workers=0, on_error=on_error, rank=0, world_size=2))
    assert first_rank == [good[start : start + 4] for start in range(0, len(good), 8)]
    with pytest.raises(fl.SampleError, match="max_errors=2"):
        list(fl.Loader(pipe, workers=0, on_error=on_error, max_errors=2))


@pytest.mark.parametrize(("on_error", "first"), [("skip", [0, 2]), ("replace", 3)])
def test_bad_samples_in_a_ranks_share_keep_the_steps(on_error, first):
    pipe = stream(12).map(failing_on(1)).batch(3)
    loader = fl.Loader(pipe, workers=0, on_error=on_error, rank=0, world_size=2)
    mended, second = loader
    assert first in (mended, len(mended)) and set(mended) == {0, 2} and second == [6, 7, 8]
    assert [error.index for error in loader.errors] == [1]


@pytest.mark.parametrize(
    "pipe",
    [
        fl.source(lambda: map(failing_on(5), range(9))),
        numbers().group_by_reducer(abs, fl.Reducer(abs, lambda _, x: 1 // (x - 5), abs, max)),
    ],
    ids=["iterable", "reduced range"],
)
def test_a_failure_that_would_take_good_samples_along_is_not_skipped(pipe):
    with pytest.raises(fl.SampleError, match="ZeroDivisionError"):
        list(fl.Loader(pipe, workers=0, on_error="skip"))


def test_a_bad_sample_is_raised_in_its_place():
    pipe = stream(99).map(failing_on(50)).flat_map(lambda x: [x]).map(abs).batch(4)
    batches = []
    with pytest.raises(fl.SampleError) as caught:
        batches.extend(pipe)
    assert caught.value.index == 50 and len(batches) == 12


def test_a_worker_killed_within_a_long_flat_map(tmp_path):
    trainer = os.getpid()

    def shard(x):
        for n in range(2000):
            if (x, n) == (1, 1500) and os.getpid() != trainer and not os.listdir(tmp_path):
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            yield x, n, random.random()

    pipe = numbers(3).flat_map(shard).batch(100)
    with fl.Loader(pipe, workers=2) as loader:
        assert list(loader) == list(pipe)
    assert os.listdir(tmp_path)


def test_the_coordinator_killed_in_a_plan_of_several_stages():
    shards = numbers(6).interleave(lambda x: range(600 * x, 600 * x + 600), 2)
    pipe = (
        shards.filter(lambda x: time.sleep(1e-5) or x % 5 > 0)
        .skip(0)
        .shuffle(50)
        .map(abs)
        .batch(20)
    )
    before = descendants()
    with fl.Loader(pipe, workers=2) as loader:
        batches = iter(loader)
        first = list(islice(batches, 10))
        (coordinator,) = (p for p in descendants() - before if "coordinator" in p.cmdline())
        coordinator.kill()
        assert first + list(batches) == list(pipe)
        reference = fl.Loader(pipe, workers=0)
        reference.set_epoch(1)
        assert epoch_of(loader) == epoch_of(reference)


def test_explain_says_where_each_stage_runs(capsys):
    numbers().shuffle().filter(bool).shuffle(4).map(abs).batch(2).collate().explain()
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()] == [
        "1. workers, by index range source > shuffle > filter(bool)",
        "2. sequencer, in order stage 1 > shuffle",
        "3. sequencer, in order stage 2 > batch (the split)",
        "4. workers, on this rank's share stage 3 > map(abs) > collate(Stack)",
    ]


def peak_bytes(batches):
    tracemalloc.start()
    try:
        deque(batches, maxlen=0)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


FLAT = {name: operation for name, (operation, _) in HOLDING.items()} | {
    "reducer": lambda pipe: pipe.group_by_reducer(lambda x: x % 5, total()),
    "rejecting": lambda pipe: pipe.filter(bool).skip(0).shuffle(9).filter(lambda x: False),
    "zip": lambda pipe: pipe.filter(bool).zip(pipe.skip(1)).skip(1).concat(pipe).repeat(1),
    "mix": lambda pipe: fl.mix([pipe.filter(bool), pipe], [9, 1]).sharding_filter(),
}


@pytest.mark.parametrize("name", FLAT)
@pytest.mark.slow
def test_memory_stays_flat_when_the_input_grows_tenfold(name):
    sizes = (20, 200) if name == "interleave" else (250, 2500)
    small, large = (peak_bytes(FLAT[name](numbers(n)).batch(16)) for n in sizes)
    assert large < 1.5 * small + 20_000


def test_the_clients_memory_does_not_grow_with_the_input(service):
    blobs = fl.source(lambda: (bytes(BUDGET_BYTES // 500) for _ in range(2000)))
    pipe = blobs.shuffle(8).batch(10)
    with fl.Loader(pipe, address=service) as loader:
        assert peak_bytes(loader) < 2 * BUDGET_BYTES
