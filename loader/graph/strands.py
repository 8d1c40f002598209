"""Several steps of a task under way at once, so that their concurrent calls are made together.

Each step has a strand: a thread that serves only to keep the step's place while it waits. Strands
take turns and never run together. They hand other user code back to the thread that does the
task, so a function without `concurrency` runs where it always does.
"""

import contextvars
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import Any, Generic, NamedTuple, TypeVar

from feedline.storage.threads import started

T = TypeVar("T")

current: "contextvars.ContextVar[Strand[Any] | None]" = contextvars.ContextVar(
    "strand", default=None
)


class Joint(NamedTuple):
    """Work that is done for many strands at once: `do` gets the `part` of each with this `rank`.

    The lowest rank goes first, so that strands that are behind catch up with the others.
    """

    rank: int
    do: Callable[[list[Any]], None]
    part: Any


class _Abandoned(BaseException):
    """Unwinds a strand whose result is no longer wanted."""


class Strand(Generic[T]):
    def __init__(self, work: Callable[[], T]) -> None:
        self.result: T
        self.awaited: Joint | None = None
        self._work = work
        self._requests: SimpleQueue[Any] = SimpleQueue()
        self._answers: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    def ask(self, request: Joint | Callable[[], Any]) -> Any:
        """Called in the strand. It waits until the task's thread has done what is requested."""
        self._requests.put((request, contextvars.copy_context()))
        result, error = self._answers.get()
        if error:
            raise error
        return result

    def take_turn(self) -> None:
        """Let it run until it has its `result`, or has a joint `awaited`."""
        if self.awaited:
            self.awaited = None
            self._answers.put((None, None))
        else:
            started(self._run)
        while True:
            request, variables = self._requests.get()
            if variables is None:
                if request:
                    raise request
                return
            if isinstance(request, Joint):
                self.awaited = request
                return
            variables.run(current.set, None)
            try:
                self._answers.put((variables.run(request), None))
            except Exception as error:
                self._answers.put((None, error))

    def abandon(self) -> None:
        self._answers.put((None, _Abandoned()))

    def _run(self) -> None:
        current.set(self)
        try:
            self.result = self._work()
            self._requests.put((None, None))
        except BaseException as error:
            self._requests.put((error, None))


def jointly(joint: Joint) -> None:
    if strand := current.get():
        strand.ask(joint)
    else:
        joint.do([joint.part])


def in_turns(
    works: Iterable[Callable[[], T]], is_last: Callable[[T], bool] = lambda _: False
) -> list[T]:
    """The results in order, up to the first that `is_last`."""
    strands = list(map(Strand, works))
    end, ready = len(strands), list(range(len(strands)))
    try:
        while ready:
            for number in ready:
                if number < end:
                    strands[number].take_turn()
                    if not strands[number].awaited and is_last(strands[number].result):
                        end = number + 1
            joints = {n: each.awaited for n, each in enumerate(strands[:end]) if each.awaited}
            lowest = min((joint.rank for joint in joints.values()), default=0)
            if ready := [number for number, joint in joints.items() if joint.rank == lowest]:
                joints[ready[0]].do([joints[number].part for number in ready])
        return [strand.result for strand in strands[:end]]
    finally:
        for strand in strands:
            strand.abandon()
