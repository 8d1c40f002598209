"""`feedline bench` and `feedline explain`: how a user's pipe runs, how fast, and what slows it."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import IO, Any, NamedTuple

import click
from rich.console import Console
from rich.progress import Progress

from feedline.cli.options import PIPE_HELP, PROCESSES, load_pipe, own_loader
from feedline.client.loader import Loader
from feedline.client.stats import Stats, operation_names
from feedline.errors import ArgumentError
from feedline.pipes.pipe import Pipe
from feedline.plan.plan import explain as explained
from feedline.protocol import system
from feedline.protocol.timing import ENCODING, SEQUENCING, Timing
from feedline.stream.lane import Wait
from feedline.terminal import table

_MOST_WORKERS_TRIED = 64
# A count is worth its workers if it is this much faster than a smaller one.
_GAIN = 1.15
_WARM_UP_SHARE = 0.25
_REDRAWS_A_SECOND = 4


@click.command(epilog=PIPE_HELP)
@click.argument("pipe")
def explain(pipe: str) -> None:
    """Print the stages of PIPE, where each runs, and the optimizations that apply."""
    with own_loader(load_pipe(pipe), workers=0) as loader:
        click.echo(explained(loader._plan))


class Trial(NamedTuple):
    workers: int
    samples_a_second: float
    first_batch_seconds: float
    stats: Stats
    trace_events: list[dict[str, Any]]


@click.command(context_settings={"show_default": True}, epilog=PIPE_HELP)
@click.argument("pipe")
@click.option(
    "--workers",
    type=PROCESSES,
    multiple=True,
    help="A count to try; it may be repeated. By default 1, 2, 4 and so on, while that helps.",
)
@click.option(
    "--seconds", type=click.FloatRange(0, min_open=True), default=3, help="The time for each count."
)
@click.option(
    "--trace",
    type=click.File("w", lazy=False),
    help="Write the advised count's timeline here, for Perfetto.",
)
def bench(pipe: str, workers: tuple[int, ...], seconds: float, trace: IO[str] | None) -> None:
    """Time PIPE, and name its slowest operation."""
    loaded, trials = load_pipe(pipe), list[Trial]()
    console = Console(stderr=True)
    with Progress(console=console, transient=True, refresh_per_second=_REDRAWS_A_SECOND) as bar:
        for count in sorted(set(workers)) or _counts_while_faster(trials):
            task = bar.add_task(f"workers={count}", total=seconds * (1 + _WARM_UP_SHARE))
            trials.append(_try(loaded, count, seconds, bool(trace), partial(bar.advance, task)))
    fastest = max(trial.samples_a_second for trial in trials)
    advised = next(trial for trial in trials if trial.samples_a_second * _GAIN >= fastest)
    rows = [
        {"Workers": count, "Samples/s": f"{speed:,.0f}", "First batch": f"{first:.2f} s"}
        for count, speed, first, *_ in trials
    ]
    Console().print(table(rows))
    click.echo(f"\nWith workers={advised.workers}:\n{advised.stats}\n")
    click.echo(_diagnosis(advised.stats))
    if advised is trials[-1]:
        click.echo(f"Use workers={advised.workers}, or try more: it is the highest count tried.")
    else:
        click.echo(f"Use workers={advised.workers}: no count was over {_GAIN - 1:.0%} faster.")
    if trace:
        json.dump({"traceEvents": advised.trace_events}, trace)


def _counts_while_faster(trials: list[Trial]) -> Iterator[int]:
    """Past the number of CPUs only while it helps, as it does for pipes that wait on storage."""
    cpus = system.usable_cpus()
    for count in sorted({cpus, *(2**power for power in range(_MOST_WORKERS_TRIED.bit_length()))}):
        yield count
        *earlier, latest = (trial.samples_a_second for trial in trials)
        if count >= cpus and latest < _GAIN * max(earlier, default=0):
            return


def _samples_in_batches(loader: Loader) -> Iterator[int]:
    """Epoch after epoch."""
    while True:
        is_empty = True
        for _ in loader:
            assert loader.info
            is_empty = False
            yield len(loader.info.index)
        if is_empty:
            raise ArgumentError("The pipe gives no batch. Check its source, filters and drop_last.")


def _try(
    pipe: Pipe | Loader,
    workers: int,
    seconds: float,
    traces: bool,
    advance: Callable[[float], None],
) -> Trial:
    def rate_over(seconds: float) -> float:
        samples, began = 0, time.perf_counter()
        now = shown = began
        while now - began < seconds:
            samples, now = samples + next(sizes), time.perf_counter()
            if now - shown > 1 / _REDRAWS_A_SECOND:
                advance(now - shown)
                shown = now
        return samples / (now - began)

    with own_loader(pipe, workers=workers) as loader:
        sizes = _samples_in_batches(loader)
        loader._meter.timeline = [] if traces else None
        next(sizes)
        first = loader.stats().waited
        rate_over(seconds * _WARM_UP_SHARE)
        speed, stats = rate_over(seconds), loader.stats()
        events = _trace_events(loader._meter.timeline or [], operation_names(loader._plan.graph))
        return Trial(workers, speed, first, stats, events)


def _diagnosis(stats: Stats) -> str:
    work = {**stats.operations, "transfer": stats.transfer}
    slowest = max(work, key=work.__getitem__)
    share = work[slowest] / (sum(work.values()) + stats.other)
    found = f"The slowest operation is {slowest}, with {share:.0%} of the work."
    if stats.other <= sum(work.values()):
        return found
    return f"{found} Most of the work is Feedline's own, which larger batches reduce."


def _trace_events(timeline: Sequence[Timing | Wait], names: Sequence[str]) -> list[dict[str, Any]]:
    """A task's operations may alternate. Each is drawn once, with its total."""
    origin = min((entry.began for entry in timeline), default=0)
    labels = {ENCODING: "transfer", SEQUENCING: "sequence operations", **dict(enumerate(names))}
    tracks, events = {"trainer": 1}, []

    def draw(track: str, name: str, began: float, seconds: float) -> None:
        number = tracks.setdefault(track, len(tracks) + 1)
        span = {"ts": (began - origin) * 1e6, "dur": seconds * 1e6}
        events.append({"ph": "X", "name": name, "pid": 1, "tid": number, **span})

    for entry in timeline:
        if isinstance(entry, Wait):
            draw("trainer", "waiting", *entry)
            continue
        draw(entry.worker, "task", began := entry.began, entry.seconds)
        for number, seconds in entry.operations.items():
            draw(entry.worker, labels[number], began, seconds)
            began += seconds
    return events + [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": number, "args": {"name": track}}
        for track, number in tracks.items()
    ]
