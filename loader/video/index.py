"""Where each packet of an MP4 or Matroska file lies, so that later reads need no container.

FFmpeg's demuxer finds that out, and so edit lists and fragments mean what they do to FFmpeg.
"""

import contextlib
import hashlib
import io
import os
import zlib
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline import ffmpeg
from feedline.video import demuxing
from feedline.video.decoder import Decoder, Setup
from feedline.video.demuxing import DECODER_OPTIONS, MOST_PIXELS, pyav
from feedline.video.file import File
from feedline.video.recent import Recent
from feedline.video.timeline import Run, Timeline, Unpredictable

_MOST_BYTES, _BYTES_AN_ENTRY = 128 << 20, 4096
_CODECS = "h264", "hevc", "vp9", "libdav1d"
_BLANK_BOXES = b"mdat", b"free", b"skip"
_LONGEST_BOX_HEADER = 16
# A Matroska block begins with its track, time and flags.
_BLOCK_HEADER = 4
# Earlier than any frame, so that one which an edit list hides is passed over.
_HIDDEN = -(1 << 62)
# The packets of one read, and those past a run's last that a decoder usually asks for.
_MOST_AT_ONCE, _DELAY = 128, 4


class Index:
    """Raises `Unpredictable` for a stream that a decoder can't follow without its container.

    With `has_data` the stream's packets hold the file's bytes, and otherwise zeros.
    """

    def __init__(self, file: File, stream: Any, has_data: bool) -> None:
        codec = stream.codec_context
        if codec is None or codec.name not in _CODECS or codec.width * codec.height > MOST_PIXELS:
            raise Unpredictable
        self.setup = Setup.of(codec)
        self._offsets, self._sizes, self._sums = array("q"), array("I"), array("I")
        self._hidden = set[int]()
        self.timeline = self._scan(stream, has_data, len(file))
        self._look_at_first_frame(file, codec)
        tables = self._offsets, self._sizes, self._sums
        self.nbytes = self.timeline.nbytes + sum(len(table) * table.itemsize for table in tables)
        self.nbytes += 64 * len(self._hidden) + codec.extradata_size

    def _scan(self, stream: Any, has_data: bool, file_size: int) -> Timeline:
        ticks, are_keys, room = array("q"), array("b"), 2 * file_size
        for packet in stream.container.demux(stream):
            if not (size := packet.size):
                continue
            tick, offset, is_key = packet.pts, packet.pos, packet.is_keyframe
            room -= size  # an index can name the same bytes again and again
            if tick is None or offset is None or packet.is_corrupt or room < 0:
                raise Unpredictable
            if is_key and packet.has_sidedata("new_extradata"):
                raise Unpredictable
            if len(ticks) == demuxing.MOST_FRAMES:
                raise demuxing.too_long()
            if packet.is_discard:
                self._hidden.add(len(ticks))
            if has_data:
                # A block that is laced or compressed isn't its packet, which the sum will show.
                self._sums.append(zlib.crc32(packet))
                offset += _BLOCK_HEADER
            ticks.append(tick)
            are_keys.append(is_key)
            self._offsets.append(offset)
            self._sizes.append(size)
        are_shown = np.ones(len(ticks), bool)
        are_shown[list(self._hidden)] = False
        return Timeline(ticks, are_keys, are_shown, float(stream.time_base))

    def _look_at_first_frame(self, file: File, codec: Any) -> None:
        """PyAV shows the container's rotation only on a frame from the container's own decoder."""
        decoder = Decoder(self.setup)
        first = next(self._read(file, decoder, range(1)))
        frame = _only_frame(codec, first)
        self.matrix, self.first_size = display_matrix(frame), (frame.height, frame.width)
        if self.matrix and display_matrix(_only_frame(decoder.codec, first)):
            raise Unpredictable  # it is the frame's own, and may hide the container's

    def packets(self, file: File, decoder: Decoder, run: Run) -> Iterator[Any]:
        start = run.start
        while start < run.stop:
            stop = min(max(start, run.last + 1) + _DELAY, start + _MOST_AT_ONCE, run.stop)
            yield from self._read(file, decoder, range(start, stop))
            start = stop

    def _read(self, file: File, decoder: Decoder, numbers: range) -> Iterator[Any]:
        ranges = [(self._offsets[n], self._offsets[n] + self._sizes[n]) for n in numbers]
        for number, data in zip(numbers, file.ranges(ranges), strict=True):
            if not data or (self._sums and zlib.crc32(data) != self._sums[number]):
                raise Unpredictable
            tick = _HIDDEN if number in self._hidden else self.timeline.ticks[number]
            yield decoder.packet(data, tick)


