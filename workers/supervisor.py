"""A job's own process: it loads the job once, forks the workers and replaces those that die."""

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
from dataclasses import dataclass, field
from typing import NoReturn

from threadpoolctl import threadpool_limits

from feedline.protocol import messages, system
from feedline.protocol.addresses import Endpoint
from feedline.protocol.codec import Codec
from feedline.protocol.messages import Frame
from feedline.protocol.sockets import Link
from feedline.workers import bundle
from feedline.workers.headcount import DRAIN, Headcount
from feedline.workers.job import KEY, LEAVE, SITE, Job, new_trail
from feedline.workers.processes import ONE_THREAD, Child, exit_reason, heed_signals
from feedline.workers.usage import UsageMeter
from feedline.workers.worker import Worker

_STOPPED_SECONDS = 5
# Within the 30 s that Kubernetes and Slurm leave between SIGTERM and SIGKILL.
_DRAIN_SECONDS = 25
_REPEAT_SECONDS = 0.2
# Keeps workers that die as they start from filling a core with forks.
_FORK_PAUSE_SECONDS = 0.01


class JobProcess(Child):
    """A supervisor, as the process that starts it sees it."""

    def __init__(
        self, endpoint: Endpoint, name: str, frames: Sequence[Frame], headcount: Headcount
    ) -> None:
        self._file = io.FileIO(bundle.store(frames))
        self._headcount = headcount
        self._meter = UsageMeter()
        files = self._file.fileno(), headcount.descriptor
        super().__init__("job process", supervise, endpoint, name, *files, descriptors=files)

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
    # After a fork these would wait for ever for threads that stayed in the parent.
    for module, setter in (("torch", "set_num_threads"), ("cv2", "setNumThreads")):
        if module in sys.modules:
            getattr(sys.modules[module], setter)(1)
    system.keep_freed_memory()
    # The collector writes to every object it visits, which would copy the pages that forks share.
    gc.freeze()
    _Supervisor(endpoint, name, job, codec).run(headcount)


def _report_failure(endpoint: Endpoint, name: str, trace: str) -> NoReturn:
    link = Link(endpoint)
    reason = (
        f"The workers on {socket.gethostname()} could not load the pipe. They need the modules and "
        f"files that it uses.\n\n{trace.rstrip()}"
    )
    while True:  # the coordinator may not have heard of the job yet
        link.send(messages.JobFailed(name, reason))
        time.sleep(_REPEAT_SECONDS)


@dataclass
class _Forked:
    number: int
    trail: "memoryview[int]" = field(default_factory=lambda: new_trail(shared=True))
    stopped_at: float | None = None
    asked_to_leave_at: float | None = None


class _Supervisor:
    def __init__(self, endpoint: Endpoint, name: str, job: Job, codec: Codec) -> None:
        self._endpoint = endpoint
        self._name = name
        self._job = job
        self._codec = codec
        self._workers: dict[int, _Forked] = {}

    def run(self, headcount: Headcount) -> None:
        signals, alarm = socket.socketpair()
        alarm.setblocking(False)
        signal.set_wakeup_fd(alarm.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while (count := headcount.get()) != DRAIN or self._workers:
            for worker in self._workers.values():
                if worker.number >= count and not worker.trail[LEAVE]:
                    worker.trail[LEAVE], worker.asked_to_leave_at = 1, time.monotonic()
            for number in set(range(count)) - {w.number for w in self._workers.values()}:
                self._fork(number)
            if select.select([signals], [], [], 1)[0]:
                signals.recv(4096)
            for pid, worker in list(self._workers.items()):
                self._check(pid, worker)

    def _fork(self, number: int) -> None:
        forked, parent = _Forked(number), os.getpid()
        if pid := os.fork():
            self._workers[pid] = forked
            return
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            os.register_at_fork(after_in_child=heed_signals)
            system.die_with_parent()
            if os.getppid() == parent:
                worker = Worker(self._name, self._job, self._codec, number, forked.trail)
                worker.serve(self._endpoint)
                os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _check(self, pid: int, worker: _Forked) -> None:
        changed, status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if not changed:
            limits = (
                (worker.stopped_at, _STOPPED_SECONDS),
                (worker.asked_to_leave_at, _DRAIN_SECONDS),
            )
            if any(since and time.monotonic() - since > seconds for since, seconds in limits):
                os.kill(pid, signal.SIGKILL)
        elif os.WIFSTOPPED(status):
            worker.stopped_at = time.monotonic()
        elif os.WIFCONTINUED(status):
            worker.stopped_at = None
        elif worker.trail[LEAVE] and status == 0:
            del self._workers[pid]
        else:
            del self._workers[pid]
            ended = exit_reason(os.waitstatus_to_exitcode(status))
            reason = f"stayed stopped for {_STOPPED_SECONDS} s" if worker.stopped_at else ended
            site, key = worker.trail[SITE], worker.trail[KEY]
            host = socket.gethostname()
            self._tell(messages.WorkerExited(self._name, host, pid, reason, site, key))
            time.sleep(_FORK_PAUSE_SECONDS)

    def _tell(self, message: messages.Message) -> None:
        # A link for one message, so that this process has no threads when it forks.
        link = Link(self._endpoint)
        link.send(message)
        link.close(flush_seconds=1)
