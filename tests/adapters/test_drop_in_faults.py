"""Faults that only the drop-in DataLoader can meet."""

import os
import random

import pytest
import torch
from real_processes import descendants
from torch.utils import data

import feedline as fl
from feedline.torch import DataLoader


class Shuffled(data.IterableDataset):
    def __iter__(self):
        yield from random.sample(range(3000), 3000)


def test_an_iterable_that_shuffles_goes_on_unchanged_after_the_coordinator_is_killed():
    def loader(kind):
        return kind(Shuffled(), None, num_workers=1, generator=torch.Generator().manual_seed(0))

    expected, before, seen = list(loader(data.DataLoader)), descendants(), []
    for sample in loader(DataLoader):
        seen.append(sample)
        if len(seen) == 100:
            ours = [p for p in descendants() - before if p.ppid() == os.getpid()]
            (coordinator,) = [process for process in ours if not process.children()]
            coordinator.kill()
    assert seen == expected


def test_a_worker_init_fn_that_ends_its_process_is_an_error():
    with pytest.raises(fl.ServiceError, match=r"died in a row.*status 3"):
        list(DataLoader(range(4), num_workers=1, worker_init_fn=lambda _: os._exit(3)))


class KeepsItsBatches(data.IterableDataset):
    def __iter__(self):
        kept = data.default_collate([torch.full((10_000,), -1.0)] * 2)
        for n in range(1500):
            yield data.default_collate([torch.full((10_000,), float(n))] * 2)
        yield kept


def test_what_a_data_set_collates_and_keeps_lies_in_no_slot():
    firsts = [batch[0, 0].item() for batch in DataLoader(KeepsItsBatches(), None, num_workers=1)]
    assert firsts == [*range(1500), -1]
