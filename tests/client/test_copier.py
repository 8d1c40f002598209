"""A batch's way to a GPU, with real workers and a stand-in for the GPU that copies late."""

import contextlib
import ctypes
import gc
import os
import subprocess
import sys
import threading
import time
import types

import numpy as np
import pytest
import torch
from real_processes import kill_coordinator

import feedline as fl
from feedline.client.device import hand_over
from feedline.client.device.cuda import Cuda
from feedline.torch import DataLoader
from feedline.torch import batches as pinning

WIDTH = 1 << 17


class LateGpu:
    """It reads a source by its address, and only `lag` copies later, or when it is waited for."""

    device = torch.device("cpu")

    def __init__(self):
        self.lag = 0
        self.refusal = None
        self.pinned = {}
        self.registered, self.in_place = [], []
        self.events, self.handed_over = [], []
        self._queued, self._staging = [], {}

    def register(self, address, size):
        self.registered.append(size)
        assert address not in self.pinned
        if not self.refusal:
            self.pinned[address] = size
        return self.refusal

    def unregister(self, address):
        size = self.pinned.pop(address)
        unread = [source for event in self.events for _, source, _ in event.queued]
        assert not any(0 <= source - address < size for source in unread)

    def staged(self, tensor):
        copy = tensor.clone()
        self._staging[copy.data_ptr()] = copy
        return copy

    side_stream = contextlib.nullcontext

    def start_copy(self, tensor):
        source, copy = tensor.data_ptr(), torch.full_like(tensor, -1)
        if (staged := self._staging.pop(source, None)) is None:
            ends = [start + size for start, size in self.pinned.items() if start <= source]
            assert source + tensor.nbytes <= max(ends), "the source is not pinned"
            self.in_place.append(tensor.nbytes)
        self._queued.append((copy, source, staged))
        return copy

    def record_event(self):
        self.events.append(LateEvent(self._queued))
        self._queued = []
        for event in self.events[: max(len(self.events) - self.lag, 0)]:
            event.finish()
        return self.events[-1]

    def hand_over(self, copies, event):
        self.handed_over.append(event)

    def synchronize(self):
        for event in [*self.events, LateEvent(self._queued)]:
            event.finish()


class LateEvent:
    def __init__(self, queued):
        self.queued = queued
        self._is_done = False

    def query(self):
        return self._is_done

    def finish(self):
        for copy, source, _ in self.queued:
            ctypes.memmove(copy.data_ptr(), source, copy.nbytes)
        self.queued.clear()
        self._is_done = True


@pytest.fixture
def gpu(monkeypatch):
    gpu = LateGpu()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(hand_over, "Cuda", lambda device: gpu)
    yield gpu
    assert gpu.pinned == {}


def rows(count, width=lambda n: WIDTH):
    return fl.source(range(count)).map(lambda n: (np.full(width(n), n, np.float32), n))


def on_gpu(pipe, workers=1, **options):
    pipe = pipe.batch(2).collate()
    return fl.Loader(pipe, workers=workers, output="torch", device="cuda", **options)


def numbers_in(batches):
    assert all((images == labels[:, None]).all() for images, labels, *_ in batches)
    return torch.cat([batch[1] for batch in batches]).tolist()


def take_until_one_is_ahead(batches, gpu):
    """Whether the next step has arrived at a hand-over is up to the workers."""
    taken = [next(batches)]
    while gpu.events[-1] is gpu.handed_over[-1]:
        time.sleep(0.02)
        taken.append(next(batches))
    return taken


KINDS = {
    "indexed": lambda pipe: pipe,
    "sequenced": lambda pipe: pipe.filter(lambda _: True),
    "mapped after a sequencer": lambda pipe: pipe.filter(lambda _: True).take(999).map(tuple),
}
each_kind = pytest.mark.parametrize(
    "kind", ["indexed", *(pytest.param(kind, marks=pytest.mark.slow) for kind in list(KINDS)[1:])]
)


@each_kind
@pytest.mark.slow
def test_a_slot_is_not_reused_while_its_copy_waits(gpu, kind):
    gpu.lag = 6
    with on_gpu(KINDS[kind](rows(120)), prefetch=2) as loader:
        batches = list(loader)
    assert numbers_in(batches) == list(range(120))
    assert gpu.handed_over == gpu.events
    assert set(gpu.in_place) == {2 * WIDTH * 4}
    assert len(gpu.registered) < 20


@each_kind
def test_the_next_copy_starts_ahead_and_the_cursor_stays_behind(gpu, kind):
    with on_gpu(KINDS[kind](rows(200))) as loader:
        batches = iter(loader)
        done = len(take_until_one_is_ahead(batches, gpu))
        assert loader.info.step == done - 1
        state, ahead = loader.state_dict(), gpu.events[-1]
        assert numbers_in([next(batches)]) == [2 * done, 2 * done + 1]
        assert gpu.handed_over[-1] is ahead

        steps = done + 1 + len(take_until_one_is_ahead(batches, gpu))
        assert loader.skip(3) == 3
        assert numbers_in([next(batches)])[0] == 2 * (steps + 3)

        take_until_one_is_ahead(batches, gpu)
        loader.load_state_dict(state)
        batches = iter(loader)
        assert numbers_in(take_until_one_is_ahead(batches, gpu))[0] == 2 * done
        assert numbers_in([next(iter(loader))]) == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["sample", "decoding", "copy"])
