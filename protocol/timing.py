"""Where a task's time went. It travels with the result, and the coordinator doesn't open it."""

from typing import NamedTuple

import msgpack

# Stands among a job's own operations for turning outputs into frames.
ENCODING = -1


class Timing(NamedTuple):
    worker: str
    # In seconds since 1970, by the worker's clock.
    began: float
    seconds: float
    # The seconds of each operation, by its number in the job.
    operations: dict[int, float]

    def to_bytes(self) -> bytes:
        return bytes(msgpack.packb(self))

    @classmethod
    def from_bytes(cls, data: bytes) -> "Timing":
        return cls(*msgpack.unpackb(data, strict_map_key=False))
