"""A job's process, as its parent sees it."""

import contextlib
import io
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil

from feedline.protocol.addresses import Endpoint
from feedline.protocol.codec import Codec
from feedline.protocol.messages import Frame
from feedline.workers import bundle, kept_imports
from feedline.workers.inheritance import Inheritance
from feedline.workers.job import Job
from feedline.workers.pool_size import CLOSE, PoolSize
from feedline.workers.processes import Child, ForkedChild, Process
from feedline.workers.supervisor import run_workers, supervise

# What torch allows a worker for its exit.
_EXIT_SECONDS = 5
_SEND_SECONDS = 60


class JobProcess(Child):
    """The parent's handle on a job process that is no fork of it, and so unpickles the job."""

    def __init__(
        self,
        endpoint: Endpoint,
        name: str,
        frames: Sequence[Frame] | Callable[[], Sequence[Frame]],
        pool_size: PoolSize,
        shared: Inheritance | None = None,
    ) -> None:
        """`shared` is given where the job is this process's own.

        A function that packs the frames is called while the interpreter starts.
        """
        if callable(frames) and kept_imports.has_template():  # which may spare the interpreter
            frames = frames()
        self._file: io.FileIO | None = bundle.locked_file()
        self._frames: Sequence[Frame] = ()
        if not callable(frames):
            self._choose_carrier(frames)
        self._pool_size = pool_size
        self._shared = shared
        # The CPU time of each of its processes, as of the last call of `usage`.
        self._seconds: dict[int, float] = {}
        self._read_at = time.monotonic()
        super().__init__("job process", supervise, endpoint, name)
        try:
            if callable(frames):
                assumed = self._needs()
                self._choose_carrier(frames := frames())
                if self._needs() != assumed:
                    self._kill()
                    self._process = self._start()
            if self._file:
                bundle.store(frames, self._file)  # while the interpreter starts
        except BaseException:
            self.stop()
            raise

    def _choose_carrier(self, frames: Sequence[Frame]) -> None:
        if self._file and not bundle.fits_in_file(frames):
            self._file.close()
            self._file, self._frames = None, frames

    def _needs(self) -> object:
        """What the process must be given as it starts, though only packing the job tells."""
        shared = self._shared
        return self._file, shared and (set(shared.descriptors), shared.costly_imports)

    def _start(self) -> Process:
        if self._file:
            return self._start_reading(self._file.fileno())
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                process = self._start_reading(theirs.fileno())
            ours.settimeout(_SEND_SECONDS)
            with contextlib.suppress(OSError):  # it has died or stopped, which `revive` will find
                bundle.send(self._frames, ours)
        return process

    def _start_reading(self, descriptor: int) -> Process:
        files = descriptor, self._pool_size.descriptor
        inherited = self._shared.descriptors if self._shared else []
        return self._spawn((*self._arguments, *files), (*files, *inherited))

    def _spawn(self, arguments: Sequence[Any], descriptors: Sequence[int]) -> Process:
        imports = self._shared.costly_imports if self._shared else []
        fork = kept_imports.fork(imports, self._function, arguments, descriptors)
        return fork or super()._spawn(arguments, descriptors)

    def usage(self) -> tuple[float, int]:
        """With its workers: the CPUs in use since the last call, and bytes."""
        seconds, memory, family = {}, 0, []
        with contextlib.suppress(psutil.Error):
            family = [psutil.Process(self.pid), *psutil.Process(self.pid).children(recursive=True)]
        for process in family:
            with contextlib.suppress(psutil.Error):
                seconds[process.pid] = sum(process.cpu_times()[:2])
                # Proportional where the system knows it, so that shared pages count once.
                sizes = process.memory_full_info()
                memory += getattr(sizes, "pss", sizes.rss)
        used = sum(max(now - self._seconds.get(member, 0), 0) for member, now in seconds.items())
        then, self._read_at, self._seconds = self._read_at, time.monotonic(), seconds
        return used / (self._read_at - then), memory

    def stop(self) -> None:
        try:
            if self._shared:
                _let_workers_exit(self, self._pool_size)
        finally:
            super().stop()
            if self._file:
                self._file.close()


class ForkedJobProcess(ForkedChild):
    """The trainer's handle on a job process that is its fork, and so needs no pickling."""

    def __init__(
        self, endpoint: Endpoint, name: str, job: Job, codec: Codec, pool_size: PoolSize
    ) -> None:
        self._pool_size = pool_size
        super().__init__("job process", run_workers, endpoint, name, job, codec, pool_size)

    def stop(self) -> None:
        try:
            _let_workers_exit(self, self._pool_size)
        finally:
            super().stop()


def _let_workers_exit(process: Child, pool_size: PoolSize) -> None:
    # First, so that a supervisor that has noted nothing yet will fork no worker.
    pool_size.set(CLOSE)
    if pool_size.has_cleanup:
        process.wake_and_wait(_EXIT_SECONDS)
