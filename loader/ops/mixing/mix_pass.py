"""One pass of a mix that has no random access."""

import math
from collections.abc import Iterator, Sequence
from heapq import heapify, heappop, heappush
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.errors import DataError
from feedline.graph.progress import InputTotals, Progress, latest_totals
from feedline.graph.reader import Reader, Run
from feedline.graph.sequence import Asking, Planned, SequenceState, Stream

if TYPE_CHECKING:
    from feedline.ops.mixing.mix import Mix


class SizeSchedule:
    """Keeps each input within the largest element's size of its share.

    This is worst-case fair weighted fair queueing (Bennett and Zhang, 1996), with the amount mixed
    so far as its clock. Of the inputs that aren't ahead of their share, the turn goes to the one
    that would first fall a whole element behind. Always taking the input that is furthest behind
    is simpler, but lets one of many fall behind by several elements.

    Its choice follows from the sizes so far, so a resume needs nothing else.
    """

    def __init__(
        self, shares: Sequence[float], start: float, due: Sequence[float], given: Sequence[float]
    ) -> None:
        """When `start` had been mixed, each input should have given `due`. It has now `given`."""
        self._shares = shares
        self._start = start
        self._due = due
        self._largest: float = 0
        # Heaps of an amount and an input: when it stops being ahead, and when it is too far behind.
        self._ahead: list[tuple[float, int]] = []
        self._behind: list[tuple[float, int, float]] = []
        for number, share in enumerate(shares):
            if share:
                self.add(number, given[number])

    def add(self, number: int, given: float) -> None:
        """Have an input wait for its next turn, after it has given this much in all."""
        level_at = self._start + (given - self._due[number]) / self._shares[number]
        heappush(self._ahead, (level_at, number))

    def pop(self, amount: float, largest: float) -> int:
        """Whose turn it is, given the amount mixed so far and its largest element."""
        ahead, shares = self._ahead, self._shares
        if largest != self._largest:
            self._largest = largest
            ahead += [(level_at, number) for _, number, level_at in self._behind]
            heapify(ahead)
            self._behind = []
        while ahead and ahead[0][0] <= amount:
            level_at, number = heappop(ahead)
            heappush(self._behind, (level_at + largest / shares[number], number, level_at))
        # All can be ahead through rounding, or if an input was behind when its weight became 0.
        return heappop(self._behind)[1] if self._behind else heappop(ahead)[1]


_TURNS_AHEAD = 1024


def gave_nothing(name: str) -> DataError:
    return DataError(
        f"mix: a whole pass over input {name!r} gave nothing, or only elements of size 0, so it "
        "can't have its share. Check its files and filters, or give it the weight 0."
    )


