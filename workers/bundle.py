"""A job with its code and data, as frames for the wire and as a file for the job's process."""

import contextlib
import fcntl
import io
import mmap
import os
import pickle
import struct
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import cloudpickle
import msgpack
import numpy as np

from feedline.protocol import system
from feedline.protocol.codec import Codec
from feedline.protocol.errors import ServiceError
from feedline.protocol.messages import Frame
from feedline.protocol.slots import aligned
from feedline.workers import own_modules
from feedline.workers.job import Job

_PYTHON = "{}.{}".format(*sys.version_info)
_LENGTH = struct.Struct("<Q")
_WHOLE = b"whole"


class Bundle(NamedTuple):
    """A header, the pickled job and its arrays; and the codec for that job's samples."""

    frames: list[Frame]
    codec: Codec


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self, file: io.BytesIO, buffers: list[pickle.PickleBuffer], stack: contextlib.ExitStack
    ) -> None:
        super().__init__(file, 5, buffer_callback=buffers.append)
        self.copied_classes: list[type] = []
        self._seen_modules: set[types.ModuleType] = {sys.modules["__main__"]}
        self._by_value = stack

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.memmap) and (place := _place_in_file(value)):
            return _map_array, place
        if isinstance(value, io.TextIOWrapper) and value not in (sys.stdout, sys.stderr):
            # cloudpickle would give each worker a copy of the text, with a position of its own.
            raise TypeError(f"it holds the open file {getattr(value, 'name', '')!r}")
        is_tensor = "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)
        if is_tensor and not value.is_cpu:
            raise TypeError(f"it holds a tensor on {value.device}, which .cpu() would mend")
        if is_tensor and type(value) is sys.modules["torch"].Tensor:
            try:  # as an array its memory is shared among workers
                return sys.modules["torch"].from_numpy, (value.numpy(),)
            except (TypeError, RuntimeError):
                return NotImplemented
        if isinstance(value, type | types.FunctionType):
            self._copy_if_unreachable(sys.modules.get(value.__module__))
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            self.copied_classes.append(value)
        return reduced

    def _copy_if_unreachable(self, module: types.ModuleType | None) -> None:
        """A module that was loaded from a file off the import path must travel by value."""
        if module and module not in self._seen_modules:
            self._seen_modules.add(module)
            package = module.__name__.partition(".")[0]
            is_found = any(finder.find_spec(package, None) for finder in sys.meta_path)
            if not is_found and str(getattr(module, "__file__", "")).endswith(".py"):
                self._by_value.enter_context(_pickled_by_value(module))


@contextlib.contextmanager
def _pickled_by_value(module: types.ModuleType) -> Iterator[None]:
    if module.__name__ in cloudpickle.list_registry_pickle_by_value():
        yield
        return
    cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _place_in_file(array: "np.memmap[Any, Any]") -> tuple[Any, ...] | None:
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    is_file = isinstance(whole.base, mmap.mmap) and os.path.isfile(whole.filename or "")
    if not is_file or whole.mode == "c" or not array.size:
        return None
    offset = whole.offset + array.ctypes.data - whole.ctypes.data
    return os.fspath(whole.filename), array.shape, array.dtype, offset, array.strides


def _map_array(path: str, shape: Any, dtype: Any, offset: int, strides: Any) -> Any:
    return np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides)


def pack(job: object, modules: bytes = b"") -> Bundle:
    """`modules` is an archive of source. Raises whatever pickling the job raises."""
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    with contextlib.ExitStack() as stack:
        pickler = _Pickler(file, buffers, stack)
        pickler.dump(job)
    # Samples of a class that travels by value must come back as the class itself, not as a copy.
    classes = list(pickler.copied_classes)
    pickler.dump(classes)
    paths = [os.fsencode(path or os.getcwd()) for path in sys.path]
    header = msgpack.packb((_PYTHON, paths, os.getcwdb(), modules))
    return Bundle([header, file.getbuffer(), *(b.raw() for b in buffers)], Codec(classes))


def locked_file() -> io.FileIO:
    """A file in memory, for which `load` waits until `store` has filled it."""
    file = io.FileIO(system.anonymous_file("feedline-job"), "r+")
    fcntl.lockf(file, fcntl.LOCK_EX)
    return file


def store(frames: Sequence[Frame], locked: io.FileIO) -> None:
    with open(locked.fileno(), "wb", closefd=False) as file:
        file.seek(len(_WHOLE))
        for frame in frames:
            file.write(_LENGTH.pack(memoryview(frame).nbytes))
            file.seek(aligned(file.tell()))
            file.write(frame)
        file.truncate()
    os.pwrite(locked.fileno(), _WHOLE, 0)
    fcntl.lockf(locked, fcntl.LOCK_UN)


def load(descriptor: int) -> tuple[Job, Codec]:
    """Take on the client's import path and folder, and rebuild its job over the file's memory."""
    fcntl.lockf(descriptor, fcntl.LOCK_SH)
    if os.pread(descriptor, len(_WHOLE), 0) != _WHOLE:
        sys.exit()  # the parent died while it wrote, which is no fault of the job's
    memory = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
    frames, end = [], len(_WHOLE)
    while end < len(memory):
        start = aligned(end + _LENGTH.size)
        end = start + _LENGTH.unpack_from(memory, end)[0]
        frames.append(memory[start:end])
    python, paths, folder, modules = msgpack.unpackb(frames[0])
    if python != _PYTHON:
        raise ServiceError(
            f"The client runs Python {python} and the workers {_PYTHON}. Use one version for both."
        )
    sys.path[:] = dict.fromkeys([*map(os.fsdecode, paths), *sys.path])
    own_modules.install(modules)
    if os.path.isdir(folder):
        os.chdir(folder)
    unpickler = pickle.Unpickler(io.BytesIO(frames[1]), buffers=frames[2:])
    return unpickler.load(), Codec(unpickler.load())
