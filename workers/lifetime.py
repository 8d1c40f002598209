"""The beginning and end of one of Feedline's own processes, as that process sees them."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import popen_fork, util
from multiprocessing.process import BaseProcess
from types import SimpleNamespace
from typing import Any, NoReturn

from feedline.protocol.errors import scrubbed

ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "NUMEXPR_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    "RAYON_NUM_THREADS": "1",
}

# A process that stays stopped for this long is replaced.
STOPPED_SECONDS = 5
# The signal that interrupts a supervisor's or worker's wait. This one is ignored by default, so it
# is harmless to a process that hasn't set its handler yet.
WAKE = signal.SIGURG
_PARENT_CHECK_SECONDS = 0.25
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def heed_signals() -> None:
    """Let SIGINT and SIGTERM end this process again."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)


def exit_reason(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


@contextlib.contextmanager
def seldom_collecting() -> Iterator[None]:
    """For imports and unpickling, which the collector slows by a tenth and which free little."""
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    yield
    gc.freeze()
    if gc.get_threshold()[0] == _OBJECTS_BETWEEN_COLLECTIONS:  # or else a user's module has chosen
        gc.set_threshold(*usual)


def run_child(parent: int, module: str, function: str, arguments: Sequence[Any]) -> None:
    def work() -> None:
        with seldom_collecting():
            imported = importlib.import_module(module)
        getattr(imported, function)(*arguments)

    run_tied(parent, work)


def run_tied(parent: int, work: Callable[[], None]) -> None:
    # A timer checks that the parent lives. PR_SET_PDEATHSIG would fire as soon as the *thread* that
    # started this process ends.
    def check_parent(*_: object) -> None:
        if os.getppid() != parent:
            signal.setitimer(signal.ITIMER_REAL, 0)
            sys.exit()

    signal.signal(signal.SIGALRM, check_parent)
    signal.siginterrupt(signal.SIGALRM, False)
    signal.setitimer(signal.ITIMER_REAL, _PARENT_CHECK_SECONDS, _PARENT_CHECK_SECONDS)
    with contextlib.suppress(SystemExit):
        work()
    os.killpg(0, signal.SIGKILL)


def fork(run: Callable[[int], int]) -> popen_fork.Popen:
    """A child that exits with the status `run(sentinel)`, the last being its parent's.

    Unlike `Process.start`, this works in a daemon too, and leaves the waiting to the caller.
    """

    def bootstrap(parent_sentinel: int) -> int:
        try:
            return run(parent_sentinel)
        except BaseException:
            _die()

    process: Any = SimpleNamespace(_bootstrap=bootstrap)
    try:
        return popen_fork.Popen(process)
    except OSError as error:
        _close_pipes_of_launch(error)
        raise


def _close_pipes_of_launch(error: OSError) -> None:
    """multiprocessing opens two pipes before it forks, and forgets them if the system refuses."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals is vars(popen_fork) and frame.f_code.co_name == "_launch":
            for name in {"parent_r", "parent_w", "child_r", "child_w"} & set(frame.f_locals):
                os.close(frame.f_locals[name])


def _die() -> NoReturn:
    print(scrubbed(traceback.format_exc()), end="", file=sys.stderr, flush=True)
    os._exit(1)


def may_have_cleanup() -> bool:
    """Whether killing this process could strand a lock, a queue's items or a finalizer."""
    return bool(
        "multiprocessing.synchronize" in sys.modules
        or "multiprocessing.managers" in sys.modules
        or util._finalizer_registry  # type: ignore[attr-defined]
    )


class WorkerProcess(BaseProcess):
    """A worker's `current_process()`. Unlike torch's it is no daemon, so it may have children."""

    _start_method = None

    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__(daemon=False)
        self._work = work

    def enter(self, sentinel: int) -> int:
        """In the fork: do the work between multiprocessing's hooks, and return the exit status."""
        return self._bootstrap(sentinel)  # type: ignore[attr-defined, no-any-return]

    def run(self) -> None:
        try:
            self._work()
        except BaseException:
            _die()  # at once, since a thread that never ends would keep it from being replaced
        if not may_have_cleanup():
            os._exit(0)
        # Python 3.11 would wait for a ProcessPoolExecutor's processes before telling them to end.
        if multiprocessing.active_children():
            threading._shutdown()  # type: ignore[attr-defined]
