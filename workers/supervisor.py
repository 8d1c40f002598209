"""A job's own process: it loads the job once, forks the workers and replaces those that die."""

import contextlib
import faulthandler
import gc
import io
import os
import signal
import socket
import sys
import time
import traceback
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.popen_fork import Popen
from typing import NoReturn, Protocol, runtime_checkable

from threadpoolctl import threadpool_limits

from feedline.protocol import messages, system
from feedline.protocol.addresses import Endpoint
from feedline.protocol.codec import Codec
from feedline.protocol.messages import NOWHERE, SEQUENCER
from feedline.protocol.slots import Store
from feedline.protocol.sockets import Link
from feedline.workers import bundle, lifetime
from feedline.workers.job import CALLS, KEY, LANE, LEAVE, SITE, TASK_EDGES, Job, new_call_marker
from feedline.workers.lifetime import STOPPED_SECONDS, WAKE
from feedline.workers.pool_size import CLOSE, DRAIN, NO_CUT, Cut, PoolSize
from feedline.workers.worker import Worker

# Within the 30 s that Kubernetes and Slurm leave between SIGTERM and SIGKILL.
_DRAIN_SECONDS = 25
# No scheduler sends it. A worker answers it by writing its stack and dying, even with the GIL held.
_DUMP_AND_DIE = signal.SIGVTALRM
_DUMP_SECONDS = 1
_LONGEST_STACK = 8000
_TICK_SECONDS = 0.25
_REPEAT_SECONDS = 0.2
# Keeps workers that die as they start from filling a core with forks.
_FORK_PAUSE_SECONDS = 0.01
_CLOSING_TICK_SECONDS = 0.01
# New workers have yet to start their threads, which count as processes too. So of those forked
# just before a refusal, only one in so many stays.
_FORKS_FOR_ONE_KEPT = 4
# Added workers go once no worker has had a task for this long. Growing again takes seconds.
_REST_SECONDS = 60


