"""Reading a node in order, once random access is lost.

A reader never waits. If its next element hasn't been made yet it returns `Pending`, and the caller
decides: the loader waits when the trainer needs the element, and not when it only reads ahead.

A bad sample belongs to the first step that needs an element after it. So whatever reads ahead holds
bad samples back, and whatever reads again ignores them. Then each is listed once, at the same step,
however the work was cut and wherever it was resumed.
"""

import contextlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import numpy as np

from feedline.columns.values import safe_copy
from feedline.graph.contexts import EpochContext, Runtime
from feedline.graph.failure import Failure
from feedline.graph.node import Node
from feedline.graph.origins import OriginCode, as_origins
from feedline.graph.random_keys import Indices
from feedline.graph.rows import Rows, join
from feedline.graph.snapshot import Address, Addresses, Progress, Snapshot, named, new_named

Sink = Callable[[Failure], None]

# Thousands of items at once would set off the trainer's garbage collector.
_ITEMS_AT_ONCE = 128


def ignore(failure: Failure) -> None:
    pass


class LeftOut:
    """Takes the bad samples of one epoch's readers, for whoever is reading them now."""

    def __init__(self, new_limit: Callable[[], Sink]) -> None:
        """`new_limit` makes a function that raises once it has been given too many."""
        self.new_limit = new_limit
        self._since_step = HeldBack(self)
        self.add: Sink = lambda failure: self._since_step.add(0, failure)

    def take(self) -> list[Failure]:
        """The bad samples that were added since the last call."""
        if taken := self._since_step.take():
            self._since_step = HeldBack(self)
        return [failure for _, failure in taken]

    @contextlib.contextmanager
    def diverted(self, sink: Sink) -> Iterator[None]:
        outer, self.add = self.add, sink
        try:
            yield
        finally:
            self.add = outer


class HeldBack:
    """Bad samples, each with the position of the element that was being read when it was met."""

    def __init__(self, left_out: LeftOut) -> None:
        self._left_out = left_out
        self._held: deque[tuple[int, Failure]] = deque()
        self._position = -1
        self._limit: Sink = ignore

    def add(self, position: int, failure: Failure) -> None:
        self._held.append((position, failure))
        # With nothing but bad samples that element never comes, and the loader would see none.
        if position != self._position:
            self._position, self._limit = position, self._left_out.new_limit()
        self._limit(failure)

    def take(self, last: int | None = None) -> list[tuple[int, Failure]]:
        """Remove and return the bad samples up to position `last`, or all of them."""
        taken = []
        while self._held and (last is None or self._held[0][0] <= last):
            taken.append(self._held.popleft())
        return taken

    def release(self, last: int | None = None) -> bool:
        """Pass on what `take` gives. True if there were any."""
        for _, failure in (taken := self.take(last)):
            self._left_out.add(failure)
        return bool(taken)


class Item(NamedTuple):
    """An element with the key of its draws, where it came from, and how to make it again."""

    value: Any
    key: int
    origin: OriginCode
    address: Address


@dataclass(slots=True, eq=False)
class Run:
    """Consecutive elements of a reader, in bulk. No bad sample was left out between them."""

    rows: Rows
    addresses: Addresses

    @classmethod
    def of(cls, items: Sequence[Item]) -> "Run":
        return cls(as_rows(items), Addresses.of([item.address for item in items]))

    @classmethod
    def joined(cls, runs: Sequence["Run"]) -> "Run":
        if len(runs) == 1:
            return runs[0]
        rows = join([run.rows for run in runs])
        return cls(rows, Addresses.joined([run.addresses for run in runs]))

    def __len__(self) -> int:
        return len(self.rows.keys)

    def cut(self, start: int, stop: int) -> "Run":
        return Run(self.rows.cut(start, stop), self.addresses.select(slice(start, stop)))

    def select(self, chosen: Indices) -> "Run":
        return Run(self.rows.select(chosen), self.addresses.select(chosen))

    def items(self) -> list[Item]:
        rows = self.rows
        return named(Item, rows.values, rows.keys.tolist(), rows.origins.tolist(), self.addresses)


class Pending(NamedTuple):
    """A reader's answer when its next element hasn't been made yet.

    Call `wait`, which does or awaits some of the missing work, and then poll the reader again. The
    argument of `wait` is a time on `time.monotonic` by which it should return, or None.
    """

    wait: Callable[[float | None], None]


# Yields what it waits for, and returns the elements.
Remaking = Generator[Pending, None, list[Item]]