def _only_frame(codec: Any, packet: Any) -> Any:
    codec.thread_count, codec.options = 1, dict(DECODER_OPTIONS)
    if not (frames := codec.decode(packet) or codec.decode(None)):
        raise Unpredictable
    return frames[0]


def display_matrix(frame: Any) -> bytes | None:
    # `frame.side_data` would tie the frame into a cycle, which keeps it until a collection.
    matrix = pyav().sidedata.sidedata.SideDataContainer(frame).get("DISPLAYMATRIX")
    return None if matrix is None else bytes(matrix)


class _Outline(io.RawIOBase):
    """An MP4 file with zeros in place of its frames, which are never read."""

    def __init__(self, file: File) -> None:
        self._size, self._position = len(file), 0
        self._starts, self._parts = list[int](), list[bytes]()
        for name, start, stop in ffmpeg.mp4_boxes(file):
            if name in ffmpeg.NEEDED_BOXES:
                ffmpeg.check_length(self._size, stop, "video")
            kept = min(stop, start + _LONGEST_BOX_HEADER) if name in _BLANK_BOXES else stop
            self._starts.append(start)
            self._parts.append(file[start : min(kept, self._size)])

    def digest(self) -> bytes:
        """Files that agree in this have the same index."""
        return hashlib.sha256(b"".join([self._size.to_bytes(8), *self._parts])).digest()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        following = bisect_right(self._starts, self._position)
        stop = self._starts[following] if following < len(self._starts) else self._size
        size, data = max(min(size, stop - self._position), 0), b""
        if following:
            at = self._position - self._starts[following - 1]
            data = self._parts[following - 1][at : at + size]
        self._position += size
        return data.ljust(size, b"\0")


# The tuple is empty for a file that can't be indexed.
_indexes = Recent[tuple[Index, ...]](_MOST_BYTES)


def index_of(file: File) -> Index | None:
    known = _indexes.get(file.identity) if file.identity else None
    if known is None:
        known = _found(file)
    return known[0] if known else None


def _found(file: File) -> tuple[Index, ...]:
    head = file[:512]
    if (name := demuxing.timed_format(head)) not in ("mov", "matroska"):
        return ()
    outline = _Outline(file) if name == "mov" else None
    key = file.identity or (outline.digest() if outline else hashlib.sha256(file.whole()).digest())
    if (known := _indexes.get(key)) is not None:
        return known
    options = {"err_detect": "crccheck", "codec_whitelist": "none"}
    if outline:
        options["fflags"] = "+noparse+nofillin"  # a parser would look at the zeros
    else:
        ffmpeg.check_length(len(file), ffmpeg.stated_size(head), "video")
    known = ()
    with outline or file.opened() as content, contextlib.ExitStack() as stack:
        # Reading the whole file will say what is wrong with it, if anything is.
        stack.enter_context(contextlib.suppress(Unpredictable, ffmpeg.Unreadable))
        opening = ffmpeg.opened(content, "video", "video", DECODER_OPTIONS, name, **options)
        streams = ffmpeg.video_streams(stack.enter_context(opening))
        index = Index(file, streams[0], has_data=not outline) if streams else None
        # A single frame may be a cover that isn't marked as one.
        if index and (len(streams) == 1 or len(index.timeline.ticks) > 1):
            known = (index,)
    _indexes.put(key, known, _BYTES_AN_ENTRY + sum(index.nbytes for index in known))
    return known
