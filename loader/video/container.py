"""A video file's stream and packets, if the file is whole."""

import contextlib
import functools
import struct
from collections.abc import Iterator
from typing import Any

from feedline import extras, ffmpeg
from feedline.errors import DataError

MOST_PIXELS = 8192 * 8192
MOST_FRAMES = 1_000_000

_EBML = b"\x1a\x45\xdf\xa3"
_SEGMENT = b"\x18\x53\x80\x67"
_ASF = bytes.fromhex("3026b2758e66cf11")
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_FLV_SIZE = b"\0\x08filesize\0"
_FIRST_BOXES = b"ftyp", b"moov", b"mdat", b"free", b"skip", b"wide"
# Without "explode" a decoder paints over damage.
DECODER_OPTIONS = {"threads": "1", "max_pixels": str(MOST_PIXELS), "err_detect": "explode"}


@functools.cache
def pyav() -> Any:
    return extras.require("av", "video")


def bad_file(reason: str) -> DataError:
    return DataError(f"the video {reason}. Replace or remove it.")


def timed_format(data: bytes) -> str | None:
    """FFmpeg's name of the format, if it stores when each frame is shown.

    For others, such as AVI, FFmpeg makes up times, which can't tell a frame's number.
    """
    if data.startswith(_EBML):
        return "matroska"
    if data[4:8] in _FIRST_BOXES:
        return "mov"
    return "mpegts" if data[:940:188] == b"GGGGG" and not data.startswith(b"GIF") else None


@contextlib.contextmanager
def video_stream(data: bytes, probes: bool) -> Iterator[tuple[Any, list[Any]]]:
    """The first stream that is no cover picture, and its packets.

    With `probes` FFmpeg decodes the first frames, to learn what the headers leave unsaid.
    """
    if not data:
        raise bad_file("file is empty")
    # FFmpeg would take what is left of it for a shorter video.
    if (size := _stated_size(data)) > len(data):
        raise bad_file(f"file is cut short: it has {len(data):,} of at least {size:,} bytes")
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


def _stated_size(data: bytes) -> int:
    """The least size that the file's headers give it; 0 if they give none."""
    if data.startswith(_EBML):
        return _matroska_size(data)
    if data[4:8] in _FIRST_BOXES:
        return _mp4_size(data)
    if data.startswith(b"RIFF"):  # one that was written to a pipe has all bits set
        return (int.from_bytes(data[4:8], "little") + 1) % (1 << 32)
    if data.startswith(_ASF) and (at := data.find(_ASF_PROPERTIES)) > 0:
        return int.from_bytes(data[at + 40 : at + 48], "little")
    if data.startswith(b"FLV") and 0 < (at := data.find(_FLV_SIZE, 0, 4096)) < len(data) - 19:
        size = struct.unpack_from(">d", data, at + len(_FLV_SIZE))[0]
        return int(size) if 0 < size < 1 << 63 else 0
    if data.startswith(b"OggS"):  # where its last page ends
        lengths_at = data.rfind(b"OggS\0") + 27
        count = int.from_bytes(data[lengths_at - 1 : lengths_at])
        return lengths_at + count + sum(data[lengths_at : lengths_at + count])
    return 0


def _mp4_size(data: bytes) -> int:
    """Where the last box of frames or of their index claims to end."""
    start = end = 0
    while start + 8 <= len(data):
        size, kind = int.from_bytes(data[start : start + 4]), data[start + 4 : start + 8]
        if size == 1:
            size = int.from_bytes(data[start + 8 : start + 16])
        if size < 8:
            break
        start += size
        if kind in (b"mdat", b"moov", b"moof"):
            end = start
    return end


def _matroska_size(data: bytes) -> int:
    """Where the segment claims to end; 0 for a live recording, which doesn't say."""
    start = data.find(_SEGMENT, 0, 256) + len(_SEGMENT)
    if not len(_SEGMENT) <= start < len(data):
        return 0
    width = 9 - data[start].bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(data[start : start + width]) & unknown
    return 0 if size == unknown else start + width + size
