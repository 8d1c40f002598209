"""The beginning and end of one of Feedline's own processes, as that process sees them."""

import contextlib
import gc
import importlib
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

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
