"""A job with its code and data, as the frames from which another process rebuilds it."""

import io
import os
import pickle
import sys
from collections.abc import Sequence
from typing import NamedTuple

import msgpack

from feedline.protocol.codec import Codec
from feedline.protocol.errors import ServiceError
from feedline.protocol.messages import Frame
from feedline.workers import import_path, inheritance, own_modules, settings
from feedline.workers.import_hook import ImportHook
from feedline.workers.inheritance import Inheritance
from feedline.workers.job import Job
from feedline.workers.module_state import Receiver, Sender
from feedline.workers.pickling import Pickler
from feedline.workers.reach import Reach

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
    paths = import_path.folders(), import_path.modules_elsewhere(), os.getcwd()
    values = settings.current(shared.for_own_workers)
    process = pickle.dumps((*paths, values, shared.process_state(), sender.state))
    header = msgpack.packb((_PYTHON, process, modules, len(sender.buffers)))
    buffers = (buffer.raw() for buffer in sender.buffers + pickler.buffers)
    return Bundle([header, pickler.file.getvalue(), *buffers], Codec(classes))


def load(frames: Sequence[Frame]) -> tuple[Job, Codec]:
    """Take on the client's import path, folder and settings, and rebuild its job in place."""
    python, process, modules, *rest = msgpack.unpackb(frames[0])
    if python != _PYTHON:
        raise ServiceError(
            f"The client runs Python {python} and the workers {_PYTHON}. Use one version for both."
        )
    paths, elsewhere, folder, values, inherited, state = pickle.loads(process)
    first_of_job = 2 + rest[0]
    sent = own_modules.names_in(modules)
    import_path.adopt(paths, {name: at for name, at in elsewhere.items() if name not in sent})
    own_modules.install(modules)
    if os.path.isdir(folder):
        os.chdir(folder)
    inheritance.adopt(inherited)
    settings.apply(values)
    receiver = Receiver(state, frames[2:first_of_job])
    hook = ImportHook({*values, *receiver.modules}, lambda name: settings.apply_to(name, values))
    sys.meta_path.insert(0, hook)
    receiver.import_modules()
    unpickler = pickle.Unpickler(io.BytesIO(frames[1]), buffers=frames[first_of_job:])
    job, (classes, script_globals) = unpickler.load(), unpickler.load()
    # The trainer may have overruled what the job's modules set as they were imported.
    settings.apply(values)
    # Plain pickle, as in a queue, looks for the script's classes and functions there.
    vars(sys.modules["__main__"]).update(script_globals)
    receiver.catch_up()

    def after_import(name: str) -> None:
        settings.apply_to(name, values)
        if not hook.loading:  # a value may be of a class that a half-loaded module still lacks
            receiver.catch_up()

    hook.after = after_import
    return job, Codec(classes)
