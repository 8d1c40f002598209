"""All the packets of a video file that is in memory, if the file is whole."""

import contextlib
from collections.abc import Iterator
from functools import cache
from typing import Any

from feedline import ffmpeg, lazy
from feedline.errors import DataError
from feedline.video.timeline import Timeline, Unpredictable

MOST_PIXELS = 8192 * 8192
MOST_FRAMES = 1_000_000
# Without "explode" a decoder paints over damage.
DECODER_OPTIONS = {"threads": "1", "max_pixels": str(MOST_PIXELS), "err_detect": "explode"}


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
            raise too_long()
    return found


def too_long() -> DataError:
    return DataError(
        f"the video has over {MOST_FRAMES:,} frames, the limit. Cut it into shorter files."
    )


def _refuse_damage(stream: Any, packets: list[Any]) -> None:
    for number in [number for number, packet in enumerate(packets) if packet.is_corrupt]:
        # Where transport streams were joined, FFmpeg marks one of the last packets before a start.
        starts = [packet for packet in packets[number + 1 : number + 3] if packet.is_keyframe]
        if stream.codec_context.name == "hevc":  # its decoder would miss a gap in that key frame
            starts = [p for p in starts if (p.dts or 0) < (packets[number].dts or 0)]
        if not starts or stream.container.format.name != "mpegts":
            raise bad_file("is damaged or cut short")


def timeline_of(stream: Any, packets: list[Any]) -> Timeline:
    name = stream.codec_context.name
    if stream.container.format.name == "mpegts":
        # Its clock may jump back, and older codecs have packets that give no frame.
        clock = [packet.dts for packet in packets]
        if name not in ("h264", "hevc") or None in clock or clock != sorted(clock):
            raise Unpredictable
    if None in (ticks := [packet.pts for packet in packets]):
        raise Unpredictable
    # VP8 has packets that are only referred to, and an edit list hides those outside it.
    are_shown = [not p.is_discard and (name != "vp8" or _vp8_shows(p)) for p in packets]
    return Timeline(ticks, [p.is_keyframe for p in packets], are_shown, float(stream.time_base))


def _vp8_shows(packet: Any) -> bool:
    return bool(memoryview(packet)[0] & 0x10)
