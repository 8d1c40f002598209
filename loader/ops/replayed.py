"""Sequence operations whose state lies in user code, and which so resume by running again.

Such code pulls its input, and can't be suspended when that isn't there. So to read ahead through
it means to wait. If an output that nobody needs yet takes too long, the run is given up, and is
made again from its start once that output is needed.
"""

import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from feedline.columns.values import safe_copy
from feedline.graph.calls import failure
from feedline.graph.contexts import TaskContext
from feedline.graph.failure import BadSampleError, Failure
from feedline.graph.node import Node
from feedline.graph.origins import OriginCode
from feedline.graph.random_keys import derive
from feedline.graph.reader import HeldBack, Item, Pending, Reader, ReaderFactory
from feedline.graph.sequence import SequenceOp
from feedline.graph.snapshot import ReplayAddress, ReplaySnapshot, Snapshot
from feedline.graph.user_context import producing
from feedline.workers.job import TaskResources

# Outputs are made this many at a time, since the global generators' states must be swapped in and
# out around the user's code, which is slow.
_OUTPUTS_AT_ONCE = 64
# Reading ahead waits this long, or as long as the run has lasted, since a new run costs that much.
_LEAST_PATIENCE_SECONDS = 2.0
# The reader answers `Pending` once in this many outputs. Otherwise, reading ahead through a
# consumer that drops them all would never return.
_OUTPUTS_BETWEEN_PAUSES = 4096

Values = Callable[[Node], Iterator[Any]]


class Replayed(SequenceOp):
    """An operation that is written as a plain iterator over its inputs' values."""

    runs_in_trainer = True
    may_lose_origins = True
    # Whether an output has the origin of the last input that was read before it.
    follows_input = True

    @abstractmethod
    def values(self, read: Values) -> Iterator[Any]:
        """Its outputs. `read(input)` begins a pass over that input's values."""

    def reads_once(self, source: Node) -> bool:
        return False

    def open(self, readers: ReaderFactory, pass_key: int, snapshot: Snapshot | None) -> Reader:
        done = snapshot.outputs if isinstance(snapshot, ReplaySnapshot) else 0
        return _ReplayReader(self, readers, pass_key, done)


class _GaveUp(BaseException):
    """Unwinds the user's code when its input hasn't come by the deadline."""


class _ReplayReader(Reader):
    """Reads a `Replayed` operation. To resume, it runs it from the start and skips outputs."""

    def __init__(self, node: Replayed, readers: ReaderFactory, pass_key: int, done: int) -> None:
        super().__init__()
        self._node = node
        self._readers = readers
        self._pass_key = pass_key
        self._context = TaskContext(readers.epoch, readers.runtime, TaskResources())
        self._done = self._paused_at = done
        self._ready: deque[Item] = deque()
        # The input's bad samples, by the output that was being made when they were met.
        self._held, self._ended_in_failures = HeldBack(readers.left_out), False
        self._end: Exception | None = None
        self._deadline: float | None = None
        # The present run of the user's code, if there is one.
        self._values: Iterator[Any] | None = None
        self._inputs: set[Reader] = set()
        # An input's error, such as a lost service, for which the user's code isn't to blame.
        self._input_error: Exception | None = None
        self._codes = readers.epoch.graph.codes
        self._no_origin = self._codes.untraced(0)
        self._origin: OriginCode = self._no_origin
        self._is_traced = False
        self._made, self._began = 0, 0.0
        self._restore_rngs: Callable[[], None] = lambda: None

    def _next(self) -> Item | Pending | None:
        if not self._ready and not self._end and self._values is not None:
            if self._done - self._paused_at < _OUTPUTS_BETWEEN_PAUSES:
                self._make_some(self._patient_deadline())
            else:
                self._paused_at = self._done
        if self._ready:
            self._held.release(self._done)
            self._done += 1
            return self._ready.popleft()
        if self._end is None:
            return Pending(self._make_some)
        self._ended_in_failures |= self._held.release()
        if isinstance(self._end, StopIteration):
            return None
        raise self._end

    def _patient_deadline(self) -> float:
        now = time.monotonic()
        return now + max(now - self._began, _LEAST_PATIENCE_SECONDS)

    def _make_some(self, deadline: float | None) -> None:
        """Make one output by `deadline`, and a few more ahead."""
        rngs, self._deadline = self._readers.runtime.rngs, deadline
        left_out = self._readers.left_out
        with rngs.preserved(), producing(self._context), left_out.diverted(self._hold_back):
            try:
                values = self._start() if self._values is None else self._values
                self._restore_rngs()
                while not self._ready:
                    self._add(next(values))
                self._deadline = self._patient_deadline()
                for _ in range(min(self._made, _OUTPUTS_AT_ONCE) - 1):
                    self._add(next(values))
            except _GaveUp:
                self.close()
            except (StopIteration, BadSampleError) as end:
                self._end = end
            except Exception as error:
                self._end = error
                if error is not self._input_error:
                    bad = failure(self._context, error, self._node, self._origin)
                    self._end = BadSampleError(bad)
            self._restore_rngs = rngs.snapshot()

    def _hold_back(self, bad: Failure) -> None:
        if self._made >= self._done:
            self._held.add(self._made, bad)

    def _start(self) -> Iterator[Any]:
        self._held = HeldBack(self._readers.left_out)
        self._made, self._origin, self._began = 0, self._no_origin, time.monotonic()
        rngs = self._readers.runtime.rngs
        rngs.seed(derive(self._readers.epoch.key(self._node), self._pass_key))
        self._values = iter(self._node.values(self._read))
        self._restore_rngs = lambda: None
        return self._values

    def _add(self, value: Any) -> None:
        if self._made >= self._done:
            number = self._readers.epoch.graph.saved_numbers[self._node]
            address = ReplayAddress(number, self._pass_key, self._made)
            key = derive(self._pass_key, self._made)
            if self._is_traced and not self._node.follows_input:
                self._origin, self._is_traced = self._codes.untraced_rows(self._origin), False
            self._ready.append(Item(safe_copy(value), key, self._origin, address))
        self._made += 1

    def _read(self, node: Node) -> Iterator[Any]:
        try:
            reader = self._readers.open(node, self._pass_key)
            self._inputs.add(reader)
            while result := reader.poll():
                if isinstance(result, Item):
                    self._origin, self._is_traced = result.origin, True
                    yield result.value
                elif self._deadline is not None and time.monotonic() > self._deadline:
                    raise _GaveUp
                else:
                    result.wait(self._deadline)
            self._inputs.discard(reader)
        except Exception as error:
            self._input_error = error
            raise

    def snapshot(self) -> Snapshot:
        # One further, so that a resume passes over the bad samples after the last output too.
        return ReplaySnapshot(self._done + self._ended_in_failures)

    def close(self) -> None:
        self._values = None
        while self._inputs:
            self._inputs.pop().close()
