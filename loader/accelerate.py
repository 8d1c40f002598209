"""Accelerate, whose own `prepare` would replace a Feedline DataLoader with torch's."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from accelerate import data_loader, utils

from feedline.client import outputs
from feedline.client.loader import Loader
from feedline.client.records import BatchInfo
from feedline.errors import ArgumentError
from feedline.torch import DataLoader, sampling

__all__ = ["prepare"]

_END = object()
_WORKER_OPTIONS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
    "in_order",
)


def prepare(accelerator: Any, loader: "Loader | DataLoader[Any]") -> "Prepared":
    """Use this on a loader in place of `accelerator.prepare`. `save_state` then covers it."""
    prepared = adapted(accelerator, loader)
    accelerator.register_for_checkpointing(prepared)
    return prepared


def adapted(accelerator: Any, loader: Any) -> "Prepared":
    """`loader` may also be torch's, or one that Accelerate has prepared."""
    if isinstance(loader, Loader):
        loader._fill_ranks_in_turn(accelerator.even_batches)
        return Prepared(accelerator, loader, -1)
    if isinstance(loader, data_loader.DataLoaderDispatcher):
        loader = loader.base_dataloader
    service = {name: getattr(loader, name, None) for name in ("address", "key")}
    if not isinstance(loader, torch.utils.data.DataLoader):
        raise ArgumentError(f"prepare needs a Loader or a DataLoader, not {type(loader).__name__}.")
    if not isinstance(loader, data_loader.DataLoaderShard):
        loader = data_loader.prepare_data_loader(
            loader,
            num_processes=accelerator.num_processes,
            process_index=accelerator.process_index,
            split_batches=accelerator.split_batches,
            even_batches=accelerator.even_batches,
            use_seedable_sampler=accelerator.use_seedable_sampler,
            data_seed=accelerator.dataloader_config.data_seed,
            dispatch_batches=False,
        )
    loader.begin()  # which works out the remainder
    loader.end()
    return Prepared(accelerator, _as_drop_in(loader, service), loader.remainder)


def _as_drop_in(shard: Any, service: dict[str, Any]) -> "DataLoader[Any]":
    plain = shard.base_dataloader
    options = service | {name: getattr(plain, name) for name in _WORKER_OPTIONS}
    if isinstance(plain.dataset, torch.utils.data.IterableDataset):
        options |= {"batch_size": plain.batch_size, "drop_last": plain.drop_last}
    elif plain.batch_sampler is None:
        options |= {"batch_size": None, "sampler": plain.sampler}
    else:
        options |= {"batch_sampler": plain.batch_sampler}
    loader: DataLoader[Any] = DataLoader(plain.dataset, **options)
    # Only rank 0's state is saved, so all ranks start from its seeds.
    seed, generators = utils.broadcast_object_list(
        [torch.initial_seed(), sampling.own_state(loader)]
    )
    sampling.set_own_state(loader, generators)
    loader._draws = [seed, -1, 0]
    return loader


class Prepared(data_loader.DataLoaderStateMixin):  # type: ignore[misc]
    """Reads one batch ahead, since Accelerate must know of the last one while it is in use."""

    def __init__(self, accelerator: Any, loader: "Loader | DataLoader[Any]", rest: int) -> None:
        self.loader = loader
        self.dataset = getattr(loader, "dataset", None)
        self.info: BatchInfo | None = None
        self.gradient_state = accelerator.gradient_state
        self._accelerator = accelerator
        self._rest = rest
        self._to_tensors = outputs.converter("torch", None) if isinstance(loader, Loader) else None
        self._epoch = 0
        self._is_reading = False

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self._epoch += self._is_reading  # the last epoch was left unfinished
        if not isinstance(self.loader, Loader):
            sampling.set_sampler_epoch(self.loader, self._epoch)
            if hasattr(self.dataset, "set_epoch"):
                self.loader.dataset.set_epoch(self._epoch)
        self.begin()
        self.remainder, self._is_reading = self._rest, True
        try:
            batches = iter(self.loader)
            batch = next(batches, _END)
            while batch is not _END:
                self.info = getattr(self.loader, "info", None)
                following = next(batches, _END)
                if following is _END:
                    self._note_end()
                yield self._on_device(batch)
                batch = following
            self._epoch, self._is_reading = self._epoch + 1, False
        finally:
            self.end()

    @property
    def _is_on_last_batch(self) -> bool:
        return self._is_reading and bool(self.end_of_dataloader)

    def _next_epoch(self) -> None:
        self.loader._end_epoch()
        self._epoch += 1

    def _note_end(self) -> None:
        self.end_of_dataloader = True
        if self.info and self._accelerator.even_batches:
            rows = len(self.info.index) - self.info.padding
            own = torch.tensor(rows, device=self._accelerator.device)
            self.remainder = int(self._accelerator.reduce(own, "sum"))

    def _on_device(self, batch: Any) -> Any:
        accelerator, batch = self._accelerator, (self._to_tensors or (lambda same: same))(batch)
        if not accelerator.device_placement:
            return batch
        return utils.send_to_device(batch, accelerator.device, accelerator.non_blocking)

    def state_dict(self) -> dict[str, Any]:
        state = self.loader._state_before_fetch() if self._is_reading else self.loader.state_dict()
        return {"epoch": self._epoch, "loader": state}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state_dict["loader"])
        self._epoch, self._is_reading = state_dict["epoch"], False
