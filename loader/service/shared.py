"""The service of `share=` on one host. It needs no daemon: one of its loaders is its parent.

If that loader ends, so does the service, and the next loader that needs a batch starts another.
To the others that is no more than a coordinator's restart. The service's process imports this
module too, so it must load no NumPy.
"""

import contextlib
import fcntl
import logging
import os
import signal
import socket
import struct
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from feedline.coordinator.server import Server
from feedline.protocol import addresses, messages, sockets, system
from feedline.protocol.addresses import Endpoint
from feedline.protocol.errors import ServiceError
from feedline.protocol.messages import Frame
from feedline.service import Service
from feedline.workers.lifetime import STOPPED_SECONDS, WAKE
from feedline.workers.processes import Child

_log = logging.getLogger("feedline")
_MOST_STARTS = 8
_EXIT_SECONDS, _POOL_EXIT_SECONDS = 2, 1
# A process that is being forked just as the pool is bound keeps its parent's old CPUs.
_BINDINGS = 3
_RETRY_SECONDS = 0.05
# Linux's `struct flock`: the kind of lock, where its range counts from, the range, and its holder.
_LOCK = struct.Struct("hhqqi")
_LAUNCHER_VARIABLES = ("MASTER_ADDR", "MASTER_PORT"), ("SLURM_JOB_ID", "SLURM_STEP_ID")


def launcher_run() -> str:
    """What tells this run of torchrun, srun or the like from others. Empty without one."""
    found = [[os.environ.get(name, "") for name in names] for names in _LAUNCHER_VARIABLES]
    return " ".join(":".join(values) for values in found if all(values))


class SharedService(Service):
    """Each loader with the same name has one of these, and all use the same processes."""

    def __init__(
        self,
        name: str,
        workers: int,
        is_auto: bool,
        bundle: Sequence[Frame],
        is_whole: bool = True,
    ) -> None:
        """Unless it `is_whole`, the pool has only those ranks' parts of the host that join it."""
        super().__init__(addresses.shared_endpoint(name))
        self.bundle = bundle
        self._size, self._is_whole = (workers, is_auto), is_whole
        self._lock = Path(f"{self.endpoint.path}.lock")
        self._child: Child | None = None
        self._starts = 0
        self._stopped_seconds = 0.0
        self.after_silence(0, False)

    def after_silence(self, seconds: float, is_connected: bool) -> None:
        if (holder := self._holder()) is not None:
            self._end_if_stopped(holder, seconds)
        elif self._child and self._child.is_running:
            self._end_if_stopped(self._child.pid, seconds)
        else:
            self._start()

    def after_answer(self) -> None:
        self._starts, self._stopped_seconds = 0, 0.0

    def scale(self, workers: int) -> None:
        self._size = workers, False
        while True:
            is_listening = addresses.is_listening(self.endpoint)
            if is_listening and (pools := sockets.fetch_report(self.endpoint)["pools"]):
                break
            time.sleep(_RETRY_SECONDS)
            self.after_silence(_RETRY_SECONDS, False)
        sockets.ask(self.endpoint, messages.Scale(workers, socket.gethostname(), pools[0]["pid"]))

    def close(self) -> None:
        if self._child:
            if self._holder() == self._child.pid:  # or else it has started nothing yet
                self._child.wake_and_wait(_EXIT_SECONDS)
            self._child.stop()
        # Leaving this removes the files of a service that was killed.
        with contextlib.suppress(OSError), _holding(self._lock):
            pass

    def _start(self) -> None:
        """Several loaders may do this at once. All their services but one then exit."""
        if self._starts >= _MOST_STARTS:
            raise ServiceError(
                f"The shared service has ended {self._starts} times in a row without making a "
                "batch. Look for its output above, or run the pipe without share."
            )
        self._starts += 1
        if self._child:
            self._child.stop()
        addresses.prepare(self.endpoint)
        arguments = self.endpoint, self._lock, *self._size, self._is_whole
        self._child = Child("coordinator", serve_shared, *arguments)

    def _holder(self) -> int | None:
        """The process that holds the service's lock. Asking doesn't take it."""
        try:
            with self._lock.open("rb") as file:
                answer = fcntl.fcntl(file, fcntl.F_GETLK, _LOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
        except FileNotFoundError:
            return None
        kind, *_, pid = _LOCK.unpack(answer)
        return None if kind == fcntl.F_UNLCK else int(pid)

    def _end_if_stopped(self, pid: int, seconds: float) -> None:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            is_stopped = process.status() == psutil.STATUS_STOPPED
            self._stopped_seconds = self._stopped_seconds + seconds if is_stopped else 0
            # A loader holds the lock for a moment as it closes, and is never ended for it.
            is_overdue = self._stopped_seconds > STOPPED_SECONDS
            if is_overdue and serve_shared.__name__ in process.cmdline()[-1]:
                _log.warning("The shared coordinator stayed stopped for %d s.", STOPPED_SECONDS)
                process.send_signal(signal.SIGKILL)
                self._stopped_seconds = 0


@contextlib.contextmanager
def _holding(lock: Path) -> Iterator[None]:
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


def serve_shared(
    endpoint: Endpoint, lock: str, workers: int, is_auto: bool, is_whole: bool
) -> None:
    """Run a coordinator and a pool until `WAKE`, unless another process does so already."""
    signal.signal(WAKE, lambda *_: sys.exit())
    if is_whole:  # its caches serve all ranks, so take their room
        os.environ[system.LOCAL_RANKS_VARIABLE] = "1"
    binding = _Binding()
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_holding(Path(lock)))
        except (BlockingIOError, PermissionError, FileNotFoundError):
            return
        pool = Child("pool", _run_pool, endpoint, workers, is_auto)
        stack.callback(pool.stop)
        stack.callback(pool.wake_and_wait, _POOL_EXIT_SECONDS)
        server = stack.enter_context(contextlib.closing(Server([Endpoint(*endpoint)])))
        stack.callback(signal.setitimer, signal.ITIMER_REAL, 0)

        def look_after() -> None:
            binding.follow(server.loader_pids)
            pool.revive()

        try:
            server.run(look_after)
        except ServiceError as error:  # the loaders know whether batches came, and may start anew
            _log.warning("%s", error)


def _run_pool(endpoint: Endpoint, workers: int, is_auto: bool) -> None:
    # Imported here, so that the coordinator starts without NumPy.
    from feedline.workers.pool import run_pool

    run_pool(endpoint, workers, is_auto)
