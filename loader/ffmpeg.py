"""Opening a file's bytes with FFmpeg, and nothing else that they may name."""

import contextlib
import functools
import io
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from feedline import extras
from feedline.errors import DataError


@contextlib.contextmanager
def opened(
    data: bytes,
    kind: str,
    extra: str,
    decoder_options: Mapping[str, str] | None = None,
    format: str | None = None,
    **options: str,
) -> Iterator[Any]:
    """PyAV's container, of any format. While it is open, FFmpeg's errors become `DataError`s.

    Messages call the file a `kind`, such as "sound", and PyAV comes with Feedline's `extra`.
    `options` are the demuxer's. Without `format`, the content decides.
    """
    av = extras.require("av", extra)
    problem = f"file begins with {data[:12]!r}, and FFmpeg can't read it as one whole file"
    try:
        with av.open(
            io.BytesIO(data),
            format=format,
            # Playlists, concat lists and SDP reach other files and URLs only through a protocol.
            container_options=options | {"protocol_whitelist": "none"},
            options=dict(decoder_options or {}),
            metadata_errors="replace",
        ) as container:
            problem = "can't be decoded"
            yield container
    except av.FFmpegError as error:
        raise DataError(f"the {kind} {problem}: {error.strerror}. Replace or remove it.") from None


def video_streams(container: Any) -> list[Any]:
    """Those that aren't marked as cover pictures."""
    return [s for s in container.streams.video if not s.disposition & s.disposition.attached_pic]


@functools.cache
def extensions() -> frozenset[str]:
    """Those of all the formats that FFmpeg knows."""
    av = extras.require("av", "video")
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
