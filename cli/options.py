"""What commands share: options, and loading the user's pipe or loader."""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from feedline.client.loader import Loader
from feedline.errors import ArgumentError
from feedline.pipes.pipe import Pipe
from feedline.protocol import addresses, messages

PIPE_HELP = "PIPE is module:name or file.py:name, of a pipe, a Loader or a function giving either."
PROCESSES = click.IntRange(0, messages.MOST_PROCESSES)

key = click.option(
    "--key",
    metavar="FILE",
    envvar="FEEDLINE_KEY",
    show_envvar=True,
    help="For TCP: the file that `feedline keygen` made.",
)


def connect(command: Callable[..., None]) -> Callable[..., None]:
    """Add --connect and --key, and pass them to the command as `endpoint`."""

    @click.option(
        "--connect",
        metavar="ADDRESS",
        default=addresses.LOCAL,
        envvar="FEEDLINE_ADDRESS",
        show_default=True,
        show_envvar=True,
        help="The address that `feedline serve` printed.",
    )
    @key
    @functools.wraps(command)
    def connected(connect: str, key: str | None, **options: Any) -> None:
        command(endpoint=addresses.resolve(connect, key), **options)

    return connected


def load_named(reference: str, what: str = "pipe") -> Any:
    module_name, _, name = reference.rpartition(":")
    if not module_name or not name:
        raise ArgumentError(f"Name a {what} as module:name or file.py:name, not as {reference!r}.")
    folder = os.getcwd()
    if module_name.endswith(".py"):
        folder, module_name = str(Path(module_name).absolute().parent), Path(module_name).stem
    sys.path.insert(0, folder)
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ArgumentError(f"Can't import {module_name} from {folder}: {error}.") from None
    try:
        return attrgetter(name)(module)
    except AttributeError:
        pipes = [key for key, value in vars(module).items() if isinstance(value, Pipe | Loader)]
        raise ArgumentError(f"{module_name} has no {name!r}. Its pipes are {pipes}.") from None


def load_pipe(reference: str) -> Pipe | Loader:
    """The pipe or loader of that name, or what the function of that name returns."""
    found = load_named(reference)
    pipe = found() if callable(found) and not isinstance(found, Pipe) else found
    if not isinstance(pipe, Pipe | Loader):
        raise ArgumentError(
            f"{reference} is a {type(pipe).__name__}, not a pipe or a feedline.Loader. "
            "Wrap a data set in feedline.source(...)."
        )
    return pipe


def own_loader(named: Pipe | Loader, instead: Pipe | None = None, /, **changes: Any) -> Loader:
    """A loader for a command to run, at the start of the epoch that a named loader is in.

    It takes over the settings that decide the batches and how they are made. It never joins the
    named loader's service, and gives plain NumPy batches. It reads `instead`, if that is given.
    """
    if isinstance(named, Pipe):
        settings: dict[str, Any] = {"rank": 0, "world_size": 1}
        return Loader(instead or named, **(settings | changes))
    settings = {
        "seed": named._seed,
        "rank": named._rank or 0,
        "world_size": named._world_size or (None if named._rank else 1),
        "on_error": named._on_error,
        "max_errors": named._max_errors,
        "timeout": named._timeout,
        "prefetch": named._prefetch,
        "modules": named._placement.modules,
        "start_method": "fork" if named._placement.forks else None,
    }
    loader = Loader(instead or Pipe(named._node), **(settings | changes))
    loader._disk, loader._short_step = named._disk, named._short_step
    loader.set_epoch(named._cursor.epoch if named._chosen is None else named._chosen)
    return loader


def given(**options: Any) -> dict[str, Any]:
    """Those that are on the command line, and so go before a named loader's settings."""
    source = click.get_current_context().get_parameter_source
    return {name: v for name, v in options.items() if source(name) is not ParameterSource.DEFAULT}
