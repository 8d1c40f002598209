"""Options that several commands share."""

import click

from feedline.protocol import addresses

connect = click.option(
    "--connect",
    "endpoint",
    metavar="ADDRESS",
    default=addresses.LOCAL,
    envvar="FEEDLINE_ADDRESS",
    show_default=True,
    show_envvar=True,
    callback=lambda context, option, address: addresses.resolve(address),
    help="The address that `feedline serve` printed.",
)
