"""Options that several commands share."""

import functools
from collections.abc import Callable
from typing import Any

import click

from feedline.protocol import addresses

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
