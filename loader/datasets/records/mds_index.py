"""What an MDS folder's index.json says of each shard: its place, its columns and its hashes.

A shard is its count of samples, their offsets and that of its end, all of 32 bits, a copy of its
settings, and the samples. A sample is a 32-bit size for each column whose size varies, and then the
value of each column.
"""

import contextlib
import hashlib
import json
import math
import os
import posixpath
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.datasets.file_sources import chosen
from feedline.errors import DataError
from feedline.lazy import require
from feedline.protocol.addresses import private_folder
from feedline.storage import compression, disk_cache, files

Decode = Callable[[bytes], Any]

# A type's byte is its width in bits, plus 0 if it is unsigned, 1 if signed and 2 for a float.
_DTYPES = {
    bits + number: np.dtype(f"<{kind}{bits // 8}")
    for bits in (8, 16, 32, 64)
    for number, kind in enumerate("uif" if bits > 8 else "ui")
}
_DTYPES_BY_NAME = {dtype.name: dtype for dtype in _DTYPES.values()}
MOST_ITEMS, MOST_PIXELS = 1 << 20, 1 << 28
# What decoding damaged bytes may raise.
_ERRORS = (ValueError, LookupError, ArithmeticError, struct.error, RecursionError)

LARGEST_SAMPLE = 1 << 30
# The compressions whose shards are unpacked in one piece.
UNPACKED_WHOLE = ("br", "snappy")
_LARGEST_SHARD = (1 << 32) - 1
_PIECE_BYTES = 1 << 20
# Room for the digests of about 100,000 shards.
_KEPT_BYTES = 4 << 20


class Layout:
    """The columns of a shard's samples."""

    def __init__(self, sizes: list[Any], columns: list[tuple[str, int, Decode]]) -> None:
        """A size that varies is None. `columns` has each wanted one's name, number and decoding."""
        self._sizes, self.columns = sizes, columns
        self._varying = [number for number, size in enumerate(sizes) if size is None]
        self._head = f"<{len(self._varying)}I"
        self.fixed_bounds = None if self._varying else self.bounds(b"")

    def bounds(self, data: bytes) -> list[int] | None:
        """Where each column begins and the last one ends. None if a sample can't hold its sizes."""
        sizes = self._sizes.copy()
        if len(data) < (head := 4 * len(self._varying)):
            return None
        for number, size in zip(self._varying, struct.unpack_from(self._head, data), strict=True):
            sizes[number] = size
        return list(accumulate(sizes, initial=head))


class Shard(NamedTuple):
    path: str
    compression: str
    samples: int
    size: int  # unpacked
    layout: Layout
    hashes: dict[str, Any]
    unpacked_hashes: dict[str, Any]

    @property
    def head(self) -> int:
        """The size of the count and the offsets."""
        return 4 * (self.samples + 2)

    def fault(self, row: int, problem: object) -> DataError:
        return DataError(f"{files.shown(self.path)}, sample {row:,}: {problem}")

    def damaged(self, row: int, reason: object) -> DataError:
        return self.fault(row, f"{reason}. Copy the shard again, with its own index.json.")

    def check_count(self, row: int, count: bytes) -> None:
        if count != self.samples.to_bytes(4, "little"):
            raise self.damaged(row, f"the shard doesn't begin with its count of {self.samples:,}")

    def check_bounds(self, row: int, start: int, stop: int) -> None:
        if not self.head <= start <= stop <= self.size:
            raise self.damaged(row, f"its offsets, {start:,} and {stop:,}, don't fit the shard")
        if stop - start > LARGEST_SAMPLE:
            raise self.fault(row, f"{stop - start:,} bytes are over the limit of 1 GiB. Split it.")

    def sample(self, row: int, data: bytes) -> dict[str, Any]:
        if (bounds := self.layout.fixed_bounds or self.layout.bounds(data)) is None:
            raise self.damaged(row, "it is damaged (it is too short for its columns)")
        if bounds[-1] != len(data):
            claim = f"its columns claim {bounds[-1]:,} bytes of {len(data):,}"
            raise self.damaged(row, f"it is damaged ({claim})")
        sample = {}
        for name, number, decode in self.layout.columns:
            try:
                sample[name] = decode(data[bounds[number] : bounds[number + 1]])
            except DataError as error:  # a limit
                raise self.fault(row, f"in column {name!r}, {error}. Split the value.") from None
            except _ERRORS as error:
                reason = f"in column {name!r}, {type(error).__name__}: {error}"
                raise self.damaged(row, f"it is damaged ({reason})") from None
        return sample

    def check_local(self) -> None:
        """A local shard's hash is checked by one process of the host. Others take its digest."""
        if files.is_url(self.path) or not (known := _first_known(self.hashes)):
            return
        name, state = known

        def computed() -> bytes:
            with files.reading(self.path) as file:
                while piece := file.read(_PIECE_BYTES):
                    state.update(piece)
            return str(state.hexdigest()).encode()

        key = f"{name} of {files.version(self.path)} of {self.path}"
        try:
            cache = disk_cache.opened(os.fspath(private_folder() / "hashes"), _KEPT_BYTES)
        except OSError:  # no temporary folder can be written
            digest = computed()
        else:
            digest = cache.get_or_make(key, computed)
        self._check_digest(name, digest.decode())

    def checking(self, file: Any) -> Any:
        """The open shard. A remote one raises before its last piece if its hash is another."""

        def pieces(name: str, state: Any) -> Iterator[bytes]:
            while piece := file.read(_PIECE_BYTES):
                state.update(piece)
                if not file.peek(1):
                    break
                yield piece
            self._check_digest(name, state.hexdigest())
            yield piece

        known = files.is_url(self.path) and _first_known(self.hashes)
        return compression.stream_of(pieces(*known)) if known else file

    def _check_digest(self, name: str, digest: str) -> None:
        if digest != str(self.hashes[name]):
            raise DataError(
                f"{files.shown(self.path)} doesn't have the {name} hash that index.json lists. "
                "Copy the shard again, with its own index.json."
            )


