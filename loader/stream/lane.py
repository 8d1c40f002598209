"""The client's end of a lane: it asks for positions, and takes their outputs in order.

An executor opens lanes, and its `Meter` adds up where a loader's time goes.
"""

import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from feedline.graph.reader import Pending
from feedline.plan.tasks import TaskSpec
from feedline.protocol.messages import ELEMENT_PART_BYTES
from feedline.protocol.timing import SEQUENCING, Timing


class Wait(NamedTuple):
    """A time in which the trainer waited for a worker."""

    began: float
    seconds: float


class Meter:
    """The totals behind `Loader.stats`."""

    def __init__(self) -> None:
        self.started_at = 0.0
        self.batches = self.bytes = 0
        self.in_tasks = 0.0
        self.in_operations: defaultdict[int, float] = defaultdict(float)
        # The trainer's time in `next`, and the parts of that spent on others' work and on decoding.
        self.in_next = self.blocked = self.decoding = 0.0
        # Set it to a list to have each task and wait kept.
        self.timeline: list[Timing | Wait] | None = None

    def add_task(self, timing: Timing) -> None:
        self.in_tasks += timing.seconds + timing.relayed
        for number, seconds in timing.operations.items():
            self.in_operations[number] += seconds
        if self.timeline is not None:
            if timing.relayed:  # those tasks are listed by themselves
                timing = timing._replace(operations={SEQUENCING: timing.seconds})
            self.timeline.append(timing)

    def add_wait(self, seconds: float) -> None:
        self.blocked += seconds
        if self.timeline is not None:
            self.timeline.append(Wait(time.time() - seconds, seconds))


class Lane(ABC):
    """A queue of work for one stage. Its outputs come in parts, one for each task."""

    def __init__(self) -> None:
        self.asked = 0
        # Whether its sequencer has gone, so that no more parts will come.
        self.is_lost = False
        # The next outputs are those of this position, after its first `skip`.
        self.position = self.skip = 0
        # The positions and the bytes that make a good request, and how many requests to keep ahead.
        self.task_size = self.tasks = 1
        self.request_bytes = ELEMENT_PART_BYTES
        # The end positions of "heavy" requests: those that reached `request_bytes` before
        # `task_size`.
        self._heavy_ends: deque[int] = deque()

    @property
    def outstanding(self) -> int:
        return self.asked - self.position

    @property
    def lead(self) -> int:
        """How many positions must be outstanding to keep every worker busy."""
        return self.task_size * (self.tasks - 1)

    @property
    def wants_more(self) -> bool:
        while self._heavy_ends and self._heavy_ends[0] <= self.position:
            self._heavy_ends.popleft()
        return self.outstanding <= self.lead and len(self._heavy_ends) < self.tasks

    def ask(self, spec: TaskSpec, count: int, inputs: Any = None, is_heavy: bool = False) -> None:
        """Add `count` positions to the end of the lane. `inputs` is sent along to the workers."""
        start, self.asked = self.asked, self.asked + count
        if is_heavy:
            self._heavy_ends.append(self.asked)
        self._request(start, spec._replace(base=start).to_bytes(), inputs)

    @abstractmethod
    def _request(self, start: int, spec: bytes, inputs: Any) -> None: ...

    @property
    @abstractmethod
    def has_part(self) -> bool:
        """Whether `receive` would return at once."""

    def poll(self) -> bool:
        """`has_part`, after taking in what has arrived. It neither waits nor does a task."""
        return self.has_part

    @abstractmethod
    def wait(self, deadline: float | None = None) -> None:
        """Let the work advance: do a task in this process, or wait briefly for any lane's result.

        This lane's next part may still be missing afterwards.
        """

    @abstractmethod
    def receive(self, timeout: float | None = None) -> Any:
        """Wait for the next part, and move on past it. May raise TimeoutError."""

    @abstractmethod
    def close(self) -> None: ...


class LaneOptions(NamedTuple):
    """How a lane is to be served. `messages.Request` explains the fields."""

    priority: int = 0
    prefetch: int = 0
    worker: int = -1
    has_elements: bool = False
    sources: int = 1
    group: int = 0
    to_sequencer: bool = False
    stream: int = 0
    epoch: int = 0
    first_step: int = 0
    fewest: int = 1


class Executor(Protocol):
    """What does the work: a service, or this process."""

    meter: Meter
    has_sequencer: bool

    def open_lane(self, stage: int, options: LaneOptions) -> Lane: ...

    def collect(self) -> None:
        """Take in the parts that have been finished, without waiting."""

    def close(self) -> None: ...


def opened(executor: Executor, stage: int, options: LaneOptions) -> Lane:
    """A lane whose first request is large enough for the stage's concurrent calls."""
    lane = executor.open_lane(stage, options)
    lane.task_size = min(options.fewest, options.prefetch or options.fewest)
    return lane


T = TypeVar("T")

# A request means reading its inputs, so filling the lane is spread over several calls.
_REQUESTS_AT_ONCE = 2
_WEIGHED_EVERY = 8


@dataclass(eq=False)
class ReadAhead(Generic[T]):
    """Gathers inputs from `poll`, and has `send(inputs, is_heavy)` make a request of them.

    One answer of `poll` may hold several inputs: `count` says how many, and `weigh` gives the bytes
    of one of them.
    """

    lane: Lane
    poll: Callable[[], T | Pending | None]
    weigh: Callable[[T], int]
    send: Callable[[list[T], bool], None]
    count: Callable[[T], int] = lambda _: 1

    def __post_init__(self) -> None:
        self.is_exhausted = False
        # An error from reading the inputs. It is raised only after the earlier inputs' outputs.
        self.error: Exception | None = None
        self._gathered: list[T] = []
        # How many inputs are gathered, and the bytes of the last that was weighed.
        self._inputs, self._weight = 0, self.lane.request_bytes

    @property
    def room(self) -> int:
        """How many more inputs the next request should get."""
        fitting = self.lane.request_bytes // max(self._weight, 1) + 1
        return max(min(self.lane.task_size, fitting) - self._inputs, 1)

    def top_up(self) -> Pending | None:
        """Send what is ready and wanted. Returns what the next input waits for, if it must."""
        for _ in range(_REQUESTS_AT_ONCE):
            if self.is_exhausted or not self.lane.wants_more:
                break
            is_heavy, pending = self._gather()
            # A short request is made only for an empty lane, whose reader may need it now.
            if self._gathered and not (pending and self.lane.outstanding):
                inputs, self._gathered, self._inputs = self._gathered, [], 0
                self.send(inputs, is_heavy)
            if pending:
                return pending
        return None

    def close(self) -> None:
        self.is_exhausted, self._gathered = True, []

    def _gather(self) -> tuple[bool, Pending | None]:
        try:
            while self._inputs < self.lane.task_size:
                if (found := self.poll()) is None:
                    self.is_exhausted = True
                    break
                if isinstance(found, Pending):
                    return False, found
                self._gathered.append(found)
                self._inputs += self.count(found)
                answers = len(self._gathered)
                if answers < _WEIGHED_EVERY or not answers % _WEIGHED_EVERY:
                    self._weight = self.weigh(found)
                    if self._weight * self._inputs >= self.lane.request_bytes:
                        return True, None
        except Exception as error:
            self.error, self.is_exhausted = error, True
        return False, None
