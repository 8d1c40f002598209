"""Opening a file's bytes with FFmpeg, and nothing else that they may name.

FFmpeg takes what is left of a cut file for a shorter one, so the stated sizes are read here.
"""

import contextlib
import functools
import io
import struct
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, BinaryIO, Protocol

from feedline import lazy
from feedline.errors import DataError

EBML, SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
FIRST_BOXES = b"ftyp", b"moov", b"mdat", b"free", b"skip", b"wide"
NEEDED_BOXES = b"mdat", b"moov", b"moof"
_ASF = bytes.fromhex("3026b2758e66cf11")
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_FLV_SIZE = b"\0\x08filesize\0"


class Unreadable(DataError):
    """FFmpeg has refused the file."""


class Sliceable(Protocol):
    """Bytes, or a file that reads them when they are asked for."""

    def __len__(self) -> int: ...
    def __getitem__(self, part: slice, /) -> bytes: ...


@contextlib.contextmanager
def opened(
    data: bytes | BinaryIO | io.RawIOBase,
    kind: str,
    extra: str,
    decoder_options: Mapping[str, str],
    format: str | None = None,
    **options: str,
) -> Iterator[Any]:
    """PyAV's container, of any format. While it is open, FFmpeg's errors become `DataError`s.

    Messages call the file a `kind`, such as "sound", and PyAV comes with Feedline's `extra`.
    `options` are the demuxer's. Without `format`, the content decides.
    """
    av = lazy.require("av", extra)
    file = io.BytesIO(data) if isinstance(data, bytes) else data
    problem = f"file begins with {file.read(12)!r}, and FFmpeg can't read it as one whole file"
    file.seek(0)
    try:
        with av.open(
            file,
            "r",
            format=format,
            # Playlists, concat lists and SDP reach other files and URLs only through a protocol.
            container_options=options | {"protocol_whitelist": "none"},
            options=dict(decoder_options),
            metadata_errors="replace",
        ) as container:
            problem = "can't be decoded"
            yield container
    except av.FFmpegError as error:
        raise Unreadable(f"the {kind} {problem}: {error.strerror}. Replace or remove it.") from None


def video_streams(container: Any) -> list[Any]:
    """Those that aren't marked as cover pictures."""
    return [s for s in container.streams.video if not s.disposition & s.disposition.attached_pic]


@functools.cache
def extensions() -> frozenset[str]:
    """Those of all the formats that FFmpeg knows."""
    av = lazy.require("av", "video")
    return frozenset().union(*(av.ContainerFormat(f).extensions for f in av.formats_available))


def kind_of(data: bytes) -> str | None:
    """Whether the content is a "video" or only a "sound". None for the rest, such as a picture."""
    with contextlib.suppress(DataError), opened(data, "", "video", {"threads": "1"}) as container:
        if not (streams := video_streams(container)):
            return "sound" if container.streams.audio else None
        frames = (packet for packet in container.demux(streams) if packet.size)
        if next(islice(frames, len(streams), None), None) is not None:  # more than one each
            return "video"
    return None


def check_whole(data: bytes, kind: str) -> None:
    check_length(len(data), stated_size(data), kind)


def check_length(length: int, stated: int, kind: str) -> None:
    if stated > length:
        raise DataError(
            f"the {kind} file is cut short: it has {length:,} of at least {stated:,} bytes. "
            "Replace or remove it."
        )


def stated_size(data: bytes) -> int:
    """The least size that the file's headers give it; 0 if they give none."""
    if data.startswith(EBML) and (at := data.find(SEGMENT, 0, 256)) > 0:
        _, start, length = matroska_element(data, at)
        return start + (length or 0)
    if data[4:8] in FIRST_BOXES:
        return max((end for name, _, end in mp4_boxes(data) if name in NEEDED_BOXES), default=0)
    # Recorders leave this size wrong in a WAV. An AVI that was written to a pipe has all bits set.
    if data.startswith(b"RIFF") and not data.startswith(b"WAVE", 8):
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


def mp4_boxes(data: Sliceable) -> Iterator[tuple[bytes, int, int]]:
    """The name, start and stated end of each outermost box."""
    at, length = 0, len(data)
    while at + 8 <= length:
        if (size := int.from_bytes(data[at : at + 4])) == 1:
            size = int.from_bytes(data[at + 8 : at + 16])
        if size < 8:
            break
        yield data[at + 4 : at + 8], at, at + size
        at += size


def matroska_element(data: bytes, at: int) -> tuple[bytes, int, int | None]:
    """Its name, and its content's start and size, which a live recording leaves open.

    The name is empty if no element begins here.
    """
    # The first byte of a name or size tells its width.
    size_at = at + 9 - data[at].bit_length()
    width = 9 - int.from_bytes(data[size_at : size_at + 1]).bit_length()
    if size_at - at > 4 or width > 8:
        return b"", at, None
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(data[size_at : size_at + width]) & unknown
    return data[at:size_at], size_at + width, None if size == unknown else size
