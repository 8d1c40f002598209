"""The command line of the benchmarks for a GPU and many cores."""

import platform
import time
from pathlib import Path

import click
import psutil

from benchmarks import command_line, photos
from benchmarks.gpu.options import SIZES, Options
from benchmarks.gpu.scaling import run_scaling
from benchmarks.gpu.workloads import WORKLOADS
from feedline.protocol.system import usable_cpus

_SECONDS = {"training": 4, "scaling": 1.5}
_CONTENDERS = "feedline-cached", "feedline", "torch", "torch-tuned", "spdl"


@click.command(context_settings={"show_default": True})
@click.argument("parts", nargs=-1, type=click.Choice(list(_SECONDS)))
@click.option(
    "--device",
    type=click.Choice(list(SIZES)),
    default="cuda",
    help="With cpu the sizes are small, and the figures only show that the benchmark works.",
)
@click.option(
    "--contender",
    "contenders",
    type=click.Choice(_CONTENDERS),
    multiple=True,
    help="For training, beside data that is on the device; it may be repeated. By default all.",
)
@click.option(
    "--workload",
    "workloads",
    type=click.Choice(list(WORKLOADS)),
    multiple=True,
    help="For scaling; it may be repeated. By default all.",
)
@click.option(
    "--workers",
    type=click.IntRange(min=1),
    multiple=True,
    help="A count for scaling; it may be repeated. Training takes the highest. By default 1, 2, 4 "
    "and so on, up to all CPUs but one.",
)
@command_line.images
@click.option("--rounds", type=click.IntRange(min=1), default=1, help="Measurements of each.")
@click.option(
    "--seconds",
    type=click.FloatRange(min=0, min_open=True),
    help=f"The least time of a measurement. By default {_SECONDS['training']} for training and "
    f"{_SECONDS['scaling']} for scaling.",
)
def main(
    parts: tuple[str, ...],
    device: str,
    contenders: tuple[str, ...],
    workloads: tuple[str, ...],
    workers: tuple[int, ...],
    images: Path | None,
    rounds: int,
    seconds: float | None,
) -> None:
    """Time ResNet-18's training behind each loader, and Feedline on more and more workers."""
    most = max(usable_cpus() - 1, 1)
    counts = sorted(set(workers) or {most, *(2**power for power in range(most.bit_length()))})
    click.echo(
        f"{usable_cpus()} CPUs, on a machine that reports {psutil.cpu_count(logical=False)} cores; "
        f"Python {platform.python_version()}; photographs {images or 'generated'}"
    )
    failures = []
    with photos.class_folders(images, SIZES[device].photos) as photo_folder:
        for part in parts or _SECONDS:
            began = time.perf_counter()
            options = Options(device, photo_folder, rounds, seconds or _SECONDS[part])
            if part == "training":
                from benchmarks.gpu.training import run_training  # which imports torch

                failures += run_training(options, contenders or _CONTENDERS, counts[-1])
            else:
                failures += run_scaling(options, workloads or list(WORKLOADS), counts)
            click.echo(f"\n{part} took {time.perf_counter() - began:.0f} s.")
    if failures:
        raise click.ClickException(f"These failed, as shown above: {', '.join(failures)}.")


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.gpu")
