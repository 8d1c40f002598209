"""`concurrency=` and `async def`: calls overlap, and nothing else changes."""

import asyncio
import os
import random
import signal
import threading
import time
from functools import partial

import numpy as np
import pytest
from marks import one_quick
from random_graphs import Builder, made_async
from sharing import history, ranks

import feedline as fl
from feedline.coordinator.lane import Cost, LaneState, SharedBudget
from feedline.errors import ArgumentError, SampleError
from feedline.protocol.errors import FeedlineWarning
from feedline.protocol.messages import Request

WORKERS = [0, pytest.param(1, marks=pytest.mark.slow)]
ONE_AT_A_TIME = "ignore:.*one at a time"
either_way = pytest.mark.parametrize("form", [lambda fn: fn, made_async], ids=["threads", "async"])


def meeting(count):
    """A function that returns only while so many calls are in flight."""
    barrier = fl.per_worker(partial(threading.Barrier, count, timeout=30))

    def meet(value, *_):
        barrier().wait()
        return value

    return meet


class Rows:
    def __init__(self, length, read):
        self.length, self.read = length, read

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(index)


def flat(batches):
    return [int(value) for batch in batches for value in batch]


def numbers(count=64):
    return fl.source(range(count))


SHAPES = {
    "source": lambda meet: fl.source(Rows(64, meet), concurrency=16).batch(4).collate(),
    "map": lambda meet: numbers().map(meet, concurrency=16).batch(4),
    "random_map": lambda meet: numbers().random_map(meet, concurrency=16).batch(4),
    "map_each": lambda meet: numbers().batch(4).map_each(meet, concurrency=16),
    "batches": lambda meet: numbers().batch(4).map(meet, concurrency=16),
    "filter": lambda meet: numbers().filter(lambda n: meet(True), concurrency=16).batch(4),
    "inner batches": lambda meet: numbers().map(meet, concurrency=16).batch(4).filter(bool),
    "zipped batches": lambda meet: (
        numbers().map(meet, concurrency=16).batch(4).zip(numbers(16)).map(lambda pair: pair[0])
    ),
    "no batch": lambda meet: numbers().map(lambda n: [meet(n)], concurrency=16),
    "two": lambda meet: numbers().map(meet, concurrency=16).map(meet, concurrency=16).batch(4),
    "then draws": lambda meet: (
        numbers().map(meet, concurrency=16).map(lambda n: n + int(random.random())).batch(4)
    ),
}


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("shape", SHAPES)
def test_calls_are_in_flight_across_batches_from_the_start(shape, workers):
    with fl.Loader(SHAPES[shape](meeting(16)), workers=workers) as loader:
        assert flat(loader) == list(range(64))


def test_plain_iteration_overlaps_the_calls_behind_a_stream():
    pipe = fl.source(lambda: iter(range(64))).map(meeting(16), concurrency=16).batch(4)
    assert flat(pipe) == list(range(64))


def test_the_calls_of_several_lists_before_the_split_overlap():
    lists = numbers().map(lambda n: [8 * n + more for more in range(8)])
    pipe = lists.map_each(meeting(16), concurrency=16).unbatch()
    assert list(pipe) == list(range(512))


@pytest.mark.parametrize("workers", WORKERS)
def test_an_async_data_set_has_64_calls_in_flight_and_no_more(workers):
    class Waiting(fl.Dataset):
        def __init__(self):
            self.gate = fl.per_worker(lambda: (asyncio.Barrier(64), set()))

        def __len__(self):
            return 512

        async def __getitem__(self, index):
            barrier, flying = self.gate()
            flying.add(index)
            assert len(flying) <= 64
            await asyncio.wait_for(barrier.wait(), 30)
            flying.remove(index)
            return index

    with fl.Loader(Waiting().batch(8).collate(), workers=workers) as loader:
        assert flat(loader) == list(range(512))


