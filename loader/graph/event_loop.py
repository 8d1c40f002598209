"""The one event loop of a process, on which users' `async def` functions run.

It has a thread of its own, since a notebook's main thread already runs a loop. It lasts as long as
the process, so a client's connections serve one task after another.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from feedline.errors import FeedlineError

T = TypeVar("T")

# A parent's loop is kept in a fork, since closing it would disturb the parent's sockets.
_by_process: dict[int, tuple[asyncio.AbstractEventLoop, threading.Thread]] = {}


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        try:
            loop.run_forever()
        except (SystemExit, KeyboardInterrupt):  # its task has it too, and reports it
            continue


def _loop() -> asyncio.AbstractEventLoop:
    if (pid := os.getpid()) not in _by_process:
        loop = asyncio.new_event_loop()
        thread = threading.Thread(target=_serve, args=(loop,), name="feedline-async", daemon=True)
        if _by_process.setdefault(pid, (loop, thread))[1] is thread:
            thread.start()
    loop, thread = _by_process[pid]
    if thread is threading.current_thread():
        raise FeedlineError(
            "An async def function can't wait for a pipe that has one too, since both need the "
            "same event loop. Read that pipe with asyncio.to_thread."
        )
    return loop


def awaited(function: Callable[..., Awaitable[T]], *arguments: Any) -> T:
    """Wait for one call, which sees this thread's context variables."""

    async def call() -> tuple[Any, BaseException | None]:
        try:
            return await function(*arguments), None
        except BaseException as error:
            return None, as_failure(error)

    future = asyncio.run_coroutine_threadsafe(call(), _loop())
    try:
        result, error = future.result()
    finally:
        future.cancel()
    if error is not None:
        raise error
    return result  # type: ignore[no-any-return]


def as_task(function: Callable[[Any], Awaitable[T]], argument: Any) -> Awaitable[T]:
    """A call that keeps the context variables of this moment, and not those of its `await`."""
    return asyncio.ensure_future(function(argument))


def as_failure(error: BaseException) -> BaseException:
    """A call that lets a cancellation out has failed, and must not end the process."""
    if not isinstance(error, asyncio.CancelledError):
        return error
    failure = RuntimeError("the call was cancelled")
    failure.__cause__ = error
    return failure


def run_copies(work: Callable[[], Awaitable[None]], count: int) -> None:
    async def run() -> None:
        await asyncio.gather(*(work() for _ in range(count)))

    awaited(run)
