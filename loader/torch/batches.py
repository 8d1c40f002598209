"""One epoch's batches in order, by index or by replica, and pinned if `pin_memory` asks for it."""

import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from feedline.graph.random_keys import derive
from feedline.plan.tasks import TaskSpec
from feedline.stream.lane import Lane, LaneOptions
from feedline.torch.job import ITERABLE_STAGE, MAP_STAGE, Replica
from feedline.torch.state import Position
from feedline.torch.workers import Workers
from feedline.workers.job import TaskResources

# What `next` gives after the last batch.
END = object()


def can_pin() -> bool:
    # Unlike `is_available`, counting doesn't start CUDA, which workers may yet be forked before.
    return bool(torch.accelerator.device_count()) and not torch.backends.mps.is_available()


class PinningThread:
    """Copies batches to pinned memory beside the training step, in order.

    Slots aren't pinned instead: only torch's allocator knows when the trainer's copy is done.
    """

    def __init__(self) -> None:
        device = torch.accelerator.current_device_index()
        self._thread = ThreadPoolExecutor(1, "feedline-pin-memory", _prepare, (device,))

    def start(self, batch: Any) -> Future[Any]:
        try:
            return self._thread.submit(pin_memory, batch)
        except RuntimeError:  # the main thread has ended, and another trains on
            (done := Future[Any]()).set_result(pin_memory(batch))
            return done

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


def _prepare(device: int) -> None:
    torch.set_num_threads(1)  # of this thread, whose copies would take the workers' cores
    # A trainer that never chose a device is on 0 too, where choosing it would make a context.
    # Left alone, torch pins through whichever GPU has one.
    if device:
        torch.accelerator.set_device_index(device)


class FromWorkers:
    """Hands out one by one the batches that come through a lane, or with `pinning` their futures.

    The next batch, if it has arrived, is then pinned while the trainer uses this one.
    """

    def __init__(self, pinning: PinningThread | None, timeout: float | None, lane: Lane) -> None:
        self.lane = lane
        self._pinning = pinning
        self._timeout = timeout
        self._ready: deque[Any] = deque()
        self._error: Exception | None = None

    def __next__(self) -> Any:
        error, self._error = self._error, None
        if error:
            raise error
        while not self._ready and self.lane.outstanding:
            self._receive()
        batch = self._ready.popleft() if self._ready else END
        try:
            if self._pinning and not self._ready and self.lane.poll():
                self._receive()
        except Exception as ahead:  # it belongs to the next batch
            self._error = ahead
        return batch

    def _receive(self) -> None:
        batches = self.lane.receive(self._timeout)
        self._ready += map(self._pinning.start, batches) if self._pinning else batches

    def close(self) -> None:
        self._ready.clear()  # they keep shared memory, and its descriptors
        self.lane.close()


def _digested(digest: int, index: Any) -> int:
    """A checksum of the indices so far. Of indices that aren't plain data, it is only a count."""
    plain = index.tolist() if hasattr(index, "tolist") else index
    first = plain[0] if isinstance(plain, list | tuple) and plain else plain
    return zlib.crc32(repr(plain).encode() if isinstance(first, int | str) else b".", digest)


