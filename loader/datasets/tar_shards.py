"""Tar files in WebDataset's convention: adjacent members with one key are one sample."""

import contextlib
import io
import os
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

from feedline import decompression
from feedline.datasets import tar_format
from feedline.datasets.blocks import BlockRows
from feedline.datasets.record_index import RestIsLost, ScannedIndex, scanned
from feedline.datasets.tar_format import Damage, Unsupported
from feedline.errors import DataError
from feedline.ops.sources import Source
from feedline.storage import files

_PLAIN_MAGIC, _MAGIC_OFFSET = b"ustar", 257
_PIECE_BYTES = 1 << 20


class TarShards(BlockRows):
    """A dict for each sample: its "__key__", and the bytes of each member by extension.

    The key ends at the first dot of a member's base name. Plain local tars have random access;
    compressed or remote ones are streamed.
    """

    def __init__(self, paths: files.Paths, *, storage_options: files.StorageOptions = None) -> None:
        paths = files.labelled("TarShards", paths, storage_options)
        shards = files.expand("TarShards", paths)
        is_plain = not any(map(files.is_url, shards)) and all(
            files.read(shard, _MAGIC_OFFSET, 5) == _PLAIN_MAGIC for shard in shards
        )
        shards = files.all_pinned(shards) if is_plain else shards
        index = _Index(shards, scanned("TarShards", shards, _extents)) if is_plain else None
        super().__init__(shards, _Reader(), None if index is None else Source(index, "TarShards"))


class _Reader:
    def __init__(self) -> None:
        self.__name__ = "TarShards"  # as `explain`, warnings and errors show it

    def __call__(self, shard: str) -> Iterator[dict[str, Any]]:
        return read_shard(shard)


def _split(name: str) -> tuple[str, str]:
    """A member's key and extension."""
    folder, slash, base = name.removeprefix("./").rpartition("/")
    stem, _, extension = base.partition(".")
    return (folder.rstrip("/") or folder) + slash + stem, extension


def _samples(file: BinaryIO, with_content: bool) -> Iterator[tuple[dict[str, Any], int, int]]:
    """Each sample, with the offsets of its first header and of its end."""
    skip = partial(_drop if with_content else _seek_past, file)
    seen = set[str]()
    sample: dict[str, Any] = {}
    current, first, last = None, 0, 0
    for name, start, offset, stop in tar_format.members(file, skip):
        key, extension = _split(name)
        if key != current and sample:
            yield sample, first, last
        if extension in sample if key == current else key in seen:
            raise Unsupported(
                f"the members of {key!r} are not adjacent, or one comes twice. Pack the shard with "
                "`tar --sort=name`."
            )
        if key != current:
            seen.add(key)
            sample, current, first = {"__key__": key}, key, start
        size, last = stop - offset, stop
        # A content that is cut short shows at the next header, before its sample is given.
        sample[extension] = decompression.read_up_to(file, size) if with_content else skip(size)
    # A compressed file's checksum is checked only at its end.
    while rest := file.read(_PIECE_BYTES):
        if rest.count(0) < len(rest):
            raise _Joined
    if sample:
        yield sample, first, last


class _Joined(Unsupported):
    """Something follows the archive's end."""


def _seek_past(file: BinaryIO, size: int) -> None:
    file.seek(size, os.SEEK_CUR)


def _drop(file: BinaryIO, size: int) -> None:
    for done in range(0, size, _PIECE_BYTES):
        file.read(min(size - done, _PIECE_BYTES))


def _fault(shard: str, error: DataError) -> DataError:
    shown = files.shown(shard)
    if isinstance(error, _Joined):
        return DataError(
            f"{shown} goes on after its end, as files joined with `cat` do. Join them with "
            "`tar --concatenate`."
        )
    if isinstance(error, Unsupported):
        return DataError(f"{shown}: {error}")
    reason = error.reason if isinstance(error, decompression.DamagedStream) else error
    return DataError(f"{shown} is no whole tar file ({reason}). Copy it again.")


def read_shard(shard: str) -> Iterator[dict[str, Any]]:
    with files.reading(shard) as file:
        beginning = file.read(tar_format.BLOCK)
        file.seek(0)
        # By content, since names such as .tgz are many, and often wrong.
        packed = None if tar_format.is_header(beginning) else decompression.by_content(beginning)
        try:
            for sample, _, _ in _samples(packed.opened(file) if packed else file, True):
                yield sample
        except (Damage, Unsupported, decompression.DamagedStream) as error:
            raise _fault(shard, error) from None


def _extents(shard: str) -> Iterator[tuple[int, int]]:
    with files.reading(shard) as file:
        try:
            for _, start, stop in _samples(file, False):
                yield start, stop
        except Damage as error:
            raise RestIsLost(str(_fault(shard, error))) from None
        except Unsupported as error:
            raise _fault(shard, error) from None


class _Index(ScannedIndex):
    """It holds no names: each sample is read with its headers."""

    def _parse(self, shard: str, start: int, data: bytes) -> dict[str, Any]:
        file = io.BytesIO(data)
        sample: dict[str, Any] = {}
        with contextlib.suppress(Damage, Unsupported):
            for name, _, offset, stop in tar_format.members(file, partial(_seek_past, file)):
                sample["__key__"], extension = _split(name)
                sample[extension] = file.read(stop - offset)
                if stop == len(data):
                    return sample
        raise DataError(f"{shard} has changed since it was indexed. Make the data set again.")

    def _describe(self, shard: str, start: int) -> str:
        with contextlib.suppress(DataError, OSError), files.opened(shard) as file:
            file.seek(start)
            for name, *_ in tar_format.members(file, partial(_seek_past, file)):
                return f"key {_split(name)[0]}"
        return super()._describe(shard, start)
