"""`feedline count`: the samples and steps of an epoch, and what each input of a mix gives."""

import click
from rich.console import Console

from feedline.cli.options import PIPE_HELP, PROCESSES, load_named, load_pipe, own_loader
from feedline.client.loader import Loader
from feedline.graph.node import ENDLESS, Node
from feedline.ops.batch import Batch
from feedline.ops.slicing import Skip, Take
from feedline.pipes.counting import Measure, Size, ones, require_end
from feedline.pipes.pipe import Pipe
from feedline.plan.plan import Plan
from feedline.terminal import Row, table


@click.command(epilog=PIPE_HELP)
@click.argument("pipe")
@click.option(
    "--world-size", type=click.IntRange(1), help="The number of ranks. By default 1, or a Loader's."
)
@click.option(
    "--size", metavar="FUNCTION", help="Also add up the samples' sizes, by len or by module:name."
)
@click.option("--workers", type=PROCESSES, help="By default as many as a Loader starts.")
def count(pipe: str, world_size: int | None, size: str | None, workers: int | None) -> None:
    """Count the samples and steps in an epoch of PIPE, and the passes over a mix's inputs."""
    named = load_pipe(pipe)
    measure = len if size == "len" else load_named(size, "function") if size else None
    world_size = world_size or (named._world_size if isinstance(named, Loader) else None) or 1
    plan = own_loader(named, workers=0, rank=0, world_size=world_size)._plan
    require_end(plan)

    def loader_of(node: Node, ranks: int) -> Loader:
        return own_loader(named, Pipe(node), workers=workers, rank=0, world_size=ranks)

    with loader_of(_one_rank_tallies(plan, measure), 1) as loader:
        steps, samples, total = _totals(loader, bool(plan.batch), is_measured=bool(measure))
        inputs = _input_rows(loader)
    if plan.graph.output.sharded and world_size > 1:
        with loader_of(ones(plan.graph.output), world_size) as loader:
            steps = sum(1 for _ in loader)
    elif not plan.batch:
        steps = -(-samples // world_size)
    click.echo(f"Samples: {samples:,}")
    if measure:
        click.echo(f"Size: {total:,}")
    click.echo(f"Steps on {world_size:,} rank{'s' * (world_size > 1)}: {steps:,}")
    if inputs:
        Console().print(table(inputs))


def _one_rank_tallies(plan: Plan, measure: Size | None) -> Node:
    """A pipe whose steps on one rank have a number for each sample of the plan's on all ranks."""
    samples = plan.samples if plan.batch else plan.graph.output
    node = Measure(samples, measure) if measure else ones(samples)
    if not plan.batch:
        return node
    node = Batch(node, plan.stride, plan.batch.last)
    for counting in reversed((*plan.rank_counting, *plan.counting)):
        if plan.graph.output.sharded and isinstance(counting, Take | Skip):  # each rank's steps
            node = type(counting)(node, counting.count * plan.settings.world_size)
        else:
            node = counting.with_inputs(node)
    return node


def _totals(loader: Loader, is_batched: bool, is_measured: bool) -> tuple[int, int, float]:
    """The steps, the samples and the sum of their tallies."""
    plan, epoch = loader._plan, loader._cursor.epoch
    samples, steps = plan.samples_in_pass(plan.epoch(epoch)), plan.steps(epoch)
    only_takes = all(isinstance(node, Take) for node in plan.counting)
    if not (is_measured or plan.stream or plan.shards) and only_takes and samples and steps:
        loader.skip(steps)  # which reads nothing, and tells `stats` of the mixes
        return steps, min(samples, steps * plan.stride), 0
    steps = samples = total = 0
    for step in loader:
        assert loader.info
        real = step[: len(step) - loader.info.padding] if is_batched else [step]
        steps, samples, total = steps + 1, samples + len(real), total + sum(real)
    return steps, samples, total


def _input_rows(loader: Loader) -> list[Row]:
    """Passes are exact where an input's length is known, and otherwise those that have begun."""
    graph, epoch = loader._plan.graph, loader._plan.epoch(0)
    lengths = {
        "/".join((*graph.scopes[mix], name)): epoch.size(node)
        for mix in graph.nodes
        for name, node in zip(mix.input_names, mix.inputs, strict=False)
    }
    rows = []
    for name, each in loader.stats().inputs.items():
        length = lengths.get(name) or ENDLESS
        passes = f"{each.passes:,} begun" if length == ENDLESS else f"{each.elements / length:,.2f}"
        elements, size = f"{each.elements:,}", f"{each.size:,.0f}"
        rows.append({"Input": name, "Elements": elements, "Size": size, "Passes": passes})
    return rows
