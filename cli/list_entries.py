"""`feedline list`: what the registries hold."""

import inspect
import json
from typing import Any

import click

from feedline import arguments, registry
from feedline.errors import FeedlineError

_REGISTRIES = registry.datasets, registry.batchify, registry.iterators


@click.command("list")
@click.argument("kind", type=click.Choice([table.kind for table in _REGISTRIES]), required=False)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")
def list_entries(kind: str | None, as_json: bool) -> None:
    """Show the registered data sets, batchify functions and iterators."""
    report = {
        table.kind: {name: _describe(table, name) for name in table.names()}
        for table in _REGISTRIES
        if kind in (None, table.kind)
    }
    if as_json:
        click.echo(json.dumps(report, indent=2))
        return
    for heading, entries in report.items():
        click.secho(heading, bold=True)
        for name, entry in entries.items():
            click.echo(f"  {name}({', '.join(entry['arguments'])})")
            if text := entry.get("error") or entry["description"]:
                click.echo(f"      {text}")


def _describe(table: registry.Registry, name: str) -> dict[str, Any]:
    try:
        factory = table.find(name)
    except FeedlineError as error:  # one broken package must not hide the others
        return {"arguments": [], "description": "", "error": str(error)}
    parameters = arguments.named_parameters(factory).values()
    summary = (inspect.getdoc(factory) or "").partition("\n\n")[0]
    shown = [str(parameter.replace(annotation=parameter.empty)) for parameter in parameters]
    return {"arguments": shown, "description": " ".join(summary.split())}
