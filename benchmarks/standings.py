"""One run of every workload beside its fastest peers, as the table and the chart of the docs."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

import click

from benchmarks import command_line, mnist, photos
from benchmarks.chart import draw_chart
from benchmarks.formats.suite import run_format
from benchmarks.formats.workloads import FORMATS
from benchmarks.language.pretrain import PRETRAIN
from benchmarks.language.save import SAVE
from benchmarks.language.saved_epoch import SAVED_EPOCH
from benchmarks.ranks import benchmark
from benchmarks.report import typical
from benchmarks.runner import run_workload
from benchmarks.slow.photos import HTTP, MOUNT, S3
from benchmarks.workload import Setup
from benchmarks.workloads import WORKLOADS

_BENCHMARKS = {each.name: each for each in (PRETRAIN, SAVE, SAVED_EPOCH, MOUNT, HTTP, S3)}


class Entry(NamedTuple):
    name: str
    work: str
    # Words for the peers that come out in front when `make bench` runs them all. Empty for all.
    rivals: tuple[str, ...] = ()


ENTRIES = (
    Entry("photos", "JPEGs, ImageNet's recipe", ("SPDL", "LitData, threads", "Grain")),
    Entry("cached", "JPEGs, decoded once", ("SPDL", "Grain")),
    Entry("photos-prepared", "JPEGs from vision.Encode", (", prepared",)),
    Entry("recipe", "RandAugment and MixUp", ("Albumentations",)),
    Entry("dino", "Ten views of each JPEG", ("Albumentations",)),
    Entry("detection", "Masks and boxes", ("SPDL",)),
    Entry("tars", "JPEGs in tars", ("OpenCV",)),
    Entry("video", "Video clips", ("SPDL, threads=2, torchcodec",)),
    Entry("episodes", "Robot episodes", ("SPDL",)),
    Entry("speech", "Speech"),
    Entry("large", "Large images in memory", ("SPDL", "Grain")),
    Entry("small", "Small images, one at a time", ("torch, 2", "SPDL", "tf.data")),
    Entry("filtered", "Small images, filtered", ("torch, 2", "tf.data")),
    Entry("arrays", "Small images, vectorized", ("torch __getitems__, 0", "torch batch")),
    Entry("python", "Pure Python", ("SPDL",)),
    Entry("skewed", "A few slow samples", ("SPDL",)),
    Entry("pretrain", "Text, tokenized and packed"),
    Entry("save", "Text, tokenized into files"),
    Entry("saved-epoch", "Saved tokens, packed"),
    Entry("tokens", "Tokens in memory, bucketed", ("0 workers",)),
    Entry("tokens-ragged", "Tokens in a Ragged, bucketed", ("0 workers",)),
    Entry("tokens-arrow", "Tokens in Arrow, bucketed", ("0 workers",)),
    Entry("token-windows", "Megatron's token files", ("IndexedDataset",)),
    Entry("token-tars", "Tokens in tars"),
    Entry("mds", "Tokens in MDS"),
    Entry("arrow", "Tokens in Arrow", ("arrow format",)),
    Entry("parquet", "Tokens in Parquet", ("arrow format",)),
    Entry("table", "Click logs in Parquet", ("2 threads",)),
    Entry("table-lists", "Click logs with lists", ("2 threads",)),
    Entry("table-arrow", "Click logs in Arrow", ("2 threads",)),
    Entry("table-csv", "Click logs in CSV", ("2 threads",)),
    Entry("waiting", "A function that waits"),
    Entry("waiting-async", "A coroutine that waits"),
    Entry("photos-mount", "JPEGs on a slow mount"),
    Entry("photos-http", "JPEGs over HTTP"),
    Entry("photos-s3", "JPEGs on S3"),
    Entry("drop-in-small", "Drop-in, small images"),
    Entry("drop-in-large", "Drop-in, large images"),
    Entry("drop-in-python", "Drop-in, pure Python"),
    Entry("drop-in-photos", "Drop-in, JPEGs"),
)


@click.command(context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice([entry.name for entry in ENTRIES]))
@command_line.images
@command_line.rounds
@command_line.seconds
@click.option("--chart", type=click.Path(dir_okay=False, path_type=Path), help="Draw an SVG here.")
def main(
    names: tuple[str, ...], images: Path | None, rounds: int, seconds: float, chart: Path | None
) -> None:
    """Print the table of docs/performance.md, a row at a time, or only the named rows."""
    click.echo(f"{command_line.machine()}\n")
    click.echo("| Work | Name | Feedline, a second | Fastest peer | Ratio |\n|---|---|--:|---|--:|")
    ratios = {}
    with mnist.default_folder() as folder, photos.class_folders(images) as photo_folder:
        for entry in (entry for entry in ENTRIES if not names or entry.name in names):
            (_, ours), *peers = _speeds(entry, Setup(folder, photo_folder), rounds, seconds)
            peer, theirs = max(peers, key=lambda speed: speed[1])
            ratios[entry.work] = ratio = ours / theirs
            shown = f"{ratio:.2f}" if ratio >= 1 else f"**{ratio:.2f}**"
            rate = f"{float(f'{ours:.3g}'):,.0f}"
            click.echo(f"| {entry.work} | `{entry.name}` | {rate} | {peer} | {shown} |")
    if chart:
        draw_chart(ratios, chart)


def _speeds(entry: Entry, setup: Setup, rounds: int, seconds: float) -> Iterator[tuple[str, float]]:
    """Each loader's name and speed, with Feedline first."""
    if entry.name in _BENCHMARKS:
        with tempfile.TemporaryDirectory(prefix="feedline-standings-") as folder:
            own = benchmark.Setup(Path(folder), setup.photo_folder, rounds, 1, _say_nothing)
            figures = _BENCHMARKS[entry.name].measure(own)
        return ((f.speed_of, median(f.rounds) * f.unit) for f in figures if f.speed_of)
    if entry.name in FORMATS:
        arguments = entry.name, entry.rivals, setup.photo_folder
        results = run_format(*arguments, rounds, seconds, _say_nothing)
    else:
        workload = WORKLOADS[entry.name].with_only(entry.rivals)
        results = run_workload(workload, setup, rounds, seconds, _say_nothing)
    return ((each.name, typical(found).samples_a_second) for each, found in results.items())


def _say_nothing(progress: str) -> None:
    """The rows show how far the run is."""


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.standings")
