"""The trainer's side of the template: keeping one that is current, and having it fork a job.

The trainer adopts each such fork, which from then on is its child like a fresh interpreter.
"""

import atexit
import contextlib
import ctypes
import json
import os
import socket
import sys
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from feedline.workers import import_path, template
from feedline.workers.libraries import packages_of
from feedline.workers.processes import Child, Fork, Process, child_environment
from feedline.workers.template import MOST_DESCRIPTORS, READY

_SWITCH = "FEEDLINE_KEEP_IMPORTS"
_PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 36, 37
_TICK_SECONDS = 0.25
_MOST_TICKS = 240
_THREAD = Path("/proc/thread-self")
# The lines of a thread's status that a child would have too.
_INHERITED = ("Umask", "Uid", "Gid", "Groups", "Mems_allowed", "Cap", "Seccomp", "SigBlk", "SigIgn")


def _surroundings() -> list[object]:
    """What a process gets from the thread that starts it, and a library may read at its import."""
    found: list[object] = [sys.executable, child_environment(), import_path.folders()]
    found += os.getcwd(), os.stat(".").st_ino, os.getpriority(os.PRIO_PROCESS, 0)
    found += sorted(os.sched_getaffinity(0)), os.sched_getscheduler(0)
    for name in ("status", "limits", "cgroup"):
        with contextlib.suppress(OSError):  # a sandbox may lack it
            lines = os.fsdecode((_THREAD / name).read_bytes()).splitlines()
            found += (line for line in lines if name != "status" or line.startswith(_INHERITED))
    with contextlib.suppress(OSError):
        found += map(os.readlink, sorted((_THREAD / "ns").iterdir()))
    return found


@contextlib.contextmanager
def _adopting_orphans() -> Iterator[None]:
    prctl, before = ctypes.CDLL(None).prctl, ctypes.c_int()
    prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(before), 0, 0, 0)
    try:
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(before.value), 0, 0, 0)


class _Template(Child):
    """The trainer's handle on a template."""

    def __init__(self, surroundings: list[object]) -> None:
        self.surroundings = surroundings
        self.packages: set[str] = set()
        # Its forks show this name too.
        super().__init__("job process", template.serve)

    def _start(self) -> Process:
        self.requests, theirs = socket.socketpair()
        with theirs:
            return self._spawn((theirs.fileno(), os.getpid()), [theirs.fileno()])

    def fork(self, modules: Sequence[str], numbers: Sequence[int], call: object) -> Fork:
        """Raises OSError if it can't."""
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                sent = socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [theirs.fileno(), *numbers])
                self.requests.sendmsg([READY], [sent], socket.MSG_NOSIGNAL)
            ours.settimeout(_TICK_SECONDS * _MOST_TICKS)
            request = json.dumps([modules, numbers, call], default=str)
            ours.sendall(f"{request}\n".encode(), socket.MSG_NOSIGNAL)
            self._answer(ours)
            self.packages |= packages_of(modules)
            with _adopting_orphans():
                ours.sendall(READY, socket.MSG_NOSIGNAL)
                pid = int(self._answer(ours))
            ours.sendall(READY, socket.MSG_NOSIGNAL)
        return Fork(pid)

    def _answer(self, connection: socket.socket) -> bytes:
        connection.settimeout(_TICK_SECONDS)
        for _ in range(_MOST_TICKS):
            with contextlib.suppress(TimeoutError):
                if answer := connection.recv(64):
                    return answer
                break
            if not self.is_running or self._stays_stopped():
                break
        raise ConnectionError("The template gave no answer.")

    def stop(self) -> None:
        self.requests.close()
        super().stop()


class _Keeper:
    """Holds this process's one template."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.template: _Template | None = None
        # The imports with which a new template has failed. Each try may cost seconds.
        self.failed: set[tuple[str, ...]] = set()

    def fork(self, modules: Sequence[str], numbers: Sequence[int], call: object) -> Fork | None:
        surroundings = _surroundings()
        kept, packages = self.template, packages_of(modules)
        if kept and (kept.surroundings != surroundings or kept.packages.isdisjoint(packages)):
            self.stop()
        while tuple(modules) not in self.failed:
            is_new = not self.template
            try:
                self.template = self.template or _Template(surroundings)
                return self.template.fork(modules, numbers, call)
            except OSError:  # a kept one may be outdated, or have died
                self.stop()
                if is_new:
                    self.failed.add(tuple(modules))
            except BaseException:
                self.stop()
                raise
        return None

    def stop(self) -> None:
        kept, self.template = self.template, None
        if kept:
            kept.stop()

    def forget(self) -> None:
        """In a fork of the trainer, which must leave its parent's template alone."""
        if self.template:
            self.template.requests.close()
            _of_ancestors.append(self.template)
        self.lock, self.template = threading.RLock(), None


_keeper = _Keeper()
# Collecting one would warn that its process is still running.
_of_ancestors: list[_Template] = []
os.register_at_fork(after_in_child=_keeper.forget)
stop = atexit.register(_keeper.stop)


def has_template() -> bool:
    return _keeper.template is not None


def fork(
    modules: Sequence[str],
    function: Callable[..., None],
    arguments: Sequence[Any],
    descriptors: Sequence[int],
) -> Fork | None:
    """A child that has imported the `modules` and calls the function, or None to start afresh."""
    numbers = sorted({1, 2, *descriptors})
    is_possible = sys.platform == "linux" and len(numbers) < MOST_DESCRIPTORS and numbers[0] > 0
    if not modules or not is_possible or os.environ.get(_SWITCH) == "0":
        return None
    call = function.__module__, function.__name__, arguments
    with _keeper.lock, contextlib.suppress(OSError):
        # If a stream has been closed, its number may be that of any file.
        if os.get_inheritable(1) and os.get_inheritable(2):
            return _keeper.fork(modules, numbers, call)
    return None