def _first_known(names: Iterable[str]) -> tuple[str, Any] | None:
    """The fastest of these hashes that can be computed here, and a new state of it."""
    for name in sorted(names, key=lambda name: not name.startswith("xxh")):
        if name in hashlib.algorithms_guaranteed and not name.startswith("shake"):
            return name, hashlib.new(name, usedforsecurity=False)
        if name in ("xxh32", "xxh64", "xxh128", "xxh3_64", "xxh3_128"):
            with contextlib.suppress(ImportError, AttributeError):
                import xxhash

                return name, getattr(xxhash, name)()
    return None


def read_index(path: str, columns: list[str] | None) -> list[Shard]:
    name, query = files.split_query(path)
    folder = name.removesuffix("/index.json").rstrip("/")
    shown = files.shown(index_path := f"{folder}/index.json{query}")
    text = files.read(index_path)

    @cache
    def layout(names: Sequence[str], encodings: Sequence[str], sizes: Sequence[Any]) -> Layout:
        if not len(names) == len(encodings) == len(sizes):
            raise ValueError("a shard's lists of columns differ in length")
        wanted = []
        for name in chosen(index_path, names, columns):
            encoding = encodings[number := names.index(name)]
            if (decode := _decoding(encoding)) is None and not columns:
                kind = "a pickle, which can run code" if encoding == "pkl" else "not known"
                raise DataError(
                    f"{shown}: the encoding of {name!r}, {encoding}, is {kind}. Leave the column "
                    "out with columns=, or name it there to get its bytes."
                )
            wanted.append((name, number, decode or bytes))
        return Layout([None if size is None else _count(size) for size in sizes], wanted)

    def shard(entry: dict[str, Any]) -> Shard:
        if entry["format"] != "mds":
            raise DataError(f"{shown} lists {entry['format']} shards. Write them with MDSWriter.")
        packing = (entry.get("compression") or "").partition(":")[0]
        if packing and packing not in UNPACKED_WHOLE and not compression.by_suffix(f".{packing}"):
            raise DataError(f"{shown}: the compression {packing!r} is not known. Use zstd.")
        stored = entry["zip_data" if packing else "raw_data"]
        basename = posixpath.normpath(stored["basename"])
        if basename.split("/")[0] in ("", "..") or "://" in basename or "::" in basename:
            raise DataError(f"{shown}: {basename} lies outside its folder. Move the shard into it.")
        samples, size = _count(entry["samples"]), _count(entry["raw_data"]["bytes"])
        own = layout(*(tuple(entry[f"column_{key}"]) for key in ("names", "encodings", "sizes")))
        hashes = [{**(file.get("hashes") or {})} for file in (stored, entry["raw_data"])]
        found = Shard(f"{folder}/{basename}{query}", packing, samples, size, own, *hashes)
        if found.head > size:
            raise ValueError(f"{samples:,} samples don't fit in {size:,} bytes")
        return found

    try:
        index = json.loads(text)
        if index["version"] != 2:
            raise ValueError(f"its version is {index['version']!r}, not 2")
        return list(map(shard, index["shards"]))
    except DataError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(
            f"{shown} is no index of MDS shards ({type(error).__name__}: {error}). Copy it again."
        ) from error


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value <= _LARGEST_SHARD:
        raise ValueError(f"{value!r} is no count from 0 to the limit of {_LARGEST_SHARD:,}")
    return value


