"""Opening a file's bytes with FFmpeg, and nothing else that they may name."""

import contextlib
import io
from collections.abc import Iterator, Mapping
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
