"""What a process keeps between samples, within a limit on its size."""

import os
import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """Drops the values that were used longest ago. Any thread may call it."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self.clear()
        # Another thread may have held the lock.
        os.register_at_fork(after_in_child=self.clear)

    def clear(self) -> None:
        self._lock, self.nbytes = threading.Lock(), 0
        self._values = OrderedDict[Hashable, tuple[T, int]]()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if key not in self._values:
                return None
            self._values.move_to_end(key)
            return self._values[key][0]

    def take(self, key: Hashable) -> T | None:
        """The value, which nobody else gets until it is put back."""
        with self._lock:
            return self._removed(key)

    def put(self, key: Hashable, value: T, nbytes: int) -> None:
        if nbytes > self.most_bytes:
            return
        with self._lock:
            self._removed(key)
            self._values[key] = value, nbytes
            self.nbytes += nbytes
            while self.nbytes > self.most_bytes:
                self._removed(next(iter(self._values)))

    def _removed(self, key: Hashable) -> T | None:
        if key not in self._values:
            return None
        value, nbytes = self._values.pop(key)
        self.nbytes -= nbytes
        return value