def _decoding(encoding: str) -> Decode | None:
    """None for pickles, and for encodings that aren't known."""
    kind, *options = encoding.split(":")
    if kind in _DTYPES_BY_NAME:
        return partial(_scalar, _DTYPES_BY_NAME[kind])
    if kind != "ndarray":
        return _DECODINGS.get(kind)
    dtype = _DTYPES_BY_NAME[options[0]] if options else None
    return partial(_array, dtype, tuple(map(int, options[1].split(","))) if options[1:] else None)


def _scalar(dtype: np.dtype[Any], data: bytes) -> Any:
    if len(data) != dtype.itemsize:
        raise ValueError(f"{len(data)} bytes are no {dtype}")
    return np.frombuffer(data, dtype)[0]


def _integer(data: bytes) -> Any:
    return struct.unpack("<q", data)[0]


def _array(dtype: np.dtype[Any] | None, shape: tuple[int, ...] | None, data: bytes) -> NDArray[Any]:
    at = 0
    if dtype is None:
        dtype, at = _DTYPES[data[0]], 1
    if shape is None:
        axes, width = divmod(data[at], 4)
        shape = struct.unpack_from(f"<{axes}{'BHIQ'[width]}", data, at + 1)
        at += 1 + (axes << width)
    if math.prod(shape) * dtype.itemsize != len(data) - at:
        raise ValueError(f"{len(data) - at:,} bytes are no {dtype} array of the shape {shape}")
    return np.ndarray(shape, dtype, data, at).copy()


def _pixels(data: bytes) -> NDArray[Any]:
    width, height, length = struct.unpack_from("<3I", data)
    mode, pixels = data[12 : 12 + length].decode(), data[12 + length :]
    # Pillow allocates first. No mode has less than a bit for a pixel.
    if max(width, 1) * max(height, 1) > 8 * max(len(pixels), 1):
        raise ValueError(f"{len(pixels):,} bytes are no image of {width:,} by {height:,}")
    if width * height > MOST_PIXELS:
        raise DataError(f"{width:,} by {height:,} pixels are over the limit of {MOST_PIXELS:,}")
    return np.array(require("PIL.Image", "vision").frombytes(mode, (width, height), pixels))


def _items(decode: Decode, at: int, data: bytes) -> Any:
    """A count at the offset `at`, that many sizes, and the items."""
    (count,) = struct.unpack_from("<I", data, at)
    if count > MOST_ITEMS:
        raise DataError(f"{count:,} items are over the limit of {MOST_ITEMS:,}")
    sizes = struct.unpack_from(f"<{count}I", data, at + 4)
    bounds = list(accumulate(sizes, initial=at + 4 + 4 * count))
    if bounds[-1] != len(data):
        raise ValueError(f"its items claim {bounds[-1]:,} bytes of {len(data):,}")
    return [decode(data[start:stop]) for start, stop in pairwise(bounds)]


def _json(data: bytes) -> Any:
    return json.loads(data.decode())


def _decimal(data: bytes) -> Decimal:
    return Decimal(data.decode())


_DECODINGS: dict[str, Decode] = {
    **dict.fromkeys(["bytes", "jpeg", "png"], bytes),
    **dict.fromkeys(["list[jpeg]", "list[png]"], partial(_items, bytes, 4)),
    **dict.fromkeys(["jpeg_array", "jpegarray"], partial(_items, bytes, 0)),
    "pil": _pixels,
    "list[pil]": partial(_items, _pixels, 4),
    "str": bytes.decode,
    "json": _json,
    "int": _integer,
    "str_int": int,
    "str_float": float,
    "str_decimal": _decimal,
}
