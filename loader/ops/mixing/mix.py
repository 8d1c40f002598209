"""`mix`: weights by count or size, schedules, and weights that change on a resume.

MERGED: A fixed order of turns in proportion to weights, with random access in both directions.
"""

import math
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np

from feedline.errors import ArgumentError
from feedline.graph.contexts import ALL_SHARDS, EpochContext, Remix, TaskContext
from feedline.graph.graph import Graph
from feedline.graph.node import ENDLESS, Node, OpKind
from feedline.graph.origins import OriginCode
from feedline.graph.progress import InputTotals, MixPosition
from feedline.graph.random_keys import Indices, derive, name_key
from feedline.graph.reader import Item
from feedline.graph.rows import Rows
from feedline.graph.sequence import SequenceState, Stream
from feedline.ops.combining import Merge, Routing, checked_operations
from feedline.ops.maps import Annotate
from feedline.ops.mixing.mix_pass import MixPass, gave_nothing
from feedline.ops.sampling import checked_weights
from feedline.ops.sizes import size_of
from feedline.ops.slicing import read_passes

# Small enough for products of two to fit in int64, and divisible by 2, 3, ..., 12.
_RESOLUTION = 27720 * 32768


class Schedule:
    """Says which input of a mix gives each element, in proportion to the weights.

    The turns are split between two halves of the inputs as evenly as the weights allow, and each
    half's turns are split again in the same way. The halves form a binary tree, laid out as a heap:
    entry n has the halves 2n and 2n + 1. So that all leaves lie at one depth, an input that stands
    alone higher up is continued by entries whose first half gets every turn.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        total = sum(weights)
        self.proportions = [round(weight / total, 9) for weight in weights]
        self._depth = (len(weights) - 1).bit_length()
        # By entry: its first half's turns out of `_RESOLUTION`; and for a leaf, its input.
        self._shares = np.full(1 << self._depth, _RESOLUTION)
        self._inputs = np.zeros(2 << self._depth, np.int64)
        self._leaves: list[int] = []
        self._divide(weights, 1)

    def _divide(self, weights: Sequence[float], entry: int) -> None:
        if middle := len(weights) // 2:
            share = round(sum(weights[:middle]) / sum(weights) * _RESOLUTION)
            self._shares[entry] = min(max(share, 1), _RESOLUTION - 1)
            self._divide(weights[:middle], 2 * entry)
            self._divide(weights[middle:], 2 * entry + 1)
        else:
            leaf = entry << (self._depth + 1 - entry.bit_length())
            self._inputs[leaf] = len(self._leaves)
            self._leaves.append(leaf)

    def route(self, turns: Indices) -> tuple[Indices, Indices]:
        """For each turn, whose it is and how many that input has had before."""
        entries = np.ones_like(turns)
        for _ in range(self._depth):
            shares = self._shares[entries]
            periods, rest = np.divmod(turns, _RESOLUTION)
            in_period, remainder = np.divmod(rest * shares + _RESOLUTION // 2, _RESOLUTION)
            first_half_turns = periods * shares + in_period
            is_second = remainder + shares < _RESOLUTION
            turns = np.where(is_second, turns - first_half_turns, first_half_turns)
            entries = 2 * entries + is_second
        return self._inputs[entries], turns

    def counts(self, turns: int) -> list[int]:
        """How many of the first so many turns each input gets."""
        by_entry = [0, turns]
        for entry, share in enumerate(self._shares[1:].tolist(), 1):
            first_half = (by_entry[entry] * share + _RESOLUTION // 2) // _RESOLUTION
            by_entry += first_half, by_entry[entry] - first_half
        return [by_entry[leaf] for leaf in self._leaves]

    def position(self, number: int, earlier: int) -> int:
        """The turn that input `number` gets after it has had `earlier` turns."""
        entry, turn, half = self._leaves[number], earlier, _RESOLUTION // 2
        while entry > 1 and earlier < ENDLESS:
            entry, is_second = divmod(entry, 2)
            share = int(self._shares[entry])
            if is_second:
                turn = (turn * _RESOLUTION + half) // (_RESOLUTION - share)
            else:
                turn = ((turn + 1) * _RESOLUTION - half - 1) // share
        return turn


class _Phase(NamedTuple):
    """`schedule` shares the turns from `start` among `inputs`. All had `earlier` turns before."""

    start: int
    inputs: Indices
    schedule: Schedule
    earlier: Indices


class PhasedSchedule:
    """A `Schedule` whose weights change at given turns, and may be 0."""

    def __init__(self, phases: Sequence[tuple[int, Sequence[float]]]) -> None:
        self._phases: list[_Phase] = []
        self._starts: list[int] = []
        for start, weights in phases:
            earlier = np.array(self.counts(start) if start else [0] * len(weights))
            schedule = Schedule([weight for weight in weights if weight])
            self._phases.append(_Phase(start, np.flatnonzero(weights), schedule, earlier))
            self._starts.append(start)

    def route(self, turns: Indices) -> tuple[Indices, Indices]:
        inputs, earlier = np.empty_like(turns), np.empty_like(turns)
        numbers = np.searchsorted(self._starts, turns, "right") - 1
        for number in range(numbers.min(), numbers.max() + 1):
            phase, here = self._phases[number], numbers == number
            whose, in_phase = phase.schedule.route(turns[here] - phase.start)
            inputs[here] = whose = phase.inputs[whose]
            earlier[here] = phase.earlier[whose] + in_phase
        return inputs, earlier

    def counts(self, turns: int) -> list[int]:
        phase = self._phases[bisect_right(self._starts, turns) - 1]
        counts = phase.earlier.copy()
        counts[phase.inputs] += phase.schedule.counts(turns - phase.start)
        return list(counts.tolist())

    def position(self, number: int, earlier: int) -> int:
        """As `Schedule.position`, or `ENDLESS` if that turn never comes."""
        phase = next(p for p in reversed(self._phases) if p.earlier[number] <= earlier)
        if earlier >= ENDLESS or number not in phase.inputs:
            return ENDLESS
        inner = int(np.searchsorted(phase.inputs, number))
        return phase.start + phase.schedule.position(inner, earlier - int(phase.earlier[number]))


# For each phase, the amount at which it begins, and by name the shares that aren't 0. It is made of
# lists, so that it equals what comes back from JSON.
Weights = list[list[Any]]

_LARGEST = sys.float_info.max
_EXAMPLE = '[(0, {"web": 1}), (2e9, {"web": 3, "code": 1})]'


def named_weights(weights: Any, names: Sequence[str]) -> Weights:
    """What the user gave, checked: a dict by name, or a schedule of such."""
    phases = [(0, weights)] if isinstance(weights, Mapping) else weights
    if not isinstance(phases, list | tuple) or not phases or not all(map(_is_phase, phases)):
        raise ArgumentError(
            f"mix: named inputs need a dict of weights by name, or a schedule such as {_EXAMPLE}."
        )
    starts = [float(start) if abs(start) <= _LARGEST else math.inf for start, _ in phases]
    if starts[0] or not all(earlier < later < math.inf for earlier, later in pairwise(starts)):
        raise ArgumentError(
            f"mix: a schedule's amounts must begin at 0 and rise, as in {_EXAMPLE}, not {starts}."
        )
    named = {name for _, by_name in phases for name in by_name}
    if unknown := sorted(named.difference(names), key=repr):
        raise ArgumentError(
            f"mix: there is a weight for {unknown[0]!r}, but no input of that name. Add it, or "
            "correct the name."
        )
    if missing := set(names).difference(named):
        raise ArgumentError(f"mix: input {min(missing)!r} has no weight. Give it one, or 0.")
    return [[start, _shares(phase[1])] for start, phase in zip(starts, phases, strict=True)]


def listed_weights(weights: Any, count: int) -> Weights:
    """Those of a list of inputs, each of which has its place for a name."""
    shares = checked_weights("mix", weights, count).tolist()
    return [[0.0, {str(place): share for place, share in enumerate(shares) if share}]]


def _is_phase(phase: Any) -> bool:
    is_pair = isinstance(phase, list | tuple) and len(phase) == 2
    return is_pair and isinstance(phase[0], Real) and isinstance(phase[1], Mapping)


def _shares(by_name: Mapping[str, Any]) -> dict[str, float]:
    names = sorted(by_name)
    weights = checked_weights("mix", [by_name[name] for name in names], len(names)).tolist()
    total = math.fsum(weights)
    # Rounded, so that 3:1 and 0.6:0.2 are the same weights.
    return {name: float(f"{w / total:.12g}") for name, w in zip(names, weights, strict=True) if w}


def phases_of(
    weights: Weights, names: Sequence[str], ways: int
) -> Iterator[tuple[float, float, list[float]]]:
    """Each phase's start and end, and every input's share, for one of so many shards of a mix."""
    bounds = pairwise([*(start / ways for start, _ in weights), math.inf])
    for (start, end), (_, shares) in zip(bounds, weights, strict=True):
        yield start, end, [shares.get(name, 0.0) for name in names]


Stop = Literal["first", "all", "never"]

# Beside a larger one, the other elements would vanish from the totals.
_LARGEST_SIZE = 2**53


class _Size(Annotate):
    """Pairs each element of an input with its size, in the workers."""

    def __init__(self, source: Node, function: Callable[[Any], float]) -> None:
        super().__init__(source, "mix", function)
        if function is len:
            self.user_code = ()

    def annotated(self, value: Any) -> tuple[float, Any]:
        if (size := size_of(self.function, value)) > _LARGEST_SIZE:
            raise ValueError(f"{size:g} can't be a size, since the limit is 2**53. Scale it down.")
        return size, value


class Mix(Merge):
    """Takes from its inputs in the order of a schedule.

    Named inputs are in the order of their names, and known to states by a key of each name. So
    neither the order of the user's dict nor an added input changes what the others give. Those
    of a list are known by their places.
    """

    name = "mix"

    def __init__(
        self,
        inputs: Mapping[str, Node] | Sequence[Node],
        weights: Any,
        stop: Stop,
        size: Callable[[Any], float] | None,
    ) -> None:
        if isinstance(inputs, Mapping):
            self.input_names = self.labels = tuple(sorted(inputs))
            self.weights = named_weights(weights, self.labels)
            self.name_keys = list(map(name_key, self.labels))
            checked_operations(self.name, inputs.values())  # before they are copied
            nodes = [Graph(inputs[name]).copied() for name in self.labels]
        else:
            self.weights = listed_weights(weights, len(inputs))
            self.labels = tuple(self.weights[0][1])
            self.name_keys = list(range(len(self.labels)))
            nodes = [inputs[int(label)] for label in self.labels]
        super().__init__(*(nodes if size is None else [_Size(node, size) for node in nodes]))
        self.stop = stop
        self.varies = bool(self.input_names) or stop == "never"
        self.by_size = size is not None
        if self.by_size:
            self.random_access = self.keeps_random_access = False
            self.kind = OpKind.SEQUENCE
        self._numbers = {key: number for number, key in enumerate(self.name_keys)}
        last = self.weights[-1][1]
        to_the_end = [
            n.endless for label, n in zip(self.labels, nodes, strict=True) if label in last
        ]
        self.endless = stop == "never" or (all if stop == "first" else any)(to_the_end)

    def order_arguments(self) -> dict[str, Any]:
        if not self.input_names:
            proportions = Schedule(list(self.weights[0][1].values())).proportions
            return {"weights": proportions, "stop": self.stop}
        # States hold the names and weights apart from these, since a remix may change them.
        return {"named": True, "stop": self.stop, "by_size": self.by_size}

    @property
    def in_bulk(self) -> bool:  # type: ignore[override]
        # A run is cut from each input, which costs more than it saves if each has few turns in it.
        return not self.by_size and len(self.inputs) <= 16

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
        return phases_of(weights, self.labels, ways)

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
        for name, size, end in zip(self.labels, sizes, ends, strict=True):
            if not size and end < ENDLESS:
                raise gave_nothing(name)
        if self.stop == "first":
            return min(ends)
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
        if not self.input_names:
            return read_passes(context, self.inputs[number], index, pass_key)
        # Seeded for a whole batch, an input's draws would depend on the other inputs.
        with context.seeding(None):
            own_key = derive(pass_key, self.name_keys[number])
            return read_passes(context, self.inputs[number], index, own_key)

    def first_pass_keys(self, pass_key: int) -> dict[int, int]:
        shares, keys = self.weights[0][1], dict(zip(self.labels, self.name_keys, strict=True))
        by_share = map(keys.__getitem__, sorted(shares, key=shares.get, reverse=True))
        return {key: self.input_pass_key(pass_key, key, 0) for key in by_share}

    def input_pass_key(self, pass_key: int, name_key: int, number: int) -> int:
        """The key of an input's pass with this number. `read_passes` derives the same."""
        return derive(derive(pass_key, name_key) if self.input_names else pass_key, number)

    def stream(self, state: SequenceState) -> Stream:
        return MixPass(self, state).stream()

    def assemble(self, members: Sequence[Item], detail: int) -> tuple[Any, OriginCode]:
        return members[0].value[1], members[0].origin