class WatchedWorker:
    """Finds out when and why a worker has ended, and kills one that is stuck or stopped.

    Time is counted in the supervisor's ticks, so suspending the whole job causes no timeout.
    """

    def __init__(self, number: int, timeout: float | None) -> None:
        self.number = number
        self.pid = 0
        self.fork: Popen | None = None
        self.call_marker = new_call_marker(shared=True)
        self.is_stuck = False
        # Once it has ended: how, or "" if it left when asked to.
        self.reason = ""
        self._timeout = timeout
        self._stack_file = io.FileIO(system.anonymous_file("feedline-stack"))
        self._is_stopped = False
        self._call: tuple[int, ...] = ()
        self._in_call = self._stopped = self._leaving = 0.0
        self._task_edges = 0
        self.idle_seconds = 0.0

    def write_stack_on_death(self) -> None:
        """Called in the worker itself."""
        faulthandler.enable(self._stack_file, all_threads=False)
        signal.signal(_DUMP_AND_DIE, signal.SIG_DFL)
        faulthandler.register(_DUMP_AND_DIE, self._stack_file, all_threads=False, chain=True)

    def stack(self) -> str:
        return os.pread(self._stack_file.fileno(), _LONGEST_STACK, 0).decode(errors="replace")

    def close(self) -> None:
        self._stack_file.close()
        if self.fork:
            self.fork.close()

    def discard(self) -> None:
        """End it at once, and without a report. The coordinator gives any tasks to others."""
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)
        self.close()

    def has_ended(self, seconds: float) -> bool:
        """Look at it, `seconds` after the last look, and end it if it is past a limit."""
        changed, status, usage = os.wait4(self.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if not changed:
            self._hold_to_limits(seconds)
            before, self._task_edges = self._task_edges, self.call_marker[TASK_EDGES]
            is_idle = self._task_edges == before and not before % 2
            self.idle_seconds = self.idle_seconds + seconds if is_idle else 0
        elif os.WIFSTOPPED(status) or os.WIFCONTINUED(status):
            self._is_stopped, self._stopped = os.WIFSTOPPED(status), 0
        else:
            if status or not self.call_marker[LEAVE]:
                self.reason = self.reason or _described(status, system.peak_bytes(usage))
            return True
        return False

    def _hold_to_limits(self, seconds: float) -> None:
        call = self.call_marker[SITE], self.call_marker[KEY], self.call_marker[CALLS]
        if call != self._call or call[0] == NOWHERE:
            self._call, self._in_call = call, 0
        elif not self._is_stopped:
            self._in_call += seconds
        self._stopped += seconds * self._is_stopped
        self._leaving += seconds * self.call_marker[LEAVE]

        if self._stopped > STOPPED_SECONDS:
            self._end(signal.SIGKILL, f"stayed stopped for {STOPPED_SECONDS} s")
        elif self._leaving > _DRAIN_SECONDS:
            self._end(signal.SIGKILL, f"didn't leave within {_DRAIN_SECONDS} s")
        elif self._timeout and self._in_call > self._timeout:
            is_deaf = self.is_stuck and self._in_call > self._timeout + _DUMP_SECONDS
            reason = f"was stuck in one call for over timeout={self._timeout:g} s"
            if is_deaf or not self.is_stuck:
                self._end(signal.SIGKILL if is_deaf else _DUMP_AND_DIE, reason)
            self.is_stuck = True

    def _end(self, number: int, reason: str) -> None:
        self.reason = reason
        os.kill(self.pid, number)


def _described(status: int, peak_bytes: int) -> str:
    reason = lifetime.exit_reason(code := os.waitstatus_to_exitcode(status))
    if code == -signal.SIGKILL:
        return f"{reason} (out of memory? It had grown to {peak_bytes / 1e6:,.0f} MB)"
    return reason


@runtime_checkable
class SequencedJob(Protocol):
    """A job for which each job process also forks a sequencer."""

    def run_sequencer(self, endpoint: Endpoint, ready: messages.WorkerReady, codec: Codec) -> None:
        """Serve the job's clients until this process is killed."""


def supervise(endpoint: Endpoint, name: str, descriptor: int, pool_size: int) -> None:
    endpoint, size = Endpoint(*endpoint), PoolSize(pool_size)
    if size.ranks:
        Store.count_ranks = lambda: size.ranks
    try:
        if (frames := bundle.read(descriptor)) is None:
            return  # the parent died while it wrote, which is no fault of the job's
        with lifetime.seldom_collecting():
            job, codec = bundle.load(frames)
    except Exception:
        _report_failure(endpoint, name, traceback.format_exc())
    run_workers(endpoint, name, job, codec, size)


def run_workers(endpoint: Endpoint, name: str, job: Job, codec: Codec, pool_size: PoolSize) -> None:
    # Workers may end by SIGKILL, which would lose what their users printed.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    os.environ.update(lifetime.ONE_THREAD)
    threadpool_limits(1)
    # After a fork it would wait for ever for threads that stayed in the parent.
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)
    if "cv2" in sys.modules and sys.modules["cv2"].getNumThreads() != 1:
        sys.modules["cv2"].setNumThreads(1)
    system.keep_freed_memory()
    codec.enter_job_process()
    # The collector writes to every object it visits, which would copy the pages that forks share.
    gc.freeze()
    _Supervisor(endpoint, name, job, codec, pool_size).run()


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
class _Supervisor:
    """The loop of a job process. It keeps the wanted number of workers, and reports deaths."""

    endpoint: Endpoint
    name: str
    job: Job
    codec: Codec
    pool_size: PoolSize
    workers: dict[int, WatchedWorker] = field(default_factory=dict)
    # What `pool_size` said when it was last read.
    wanted: int = 0
    least: int = 0

    def run(self) -> None:
        signals, alarm = socket.socketpair()
        alarm.setblocking(False)
        signal.set_wakeup_fd(alarm.fileno(), warn_on_full_buffer=False)
        for waking in (signal.SIGCHLD, WAKE):
            signal.signal(waking, lambda *_: None)
        if lifetime.may_have_cleanup():
            self.pool_size.note_cleanup()
        looked_at = time.monotonic()
        self.pool_size.note_cut(NO_CUT)
        while (count := self._count()) not in (DRAIN, CLOSE) or self.workers:
            for number, worker in self.workers.items():
                worker.call_marker[LEAVE] |= number >= count
                if number == SEQUENCER and count < 0:  # it has no work that is worth finishing
                    os.kill(worker.pid, signal.SIGKILL)
                elif count == CLOSE:
                    os.kill(worker.pid, WAKE)
            self._fork_missing(count)
            if 0 in self.workers:
                self.pool_size.note_running(
                    len(self.workers.keys() - {SEQUENCER}), self.workers[0].pid
                )
            signals.settimeout(_CLOSING_TICK_SECONDS if count == CLOSE else _TICK_SECONDS)
            with contextlib.suppress(TimeoutError):
                signals.recv(4096)
            now = time.monotonic()
            seconds, looked_at = min(now - looked_at, _TICK_SECONDS), now
            for worker in [w for w in self.workers.values() if w.has_ended(seconds)]:
                self._bury(worker)
            self._give_back_if_resting(count)

    def _count(self) -> int:
        """How many workers to have now. A cut lasts until the pool's owner wants another number."""
        self.wanted, self.least = self.pool_size.wanted_and_least
        if (cut := self.pool_size.cut).wanted == self.wanted:
            return max(cut.kept, self.least)
        if cut != NO_CUT:
            self.pool_size.note_cut(NO_CUT)
        return self.wanted

    def _give_back_if_resting(self, count: int) -> None:
        """A loader acts only when a batch is wanted, so it can't do this itself."""
        idle = min((worker.idle_seconds for worker in self.workers.values()), default=0)
        if count > self.least and idle >= _REST_SECONDS:
            self.pool_size.note_cut(Cut(self.wanted, self.least))

    def _fork_missing(self, count: int) -> None:
        first = SEQUENCER if isinstance(self.job, SequencedJob) else 0
        missing = sorted(set(range(first, count)) - self.workers.keys())
        for done, number in enumerate(missing):
            try:
                self._fork(number)
            except OSError:
                if max([count - 1, *self.workers]) < self.least:  # no worker can make room
                    raise
                kept = max(count - len(missing) + done // _FORKS_FOR_ONE_KEPT, self.least)
                self.pool_size.note_cut(Cut(self.wanted, kept, was_refused=True))
                for surplus in missing[:done]:
                    if surplus >= kept:
                        self.workers.pop(surplus).discard()
                return

    def _fork(self, number: int) -> None:
        watched = WatchedWorker(number, self.job.timeout)
        process = lifetime.WorkerProcess(partial(self._work, watched))
        become_worker = partial(self._become_worker, watched, process, os.getpid())
        try:
            watched.fork = lifetime.fork(become_worker)
        except OSError:
            watched.close()
            raise
        self.workers[number], watched.pid = watched, watched.fork.pid

    def _become_worker(
        self, watched: WatchedWorker, process: lifetime.WorkerProcess, parent: int, sentinel: int
    ) -> int:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        os.register_at_fork(after_in_child=lifetime.heed_signals)
        system.die_with_parent()
        watched.write_stack_on_death()
        for other in self.workers.values():
            other.close()
        return process.enter(sentinel) if os.getppid() == parent else 1

    def _work(self, watched: WatchedWorker) -> None:
        ready = messages.WorkerReady(*self._identity(os.getpid(), watched.number))
        if watched.number == SEQUENCER:
            assert isinstance(self.job, SequencedJob)
            return self.job.run_sequencer(self.endpoint, ready, self.codec)
        worker = Worker(ready, self.job, self.codec, self.pool_size, watched.call_marker)
        return worker.serve(self.endpoint)

    def _identity(self, pid: int, number: int) -> tuple[str, str, int, int, int, int]:
        """The fields with which `WorkerReady` and `WorkerExited` begin."""
        host, pool = socket.gethostname(), self.pool_size.pool
        return self.name, host, pid, pool, number, time.monotonic_ns()

    def _bury(self, worker: WatchedWorker) -> None:
        del self.workers[worker.number]
        with contextlib.closing(worker):
            was_ended = worker.number == SEQUENCER and worker.call_marker[LEAVE]
            if not worker.reason or was_ended or self.pool_size.get() == CLOSE:
                return
            who = self._identity(worker.pid, worker.number)
            call = worker.call_marker[LANE], worker.call_marker[SITE], worker.call_marker[KEY]
            stack = worker.stack()
        news = messages.WorkerExited(*who, worker.reason, *call, worker.is_stuck, stack)
        # A link for one message, so that this process has no threads when it forks.
        link = Link(self.endpoint)
        link.send(news)
        link.close(flush_seconds=1)
        time.sleep(_FORK_PAUSE_SECONDS)
