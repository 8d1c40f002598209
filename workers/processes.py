"""Starting, reviving and stopping Feedline's own processes."""

import contextlib
import gc
import json
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import psutil

from feedline.protocol import system
from feedline.protocol.errors import ServiceError
from feedline.workers import import_path, lifetime
from feedline.workers.lifetime import ONE_THREAD, STOPPED_SECONDS, WAKE, exit_reason, run_tied

_log = logging.getLogger("feedline")
_EXIT_CHECK_SECONDS = 0.001
_MOST_RESTARTS = 3
# Deaths further apart than this are not "in a row".
_HEALTHY_SECONDS = 600
# Ctrl-C and a scheduler's SIGTERM are for the parent, which may still want batches.
# They get a handler that does nothing, since programs that user code runs would inherit SIG_IGN.
_BOOT = (
    "import json, signal, sys;"
    "[(signal.signal(number, lambda *_: None), signal.siginterrupt(number, False))"
    " for number in (signal.SIGINT, signal.SIGTERM)];"
    "sys.path[:], *call = json.loads(sys.argv.pop());"
    "from feedline.workers.lifetime import run_child; run_child(*call)"
)


class Fork:
    """A forked process with what `Child` needs of `subprocess.Popen`."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def poll(self, options: int = os.WNOHANG) -> int | None:
        if self.returncode is None:
            try:
                ended, status = os.waitpid(self.pid, options)
            except ChildProcessError:  # the user's program reaps all children itself
                ended, status = self.pid, 0
            self.returncode = os.waitstatus_to_exitcode(status) if ended else None
        return self.returncode

    def wait(self) -> int | None:
        return self.poll(0)


Process = subprocess.Popen[bytes] | Fork


def child_environment() -> dict[str, str]:
    return os.environ | ONE_THREAD | {system.LOCAL_RANKS_VARIABLE: str(system.local_ranks())}


class Child:
    """A fresh interpreter that calls `function(*arguments)`, and ends when this process does."""

    def __init__(self, name: str, function: Callable[..., None], *arguments: Any) -> None:
        self._name = name
        self._function = function
        self._arguments = arguments
        self._restarts = 0
        self._stopped_at: float | None = None
        self._process, self._started_at = self._start(), time.monotonic()

    def _start(self) -> Process:
        return self._spawn(self._arguments, ())

    def _spawn(self, arguments: Sequence[Any], descriptors: Sequence[int]) -> Process:
        function = self._function.__module__, self._function.__name__
        call = json.dumps([import_path.folders(), os.getpid(), *function, arguments], default=str)
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT, self._name, call],
            stdin=subprocess.DEVNULL,
            env=child_environment(),
            pass_fds=descriptors,
            start_new_session=True,
        )

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def revive(self) -> None:
        """Start it again if it has ended, and log that. Gives up if it keeps ending."""
        is_news = self._process.returncode is None
        if (code := self._process.poll()) is not None:
            ended = f"Feedline's {self._name} {exit_reason(code)}"
        elif self._stays_stopped():
            ended = f"Feedline's {self._name} stayed stopped for {STOPPED_SECONDS} s"
        else:
            return
        if is_news:
            self._kill()
        if time.monotonic() - self._started_at > _HEALTHY_SECONDS:
            self.did_work()
        if self._restarts >= _MOST_RESTARTS:
            raise ServiceError(
                f"{ended}, {self._restarts + 1} times in a row. Look for its output above, or run "
                "the pipe with workers=0."
            )
        self._restarts += 1
        self._process, self._started_at = self._start(), time.monotonic()
        _log.warning("%s, and was started again.", ended)

    def _stays_stopped(self) -> bool:
        if psutil.Process(self._process.pid).status() != psutil.STATUS_STOPPED:
            self._stopped_at = None
            return False
        self._stopped_at = self._stopped_at or time.monotonic()
        return time.monotonic() - self._stopped_at > STOPPED_SECONDS

    def did_work(self) -> None:
        self._restarts, self._stopped_at = 0, None

    def wake_and_wait(self, seconds: float) -> None:
        """Give it that long to end by itself."""
        deadline = time.monotonic() + seconds
        if self._process.returncode is None:
            # Polled instead of reaped, so that its process id can't be reused before `stop`.
            with contextlib.suppress(psutil.NoSuchProcess):
                process = psutil.Process(self._process.pid)
                process.send_signal(WAKE)
                while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(_EXIT_CHECK_SECONDS)

    def stop(self) -> None:
        """End it and all that it started."""
        # Once it has been reaped, its process id may belong to another process.
        if self._process.returncode is None:
            self._kill()

    def _kill(self) -> None:
        if self._process.poll() is None:
            os.kill(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):  # its group is empty, or isn't made yet
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._stopped_at = None


class ForkedChild(Child):
    """A fork of this process instead, so its arguments needn't be picklable."""

    def _start(self) -> Process:
        parent = os.getpid()
        # A fork that touched OpenCV's pool would wait for ever for threads that stayed here.
        if opencv := sys.modules.get("cv2"):
            threads = opencv.getNumThreads()
            opencv.setNumThreads(1)
        try:
            with contextlib.closing(lifetime.fork(lambda _: self._run(parent))) as fork:
                return Fork(fork.pid)
        finally:
            if opencv:
                opencv.setNumThreads(threads)

    def _run(self, parent: int) -> int:
        gc.freeze()  # the parent's garbage is the parent's to finalize
        os.setsid()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        run_tied(parent, partial(self._function, *self._arguments))
        return 1
