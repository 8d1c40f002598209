"""`feedline inspect`: which samples a step had."""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, get_args

import click

from feedline.cli.documents import Document, documents_by_row, texts_of
from feedline.cli.options import PIPE_HELP, given, load_pipe, own_loader
from feedline.client.loader import Loader
from feedline.client.stats import BadSample, BatchInfo
from feedline.graph.contexts import OnError, Settings
from feedline.graph.node import ENDLESS
from feedline.pipes.pipe import Pipe
from feedline.state import checkpoint
from feedline.terminal import plain

_NATURAL = click.IntRange(0)
_ALL = "all"
_CHARS_SHOWN = 300
_Texts = dict[Document, dict[str, str]]


def _steps(_: click.Context, __: click.Parameter, text: str) -> range:
    found = re.fullmatch(r"([0-9]{1,40})(?:-([0-9]{1,40}))?", text)
    if not found or not (steps := range(int(found[1]), int(found[2] or found[1]) + 1)):
        raise click.BadParameter("give a step, as in 28, or the first and the last, as in 28-30.")
    return steps


def _rank(context: click.Context, parameter: click.Parameter, text: Any) -> Any:
    return text if text in (None, _ALL) else _NATURAL.convert(text, parameter, context)


@click.command(epilog=PIPE_HELP)
@click.argument("pipe")
@click.option(
    "--step",
    "steps",
    metavar="N[-M]",
    callback=_steps,
    required=True,
    help="As in info.step: from 0 in its epoch. 28-30 is three steps.",
)
@click.option(
    "--state",
    "state_file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A state_dict() as JSON, from before that step.",
)
@click.option("--rank", metavar="N|all", callback=_rank, help="By default the state's, or 0.")
@click.option("--world-size", type=click.IntRange(1), help="By default the state's, or 1.")
@click.option("--seed", type=int, help="By default the state's, or 0.")
@click.option("--epoch", type=_NATURAL, help="By default the state's, or 0.")
@click.option("--remix", is_flag=True, help="Load the state with remix=True.")
@click.option(
    "--on-error", type=click.Choice(get_args(OnError)), default="raise", help="As the run had it."
)
@click.option("--workers", type=_NATURAL, default=0, help="For a long way through a stream.")
@click.option("--text", "shows_text", is_flag=True, help="Read each sample again and show it.")
@click.option("--field", help="As --text, with this field in place of 'text'.")
@click.option(
    "--chars", type=_NATURAL, help="Of each text, or 0 for all. By default 300, and in JSON all."
)
@click.option("--json", "as_json", is_flag=True, help="A line of JSON for each step of each rank.")
def inspect(
    pipe: str,
    steps: range,
    state_file: Path | None,
    shows_text: bool,
    field: str | None,
    chars: int | None,
    as_json: bool,
    **options: Any,
) -> None:
    """List the samples of some steps, with their inputs, files and rows, and their text.

    For a Loader, its own settings take the place of the defaults.
    """
    saved = _read(state_file) if state_file else None
    state = checkpoint.opened(saved) if state_file else {}
    run = _Run(load_pipe(pipe), saved, state, *map(options.pop, ("epoch", "remix", "workers")))
    chosen = _settings_in(state) | given(**options)
    if chosen.get("rank") == _ALL:
        each_rank = [chosen | {"rank": rank} for rank in range(run.world_size(chosen) or 1)]
    else:
        each_rank = [chosen]
    found = [step for settings in each_rank for step in run.steps(steps, settings)]
    found.sort(key=lambda step: step.info.step)
    documents = (document for step in found for row in step.rows for document in row)
    texts = texts_of(documents, field) if shows_text or field else {}
    if chars is None:
        chars = 0 if as_json else _CHARS_SHOWN
    if chars:
        texts = {document: _cut(shown, chars) for document, shown in texts.items()}
    for number, step in enumerate(found):
        if as_json:
            # In ASCII, so that it holds no control codes either.
            click.echo(json.dumps(_as_data(step, texts)))
        else:
            click.echo("\n" * bool(number) + "\n".join(_lines(step, texts)))
    if (end := found[-1].info.step + 1 if found else steps.start) < steps.stop:
        raise click.ClickException(f"The epoch ends before step {end}. Steps count from 0.")


