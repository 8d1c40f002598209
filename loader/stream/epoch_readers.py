"""The readers of one epoch. Sequence operations run in this process, and stages in workers."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary, WeakSet

from feedline.graph.contexts import EpochContext, Runtime
from feedline.graph.failure import Failure
from feedline.graph.node import Node
from feedline.graph.reader import Item, LeftOut, Reader, ReaderFactory, Remaking
from feedline.graph.sequence import IndexOp, SequenceOp
from feedline.graph.snapshot import Address, Snapshot, StageSnapshot
from feedline.ops.batch import Batch
from feedline.ops.growth import epoch_of_pass
from feedline.ops.zipping import Zip
from feedline.plan.error_count import limit_in_one_step
from feedline.plan.overlapping import fewest_positions
from feedline.plan.plan import Plan
from feedline.plan.stages import Stage
from feedline.stream.lane import Executor, Lane, LaneOptions, Meter, opened
from feedline.stream.local import LocalExecutor
from feedline.stream.recompute import Recomputation
from feedline.stream.snapshot_log import SnapshotLog
from feedline.stream.stage_reader import ElementReader, RangeReader, StagePass


@dataclass(eq=False)
class EpochReaders:
    """Opens a reader on any node of a plan, and gathers the bad samples that readers leave out."""

    plan: Plan
    epoch: EpochContext
    runtime: Runtime
    executor: Executor
    # The group and the first priority of its lanes.
    lanes: LaneOptions

    def __post_init__(self) -> None:
        # Whether it opens the inputs of a `zip`, or of an operation on the way to one. Bad samples
        # then keep their places wherever a node can pass them on.
        self._for_zip = self.passes_failures = False
        # Light stages run here. The meter is unused: their time is the sequence operations'.
        self._in_this_process = LocalExecutor(self.plan, self.runtime, Meter())
        # Unlike sets, these are closed in the same order every time, so a simulation repeats.
        self._opened_lanes: WeakKeyDictionary[Lane, None] = WeakKeyDictionary()
        self._readers: WeakKeyDictionary[Reader, None] = WeakKeyDictionary()
        self._ranges: WeakSet[RangeReader] = WeakSet()
        self.left_out = LeftOut(partial(limit_in_one_step, self.plan, self.epoch.number))

    @property
    def is_nearly_done(self) -> bool:
        return all(reader.is_nearly_done for reader in self._ranges)

    def open(self, node: Node, pass_key: int, snapshot: Snapshot | None = None) -> Reader:
        if node.runs_in_order:
            assert isinstance(node, SequenceOp)
            reader = node.open(self._for_inputs_of(node), pass_key, snapshot)
        else:
            assert isinstance(snapshot, StageSnapshot | None)
            reader = self._open_stage(self.plan.stages[node], pass_key, snapshot)
        self._readers[reader] = None
        return reader

    def expand(self, node: Node, pass_key: int, item: Item, skip: int) -> Reader:
        stage_pass = self._stage_pass(self.plan.stages[node], pass_key, 0, skip, False)
        return ElementReader(stage_pass, item)

    def recompute(self, addresses: Sequence[Address]) -> Remaking:
        again = Recomputation(self.plan, self._view(), self._open_lane, may_fail=self._for_zip)
        return again.items(addresses)

    def take_tolerated(self) -> tuple[Failure, ...]:
        """The bad samples that were left out since the last call."""
        if not (failures := self.left_out.take()):
            return ()
        # Before a sharding_filter every shard meets the same bad samples. The first lists them.
        if self.plan.shards and self.epoch.settings.rank:
            failures = [bad for bad in failures if not (bad.place and bad.place.is_on_all_ranks)]
        return tuple(failures)

    def close(self) -> None:
        for reader in list(self._readers):
            reader.close()
        for lane in list(self._opened_lanes):
            lane.close()

    def _view(self, for_zip: bool = False, passes_failures: bool = False) -> ReaderFactory:
        """The same readers, lanes and bad samples, for another place relative to a `zip`."""
        if (for_zip, passes_failures) == (self._for_zip, self.passes_failures):
            return self
        view = copy.copy(self)
        view._for_zip, view.passes_failures = for_zip, passes_failures
        return view

    def _for_inputs_of(self, node: Node) -> ReaderFactory:
        if isinstance(node, Zip):
            is_before_zip = node.keeps_pairs(self.epoch)
        else:  # an `IndexOp` never looks at its elements
            is_before_zip = self._for_zip and isinstance(node, IndexOp)
            is_before_zip &= not isinstance(node, Batch) and not node.input_names
        return self._view(is_before_zip, is_before_zip and self._for_zip)

    def _open_stage(self, stage: Stage, pass_key: int, snapshot: StageSnapshot | None) -> Reader:
        position, skip, save_point, mark = snapshot or StageSnapshot(0, 0)
        stage_pass = self._stage_pass(stage, pass_key, position, skip, self._for_zip)
        if stage.input and stage.is_given_elements:
            readers = self._view() if stage.expansion else self
            source = SnapshotLog(readers, stage.input, pass_key, save_point, position, mark)
            return ElementReader(stage_pass, source)
        size = epoch_of_pass(self.epoch, pass_key).length(stage.input) if stage.input else 1
        # An iterable source isn't opened early: it may not support two iterators at once.
        reader = RangeReader(stage_pass, size - position, asks_at_once=stage.input is not None)
        self._ranges.add(reader)
        return reader

    def _stage_pass(
        self, stage: Stage, pass_key: int, position: int, skip: int, for_zip: bool
    ) -> StagePass:
        spec = self.plan.for_pass(pass_key).task_spec(self.epoch.number, pass_key, position)
        lane = self._open_lane(stage)
        return StagePass(stage, self.epoch, lane, spec, skip, self.left_out, for_zip)

    def _open_lane(self, stage: Stage) -> Lane:
        ahead = stage.expansion.parts_ahead if stage.expansion else 0
        # Later stages first, since their results are the nearest to being wanted.
        priority = self.lanes.priority + stage.distance
        options = self.lanes._replace(
            priority=priority,
            prefetch=ahead,
            has_elements=True,
            fewest=fewest_positions(stage.concurrent),
        )
        executor = self._in_this_process if stage.is_light else self.executor
        lane = opened(executor, self.plan.graph.numbers[stage.output], options)
        self._opened_lanes[lane] = None
        return lane
