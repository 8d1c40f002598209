"""A private folder of entries that all of a user's processes share, within a limit in bytes.

An entry is written as NAME.partial by whoever holds that file's lock, and renamed to NAME.cached
once it is whole. So a reader needs no lock, and a writer that dies leaves nothing that is
read. The ledger's lock guards every change in the folder's size. A failing disk costs only speed.

A power cut could leave a whole entry of zeros. So one that is read in parts is synced before it is
renamed. It ends with a stamp, such as its file's version, and a newer one takes its place. Any
other entry ends with a checksum, which costs far less than a sync.
"""

import contextlib
import errno
import fcntl
import functools
import hashlib
import io
import math
import os
import re
import shutil
import struct
import threading
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from feedline.errors import FeedlineWarning
from feedline.protocol.addresses import private_folder
from feedline.storage.options import DiskOptions, job_epoch

T = TypeVar("T")

# At least the bytes in the folder, and at most the time when the oldest entry was last used. So
# the folder is listed only when something can and must be evicted.
_LEDGER = struct.Struct("<qd")
_ENTRY = re.compile(r"[0-9a-f]{32}\.(cached|partial)")
# A lock's holder may be stuck in a request.
_PATIENCE_SECONDS = 30
# Or it may be stopped, as by Ctrl-Z. One that runs keeps touching the file, on whichever host.
_TOUCH_SECONDS, _SILENCE_SECONDS = 0.5, 5
# Each eviction frees this much more of the limit than it must, to make listings rare.
_SLACK = 0.05
_CHECKSUM_BYTES = 4
# It follows the stamp.
_STAMP_LENGTH = struct.Struct("<I")
# The limit of the cache of scans, and what its least entry counts for, which bounds their number.
_SCANS_BYTES, _LEAST_SCAN_BYTES = 256 << 20, 16 << 10


def current() -> "DiskCache | None":
    """The cache of the loader whose task this is, or else the environment's."""
    job = job_epoch.get()
    folder, most_bytes, _ = (job.options if job else DiskOptions()).on_this_host()
    return opened(folder, most_bytes) if folder else None


def remembered(key: str, make: Callable[[], bytes]) -> bytes:
    """`make()`, from the loader's cache or else the user's. One process computes, others wait."""
    cache = current() or _users_own()
    return cache.get_or_make(f"remembered {key}", make, patience=math.inf) if cache else make()


def _users_own() -> "DiskCache | None":
    if not os.path.isabs(base := os.environ.get("XDG_CACHE_HOME", "")):
        if not os.path.isabs(home := os.path.expanduser("~")) or not os.path.isdir(home):
            return None
        base = os.path.join(home, ".cache")
    # A folder of its own, since its small limit would evict the downloads of a cache_dir.
    return opened(os.path.join(base, "feedline", "scans"), _SCANS_BYTES, is_asked_for=False)


class Entry(NamedTuple):
    """An open entry, of which the first `length` bytes are data. It outlasts an eviction."""

    file: io.FileIO
    length: int
    stamp: str

    def read(self, start: int = 0, size: int | None = None) -> bytes | None:
        """Closes it. None if the disk fails, or the entry has been cut."""
        size = self.length - start if size is None else size
        with contextlib.suppress(OSError), self.file:
            if len(data := os.pread(self.file.fileno(), size, start)) == size:
                return data
        return None


