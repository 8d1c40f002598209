"""Accelerate, whose own `prepare` would replace a Feedline DataLoader with torch's."""

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch
from accelerate import data_loader, utils

from feedline import arguments
from feedline.client.control import Control, PipeControl, control_of
from feedline.client.device import arrays
from feedline.client.loader import Loader
from feedline.client.stats import BatchInfo
from feedline.errors import ArgumentError
from feedline.launchers import running_distributed
from feedline.state.checkpoint import merge_states
from feedline.torch import DataLoader
from feedline.torch.samplers import own_state, set_own_state, set_sampler_epoch

__all__ = ["prepare"]

_END = object()
# Accelerate's `remainder` counts the real samples in the last step, and is this while unknown.
_NO_REMAINDER = -1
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
    """Prepare a `Loader` or a `DataLoader` for Accelerate, in place of `accelerator.prepare`.

    Batches then go to the accelerator's device, and `gather_for_metrics` and the last gradient sync
    work. `save_state` and `load_state` cover the position, so leave out `skip_first_batches`,
    which raises.

    Give a `Loader` `output="torch"` and `device=accelerator.device`, so that its copies overlap
    with training and `on_device` runs on the GPU.

    | Member of the result | Meaning |
    |---|---|
    | `set_epoch(n)` | Chooses the next epoch. Choosing a loaded state's epoch keeps its position. |
    | `batch_size`, `total_batch_size` | The batch size of this rank, and of all ranks together. |
    | `info` | Describes the batch that the loop is on, although one more has been read. |
    | `sampler`, `dataset` and others | The wrapped loader's. |

    Examples:
        >>> from accelerate import Accelerator
        >>> from feedline.accelerate import prepare
        >>> loader = fl.Loader(fl.source(range(4)).batch(2).collate(), workers=0, output="torch")
        >>> [batch.tolist() for batch in prepare(Accelerator(), loader)]
        [[0, 1], [2, 3]]

    Notes:
        With `even_batches`, Accelerate's default, a `Loader` fills each rank's last batch, and
        `info.padding` counts the filler. A `DataLoader` is sharded as Accelerate shards torch's,
        but never dispatched from rank 0.
    """
    prepared = adapted(accelerator, loader)
    accelerator.register_for_checkpointing(prepared)
    return prepared


def adapted(accelerator: Any, loader: Any) -> "Prepared":
    """`loader` may also be torch's, or one that Accelerate has prepared."""
    if isinstance(loader, Loader):
        control_of(loader).set_short_step("fill" if accelerator.even_batches else "spread")
        return Prepared(accelerator, loader, _NO_REMAINDER)
    if isinstance(loader, data_loader.DataLoaderDispatcher):
        loader = loader.base_dataloader
    service = {name: getattr(loader, name, None) for name in ("address", "key")}
    if not isinstance(loader, torch.utils.data.DataLoader):
        raise ArgumentError(f"prepare needs a Loader or a DataLoader, not {type(loader).__name__}.")
    if not isinstance(loader, data_loader.DataLoaderShard):
        loader = _sharded(
            accelerator,
            loader,
            split_batches=accelerator.split_batches,
            even_batches=accelerator.even_batches,
            use_seedable_sampler=accelerator.use_seedable_sampler,
            data_seed=accelerator.dataloader_config.data_seed,
        )
    loader.begin()  # which works out the remainder
    loader.end()
    return Prepared(accelerator, _as_drop_in(loader, service), loader.remainder)


def _sharded(accelerator: Any, loader: Any, **options: Any) -> Any:
    """This process's part of torch's `loader`, which tensor- and context-parallel peers share."""
    mesh = getattr(accelerator, "torch_device_mesh", None)
    if accelerator.distributed_type == utils.DistributedType.DEEPSPEED:
        mesh = getattr(accelerator.state, "ds_device_mesh", mesh)
    return data_loader.prepare_data_loader(
        loader,
        num_processes=accelerator.num_processes,
        process_index=accelerator.process_index,
        dispatch_batches=False,
        **options,
        **({"torch_device_mesh": mesh} if mesh else {}),
    )


def data_ranks(accelerator: Any) -> tuple[int, int]:
    """This process's place among those that get different batches, and how many they are."""
    # Accelerate has no function for this, so it is read off a loader that it has sharded.
    batches = _sharded(accelerator, torch.utils.data.DataLoader(range(1))).batch_sampler
    return getattr(batches, "process_index", 0), getattr(batches, "num_processes", 1)


def _as_drop_in(shard: Any, service: dict[str, Any]) -> DataLoader[Any]:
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
    seed, generators = utils.broadcast_object_list([torch.initial_seed(), own_state(loader)])
    set_own_state(loader, generators)
    control_of(loader).seed_draws(seed)
    return loader


