"""A job with its code and data, as the frames from which another process rebuilds it.

A job process is handed the frames in a file in memory, or else through a socket.
"""

import fcntl
import io
import mmap
import os
import pickle
import resource
import socket
import stat
import struct
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

import msgpack

from feedline.protocol import system
from feedline.protocol.codec import Codec
from feedline.protocol.errors import ServiceError
from feedline.protocol.messages import Frame
from feedline.workers import import_path, inheritance, libraries
from feedline.workers.inheritance import Inheritance
from feedline.workers.job import Job
from feedline.workers.module_state import Receiver, Sender, apply_settings, current_settings
from feedline.workers.pickling import Pickler
from feedline.workers.reach import Reach


class _ImportHook:
    """Calls `after` with the name of each of the `modules` that is imported from now on."""

    def __init__(self, modules: Collection[str], after: Callable[[str], None]) -> None:
        self._modules = modules
        self.after = after
        self.loading: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # OpenCV imports a second module under its own name while the first is still loading.
        if name not in self._modules or name in self.loading:
            return None
        others = [finder for finder in sys.meta_path if finder is not self]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            loader: Any = _Loader(spec, self)
            spec.loader = loader
        return spec


class _Loader:
    """Stands in for a module's own loader until that has run."""

    def __init__(self, spec: ModuleSpec, hook: _ImportHook) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._hook = hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._hook.loading.add(self._spec.name)
        try:
            self._loader.exec_module(module)
        finally:
            self._hook.loading.discard(self._spec.name)
        self._hook.after(self._spec.name)


_PYTHON = "{}.{}".format(*sys.version_info)


class Bundle(NamedTuple):
    """A header, the pickled job and its arrays; and the codec for that job's samples."""

    frames: list[Frame]
    codec: Codec


def pack(
    job: object,
    modules: bytes = b"",
    shared: Inheritance | None = None,
    parts: Sequence[object] = (),
    on_one_machine: bool = False,
) -> Bundle:
    """`modules` is an archive of source, and `parts` hold the job's code and data.

    Raises whatever pickling the job raises.
    """
    shared = shared or Inheritance(for_own_workers=False)
    sender = Sender(Reach(parts), shared)
    with Pickler(shared, sender.known) as pickler:
        pickler.dump(job)
        # Samples of a class that travels by value must come back as the class itself, not a copy.
        # Sorted, so that all clients of a shared job number them alike.
        classes = sorted(pickler.copied_classes, key=lambda kind: kind.__qualname__)
        classes = list(dict.fromkeys(classes + sender.copied_classes))
        pickler.dump((classes, dict(pickler.script_globals)))
    paths = import_path.folders(), (elsewhere := import_path.modules_elsewhere()), os.getcwd()
    if shared.for_own_workers and not modules:
        costly = libraries.costly_imports([*pickler.named_modules, *sender.imports])
        # A template searches only the path.
        if elsewhere.keys().isdisjoint(libraries.packages_of(costly)):
            shared.costly_imports = costly
    values = current_settings(shared.for_own_workers)
    state = sender.assignments, sender.imports
    process = pickle.dumps((*paths, values, shared.process_state(), state, on_one_machine))
    header = msgpack.packb((_PYTHON, process, modules, len(sender.buffers)))
    buffers = (buffer.raw() for buffer in sender.buffers + pickler.buffers)
    return Bundle([header, pickler.file.getvalue(), *buffers], Codec(classes))