def test_async_functions_take_columns_and_work_within_a_running_loop():
    pipe = fl.source([{"a": n} for n in range(9)]).map(made_async(abs), "a", "b")
    pipe = pipe.filter(made_async(lambda b: b % 2 == 0), "b")

    async def notebook():
        return list(pipe)

    assert asyncio.run(notebook()) == [{"a": n, "b": n} for n in range(0, 9, 2)]
    assert numbers().map(made_async(str))[7] == "7"


def test_other_functions_stay_in_their_thread_and_concurrent_ones_see_the_epoch():
    pipe = numbers().map(lambda _: fl.context().epoch, concurrency=8)
    loader = fl.Loader(pipe.map(lambda n: (n, threading.get_ident())).batch(2), workers=0)
    for epoch in range(2):
        assert {pair for batch in loader for pair in batch} == {(epoch, threading.get_ident())}


@pytest.mark.filterwarnings(ONE_AT_A_TIME)
@pytest.mark.parametrize("seed", one_quick(range(60)))
def test_random_graphs_have_the_same_batches_and_states(seed):
    histories = []
    for overlaps in (False, True):
        builder = Builder(seed, draws=seed % 2 == 1, overlaps=overlaps)
        pipe = builder.graph(builder.number(2, 7)).pipe
        pipe = pipe.batch(3) if builder.flag() else pipe
        options = ranks(1 + seed % 3, equal_steps=False)[-1]
        with fl.Loader(pipe, workers=2 * (overlaps and seed % 10 == 9), **options) as loader:
            histories.append(list(history(loader)))
    assert histories[0] == histories[1]


@either_way
@pytest.mark.parametrize("size", [None, 4])
def test_global_draws_are_those_of_serial_calls(form, size):
    def stream(function, concurrency):
        pipe = numbers(200).map(function, concurrency=concurrency)
        return list(pipe.batch(size) if size else pipe)

    def draw(n):
        return n + random.random() + np.random.rand()

    with pytest.warns(FeedlineWarning, match="draws from a generator"):
        assert stream(form(draw), 8) == stream(draw, None)


def test_a_retry_s_jitter_leaves_the_calls_concurrent():
    meet, first = meeting(16), iter([True])

    def read(n):
        if next(first, False):
            random.random()
        return meet(n)

    assert flat(numbers().map(read, concurrency=16).batch(4)) == list(range(64))


@either_way
@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_bad_samples_are_handled_as_without_it(form, on_error):
    def read(n):
        return n // (n % 7 > 0)

    histories = []
    for pipe in numbers().map(read), numbers().map(form(read), concurrency=16):
        loader = fl.Loader(pipe.batch(4), workers=0, on_error=on_error, max_errors=None)
        histories.append(list(history(loader)))
    assert histories[0] == histories[1]


