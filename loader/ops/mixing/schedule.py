"""A fixed order of turns in proportion to weights, with random access in both directions."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feedline.graph.node import ENDLESS
from feedline.graph.random_keys import Indices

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
