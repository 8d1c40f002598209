"""One epoch of the drop-in DataLoader. It draws from torch's generators just when torch would."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch._utils import ExceptionWrapper
from torch.utils import data
from torch.utils.data._utils.pin_memory import pin_memory

from feedline.errors import FeedlineWarning, SampleError, StateError
from feedline.graph.global_rngs import global_state, set_global_state
from feedline.graph.random_keys import name_key
from feedline.launchers import running_distributed
from feedline.progress import progress_bar
from feedline.protocol.errors import scrub
from feedline.torch import samplers
from feedline.torch.batches import (
    END,
    Batches,
    FromWorkers,
    IndexedBatches,
    PinningThread,
    ReplicaBatches,
    can_pin,
)
from feedline.torch.job import Crash, Replica
from feedline.torch.state import (
    AtFirstBatch,
    AtIter,
    DrawKey,
    EpochRecord,
    GeneratorStates,
    LoaderState,
)
from feedline.torch.workers import Workers

# Once they have begun, these take nothing from the global generators or from the user's objects.
# Lists and `SubsetRandomSampler` read their indices as they go, and those may change meanwhile.
_SELF_CONTAINED = {
    data.BatchSampler,
    data.DistributedSampler,
    data.RandomSampler,
    data.SequentialSampler,
    data.WeightedRandomSampler,
    range,
}


class EpochIterator:
    """The batches of one epoch: a new one, or the rest of the one in a loaded state."""

    def __init__(
        self, loader: data.DataLoader, state: LoaderState, workers_for: Callable[[int], Workers]
    ) -> None:
        self._loader = loader
        self._state = state
        self._workers_for = workers_for
        self._is_finished = False
        self._is_iterable = isinstance(loader.dataset, data.IterableDataset)
        # Set by torch's `len(loader)`, for an iterable data set.
        self._promised: int | None = loader._IterableDataset_len_called
        self._workers: Workers | None = None
        self._batches: Batches | None = None
        self._pins = loader.pin_memory and can_pin()
        self._pinning: PinningThread | None = None
        if loader.pin_memory and not self._pins:
            message = "pin_memory has no effect without an accelerator, or on MPS."
            warnings.warn(message, FeedlineWarning, stacklevel=3)
        state.latest = None
        self._origin = state.loaded or self._record_iter()
        # Frameworks call `set_epoch` after `iter`, so such a sampler waits for the first batch.
        if not state.loaded and loader.num_workers and samplers.sampler_epoch(loader) is None:
            self._begin()

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        loader, promised = self._loader, self._loader._IterableDataset_len_called
        try:
            return len(loader)
        finally:  # `list(iterator)` asks too, which in torch doesn't arm the warning
            loader._IterableDataset_len_called = promised

    def __next__(self) -> Any:
        try:
            if not torch.autograd._profiler_enabled():
                return self._next()
            # Tools that read profiles know the wait for data by the start of this name.
            with torch.profiler.record_function("enumerate(DataLoader)#EpochIterator.__next__"):
                return self._next()
        except Exception as error:
            scrub(error)
            raise

    def _next(self) -> Any:
        if self._is_finished:
            raise StopIteration
        is_resuming = not self._batches and not isinstance(self._origin, AtIter)
        batches = self._batches or self._begin()
        self._record.position_before = self._record.position
        try:
            batch = _first_after_resume(batches) if is_resuming else batches.next()
        except TimeoutError:
            timeout = self._loader.timeout
            if timeout:
                raise RuntimeError(f"DataLoader timed out after {timeout} seconds") from None
            raise
        finally:
            self._record.position = batches.position()
        if batch is END:
            self._record.position = None
            self.close()
            raise StopIteration
        if self._pinning:
            batch = batch.result()
        if isinstance(batch, ExceptionWrapper):
            batch.reraise()
        if isinstance(batch, Crash):
            raise WorkerCrashError(
                f"The data set failed on sample {batch.index}: {batch.reason}. Read that sample "
                f"with num_workers=0 to see why.\n{batch.stack}".rstrip(),
                batch.index,
                type(self._loader.dataset).__name__,
            )
        if self._promised is not None and batches.done > self._promised:
            self._warn_of_length(batches.done)
        # Without workers a batch is made on demand, so there is nothing to overlap.
        return pin_memory(batch) if self._pins and not self._pinning else batch

    def close(self) -> None:
        self._is_finished = True
        if self._batches:
            self._batches.close()
        if self._pinning:
            self._pinning.close()
        if self._workers and not self._loader.persistent_workers:
            self._workers.close()

    def _warn_of_length(self, count: int) -> None:
        # It begins as torch's does, so that filters for that one apply.
        message = (
            f"Length of IterableDataset {type(self._loader.dataset).__name__} is "
            f"{self._promised}, but it has given {count} batches. Correct its __len__"
        )
        if self._loader.num_workers:
            message += (
                ", or, if samples repeat, let each worker yield only its share, which "
                "torch.utils.data.get_worker_info() tells"
            )
        warnings.warn(f"{message}.", FeedlineWarning, stacklevel=4)

    def _record_iter(self) -> AtIter:
        loader, persistent_seed = self._loader, self._state.persistent_seed
        generators = GeneratorStates.record(loader)
        starts_workers = persistent_seed is None
        base_seed = self._draw_for_new_workers() if persistent_seed is None else persistent_seed
        if loader.num_workers:
            self._draw_for_reset(starts_workers)
        return AtIter(generators, starts_workers, loader.num_workers, base_seed)

    def _replay_iter(self, at_iter: AtIter) -> None:
        at_iter.generators.restore(self._loader)
        if at_iter.starts_workers:
            self._draw_for_new_workers()
        if at_iter.workers:
            self._draw_for_reset(at_iter.starts_workers)

    def _draw_for_new_workers(self) -> int:
        """The draws of torch's iterator when it is made. Returns the workers' base seed."""
        self._shared_seed = self._draw_shared_seed()
        self._indices = iter(self._loader._index_sampler)
        return self._draw_seed()

    def _draw_for_reset(self, starts_workers: bool) -> None:
        """The draws that torch's iterator adds for each epoch if it has workers."""
        self._indices, seed = iter(self._loader._index_sampler), self._draw_shared_seed()
        if not starts_workers:  # new workers have the earlier seed already
            self._shared_seed = seed

    def _draw_seed(self) -> int:
        """A draw like those that torch makes for each iterator, which later draws depend on."""
        seed = torch.empty((), dtype=torch.int64).random_(generator=self._loader.generator)
        return int(seed.item())

    def _draw_shared_seed(self) -> int:
        if not isinstance(self._loader.dataset, data.IterDataPipe):
            return 0
        seed = [self._draw_seed()]
        if running_distributed():
            torch.distributed.broadcast_object_list(seed)
        return seed[0]

    def _begin(self) -> Batches:
        origin = self._origin
        if isinstance(origin, AtIter):
            batches = self._begin_new(origin)
        # 0 is also what a sampler has that was never told its epoch.
        elif samplers.sampler_epoch(self._loader) in (None, 0, origin.at_first_batch.sampler_epoch):
            kept = global_state()
            try:
                batches = self._resume(origin)
            finally:
                set_global_state(kept)
        else:  # the caller has chosen another epoch than the loaded one
            batches = self._begin_new(self._record_iter())
        self._batches, self._state.latest = batches, self._record
        return batches

    def _begin_new(self, at_iter: AtIter) -> Batches:
        sampler_epoch = self._follow_sampler_epoch()
        generators = GeneratorStates.record(self._loader)
        last_key = self._state.draw_key or DrawKey(at_iter.base_seed)
        draw_key = last_key.following(sampler_epoch or 0)
        batches, rank = self._open(at_iter, draw_key)
        self._state.draw_key = draw_key
        batches.start()
        at_first_batch = AtFirstBatch(generators, sampler_epoch, draw_key, rank)
        self._record = EpochRecord(at_iter, at_first_batch, batches.position())
        return batches

    def _resume(self, saved: EpochRecord) -> Batches:
        at_iter, at_first_batch, position = saved.at_iter, saved.at_first_batch, saved.position
        assert position
        # Should the resume fail, a state that is saved afterwards still has the loaded position.
        self._state.latest = saved
        samplers.set_sampler_epoch(self._loader, at_first_batch.sampler_epoch)
        self._replay_iter(at_iter)
        sampler_epoch = self._follow_sampler_epoch()
        at_first_batch.generators.restore(self._loader)
        batches, rank = self._open(at_iter, at_first_batch.draw_key)
        # Frameworks load rank 0's state on all ranks, whose indices differ from its.
        if not batches.go_to(position) and at_first_batch.rank == rank:
            raise StateError(
                "The sampler doesn't give the indices that it gave before the state was saved. "
                "Use the same data set length, batch size and sampler, and restore any state "
                "that the sampler keeps itself."
            )
        batches.start()
        at_first_batch = at_first_batch._replace(sampler_epoch=sampler_epoch, rank=rank)
        self._record = EpochRecord(at_iter, at_first_batch, batches.position())
        return batches

    def _follow_sampler_epoch(self) -> int | None:
        """A sampler that has an epoch is opened again, since it may have been set after `iter`."""
        epoch = samplers.sampler_epoch(self._loader)
        if epoch is not None:
            self._indices = iter(self._loader._index_sampler)
        return epoch

    def _open(self, at_iter: AtIter, draw_key: DrawKey) -> tuple[Batches, int]:
        """The epoch's batches, and the rank by which their draws are keyed."""
        self._state.loaded = None  # an epoch has begun, so a loaded state is used up
        self._workers = workers = self._workers_for(at_iter.base_seed)
        self._pinning = PinningThread() if self._pins and workers.session else None
        loader = self._loader
        reader_of = partial(FromWorkers, self._pinning, loader.timeout or None)
        if self._is_iterable:
            replicas = at_iter.workers
            if replicas and not workers.session:
                raise StateError(
                    f"This epoch was shared among {replicas} workers, so it needs at least one."
                )
            is_alone = replicas == loader.num_workers and not loader.address
            first = Replica(0, replicas, at_iter.base_seed, self._shared_seed, is_alone)
            return ReplicaBatches(workers, reader_of, first), workers.rank
        # A sampler that shares a generator with other code must be read just as far ahead as torch
        # would read it, or both would get other numbers.
        is_stock = _SELF_CONTAINED.issuperset(map(type, samplers.samplers_of(loader)))
        may_read_far = is_stock and not samplers.own_state(loader) and loader.prefetch_factor == 2
        ahead = None if may_read_far else (loader.prefetch_factor or 2) * max(loader.num_workers, 1)
        key = name_key(*draw_key, workers.rank)
        return IndexedBatches(workers, reader_of, key, self._indices, ahead), workers.rank


class WorkerCrashError(SampleError, RuntimeError):
    """torch reports a dead worker as a RuntimeError."""


def _first_after_resume(batches: Batches) -> Any:
    """An iterable data set is read again up to the saved position, which may take long."""
    with progress_bar("Resuming the epoch"):
        return batches.next()
