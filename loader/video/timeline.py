"""When a video's frames are shown, and which packets they need.

Frames are numbered as decoding the whole file would count them. The tables are memory views,
which are compact and give single numbers faster than arrays do.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np


class Unpredictable(Exception):
    """The packets' timestamps don't tell which frames the decoder gives."""


class Times:
    """The seconds from a video's first frame to each of its frames."""

    def __init__(self, sorted_ticks: Any, tick: float) -> None:
        ticks = np.asarray(sorted_ticks, np.float64)
        self.seconds: Any = ((ticks - ticks[:1]) * tick).data

    def __len__(self) -> int:
        return len(self.seconds)

    @cached_property
    def usual_gap(self) -> float:
        return float(np.median(np.diff(self.seconds))) if len(self) > 1 else 0.0

    def nearest(self, time: float) -> int:
        """The frame's number. Of two that are equally near, it is the earlier."""
        seconds = self.seconds
        after = bisect_left(seconds, time, hi=len(seconds) - 1)
        return after - bool(after and time - seconds[after - 1] <= seconds[after] - time)


# From the times of a file's frames to the numbers of those that are wanted, in any order.
Choice = Callable[[Times], Sequence[int]]


@dataclass
class Run:
    """The packets from the key frame `start` to `last`, which hold the frames `numbers`.

    The next key frame is `stop`. No packet from there on changes those frames or their order.
    """

    start: int
    last: int
    stop: int
    numbers: list[int]


class Timeline:
    """Made of each packet's time in ticks, and whether it is a key frame and gives a frame."""

    def __init__(self, ticks: Any, are_keys: Any, are_shown: Any, tick: float) -> None:
        ticks, in_file = np.array(ticks, np.int64), np.flatnonzero(are_shown)
        places = in_file[np.argsort(ticks[in_file], kind="stable")]
        shown = ticks[places]
        if not len(shown) or (shown[1:] == shown[:-1]).any():
            raise Unpredictable
        if not are_keys[0] or ticks[0] > shown[0]:
            raise Unpredictable  # it was cut from a longer stream, and its first frames are lost
        self.times = Times(shown, tick)
        self.is_reordered = bool((places != in_file).any())
        self.ticks: Any = ticks.data
        # Each frame's packet, and the packets of the key frames.
        self._places: Any = places.astype(np.int32).data
        self._keys: Any = np.flatnonzero(are_keys).astype(np.int32).data
        tables = self.times.seconds, self.ticks, self._places, self._keys
        self.nbytes = sum(table.nbytes for table in tables)

    def tick_of(self, number: int) -> int:
        return int(self.ticks[self._places[number]])

    def first_from(self, packet: int) -> int:
        """The number of the first frame that is shown no earlier than this packet."""
        return bisect_left(self._places, self.ticks[packet], key=self.ticks.__getitem__)

    def runs(self, sorted_numbers: Sequence[int]) -> list[Run]:
        """What to decode for these frames. The packets between two runs aren't needed."""
        runs: list[Run] = []
        for number in sorted_numbers:
            place = self._places[number]
            key = bisect_right(self._keys, place) - 1
            # A frame may follow a key frame in the file and yet be shown before it.
            while self.ticks[self._keys[key]] > self.ticks[place]:
                key -= 1
            if not runs or self._keys[key] > runs[-1].last + 1:
                runs.append(Run(self._keys[key], place, 0, []))
            runs[-1].last = max(runs[-1].last, place)
            runs[-1].numbers.append(number)
        for run in runs:
            key = bisect_right(self._keys, run.last)
            # A file without a table of key frames marks every packet as one.
            is_known = key < len(self._keys) < len(self.ticks)
            run.stop = self._keys[key] if is_known else len(self.ticks)
        return runs
