"""The client's end of a lane: it asks for positions, and takes their outputs in order."""

from abc import ABC, abstractmethod
from collections import deque
from typing import Any, NamedTuple, Protocol

from feedline.plan.tasks import TaskSpec
from feedline.protocol.messages import ELEMENT_PART_BYTES
from feedline.stream.meter import Meter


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


class Executor(Protocol):
    """What does the work: a service, or this process."""

    meter: Meter
    has_sequencer: bool

    def open_lane(self, stage: int, options: LaneOptions) -> Lane: ...

    def collect(self) -> None:
        """Take in the parts that have been finished, without waiting."""

    def close(self) -> None: ...
