"""A video file's bytes to a run of its frames, if the file is whole.

Frames are found by their numbers, as decoding the whole file would count them.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline import arguments, ffmpeg, lazy
from feedline.errors import DataError
from feedline.transforms.base import RandomTransform, encoded_bytes

MOST_BYTES = 1 << 30
MOST_PIXELS = 8192 * 8192
MOST_FRAMES = 1_000_000
# Without "explode" a decoder paints over damage.
DECODER_OPTIONS = {"threads": "1", "max_pixels": str(MOST_PIXELS), "err_detect": "explode"}

# From the number of frames in a file to those that are wanted.
Choice = Callable[[int], range]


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


@cache
def pyav() -> Any:
    return lazy.require("av", "video")


def bad_file(reason: str) -> DataError:
    return DataError(f"the video {reason}. Replace or remove it.")


def timed_format(data: bytes) -> str | None:
    """FFmpeg's name of the format, if it stores when each frame is shown.

    For others, such as AVI, FFmpeg makes up times, which can't tell a frame's number.
    """
    if data.startswith(ffmpeg.EBML):
        return "matroska"
    if data[4:8] in ffmpeg.FIRST_BOXES:
        return "mov"
    return "mpegts" if data[:940:188] == b"GGGGG" and not data.startswith(b"GIF") else None


@contextlib.contextmanager
def video_stream(data: bytes, probes: bool) -> Iterator[tuple[Any, list[Any]]]:
    """The first stream that is no cover picture, and its packets.

    With `probes` FFmpeg decodes the first frames, to learn what the headers leave unsaid.
    """
    if not data:
        raise bad_file("file is empty")
    ffmpeg.check_whole(data, "video")
    name, options = timed_format(data), {"err_detect": "crccheck"}
    if not probes and name != "mpegts":  # which has no headers
        options["codec_whitelist"] = "none"
    with ffmpeg.opened(data, "video", "video", DECODER_OPTIONS, name, **options) as container:
        if not (streams := ffmpeg.video_streams(container)):
            raise bad_file("file has no video stream")
        packets = _packets_of(streams, len(data))
        # Not every format can mark a cover as one.
        stream = next((s for s in streams if len(packets[s.index]) > 1), streams[0])
        if stream.codec_context is None:
            raise bad_file("has a codec that PyAV can't decode")
        _refuse_damage(stream, packets[stream.index])
        yield stream, packets[stream.index]


def _packets_of(streams: list[Any], file_size: int) -> dict[int, list[Any]]:
    """All of each stream's packets, since a header's count of frames may be wrong."""
    found, size = {stream.index: list[Any]() for stream in streams}, 0
    for packet in streams[0].container.demux(streams):
        if not (packet_size := packet.size):
            continue
        (packets := found[packet.stream_index]).append(packet)
        size += packet_size
        # An index can name the same bytes again and again.
        if size > 2 * file_size:
            raise bad_file("is damaged or cut short")
        if len(packets) > MOST_FRAMES:
            raise DataError(
                f"the video has over {MOST_FRAMES:,} frames, the limit. Cut it into shorter files."
            )
    return found


def _refuse_damage(stream: Any, packets: list[Any]) -> None:
    for number in [number for number, packet in enumerate(packets) if packet.is_corrupt]:
        # Where transport streams were joined, FFmpeg marks one of the last packets before a start.
        starts = [packet for packet in packets[number + 1 : number + 3] if packet.is_keyframe]
        if stream.codec_context.name == "hevc":  # its decoder would miss a gap in that key frame
            starts = [p for p in starts if (p.dts or 0) < (packets[number].dts or 0)]
        if not starts or stream.container.format.name != "mpegts":
            raise bad_file("is damaged or cut short")


class Unpredictable(Exception):
    """The packets' timestamps don't tell which frames the decoder gives."""


class Miscounted(DataError):
    """The file has `count` frames, and another number of packets."""

    def __init__(self, count: int) -> None:
        super().__init__("the video is damaged: frames are missing. Replace or remove it.")
        self.count = count


def from_key_frame(
    stream: Any, packets: list[Any], choose: Choice, open_gop: bool = False
) -> Iterator[Any]:
    """Decodes only what the chosen frames need. Raises `Unpredictable` if it can't be sure.

    H.264's decoder takes the start of an open GOP for damage. With `open_gop` it may go on, and
    every frame from there to the clip's end must come out whole instead.
    """
    codec = stream.codec_context
    if open_gop:
        if codec.name != "h264":
            raise Unpredictable
        codec.options = {"err_detect": "0"}
    if stream.container.format.name == "mpegts":
        # Its clock may jump back, and older codecs have packets that give no frame.
        clock = [packet.dts for packet in packets]
        if codec.name not in ("h264", "hevc") or None in clock or clock != sorted(clock):
            raise Unpredictable
    # VP8 has packets that are only referred to, and an edit list hides those outside it.
    is_vp8 = codec.name == "vp8"
    times = [p.pts for p in packets if not p.is_discard and (not is_vp8 or _vp8_shows(p))]
    if not times or None in times or len(set(times)) < len(times):
        raise Unpredictable
    shown = sorted(times)
    if not packets[0].is_keyframe or packets[0].pts is None or packets[0].pts > shown[0]:
        raise Unpredictable  # it was cut from a longer stream, and its first frames are lost
    wanted = [shown[number] for number in choose(len(shown))]

    # A frame may follow a key frame in the file and yet be shown before it, so times decide.
    start = max(
        number
        for number, packet in enumerate(packets)
        if packet.is_keyframe and packet.pts is not None and packet.pts <= wanted[0]
    )
    # Only H.264's mark for a frame that no other needs holds on all temporal layers.
    skips = codec.name == "h264" and times != shown and not open_gop
    expected = wanted if skips else [t for t in shown if packets[start].pts <= t <= wanted[-1]]
    kept = set(wanted)

    def fed() -> Iterator[Any]:
        for packet in packets[start:]:
            if skips:
                codec.skip_frame = "DEFAULT" if packet.pts in kept else "NONREF"
            yield packet

    def checked() -> Iterator[int]:
        yield from expected
        # If the times are those of decoding, an open GOP shows only in the frame after its first.
        if len(expected) == 1 and times == shown and codec.has_b_frames:
            yield from shown[shown.index(expected[0]) + 1 :][:1]

    frames = _decoded(codec, fed())
    for time in checked():
        try:
            frame = next((f for f in frames if f.pts is None or f.pts >= time), None)
        except (pyav().FFmpegError, DataError):
            # Not every key frame is a clean start. Real damage shows again from the file's start.
            raise Unpredictable from None
        if frame is None or frame.pts != time:
            raise Unpredictable
        if time in kept:
            yield frame


def from_start(
    stream: Any, packets: list[Any], choose: Choice, count: int | None = None
) -> Iterator[Any]:
    """Decodes the whole file, or with the `count` of its frames only up to the last one chosen.

    Without it each packet is taken for a frame, and `Miscounted` says if that chose wrongly.
    """
    codec, wanted, found = stream.codec_context, range(0), 0
    with contextlib.suppress(DataError):  # too few, by a count that is still a guess
        wanted = choose(count or len(packets))
    # These take the start of a cut for damage. Only H.264's also marks the frames that have some.
    if codec.name == "h264" or (codec.name == "hevc" and packets and not packets[0].is_keyframe):
        codec.options = {"err_detect": "0"}
    for frame in _decoded(codec, packets):
        if found in wanted:
            yield frame
        found += 1
        if count and found > wanted[-1]:
            return
    if choose(found) != wanted:
        raise Miscounted(found)


def _decoded(codec: Any, packets: Iterable[Any]) -> Iterator[Any]:
    if not codec.is_open:
        codec.thread_count, codec.options = 1, DECODER_OPTIONS | codec.options
    for packet in chain(packets, [None]):
        for frame in codec.decode(packet):
            if frame.is_corrupt:
                raise bad_file("has a damaged frame")
            yield frame


def _vp8_shows(packet: Any) -> bool:
    return bool(memoryview(packet)[0] & 0x10)
