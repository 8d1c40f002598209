"""Each library's loader over a user's data set, so that a workload need only name the data set."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

import feedline as fl
import feedline.torch
from benchmarks.workload import WORKERS, Contender, OpenLoader, Setup, Workload

FEEDLINE = f"Feedline, {WORKERS} workers"


def feedline_loader(pipe: Any, batch_size: int) -> OpenLoader:
    return fl.Loader(pipe.batch(batch_size).collate(), workers=WORKERS, seed=0)


def torch_loader(dataset: Any, workers: int, kind: Any = DataLoader, **options: Any) -> OpenLoader:
    if workers:
        # Forked workers share the data set's memory. The default would follow this process's own
        # start method, and copy it.
        options |= {"persistent_workers": True, "multiprocessing_context": "fork"}
    return nullcontext(kind(dataset, num_workers=workers, **options))


def dataset_workload(
    name: str,
    description: str,
    make_dataset: Callable[[Setup], Any],
    batch_size: int,
    target: float,
) -> Workload:
    """A workload that gives every loader the same data set to shuffle, batch and collate."""
    ours = partial(_open_feedline, make_dataset, batch_size)
    torch = partial(_open_torch, make_dataset, batch_size)
    return Workload(
        name,
        description,
        feedline=Contender(FEEDLINE, ours),
        peers=(Contender(f"torch, {WORKERS} workers", torch, target),),
    )


def drop_in_workload(
    name: str, make_dataset: Callable[[Setup], Any], batch_size: int, target: float, **options: Any
) -> Workload:
    """The same data set and arguments, with only the import changed."""
    ours = partial(_open_torch, make_dataset, batch_size, kind=feedline.torch.DataLoader)
    theirs = partial(_open_torch, make_dataset, batch_size)
    return Workload(
        f"drop-in-{name}",
        f"{name} through feedline.torch.DataLoader",
        feedline=Contender(FEEDLINE, ours),
        peers=(Contender(f"torch, {WORKERS} workers", theirs, target),),
        **options,
    )


def _open_feedline(
    make_dataset: Callable[[Setup], Any], batch_size: int, setup: Setup
) -> OpenLoader:
    pipe = fl.source(make_dataset(setup))
    return feedline_loader(pipe.shuffle() if setup.shuffle else pipe, batch_size)


def _open_torch(
    make_dataset: Callable[[Setup], Any], batch_size: int, setup: Setup, kind: Any = DataLoader
) -> OpenLoader:
    return torch_loader(
        make_dataset(setup), WORKERS, kind, batch_size=batch_size, shuffle=setup.shuffle
    )
