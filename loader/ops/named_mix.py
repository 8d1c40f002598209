"""`mix` with named inputs: weights by size, schedules, and weights that change on a resume."""

import math
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from feedline.graph.contexts import ALL_SHARDS, EpochContext, Remix, TaskContext
from feedline.graph.graph import Graph
from feedline.graph.node import ENDLESS, Node, OpKind
from feedline.graph.origin_codes import OriginCode
from feedline.graph.progress import InputTotals, MixPosition
from feedline.graph.random_keys import Indices, derive, name_key
from feedline.graph.reader import Item
from feedline.graph.rows import Rows
from feedline.graph.sequence import SequenceState, Stream
from feedline.ops.combining import Merge, Routing, Stop
from feedline.ops.maps import Annotate
from feedline.ops.mix_pass import MixPass, gave_nothing
from feedline.ops.schedule import PhasedSchedule
from feedline.ops.slicing import read_passes
from feedline.ops.weights import Weights, named_weights, phases_of


class _Size(Annotate):
    """Pairs each element of an input with its size, in the workers."""

    def __init__(self, source: Node, function: Callable[[Any], float]) -> None:
        super().__init__(source, "mix", function)
        if function is len:
            self.user_code = ()

    def annotated(self, value: Any) -> tuple[float, Any]:
        size = self.function(value)
        number = size.item() if getattr(size, "ndim", None) == 0 else size
        if type(number) not in (int, float) or not 0 <= number < math.inf:
            raise ValueError(f"size must return a number, 0 or more, not {reprlib.repr(size)}.")
        return number, value


class NamedMix(Merge):
    """Its inputs are in the order of their names, and known to states by a key of each name.

    So neither the order of the user's dict nor an added input changes what the others give.
    """

    name = "mix"
    varies = True

    def __init__(
        self,
        inputs: Mapping[str, Node],
        weights: Any,
        stop: Stop,
        size: Callable[[Any], float] | None,
    ) -> None:
        self.input_names = names = tuple(sorted(inputs))
        self.weights = named_weights(weights, names)
        copies = [Graph(inputs[name]).copied() for name in names]
        super().__init__(*(copies if size is None else [_Size(node, size) for node in copies]))
        self.stop = stop
        self.by_size = size is not None
        if self.by_size:
            self.random_access, self.kind = False, OpKind.SEQUENCE
        self.name_keys = [name_key(name) for name in names]
        self._numbers = {key: number for number, key in enumerate(self.name_keys)}
        to_the_end = [inputs[name].endless for name in self.weights[-1][1]]
        self.endless = stop == "never" or (all if stop == "first" else any)(to_the_end)

    def order_arguments(self) -> dict[str, Any]:
        # States hold the names and weights apart from these, since a remix may change them.
        return {"named": True, "stop": self.stop, "by_size": self.by_size}

    def reads(self, number: int) -> Node:
        return self.inputs[self._numbers[number]]

    def reads_once(self, source: Node) -> bool:
        return self.stop == "first" or source.endless

    def remixes(self, epoch: EpochContext) -> list[tuple[Weights, int]]:
        """Its weights in this epoch, each with the number of elements after which they change."""

        def end(remix: Remix) -> int:
            return remix.ends.get(ALL_SHARDS, remix.ends.get(str(epoch.settings.rank), 0))

        number = epoch.graph.saved_numbers[self]
        earlier = [(r.weights, end(r)) for r in epoch.settings.remixes if r.node == number]
        return [*earlier, (self.weights, ENDLESS)]

    def phases(
        self, epoch: EpochContext, weights: Weights
    ) -> Iterator[tuple[float, float, list[float]]]:
        # A schedule's amounts are those of all shards together.
        ways = epoch.settings.world_size if self.sharded else 1
        return phases_of(weights, self.input_names, ways)

    def schedule(self, epoch: EpochContext) -> PhasedSchedule:
        """The turns, if weights count elements."""
        phases, begin = [], 0
        for weights, until in self.remixes(epoch):
            for start, end, shares in self.phases(epoch, weights):
                if (first := max(math.ceil(start), begin)) < min(end, until):
                    phases.append((first, shares))
            begin = until
        return PhasedSchedule(phases)

    def retirements(self, epoch: EpochContext) -> list[float]:
        """For each input, the amount from which its weight stays 0."""
        ends = [0.0] * len(self.inputs)
        for _, end, shares in self.phases(epoch, self.weights):
            ends = [end if share else old for share, old in zip(shares, ends, strict=True)]
        return ends

    def size(self, epoch: EpochContext) -> int | None:
        if self.by_size:
            return ENDLESS if self.endless else None
        return super().size(epoch)

    def size_given(self, epoch: EpochContext, sizes: list[int]) -> int:
        # Where each input is first asked for an element that it doesn't have.
        schedule = epoch.table(self.schedule)
        ends = [schedule.position(number, size) for number, size in enumerate(sizes)]
        if self.stop == "first":
            return min(ends)
        for name, size, end in zip(self.input_names, sizes, ends, strict=True):
            if not size and end < ENDLESS:
                raise gave_nothing(name)
        if self.stop == "never":
            return ENDLESS
        return math.ceil(max(map(min, ends, self.retirements(epoch))))

    def input_counts(self, epoch: EpochContext, count: int) -> list[int]:
        return epoch.table(self.schedule).counts(count)

    def totals(self, epoch: EpochContext, position: MixPosition) -> Sequence[InputTotals]:
        if not self.random_access:
            return position.inputs
        counts = self.input_counts(epoch, position.elements)
        return [
            InputTotals(name, given, given, -(-given // epoch.length(node)))
            for name, node, given in zip(self.input_names, self.inputs, counts, strict=True)
            if given
        ]

    def routing_given(self, epoch: EpochContext, sizes: list[int]) -> Routing:
        return epoch.table(self.schedule).route

    def _read_input(self, context: TaskContext, number: int, index: Indices, pass_key: int) -> Rows:
        # Seeded for a whole batch, an input's draws would depend on the other inputs.
        with context.seeding(None):
            own_key = derive(pass_key, self.name_keys[number])
            return read_passes(context, self.inputs[number], index, own_key)

    def first_pass_keys(self, pass_key: int) -> dict[int, int]:
        shares = self.weights[0][1]
        keys = map(name_key, sorted(shares, key=shares.get, reverse=True))
        return {key: self.input_pass_key(pass_key, key, 0) for key in keys}

    @staticmethod
    def input_pass_key(pass_key: int, name_key: int, number: int) -> int:
        """The key of an input's pass with this number. `read_passes` derives the same."""
        return derive(derive(pass_key, name_key), number)

    def stream(self, state: SequenceState) -> Stream:
        return MixPass(self, state).stream()

    def assemble(self, members: Sequence[Item], detail: int) -> tuple[Any, OriginCode]:
        return members[0].value[1], members[0].origin