class DiskCache:
    """Without `most_bytes` it may take half of the space that is free or its own.

    Room is made by evicting the least recently used entries, but none used after `spared_since`.
    A cache that nobody asked for never warns, and writes no more once that has failed.
    """

    def __init__(self, parent: str, most_bytes: int | None, is_asked_for: bool = True) -> None:
        # Nothing can be opened below the null device, which stands in until there is a folder.
        self._parent, self._folder = parent, os.devnull
        self._is_asked_for, self._has_failed = is_asked_for, False
        self._least_bytes = 0 if is_asked_for else _LEAST_SCAN_BYTES
        # For each lock whose holder fell silent, when that last touched it.
        self._silent: dict[str, int] = {}
        self.most_bytes = most_bytes or 0
        with self._tolerating():
            os.makedirs(parent, 0o700, exist_ok=True)
            # Private, since it holds what took credentials to read.
            self._folder = os.fspath(private_folder(parent))
            if most_bytes is None:
                self.most_bytes = shutil.disk_usage(parent).free // 2
            with self._ledger() as ledger:
                if most_bytes is None:
                    self.most_bytes += self._totals(ledger)[0] // 2
                self._make_room(ledger, 0, math.inf)  # the last run's limit may have been higher

    def has(self, key: str) -> bool:
        return os.path.exists(f"{self._path(key)}.cached")

    def open(self, key: str, accepts: Callable[[str], bool]) -> Entry | None:
        """A stamped entry, if it is there and whole, and `accepts` its stamp."""
        with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as stack:
            file = stack.enter_context(self._used(key))
            end = os.fstat(descriptor := file.fileno()).st_size - _STAMP_LENGTH.size
            count = int.from_bytes(os.pread(descriptor, _STAMP_LENGTH.size, end), "little")
            if _CHECKSUM_BYTES <= count <= end:
                stamp = _checked(os.pread(descriptor, count, end - count))
                if stamp is not None and accepts(text := stamp.decode(errors="surrogatepass")):
                    stack.pop_all()
                    return Entry(file, end - count, text)
        return None

    def stamp_of(self, key: str) -> str | None:
        if entry := self.open(key, bool):
            entry.file.close()
        return entry.stamp if entry else None

    def get(self, key: str) -> bytes | None:
        """An entry of `get_or_make`, if it is there and whole."""
        with contextlib.suppress(OSError), self._used(key) as file:
            return _checked(file.readall())
        return None

    def get_or_make(
        self, key: str, make: Callable[[], bytes], patience: float = _PATIENCE_SECONDS
    ) -> bytes:
        def made() -> tuple[bytes, list[bytes]]:
            return (data := make()), [data, _checksum(data)]

        return self._once(key, lambda: self.get(key), made, math.inf, patience, is_synced=False)

    def get_or_replace(
        self,
        key: str,
        make: Callable[[], tuple[bytes, str]],
        accepts: Callable[[str], bool],
        spared_since: float = math.inf,
        is_read: bool = True,
    ) -> tuple[bytes, str]:
        """An entry's data and stamp. What `make` gives with an empty stamp isn't kept.

        Unless `is_read`, an entry that is there, or that another process makes, gives no data.
        """

        def find() -> tuple[bytes, str] | None:
            if not (entry := self.open(key, accepts)):
                return None
            data = entry.read(0, None if is_read else 0)
            return None if data is None else (data, entry.stamp)

        def made() -> tuple[tuple[bytes, str], list[bytes]]:
            data, stamp = result = make()
            text = stamp.encode(errors="surrogatepass")
            end = text + _checksum(text) + _STAMP_LENGTH.pack(len(text) + _CHECKSUM_BYTES)
            return result, [data, end] if stamp else []

        return self._once(key, find, made, spared_since, _PATIENCE_SECONDS, is_synced=True)

    def _once(
        self,
        key: str,
        find: Callable[[], T | None],
        make: Callable[[], tuple[T, list[bytes]]],
        spared_since: float,
        patience: float,
        is_synced: bool,
    ) -> T:
        """One process calls `make`, which also gives the entry's parts. Others wait and `find`."""
        if (result := find()) is not None:
            return result
        with contextlib.ExitStack() as stack:
            path, partial = self._path(key), None
            with self._tolerating():
                partial = stack.enter_context(self._claimed(f"{path}.partial", patience))
                stack.enter_context(_touching(partial))
            if (result := find()) is not None:
                return result
            made, parts = make()
            if partial is not None and parts:
                with self._tolerating():
                    self._store(path, partial, parts, spared_since, is_synced)
            return made

    def _used(self, key: str) -> io.FileIO:
        file = io.FileIO(f"{self._path(key)}.cached", opener=_open_own)
        with contextlib.suppress(OSError):  # the disk may be read-only
            os.utime(file.fileno())
        return file

    def has_room(self, size: int, spared_since: float) -> bool:
        with self._tolerating(), self._ledger() as ledger:
            return self._make_room(ledger, size, spared_since)
        return False

    def _path(self, key: str) -> str:
        name = hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=16).hexdigest()
        return os.path.join(self._folder, name)

    @contextlib.contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            pass
        except OSError as error:
            had_failed, self._has_failed = self._has_failed, True
            if self._is_asked_for and not had_failed:
                warnings.warn(
                    f"The disk cache in {self._parent} can't be written ({error.strerror}), so "
                    "what it lacks is downloaded each time. Make room there, lower cache_bytes, or "
                    "choose another cache_dir.",
                    FeedlineWarning,
                    stacklevel=1,
                )

    @contextlib.contextmanager
    def _claimed(self, path: str, patience: float) -> Iterator[int]:
        """A partial entry, locked. It is removed at the end, unless it has been renamed."""
        if self._has_failed and not self._is_asked_for:
            raise TimeoutError
        with self._locked(path, patience) as descriptor:
            try:
                yield descriptor
            finally:
                with contextlib.suppress(OSError):
                    if _is_at(descriptor, path):
                        os.unlink(path)

    def _ledger(self) -> contextlib.AbstractContextManager[int]:
        return self._locked(os.path.join(self._folder, "feedline.ledger"), _PATIENCE_SECONDS)

    @contextlib.contextmanager
    def _locked(self, path: str, patience: float) -> Iterator[int]:
        """Raises TimeoutError if the lock isn't worth waiting for, or no longer needed."""
        os.makedirs(self._folder, 0o700, exist_ok=True)  # it may be deleted at any time
        descriptor = _open_own(path, os.O_RDWR | os.O_CREAT)
        try:
            self._wait_for(descriptor, path, patience)
            # The holder has finished. If it could keep nothing, taking turns would only be slower.
            if not _is_at(descriptor, path):
                raise TimeoutError
            os.utime(descriptor)
            yield descriptor
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing leaves it with a fork
            os.close(descriptor)

    def _wait_for(self, descriptor: int, path: str, patience: float) -> None:
        deadline, pause, silence, touched = time.monotonic() + patience, 0.001, 0.0, None
        while not _try_lock(descriptor):
            before, touched = touched, os.fstat(descriptor).st_mtime_ns
            silence = silence + pause if touched == before else 0
            if silence > _SILENCE_SECONDS:
                self._silent[path] = touched
            if self._silent.get(path) == touched or time.monotonic() >= deadline:
                raise TimeoutError
            time.sleep(pause := min(pause * 1.2, 0.05))

    def _store(
        self, path: str, partial: int, parts: list[bytes], spared_since: float, is_synced: bool
    ) -> None:
        length = sum(map(len, parts))
        size = max(length, self._least_bytes)
        with self._ledger() as ledger:
            if not self._make_room(ledger, size, spared_since):
                return
            total, oldest = self._totals(ledger)
            os.pwrite(ledger, _LEDGER.pack(total + size, oldest), 0)
            os.ftruncate(partial, length)  # so that a listing counts it in full
        with open(partial, "wb", closefd=False) as file:
            file.writelines(parts)
        if is_synced:
            os.fsync(partial)
        with self._ledger():  # a listing could miss it under both names
            if _is_at(partial, f"{path}.partial"):
                os.rename(f"{path}.partial", f"{path}.cached")

    def _totals(self, ledger: int) -> tuple[int, float]:
        if len(data := os.pread(ledger, _LEDGER.size, 0)) < _LEDGER.size:
            return self._evict(ledger, math.inf, 0)
        return _LEDGER.unpack(data)

    def _make_room(self, ledger: int, size: int, spared_since: float) -> bool:
        (total, oldest), most = self._totals(ledger), self.most_bytes - size
        if total > most >= _LEDGER.size and oldest < spared_since:
            total, _ = self._evict(ledger, most, spared_since)
        return total <= most

    def _evict(self, ledger: int, most: float, spared_since: float) -> tuple[int, float]:
        """Count what is there, and bring it down to `most` bytes. Returns the new totals."""
        total, oldest, entries = _LEDGER.size, time.time(), []
        for entry in list(os.scandir(self._folder)):
            if not (match := _ENTRY.fullmatch(entry.name)):
                continue
            if match[1] == "partial":
                # If its lock is free, its writer has died.
                with contextlib.suppress(TimeoutError), self._claimed(entry.path, 0):
                    continue
            with contextlib.suppress(FileNotFoundError):
                stat = entry.stat()
                total += (size := max(stat.st_size, self._least_bytes))
                if match[1] == "cached":
                    entries.append((stat.st_mtime, size, entry.path))
        goal = most - _SLACK * self.most_bytes if total > most else most
        for used_at, size, path in sorted(entries):
            if total <= goal or used_at >= spared_since:
                oldest = used_at
                break
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            total -= size
        os.pwrite(ledger, _LEDGER.pack(total, oldest), 0)
        return total, oldest


opened = functools.lru_cache(maxsize=16)(DiskCache)


def _open_own(path: str, flags: int) -> int:
    """Where others may write to the parent, they could have put another folder in its place."""
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    if (status := os.fstat(descriptor)).st_uid != os.geteuid() or status.st_mode & 0o007:
        os.close(descriptor)
        raise PermissionError(errno.EPERM, "other users have access to its files")
    return descriptor


@contextlib.contextmanager
def _touching(descriptor: int) -> Iterator[None]:
    """Shows those who wait for this file's lock that its holder still runs."""

    def touch() -> None:
        with contextlib.suppress(OSError):
            while not done.wait(_TOUCH_SECONDS):
                os.utime(descriptor)

    done, thread = threading.Event(), threading.Thread(target=touch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data, 1).to_bytes(_CHECKSUM_BYTES)  # from 0, that of nothing would be zeros


def _checked(stored: bytes) -> bytes | None:
    """The data before a checksum, if that is right."""
    data = stored[:-_CHECKSUM_BYTES]
    return data if stored[len(data) :] == _checksum(data) else None


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_at(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False
