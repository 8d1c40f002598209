"""The readers of one epoch. Sequence operations run in this process, and stages in workers."""

from collections.abc import Sequence
from functools import cached_property, partial
from weakref import WeakKeyDictionary, WeakSet

from feedline.graph.contexts import EpochContext, Runtime
from feedline.graph.failure import BadSampleError, Failure
from feedline.graph.graph import Graph
from feedline.graph.node import Node
from feedline.graph.reader import Item, Reader
from feedline.graph.sequence import SequenceOp
from feedline.graph.snapshot import Address, Snapshot, StageSnapshot
from feedline.ops.growth import epoch_of_pass
from feedline.plan.plan import Plan
from feedline.plan.stages import Stage
from feedline.stream.lane import Executor, Lane, LaneOptions
from feedline.stream.local import LocalExecutor
from feedline.stream.meter import Meter
from feedline.stream.recompute import Recomputation
from feedline.stream.snapshot_log import SnapshotLog
from feedline.stream.stage_reader import ElementReader, RangeReader, StagePass


class EpochReaders:
    """Opens a reader on any node of a plan, and gathers the bad samples that readers leave out."""

    def __init__(
        self,
        plan: Plan,
        epoch: EpochContext,
        runtime: Runtime,
        executor: Executor,
        lanes: LaneOptions,
    ) -> None:
        """`lanes` gives the group and the first priority of its lanes."""
        self.epoch = epoch
        self.runtime = runtime
        self._plan = plan
        self._executor = executor
        self._options = lanes
        # Unlike sets, these are closed in the same order every time, so a simulation repeats.
        self._lanes: WeakKeyDictionary[Lane, None] = WeakKeyDictionary()
        self._readers: WeakKeyDictionary[Reader, None] = WeakKeyDictionary()
        self._ranges: WeakSet[RangeReader] = WeakSet()
        self._tolerated: list[tuple[Stage, Failure]] = []
        self._bad_samples = 0

    @property
    def is_nearly_done(self) -> bool:
        return all(reader.is_nearly_done for reader in self._ranges)

    def open(self, node: Node, pass_key: int, snapshot: Snapshot | None = None) -> Reader:
        if node.runs_in_order:
            assert isinstance(node, SequenceOp)
            reader = node.open(self, pass_key, snapshot)
        else:
            assert isinstance(snapshot, StageSnapshot | None)
            reader = self._open_stage(self._plan.stages[node], pass_key, snapshot)
        self._readers[reader] = None
        return reader

    def expand(self, node: Node, pass_key: int, item: Item, skip: int) -> Reader:
        return ElementReader(self._stage_pass(self._plan.stages[node], pass_key, 0, skip), item)

    def recompute(self, addresses: Sequence[Address]) -> list[Item]:
        return self._recomputation.items(addresses) if addresses else []

    def take_tolerated(self) -> tuple[Failure, ...]:
        """The bad samples that were left out since the last call."""
        tolerated, self._tolerated = self._tolerated, []
        return tuple([failure for _, failure in tolerated])

    def forget_replayed(self) -> None:
        """After a resume has caught up: don't list again what was listed before the checkpoint.

        A stage that is read ahead, or that reports a whole task's batches at once, may have met
        later samples too. Its bad samples are kept, since twice is better than never.
        """
        self._tolerated = [
            (stage, failure)
            for stage, failure in self._tolerated
            if stage.distance or any(node.batched for node in Graph(stage.output).nodes)
        ]

    def close(self) -> None:
        for reader in list(self._readers):
            reader.close()
        for lane in list(self._lanes):
            lane.close()

    @cached_property
    def _recomputation(self) -> Recomputation:
        return Recomputation(self._plan, self, self._open_lane)

    @cached_property
    def _in_this_process(self) -> LocalExecutor:
        # With a meter of its own, since its time is counted with that of the sequence operations.
        return LocalExecutor(self._plan, self.runtime, Meter())

    def _open_stage(self, stage: Stage, pass_key: int, snapshot: StageSnapshot | None) -> Reader:
        position, skip, save_point, mark = snapshot or StageSnapshot(0, 0)
        stage_pass = self._stage_pass(stage, pass_key, position, skip)
        if stage.input and stage.is_given_elements:
            source = SnapshotLog(self, stage.input, pass_key, save_point, position, mark)
            return ElementReader(stage_pass, source)
        size = epoch_of_pass(self.epoch, pass_key).length(stage.input) if stage.input else 1
        # An iterable source isn't opened early: it may not support two iterators at once.
        reader = RangeReader(stage_pass, size - position, asks_at_once=stage.input is not None)
        self._ranges.add(reader)
        return reader

    def _stage_pass(self, stage: Stage, pass_key: int, position: int, skip: int) -> StagePass:
        return StagePass(
            lane=self._open_lane(stage),
            spec=self._plan.for_pass(pass_key).task_spec(self.epoch.number, pass_key, position),
            skip=skip,
            node=self._plan.graph.saved_numbers[stage.output],
            expands=stage.expansion is not None,
            counted=stage.input if stage.input in self._plan.graph.counted else None,
            tolerate=partial(self._tolerate, stage),
        )

    def _open_lane(self, stage: Stage) -> Lane:
        number = self._plan.graph.numbers[stage.output]
        ahead = stage.expansion.parts_ahead if stage.expansion else 0
        # Later stages first, since their results are the nearest to being wanted.
        priority = self._options.priority + stage.distance
        options = self._options._replace(priority=priority, prefetch=ahead, has_elements=True)
        if stage.is_light:
            lane = self._in_this_process.open_light_lane(number)
        else:
            lane = self._executor.open_lane(number, options)
        self._lanes[lane] = None
        return lane

    def _tolerate(self, stage: Stage, failure: Failure) -> None:
        node = stage.output
        could_differ = self.epoch.is_read_by_all_ranks(node) and not failure.is_in_data
        if self.epoch.settings.on_error == "raise" or not failure.can_skip or could_differ:
            raise BadSampleError(failure)
        # Before a sharding_filter every shard meets the same bad samples. The first lists them.
        if node.sharded or not (self._plan.shards and self.epoch.settings.rank):
            self._tolerated.append((stage, failure))
        self._bad_samples += 1
        if self._bad_samples > self.epoch.settings.max_errors:
            raise BadSampleError(failure)
