"""How many workers a job process should have, in memory that it shares with its parent."""

import io
import os

from feedline.protocol import system

# Let the workers finish their tasks, and then exit.
DRAIN = -1


class Headcount:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._file = io.FileIO(descriptor)

    @classmethod
    def of(cls, workers: int) -> "Headcount":
        descriptor = system.anonymous_file("feedline-headcount")
        headcount = cls(descriptor)
        headcount.set(workers)
        return headcount

    def get(self) -> int:
        return int.from_bytes(os.pread(self.descriptor, 8, 0), signed=True)

    def set(self, workers: int) -> None:
        os.pwrite(self.descriptor, workers.to_bytes(8, signed=True), 0)

    def close(self) -> None:
        self._file.close()
