"""Which pool a job process belongs to and how many workers it should have, in shared memory."""

import io
import os
import secrets

from feedline.protocol import system

# Let the workers finish their tasks, and then exit.
DRAIN = -1


class Headcount:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._file = io.FileIO(descriptor)
        self.pool = int.from_bytes(os.pread(descriptor, 8, 8))

    @classmethod
    def of(cls, workers: int) -> "Headcount":
        descriptor = system.anonymous_file("feedline-headcount")
        os.pwrite(descriptor, secrets.token_bytes(8), 8)
        headcount = cls(descriptor)
        headcount.set(workers)
        return headcount

    def get(self) -> int:
        return int.from_bytes(os.pread(self.descriptor, 8, 0), signed=True)

    def set(self, workers: int) -> None:
        os.pwrite(self.descriptor, workers.to_bytes(8, signed=True), 0)

    def close(self) -> None:
        self._file.close()
