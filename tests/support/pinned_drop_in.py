"""The drop-in loaders whose states and batches are in `stored/`. Add cases, but change none."""

import random

import numpy as np
import torch
from torch.utils import data

from feedline.torch import DataLoader


class Augmented(data.Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, n):
        return n, random.getrandbits(20), np.random.randint(10**6), torch.randint(10**6, ())


class Shares(data.IterableDataset):
    """Each worker has another number of samples."""

    def __init__(self, draws=False):
        self.draws = draws

    def __iter__(self):
        worker = data.get_worker_info()
        number = worker.id if worker else 0
        for n in range(100 * number, 100 * number + 22 - 9 * number):
            yield (n, torch.randint(10**6, ())) if self.draws else n


class DropIn:
    """Does what a training script would: it seeds the generators and sets the sampler's epoch."""

    info, errors = None, ()

    def __init__(self, loader):
        self.state_dict, self.load_state_dict = loader.state_dict, loader.load_state_dict
        self._loader = loader

    def before_epoch(self, epoch):
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(epoch)
        if hasattr(self._loader.sampler, "set_epoch"):
            self._loader.sampler.set_epoch(epoch)

    def __iter__(self):
        return iter(self._loader)

    def close(self):
        # The last references to the loader, whose end stops its workers.
        vars(self).clear()


def own_generator():
    return torch.Generator().manual_seed(7)


def distributed():
    return data.DistributedSampler(range(50), num_replicas=2, rank=1, seed=3)


def weighted():
    return data.WeightedRandomSampler(range(1, 31), 26)


def datapipe():
    numbers = data.datapipes.iter.IterableWrapper(range(30))
    return numbers.shuffle(buffer_size=6).sharding_filter()


MAP_STYLE = {
    "in order": lambda **options: DataLoader(range(30), 4, drop_last=True, **options),
    "shuffled": lambda **options: DataLoader(Augmented(), 4, shuffle=True, **options),
    "no batch": lambda **options: DataLoader(range(9), None, shuffle=True, **options),
    "generator": lambda **options: DataLoader(
        Augmented(), 4, shuffle=True, generator=own_generator(), **options
    ),
    "distributed": lambda **options: DataLoader(range(50), 4, sampler=distributed(), **options),
    "batch sampler": lambda **options: DataLoader(
        Augmented(), batch_sampler=data.BatchSampler(weighted(), 4, False), **options
    ),
}
ITERABLE = {
    "iterable": lambda **options: DataLoader(Shares(), 4, **options),
    "datapipe": lambda **options: DataLoader(datapipe(), 4, **options),
}
WITH_WORKERS_ONLY = {
    "iterable, draws": lambda **options: DataLoader(Shares(draws=True), 4, **options),
    "persistent": lambda **options: MAP_STYLE["shuffled"](persistent_workers=True, **options),
    "iterable, persistent": lambda **options: DataLoader(
        Shares(), 4, persistent_workers=True, **options
    ),
}
LOADERS = MAP_STYLE | ITERABLE | WITH_WORKERS_ONLY


def loader_of(name, num_workers):
    return DropIn(LOADERS[name](num_workers=num_workers))
