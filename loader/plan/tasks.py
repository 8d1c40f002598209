"""What a task brings to a worker, what it sends back, and how its size is bounded."""

import json
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice, repeat
from typing import Any, NamedTuple, TypeVar

import msgpack

from feedline.columns.kinds import unstack
from feedline.columns.values import weigh
from feedline.graph import strands
from feedline.graph.calls import RedoTask, redo_as_needed
from feedline.graph.contexts import Remix, Settings, TaskContext, TooLarge
from feedline.graph.failure import Failure
from feedline.graph.origins import unpacked_origins
from feedline.graph.random_keys import Indices
from feedline.protocol.messages import Task

T = TypeVar("T")

# One operation may always produce this many bytes, even if the task's result must be smaller.
_LEAST_BYTE_LIMIT = 16 << 20
# A task ends early when its steps turn out far more costly than those before them.
LONG_TASK_SECONDS = 0.1
# Inputs that are made for a part and don't fit in it may be made again by another worker.
_AIMED_FULLNESS = 0.8
# Each step that is under way takes a thread.
_MOST_STRANDS = 1024


class TaskSpec(NamedTuple):
    """What a lane's positions stand for. The coordinator passes it on as bytes.

    A lane counts its positions from 0, through all of its requests. This request begins at the
    lane's position `base`, which stands for position `first` of the stage's input.
    """

    epoch: int
    pass_key: int
    first: int
    base: int = 0
    settings: bytes = b""

    def to_bytes(self) -> bytes:
        return bytes(msgpack.packb(self))

    @classmethod
    def from_bytes(cls, data: bytes) -> "TaskSpec":
        return cls(*msgpack.unpackb(data))


def decode_settings(data: bytes) -> Settings:
    """From `Plan.encoded_settings`."""
    settings = Settings(*json.loads(data))
    return settings._replace(remixes=tuple(map(Remix._make, settings.remixes)))


class StageInputs(NamedTuple):
    """The data that comes with a request to a stage before the split, if any does."""

    # Packed rows, or for a stage that reads by index, chosen positions.
    source: Any
    # For each input, the ordinals of the outputs that are wanted. None for all.
    ordinals: list[list[int]] | None = None


class StepInput(NamedTuple):
    """What a request to the last stage brings for one step, unless positions alone say it."""

    pass_key: int
    first: int
    shard: int | None
    # The rank's share as packed rows, or None to read it by index; and how many of it are filler.
    rows: Any
    padding: int


class Step(NamedTuple):
    """What one rank gets in one step. `value` may be a `Failure`, or `LEFT_OUT`."""

    value: Any
    indices: Indices
    padding: int
    tolerated: tuple[Failure, ...]
    # Those of its rows, from `packed_origins`. None if they are the indices.
    origins: Any = None


class StackedSteps(NamedTuple):
    """Steps whose arrays lie together: each column, and `indices`, has one entry a step."""

    columns: Any
    indices: Indices
    # Those of all steps' rows, from `packed_origins`. None if they are the indices.
    origins: Any = None

    def unstacked(self) -> Iterator[Step]:
        origins: Iterable[Any] = repeat(None)
        if self.origins is not None:
            flat = unpacked_origins(self.origins)
            origins = flat.reshape(self.indices.shape + flat.shape[1:])
        fields = zip(unstack(self.columns), self.indices, repeat(0), repeat(()), origins)
        return map(tuple.__new__, repeat(Step), fields)


def each_step(outputs: list[Step] | StackedSteps) -> Iterator[Step]:
    return outputs.unstacked() if isinstance(outputs, StackedSteps) else iter(outputs)


class LEFT_OUT:
    """Stands for an element that was skipped. It is a class so that `is` holds after unpickling."""


class Outcome(NamedTuple):
    """The outputs of a task, and the point at which it stopped."""

    outputs: Any
    position: int
    skip: int = 0


class ChunkSize:
    """How many of a stage's positions go through its operations together.

    It bounds the memory of a task, whose size was chosen from elements that may have been smaller.
    """

    def __init__(self, fewest: int = 1) -> None:
        """So many go together whatever they weigh, for their calls to be in flight at once."""
        self._most, self._fewest = sys.maxsize, fewest
        # Before an expansion: how many positions have outputs that fit in one part.
        self._fill_a_part = sys.maxsize

    def note_part(self, used: int, fullness: float) -> None:
        """The outputs of so many positions made a part that was this full, from 0 to 1."""
        fitting = min(int(used * _AIMED_FULLNESS / max(fullness, 1e-9)), 2 * self._fill_a_part)
        self._fill_a_part = max(fitting, used, self._fewest)

    def fit(
        self, context: TaskContext, count: int, part_bytes: int, work: Callable[[int], T]
    ) -> tuple[T, int]:
        """Call `work(size)` with a size of up to `count`, and return its result and that size.

        If an operation produces too many bytes, `work` is called again with a smaller size.
        """
        limit = max(2 * part_bytes, _LEAST_BYTE_LIMIT)
        while True:
            size = min(count, self._most, self._fill_a_part)
            context.byte_limit = limit if size > self._fewest else sys.maxsize
            context.result_bytes.clear()
            context.tolerated.clear()
            try:
                result = work(size)
            except RedoTask:
                continue
            except TooLarge:
                self._most = max(size // 4, self._fewest)
                continue
            finally:
                context.byte_limit = math.inf
            made = max(context.result_bytes.values(), default=0)
            if size == self._most and made < limit / 4:
                self._most *= 2
            elif made:  # so that a longer task doesn't meet the limit and lose its results
                self._most = max(min(self._most, size * limit // (2 * made)), self._fewest)
            return result, size


def together(task: Task, makers: Iterable[Callable[[], Step]]) -> Outcome:
    """Make the steps at once, so that their concurrent calls overlap."""
    works = (partial(redo_as_needed, make_step) for make_step in islice(makers, _MOST_STRANDS))
    steps = strands.in_turns(works, is_last=lambda step: type(step.value) is Failure)
    return Outcome(steps, task.start + len(steps))


def until_costly(task: Task, makers: Iterable[Callable[[], Step]]) -> Outcome:
    """Make steps one at a time, until the task has taken too long or its result is large."""
    steps, size, deadline = [], 0, time.perf_counter() + LONG_TASK_SECONDS
    for make_step in makers:
        steps.append(redo_as_needed(make_step))
        size += weigh(steps[-1].value)
        ends_stream = type(steps[-1].value) is Failure
        if ends_stream or time.perf_counter() > deadline or size > task.part_bytes:
            break
    return Outcome(steps, task.start + len(steps))
