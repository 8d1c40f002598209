"""A mix's weights, and the order of turns that follows from them, by count or by size."""

import math
import sys
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from heapq import heapify, heappop, heappush
from itertools import pairwise
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import ArgumentError
from feedline.graph.node import ENDLESS
from feedline.graph.random_keys import Indices
from feedline.ops.sampling import checked_weights

# For each phase, the amount at which it begins, and by name the shares that aren't 0. It is made of
# lists, so that it equals what comes back from JSON.
Weights = list[list[Any]]

# Small enough for products of two to fit in int64, and divisible by 2, 3, ..., 12.
_RESOLUTION = 27720 * 32768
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


def _is_phase(phase: Any) -> bool:
    is_pair = isinstance(phase, list | tuple) and len(phase) == 2
    return is_pair and isinstance(phase[0], Real) and isinstance(phase[1], Mapping)


def _shares(by_name: Mapping[str, Any]) -> dict[str, float]:
    names = sorted(by_name)
    weights = checked_weights("mix", [by_name[name] for name in names], len(names)).tolist()
    total = math.fsum(weights)
    # Rounded, so that 3:1 and 0.6:0.2 are the same weights.
    return {name: float(f"{w / total:.12g}") for name, w in zip(names, weights, strict=True) if w}


class _Schedule:
    """Says which input of a mix gives each element, with random access in both directions.

    The turns are split between two halves of the inputs as evenly as the weights allow, and each
    half's turns are split again in the same way. The halves form a binary tree, laid out as a heap:
    entry n has the halves 2n and 2n + 1. So that all leaves lie at one depth, an input that stands
    alone higher up is continued by entries whose first half gets every turn.
    """

    def __init__(self, weights: Sequence[float]) -> None:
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
    schedule: _Schedule
    earlier: Indices


class PhasedSchedule:
    """A `_Schedule` whose weights change at given turns, and may be 0."""

    def __init__(self, phases: Sequence[tuple[int, Sequence[float]]]) -> None:
        self._phases: list[_Phase] = []
        self._starts: list[int] = []
        for start, weights in phases:
            earlier = np.array(self.counts(start) if start else [0] * len(weights))
            schedule = _Schedule([weight for weight in weights if weight])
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
        """As `_Schedule.position`, or `ENDLESS` if that turn never comes."""
        phase = next(p for p in reversed(self._phases) if p.earlier[number] <= earlier)
        if earlier >= ENDLESS or number not in phase.inputs:
            return ENDLESS
        inner = int(np.searchsorted(phase.inputs, number))
        return phase.start + phase.schedule.position(inner, earlier - int(phase.earlier[number]))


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
