"""Taking from several streams: what such operations have in common, concat, mux and interleave."""

from abc import abstractmethod
from bisect import bisect
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from feedline.errors import ArgumentError
from feedline.graph.contexts import EpochContext, TaskContext
from feedline.graph.node import ENDLESS, Node
from feedline.graph.random_keys import Indices, position_keys
from feedline.graph.reader import Item, Reader, Run, round_by_round
from feedline.graph.rows import Rows, gather
from feedline.graph.sequence import IndexOp, Planned, SequenceOp, SequenceState, Stream
from feedline.ops.elements import FlatMap

# Each use of a pipe is copied or read by itself, so nested uses cost exponential time.
MOST_OPERATIONS = 100_000
# In bulk a run is cut from each input, which costs more than it saves if each has few turns in it.
_MOST_INPUTS_IN_BULK = 16


def checked_operations(name: str, inputs: Iterable[Node]) -> int:
    """How many operations these have, counting a pipe once for each use."""
    count = 0
    for node in inputs:
        while node.inputs and not isinstance(node, Combine):
            count, node = count + 1, node.input
        count += node.operations if isinstance(node, Combine) else 1
        if count > MOST_OPERATIONS:
            raise ArgumentError(
                f"{name}: the pipe would be over the limit of {MOST_OPERATIONS:,} operations, "
                "counting an input again for each use of it. Give each pipe once, with a larger "
                "weight or `repeat`, and give many files to one source."
            )
    return count


class Combine(IndexOp):
    """An operation with several inputs, whose size follows from theirs."""

    def __init__(self, *inputs: Node) -> None:
        super().__init__(*inputs)
        self.operations = 1 + checked_operations(self.name, inputs)
        self.in_bulk = len(inputs) <= _MOST_INPUTS_IN_BULK

    def size(self, epoch: EpochContext) -> int | None:
        known = [size for size in map(epoch.size, self.inputs) if size is not None]
        if len(known) < len(self.inputs):
            return ENDLESS if self.endless else None
        return min(self.size_given(epoch, known), ENDLESS)

    @abstractmethod
    def size_given(self, epoch: EpochContext, sizes: list[int]) -> int: ...


# For each position, the number of its input and the position in that input.
Routing = Callable[[Indices], tuple[Indices, Indices]]


class Merge(Combine):
    """An operation that takes each element from one of its inputs."""

    def read(self, context: TaskContext, index: Indices, pass_key: int) -> Rows:
        inputs, inner = context.epoch.table(self.routing)(index)

        def read_input(number: int, rows: Indices) -> Rows:
            return self._read_input(context, number, inner[rows], pass_key)

        return gather(inputs, read_input).with_keys(position_keys(index, pass_key))

    def _read_input(self, context: TaskContext, number: int, index: Indices, pass_key: int) -> Rows:
        return self.inputs[number].read(context, index, pass_key)

    def read_ahead(self, context: TaskContext, index: Indices, pass_key: int) -> None:
        inputs, inner = context.epoch.table(self.routing)(index)
        for number in np.unique(inputs).tolist():
            self._input_ahead(context, number, inner[inputs == number], pass_key)

    def _input_ahead(self, context: TaskContext, number: int, index: Indices, key: int) -> None:
        self.inputs[number].read_ahead(context, index, key)

    @abstractmethod
    def routing(self, epoch: EpochContext) -> Routing: ...


class Concat(Merge):
    name = "concat"

    def __init__(self, *inputs: Node) -> None:
        super().__init__(*inputs)
        self.in_bulk = True  # however many inputs there are, it reads one at a time
        if any(node.endless for node in inputs[:-1]):
            raise ArgumentError(
                "concat: an input before the last never ends, so the later ones would never be "
                "read. Bound it with .take(n), or use mux or feedline.mix."
            )

    def size_given(self, epoch: EpochContext, sizes: list[int]) -> int:
        return sum(sizes)

    def routing(self, epoch: EpochContext) -> Routing:
        starts = np.cumsum([0, *map(epoch.length, self.inputs[:-1])])

        def route(index: Indices) -> tuple[Indices, Indices]:
            inputs = np.searchsorted(starts, index, "right") - 1
            return inputs, index - starts[inputs]

        return route

    def input_counts(self, epoch: EpochContext, count: int) -> list[int]:
        sizes = [epoch.length(node) for node in self.inputs]
        starts = accumulate(sizes, initial=0)
        return [min(size, max(count - next(starts), 0)) for size in sizes]

    def first_pass_keys(self, pass_key: int) -> dict[int, int]:
        return {0: pass_key}

    def stream(self, state: SequenceState) -> Stream:
        for number in range(state.counters.get("input", 0), len(self.inputs)):
            yield from state.relay(state.input(number), forwards=True)
            state.counters["input"] = number + 1
            state.close_input(number)


