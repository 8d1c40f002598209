"""What a loader tells of its batches and its time, in classes to which fields can be added."""

import time
import warnings
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline.errors import FeedlineWarning
from feedline.graph.failure import Failure
from feedline.graph.graph import Graph
from feedline.graph.origins import Lazy, Origin, OriginCodes
from feedline.graph.random_keys import Indices
from feedline.ops.mixing.mix import Mix
from feedline.plan.plan import Plan
from feedline.plan.step_ranges import ShardPosition
from feedline.protocol.timing import ENCODING, SEQUENCING
from feedline.state import mixes
from feedline.state.cursor import Cursor
from feedline.stream.lane import Meter
from feedline.terminal import plain


@dataclass(frozen=True)
class InputStats:
    """`size` is what the weights count. `passes` over the input have begun."""

    elements: int = 0
    size: float = 0
    passes: int = 0


class MixMeter:
    """Keeps the latest batch's position, which the cursor loses when a shard or the epoch ends."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._shards: dict[int, ShardPosition] = {}
        self.note(cursor)

    def note(self, cursor: Cursor) -> None:
        if cursor.steps <= self._cursor.steps or cursor.epoch != self._cursor.epoch:
            self._shards = {}
        self._cursor = cursor
        self._shards.update((each.shard, each) for each in cursor.position.shards if each.position)

    def totals(self, plan: Plan) -> dict[str, InputStats]:
        graph = plan.graph
        scopes = {mix: graph.scopes[mix] for mix in graph.nodes if mix in graph.counted}
        totals = {
            "/".join((*scope, name)): InputStats()
            for mix, scope in scopes.items()
            for name in mix.input_names
        }
        position = self._cursor.position._replace(shards=tuple(self._shards.values()))
        for _, epoch, at in mixes.positions(plan, self._cursor._replace(position=position)):
            mix = graph.saved_nodes[at.node]
            assert isinstance(mix, Mix)
            for name, elements, size, passes in mix.totals(epoch, at):
                old = totals[path := "/".join((*scopes[mix], name))]
                totals[path] = InputStats(
                    old.elements + elements, old.size + size, max(old.passes, passes)
                )
        return totals


# Less work isn't worth sharing, and may be one pause, as for the garbage collector.
_SECONDS_TO_JUDGE = 10


def warn_of_repeated_work(plan: Plan, meter: Meter) -> bool:
    """Returns whether the matter is settled, by a warning or because there is no such work."""
    if not plan.stream or plan.world_size == 1 or plan.rank:
        return True
    if meter.in_tasks < _SECONDS_TO_JUDGE:
        return False
    before_split = [SEQUENCING, *(plan.graph.numbers[node] for node in Graph(plan.stream).nodes)]
    repeated = sum(meter.in_operations.get(number, 0) for number in before_split) / meter.in_tasks
    if repeated >= 0.5:
        warnings.warn(
            f"Each of the {plan.world_size} ranks runs this pipe up to {plan.stream.label} on all "
            f"of the data, which is {repeated:.0%} of its work. Pass share=True to do that once a "
            "host, with the same batches, or use sharding_filter(shards=n) to divide it.",
            FeedlineWarning,
            stacklevel=1,
        )
    return True


@dataclass(frozen=True, repr=False)
class Stats:
    """Totals since the first batch was asked for. It prints as a table.

    `operations` has the seconds of each, summed over the workers. `transfer` is the seconds spent
    encoding and decoding the `bytes` of results, and `other` those of Feedline's bookkeeping.
    Of the `elapsed` seconds the trainer `waited` this many for its `batches`.

    `inputs` has, by name, what each input of a mix has given in the latest batch's epoch.
    """

    batches: int
    elapsed: float
    waited: float
    operations: dict[str, float]
    transfer: float
    bytes: int
    other: float
    inputs: dict[str, InputStats] = field(default_factory=dict)

    def __repr__(self) -> str:
        transfer = f"transfer of {self.bytes / 1e6:,.1f} MB"
        rows = [*self.operations.items(), (transfer, self.transfer), ("other", self.other)]
        width, total = max(len(name) for name, _ in rows), sum(each for _, each in rows) or 1
        lines = [f"{'Work':{width}}   Seconds  ms/batch  Share"]
        for name, seconds in rows:
            each = 1000 * seconds / max(self.batches, 1)
            lines.append(f"{name:{width}} {seconds:9.2f} {each:9.2f} {seconds / total:6.0%}")
        lines.append(
            f"The trainer waited {self.waited:.2f} s of {self.elapsed:.2f} s "
            f"({self.waited / (self.elapsed or 1):.0%}) for {self.batches:,} batches."
        )
        return "\n".join(lines + self._input_lines())

    def _input_lines(self) -> list[str]:
        if not self.inputs:
            return []
        names = list(map(plain, self.inputs))
        width = max(map(len, ["Input", *names]))
        lines = ["", f"{'Input':{width}} {'Elements':>15} {'Size':>19}  Passes"]
        for name, each in zip(names, self.inputs.values(), strict=True):
            lines.append(f"{name:{width}} {each.elements:15,} {each.size:19,.0f} {each.passes:7,}")
        return lines


def operation_names(graph: Graph) -> list[str]:
    """By node number, the label of the user's operation, unique and free of control codes."""
    labels = {node: plain(node.label) for node in graph.operations.values()}
    counts, seen, names = Counter(labels.values()), Counter[str](), {}
    for node, label in labels.items():
        seen[label] += 1
        names[node] = f"{label} #{seen[label]}" if counts[label] > 1 else label
    return [names[graph.operations[node]] for node in graph.nodes]


