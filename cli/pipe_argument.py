"""The argument that names a user's pipe: `module:name` or `file.py:name`."""

import importlib
import os
import sys
from operator import attrgetter
from pathlib import Path

from feedline.errors import ArgumentError
from feedline.pipes.pipe import Pipe


def load_pipe(reference: str) -> Pipe:
    """The pipe of that name, or what the function of that name returns."""
    module_name, _, name = reference.rpartition(":")
    if not module_name or not name:
        raise ArgumentError(f"Name a pipe as module:name or file.py:name, not as {reference!r}.")
    folder = os.getcwd()
    if module_name.endswith(".py"):
        folder, module_name = str(Path(module_name).absolute().parent), Path(module_name).stem
    sys.path.insert(0, folder)
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ArgumentError(f"Can't import {module_name} from {folder}: {error}.") from None
    try:
        found = attrgetter(name)(module)
    except AttributeError:
        pipes = [key for key, value in vars(module).items() if isinstance(value, Pipe)]
        raise ArgumentError(f"{module_name} has no {name!r}. Its pipes are {pipes}.") from None
    pipe = found() if callable(found) and not isinstance(found, Pipe) else found
    if not isinstance(pipe, Pipe):
        raise ArgumentError(
            f"{reference} is a {type(pipe).__name__}, not a pipe. Wrap it in feedline.source(...)."
        )
    return pipe
