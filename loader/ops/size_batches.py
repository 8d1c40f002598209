"""`batch_by_size`: lists of elements of similar size, within a budget."""

import functools
import math
import operator
import reprlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline import arguments
from feedline.errors import ArgumentError
from feedline.graph.node import Node, function_name
from feedline.graph.random_keys import Indices, derive
from feedline.graph.reader import copied
from feedline.graph.sequence import SequenceState, Stream
from feedline.ops.grouping import Grouping
from feedline.ops.maps import Annotate
from feedline.ops.sampling import permute
from feedline.ops.sizes import is_size, size_of

# The share of a full buffer that leaves in one round. The rest waits for better neighbours, which
# saves a third of the padding that cutting up the whole buffer would give.
_LEAVING = 0.25
# An element is overdue once this many buffers have passed it, or at most twice as many.
_PATIENCE = 8
# As a share of the budget: more than the rounding error of a running total.
_ROUNDING = 1e-9
# With no `buffer_size`, the buffer is full at so many budgets, which keeps padding under 5%.
_BUDGETS = 24
FEWEST_HELD, _MOST_HELD = 1000, 1_000_000


class _Size:
    """The user's size function, with its answers checked."""

    def __init__(self, function: Any) -> None:
        self.__name__ = function_name(function)
        self._function = arguments.function("batch_by_size: size_fn", function)

    def __call__(self, value: Any) -> float:
        return float(size_of(self._function, value))


class _Runs:
    """Sizes in descending order, and from each of them the longest run that fits the budget."""

    def __init__(self, sizes: NDArray[np.float64], budget: float, padded: bool) -> None:
        self._budget, self._padded = budget, padded
        # One huge size would swamp the running total, and 0 can't be divided by.
        self._sizes = sizes = sizes.clip(budget * _ROUNDING**2, 2 * budget)
        starts, totals = np.arange(len(sizes)), np.concatenate([[0], sizes.cumsum()])
        if padded:
            counts = np.floor(budget / sizes)
            counts = np.maximum(counts - (counts * sizes > budget), 1)
            stops, room = np.minimum(starts + counts, len(sizes)).astype(int), counts * sizes
        else:
            ends = totals.searchsorted(totals[:-1] + budget * (1 + _ROUNDING), "right") - 1
            stops, room = np.maximum(ends, starts + 1), np.maximum(sizes, budget)
        self._stops: Indices = stops
        self._fill = (totals[stops] - totals[:-1]) / room

    def covering(self) -> Iterator[slice]:
        """Runs that have every element."""
        start = 0
        while start < len(self._sizes):
            yield (run := self._run(start, int(self._stops[start])))
            start = run.stop

    def fullest(self, is_overdue: NDArray[np.bool_]) -> Iterator[slice]:
        """Runs that don't overlap: those with an overdue element, then those that waste least."""
        overdue = np.concatenate([[0], is_overdue.cumsum()])
        can_wait = overdue[self._stops] == overdue[:-1]
        starts = np.lexsort((-self._fill, can_wait))
        taken, wanted = bytearray(len(starts)), _LEAVING * len(starts)
        for start, stop in zip(starts.tolist(), self._stops[starts].tolist(), strict=True):
            if wanted <= 0 and can_wait[start]:
                return
            if taken.find(1, start, stop) < 0:
                yield (run := self._run(start, stop))
                taken[run] = b"\1" * (run.stop - start)
                wanted -= run.stop - start

    def _run(self, start: int, stop: int) -> slice:
        while not self._padded and stop > start + 1:
            if math.fsum(self._sizes[start:stop].tolist()) <= self._budget:
                break
            stop -= 1
        return slice(start, stop)


class SizeBatches(Grouping):
    """Works in rounds: it fills its buffer, and puts out the fullest lists in shuffled order.

    The buffer stays as it is until a round ends, so a resume can work out that round's lists again.
    """

    name = "batch_by_size"
    varies = True

    def __init__(
        self, source: Node, size: Any, max_size: float, buffer_size: int | None, padded: bool
    ) -> None:
        super().__init__(Annotate(source, self.name, _Size(size)), keep_key=False)
        if not is_size(max_size) or not max_size:
            raise ArgumentError(
                "batch_by_size: max_size must be a finite number above 0, not "
                f"{reprlib.repr(max_size)}."
            )
        self._max_size = float(max_size)
        self.buffer_size = buffer_size
        self._padded = padded

    def order_arguments(self) -> dict[str, Any]:
        return {
            "max_size": self._max_size,
            "buffer_size": self.buffer_size,
            "padded": self._padded,
        }

    def stream(self, state: SequenceState) -> Stream:
        held, source, counters = (yield state.restore()), state.input(), state.counters
        state.holds(lambda: held)
        key = derive(state.readers.epoch.key(self), state.pass_key)
        # The lists that this round has given, and how many elements have left since the `old`
        # ones at the head of the buffer were counted.
        given, old, passed = (counters.get(name, 0) for name in ("given", "old", "passed"))
        while True:
            # Added in the same order after a resume, so that rounding can't move the end.
            total = functools.reduce(operator.add, (item.value[0] for item in held), 0.0)
            while not given and not self._is_full(len(held), total) and (item := (yield source)):
                held.append(copied(item))
                total += item.value[0]
            if not held:
                return
            overdue = old if passed >= _PATIENCE * len(held) else 0
            is_last = not self._is_full(len(held), total)
            lists = self._lists([item.value[0] for item in held], overdue, is_last)
            order = permute(np.arange(len(lists)), len(lists), derive(key, state.count - given))
            for number in order[given:].tolist():
                counters.update(given=(given := given + 1), old=old, passed=passed)
                yield state.assembled([held[place] for place in lists[number].tolist()])
            gone = np.concatenate(lists)
            held = [held[place] for place in np.delete(np.arange(len(held)), gone).tolist()]
            given, old, passed = 0, old - int((gone < old).sum()), passed + len(gone)
            if not old:
                old, passed = len(held), 0

    def _is_full(self, count: int, total: float) -> bool:
        if self.buffer_size:
            return count >= self.buffer_size
        return count >= _MOST_HELD or (count >= FEWEST_HELD and total >= _BUDGETS * self._max_size)

    def _lists(self, held_sizes: list[float], overdue: int, is_last: bool) -> list[Indices]:
        """The places of the elements that leave now. All do once the input has ended."""
        sizes = np.array(held_sizes)
        places = np.argsort(-sizes, kind="stable")
        runs = _Runs(sizes[places], self._max_size, self._padded)
        return [
            places[run] for run in (runs.covering() if is_last else runs.fullest(places < overdue))
        ]