class Mux(Merge):
    """`mux`: one element from each input in turn."""

    name = "mux"

    def __init__(self, inputs: Sequence[Node], longest: bool) -> None:
        super().__init__(*inputs)
        self._longest = longest
        self.endless = (any if longest else all)(node.endless for node in inputs)

    def order_arguments(self) -> dict[str, Any]:
        return {"longest": self._longest}

    def size_given(self, epoch: EpochContext, sizes: list[int]) -> int:
        return sum(sizes) if self._longest else min(sizes) * len(sizes)

    def routing(self, epoch: EpochContext) -> Routing:
        # In each phase, from one input's end to the next, the same inputs take part in every round.
        lengths = np.array([epoch.length(node) for node in self.inputs])
        first_rounds, starts = [0, *sorted(set(lengths.tolist()))], [0]
        for first, last in pairwise(first_rounds):
            elements = (last - first) * int(np.count_nonzero(lengths >= last))
            starts.append(min(starts[-1] + elements, ENDLESS))
        bounds = np.array(starts)

        def route(index: Indices) -> tuple[Indices, Indices]:
            inputs, inner = np.empty_like(index), np.empty_like(index)
            phases = np.searchsorted(bounds, index, "right") - 1
            for phase in set(phases.tolist()):
                here, taking_part = phases == phase, np.flatnonzero(lengths > first_rounds[phase])
                rounds, turns = np.divmod(index[here] - starts[phase], len(taking_part))
                inputs[here], inner[here] = taking_part[turns], first_rounds[phase] + rounds
            return inputs, inner

        return route

    def input_counts(self, epoch: EpochContext, count: int) -> list[int]:
        if not count:
            return [0] * len(self.inputs)
        (last,), (rounds,) = epoch.table(self.routing)(np.array([count - 1]))
        return [
            min(int(rounds + (number <= last)), epoch.length(node))
            for number, node in enumerate(self.inputs)
        ]

    def stream(self, state: SequenceState) -> Stream:
        readers = [state.input(number) for number in range(len(self.inputs))]
        asked = [(reader, state.asking(reader)) for reader in readers]
        # A round is taken from all inputs before its first element leaves, so its rest is held.
        this_round = deque((yield state.restore()))
        while True:
            state.holds(lambda: this_round)
            while this_round:
                yield state.forwarded(this_round.popleft())
            shown: dict[Reader, Run] = {}
            for reader, asking in asked:
                if type(found := (yield asking)) is Item:
                    this_round.append(found)
                elif found:
                    shown[reader] = found
                elif not self._longest:
                    for earlier in shown:
                        earlier.advance(1)
                    return
            if shown:
                yield _whole_rounds(state, shown)
            elif not this_round:
                return


def _whole_rounds(state: SequenceState, shown: dict[Reader, Run]) -> Planned:
    """As many rounds of a `mux` as all of these inputs have ready."""
    width, rounds = len(shown), min(map(len, shown.values()))
    members = Run.joined([run.cut(0, rounds) for run in shown.values()])
    members = members.select(round_by_round(width, rounds))
    readers, addresses = list(shown), members.addresses

    def settle(before: int, after: int) -> None:
        begun_before, begun = -(-before // width), -(-after // width)
        for reader in readers:
            reader.advance(begun - begun_before)
        state.holds(lambda: addresses.select(slice(after, begun * width)))

    return Planned(state.forwarded_run(members), settle)


class _Opening(FlatMap):
    """The stage that runs the user's function. Each open iterable is read in a lane of its own."""

    name = "interleave"
    runs_alone = True


class Interleave(SequenceOp):
    """Keeps the iterables of several input elements open, and takes a block from each in turn."""

    name = "interleave"

    def __init__(self, source: Node, function: Any, cycle_length: int, block_length: int) -> None:
        super().__init__(_Opening(source, function))
        self._cycle_length = cycle_length
        self._block_length = block_length

    def order_arguments(self) -> dict[str, Any]:
        return {"cycle_length": self._cycle_length, "block_length": self._block_length}

    def reads(self, number: int) -> Node:
        return self.input.input

    def stream(self, state: SequenceState) -> Stream:
        # Counters: whose turn it is, how much of its block is taken, and by each number in the
        # cycle, the outputs that have come from the element that is open there.
        counters, source = state.counters, state.input()
        cycle: dict[int, tuple[Item, Reader]] = {}

        def fill(number: int, item: Item | None) -> None:
            if item is None:
                counters.pop(str(number), None)
            else:
                skip = counters.setdefault(str(number), 0)
                cycle[number] = item, state.readers.expand(self.input, state.pass_key, item, skip)

        try:
            numbers = sorted(int(name) for name in counters if name.isdecimal())
            for number, held in zip(numbers, (yield state.restore()), strict=True):
                fill(number, held)
            state.holds(lambda: [cycle[number][0] for number in sorted(cycle)])
            if "turn" not in counters:
                counters.update(turn=0, taken=0)
                while len(cycle) < self._cycle_length and (first := (yield source)):
                    fill(len(cycle), first)
            numbers = sorted(cycle)
            while numbers:
                if (number := counters["turn"]) not in cycle:
                    # A number that is empty stays so, and its turns go to the next that is open.
                    number = numbers[bisect(numbers, number) % len(numbers)]
                    counters["turn"] = number
                item = yield cycle[number][1]
                counters["taken"] += 1
                if item is None or counters["taken"] == self._block_length:
                    counters["turn"], counters["taken"] = (number + 1) % self._cycle_length, 0
                if item is not None:
                    counters[str(number)] += 1
                    yield state.forwarded(item)
                    continue
                del cycle[number]
                counters[str(number)] = 0
                fill(number, (yield source))
                if number not in cycle:
                    numbers.remove(number)
        finally:
            for _, reader in cycle.values():
                reader.close()
