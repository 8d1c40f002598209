"""The table of results."""

from collections.abc import Callable
from statistics import median

from rich import box
from rich.table import Table
from rich.text import Text

from benchmarks.timing import Measurement
from benchmarks.workload import Contender, Workload

# Each loader's rounds.
Results = dict[Contender, list[Measurement]]

LEGEND = """\
Figures are medians of the rounds. Spread: fastest less slowest round, over the median.
Ratio: Feedline's samples a second over that peer's. CPU and PSS are of all processes.
Trainer: CPU of the trainer's process alone. First: from iter(loader) to the first batch."""

_COLUMNS: dict[str, Callable[[Measurement], str]] = {
    "CPU µs/sample": lambda m: f"{m.cpu_a_sample * 1e6:,.1f}",
    "Trainer µs/batch": lambda m: f"{m.trainer_cpu_a_batch * 1e6:,.0f}",
    "PSS MB": lambda m: f"{m.peak_pss / 1e6:,.0f}",
    "First ms": lambda m: f"{m.first_batch_seconds * 1e3:,.0f}",
    "Waited ms/batch": lambda m: f"{m.waiting_a_batch * 1e3:,.2f}",
    "MB/s": lambda m: f"{m.samples_a_second * m.bytes_a_sample / 1e6:,.0f}",
    "CPU s/GB": lambda m: f"{m.cpu_a_sample / m.bytes_a_sample * 1e9:,.1f}",
}


def typical(rounds: list[Measurement]) -> Measurement:
    return Measurement._make(map(median, zip(*rounds, strict=True)))


def results_table(workload: Workload, results: Results) -> Table:
    table = Table(
        "Loader",
        title=Text.assemble((workload.name, "bold"), f": {workload.description}"),
        title_justify="left",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )
    for heading in ("Samples/s", "Spread", "Ratio", "Target", "Result", *workload.columns):
        table.add_column(heading.replace(" ", "\n"), justify="right")

    ours = typical(results[workload.feedline])
    for contender, rounds in results.items():
        middle, speeds = typical(rounds), [each.samples_a_second for each in rounds]
        spread = (max(speeds) - min(speeds)) / middle.samples_a_second
        ratio = ours.samples_a_second / middle.samples_a_second
        target = "" if contender.target is None else f"{contender.target:.2f}"
        comparison = f"{ratio:.2f}", target, _verdict(ratio, contender.target)
        table.add_row(
            contender.name,
            f"{middle.samples_a_second:,.0f}",
            f"{spread:.0%}" if len(rounds) > 1 else "",
            *(("", "", "") if contender is workload.feedline else comparison),
            *(_COLUMNS[column](middle) for column in workload.columns),
        )
    return table


def _verdict(ratio: float, target: float | None) -> Text:
    if target is None:
        return Text("faster", "green") if ratio >= 1 else Text("SLOWER", "bold red")
    return Text("met", "green") if ratio >= target else Text("MISSED", "bold red")