def as_rows(items: Sequence[Item]) -> Rows:
    values, keys, origins = (list(map(itemgetter(field), items)) for field in range(3))
    return Rows(np.array(keys, np.uint64), as_origins(origins), values)


def round_by_round(runs: int, length: int) -> Indices:
    """For so many joined runs of one length: the first element of each, then the second, ..."""
    return np.arange(runs * length).reshape(runs, length).T.ravel()


def copied(item: Item) -> Item:
    """A copy to hold for long. An element as it arrives keeps its task's whole result in memory."""
    value, key, origin, address = item
    return new_named(Item, (safe_copy(value), key, origin, address))


class Reader(ABC):
    """Gives the elements of one pass over a node, in order: one by one, or in bulk.

    In bulk, `peek` shows the elements that are ready, and `advance` says how many were taken. Only
    those count for its snapshot, so no state depends on where the runs were cut.
    """

    # Whether it has runs of its own. If not, `peek` shows one element, and `poll` is quicker.
    in_bulk = False

    def __init__(self) -> None:
        # The run that it shows, how many of its elements were taken, and how many are left.
        self._run: Run | None = None
        self._taken = self.ready = 0
        # The next few elements of the run, last first, if they are being taken one by one.
        self._items: list[Item] = []

    @abstractmethod
    def _next(self) -> Item | Run | Pending | None:
        """What follows, once the last run is used up. None on every call after the end."""

    def _leave_run(self) -> None:
        """Called when the run is used up, or the reader is closed."""
        self._run, self._items = None, []
        self._taken = self.ready = 0

    def poll(self) -> Item | Pending | None:
        """The next element, `Pending` if it isn't ready, or None on every call after the last."""
        if not self._items:
            if self._run is None:
                if type(found := self._next()) is not Run:
                    return found  # type: ignore[return-value]
                self._run, self.ready = found, len(found)
            self._items = self._run.cut(self._taken, self._taken + _ITEMS_AT_ONCE).items()[::-1]
        item = self._items.pop()
        self._taken += 1
        self.ready -= 1
        if not self.ready:
            self._leave_run()
        return item

    def peek(self) -> Run | Pending | None:
        """Like `poll`, for all elements that are ready, and without taking them.

        If no element is `ready`, this reads on. So take at least one before the next snapshot.
        """
        run = self._shown()
        return run.cut(self._taken, len(run)) if type(run) is Run else run

    def advance(self, count: int) -> None:
        """Take so many of the elements that `peek` has shown."""
        if count and self._run is not None:  # a reader may be closed before its consumer
            self._items = []
            self._taken += count
            self.ready -= count
            if not self.ready:
                self._leave_run()

    def poll_rows(self, most: int) -> Rows | Pending | None:
        """Take up to `most` elements that are ready, without their addresses."""
        if self.in_bulk:
            if not isinstance(run := self._shown(), Run):
                return run
            rows = run.rows.cut(self._taken, self._taken + most)
            self.advance(len(rows))
            return rows
        items: list[Item] = []
        while len(items) < most and type(found := self.poll()) is Item:
            items.append(found)
        return as_rows(items) if items else found  # type: ignore[return-value]

    def _shown(self) -> Run | Pending | None:
        if self._run is None:
            if (found := self._next()) is None or isinstance(found, Pending):
                return found
            self._run = found if isinstance(found, Run) else Run.of([found])
            self.ready = len(self._run)
        return self._run

    @abstractmethod
    def snapshot(self) -> Snapshot:
        """The state from which a new reader can go on. Not to be taken while it is pending."""

    def progress(self) -> tuple[Progress, ...]:
        """How far the elements that it has given reach back into named mixes."""
        return ()

    def mark(self) -> int | None:
        """The sum of the positions that its stages have got to, or None while that is unknown."""
        return 0

    @abstractmethod
    def close(self) -> None: ...


class ReaderFactory(Protocol):
    """What a sequence operation gets its inputs from."""

    epoch: EpochContext
    runtime: Runtime
    left_out: LeftOut
    # Whether the operation's own reader, on the way to a `zip`, takes bad samples as elements.
    passes_failures: bool

    def open(self, node: Node, pass_key: int, snapshot: Snapshot | None = None) -> Reader: ...

    def expand(self, node: Node, pass_key: int, item: Item, skip: int) -> Reader:
        """What the expansion `node` makes of one element, after the first `skip` outputs."""

    def recompute(self, addresses: Sequence[Address]) -> Remaking:
        """Make these elements again, reading only what they came from."""
