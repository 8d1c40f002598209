"""One pass over a pipe's elements, in runs of any length and in the form that workers made them.

A loader's steps have a fixed number of samples, which would be too few for short texts or too many
for videos. So this reads the stream that a split would, and its states are a loader's.
"""

import contextlib
from collections.abc import Callable
from typing import Any, Self

from feedline.errors import ArgumentError
from feedline.graph.contexts import Runtime, Settings, TaskContext
from feedline.graph.failure import BadSampleError, Failure
from feedline.graph.graph import Graph
from feedline.graph.node import Node, OneToOne, Selection
from feedline.graph.reader import Pending
from feedline.graph.rows import Rows
from feedline.graph.snapshot import StoredSavePoint, mix_positions
from feedline.ops.sharding import fixed_shards
from feedline.pipes.counting import started
from feedline.plan.plan import Plan
from feedline.plan.step_ranges import EpochPosition
from feedline.service.launch import Placement, default_workers, launch
from feedline.state import checkpoint
from feedline.state.cursor import Cursor
from feedline.stream.epoch_readers import EpochReaders
from feedline.stream.lane import LaneOptions, Meter
from feedline.stream.snapshot_log import SnapshotLog, require_mark


class _Streamed(Selection):
    """Ends random access, so that workers make the elements in tasks of a fitting size."""

    name = "save"

    def apply(self, context: TaskContext, rows: Rows) -> Rows:
        return rows


class _Finished(OneToOne):
    """Keeps a stream's last maps before the split."""

    name = "save"
    is_auxiliary = True
    can_move = False

    def apply(self, context: TaskContext, rows: Rows) -> Rows:
        return rows


def plan_of(node: Node, settings: Settings) -> Plan:
    """A plan whose `stream` is all of the pipe."""
    if node.endless:
        raise ArgumentError(
            "save: this pipe never ends. Save it before its endless repeat or mix, or end it with "
            "take(n)."
        )
    if fixed_shards(Graph(node)):
        raise ArgumentError(
            "save: this pipe has fixed shards, and a folder holds one sequence for all ranks. Put "
            "sharding_filter after save."
        )
    return Plan.of(Graph(_Streamed(node) if node.random_access else _Finished(node)), settings)


class Elements:
    """Goes on from a `state`, or begins without one."""

    def __init__(self, plan: Plan, placement: Placement, state: Any) -> None:
        assert plan.stream
        self._plan, runtime = plan, Runtime(plan.graph)
        self._start = start = checkpoint.load(plan, state, True).position if state else None
        position = start or EpochPosition()
        self._mixes = position.mixes
        with contextlib.ExitStack() as closing:
            closing.callback(runtime.stores.clear)
            if placement.endpoint or placement.workers == 0:
                executor = launch(plan, runtime, placement, Meter(), lambda: None, False)
            else:
                # With the CPUs of this host's other ranks, which only wait.
                executor = started(plan, runtime, placement.workers or default_workers(True))
            closing.callback(executor.close)
            self._readers = EpochReaders(plan, plan.epoch(0), runtime, executor, LaneOptions(1))
            closing.callback(self._readers.close)
            save_point = position.save_point.parsed if position.save_point else None
            self._log = SnapshotLog(self._readers, plan.stream, 0, save_point, position.samples)
            self._closing = closing.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.close()

    @property
    def count(self) -> int:
        """How many have been taken, also before the state."""
        return self._log.count

    def take(self, count: int, show: Callable[[int], None]) -> tuple[Rows, tuple[Failure, ...]]:
        """So many elements, or fewer at the end, and the bad samples that were left out.

        `show` is given the number of all elements so far, whenever that may have risen.
        """
        try:
            if self._start:
                for pending in iter(self._log.catch_up, None):
                    pending.wait(None)
                require_mark(self._start.mark, self._log.mark())
                self._start = None
            while isinstance(rows := self._log.take(count), Pending):
                show(self.count + self._log.gathered)
                rows.wait(None)
        except BadSampleError as error:
            raise self._error(error.failure) from error.failure.cause
        show(self.count)
        self._save_point = self._log.at(self.count)  # which lets go of the earlier ones
        return rows, self._readers.take_tolerated()

    def state(self) -> dict[str, Any]:
        """After a `take` that got all that it asked for."""
        plan, log, count = self._plan, self._log, self.count
        if plan.stream in plan.graph.counted:
            self._mixes = mix_positions(self._readers.epoch, log.progress(), self._mixes)
        mark = log.mark() if self._save_point.elements < count else None
        stored = StoredSavePoint(self._save_point)
        position = EpochPosition(count, (), stored, (), self._mixes, mark)
        return checkpoint.save(plan, Cursor(0, count, position))

    def _error(self, failure: Failure) -> Exception:
        may_skip = failure.can_skip and self._plan.settings.on_error == "raise"
        remedy = 'To leave out bad samples and list them, save again with on_error="skip".'
        return failure.error(self._plan.graph.codes, remedy * may_skip)
