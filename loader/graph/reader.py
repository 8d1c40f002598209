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
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import numpy as np

from feedline.columns.values import safe_copy
from feedline.graph.contexts import EpochContext, Runtime
from feedline.graph.failure import Failure
from feedline.graph.node import Node
from feedline.graph.origin_codes import OriginCode, as_origins
from feedline.graph.progress import Progress
from feedline.graph.rows import Rows
from feedline.graph.snapshot import Address, Snapshot

Sink = Callable[[Failure], None]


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
        """Those since the last call."""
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
        """Those up to this position, or all."""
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


# The fields of an `Item`, and perhaps those of its `StageAddress`, as plain tuples. Named tuples
# cost more to make than most operations do with an element.
Entry = tuple[Any, int, OriginCode, Any]
# Consecutive elements of a reader, which counts each as given once it is taken from the run.
Run = Iterable[Entry]


class Pending(NamedTuple):
    """A reader's answer when its next element hasn't been made yet.

    Call `wait`, which does or awaits some of the missing work, and then poll the reader again. The
    argument of `wait` is a time on `time.monotonic` by which it should return, or None.
    """

    wait: Callable[[float | None], None]


# Yields what it waits for, and returns the elements.
Remaking = Generator[Pending, None, list[Item]]


def as_rows(items: Sequence[Entry]) -> Rows:
    values, keys, origins = (list(map(itemgetter(field), items)) for field in range(3))
    return Rows(np.array(keys, np.uint64), as_origins(origins), values)


def copied(item: Entry) -> Item:
    """A copy to hold for long. An element as it arrives keeps its task's whole result in memory."""
    return tuple.__new__(Item, (safe_copy(item[0]), item[1], item[2], item[3]))


class Reader(ABC):
    """Gives the elements of one pass over a node, in order."""

    @abstractmethod
    def poll(self) -> Item | Pending | None:
        """The next element, `Pending` if it isn't ready, or None on every call after the last."""

    def poll_run(self) -> Run | Pending | None:
        """Like `poll`, for the elements that are ready. Take at least the first."""
        found = self.poll()
        return (found,) if type(found) is Item else found  # type: ignore[return-value]

    def poll_rows(self, most: int) -> Rows | Pending | None:
        """Like `poll`, for as many elements as are ready, up to `most`."""
        items: list[Item] = []
        while len(items) < most:
            if type(item := self.poll()) is Item:
                items.append(item)
            elif items:
                break
            else:
                return item  # type: ignore[return-value]
        return as_rows(items)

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

    def admitted(self, node: Node, failure: Failure, element: tuple[int, ...]) -> Failure:
        """A bad sample among the node's elements, with a `place`. Raises if it is fatal."""
