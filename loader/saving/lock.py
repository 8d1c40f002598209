"""One writer for a folder, and none while ranks read it.

The system frees a lock when its holder dies, so none goes stale.
"""

import contextlib
import fcntl
import logging
import os
from collections.abc import Iterator

from feedline.errors import DataError

_log = logging.getLogger("feedline")
# It is never removed: a process that waits for it would then hold a lock that others can't see.
LOCK = ".lock"
# By folder, the descriptor with which this process tells others that it reads the folder.
_in_use: dict[str, int] = {}


@contextlib.contextmanager
def locked(folder: str) -> Iterator[None]:
    descriptor = os.open(os.path.join(folder, LOCK), os.O_RDWR | os.O_CREAT, 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _log.info("Waiting for the process that is saving %s.", folder)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError as error:
            raise DataError(
                f"save: {folder} is on a file system without locks ({error.strerror}), where two "
                "writers could spoil it. Save to a local disk, and copy the folder."
            ) from error
        try:
            yield
        finally:  # closing isn't enough while a forked child has the descriptor
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        os.close(descriptor)


def note_use(folder: str) -> None:
    """It lasts until this process ends, or itself replaces the folder."""
    _end_use(folder)
    with contextlib.suppress(OSError):  # a finished folder needs no file system with locks
        _in_use[folder] = os.open(folder, os.O_RDONLY)
        fcntl.flock(_in_use[folder], fcntl.LOCK_SH)


def is_used_by_another(folder: str) -> bool:
    _end_use(folder)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(descriptor)
    return False


def _end_use(folder: str) -> None:
    if (descriptor := _in_use.pop(folder, None)) is not None:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
