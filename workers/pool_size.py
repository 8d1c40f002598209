"""Which pool a job process belongs to and how many workers it should have, in shared memory."""

import io
import os
import secrets
import struct

from feedline.protocol import system

# Let the workers finish their tasks, and then exit.
DRAIN = -1
# The same, but their results are no longer wanted.
CLOSE = -2
_RUNNING_OFFSET, _RUNNING = 16, struct.Struct("qq")
_CLEANUP_OFFSET = _RUNNING_OFFSET + _RUNNING.size


class PoolSize:
    """The wanted number of workers, or `DRAIN` or `CLOSE`. Its owner sets it; supervisors obey."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._file = io.FileIO(descriptor)
        self.pool = int.from_bytes(os.pread(descriptor, 8, 8))

    @classmethod
    def of(cls, workers: int, pool: int | None = None) -> "PoolSize":
        """`pool` is the number of a pool that has several jobs."""
        descriptor = system.anonymous_file("feedline-pool-size")
        os.pwrite(descriptor, (secrets.randbits(64) if pool is None else pool).to_bytes(8), 8)
        pool_size = cls(descriptor)
        pool_size.set(workers)
        pool_size.note_running(0, 0)
        return pool_size

    def get(self) -> int:
        return int.from_bytes(os.pread(self.descriptor, 8, 0), signed=True)

    def set(self, workers: int) -> None:
        os.pwrite(self.descriptor, workers.to_bytes(8, signed=True), 0)

    @property
    def running(self) -> tuple[int, int]:
        """How many workers the supervisor has, and the process id of the first."""
        return _RUNNING.unpack(os.pread(self.descriptor, _RUNNING.size, _RUNNING_OFFSET))

    def note_running(self, workers: int, first: int) -> None:
        os.pwrite(self.descriptor, _RUNNING.pack(workers, first), _RUNNING_OFFSET)

    @property
    def has_cleanup(self) -> bool:
        """Whether the workers must exit by themselves, since killing them would lose something."""
        return bool(os.pread(self.descriptor, 1, _CLEANUP_OFFSET))

    def note_cleanup(self) -> None:
        os.pwrite(self.descriptor, b"\1", _CLEANUP_OFFSET)

    def close(self) -> None:
        self._file.close()
