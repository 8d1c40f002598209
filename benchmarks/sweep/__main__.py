"""The command line of the sweep."""

import cProfile
import gc
import pstats
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click

from benchmarks import command_line
from benchmarks.sweep import agreement, cases, report
from benchmarks.sweep.case import Case, Input, Work
from benchmarks.sweep.ways import FIRST_PASS, SERVICE, WAYS, Stopwatch

_PROFILE_LINES = 20
_KEPT_BYTES = 31 << 20


@click.command(context_settings={"show_default": True})
@click.argument("words", nargs=-1)
@click.option("--way", "ways", type=click.Choice(WAYS), multiple=True, help="By default all.")
@click.option("--seconds", type=click.FloatRange(min=0), default=0.05, help="For each figure.")
@click.option("--profile", is_flag=True, help="Profile a first pass, in place of timing.")
def main(words: tuple[str, ...], ways: tuple[str, ...], seconds: float, profile: bool) -> None:
    """Time the cases whose label or module has one of WORDS, or all of them."""
    console, ways, results = command_line.plain_console(), ways or WAYS, []
    failed = []
    if not (chosen := cases.matching(words)):
        raise click.ClickException("No case has one of those words in its label or module.")
    # A service runs the code of a loader's own workers, so it can't grow in another way.
    growing = [way for way in ways if way != SERVICE] or ways
    # Freeing a large block makes malloc keep its pages from then on, as in any long run.
    bytearray(_KEPT_BYTES)
    console.print(command_line.machine())
    with (
        tempfile.TemporaryDirectory(prefix="feedline-sweep-") as folder,
        Stopwatch(Path(folder), seconds) as stopwatch,
    ):
        for number, case in enumerate(chosen, 1):
            try:
                if profile:
                    console.print(case.label)
                    _print_profile(case, stopwatch)
                    continue
                with console.status(f"{number}/{len(chosen)} {case.label}", refresh_per_second=1):
                    costs = _costs(case, 1, growing, stopwatch), _costs(case, 10, ways, stopwatch)
            except Exception:  # the other cases' figures have taken minutes
                console.print(case.label, traceback.format_exc(), sep="\n")
                failed.append(case.label)
                continue
            if all(each.by_way for each in costs):
                results.append(report.Result(case.label, *costs))
    if results:
        console.print(report.results_table(results, ways))
        console.print(report.summary(results), report.LEGEND, sep="\n")
    if failed:
        raise click.ClickException(f"These failed, as shown above: {'; '.join(failed)}.")


@contextmanager
def _work(case: Case, scale: int) -> Iterator[Work]:
    with tempfile.TemporaryDirectory(prefix="feedline-sweep-") as folder:
        work = case.make(Input(case.shape, case.count * scale, Path(folder)))
        # Otherwise one side would pay for the collector's walks over the case's own data.
        gc.collect()
        gc.freeze()
        yield work
        gc.unfreeze()


def _costs(case: Case, scale: int, ways: Sequence[str], stopwatch: Stopwatch) -> report.Costs:
    count = case.count * scale
    with _work(case, scale) as work:
        if scale == 1:
            agreement.check(work)
        timed = {way: stopwatch.feedline(work, way) for way in ways}
        by_way = {way: seconds / count for way, seconds in timed.items() if seconds is not None}
        return report.Costs(stopwatch.plain(work) / count, by_way)


def _print_profile(case: Case, stopwatch: Stopwatch) -> None:
    with _work(case, 1) as work:
        agreement.check(work)
    with _work(case, 10) as work, cProfile.Profile() as profile:
        stopwatch.feedline(work, FIRST_PASS)
    pstats.Stats(profile).strip_dirs().sort_stats("tottime").print_stats(_PROFILE_LINES)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.sweep")
