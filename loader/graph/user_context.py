"""What a pipe's functions can ask of the process that runs them."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, TypeVar

from feedline import arguments
from feedline.errors import FeedlineError
from feedline.graph.contexts import EpochContext, TaskContext
from feedline.graph.error_policy import may_leave_out
from feedline.graph.node import Node

T = TypeVar("T")

_current: ContextVar[TaskContext | None] = ContextVar("task", default=None)
# By process and `per_worker` function: concurrent calls wait while the first opens the handle.
_opening: "dict[tuple[int, int], threading.RLock]" = {}


class Context(NamedTuple):
    """What `feedline.context()` returns."""

    epoch: int


def context() -> Context:
    """Inside a pipe's function, return an object whose `epoch` is the epoch being made.

    Use it for a schedule, such as images that grow. Workers run ahead, so the trainer may still be
    in the epoch before.

    Examples:
        >>> pipe = fl.source([0, 10]).map(lambda n: n + fl.context().epoch)
        >>> loader = fl.Loader(pipe, workers=0)
        >>> list(loader), list(loader)
        ([0, 10], [1, 11])
    """
    if (task := _current.get()) is None:
        raise FeedlineError(
            "feedline.context() works only while a pipe calls your function. In the training loop, "
            "use loader.info."
        )
    task.was_asked_for_epoch = True
    return Context(task.epoch.number)


def current_epoch() -> EpochContext | None:
    """That of the running task, for built-in code that is called as the user's is."""
    return task.epoch if (task := _current.get()) else None


def skips_any_failure(node: Node) -> bool:
    """Whether the running task's loader goes on even past a failure that may not recur."""
    task = _current.get()
    return bool(task and may_leave_out(task.epoch, node, is_in_data=False))


@contextlib.contextmanager
def producing(task: TaskContext) -> Iterator[None]:
    token = _current.set(task)
    try:
        yield
    finally:
        _current.reset(token)


class _PerWorker(Generic[T]):
    """The function that `per_worker` returns. Pickling it leaves the opened handles behind."""

    def __init__(self, open_fn: Callable[[], T]) -> None:
        self._open = open_fn
        # A parent's handle is kept in a fork, since closing it could disturb the parent.
        self._by_process: dict[int, T] = {}

    def __call__(self) -> T:
        if (pid := os.getpid()) not in self._by_process:
            with _opening.setdefault((pid, id(self)), threading.RLock()):
                if pid not in self._by_process:
                    self._by_process[pid] = self._open()
            _opening.pop((pid, id(self)), None)
        return self._by_process[pid]

    def __reduce__(self) -> tuple[Any, ...]:
        return _PerWorker, (self._open,)


def per_worker(open_fn: Callable[[], T]) -> Callable[[], T]:
    """Return a function that calls `open_fn` once in each process, and then returns that result.

    Use it for a handle that can't be pickled or shared, such as an HDF5 file, an LMDB environment
    or a database connection.

    Examples:
        >>> import sqlite3
        >>> database = fl.per_worker(lambda: sqlite3.connect(":memory:"))
        >>> def double(number):
        ...     return database().execute("select 2 * ?", [number]).fetchone()[0]
        >>> list(fl.source([1, 2]).map(double))
        [2, 4]
        >>> database().close()
    """
    return _PerWorker(arguments.function("per_worker: open_fn", open_fn))
