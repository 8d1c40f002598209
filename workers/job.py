"""All that a worker knows of a job."""

import mmap
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from feedline.protocol.codec import Codec
from feedline.protocol.messages import Frame, KnownCrash, Task
from feedline.protocol.slots import SlotWriter

# A call marker is six integers in memory that a worker shares with its supervisor. Before each
# call on a sample the worker writes the LANE, the SITE (which operation) and the element's KEY, and
# counts the CALLS. So the supervisor can name the sample if the worker dies, and can see when it is
# stuck. The supervisor sets LEAVE to ask the worker to exit. TASK_EDGES counts the beginnings and
# ends of tasks, so it is odd during one.
LANE, SITE, KEY, CALLS, LEAVE, TASK_EDGES = range(6)
_CALL_MARKER_BYTES = 6 * 8
_OWN_CODEC = Codec(in_one_process=True)


def new_call_marker(shared: bool = False) -> "memoryview[int]":
    memory = mmap.mmap(-1, _CALL_MARKER_BYTES) if shared else bytearray(_CALL_MARKER_BYTES)
    return memoryview(memory).cast("Q")


@dataclass
class TaskResources:
    """What a task may use of the process that runs it, and where it records its timings.

    `fatal` lists the calls that have killed workers before, and `writer` fills the task's slot.
    """

    call_marker: "memoryview[int]" = field(default_factory=new_call_marker)
    fatal: Sequence[KnownCrash] = ()
    writer: SlotWriter | None = None
    codec: Codec = _OWN_CODEC
    # The number of the worker within its job process.
    worker: int = 0
    # The task that the worker will do next, if it has come by now.
    next_task: Callable[[], Task | None] = lambda: None
    # Set by a task whose reads wait, and which would begin those of the next task.
    reads_ahead: bool = False
    # Set by a task whose outputs the trainer won't look at, so mapped arrays can go by their place.
    sends_places: bool = False
    seconds: dict[int, float] = field(default_factory=dict)
    # By operation, how often its concurrent calls drew random numbers and had to be made again.
    spoilt_rounds: dict[int, int] = field(default_factory=dict)

    def charge(self, operation: int, began: float) -> None:
        """Count the time since `began`, by `time.perf_counter`, as this operation's."""
        self.seconds[operation] = self.seconds.get(operation, 0) + time.perf_counter() - began


class Answer(NamedTuple):
    """What a task gave, and where the work goes on: it may have stopped short of the task's end."""

    frames: list[Frame]
    position: int
    skip: int
    # The bytes that the job's caches hold, and those that they may.
    cached: int = 0
    cache_room: int = 0


class Job(Protocol):
    """The work that a client sends to workers: a pipe, or the data set of a torch `DataLoader`."""

    @property
    def timeout(self) -> float | None:
        """The seconds that one call on a sample may take before its worker is killed."""

    def perform(self, task: Task, frames: Sequence[Frame], resources: TaskResources) -> Answer:
        """Do the task, or a part from its start. `frames` are those of the client's request."""

    def forget(self, lane: int) -> None:
        """Drop the unfinished work that was kept for a lane."""
