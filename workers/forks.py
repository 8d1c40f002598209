"""Forking as multiprocessing does, so that its locks, queues, proxies and finalizers work."""

import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing import popen_fork, util
from multiprocessing.process import BaseProcess
from types import SimpleNamespace
from typing import Any, NoReturn

from feedline.protocol.errors import scrubbed


def fork(run: Callable[[int], int]) -> popen_fork.Popen:
    """A child that exits with the status `run(sentinel)`, the last being its parent's.

    Unlike `Process.start`, this works in a daemon too, and leaves the waiting to the caller.
    """

    def bootstrap(parent_sentinel: int) -> int:
        try:
            return run(parent_sentinel)
        except BaseException:
            _die()

    process: Any = SimpleNamespace(_bootstrap=bootstrap)
    return popen_fork.Popen(process)


def _die() -> NoReturn:
    print(scrubbed(traceback.format_exc()), end="", file=sys.stderr, flush=True)
    os._exit(1)


def may_have_cleanup() -> bool:
    """Whether killing this process could strand a lock, a queue's items or a finalizer."""
    return bool(
        "multiprocessing.synchronize" in sys.modules
        or "multiprocessing.managers" in sys.modules
        or util._finalizer_registry  # type: ignore[attr-defined]
    )


class WorkerProcess(BaseProcess):
    """A worker's `current_process()`. Unlike torch's it is no daemon, so it may have children."""

    _start_method = None

    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__(daemon=False)
        self._work = work

    def enter(self, sentinel: int) -> int:
        """In the fork: do the work between multiprocessing's hooks, and return the exit status."""
        status: int = self._bootstrap(sentinel)  # type: ignore[attr-defined]
        return status

    def run(self) -> None:
        try:
            self._work()
        except BaseException:
            _die()  # at once, since a thread that never ends would keep it from being replaced
        if not may_have_cleanup():
            os._exit(0)
        # Python 3.11 would wait for a ProcessPoolExecutor's processes before telling them to end.
        if multiprocessing.active_children():
            threading._shutdown()  # type: ignore[attr-defined]
