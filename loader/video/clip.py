"""A video file's bytes to a run of its frames."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline import arguments
from feedline.errors import DataError
from feedline.transforms.base import RandomTransform, encoded_bytes
from feedline.video.frames import (
    MOST_PIXELS,
    Choice,
    Miscounted,
    Unpredictable,
    from_key_frame,
    from_start,
    pyav,
    timed_format,
    video_stream,
)

MOST_BYTES = 1 << 30


class Clip(RandomTransform):
    """Decodes every `stride`-th frame of a video file, `frames` in all, to THWC uint8 RGB.

    The clip starts at a random frame, or with `random=False` lies in the middle of the file.
    Frames are turned upright. With `pad`, a file that is too short repeats its clip's last frame.
    """

    _extensions = "mp4 m4v mov webm mkv avi divx mpg mpeg ts mts m2ts flv wmv ogv 3gp h264 h265"

    def __init__(
        self, frames: int, stride: int = 1, random: bool = True, pad: bool = False
    ) -> None:
        self._frames = arguments.integer("Clip: frames", frames, 1)
        self._stride = arguments.integer("Clip: stride", stride, 1)
        self._random = arguments.choice("Clip: random", random, (False, True))
        self._pads = arguments.choice("Clip: pad", pad, (False, True))
        pyav()

    def _draw(self, data: Any, rng: np.random.Generator) -> NDArray[np.uint8]:
        data = encoded_bytes(data, "a video")
        choose = partial(self._numbers, rng.random() if self._random else None)
        if timed_format(data):
            for find in from_key_frame, partial(from_key_frame, open_gop=True):
                with contextlib.suppress(Unpredictable):
                    return self._read(data, find, choose)
        try:
            return self._read(data, from_start, choose)
        except Miscounted as found:
            count = found.count
        return self._read(data, partial(from_start, count=count), choose)

    def _numbers(self, place: float | None, count: int) -> range:
        span = (self._frames - 1) * self._stride + 1
        if 0 < count < span and self._pads:
            return range(0, count, self._stride)
        if count < span:
            raise DataError(
                f"the video has {count} frames, and {self._frames} at a stride of {self._stride} "
                f"need {span}. Ask for fewer frames or a smaller stride, pass pad=True, or "
                "remove it."
            )
        start = (count - span) // 2 if place is None else int(place * (count - span + 1))
        return range(start, start + span, self._stride)

    def _read(
        self, data: bytes, find: Callable[..., Iterator[Any]], choose: Choice
    ) -> NDArray[np.uint8]:
        # Probing takes a seventh of the time, and `from_key_frame` notices when it was needed.
        with video_stream(data, probes=find is not from_key_frame) as (stream, packets):
            self._check_size(stream.codec_context.height, stream.codec_context.width)
            frames = find(stream, packets, choose)
            first = next(frames)
            height, width = first.height, first.width
            self._check_size(height, width)  # the header may be wrong
            clip = np.empty((self._frames, height, width, 3), np.uint8)
            # One for all frames, since setting it up costs more than converting one.
            converter = pyav().video.reformatter.VideoReformatter()
            for number, frame in enumerate(chain([first], frames)):
                rgb = converter.reformat(frame, width, height, "rgb24", threads=1)
                clip[number] = rgb.to_ndarray()
            clip[number + 1 :] = clip[number]
            return np.ascontiguousarray(_as_displayed(clip, first))

    def _check_size(self, height: int, width: int) -> None:
        if height * width > MOST_PIXELS:
            raise DataError(
                f"the video's frames have {width} x {height} pixels, over the limit of "
                f"{MOST_PIXELS:,} pixels. Scale it down or remove it."
            )
        if (size := self._frames * height * width * 3) > MOST_BYTES:
            raise DataError(
                f"{self._frames} frames of {width} x {height} pixels take {size:,} bytes, and the "
                "limit is 1 GiB. Ask for fewer frames, or scale the video down."
            )


def _as_displayed(clip: NDArray[np.uint8], frame: Any) -> NDArray[np.uint8]:
    """`frame.rotation` takes a mirror for a turn, so this reads the display matrix itself."""
    # `frame.side_data` would tie the frame into a cycle, which keeps it until a collection.
    matrix = pyav().sidedata.sidedata.SideDataContainer(frame).get("DISPLAYMATRIX")
    if matrix is None:
        return clip
    # The pixel at (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    clip, down, across = (clip.swapaxes(1, 2), b, c) if abs(b) > abs(a) else (clip, d, a)
    return clip[:, :: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