def summarize(meter: Meter, graph: Graph, inputs: dict[str, InputStats]) -> Stats:
    names, measured = operation_names(graph), dict(meter.in_operations)
    encoding = measured.pop(ENCODING, 0.0)
    sequencing = measured.pop(SEQUENCING, None)
    operations: dict[str, float] = {}
    for number in sorted(measured):
        operations[names[number]] = operations.get(names[number], 0) + measured[number]
    other = meter.in_tasks - encoding - (sequencing or 0) - sum(measured.values())
    in_trainer = max(meter.in_next - meter.blocked - meter.decoding, 0)
    # Sequence operations are generators that call each other, so they are timed as one.
    ordered = [name for name, node in zip(names, graph.nodes, strict=True) if node.runs_in_order]
    is_in_trainer = bool(ordered) and sequencing is None
    if sequencing is not None:
        operations[f"{', '.join(ordered) or 'the split'} in the sequencer"] = max(sequencing, 0)
    elif ordered:
        operations[f"{', '.join(ordered)} in the trainer"] = in_trainer
    return Stats(
        meter.batches,
        time.perf_counter() - meter.started_at if meter.in_next else 0,
        meter.in_next,
        operations,
        encoding + meter.decoding,
        meter.bytes,
        max(other, 0) + (0 if is_in_trainer else in_trainer),
        inputs,
    )


class _Coded:
    """Keeps origins out of `vars` and `asdict`, which hold plain data.

    While there are `_codes`, `_origins` is as the step had them. Afterwards it is the list.
    """

    __slots__ = ("_codes", "_origins")
    _codes: OriginCodes | None
    _origins: Any


@dataclass
class BatchInfo(_Coded):
    """`index` holds the source index of each row; the last `padding` rows are filler."""

    epoch: int
    step: int
    index: Indices
    padding: int

    @property
    def origins(self) -> list[list[Origin]]:
        """For each row, the origin of each sample in it."""
        if codes := getattr(self, "_codes", None):
            coded = self.index if self._origins is None else self._origins
            self._codes, self._origins = None, codes.by_row(coded)
        return getattr(self, "_origins", [])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, BatchInfo):
            return NotImplemented
        return all(map(np.array_equal, vars(self).values(), vars(other).values()))

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return vars(self), {"_origins": self.origins}


@dataclass(frozen=True)
class BadSample:
    """The operation `stage` failed on this source `index`. `where` is its file or key, if known."""

    index: int
    stage: str
    message: str
    where: str

    @classmethod
    def of(cls, failure: Failure, codes: OriginCodes) -> "BadSample":
        bad = cls(failure.index, failure.stage, failure.message, failure.where)
        object.__setattr__(bad, "_origins", failure.origins(codes))
        return bad

    @property
    def origins(self) -> list[Origin]:
        """Where the sample came from, or each of the samples in the element that failed."""
        lazy: Lazy | None = getattr(self, "_origins", None)
        return lazy.value if lazy else []
