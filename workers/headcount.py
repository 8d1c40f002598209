"""How many workers a job process should have, in memory that it shares with its parent."""

import mmap
import os
import weakref

from feedline.protocol import system

# Let the workers finish their tasks, and then exit.
DRAIN = -1


class Headcount:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False
        self._word = memoryview(mmap.mmap(descriptor, 8)).cast("q")

    @classmethod
    def of(cls, workers: int) -> "Headcount":
        descriptor = system.anonymous_file("feedline-headcount")
        os.ftruncate(descriptor, 8)
        headcount = cls(descriptor)
        headcount.set(workers)
        return headcount

    def get(self) -> int:
        return self._word[0]

    def set(self, workers: int) -> None:
        self._word[0] = workers
