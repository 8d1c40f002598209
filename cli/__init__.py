"""The `feedline` command."""

import logging
import signal
import sys
from typing import Any

import click

from feedline.cli.bench import bench, explain
from feedline.cli.count import count
from feedline.cli.demo import demo
from feedline.cli.inspect import inspect
from feedline.cli.list_entries import list_entries
from feedline.cli.preview import preview
from feedline.cli.save import save
from feedline.cli.service import keygen, scale, serve, worker
from feedline.cli.status import status, top
from feedline.errors import FeedlineError
from feedline.protocol.errors import scrub, scrubbed


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except FeedlineError as error:
            raise click.ClickException(str(error)) from error
        except Exception as error:  # as from the module that makes the pipe
            scrub(error)
            raise


class _Scrubbing(logging.Formatter):
    """HTTP clients log the URL of each request."""

    def format(self, record: logging.LogRecord) -> str:
        return scrubbed(super().format(record))


_PIPE_COMMANDS = [bench, count, explain, inspect, preview, save]
_SERVICE_COMMANDS = [keygen, scale, serve, status, top, worker]


@click.group(cls=_Commands, commands=[demo, list_entries, *_PIPE_COMMANDS, *_SERVICE_COMMANDS])
@click.version_option(package_name="feedline")
def main() -> None:
    """Load training data in worker processes."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Scrubbing("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    # An exit by exception stops child processes and removes sockets on its way out.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
