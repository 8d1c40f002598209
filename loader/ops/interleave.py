"""`interleave`: taking in turn from several open results of a function."""

from typing import Any

from feedline.graph.node import Node
from feedline.graph.reader import Item, Reader
from feedline.graph.sequence import SequenceOp, SequenceState, Stream
from feedline.ops.elements import FlatMap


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
            while cycle:
                number, item = counters["turn"], None
                if number in cycle and (item := (yield cycle[number][1])) is None:
                    del cycle[number]
                    counters[str(number)] = 0
                    fill(number, (yield source))
                counters["taken"] += 1
                if item is None or counters["taken"] == self._block_length:
                    counters.update(turn=(number + 1) % self._cycle_length, taken=0)
                if item is not None:
                    counters[str(number)] += 1
                    yield state.forwarded(item)
        finally:
            for _, reader in cycle.values():
                reader.close()