class IndexedBatches:
    """The batches of a map-style data set, whose draws are keyed by `key` and the batch's number.

    It reads the sampler `ahead` batches early, or with None as early as keeps the workers busy.
    """

    def __init__(
        self,
        workers: Workers,
        reader_of: Callable[[Lane], FromWorkers],
        key: int,
        indices: Iterator[Any],
        ahead: int | None,
    ) -> None:
        self.done = self._digest = 0
        self._job, session = workers.job, workers.session
        self._reader = reader_of(session.open_lane(MAP_STAGE, LaneOptions())) if session else None
        self._key = key
        self._indices: Iterator[Any] | None = indices
        self._ahead = ahead
        self._asked: deque[Any] = deque()

    def position(self) -> Position:
        return [self.done, self._digest]

    def go_to(self, position: Position) -> bool:
        """Before `start`, move on to a saved position. False if the indices on the way differ."""
        for index in islice(self._indices or (), position[0]):
            self._count(index)
        if self._indices and not self.done:  # so that it draws its seed now
            self._indices = chain(list(islice(self._indices, 1)), self._indices)
        return self.position() == position

    def start(self) -> None:
        """Give the workers work, if there are any."""
        while self._reader and self._indices:
            lane = self._reader.lane
            count = lane.task_size if self._ahead is None else 1
            tasks = max(lane.tasks, 2 * self._job.setup.num_workers)
            if len(self._asked) >= (self._ahead or count * tasks):
                return
            if indices := list(islice(self._indices, count)):
                # An epoch is one pass over the sampler, and its key has the epoch in it already.
                spec = TaskSpec(epoch=0, pass_key=self._key, first=self.done + len(self._asked))
                lane.ask(spec, len(indices), indices)
                self._asked += indices
            if len(indices) < count:
                self._indices = None

    def next(self) -> Any:
        if self._reader is None:
            return self._fetch_here()
        self.start()
        if not self._asked:
            return END
        batch = next(self._reader)
        self._count(self._asked.popleft())
        self.start()
        return batch

    def close(self) -> None:
        if self._reader:
            self._reader.close()

    def _count(self, index: Any) -> None:
        self.done, self._digest = self.done + 1, _digested(self._digest, index)

    def _fetch_here(self) -> Any:
        if (index := next(self._indices or iter(()), END)) is END:
            return END
        key = derive(self._key, self.done)
        self._count(index)
        with self._job.setup.generators.preserved():
            return self._job.fetch(index, key, TaskResources())


class ReplicaBatches:
    """The batches of an iterable data set: one from each replica in turn, until all have ended."""

    def __init__(
        self, workers: Workers, reader_of: Callable[[Lane], FromWorkers], first: Replica
    ) -> None:
        self._job, self._session = workers.job, workers.session
        self._reader_of = reader_of
        self._first = first
        self._counts = [0] * max(first.replicas, 1)
        self._turn = 0
        self._open: dict[int, FromWorkers | Generator[Any, None, None]] | None = None

    @property
    def done(self) -> int:
        return sum(self._counts)

    def position(self) -> Position:
        return [self._turn, *self._counts]

    def go_to(self, position: Position) -> bool:
        self._turn, *self._counts = position
        return True

    def start(self) -> None:
        if self._open is None:
            self._open = {n: self._open_replica(n, done) for n, done in enumerate(self._counts)}

    def next(self) -> Any:
        self.start()
        while self._open:
            number = self._turn
            batch = next(self._open[number], END) if number in self._open else END
            self._turn = (number + 1) % len(self._counts)
            if batch is not END:
                self._counts[number] += 1
                return batch
            if ended := self._open.pop(number, None):
                ended.close()
        return END

    def close(self) -> None:
        if self._open and self._session:  # a generator here may be running in another thread
            for reader in self._open.values():
                reader.close()

    def _open_replica(self, number: int, done: int) -> FromWorkers | Generator[Any, None, None]:
        replica = self._first._replace(number=number)
        if self._session is None:  # so errors reach the caller unwrapped
            batches = self._job.replicas.batches(replica)
            # At once, while the global generators are as they were when the epoch began.
            deque(islice(batches, done), maxlen=0)
            return batches
        options = LaneOptions(worker=number if replica.is_alone else -1)
        lane = self._session.open_lane(ITERABLE_STAGE, options)
        # The lane has one position, whose outputs are all of the replica's batches.
        lane.skip = done
        lane.ask(TaskSpec(epoch=0, pass_key=0, first=0), 1, tuple(replica))
        return self._reader_of(lane)


Batches = IndexedBatches | ReplicaBatches
