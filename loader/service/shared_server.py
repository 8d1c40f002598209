"""The process that serves the loaders which share a name on one host."""

import contextlib
import fcntl
import logging
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from feedline.coordinator.server import Server
from feedline.protocol import system
from feedline.protocol.addresses import Endpoint
from feedline.protocol.errors import ServiceError
from feedline.workers.lifetime import WAKE
from feedline.workers.processes import Child

_log = logging.getLogger("feedline")
_EXIT_SECONDS = 1
# A process that is being forked just as the pool is bound keeps its parent's old CPUs.
_BINDINGS = 3


@contextlib.contextmanager
def holding(lock: Path) -> Iterator[None]:
    """Take a service's lock, or raise OSError. Afterwards its socket and the lock are removed."""
    with lock.open("ab") as file:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Its last holder may have removed it between the opening and the locking.
        if not os.path.samestat(os.fstat(file.fileno()), lock.stat()):
            raise BlockingIOError
        try:
            yield
        finally:
            lock.with_suffix("").unlink(missing_ok=True)
            lock.unlink(missing_ok=True)


class _Binding:
    """Keeps the service on the CPUs of all its loaders, and not only of the one that started it."""

    def __init__(self) -> None:
        self._cpus = self._first = system.affinity()
        self._due = 0

    def follow(self, pids: set[int]) -> None:
        cpus = set(self._first)
        for pid in pids:
            with contextlib.suppress(OSError):  # it has ended
                cpus |= system.affinity(pid)
        if cpus != self._cpus:
            self._cpus, self._due = cpus, _BINDINGS
        if self._due:
            self._due -= 1
            system.bind_family(cpus)


def serve_shared(endpoint: Endpoint, lock: str, workers: int) -> None:
    """Run a coordinator and a pool until `WAKE`, unless another process does so already."""
    signal.signal(WAKE, lambda *_: sys.exit())
    os.environ[system.VARIABLE] = "1"  # its caches serve all ranks, and so take all their room
    binding = _Binding()
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(holding(Path(lock)))
        except (BlockingIOError, PermissionError, FileNotFoundError):
            return
        pool = Child("pool", _run_pool, endpoint, workers)
        stack.callback(pool.stop)
        stack.callback(pool.wake_and_wait, _EXIT_SECONDS)
        server = stack.enter_context(contextlib.closing(Server([Endpoint(*endpoint)])))
        stack.callback(signal.setitimer, signal.ITIMER_REAL, 0)

        def look_after() -> None:
            binding.follow(server.loader_pids)
            if news := pool.revive():
                _log.warning("%s", news)

        try:
            server.run(look_after)
        except ServiceError as error:  # the loaders know whether batches came, and may start anew
            _log.warning("%s", error)


def _run_pool(endpoint: Endpoint, workers: int) -> None:
    # Imported here, so that the coordinator starts without NumPy.
    from feedline.workers.pool import run_pool

    run_pool(endpoint, workers)
