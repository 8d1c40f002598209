"""A process that has imported large libraries and nothing of the user's, and forks job processes.

Each request is a line of JSON, on a connection of its own that the trainer sends it. The template
says `READY` after the imports, and the trainer once it adopts orphans. The fork then gives its
process id, and the trainer says `READY` again. Either side refuses by hanging up.
"""

import contextlib
import fcntl
import importlib
import json
import os
import resource
import socket
import sys
import time
import types
from collections.abc import Iterator, Sequence
from typing import Any

from feedline.workers import lifetime
from feedline.workers.own_code import globals_of, is_own

# What Linux passes in one message.
MOST_DESCRIPTORS = 253
READY = b"+"
_RESERVED_DESCRIPTORS = 256
_ADOPTION_CHECK_SECONDS = 0.0005


def serve(descriptor: int, trainer: int) -> None:
    """Until the trainer hangs up, or an import fails."""
    call = None
    with contextlib.suppress(ConnectionError):
        call = _serve_until_forked(descriptor, trainer)
    if call:
        lifetime.run_child(trainer, *call)


def _serve_until_forked(descriptor: int, trainer: int) -> Any:
    """In a fork that has become a job process, it returns what that is to call."""
    requests = socket.socket(fileno=descriptor)
    requests.setblocking(True)  # whatever `socket.setdefaulttimeout` was given
    own_files: dict[str, object] = {}
    while received := socket.recv_fds(requests, 1, MOST_DESCRIPTORS)[1]:
        with socket.socket(fileno=received[0]) as connection:
            connection.setblocking(True)
            with connection.makefile("rb") as lines:
                if not (line := lines.readline()).endswith(b"\n"):
                    break
            modules, numbers, call = json.loads(line)
            if any(_version(file) != version for file, version in own_files.items()):
                break
            for number in (1, 2):
                os.dup2(received[1 + numbers.index(number)], number)
            if not _import(modules):
                break
            # A library may import a module of the user's, such as one that is installed editable.
            own_files = {file: _version(file) for file in _own_files()} | own_files
            ours = {0, 1, 2, descriptor, *received}
            if not any(map(_is_open, set(numbers) - ours)):
                connection.sendall(READY)
                if connection.recv(1) and _fork_orphan():
                    requests.close()
                    places = dict(zip(numbers, received[1:], strict=True))
                    return call if _become_job(connection, trainer, places) else None
        for each in received[1:]:
            os.close(each)
        # Whoever reads the trainer's present output may wait for all its writers to close it.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
            os.dup2(nowhere.fileno(), 2)
    return None


def _import(modules: Sequence[str]) -> bool:
    try:
        with _low_descriptors_taken(), lifetime.seldom_collecting():
            for name in modules:
                importlib.import_module(name)
    except Exception:  # it may need what the user's code does first, or else the job will say so
        return False
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
    return True


@contextlib.contextmanager
def _low_descriptors_taken() -> Iterator[None]:
    """A file that a library keeps open mustn't get a number that a job is likely to inherit."""
    count = min(_RESERVED_DESCRIPTORS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.callback(os.close, os.dup(0))
        yield


def _own_files() -> Iterator[str]:
    for module in list(sys.modules.values()):
        is_users = issubclass(type(module), types.ModuleType) and is_own(module)
        if is_users and isinstance(file := globals_of(module).get("__file__"), str):
            yield file


def _version(file: str) -> object:
    with contextlib.suppress(OSError):
        status = os.stat(file)
        return status.st_ino, status.st_size, status.st_ctime_ns
    return None


def _is_open(descriptor: int) -> bool:
    with contextlib.suppress(OSError):
        return bool(os.fstat(descriptor))
    return False


def _fork_orphan() -> bool:
    """True in a grandchild whose parent has ended, and False here."""
    if child := os.fork():
        with contextlib.suppress(ChildProcessError):  # SIGCHLD is ignored
            os.waitpid(child, 0)
        return False
    parent = os.getpid()
    try:
        if os.fork():
            os._exit(0)
    except OSError:
        os._exit(1)
    while os.getppid() == parent:
        time.sleep(_ADOPTION_CHECK_SECONDS)
    os.setsid()
    return True


def _become_job(connection: socket.socket, trainer: int, places: dict[int, int]) -> bool:
    """`places` has the descriptors that were received, by their numbers in the trainer."""
    with connection:
        if os.getppid() != trainer:
            return False
        connection.sendall(b"%d" % os.getpid())
        if not connection.recv(1):
            return False
    free = max(*places, *places.values()) + 1
    moved = {number: fcntl.fcntl(each, fcntl.F_DUPFD, free) for number, each in places.items()}
    for each in places.values():
        os.close(each)
    for number, each in moved.items():
        os.dup2(each, number)
        os.close(each)
    importlib.invalidate_caches()
    # Or else what the user's modules draw as they are imported would be the same in every job.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    return True
