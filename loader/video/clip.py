"""A video file to a run of its frames."""

import math
import numbers
from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from feedline import arguments
from feedline.errors import ArgumentError, DataError
from feedline.transforms.base import RandomTransform
from feedline.video.demuxing import pyav
from feedline.video.file import is_path, video_file
from feedline.video.reading import Pixels, Reading
from feedline.video.timeline import Times


class Clip(RandomTransform):
    r"""Decodes a run of a video's frames, as uint8 RGB in the shape (T, H, W, 3).

    Args:
        frames: How many frames to take.
        stride: Takes every `stride`-th frame. At a variable frame rate those are unevenly spaced
            in time.
        random: Starts at a random frame. With False the clip is the middle of the file.
        pad: Takes a file that is too short from its start, and repeats the last frame taken.
        fps: In place of `stride`: takes the frames nearest to so many moments a second. Above the
            file's own rate, frames repeat.

    Examples:
        >>> file = b"YUV4MPEG2 W8 H6 F25:1 C444\n" + (b"FRAME\n" + bytes(144)) * 50  # two seconds
        >>> video.Clip(4, stride=2)(file).shape
        (4, 6, 8, 3)

    Notes:
        Without `pad`, a file is a bad sample unless it has `(frames - 1) * stride + 1` frames, or
        with `fps` lasts `(frames - 1) / fps` seconds.
    """

    _extensions = "mp4 m4v mov webm mkv avi divx mpg mpeg ts mts m2ts flv wmv ogv 3gp h264 h265"
    _fps: float | None = None

    def __init__(
        self,
        frames: int,
        stride: int = 1,
        random: bool = True,
        pad: bool = False,
        *,
        fps: float | None = None,
    ) -> None:
        self._frames = arguments.integer("Clip: frames", frames, 1)
        self._stride = arguments.integer("Clip: stride", stride, 1)
        self._random = arguments.choice("Clip: random", random, (False, True))
        self._pads = arguments.choice("Clip: pad", pad, (False, True))
        if fps is not None:
            given: Any = fps
            if not isinstance(given, numbers.Real) or not 0 < float(given) < math.inf:
                raise ArgumentError(f"Clip: fps must be a number above 0, not {fps!r}.")
            if stride != 1:
                raise ArgumentError("Clip: fps and stride both space the frames. Pass only one.")
            self._fps = float(fps)
        pyav()

    def _data_key(self, example: Any) -> int | str | None:
        return None if is_path(example) else super()._data_key(example)

    def _draw(self, data: Any, rng: np.random.Generator) -> Pixels:
        return self._reading(data, rng).pixels()

    def _reading(self, data: Any, rng: np.random.Generator) -> Reading:
        file, place = video_file(data), rng.random() if self._random else None
        return Reading(file, self._frames, partial(self._numbers, place))

    def _numbers(self, place: float | None, times: Times) -> list[int]:
        if self._fps and times:
            found = self._by_time(place, times, self._fps)
        else:
            found = self._by_stride(place, len(times))
        return [*found, *[found[-1]] * (self._frames - len(found))]

    def _by_stride(self, place: float | None, count: int) -> Sequence[int]:
        span = (self._frames - 1) * self._stride + 1
        if 0 < count < span and self._pads:
            return range(0, count, self._stride)
        if count < span:
            raise DataError(
                f"the video has {count} frames, and {self._frames} at a stride of {self._stride} "
                f"need {span}. Ask for fewer frames or a smaller stride, pass pad=True, or "
                "remove it."
            )
        start = _start(place, count - span + 1)
        return range(start, start + span, self._stride)

    def _by_time(self, place: float | None, times: Times, fps: float) -> Sequence[int]:
        # The last frame is the nearest for a while after its time.
        span, end = (self._frames - 1) / fps, times.seconds[-1] + times.usual_gap / 2
        if span > end and not self._pads:
            raise DataError(
                f"the video's frames span {times.seconds[-1]:g} s, and {self._frames} at {fps:g} a "
                f"second need {span:g} s. Ask for fewer frames or a higher fps, pass pad=True, or "
                "remove it."
            )
        starts = bisect_right(times.seconds, end - span)
        first = times.seconds[_start(place, starts)] if starts else 0
        count = self._frames if starts else min(int(end * fps) + 1, self._frames)
        return [times.nearest(first + number / fps) for number in range(count)]


def _start(place: float | None, starts: int) -> int:
    return (starts - 1) // 2 if place is None else int(place * starts)