def load(frames: Sequence[Frame]) -> tuple[Job, Codec]:
    """Take on the client's import path, folder and settings, and rebuild its job in place."""
    python, process, modules, buffers_of_state = msgpack.unpackb(frames[0])
    if python != _PYTHON:
        raise ServiceError(
            f"The client runs Python {python} and the workers {_PYTHON}. Use one version for both."
        )
    paths, elsewhere, folder, values, inherited, state, on_one_machine = pickle.loads(process)
    assignments, imports = state
    first_of_job = 2 + buffers_of_state
    sent = import_path.names_in(modules)
    import_path.adopt(paths, {name: at for name, at in elsewhere.items() if name not in sent})
    import_path.install(modules)
    if os.path.isdir(folder):
        os.chdir(folder)
    inheritance.adopt(inherited)
    apply_settings(values, sys.modules)
    receiver = Receiver(assignments, imports, frames[2:first_of_job])
    hook = _ImportHook({*values, *receiver.modules}, lambda name: apply_settings(values, [name]))
    sys.meta_path.insert(0, hook)
    receiver.import_modules()
    unpickler = pickle.Unpickler(io.BytesIO(frames[1]), buffers=frames[first_of_job:])
    job, (classes, script_globals) = unpickler.load(), unpickler.load()
    # The trainer may have overruled what the job's modules set as they were imported.
    apply_settings(values, sys.modules)
    # Plain pickle, as in a queue, looks for the script's classes and functions there.
    vars(sys.modules["__main__"]).update(script_globals)
    receiver.assign_in(receiver.modules)

    def after_import(name: str) -> None:
        apply_settings(values, [name])
        if not hook.loading:  # a value may be of a class that a half-loaded module still lacks
            receiver.assign_in(receiver.modules)

    hook.after = after_import
    return job, Codec(classes, on_one_machine=on_one_machine)


_LENGTH = struct.Struct("<Q")
_WHOLE = b"whole"
# Arrays are used where they lie.
_ALIGNMENT = 64


def _next_start(end: int) -> int:
    """Where a frame begins if the one before ends at `end`. Its length lies between them."""
    start = end + _LENGTH.size
    return start + -start % _ALIGNMENT


def _pieces(frames: Sequence[Frame]) -> Iterator[Frame]:
    """The contents of a bundle's file, after the mark that says that the file is complete."""
    end = len(_WHOLE)
    for frame in frames:
        size, start = memoryview(frame).nbytes, _next_start(end)
        yield _LENGTH.pack(size).ljust(start - end, b"\0")
        yield frame
        end = start + size


def _size(frames: Sequence[Frame]) -> int:
    return len(_WHOLE) + sum(memoryview(piece).nbytes for piece in _pieces(frames))


def fits_in_file(frames: Sequence[Frame]) -> bool:
    """`ulimit -f` holds for files in memory too."""
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    return limit == resource.RLIM_INFINITY or _size(frames) <= limit


def locked_file() -> io.FileIO:
    """A file in memory, for which `read` waits until `store` has filled it."""
    file = io.FileIO(system.anonymous_file("feedline-job"), "r+")
    fcntl.lockf(file, fcntl.LOCK_EX)
    return file


def store(frames: Sequence[Frame], locked: io.FileIO) -> None:
    with open(locked.fileno(), "wb", closefd=False) as file:
        file.seek(len(_WHOLE))
        file.writelines(_pieces(frames))
    os.pwrite(locked.fileno(), _WHOLE, 0)
    fcntl.lockf(locked, fcntl.LOCK_UN)


def send(frames: Sequence[Frame], connection: socket.socket) -> None:
    """In place of `store`. The connection's timeout holds for each pause, not for the whole."""
    with connection.makefile("wb") as file:
        file.write(_LENGTH.pack(_size(frames)) + _WHOLE)
        file.writelines(_pieces(frames))


def _contents(descriptor: int) -> memoryview | None:
    if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
        with open(descriptor, "rb") as file:
            if len(length := file.read(_LENGTH.size)) < _LENGTH.size:
                return None
            memory = memoryview(mmap.mmap(-1, _LENGTH.unpack(length)[0], mmap.MAP_PRIVATE))
            return memory if file.readinto(memory) == len(memory) else None
    fcntl.lockf(descriptor, fcntl.LOCK_SH)
    if os.pread(descriptor, len(_WHOLE), 0) != _WHOLE:
        return None
    return memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))


def read(descriptor: int) -> list[Frame] | None:
    """The frames that `store` or `send` wrote, unless they were cut short."""
    if (memory := _contents(descriptor)) is None:
        return None
    frames, end = [], len(_WHOLE)
    while end < len(memory):
        start = _next_start(end)
        end = start + _LENGTH.unpack_from(memory, end)[0]
        frames.append(memory[start:end])
    return frames