class MixPass:
    """Takes from the inputs in turn, and counts what each has given.

    Its counters are `amount` and `largest`, of the sizes so far; for each input `totals NAME`, and
    `before NAME`, the size that its finished passes gave; and by size after a remix, `remixes` and
    `switch`, the amount then, with `remixed NAME` for each input's size then.
    """

    def __init__(self, mix: "Mix", state: SequenceState) -> None:
        self._mix = mix
        self._state = state
        self._epoch = state.readers.epoch
        self._counters: dict[str, Any] = state.counters
        if state.count and "amount" not in self._counters:
            self._count_from_passes()
        self._totals = [
            InputTotals(name, *self._counters.get(f"totals {name}", (0, 0, 0)))
            for name in mix.labels
        ]
        self._keys = [f"totals {name}" for name in mix.labels]
        self._readers: dict[int, Reader] = {}
        self._is_counted = bool(mix.input_names) and mix in self._epoch.graph.counted
        self._log = [each for each in self._totals if each.elements]
        # If weights count elements: whose turn it is at each output from `_first_turn` on.
        self._first_turn, self._turns = 0, np.empty(0, np.int64)

    def _count_from_passes(self) -> None:
        """In state formats 1 and 2, a list's counters have only the inputs' finished passes."""
        counts = self._mix.input_counts(self._epoch, self._state.count)
        finished = [self._counters.pop(str(number), 0) for number in range(len(counts))]
        self._counters.update(amount=self._state.count, largest=1)
        for name, given, passes in zip(self._mix.labels, counts, finished, strict=True):
            self._counters[f"totals {name}"] = given, given, passes + 1
            self._counters.update({f"before {name}": 0} if passes else {})

    def stream(self) -> Stream:
        mix, state, counters, readers = self._mix, self._state, self._counters, self._readers
        counters.setdefault("amount", 0)
        counters.setdefault("largest", 0)
        end = self._end()
        for number in self._turns_by_size() if mix.by_size else self._turns_by_count():
            if counters["amount"] >= end:
                return
            name, elements, given, passes = self._totals[number]
            if number not in readers:
                readers[number] = self._reader(number, passes := passes or 1)
            while not (
                found := (yield Asking(readers[number].peek) if state.in_bulk else readers[number])
            ):
                if mix.stop == "first" and elements:
                    return
                if given == counters.get(f"before {name}", 0):
                    raise gave_nothing(name)
                counters[f"before {name}"] = given
                if counters["amount"] >= (end := self._end()):
                    return
                passes += 1
                readers[number] = self._reader(number, passes)
            if state.in_bulk:
                self._totals[number] = InputTotals(name, elements, given, passes)
                yield self._planned(math.ceil(min(end - counters["amount"], _TURNS_AHEAD)))
                continue
            size = found.value[0] if mix.by_size else 1
            self._note(number, 1, size, passes, state.count + 1)
            yield state.assembled((found,)) if mix.by_size else state.forwarded(found)

    def _planned(self, most: int) -> Planned:
        """The next turns, up to the first whose input has no element ready."""
        state, readers = self._state, self._readers
        turns = self._turns[state.count - self._first_turn :][:most]
        for number in range(len(self._totals)):
            ready = readers[number].ready if number in readers else 0
            if len(places := (turns == number).nonzero()[0]) > ready:
                turns = turns[: places[ready]]
        runs: list[Any] = [
            readers[number].peek().cut(0, count)  # type: ignore[union-attr]
            for number, count in enumerate(np.bincount(turns).tolist())
            if count
        ]
        run, listed = (
            Run.joined(runs).select(turns.argsort(kind="stable").argsort()),
            turns.tolist(),
        )

        def settle(before: int, after: int) -> None:
            some = listed[before:after]
            for number in set(some):
                readers[number].advance(count := some.count(number))
                self._note(number, count, 1, self._totals[number].passes, state.count)

        return Planned(state.forwarded_run(run), settle)

    def _note(self, number: int, count: int, size: float, passes: int, outputs: int) -> None:
        """An input has given `count` more elements of this size, of the mix's `outputs` in all."""
        counters, (name, elements, given, _) = self._counters, self._totals[number]
        now = elements + count, given + count * size, passes
        counters[self._keys[number]] = now
        counters["amount"] += count * size
        if size > counters["largest"]:
            counters["largest"] = size
        self._totals[number] = totals = InputTotals(name, *now)
        if self._is_counted:
            if len(self._log) > 2 * len(self._totals) + 32:
                self._log = latest_totals(self._log)
            self._log.append(totals)
            self._state.own_progress = (Progress(self._mix, outputs, self._log, len(self._log)),)

    def _reader(self, number: int, passes: int) -> Reader:
        state, key = self._state, self._mix.name_keys[number]
        return state.input(key, self._mix.input_pass_key(state.pass_key, key, passes - 1))

    def _end(self) -> float:
        """With `stop="all"`, the amount at which no input is left that has yet to run out."""
        if self._mix.stop != "all":
            return math.inf
        ends = zip(self._mix.labels, self._mix.retirements(self._epoch), strict=True)
        return max((end for name, end in ends if f"before {name}" not in self._counters), default=0)

    def _turns_by_count(self) -> Iterator[int]:
        route = self._epoch.table(self._mix.schedule).route
        while True:
            start = self._first_turn = self._state.count
            self._turns = route(np.arange(start, start + _TURNS_AHEAD))[0]
            listed = self._turns.tolist()
            while self._state.count < start + _TURNS_AHEAD:
                yield listed[self._state.count - start]

    def _turns_by_size(self) -> Iterator[int]:
        counters, state, totals = self._counters, self._state, self._totals
        remixes = self._mix.remixes(self._epoch)
        for done, (weights, until) in enumerate(remixes):
            if done < counters.get("remixes", 0):
                continue
            if done > counters.get("remixes", 0):
                # The new shares count from here: no input makes up for what came before.
                counters.update({"remixes": done, "switch": counters["amount"]})
                counters.update({f"remixed {each.name}": each.size for each in totals})
            begin = counters.get("switch", 0)
            due = [counters.get(f"remixed {name}", 0) for name in self._mix.labels]
            for start, end, shares in self._mix.phases(self._epoch, weights):
                start = max(start, begin)
                schedule = SizeSchedule(shares, start, due, [each.size for each in totals])
                while counters["amount"] < end and state.count < until:
                    yield (number := schedule.pop(counters["amount"], counters["largest"]))
                    schedule.add(number, totals[number].size)
                if state.count >= until:
                    break
                length = max(end - start, 0)
                due = [size + share * length for size, share in zip(due, shares, strict=True)]
