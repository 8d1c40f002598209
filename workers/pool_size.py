"""Which pool a job process belongs to and how many workers it should have, in shared memory."""

import io
import os
import secrets
import struct
from typing import NamedTuple

from feedline.protocol import system

# Let the workers finish their tasks, and then exit.
DRAIN = -1
# The same, but their results are no longer wanted.
CLOSE = -2
_PAIR, _CUT = struct.Struct("qq"), struct.Struct("qq?")
_POOL_OFFSET, _RUNNING_OFFSET, _CUT_OFFSET = 16, 24, 40
_CLEANUP_OFFSET = _CUT_OFFSET + _CUT.size
_RANKS_OFFSET = _CLEANUP_OFFSET + 1


class Cut(NamedTuple):
    """While so many workers are `wanted`, the supervisor has only `kept` of them.

    Either it `was_refused` a process, or the job has rested.
    """

    wanted: int
    kept: int
    was_refused: bool = False


NO_CUT = Cut(CLOSE, CLOSE)


class PoolSize:
    """The wanted number of workers, or `DRAIN` or `CLOSE`. Its owner sets it; supervisors obey."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._file = io.FileIO(descriptor)
        self.pool = int.from_bytes(os.pread(descriptor, 8, _POOL_OFFSET))

    @classmethod
    def of(cls, workers: int, pool: int | None = None) -> "PoolSize":
        """`pool` is the number of a pool that has several jobs."""
        descriptor = system.anonymous_file("feedline-pool-size")
        number = secrets.randbits(64) if pool is None else pool
        os.pwrite(descriptor, number.to_bytes(8), _POOL_OFFSET)
        pool_size = cls(descriptor)
        pool_size.set(workers)
        pool_size.note_running(0, 0)
        pool_size.note_cut(NO_CUT)
        return pool_size

    def get(self) -> int:
        return self.wanted_and_least[0]

    @property
    def wanted_and_least(self) -> tuple[int, int]:
        return _PAIR.unpack(os.pread(self.descriptor, _PAIR.size, 0))

    def set(self, workers: int, least: int | None = None) -> None:
        """The supervisor may do without those beyond `least`. By default it needs them all."""
        os.pwrite(self.descriptor, _PAIR.pack(workers, workers if least is None else least), 0)

    @property
    def cut(self) -> Cut:
        return Cut(*_CUT.unpack(os.pread(self.descriptor, _CUT.size, _CUT_OFFSET)))

    def note_cut(self, cut: Cut) -> None:
        os.pwrite(self.descriptor, _CUT.pack(*cut), _CUT_OFFSET)

    @property
    def running(self) -> tuple[int, int]:
        """How many workers the supervisor has, and the process id of the first."""
        return _PAIR.unpack(os.pread(self.descriptor, _PAIR.size, _RUNNING_OFFSET))

    def note_running(self, workers: int, first: int) -> None:
        os.pwrite(self.descriptor, _PAIR.pack(workers, first), _RUNNING_OFFSET)

    @property
    def has_cleanup(self) -> bool:
        """Whether the workers must exit by themselves, since killing them would lose something."""
        return any(os.pread(self.descriptor, 1, _CLEANUP_OFFSET))

    def note_cleanup(self) -> None:
        os.pwrite(self.descriptor, b"\1", _CLEANUP_OFFSET)

    @property
    def ranks(self) -> int:
        """How many ranks' parts of the host the job has now, or 0 if it isn't made up of parts."""
        return int.from_bytes(os.pread(self.descriptor, 4, _RANKS_OFFSET))

    def note_ranks(self, ranks: int) -> None:
        os.pwrite(self.descriptor, ranks.to_bytes(4), _RANKS_OFFSET)

    def close(self) -> None:
        self._file.close()
