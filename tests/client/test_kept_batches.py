"""A batch belongs to whoever holds it: user code in a worker, or a forked child of the trainer."""

import multiprocessing
import os

import numpy as np
import pytest
import torch
from torch.utils import data

import feedline as fl
from feedline.batchify import Stack
from feedline.protocol import payload, slots, tensors
from feedline.protocol.codec import Codec
from feedline.torch import DataLoader

WIDTH, STEPS = 5000, 150


def sample(index):
    return np.full(WIDTH, index // 2, np.float32)


class Indexed(data.Dataset):
    def __len__(self):
        return 2 * STEPS

    def __getitem__(self, index):
        return sample(index)


class Streamed(data.IterableDataset):
    def __iter__(self):
        return map(sample, range(2 * STEPS))


def loader_of(kind, collate):
    if kind == "pipe":
        pipe = fl.source(Indexed()).batch(2).collate(collate)
        return fl.Loader(pipe, workers=1, start_method="fork")
    dataset = Indexed() if kind == "map-style" else Streamed()
    return DataLoader(dataset, 2, num_workers=1, collate_fn=collate)


def values(batch):
    return np.unique(np.asarray(batch)).tolist()


@pytest.fixture(params=["slots", "sockets"])
def transport(request, monkeypatch):
    monkeypatch.setenv("FEEDLINE_SHARED_MEMORY", str(int(request.param == "slots")))


@pytest.mark.parametrize("kind", ["map-style", "iterable", "pipe"])
def test_what_a_collate_function_keeps_stays_as_it_was(kind):
    kept, stack = [], Stack() if kind == "pipe" else data.default_collate

    def collate(rows):
        kept.append(stack(rows))
        firsts = [float(batch[0, 0]) for batch in kept]
        return kept[-1], firsts, len(os.listdir("/proc/self/fd"))

    descriptors = []
    for step, (batch, firsts, count) in enumerate(loader_of(kind, collate)):
        assert values(batch) == [step] and firsts == list(range(step + 1))
        batch[:] = -1
        descriptors.append(count)
    assert len(descriptors) == STEPS and max(descriptors) - min(descriptors) < STEPS / 2


@pytest.mark.parametrize("kind", ["map-style", "iterable"])
def test_changing_what_was_returned_does_not_reach_the_trainer(kind, transport):
    array, tensor = np.zeros(WIDTH), torch.zeros(WIDTH)
    behind, small, listed, last = np.zeros(WIDTH), np.zeros(1), [0], []

    def collate(rows):
        array[:] = tensor[:] = behind[:] = small[:] = listed[0] = step = float(rows[0][0])
        if last:
            last.pop().fill_(-1)
        batch = data.default_collate(rows)
        # Not from the start, since a worker's first task is a single batch.
        last.extend([batch[:1]] * (step > 20))
        return batch, array[1:], tensor[1:], torch.from_numpy(behind), small, listed

    seen = [list(map(values, batch)) for batch in loader_of(kind, collate)]
    assert seen == [[[step]] * 6 for step in range(STEPS)]


@pytest.mark.parametrize("kind", ["map-style", "iterable", "pipe"])
@pytest.mark.slow
def test_code_that_keeps_nothing_goes_on_writing_into_slots(kind):
    def collate(rows):
        batch = np.asarray(Stack()(rows) if kind == "pipe" else data.default_collate(rows))
        with open("/proc/self/maps") as maps:
            spans = [line.split()[0].split("-") for line in maps if " rw-s " in line]
        is_shared = any(int(a, 16) <= batch.ctypes.data < int(b, 16) for a, b in spans)
        return np.ma.array([1]), {"batch": batch, "is shared": is_shared}

    assert [batch["is shared"] for _, batch in loader_of(kind, collate)] == [True] * STEPS


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.ones((2, WIDTH)),
        lambda: np.ones((2, WIDTH)).T,
        lambda: list(np.ones((2, WIDTH))),
        lambda: torch.ones(2, WIDTH).T,
        lambda: tensors.adopted(np.ones(WIDTH)),
    ],
)
@pytest.mark.parametrize("is_kept", [False, True])
def test_a_frame_is_copied_only_if_its_array_was_kept(make, is_kept):
    kept = [make()]
    frames = Codec().encode(kept[0] if is_kept else kept.pop())
    sent = payload.detached(frames, None)
    assert set(map(np.shares_memory, frames[2:], sent[2:])) == {not is_kept}


def test_a_private_copy_is_whole_on_kernels_that_cannot_populate(monkeypatch):
    monkeypatch.setattr(slots, "MADV_POPULATE_WRITE", 9999)
    arena = slots.Arena.create()
    memory = arena.view(3, 100_001)
    memory[:] = 1
    slots.make_private(memory)
    arena.view(3, 100_001)[:] = 2
    assert values(memory) == [1]


@pytest.mark.parametrize("kind", ["map-style", "pipe"])
@pytest.mark.parametrize("is_closed", [False, True])
def test_a_forked_child_has_its_own_batch(kind, is_closed):
    context = multiprocessing.get_context("fork")
    here, there = context.Pipe()

    def look_then_write(early, late):
        there.poll(60)
        there.send(values(early))
        np.asarray(late)[:] = -1

    loader = loader_of(kind, Stack())
    batches = iter(loader)
    held = [next(batches) for _ in range(10)][::9]
    if is_closed:
        (loader if kind == "pipe" else batches).close()
    child = context.Process(target=look_then_write, args=held)
    child.start()
    held.pop(0)[:] = -2
    if not is_closed:
        assert list(map(values, batches)) == [[step] for step in range(10, STEPS)]
    here.send("go")
    assert here.poll(60) and here.recv() == [0]
    child.join()
    assert values(held[0]) == [9]
