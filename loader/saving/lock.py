"""One writer for a folder. The system frees the lock when its holder dies, so none goes stale."""

import contextlib
import fcntl
import logging
import os
from collections.abc import Iterator

from feedline.errors import DataError

_log = logging.getLogger("feedline")
# It is never removed: a process that waits for it would then hold a lock that others can't see.
LOCK = ".lock"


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
