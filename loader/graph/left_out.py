"""How the bad samples that readers leave out reach the step that lists them.

A bad sample belongs to the first step that needs an element after it. So whatever reads ahead holds
bad samples back, and whatever reads again ignores them. Then each is listed once, at the same step,
however the work was cut and wherever it was resumed.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator

from feedline.graph.failure import Failure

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
