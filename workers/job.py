"""All that a worker knows of a job."""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from feedline.protocol.codec import Codec
from feedline.protocol.messages import FatalCall, Frame, Task
from feedline.protocol.slots import SlotWriter

# A trail's first two words say which call a worker is in. Its supervisor reads them after a
# crash, and sets the third to ask the worker to leave.
SITE, KEY, LEAVE = 0, 1, 2
NOWHERE = 0
_OWN_CODEC = Codec(in_one_process=True)


def new_trail(shared: bool = False) -> "memoryview[int]":
    return memoryview(mmap.mmap(-1, 24) if shared else bytearray(24)).cast("Q")


@dataclass
class Surroundings:
    """What the process lends to one task."""

    trail: "memoryview[int]" = field(default_factory=new_trail)
    fatal: Sequence[FatalCall] = ()
    writer: SlotWriter | None = None
    codec: Codec = _OWN_CODEC
    # The number of the worker within its job process.
    worker: int = 0


class Answer(NamedTuple):
    """What a task gave, and where the work goes on: it may have stopped short of the task's end."""

    frames: list[Frame]
    position: int
    skip: int


class Job(Protocol):
    def perform(self, task: Task, frames: Sequence[Frame], surroundings: Surroundings) -> Answer:
        """Do the task, or a part from its start. `frames` are those of the client's request."""

    def forget(self, lane: int) -> None:
        """Drop the unfinished work that was kept for a lane."""