@either_way
def test_an_error_comes_after_the_batches_before_it(form):
    pipe, seen = numbers().map(form(lambda n: n // (n not in (9, 14))), concurrency=16), []
    with pytest.raises(SampleError, match="sample 9: ZeroDivisionError"):
        seen.extend(pipe.batch(4))
    assert flat(seen) == list(range(8))


@pytest.mark.slow
@either_way
@pytest.mark.parametrize("fault", ["crash", "stall"])
def test_a_fatal_call_is_blamed_and_not_the_oldest_in_flight(form, fault):
    def read(n):
        if n == 21:
            os.kill(os.getpid(), signal.SIGKILL) if fault == "crash" else time.sleep(600)
        time.sleep(0.1 * (n == 17))
        return n

    pipe = numbers().map(form(read), concurrency=16).batch(4)
    options = {"timeout": 2} if fault == "stall" else {}
    with fl.Loader(pipe, workers=1, on_error="skip", max_errors=1, **options) as loader:
        assert flat(loader) == [n for n in range(64) if n != 21]


@pytest.mark.slow
def test_a_crash_ends_the_stream_at_its_sample():
    pipe = numbers().map(lambda n: os._exit(3) if n == 21 else n, concurrency=16).batch(4)
    seen = []
    with fl.Loader(pipe, workers=1) as loader, pytest.raises(SampleError, match="sample 21"):
        seen.extend(loader)
    assert flat(seen) == list(range(20))


def test_a_function_that_fills_one_buffer_is_called_serially():
    buffer = np.zeros(1, int)

    def fill(n):
        buffer[0] = n
        return buffer

    with pytest.warns(FeedlineWarning, match="one at a time"):
        batches = list(numbers().map(fill, concurrency=8).batch(4).collate())
    assert np.concatenate(batches).ravel().tolist() == list(range(64))


def test_so_is_one_that_fills_a_buffer_for_each_thread():
    local, meet = threading.local(), meeting(4)

    def fill(n):
        if threading.current_thread() is not threading.main_thread():
            meet(n)  # so that no thread makes two neighbouring calls
        buffer = vars(local).setdefault("buffer", np.zeros(1, int))
        buffer[0] = n
        return buffer

    with pytest.warns(FeedlineWarning, match="one at a time"):
        batches = list(numbers().map(fill, concurrency=4).batch(16).collate())
    assert np.concatenate(batches).ravel().tolist() == list(range(64))


@either_way
@pytest.mark.parametrize("concurrency", [1, 4])
def test_an_error_that_is_false_is_still_a_bad_sample(form, concurrency):
    class Problems(Exception):
        def __len__(self):
            return 0

    def check(n):
        if n == 3:
            raise Problems
        return n

    pipe = numbers(6).map(form(check), concurrency=concurrency)
    with fl.Loader(pipe, workers=0, on_error="skip") as loader:
        assert list(loader) == [0, 1, 2, 4, 5]
        assert [error.index for error in loader.errors] == [3]


def test_a_later_function_doesn_t_change_what_a_concurrent_source_keeps():
    def add(row):
        row[0] += 1
        return row[0]

    kept = [[n] for n in range(64)]
    pipe = fl.source(Rows(64, kept.__getitem__), concurrency=8).map(add).batch(4)
    assert flat(pipe) == flat(pipe) == list(range(1, 65))


def test_large_samples_still_fill_one_round_and_no_more():
    cost = Cost()
    lane = LaneState(0, Request(0, 0, 0, 999, 0, b"", fewest=4), cost, SharedBudget())
    assert lane.task_size(2) == 4
    lane._reach = 64
    cost.record(4, 0.03, 400 << 20)
    assert lane.task_size(2) == 4
    for _ in range(50):
        cost.record(4, 0.03, 400)
    assert lane.task_size(2) == 16


async def fetch(value):
    return value


async def generate(value=0):
    yield value


@pytest.mark.parametrize(
    "build",
    [
        lambda: numbers().flat_map(fetch),
        lambda: numbers().flat_map(generate),
        lambda: numbers().map(generate),
        lambda: numbers().map(fetch, batched=True),
        lambda: numbers().batch(2).collate(partial(fetch)),
        lambda: numbers().groupby(fetch),
        lambda: numbers().interleave(fetch, 2),
        lambda: numbers().batch_by_size(fetch, 9),
        lambda: numbers().window(2, within=fetch),
        lambda: fl.Loader(numbers(), on_device=fetch),
        lambda: fl.source(generate),
        lambda: fl.source(generate()),
        lambda: fl.source(fetch),
        lambda: fl.per_worker(fetch),
    ],
)
def test_what_would_never_be_awaited_is_refused(build):
    with pytest.raises(ArgumentError, match="never be awaited"):
        build()


def test_a_plain_function_that_returns_a_coroutine_is_refused():
    loader = fl.Loader(numbers().map(lambda n: fetch(n)), workers=0, on_error="skip")
    with pytest.raises(SampleError, match="Make it an async def"):
        list(loader)


@pytest.mark.parametrize(
    "build",
    [
        lambda: numbers().map(abs, concurrency=0),
        lambda: numbers().map(abs, concurrency=10**6),
        lambda: numbers().filter(abs, batched=True, concurrency=2),
        lambda: numbers().map(fl.transforms.Normalize(0, 1), concurrency=2),
        lambda: fl.source(range(9), concurrency=2),
        lambda: fl.source(lambda: [1], concurrency=2),
    ],
)
def test_concurrency_is_refused_where_it_can_t_apply(build):
    with pytest.raises(ArgumentError, match="concurrency"):
        build()
