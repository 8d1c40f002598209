"""`mix`: weights by count or size, schedules, and weights that change on a resume."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from feedline.errors import DataError
from feedline.graph.contexts import ALL_SHARDS, EpochContext, Remix, TaskContext
from feedline.graph.graph import Graph
from feedline.graph.node import ENDLESS, Node
from feedline.graph.origins import OriginCode
from feedline.graph.random_keys import Indices, derive, name_key
from feedline.graph.reader import Item, Reader, Run
from feedline.graph.rows import Rows
from feedline.graph.sequence import Planned, SequenceState, Stream
from feedline.graph.snapshot import InputTotals, MixPosition, Progress, latest_totals, new_named
from feedline.ops.combining import Merge, Routing, checked_operations
from feedline.ops.maps import Annotate
from feedline.ops.mixing.schedules import PhasedSchedule, SizeSchedule, Weights, named_weights
from feedline.ops.sampling import checked_weights
from feedline.ops.sizes import size_of
from feedline.ops.slicing import read_passes, read_passes_ahead

Stop = Literal["first", "all", "never"]

# Beside a larger one, the other elements would vanish from the totals.
_LARGEST_SIZE = 2**53
_TURNS_AHEAD = 1024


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
            shares = checked_weights(self.name, weights, len(inputs)).tolist()
            self.weights = [[0.0, {str(place): each for place, each in enumerate(shares) if each}]]
            self.labels = tuple(self.weights[0][1])
            self.name_keys = list(range(len(self.labels)))
            nodes = [inputs[int(label)] for label in self.labels]
        self.by_size, self.keeps_random_access = size is not None, size is None
        super().__init__(*(nodes if size is None else [_Size(node, size) for node in nodes]))
        self.in_bulk &= size is None
        self.stop = stop
        self.varies = bool(self.input_names) or stop == "never"
        self._numbers = {key: number for number, key in enumerate(self.name_keys)}
        by_label = dict(zip(self.labels, nodes, strict=True))
        to_the_end = [by_label[label].endless for label in self.weights[-1][1]]
        self.endless = stop == "never" or (all if stop == "first" else any)(to_the_end)

    def order_arguments(self) -> dict[str, Any]:
        if not self.input_names:
            total = sum(shares := self.weights[0][1].values())
            return {"weights": [round(share / total, 9) for share in shares], "stop": self.stop}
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
        """Each phase's start and end, and every input's share."""
        # A schedule's amounts are those of all shards together.
        ways = epoch.settings.world_size if self.sharded else 1
        bounds = pairwise([*(start / ways for start, _ in weights), math.inf])
        for (start, end), (_, shares) in zip(bounds, weights, strict=True):
            yield start, end, [shares.get(name, 0.0) for name in self.labels]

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
                raise _gave_nothing(name)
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

    def routing(self, epoch: EpochContext) -> Routing:
        return epoch.table(self.schedule).route

    def _read_input(self, context: TaskContext, number: int, index: Indices, pass_key: int) -> Rows:
        if not self.input_names:
            return read_passes(context, self.inputs[number], index, pass_key)
        # Seeded for a whole batch, an input's draws would depend on the other inputs.
        with context.seeding(None):
            own_key = derive(pass_key, self.name_keys[number])
            return read_passes(context, self.inputs[number], index, own_key)

    def _input_ahead(self, context: TaskContext, number: int, index: Indices, key: int) -> None:
        own_key = derive(key, self.name_keys[number]) if self.input_names else key
        with context.seeding(None if self.input_names else context.batch_key):
            read_passes_ahead(context, self.inputs[number], index, own_key)

    def first_pass_keys(self, pass_key: int) -> dict[int, int]:
        shares, keys = self.weights[0][1], dict(zip(self.labels, self.name_keys, strict=True))
        by_share = map(keys.__getitem__, sorted(shares, key=shares.get, reverse=True))
        return {key: self.input_pass_key(pass_key, key, 0) for key in by_share}

    def input_pass_key(self, pass_key: int, name_key: int, number: int) -> int:
        """The key of an input's pass with this number. `read_passes` derives the same."""
        return derive(derive(pass_key, name_key) if self.input_names else pass_key, number)

    def stream(self, state: SequenceState) -> Stream:
        return _MixPass(self, state).stream()

    def assemble(self, members: Sequence[Item], detail: int) -> tuple[Any, OriginCode]:
        return members[0].value[1], members[0].origin


def _gave_nothing(name: str) -> DataError:
    return DataError(
        f"mix: a whole pass over input {name!r} gave nothing, or only elements of size 0, so it "
        "can't have its share. Check its files and filters, and that it has an element for every "
        "shard after sharding_filter, or give it the weight 0."
    )


class _MixPass:
    """Takes from the inputs in turn, and counts what each has given.

    Its counters are `amount` and `largest`, of the sizes so far; for each input `totals NAME`, and
    `before NAME`, the size that its finished passes gave; and by size after a remix, `remixes` and
    `switch`, the amount then, with `remixed NAME` for each input's size then.
    """

    def __init__(self, mix: Mix, state: SequenceState) -> None:
        self._mix = mix
        self._state = state
        self._epoch = state.readers.epoch
        self._counters: dict[str, Any] = state.counters
        if state.count and "amount" not in self._counters:
            self._count_from_passes()
        self._keys = [f"totals {name}" for name in mix.labels]
        saved = (self._counters.get(key, (0, 0, 0)) for key in self._keys)
        self._totals = [InputTotals(n, *each) for n, each in zip(mix.labels, saved, strict=True)]
        self._readers: dict[int, Reader] = {}
        self._is_counted = bool(mix.input_names) and mix in self._epoch.graph.counted
        self._log = [each for each in self._totals if each.elements]
        self._longest_log = 2 * len(self._totals) + 32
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
            while not (found := (yield state.asking(readers[number]))):
                if mix.stop == "first" and elements:
                    return
                if given == counters.get(f"before {name}", 0):
                    raise _gave_nothing(name)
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
        run = Run.joined(runs).select(turns.argsort(kind="stable").argsort())
        listed = turns.tolist()

        def settle(before: int, after: int) -> None:
            some = listed[before:after]
            for number in set(some):
                readers[number].advance(count := some.count(number))
                self._note(number, count, 1, self._totals[number].passes, state.count)

        return Planned(state.forwarded_run(run), settle)

    def _note(self, number: int, count: int, size: float, passes: int, outputs: int) -> None:
        """An input has given `count` more elements of this size, of the mix's `outputs` in all."""
        counters, (name, elements, given, _) = self._counters, self._totals[number]
        elements, given = elements + count, given + count * size
        counters[self._keys[number]] = elements, given, passes
        counters["amount"] += count * size
        if size > counters["largest"]:
            counters["largest"] = size
        self._totals[number] = totals = new_named(InputTotals, (name, elements, given, passes))
        if self._is_counted:
            if len(log := self._log) > self._longest_log:
                log = self._log = latest_totals(log)
            log.append(totals)
            self._state.own_progress = (new_named(Progress, (self._mix, outputs, log, len(log))),)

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
