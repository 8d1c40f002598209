"""Starting Feedline's own processes, and tying their lives to their parent's."""

import importlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from feedline.protocol.errors import ServiceError

ONE_THREAD = dict.fromkeys(
    (
        "OMP_NUM_THREADS",
        "OPENBLAS_NUM_THREADS",
        "MKL_NUM_THREADS",
        "NUMEXPR_NUM_THREADS",
        "OPENCV_FOR_THREADS_NUM",
        "RAYON_NUM_THREADS",
    ),
    "1",
)

_PARENT_CHECK_SECONDS = 0.25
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
    f"import {__name__} as processes; processes.run_child(*call)"
)


class Child:
    """A fresh interpreter that calls `function(*arguments)`, and ends when this process does."""

    def __init__(
        self,
        name: str,
        function: Callable[..., None],
        *arguments: str | int,
        descriptors: Sequence[int] = (),
    ) -> None:
        self._name = name
        call = [sys.path, os.getpid(), function.__module__, function.__name__, arguments]
        self._command = [sys.executable, "-P", "-c", _BOOT, name, json.dumps(call, default=str)]
        self._descriptors = descriptors
        self._restarts = 0
        self._process = self._start()

    def _start(self) -> "subprocess.Popen[bytes]":
        self._started_at = time.monotonic()
        return subprocess.Popen(
            self._command,
            stdin=subprocess.DEVNULL,
            env=os.environ | ONE_THREAD,
            pass_fds=self._descriptors,
            start_new_session=True,
        )

    def revive(self) -> str | None:
        """Start it again if it has ended, and say so. Gives up if it keeps ending."""
        if (code := self._process.poll()) is None:
            return None
        ended = f"Feedline's {self._name} {exit_reason(code)}"
        if time.monotonic() - self._started_at > _HEALTHY_SECONDS:
            self.did_work()
        if self._restarts >= _MOST_RESTARTS:
            raise ServiceError(
                f"{ended}, {self._restarts + 1} times in a row. Look for its output above, or run "
                "the pipe with workers=0."
            )
        self._restarts += 1
        self._process = self._start()
        return f"{ended}, and was started again."

    def did_work(self) -> None:
        self._restarts = 0

    def stop(self) -> None:
        """End it and all that it started."""
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def heed_signals() -> None:
    """Let SIGINT and SIGTERM end this process again."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)


def exit_reason(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


def run_child(parent: int, module: str, function: str, arguments: Sequence[Any]) -> None:
    # A timer, because the kernel's own notice would come when the starting *thread* ends.
    def check_parent(*_: object) -> None:
        if os.getppid() != parent:
            signal.setitimer(signal.ITIMER_REAL, 0)
            sys.exit()

    signal.signal(signal.SIGALRM, check_parent)
    signal.siginterrupt(signal.SIGALRM, False)
    signal.setitimer(signal.ITIMER_REAL, _PARENT_CHECK_SECONDS, _PARENT_CHECK_SECONDS)
    try:
        getattr(importlib.import_module(module), function)(*arguments)
    except SystemExit:
        os.killpg(0, signal.SIGKILL)
