"""One worker, as its supervisor sees it: whether it is alive, and whether it makes progress."""

import faulthandler
import io
import os
import signal
from multiprocessing.popen_fork import Popen

from feedline.protocol import system
from feedline.protocol.messages import NOWHERE
from feedline.workers.job import CALLS, KEY, LEAVE, SITE, new_call_marker
from feedline.workers.lifetime import STOPPED_SECONDS, exit_reason

# Within the 30 s that Kubernetes and Slurm leave between SIGTERM and SIGKILL.
_DRAIN_SECONDS = 25
# No scheduler sends it. A worker answers it by writing its stack and dying, even with the GIL held.
_DUMP_AND_DIE = signal.SIGVTALRM
_DUMP_SECONDS = 1
_LONGEST_STACK = 8000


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

    def has_ended(self, seconds: float) -> bool:
        """Look at it, `seconds` after the last look, and end it if it is past a limit."""
        changed, status, usage = os.wait4(self.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if not changed:
            self._hold_to_limits(seconds)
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
    code = os.waitstatus_to_exitcode(status)
    if code == -signal.SIGKILL:
        return f"{exit_reason(code)} (out of memory? It had grown to {peak_bytes / 1e6:,.0f} MB)"
    return exit_reason(code)
