"""Where every operation stood at a state's own position, and not only at its save point."""

import contextlib
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from feedline.errors import StateError
from feedline.graph.contexts import Runtime
from feedline.graph.graph import Graph
from feedline.graph.node import Node, OneToOne, Selection
from feedline.graph.random_keys import derive
from feedline.graph.reader import Item, Pending, copied
from feedline.graph.snapshot import Address, SavePoint, SequenceSnapshot, Snapshot, StageSnapshot
from feedline.ops.slicing import Repeat
from feedline.plan.plan import Plan
from feedline.plan.step_ranges import EpochPosition
from feedline.stream.epoch_readers import EpochReaders
from feedline.stream.lane import LaneOptions, Meter
from feedline.stream.local import LocalExecutor
from feedline.stream.recompute import Recomputation
from feedline.stream.snapshot_log import SnapshotLog, require_mark

# Where an operation stands, whatever maps and filters follow it: None at its start, a count with
# random access, an `Expanding`, or a sequence operation's snapshot with its inputs' places in it.
Place = Any


class Expanding(NamedTuple):
    """The expansion's next input is at `input`, and its first `skip` outputs are done."""

    input: Place
    skip: int
    # From which the stage reads that input again.
    snapshot: StageSnapshot


_REFUSED = "remix=True can't make this change within an epoch"
# These operations choose the same positions whatever the elements are, unless some are left out.
_BLIND = "shuffle", "take", "skip", "repeat", "batch", "concat", "mux", "sharding_filter"


def is_refusal(error: Exception) -> bool:
    return str(error).startswith(_REFUSED)


def refusal(reason: str) -> StateError:
    return StateError(
        f"{_REFUSED}: {reason}. Or begin an epoch with set_epoch, in place of the load."
    )


def before_maps(node: Node) -> Node:
    while isinstance(node, OneToOne | Selection):
        node = node.input
    return node


def pass_key_at(plan: Plan, position: EpochPosition) -> int:
    key, counters = 0, position.counters or (0,) * len(plan.counting)
    if len(counters) > len(plan.counting):
        raise refusal(
            "the state stands within a list that the epoch's last two steps divide. Load the state "
            "of another step"
        )
    for node, counter in zip(plan.counting, counters, strict=True):
        key = derive(key, counter) if isinstance(node, Repeat) else key
    return key


class LocalReading:
    """Reads a little of one epoch, or of one of its shards, in this process."""

    def __init__(
        self, plan: Plan, epoch: int, stand_ins: Collection[Node] = (), bad_samples: int = 0
    ) -> None:
        self.plan, self.epoch = plan, plan.epoch(epoch)
        # A state doesn't count the bad samples of a rank's own share, nor does an old format.
        is_uncounted = plan.graph.output.sharded or plan.settings.as_written
        self.may_have_skipped = bad_samples or (is_uncounted and plan.settings.on_error != "raise")
        # Whether marks have confirmed all that was read in order to catch up.
        self.is_confirmed = True
        self._stand_ins = stand_ins
        self._runtime = Runtime(plan.graph)

    def place_at(self, position: EpochPosition) -> Place:
        if self.plan.stream is None:
            return position.samples
        start = position.save_point.parsed if position.save_point else None
        key = pass_key_at(self.plan, position)
        return self._caught_up(self.plan.stream, key, start, position.samples, position.mark, True)

    def first_output(self, node: Node, pass_key: int, snapshot: Snapshot | None) -> Item | None:
        with self._readers() as readers:
            reader = readers.open(node, pass_key, snapshot)
            while isinstance(found := reader.poll(), Pending):
                found.wait(None)
            return found

    def still_given(self, addresses: Sequence[Address]) -> dict[Address, Item]:
        """Those of the elements that no filter leaves out."""
        with self._readers() as readers:
            again = Recomputation(self.plan, readers, readers._open_lane, False, may_be_gone=True)
            given = {}
            for found in again.make(addresses):
                if isinstance(found, Pending):
                    found.wait(None)
                else:
                    given[found.address] = copied(found)
            return given

    def _readers(self) -> "contextlib.closing[EpochReaders]":
        executor = LocalExecutor(self.plan, self._runtime, Meter())
        readers = EpochReaders(self.plan, self.epoch, self._runtime, executor, LaneOptions())
        return contextlib.closing(readers)

    def _caught_up(
        self,
        node: Node,
        key: int,
        start: SavePoint | None,
        count: int,
        mark: int | None,
        is_split: bool = False,
    ) -> Place:
        start = start or SavePoint()
        if start.elements < count:
            self._require_functions(node)
            self.is_confirmed &= mark is not None
            with self._readers() as readers:
                log = SnapshotLog(readers, node, key, start, count, None if is_split else mark)
                while pending := log.catch_up():
                    pending.wait(None)
                require_mark(mark if is_split else None, log.mark())
                start = log.save_point()
        return self._place(node, key, start.snapshot)

    def _place(self, node: Node, key: int, snapshot: Snapshot | None) -> Place:
        if isinstance(snapshot, SequenceSnapshot):
            reads = node.reads  # type: ignore[attr-defined]
            inputs = [
                at._replace(snapshot=self._place(reads(at.number), at.pass_key, at.snapshot))
                for at in snapshot.inputs
            ]
            return snapshot._replace(inputs=inputs)
        if not isinstance(snapshot, StageSnapshot):
            return snapshot
        stage, (inner, skip, start, mark) = self.plan.stages[node], snapshot
        if stage.input and stage.is_given_elements:
            if skip:  # the element that the expansion is in has to be read again as well
                self._require_functions(stage.input)
            inner = self._caught_up(stage.input, key, start, inner, mark)
        return Expanding(inner, skip, snapshot._replace(skip=0)) if stage.expansion else inner

    def _require_functions(self, node: Node) -> None:
        """Catching up takes every function that decides which elements come."""
        for each in Graph(node).nodes:
            is_blind = isinstance(each, OneToOne) or each.name in _BLIND
            if is_blind and not self.may_have_skipped:
                continue
            if gone := [n for n in Graph(each).nodes if n in self._stand_ins]:
                why = "which may have left out bad samples, and " * is_blind
                raise refusal(
                    f"a {gone[-1].name} is gone, {why}without which it can't tell what was "
                    "delivered. Keep it"
                )
