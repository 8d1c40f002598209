"""Waiting for several remote files at once."""

import contextvars
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from feedline.storage.disk_options import job_epoch
from feedline.storage.urls import is_url

S = TypeVar("S")
T = TypeVar("T")

_MOST_THREADS = 32
_is_in_each = contextvars.ContextVar("is_in_each", default=False)


def started(function: Callable[..., T], *arguments: Any) -> Future[T]:
    """A call in a new thread. A pool's threads would hold up an exit, and be missing in a fork."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return future


def side_by_side(function: Callable[[S], T], items: Sequence[S]) -> list[T]:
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
        for thread in [started(work) for _ in range(min(len(items), _MOST_THREADS))]:
            thread.result()
    finally:
        stop.set()
    if errors:
        raise errors[min(errors)]
    return results


def gathered(function: Callable[[S], T], items: Sequence[S], is_remote: bool) -> list[T]:
    """`function` of each item, in order. Threads pay only where the calls wait for a server."""
    return side_by_side(function, items) if is_remote else list(map(function, items))


def each(function: Callable[[str], T], paths: Sequence[str]) -> list[T]:
    """`function` of each path, in order. If any is remote, the calls run side by side."""
    token = _is_in_each.set(True)
    try:
        return gathered(function, paths, any(map(is_url, paths)))
    finally:
        _is_in_each.reset(token)


def is_making_source() -> bool:
    """Whether this is a look at each of a source's files, which should fetch little of them."""
    return _is_in_each.get() and job_epoch.get() is None
