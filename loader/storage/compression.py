"""Knowing compressed files, and unpacking them so that no cut or damaged one passes for whole."""

import gzip
import io
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO, NamedTuple

from feedline.errors import DataError
from feedline.lazy import require
from feedline.storage import urls

# Fixed, so that what comes before an error depends on the file alone.
_PIECE_BYTES = 1 << 16
# The history that a stream may ask its reader to keep: 2 GiB, as `zstd --long=31` does.
_WINDOW_BITS = 31
ENDS_EARLY = "it ends before its end mark"

Pieces = Iterator[bytes]


class DamagedStream(DataError):
    """Compressed data is cut short or damaged. The message leaves it to the caller to say where."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class Compression(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    magic: re.Pattern[bytes]
    pieces: Callable[[BinaryIO], Pieces]

    def opened(self, file: BinaryIO) -> BinaryIO:
        """The unpacked bytes, as a stream that can't seek. Closing it leaves `file` open."""
        return stream_of(self.pieces(file), self.name)


def stream_of(pieces: Pieces, name: str = "") -> BinaryIO:
    """The pieces as a file. `name` is that of the compression, for messages."""
    return io.BufferedReader(_Stream(name, pieces), _PIECE_BYTES)


class _Damage(Exception):
    """A library's complaint about the data, as opposed to a failure to read the file."""


class _Stream(io.RawIOBase):
    def __init__(self, name: str, pieces: Pieces) -> None:
        self._name, self._pieces = name, pieces
        self._rest = memoryview(b"")
        # A generator that has raised would seem to have reached its end.
        self._error: Exception | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._rest and self._error is None:
            try:
                self._rest = memoryview(next(self._pieces, b""))
            except _Damage as damage:
                # With no cause: bz2's is an OSError, which would put the blame on this host.
                message = f"the {self._name} data is cut short or damaged ({damage})."
                self._error = DamagedStream(f"{message} Get the file again.", str(damage))
            except Exception as error:
                self._error = error
        if self._error is not None:
            raise self._error
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def _gzip(file: BinaryIO) -> Pieces:
    try:
        with gzip.GzipFile(fileobj=file, mode="rb") as stream:
            yield from iter(partial(stream.read1, _PIECE_BYTES), b"")
            if stream.mtime is None:  # it met no header, and takes that for a stream of no bytes
                raise EOFError
    except EOFError:
        raise _Damage(ENDS_EARLY) from None
    except (zlib.error, gzip.BadGzipFile) as error:
        raise _Damage(error) from None


def _complaint(error: Exception) -> Exception:
    """Zstandard and xz report a window that is too large as they do damage."""
    if re.search("too much memory|usage limit", str(error)):
        return _Damage("its window is over the limit of 2 GiB; if it was packed so, use less")
    return MemoryError(str(error)) if "not enough memory" in str(error) else _Damage(error)


def _frames(
    file: BinaryIO, begin: Callable[[], Any], errors: type[Exception], padding: bytes = b""
) -> Pieces:
    """All frames in turn. `bz2.open` and `lzma.open` would take a damaged later one for the end."""
    data = file.read(_PIECE_BYTES)
    while True:
        frame = begin()
        while not frame.eof:
            try:
                piece = frame.decompress(data, _PIECE_BYTES)
            except errors as error:
                raise _complaint(error) from None
            data = getattr(frame, "unconsumed_tail", b"")  # all but zlib keep it themselves
            if piece:
                yield piece
            elif not frame.eof and not (data := file.read(_PIECE_BYTES)):
                raise _Damage(ENDS_EARLY)
        data = frame.unused_data or b""
        while not (data := data.lstrip(padding)):
            if not (data := file.read(_PIECE_BYTES)):
                return


# These import on demand, since some builds of Python lack bz2 or lzma.
def _bzip2(file: BinaryIO) -> Pieces:
    import bz2

    return _frames(file, bz2.BZ2Decompressor, OSError, b"\0")


def _xz(file: BinaryIO) -> Pieces:
    import lzma

    begin = partial(lzma.LZMADecompressor, memlimit=1 << _WINDOW_BITS)
    return _frames(file, begin, lzma.LZMAError, b"\0")


def _zstd(file: BinaryIO) -> Pieces:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    options = {zstd.DecompressionParameter.window_log_max.value: _WINDOW_BITS}
    return _frames(file, partial(zstd.ZstdDecompressor, options=options), zstd.ZstdError)


def _lz4(file: BinaryIO) -> Pieces:
    return _frames(file, require("lz4.frame", "lz4").LZ4FrameDecompressor, RuntimeError)


def _zlib(file: BinaryIO) -> Pieces:
    return _frames(file, zlib.decompressobj, zlib.error)


_COMPRESSIONS = [
    Compression("gzip", ("gz", "gzip"), re.compile(rb"\x1f\x8b"), _gzip),
    Compression("bzip2", ("bz2",), re.compile(rb"BZh"), _bzip2),
    Compression("xz", ("xz", "lzma"), re.compile(rb"\xfd7zXZ|\x5d\0\0"), _xz),
    # pzstd begins with a frame that readers skip.
    Compression("zstd", ("zst", "zstd"), re.compile(rb"\x28\xb5\x2f\xfd|[P-_]\*M\x18"), _zstd),
    Compression("lz4", ("lz4",), re.compile(rb"\x04\x22M\x18"), _lz4),
    Compression("zlib", ("zlib", "zz"), re.compile(rb"\x78[\x01\x5e\x9c\xda]"), _zlib),
]
_BY_SUFFIX = {suffix: each for each in _COMPRESSIONS for suffix in each.suffixes}


def by_suffix(name: str) -> Compression | None:
    _, dot, suffix = name.rpartition(".")
    return _BY_SUFFIX.get(suffix.lower()) if dot else None


def by_content(beginning: bytes) -> Compression | None:
    return next((each for each in _COMPRESSIONS if each.magic.match(beginning)), None)


def read_up_to(file: BinaryIO, size: int) -> bytes:
    """Like `file.read(size)`, but it allocates little more than the file turns out to hold."""
    step = 16 * _PIECE_BYTES
    if size <= step:
        return file.read(size)
    gathered = io.BytesIO()
    while piece := file.read(min(step, size - gathered.tell())):
        gathered.write(piece)
    return gathered.getvalue()


def is_compressed(name: str) -> bool:
    return by_suffix(urls.shown(name)) is not None


def inner_name(name: str) -> str:
    """Without a compression's suffix, or a URL's query."""
    shown = urls.shown(name)
    return shown.rpartition(".")[0] if by_suffix(shown) else shown


def decompressed(file: BinaryIO, name: str) -> BinaryIO:
    """The file itself if it is plain, or else a stream whose reads may raise `DamagedStream`."""
    compression = by_suffix(urls.shown(name))
    return compression.opened(file) if compression else file
