"""A video file to an array of its chosen frames, by the cheapest way that is sure to be right."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import DataError, UnreachableError
from feedline.storage import files
from feedline.storage.urls import NoRanges
from feedline.video import decoder, decoding, demuxing
from feedline.video.demuxing import MOST_PIXELS, pyav
from feedline.video.file import File, Stored
from feedline.video.index import Index, display_matrix, index_of
from feedline.video.timeline import Choice, Times, Unpredictable

MOST_BYTES = 1 << 30

Pixels = NDArray[np.uint8]
# From the height and width of the upright frames to the top, left, height and width to keep.
Window = Callable[[int, int], tuple[int, int, int, int]]


@dataclass
class Reading:
    """The `count` frames that `choose` names, as THWC uint8 RGB."""

    file: File
    count: int
    choose: Choice
    window: Window | None = None

    def pixels(self) -> Pixels:
        with self._naming_file():
            return self._by_any_way()

    def expected_shape(self) -> tuple[int, ...] | None:
        """That of the whole frames, if the file has an index and keeps its first frame's size."""
        with self._naming_file():
            if not (index := self._index):
                return None
        frame = np.broadcast_to(np.uint8(0), index.first_size)
        return self.count, *(_as_displayed(frame, index.matrix) if index.matrix else frame).shape, 3

    @cached_property
    def _index(self) -> Index | None:
        return index_of(self.file)

    @contextlib.contextmanager
    def _naming_file(self) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            # The storage's own errors name it already.
            if isinstance(self.file, Stored) and not isinstance(error, UnreachableError | NoRanges):
                raise DataError(f"{files.shown(self.file.path)}: {error}") from None
            raise

    def _by_any_way(self) -> Pixels:
        if index := self._index:
            for open_gop in False, True:
                with contextlib.suppress(Unpredictable, pyav().FFmpegError):
                    return self._by_index(index, open_gop)
        data = self.file.whole()
        if demuxing.timed_format(data):
            for open_gop in False, True:
                with contextlib.suppress(Unpredictable):
                    return self._from_key_frame(data, open_gop)
        try:
            return self._from_start(data, None)
        except decoding.Miscounted as found:
            times = found.times
        return self._from_start(data, times)

    def _by_index(self, index: Index, open_gop: bool) -> Pixels:
        self._check_size(index.setup.height, index.setup.width)
        with decoder.borrowed(index.setup, open_gop) as own:
            packets = partial(index.packets, self.file, own)
            found = decoding.from_key_frame(
                own.codec, index.timeline, packets, self.choose, open_gop, doubts_keys=True
            )
            return self._converted(found, own.converter, index.matrix)

    def _from_key_frame(self, data: bytes, open_gop: bool) -> Pixels:
        # Probing takes a seventh of the time, and `from_key_frame` notices when it was needed.
        with demuxing.video_stream(data, probes=False) as (stream, packets):
            codec = stream.codec_context
            self._check_size(codec.height, codec.width)
            timeline = demuxing.timeline_of(stream, packets)
            found = decoding.from_key_frame(
                codec, timeline, lambda run: islice(packets, run.start, None), self.choose, open_gop
            )
            return self._converted(found)

    def _from_start(self, data: bytes, times: Times | None) -> Pixels:
        with demuxing.video_stream(data, probes=True) as (stream, packets):
            self._check_size(stream.codec_context.height, stream.codec_context.width)
            return self._converted(decoding.from_start(stream, packets, self.choose, times))

    def _converted(
        self, found: decoding.Found, converter: Any = None, matrix: bytes | None = None
    ) -> Pixels:
        converter = converter or pyav().video.reformatter.VideoReformatter()
        clip: Any = None
        for frame, places in found:
            if clip is None:
                height, width = frame.height, frame.width
                self._check_size(height, width)  # the header may be wrong
                matrix = matrix or display_matrix(frame)
            rgb = converter.reformat(frame, width, height, "rgb24", threads=1).to_ndarray()
            rgb = _as_displayed(rgb, matrix) if matrix else rgb
            if clip is None:
                size = rgb.shape[:2]
                top, left, rows, columns = self.window(*size) if self.window else (0, 0, *size)
                clip = np.empty((self.count, rows, columns, 3), np.uint8)
            for place in places:
                clip[place] = rgb[top : top + rows, left : left + columns]
        return clip  # type: ignore[no-any-return]

    def _check_size(self, height: int, width: int) -> None:
        if height * width > MOST_PIXELS:
            raise DataError(
                f"the video's frames have {width} x {height} pixels, over the limit of "
                f"{MOST_PIXELS:,} pixels. Scale it down or remove it."
            )
        if (size := self.count * height * width * 3) > MOST_BYTES:
            raise DataError(
                f"{self.count} frames of {width} x {height} pixels take {size:,} bytes, and the "
                "limit is 1 GiB. Ask for fewer frames, or scale the video down."
            )


def _as_displayed(frame: Pixels, matrix: bytes) -> Pixels:
    """`frame.rotation` takes a mirror for a turn, so this reads the display matrix itself."""
    # The pixel at (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    frame, down, across = (frame.swapaxes(0, 1), b, c) if abs(b) > abs(a) else (frame, d, a)
    return frame[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
