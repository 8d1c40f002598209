"""Checking an MDS shard against the hash that its index has of it."""

import contextlib
import hashlib
import io
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, BinaryIO, NamedTuple

from feedline.errors import DataError
from feedline.protocol.addresses import private_folder
from feedline.storage import disk_cache, files

_PIECE_BYTES = 1 << 20
# Room for the digests of about 100,000 shards.
_KEPT_BYTES = 4 << 20


class Hash(NamedTuple):
    name: str
    digest: str

    def mismatch(self, path: str) -> DataError:
        return DataError(
            f"{files.shown(path)} doesn't have the {self.name} hash that index.json lists. Copy "
            "the shard again, with its own index.json."
        )


def _maker(name: str) -> Callable[[], Any] | None:
    if name in hashlib.algorithms_guaranteed and not name.startswith("shake"):
        return partial(hashlib.new, name, usedforsecurity=False)
    if name in ("xxh32", "xxh64", "xxh128", "xxh3_64", "xxh3_128"):
        with contextlib.suppress(ImportError):
            import xxhash

            return getattr(xxhash, name, None)
    return None


def listed(entry: Mapping[str, Any]) -> tuple[Hash, ...]:
    """The hashes of a file in the index, the fastest first."""
    hashes = [Hash(str(name), str(digest)) for name, digest in (entry.get("hashes") or {}).items()]
    return tuple(sorted(hashes, key=lambda each: not each.name.startswith("xxh")))


def _first_known(hashes: tuple[Hash, ...]) -> tuple[Hash, Any] | None:
    """One that can be computed here, and a new state of its algorithm."""
    return next(((each, make()) for each in hashes if (make := _maker(each.name))), None)


def checking(path: str, hashes: tuple[Hash, ...], file: BinaryIO) -> BinaryIO:
    """The file as a stream, which raises at its end if the hash is another."""
    known = _first_known(hashes)
    return io.BufferedReader(_Checking(path, file, *known), _PIECE_BYTES) if known else file


def check_local(path: str, hashes: tuple[Hash, ...]) -> None:
    """One process of the host reads the file, and the others take its digest."""
    if not (known := _first_known(hashes)):
        return
    expected, state = known

    def computed() -> bytes:
        with files.reading(path) as file:
            while piece := file.read(_PIECE_BYTES):
                state.update(piece)
        return str(state.hexdigest()).encode()

    key = f"{expected.name} of {files.version(path)} of {path}"
    try:
        cache = disk_cache.opened(os.fspath(private_folder() / "hashes"), _KEPT_BYTES)
    except OSError:  # no temporary folder can be written
        digest = computed()
    else:
        digest = cache.get_or_make(key, computed)
    if digest.decode() != expected.digest:
        raise expected.mismatch(path)


class _Checking(io.RawIOBase):
    def __init__(self, path: str, file: BinaryIO, expected: Hash, state: Any) -> None:
        self._file, self._state, self._expected, self._path = file, state, expected, path
        self._ahead = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        # It reads a byte ahead, to raise before it gives the last piece instead of after.
        data = self._ahead + self._file.read(len(buffer) + 1 - len(self._ahead))
        data, self._ahead = data[: len(buffer)], data[len(buffer) :]
        self._state.update(data)
        if not self._ahead and self._state.hexdigest() != self._expected.digest:
            raise self._expected.mismatch(self._path)
        buffer[: len(data)] = data
        return len(data)