class Prepared(data_loader.DataLoaderStateMixin):  # type: ignore[misc]
    """A Feedline loader with the interface of one that Accelerate has prepared.

    It reads one batch ahead, since Accelerate must know of the last one while it is in use. An
    endless pipe has none, and the next loop over it would miss that batch.
    """

    _is_accelerate_prepared = True
    get_sampler = data_loader.DataLoaderShard.get_sampler
    total_dataset_length = data_loader.DataLoaderShard.total_dataset_length

    def __init__(self, accelerator: Any, loader: Loader | DataLoader[Any], remainder: int) -> None:
        self.loader = loader
        self.dataset = getattr(loader, "dataset", None)
        self.info: BatchInfo | None = None
        self.gradient_state = accelerator.gradient_state
        self._accelerator = accelerator
        self._remainder = remainder
        self._control: Control = control_of(loader)
        self._pipe_control = self._control if isinstance(self._control, PipeControl) else None
        rank, self._data_ranks = data_ranks(accelerator)
        has_no_group = self._data_ranks > 1 and not running_distributed()  # as on XLA
        if self._data_ranks != accelerator.num_processes or has_no_group:
            self._control.set_data_ranks(rank, self._data_ranks)
        # The processes that get each batch.
        self.peers: int = accelerator.num_processes // self._data_ranks
        self.is_endless = bool(self._pipe_control and self._pipe_control.is_endless)
        self._epoch = 0
        # Whether an epoch is being read, one batch ahead.
        self._is_reading = False
        # What `set_epoch` was given while an epoch was being read.
        self._chosen: int | None = None
        # For a trainer that has lost count of the epochs in a resume.
        self.ignores_set_epoch = False

    def __getattr__(self, name: str) -> Any:
        if name == "loader" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    @property
    def multiprocessing_context(self) -> NoReturn:
        # `skip_first_batches` has no hook. It reads this to build a torch DataLoader, which would
        # leave the batches on the CPU and a loaded position unused until the following epoch.
        raise ArgumentError(
            "A prepared Feedline loader can't be rebuilt as torch's, as skip_first_batches does. "
            "Leave that call out: accelerator.load_state has restored the position."
        )

    @property
    def device(self) -> Any:
        return self._accelerator.device if self._accelerator.device_placement else None

    @property
    def batch_size(self) -> int | None:
        """This rank's, or None if the batch sampler doesn't tell."""
        batches: Any = self.loader.batch_sampler
        batches = self.loader.sampler if batches is None else batches
        size: int | None = getattr(batches, "batch_size", None)
        if size and getattr(batches, "split_batches", False):
            size //= batches.num_processes
        return size

    @property
    def total_batch_size(self) -> int | None:
        """That of all ranks together."""
        control = self._pipe_control
        ranks: int = control.world_size if control else self._data_ranks
        return self.batch_size and self.batch_size * ranks

    @property
    def iteration(self) -> int:
        """Accelerate's name for the epoch."""
        return self._epoch

    @iteration.setter
    def iteration(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next epoch. Choosing the one that a loaded state is in keeps its position."""
        epoch = arguments.integer("set_epoch: epoch", epoch)
        if self.ignores_set_epoch:
            return
        if isinstance(self.loader, Loader):
            self.loader.set_epoch(epoch)
        if self._is_reading:
            self._chosen = epoch
        else:
            self._go_to_epoch(epoch)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if self._is_reading:  # the last epoch was left unfinished
            self._end_epoch()
        if not isinstance(self.loader, Loader):
            set_sampler_epoch(self.loader, self._epoch)
            if hasattr(self.dataset, "set_epoch"):
                self.loader.dataset.set_epoch(self._epoch)
        self.begin()
        self.remainder, self._is_reading = self._remainder, not self.is_endless
        with_info = self._pipe_control and self._pipe_control.with_info
        try:
            batches = iter(self.loader)
            batch: Any = next(batches, _END)
            while batch is not _END:
                self.info = getattr(self.loader, "info", None)
                following = None if self.is_endless else next(batches, _END)
                if following is _END:
                    self._note_end()
                if with_info:
                    yield self._on_device(batch[0]), batch[1]
                else:
                    yield self._on_device(batch)
                batch = next(batches, _END) if self.is_endless else following
            self._end_epoch()
        finally:
            self.end()

    @property
    def is_on_last_batch(self) -> bool:
        return self._is_reading and bool(self.end_of_dataloader)

    def _end_epoch(self) -> None:
        chosen, self._chosen = self._chosen, None
        self._epoch, self._is_reading = self._epoch + 1, False
        if chosen is not None:
            self._go_to_epoch(chosen)

    def _go_to_epoch(self, epoch: int) -> None:
        # A Loader has been told by `set_epoch`.
        if epoch != self._epoch and not isinstance(self.loader, Loader):
            self._control.go_to_epoch(epoch)
        self._epoch = epoch

    def skip_rest_of_loaded_epoch(self) -> None:
        """For a state that was saved during an epoch's last batch, if that still is the last."""
        if self._pipe_control and self._pipe_control.is_at_raised_take:
            return
        self._control.end_epoch()
        self._epoch += 1

    def _note_end(self) -> None:
        self.end_of_dataloader = True
        if self.info and self._accelerator.even_batches:
            own = [[len(self.info.index), self.info.padding]]
            ranks = self._accelerator.gather(torch.tensor(own, device=self._accelerator.device))
            ranks = ranks[:: self.peers]
            # It is cut after the last real row, since a replacement may come before that.
            ends = ranks[:, 0].cumsum(0) - ranks[:, 1]
            self.remainder = max(ends[ranks[:, 0] > ranks[:, 1]].tolist(), default=0)

    def _on_device(self, batch: Any) -> Any:
        accelerator = self._accelerator
        batch = arrays.as_tensors(batch) if isinstance(self.loader, Loader) else batch
        if not accelerator.device_placement:
            return batch
        return utils.send_to_device(batch, accelerator.device, accelerator.non_blocking)

    def state_dict(self) -> dict[str, Any]:
        """With fixed shards every rank must call it, since only one rank's result is saved."""
        state = self.own_state()
        if self._control.has_fixed_shards:
            state["loader"] = merge_states(utils.gather_object([state["loader"]]))
        return state

    def own_state(self) -> dict[str, Any]:
        state = self._control.bookmark(before_fetch=self._is_reading)()
        return {"epoch": self._epoch, "loader": state}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state_dict["loader"])
        self._epoch, self._is_reading, self._chosen = state_dict["epoch"], False, None