class _Step(NamedTuple):
    """One rank's batch."""

    info: BatchInfo
    settings: Settings
    rows: list[list[Document]]
    errors: list[BadSample]

    def is_filler(self, row: int) -> bool:
        return row >= len(self.rows) - self.info.padding


class _Run(NamedTuple):
    """What is the same for all ranks. `state` is the `saved` one, opened."""

    named: Pipe | Loader
    saved: Any
    state: dict[str, Any]
    epoch: int | None
    remix: bool
    workers: int

    def world_size(self, chosen: dict[str, Any]) -> int | None:
        """None if nothing names it."""
        own = self.named._world_size if isinstance(self.named, Loader) else None
        return chosen.get("world_size") or own

    def steps(self, wanted: range, chosen: dict[str, Any]) -> Iterator[_Step]:
        """Those of one rank, up to the end of the epoch."""
        with own_loader(self.named, workers=self.workers, max_errors=ENDLESS, **chosen) as loader:
            if self.saved:
                if not self.world_size(chosen):
                    _require_one_rank(self.state, loader._control().batch_size)
                loader.load_state_dict(self.saved, remix=self.remix)
            if self.epoch is not None:
                loader.set_epoch(self.epoch)
            batches = _from_step(loader, wanted.start)
            listed = len(loader.errors)
            for _ in zip(wanted, batches, strict=False):
                info = loader.info
                assert info
                errors, listed = loader.errors[listed:], len(loader.errors)
                yield _Step(info, loader._plan.settings, documents_by_row(info), errors)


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


def _cut(shown: dict[str, str], chars: int) -> dict[str, str]:
    text = shown.get("text", "")
    return {"text": f"{text[:chars]}... ({len(text):,} in all)"} if len(text) > chars else shown


def _as_data(step: _Step, texts: _Texts) -> dict[str, Any]:
    settings = step.settings
    rows = [[each.origin._asdict() | texts.get(each, {}) for each in row] for row in step.rows]
    return {
        "epoch": step.info.epoch,
        "step": step.info.step,
        "rank": settings.rank,
        "world_size": settings.world_size,
        "seed": settings.seed,
        "rows": [{"filler": step.is_filler(n), "samples": row} for n, row in enumerate(rows)],
        "errors": list(map(asdict, step.errors)),
    }


def _lines(step: _Step, texts: _Texts) -> Iterator[str]:
    settings = step.settings
    yield (
        f"Step {step.info.step} of epoch {step.info.epoch}, on rank {settings.rank} of "
        f"{settings.world_size}, with seed {settings.seed}"
    )
    table = [(("row", "input", "index", "file"), dict[str, str]())]
    for row, documents in enumerate(step.rows):
        label = f"{row} (filler)" if step.is_filler(row) else str(row)
        if not documents:
            table.append(((label, "-", "-", "(can't be traced)"), {}))
        for document in documents:
            name, path, index = document.origin
            cells = label, plain(name or "-"), str(index), plain(path or "-")
            table.append((cells, texts.get(document, {})))
    # Not folded to the terminal's width, so that a path can be copied or searched for.
    widths = [max(len(cells[column]) for cells, _ in table) for column in range(4)]
    for cells, shown in table:
        yield "  ".join(map(str.ljust, cells, widths)).rstrip()
        if "text" in shown:
            yield f"    | {plain(shown['text'])}"
        elif shown:
            yield f"    Can't be read: {plain(shown['error'])}"
    for bad in step.errors:
        where = f" ({bad.where})" if bad.where else ""
        yield plain(f"{bad.stage} failed on sample {bad.index}{where}: {bad.message}")