def test_an_error_ahead_is_raised_at_its_own_step(gpu, fault, monkeypatch):
    class Unreadable:
        def __reduce__(self):
            return int, ("no number",)

    def sample(n):
        if n == 8 and fault == "sample":
            raise ValueError("bad")
        time.sleep(0.03)  # so that each step is a part of its own
        return np.array([n]), Unreadable() if n == 8 and fault == "decoding" else None

    def start_copy(tensor, start=gpu.start_copy):
        if tensor.item() == 8:
            raise MemoryError
        return start(tensor)

    if fault == "copy":
        monkeypatch.setattr(gpu, "start_copy", start_copy)
    pipe, seen = fl.source(range(12)).map(sample), []
    with fl.Loader(pipe, workers=1, output="torch", device="cuda") as loader:
        with pytest.raises(MemoryError if fault == "copy" else fl.FeedlineError):
            for number, _ in loader:
                seen.append(number.item())
                time.sleep(0.08)
        assert seen == list(range(8))
        assert loader.state_dict()["steps"] == 8


@pytest.mark.parametrize(
    "way", ["small", "no workers", pytest.param("sockets", marks=pytest.mark.slow)]
)
def test_other_batches_are_staged(gpu, way, monkeypatch):
    if way == "sockets":
        monkeypatch.setenv("FEEDLINE_SHARED_MEMORY", "0")
    gpu.lag = 3
    pipe = rows(20, lambda n: 5000 if way == "small" else WIDTH)
    with on_gpu(pipe, workers=0 if way == "no workers" else 1) as loader:
        batches = list(loader)
        gpu.synchronize()
    assert numbers_in(batches) == list(range(20))
    assert gpu.registered == gpu.in_place == []


