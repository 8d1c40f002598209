"""Running a contender where no earlier one has left threads, caches or a warm allocator."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def in_fresh_process(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `function` in a new process, and return only when that process has ended."""
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    # The server has only imported what any trainer would. That saves seconds for each call.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torchvision"])
    with ProcessPoolExecutor(max_workers=1, mp_context=context) as executor:
        return executor.submit(function, *args, **kwargs).result()


def in_bare_process(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """The same, in a process that hasn't imported torch."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *args, **kwargs).result()


@contextlib.contextmanager
def feedline_command(*arguments: Any, is_remote: bool = False) -> Iterator[Any]:
    """Runs the command `feedline` while the context is open, and gives its output."""
    command = sys.executable, "-m", "feedline.cli", *map(str, arguments)
    # As on another machine, where the trainer's shared memory is out of reach.
    environment = os.environ | {"FEEDLINE_SHARED_MEMORY": "0" if is_remote else "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        try:
            yield process.stdout
        finally:
            process.terminate()
