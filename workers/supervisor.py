"""A job's own process: it loads the job once, forks the workers and replaces those that die."""

import contextlib
import gc
import io
import os
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Sequence
from typing import NoReturn

from threadpoolctl import threadpool_limits

from feedline.protocol import messages, system
from feedline.protocol.addresses import Endpoint
from feedline.protocol.codec import Codec
from feedline.protocol.messages import Frame
from feedline.protocol.sockets import Link
from feedline.workers import bundle
from feedline.workers.headcount import DRAIN, Headcount
from feedline.workers.job import KEY, LANE, LEAVE, SITE, Job
from feedline.workers.processes import ONE_THREAD, Child, heed_signals
from feedline.workers.usage import UsageMeter
from feedline.workers.watch import WatchedWorker
from feedline.workers.worker import Worker

_TICK_SECONDS = 0.25
_REPEAT_SECONDS = 0.2
# Keeps workers that die as they start from filling a core with forks.
_FORK_PAUSE_SECONDS = 0.01


class JobProcess(Child):
    """A supervisor, as the process that starts it sees it."""

    def __init__(
        self, endpoint: Endpoint, name: str, frames: Sequence[Frame], headcount: Headcount
    ) -> None:
        self._file = bundle.locked_file()
        self._headcount = headcount
        self._meter = UsageMeter()
        files = self._file.fileno(), headcount.descriptor
        super().__init__("job process", supervise, endpoint, name, *files, descriptors=files)
        try:
            bundle.store(frames, self._file)  # while the interpreter starts
        except BaseException:
            self.stop()
            raise

    def usage(self) -> tuple[float, int]:
        return self._meter.read(self._process.pid)

    def stop(self) -> None:
        super().stop()
        self._file.close()


def supervise(endpoint: Endpoint, name: str, descriptor: int, headcount: int) -> None:
    endpoint = Endpoint(*endpoint)
    try:
        job, codec = bundle.load(descriptor)
    except Exception:
        _report_failure(endpoint, name, traceback.format_exc())
    run_workers(endpoint, name, job, codec, Headcount(headcount))


def run_workers(
    endpoint: Endpoint, name: str, job: Job, codec: Codec, headcount: Headcount
) -> None:
    # Workers end by SIGKILL, which would lose what their users printed.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    os.environ.update(ONE_THREAD)
    threadpool_limits(1)
    # After a fork it would wait for ever for threads that stayed in the parent.
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)
    if "cv2" in sys.modules and sys.modules["cv2"].getNumThreads() != 1:
        sys.modules["cv2"].setNumThreads(1)
    system.keep_freed_memory()
    # The collector writes to every object it visits, which would copy the pages that forks share.
    gc.freeze()
    _Supervisor(endpoint, name, job, codec, headcount).run()


def _report_failure(endpoint: Endpoint, name: str, trace: str) -> NoReturn:
    link = Link(endpoint)
    reason = (
        f"The workers on {socket.gethostname()} could not load the pipe. They need the modules and "
        f"files that it uses.\n\n{trace.rstrip()}"
    )
    while True:  # the coordinator may not have heard of the job yet
        link.send(messages.JobFailed(name, reason))
        time.sleep(_REPEAT_SECONDS)


class _Supervisor:
    def __init__(
        self, endpoint: Endpoint, name: str, job: Job, codec: Codec, headcount: Headcount
    ) -> None:
        self._endpoint = endpoint
        self._name = name
        self._job = job
        self._codec = codec
        self._headcount = headcount
        self._workers: dict[int, WatchedWorker] = {}

    def run(self) -> None:
        signals, alarm = socket.socketpair()
        alarm.setblocking(False)
        signal.set_wakeup_fd(alarm.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        looked_at = time.monotonic()
        while (count := self._headcount.get()) != DRAIN or self._workers:
            for number, worker in self._workers.items():
                worker.trail[LEAVE] |= number >= count
            for number in set(range(count)) - self._workers.keys():
                self._fork(number)
            if select.select([signals], [], [], _TICK_SECONDS)[0]:
                signals.recv(4096)
            now = time.monotonic()
            seconds, looked_at = min(now - looked_at, _TICK_SECONDS), now
            for worker in [w for w in self._workers.values() if w.has_ended(seconds)]:
                self._bury(worker)

    def _fork(self, number: int) -> None:
        watched, parent = WatchedWorker(number, self._job.timeout), os.getpid()
        if pid := os.fork():
            self._workers[number], watched.pid = watched, pid
            return
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            os.register_at_fork(after_in_child=heed_signals)
            system.die_with_parent()
            watched.write_stack_on_death()
            for other in self._workers.values():
                other.close()
            if os.getppid() == parent:
                seat = self._headcount.pool, number
                worker = Worker(self._name, self._job, self._codec, seat, watched.trail)
                worker.serve(self._endpoint)
                os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _bury(self, worker: WatchedWorker) -> None:
        del self._workers[worker.number]
        with contextlib.closing(worker):
            if not worker.reason:
                return
            who = self._name, socket.gethostname(), worker.pid, self._headcount.pool, worker.number
            call = worker.trail[LANE], worker.trail[SITE], worker.trail[KEY]
            news = messages.WorkerExited(
                *who, time.monotonic_ns(), worker.reason, *call, worker.is_stuck, worker.stack()
            )
        # A link for one message, so that this process has no threads when it forks.
        link = Link(self._endpoint)
        link.send(news)
        link.close(flush_seconds=1)
        time.sleep(_FORK_PAUSE_SECONDS)
