"""The subclass of torch's DataLoader."""

import copy
import os
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch

from feedline import arguments
from feedline.client.control import Control
from feedline.client.lightning import hooks
from feedline.torch.iterator import EpochIterator
from feedline.torch.state import DrawKey, LoaderState
from feedline.torch.workers import Workers

T = TypeVar("T", covariant=True)


class DataLoader(torch.utils.data.DataLoader[T]):  # type: ignore[misc]
    """torch's `DataLoader`, with exact resumes and with workers that are replaced when they die.

    It is a subclass of torch's, and takes all its arguments. Under the same torch seed it gives
    torch's batches in torch's order. Like torch's, it never divides the data among ranks by itself.

    Args:
        address: A running service, whose workers are then used. It is sent the data set for each
            epoch, unless `persistent_workers` is set.
        key: The file with that service's key, for a TCP address.

    Examples:
        >>> from feedline.torch import DataLoader
        >>> loader = DataLoader(range(6), batch_size=2)
        >>> next(iter(loader))
        tensor([0, 1])
        >>> resumed = DataLoader(range(6), batch_size=2)
        >>> resumed.load_state_dict(loader.state_dict())
        >>> list(resumed)
        [tensor([2, 3]), tensor([4, 5])]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Any = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Any = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        address: str | None = None,
        key: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        called = {"collate_fn": collate_fn, "worker_init_fn": worker_init_fn}
        called["the data set's __getitem__"] = getattr(type(dataset), "__getitem__", None)
        for name, function in called.items():
            arguments.refuse_async(f"DataLoader: {name}", function)
        self.address = address
        self.key = key
        self._loader_state = LoaderState()
        self._kept_workers: Workers | None = None
        self._data_rank: int | None = None
        # Not `_iterator`, which is torch's, and which Lightning sets to None.
        self._last_iterator: weakref.ref[EpochIterator] | None = None
        hooks.attach()

    def __len__(self) -> int:
        hooks.attach()  # it may have been imported since, or this may be a new process
        return int(super().__len__())

    def __iter__(self) -> EpochIterator:
        if self.persistent_workers:
            self._end_iterator()
        iterator = EpochIterator(self, self._loader_state, self._workers_for_epoch)
        self._last_iterator = weakref.ref(iterator)
        return iterator

    def __getstate__(self) -> dict[str, Any]:
        unshared = {"_kept_workers": None, "_last_iterator": None}
        return vars(self) | unshared | {"_loader_state": replace(self._loader_state)}

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed out, as JSON data.

        It also holds the generators' states from which this epoch's order was drawn. If later
        epochs are shuffled by torch's global generator, save and restore that too.
        """
        return self._loader_state.save(self)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iterator go on from a saved position, on any number of workers.

        A map-style data set reads nothing again. Rank 0's state loads on other ranks if all were
        seeded alike. Otherwise let each rank save its own.

        Notes:
            An iterable data set is read again up to its position, as one copy for each worker that
            the saving loader had. If that had workers, this loader needs at least one.

            With persistent workers, an iterable data set may keep state between epochs, or draw
            from the global generators. After a resume or a worker's death, it then gives the same
            batches only in its first epoch.
        """
        self._loader_state.load(self, state_dict)
        self._end_iterator()

    def _control(self) -> "DropInControl":
        return DropInControl(self)

    def _workers_for_epoch(self, base_seed: int) -> Workers:
        workers = self._kept_workers or Workers(self, base_seed, self._data_rank)
        if self.persistent_workers:
            self._kept_workers, self._loader_state.persistent_seed = workers, base_seed
        return workers

    def _end_iterator(self) -> None:
        if self._last_iterator and (iterator := self._last_iterator()) is not None:
            iterator.close()
        elif self._kept_workers:
            self._kept_workers.cancel_work()


class DropInControl(Control):
    """What an adapter may ask of a `feedline.torch.DataLoader`."""

    has_state_by_rank = True
    has_fixed_shards = False

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader

    def bookmark(self, before_fetch: bool) -> Callable[[], dict[str, Any]]:
        state = copy.copy(self._loader._loader_state)
        state.latest = copy.copy(state.latest)
        return lambda: state.save(self._loader, before_fetch)

    def set_data_ranks(self, rank: int, world_size: int) -> None:
        self._loader._data_rank = rank

    def end_epoch(self) -> None:
        self._loader._loader_state.loaded = None

    def go_to_epoch(self, epoch: int) -> None:
        self.end_epoch()
        # Where no sampler has an epoch, the draws are keyed by the number of epochs begun.
        key = self._loader._loader_state.draw_key or DrawKey(torch.initial_seed())
        self._loader._loader_state.draw_key = DrawKey(key.seed, sampler_epoch=0, repeats=epoch - 1)

    def seed_draws(self, seed: int) -> None:
        """Key the data set's random draws by `seed`, instead of one from torch's generator."""
        self._loader._loader_state.draw_key = DrawKey(seed)
