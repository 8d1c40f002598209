"""`feedline keygen`: the key that a service over TCP needs."""

import click

from feedline.protocol.keys import write_key


@click.command()
@click.argument("file", type=click.Path(dir_okay=False))
def keygen(file: str) -> None:
    """Write a new key to FILE, which only you can read."""
    write_key(file)
    click.echo(f"Wrote {click.format_filename(file)}. Whoever has it can run code on the workers.")
