"""The operations that keep their input's order: take, skip and repeat."""

from abc import abstractmethod
from typing import Any

import numpy as np

from feedline.errors import DataError
from feedline.graph.contexts import EpochContext, TaskContext
from feedline.graph.node import ENDLESS, Node
from feedline.graph.random_keys import Indices, derive
from feedline.graph.rows import Rows, gather
from feedline.graph.sequence import Asking, IndexOp, SequenceState, Stream
from feedline.ops.growth import Passes, growths


def size_or_endless(epoch: EpochContext, node: Node) -> int | None:
    """An endless node's size is known, even where nobody can count what it makes of each input."""
    size = epoch.size(node)
    return ENDLESS if size is None and node.endless else size


def empty_pass() -> DataError:
    return DataError(
        "repeat: a whole pass over its input gave nothing. Check the files and filters before it, "
        "and that there are enough samples for every rank or shard after sharding_filter, and for "
        "a whole batch with drop_last=True."
    )


class Counting(IndexOp):
    """An operation that only counts, and so can count steps as well as elements."""

    in_bulk = True

    def size(self, epoch: EpochContext) -> int | None:
        return self.size_given(size_or_endless(epoch, self.input))

    @abstractmethod
    def size_given(self, size: int | None) -> int | None: ...


class _Slice(Counting):
    def __init__(self, source: Node, count: int) -> None:
        super().__init__(source)
        self.count = count

    def order_arguments(self) -> dict[str, Any]:
        return {"n": self.count}

    @abstractmethod
    def _chosen(self, index: Indices) -> Indices:
        """The input's positions for these."""

    def read(self, context: TaskContext, index: Indices, pass_key: int) -> Rows:
        return self.input.read(context, self._chosen(index), pass_key)

    def read_ahead(self, context: TaskContext, index: Indices, pass_key: int) -> None:
        self.input.read_ahead(context, self._chosen(index), pass_key)


class Take(_Slice):
    name = "take"

    def __init__(self, source: Node, count: int) -> None:
        super().__init__(source, count)
        self.endless = False

    def size_given(self, size: int | None) -> int | None:
        return None if size is None else min(size, self.count)

    def _chosen(self, index: Indices) -> Indices:
        return index

    def stream(self, state: SequenceState) -> Stream:
        yield from state.relay(state.input(), self.count)


class Skip(_Slice):
    name = "skip"

    def size_given(self, size: int | None) -> int | None:
        return size if size is None or size == ENDLESS else max(size - self.count, 0)

    def _chosen(self, index: Indices) -> Indices:
        return index + self.count

    def input_counts(self, epoch: EpochContext, count: int) -> list[int]:
        return [count and count + self.count]

    def stream(self, state: SequenceState) -> Stream:
        source, skipping = state.input(), 0 if state.count else self.count
        while skipping and (yield Asking(source.peek) if source.in_bulk else source):
            count = 1
            if source.in_bulk:
                source.advance(count := min(source.ready, skipping))
            skipping -= count
        yield from state.relay(source)


class Repeat(Counting):
    """`repeat`: several passes over the input, or endlessly many, each with its own draws."""

    name = "repeat"
    varies = True

    def __init__(self, source: Node, times: int | None) -> None:
        super().__init__(source)
        self.times = times
        self.endless = times is None or (self.endless and times > 0)

    def order_arguments(self) -> dict[str, Any]:
        return {"times": self.times}

    def size_given(self, size: int | None) -> int | None:
        if self.times == 0:
            return 0
        if size == 0:
            raise empty_pass()
        if self.times is None:
            return ENDLESS
        return None if size is None else min(size * self.times, ENDLESS)

    def read(self, context: TaskContext, index: Indices, pass_key: int) -> Rows:
        return read_passes(context, self.input, index, pass_key)

    def read_ahead(self, context: TaskContext, index: Indices, pass_key: int) -> None:
        read_passes_ahead(context, self.input, index, pass_key)

    def reads_once(self, source: Node) -> bool:
        return source.endless

    def first_pass_keys(self, pass_key: int) -> dict[int, int]:
        return {0: derive(pass_key, 0)}

    def stream(self, state: SequenceState) -> Stream:
        # Counters: the number of this pass, and the outputs of those before it.
        counters = state.counters
        for number in range(counters.get("pass", 0), ENDLESS if self.times is None else self.times):
            counters["pass"] = number
            yield from state.relay(state.input(0, derive(state.pass_key, number)))
            if state.count == counters.get("before", 0):
                raise empty_pass()
            counters["before"] = state.count


def read_passes_ahead(context: TaskContext, node: Node, index: Indices, pass_key: int) -> None:
    """Announce what `read_passes` will ask for, unless a remix has made the passes unequal."""
    if not growths(context.epoch.graph, context.epoch.settings):
        passes, index = np.divmod(index, context.epoch.length(node))
        for number in np.unique(passes).tolist():
            node.read_ahead(context, index[passes == number], derive(pass_key, number))


def read_passes(context: TaskContext, node: Node, index: Indices, pass_key: int) -> Rows:
    """Read `node` as if it began again at its end, with new shuffles and draws each time."""
    if growths(context.epoch.graph, context.epoch.settings):
        return context.epoch.table(Passes, node, pass_key).read(context, index)
    passes, index = np.divmod(index, context.epoch.length(node))
    return gather(
        passes, lambda number, rows: node.read(context, index[rows], derive(pass_key, number))
    )