@pytest.mark.slow
def test_slots_that_grow_are_pinned_anew(gpu):
    gpu.lag = 2
    with on_gpu(rows(48, lambda n: int(WIDTH * 1.2 ** (n // 2))), prefetch=2) as loader:
        batches = list(loader)
        assert max(gpu.pinned.values()) > 64 << 20
    assert numbers_in(batches) == list(range(48))
    assert len(gpu.in_place) == 24


@pytest.mark.slow
def test_old_slots_are_unpinned_after_a_reconnect_and_a_fork(gpu):
    gpu.lag, batches = 2, []
    with on_gpu(rows(400), prefetch=2) as loader:
        for step, batch in enumerate(loader):
            batches.append(batch)
            if step in (30, 60, 90):
                kill_coordinator(loader)
            if step in (120, 130, 140):
                if (child := os.fork()) == 0:
                    os._exit(0)
                os.waitpid(child, 0)
        assert len(gpu.pinned) <= len(gpu.registered) // 3
    assert numbers_in(batches) == list(range(400))


@pytest.mark.slow
def test_a_refused_pinning_is_not_tried_again(gpu):
    gpu.refusal = "out of memory"
    with (
        on_gpu(rows(20)) as loader,
        pytest.warns(fl.FeedlineWarning, match="out of memory") as seen,
    ):
        assert numbers_in(list(loader)) == list(range(20))
    assert len(gpu.registered) == len(seen) == 1


@pytest.mark.slow
def test_slots_are_not_pinned_under_objects_that_stay_on_the_host(gpu):
    pipe = rows(40).batch(2).collate()
    pipe = pipe.map(lambda batch: (*batch, {1} if batch[1][0] >= 20 else "text"))
    with fl.Loader(pipe, workers=1, output="torch", device="cuda") as loader:
        batches = []
        for batch in loader:
            batches.append(batch)
            assert batch[2] == "text" or not gpu.pinned
    assert numbers_in(batches) == list(range(40))
    assert len(gpu.in_place) == 11


@pytest.mark.slow
def test_a_batch_that_was_copied_ahead_in_inference_mode_can_be_trained_on(gpu):
    with on_gpu(rows(200)) as loader:
        batches = iter(loader)
        with torch.inference_mode():
            take_until_one_is_ahead(batches, gpu)
        assert not next(batches)[0].is_inference()


@pytest.mark.slow
def test_an_object_is_moved_by_its_own_to_from_memory_that_is_not_pinned(gpu):
    class Graph:
        def __init__(self, nodes):
            self.nodes = torch.from_numpy(nodes)

        def to(self, device):
            self.device = device
            return self

    def with_graph(batch):
        return (*batch, Graph(batch[0]) if batch[1][0] >= 10 else None)

    gpu.lag = 3
    pipe = rows(20).batch(2).collate().map(with_graph)
    with fl.Loader(pipe, workers=1, output="torch", device="cuda") as loader:
        batches = [(*batch, dict(gpu.pinned)) for batch in loader]
        gpu.synchronize()
    assert numbers_in(batches) == list(range(20))
    assert batches[0][3]
    for images, _, graph, pinned in batches[5:]:
        assert (graph.device, pinned) == (gpu.device, {})
        assert graph.nodes.equal(images)


def test_making_a_loader_does_not_start_the_driver(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: pytest.fail("it starts the driver"))
    monkeypatch.setattr(hand_over, "Cuda", lambda _: pytest.fail("it starts the driver"))
    with on_gpu(rows(20)) as loader:
        assert len(loader) == 10


def test_the_side_stream_makes_no_context_on_the_first_gpu(monkeypatch):
    """Torch's own context managers run here, over a stand-in for the calls beneath them."""
    current, contexts = [0], set()

    def choose(index, makes_context=True):
        before, current[0] = current[0], index
        contexts.update([index] * makes_context)
        return before

    def stream_on(device=None):
        return types.SimpleNamespace(device=device or torch.device("cuda", current[0]))

    monkeypatch.setattr(torch.cuda, "Stream", stream_on)
    monkeypatch.setattr(torch.cuda, "current_stream", stream_on)
    monkeypatch.setattr(torch.cuda, "set_stream", lambda stream: choose(stream.device.index))
    monkeypatch.setattr(torch.cuda, "_exchange_device", choose)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", lambda index: choose(index, False))
    monkeypatch.setattr(torch._utils, "_get_current_device_index", lambda: current[0])
    with Cuda(torch.device("cuda:3")).side_stream():
        assert current == [3]
    assert (current, contexts) == ([0], {3})


@pytest.mark.parametrize(("current", "chosen"), [(0, []), (3, [3])])
def test_the_pinning_thread_never_chooses_the_first_gpu(monkeypatch, current, chosen):
    seen = []
    monkeypatch.setattr(pinning, "pin_memory", lambda batch: batch)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: current)
    monkeypatch.setattr(torch.accelerator, "set_device_index", seen.append)
    with contextlib.closing(pinning.PinningThread()) as thread:
        assert thread.start(7).result() == 7
    assert seen == chosen


@pytest.mark.slow
def test_a_loader_is_closed_with_the_owner_of_its_on_device(gpu):
    class Trainer:
        def augment(self, batch, generator):
            return batch

    trainer = Trainer()
    trainer.loader = on_gpu(rows(20), on_device=trainer.augment)
    next(iter(trainer.loader))
    assert gpu.pinned
    del trainer
    gc.collect()
    assert not gpu.pinned


@pytest.mark.slow
def test_a_thread_may_pin_after_the_main_thread_has_ended():
    script = """
import threading, torch
from feedline.client.device.cuda import Cuda
from feedline.torch.batches import PinningThread
torch.accelerator.current_device_index = lambda: 0
Cuda._register = lambda self, address, size: f"{size} at {address}"
def train():
    threading.main_thread().join()
    print(PinningThread().start("batch").result(), Cuda.__new__(Cuda).register(1, 2))
threading.Thread(target=train).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script]) == b"batch 2 at 1\n"


@pytest.mark.slow
def test_jax_is_not_started_before_workers_are_forked():
    script = """
import warnings, feedline as fl
pipe = fl.source(range(4)).batch(2).collate()
with warnings.catch_warnings(record=True) as seen:
    with fl.Loader(pipe, workers=1, output="jax", start_method="fork") as loader:
        print(len(list(loader)), [str(each.message) for each in seen if "JAX" in str(each.message)])
"""
    assert subprocess.check_output([sys.executable, "-c", script]) == b"2 []\n"


class Counting(torch.utils.data.IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(range(worker.id, 40, worker.num_workers))


@pytest.mark.parametrize("dataset", [range(40), Counting()], ids=["map-style", "iterable"])
def test_the_drop_in_pins_ahead_in_another_thread(dataset, monkeypatch):
    pinned_by = {}

    def pin_memory(number):
        pinned_by[number] = threading.current_thread()
        if number == 30:
            raise MemoryError
        return -number

    monkeypatch.setattr("feedline.torch.iterator.can_pin", lambda: True)
    monkeypatch.setattr(pinning, "pin_memory", pin_memory)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    seen, was_ahead = [], False
    loader = DataLoader(dataset, None, num_workers=1, pin_memory=True)
    batches = iter(loader)
    with pytest.raises(MemoryError):
        for number in batches:
            seen.append(-number)
            time.sleep(0 if was_ahead else 0.05)
            was_ahead |= len(pinned_by) > len(seen)
    assert seen == list(range(30))
    assert was_ahead
    resumed = DataLoader(dataset, None, num_workers=1)
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == [-number for number in batches] == list(range(31, 40))
    (thread,) = set(pinned_by.values())
    thread.join(10)
    assert not thread.is_alive()
