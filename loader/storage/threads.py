"""The threads in which a process waits for several remote files at once."""

import contextvars
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from feedline.progress import progress_bar
from feedline.storage.options import job_epoch
from feedline.storage.urls import is_url

S = TypeVar("S")
T = TypeVar("T")

_MOST_THREADS = 32
_IDLE_SECONDS = 10
_is_in_each = contextvars.ContextVar("is_in_each", default=False)
# The inbox of each thread that waits for a call. A fork has none of those threads.
_idle: list[SimpleQueue[Callable[[], None]]] = []
os.register_at_fork(after_in_child=_idle.clear)


def started(function: Callable[..., T], *arguments: Any) -> Future[T]:
    """A call in an idle thread, or else in a new one, so calls may wait for one another.

    `ThreadPoolExecutor` would let them deadlock at its limit, and would hold up an exit.
    """
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), daemon=True).start()
    inbox.put(partial(contextvars.copy_context().run, run))
    return future


def _serve(inbox: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        try:
            inbox.get(timeout=_IDLE_SECONDS)()
            _idle.append(inbox)
        except Empty:
            with suppress(ValueError):  # a caller has just taken the inbox, and will fill it
                _idle.remove(inbox)
                return


class Prefetches(set[str]):
    """The keys of up to `most` calls that run in the background.

    Their errors are dropped, since whoever needs the data will meet them again.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        os.register_at_fork(after_in_child=self.clear)

    def admits(self, key: str) -> bool:
        return key not in self and len(self) < self._most

    def start(self, key: str, fetch: Callable[..., object], *arguments: Any) -> None:
        self.add(key)
        started(fetch, *arguments).add_done_callback(lambda _: self.discard(key))


class Turns(threading.Semaphore):
    """Admits `most` threads at a time. A fork has none of the threads that had a turn."""

    def __init__(self, most: int) -> None:
        super().__init__(most)
        os.register_at_fork(after_in_child=partial(super().__init__, most))


def side_by_side(
    function: Callable[[S], T], items: Sequence[S], most: int = _MOST_THREADS
) -> list[T]:
    """The results in order, or the error that a plain loop would raise."""
    if len(items) < 2:
        return list(map(function, items))
    results: list[Any] = [None] * len(items)
    errors: dict[int, BaseException] = {}
    numbers, stop = iter(range(len(items))), threading.Event()

    def work() -> None:
        while not stop.is_set() and (number := next(numbers, None)) is not None:
            try:
                results[number] = function(items[number])
            except BaseException as error:
                errors[number] = error
                stop.set()

    try:
        for thread in [started(work) for _ in range(min(len(items), most))]:
            thread.result()
    finally:
        stop.set()
    if errors:
        raise errors[min(errors)]
    return results


def each(function: Callable[[str], T], paths: Sequence[str]) -> list[T]:
    """`function` of each path, in order. If any is remote, the calls run side by side."""
    # A task may open files too, and has nobody to show that to.
    is_shown = None if len(paths) > 1 and job_epoch.get() is None else False
    token, done = _is_in_each.set(True), count(1)

    def counted(path: str) -> T:
        result = function(path)
        show(next(done))
        return result

    try:
        with progress_bar("Looking at files", len(paths), on_this_rank=is_shown) as show:
            is_remote = any(map(is_url, paths))
            return side_by_side(counted, paths) if is_remote else list(map(counted, paths))
    finally:
        _is_in_each.reset(token)


def is_making_source() -> bool:
    """Whether this is a look at each of a source's files, which should fetch little of them."""
    return _is_in_each.get() and job_epoch.get() is None
