"""`feedline inspect`: which samples a step had."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, get_args

import click

from feedline.cli.options import PIPE_HELP, given, load_pipe, own_loader, plain
from feedline.client.loader import Loader
from feedline.client.stats import BatchInfo
from feedline.graph.contexts import OnError
from feedline.graph.node import ENDLESS
from feedline.state import checkpoint

_NATURAL = click.IntRange(0)


@click.command(epilog=PIPE_HELP)
@click.argument("pipe")
@click.option("--step", type=_NATURAL, required=True, help="As in info.step: from 0 in its epoch.")
@click.option(
    "--state",
    "state_file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A state_dict() as JSON, from before that step.",
)
@click.option("--rank", type=_NATURAL, help="By default the state's, or 0.")
@click.option("--world-size", type=click.IntRange(1), help="By default the state's, or 1.")
@click.option("--seed", type=int, help="By default the state's, or 0.")
@click.option("--epoch", type=_NATURAL, help="By default the state's, or 0.")
@click.option("--remix", is_flag=True, help="Load the state with remix=True.")
@click.option(
    "--on-error", type=click.Choice(get_args(OnError)), default="raise", help="As the run had it."
)
@click.option("--workers", type=_NATURAL, default=0, help="For a long way through a stream.")
def inspect(
    pipe: str,
    step: int,
    state_file: Path | None,
    epoch: int | None,
    remix: bool,
    workers: int,
    **options: Any,
) -> None:
    """List the samples of one rank's step, with their inputs, files and rows.

    For a Loader, its own settings take the place of the defaults.
    """
    saved = _read(state_file) if state_file else None
    state = checkpoint.opened(saved) if state_file else {}
    chosen = _settings_in(state) | given(**options)
    named = load_pipe(pipe)
    with own_loader(named, workers=workers, max_errors=ENDLESS, **chosen) as loader:
        settings = loader._plan.settings
        if saved:
            if "world_size" not in chosen and not (isinstance(named, Loader) and named._world_size):
                _require_one_rank(state, loader._control().batch_size)
            loader.load_state_dict(saved, remix=remix)
        if epoch is not None:
            loader.set_epoch(epoch)
        batches = _from_step(loader, step)
        earlier_errors = len(loader.errors)
        if not list(islice(batches, 1)):
            raise click.ClickException(f"The epoch ends before step {step}. Steps count from 0.")
        assert loader.info
        click.echo(
            f"Step {step} of epoch {loader.info.epoch}, on rank {settings.rank} of "
            f"{settings.world_size}, with seed {settings.seed}"
        )
        _print_table([("row", "input", "index", "file"), *_samples(loader.info)])
        for bad in loader.errors[earlier_errors:]:
            where = f" ({bad.where})" if bad.where else ""
            click.echo(plain(f"{bad.stage} failed on sample {bad.index}{where}: {bad.message}"))


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise click.ClickException(
            f"Can't read {plain(str(path))} as JSON: {error}. Write the loader's state_dict() to "
            "a file of its own with json.dump."
        ) from None


def _settings_in(state: dict[str, Any]) -> dict[str, Any]:
    """Only a sharded pipe's state says anything of the ranks."""
    found = {"seed": state["seed"]} if state else {}
    for name, number in re.findall(r"(rank|world size) (\d+)", state.get("layout", "")):
        found[name.replace(" ", "_")] = int(number)
    if shards := state.get("shards"):
        found |= {"rank": shards["rank"], "world_size": shards["world_size"]}
    return found


def _require_one_rank(state: dict[str, Any], batch_size: int) -> None:
    """Assuming one rank where there were several would list the wrong samples."""
    if state["samples"] > state["steps"] * batch_size:
        raise click.UsageError(
            f"This state doesn't name its world size, and its {state['steps']:,} steps took "
            f"{state['samples']:,} samples, {batch_size:,} a batch. Pass --world-size."
        )


def _from_step(loader: Loader, step: int) -> Iterator[Any]:
    if (done := loader.state_dict()["steps"]) > step:
        raise click.ClickException(
            f"This state goes on with step {done}, so it is past step {step}. Pass an earlier one, "
            "or in place of --state the run's --seed and --epoch."
        )
    plan, batches = loader._plan, iter(loader)
    if plan.settings.on_error != "raise" and plan.settings.world_size == 1 and not plan.batch:
        # A bad element takes no step here, and only making it shows that it is bad.
        for _ in islice(batches, step - done):
            pass
    else:
        loader.skip(step - done)
    return batches


def _samples(info: BatchInfo) -> Iterator[tuple[str, str, str, str]]:
    first_filler = len(info.index) - info.padding
    for row, origins in enumerate(info.origins):
        label = f"{row} (filler)" if row >= first_filler else str(row)
        if not origins:
            yield label, "-", "-", "(can't be traced)"
        for name, path, index in origins:
            yield label, plain(name or "-"), str(index), plain(path or "-")


def _print_table(lines: list[tuple[str, str, str, str]]) -> None:
    # Not folded to the terminal's width, so that a path can be copied or searched for.
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(map(str.ljust, line, widths)).rstrip())
