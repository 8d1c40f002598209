"""Where a graph is split among ranks, and what runs before and after that.

`explain` puts a plan in words.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from feedline.errors import ArgumentError
from feedline.graph.contexts import EpochContext, Remix, Settings, Shortcuts
from feedline.graph.graph import Graph
from feedline.graph.node import ENDLESS, Node, OneToOne, Selection
from feedline.ops.balance import Balance
from feedline.ops.batch import Batch, Share, share_of
from feedline.ops.batched import runs_with_reader
from feedline.ops.growth import settings_of_pass
from feedline.ops.map_each import MapEach
from feedline.ops.sharding import fixed_shards
from feedline.ops.slicing import Counting, Repeat, Take, size_or_endless
from feedline.plan.last_steps import Tail, has_divisible_lists, lengthened_tail, tail_of_two
from feedline.plan.optimize import is_switched_on, optimize
from feedline.plan.overlapping import concurrent_nodes, nodes_read_with
from feedline.plan.stages import Stage, chain_to, stages_of
from feedline.plan.tasks import TaskSpec

# The epochs whose shards' lengths are remembered: this one, the next, and those of other clients.
_EPOCHS_KEPT = 8


class ShardPasses(NamedTuple):
    """For each shard, the samples that enter the split in one pass, and the steps made of them."""

    samples: list[int]
    steps: list[int]
    # The steps that are added to each one's own, by dividing its last batches.
    added: list[int]


@dataclass(frozen=True, eq=False)
class Plan:
    """A graph cut into stages, for one rank. Every process works out the same one.

    The split is the point, usually the last `batch`, at which each rank takes its own share of
    every step's samples. Data flows in this order: the `stages` and the sequence operations between
    them make the elements of `stream`; the split cuts this rank's share from those; and the last
    stage runs `share_maps`, `batch` and `step_maps` on the share.

    With random access there is no `stream`: the last stage reads its share of `samples` by index.
    """

    graph: Graph
    settings: Settings
    stages: Mapping[Node, Stage]
    stream: Node | None
    share_maps: tuple[OneToOne, ...]
    # What enters the split.
    samples: Node
    # The split. Without one, elements are dealt in turn, as if in batches of one.
    batch: Batch | None
    step_maps: tuple[OneToOne, ...]
    # The operations after the split that count steps, last first.
    counting: tuple[Counting, ...]
    # As the split sees them. After sharding_filter, each rank is on its own: rank 0 of 1.
    rank: int
    world_size: int
    # With a fixed number of shards, all of the above is done once for each. The last takes and
    # skips are then not among `counting`: they count the steps of a rank.
    shards: int | None
    rank_counting: tuple[Counting, ...]
    # Empty if the optimizer is off. The plans of all shards and passes have the same.
    shortcuts: Shortcuts = field(default_factory=Shortcuts, repr=False)
    # By epoch. The plans of all shards have the same dict, so that each is counted once.
    _passes: dict[int, ShardPasses | None] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, graph: Graph, settings: Settings) -> "Plan":
        if settings.optimizes is None:
            settings = settings._replace(optimizes=is_switched_on())
        output = graph.output
        tail, node = [], output
        while isinstance(node, OneToOne | Counting):
            tail.append(node)
            node = node.input
        batch = node if isinstance(node, Batch) else None
        shards = fixed_shards(graph, settings.world_size)
        of_rank = _up_to_last_count(tail) if shards else []
        if batch:
            samples = batch.input
        else:
            samples, tail = of_rank[-1].input if of_rank else output, of_rank
        rank, world_size = (0, 1) if output.sharded else (settings.rank, settings.world_size)
        share_maps, stream = ((), None) if samples.random_access else chain_to(samples, _can_move)
        if isinstance(stream, Balance):  # with any world size, since states name the stages
            stream = stream.input
        if settings.world_size > 1:
            _refuse_idle_balance(graph, batch)
        # With one rank and no batch, the last maps gain nothing from running after the split, so
        # they join the filter's stage. Not after an expansion: there they would add a stage, which
        # appears in states, so a state saved with one rank wouldn't load with more.
        # Nor after lists, since such a state may stand within one.
        is_filtered = isinstance(stream, Selection) and not (
            has_divisible_lists(stream) or runs_with_reader(stream)
        )
        if not batch and world_size == 1 and is_filtered:
            stream, share_maps = samples, ()
        plan = cls(
            graph=graph,
            settings=settings,
            stages=stages_of(graph, stream) if stream else {},
            stream=stream,
            share_maps=share_maps,
            samples=samples,
            batch=batch,
            step_maps=tuple(node for node in reversed(tail) if isinstance(node, OneToOne)),
            counting=tuple(node for node in tail[len(of_rank) :] if isinstance(node, Counting)),
            rank=rank,
            world_size=world_size,
            shards=shards,
            rank_counting=tuple(node for node in of_rank if isinstance(node, Counting)),
        )
        if settings.optimizes:
            optimize(plan)
        return plan

    def for_shard(self, shard: int) -> "Plan":
        """The plan that makes one shard's batches, whichever rank it belongs to."""
        settings = self.settings._replace(rank=shard, world_size=self.shard_count)
        return replace(self, settings=settings)

    @property
    def shard_count(self) -> int:
        """After a `sharding_filter` that names no number, each rank is one shard."""
        return self.shards or (self.settings.world_size if self.graph.output.sharded else 1)

    def with_remixes(self, remixes: tuple[Remix, ...]) -> "Plan":
        return replace(self, settings=self.settings._replace(remixes=remixes)) if remixes else self

    def for_pass(self, pass_key: int) -> "Plan":
        """For a stage that is read with this key: files that a remix added may have joined it."""
        settings = settings_of_pass(self.graph, self.settings, pass_key)
        return self if settings is self.settings else replace(self, settings=settings)

    def own_shards(self, place: int = 0) -> range:
        """This rank's shards, if rank 0 goes on at that place among all shards' batches."""
        assert self.shards
        world_size = self.settings.world_size
        return range((place + self.settings.rank) % world_size, self.shards, world_size)

    @cached_property
    def last_stage(self) -> int:
        """Its number in tasks. Every other stage has the number of its last node."""
        return len(self.graph.nodes)

    @property
    def sequencer_stage(self) -> int:
        """The number in tasks of all that the sequencer does."""
        return self.last_stage + 1

    @cached_property
    def batch_size(self) -> int:
        return self.batch.batch_size if self.batch else 1

    @cached_property
    def stride(self) -> int:
        """The samples in a full step of all ranks."""
        return self.batch_size * self.world_size

    @cached_property
    def concurrent(self) -> dict[Node, int]:
        """The `concurrent_nodes` of the last stage."""
        own = self.share_maps if self.stream else nodes_read_with(self.samples)
        return concurrent_nodes([*own, *([self.batch] if self.batch else []), *self.step_maps])

    @cached_property
    def final_take(self) -> Take | None:
        """The `take` whose count decides nothing but where the epoch ends, if there is one."""
        node = self.graph.output
        while isinstance(node, OneToOne):
            node = node.input
        if node is self.batch and node.reads_once(node.input) and not node.sharded:
            node = node.input
        while isinstance(node, OneToOne):
            node = node.input
        return node if isinstance(node, Take) else None

    @cached_property
    def has_user_code(self) -> bool:
        return any(node.user_code for node in self.graph.nodes)

    @cached_property
    def only_collates(self) -> bool:
        """Whether the split has so little left to do that it sends no stream back to workers."""
        has_maps = bool(self.share_maps or self.step_maps)
        is_light = not has_maps or "collate at the split" in self.shortcuts.applied
        return self.stream is not None and is_light

    @cached_property
    def deals_lists(self) -> bool:
        """Whether each step is one list, whose members the last stage maps one by one."""
        own = self.share_maps if self.stream else Graph(self.samples).nodes
        return not self.batch and any(isinstance(node, MapEach) for node in own)

    @cached_property
    def needs_spare(self) -> bool:
        """Whether a rank also gets some of the next rank's share, in case all of its own fails."""
        may_fail = self.deals_lists or bool(self.batch and self.share_maps)
        return may_fail and self.world_size > 1 and self.settings.on_error != "raise"

    @cached_property
    def evens_last_steps(self) -> bool:
        """Whether a last step that would leave a rank with nothing takes from the one before."""
        settings = self.settings
        if self.world_size == 1 or self.samples.endless or settings.as_written:
            return False
        if self.batch:
            # With "fill", only the very last step may be short.
            return self._may_shorten_batches and settings.short_step == "spread"
        return self.stream is not None and has_divisible_lists(self.stream)

    @property
    def _may_shorten_batches(self) -> bool:
        return self.batch is not None and self.batch.last == "keep" and self.batch_size > 1

    @cached_property
    def keeps_ranks_in_step(self) -> bool:
        """Whether ranks that read different shards must be given the same number of steps."""
        settings = self.settings
        is_wanted = settings.equal_steps and settings.world_size > 1 and not settings.as_written
        return is_wanted and self.graph.output.sharded

    def common_steps(self, steps: Iterable[int]) -> int:
        """What ranks take that have so many. A step that some lack is dropped, or filled."""
        return min(steps) if self.batch and self.batch.last == "drop" else max(steps)

    def needs_sequencer(self, is_shared: bool, feeds_gpu: bool = False) -> bool:
        """Whether a process of the job follows the stream, instead of the trainer.

        Where the trainer would only cut its own elements into batches, that would gain nothing,
        unless a GPU would wait meanwhile.
        """
        nodes = Graph(self.stream).nodes if self.stream else []
        if not nodes or any(node.runs_in_trainer for node in nodes):
            return False
        return is_shared or feeds_gpu or self.world_size > 1 or any(n.runs_in_order for n in nodes)

    @cached_property
    def encoded_settings(self) -> bytes:
        """As workers get them: without `prefetch`, which changes nothing that they make."""
        # As JSON, since a seed may be too large for msgpack.
        return json.dumps(self.settings._replace(prefetch=0)).encode()

    @cached_property
    def for_all_ranks(self) -> "Plan":
        """The one plan of all ranks that read the same stream before the split."""
        if self.graph.output.sharded:
            return self
        return replace(self, settings=self.settings._replace(rank=0), rank=0)

    def epoch(self, number: int) -> EpochContext:
        return EpochContext(self.graph, self.settings, number, self.shortcuts)

    def task_spec(self, epoch: int, pass_key: int, first: int = 0) -> TaskSpec:
        return TaskSpec(epoch, pass_key, first, settings=self.encoded_settings)

    def share(self, epoch: EpochContext, samples: int) -> Share:
        """This rank's part of a step that has this many samples."""
        if self.batch:
            return self.batch.share(epoch, samples, self.rank, self.world_size)
        return share_of(samples, self.rank, self.world_size)

    def samples_in_pass(self, epoch: EpochContext) -> int | None:
        if self.batch:
            return self.batch.samples(epoch, self.world_size)
        return size_or_endless(epoch, self.samples)

    def steps_for(self, samples: int | None) -> int | None:
        if self.batch:
            return self.batch.steps(samples, self.world_size)
        return samples if samples is None or samples == ENDLESS else -(-samples // self.world_size)

    def shard_passes(self, epoch: int) -> ShardPasses | None:
        """None unless there are several shards, whose lengths are known and whose steps end."""
        if self.shard_count == 1 or self.settings.as_written:
            return None
        if self.samples.endless or any(node.endless for node in self.counting):
            return None
        if epoch not in self._passes:
            if len(self._passes) >= _EPOCHS_KEPT:
                self._passes.clear()
            self._passes[epoch] = self._counted_passes(epoch)
        return self._passes[epoch]

    def _counted_passes(self, epoch: int) -> ShardPasses | None:
        samples = []
        for plan in map(self.for_shard, range(self.shard_count)):
            if (count := plan.samples_in_pass(plan.epoch(epoch))) is None:
                return None
            samples.append(count)
        steps = own = [self.steps_for(count) or 0 for count in samples]
        if self._may_shorten_batches:
            most = max(own)
            steps = [min(most, count) for count in samples]
        return ShardPasses(samples, steps, list(map(int.__sub__, steps, own)))

    def shard_steps(self, epoch: int) -> list[int] | None:
        """Each shard's steps in a whole epoch, where `shard_passes` knows them."""
        passes = self.shard_passes(epoch)
        return passes and [_counted(self.counting, steps) or 0 for steps in passes.steps]

    def tail(self, epoch: EpochContext, first: int) -> Tail | None:
        """The evened steps that end a pass, for a reader that goes on at the sample `first`.

        A stream that isn't sharded has none, since `Split` looks for its end itself.
        """
        if passes := self.shard_passes(epoch.number):
            shard = self.settings.rank
            return lengthened_tail(passes.samples[shard], self.stride, passes.added[shard])
        if self.evens_last_steps and self.stream is None:
            return tail_of_two(first, epoch.length(self.samples), self.stride, self.world_size)
        return None

    def steps(self, epoch: int) -> int | None:
        """The steps in a whole epoch, `ENDLESS`, or None if they can't be counted ahead."""
        world_size = self.settings.world_size
        if not self.shards:
            if not (passes := self.shard_passes(epoch)):
                return self._uneven_steps(epoch)
            own = passes.steps[self.settings.rank]
            in_pass = self.common_steps(passes.steps) if self.keeps_ranks_in_step else own
            return _counted(self.counting, in_pass)
        if not (steps := self.shard_steps(epoch)):
            each = [self.for_shard(shard)._uneven_steps(epoch) for shard in self.own_shards()]
            if len(totals := [n for n in each if n is not None]) < len(each):
                return None
        elif self.keeps_ranks_in_step:
            firsts = range(0, self.shards, world_size)
            totals = [self.common_steps(steps[first : first + world_size]) for first in firsts]
        else:
            totals = [steps[shard] for shard in self.own_shards()]
        return _counted(self.rank_counting, min(sum(totals), ENDLESS))

    def _uneven_steps(self, epoch: int) -> int | None:
        return _counted(self.counting, self.steps_for(self.samples_in_pass(self.epoch(epoch))))


def _counted(counting: tuple[Counting, ...], steps: int | None) -> int | None:
    for node in reversed(counting):
        steps = node.size_given(steps)
    return steps


def _up_to_last_count(tail: list[OneToOne | Counting]) -> list[OneToOne | Counting]:
    """Of the pipe's last operations, last first: the takes and skips, and the maps after them."""
    nodes = list(takewhile(lambda node: not isinstance(node, Repeat), tail))
    while nodes and not isinstance(nodes[-1], Counting):
        nodes.pop()
    return nodes


def _can_move(node: Node) -> bool:
    """Whether it is a map that can run on each rank's share."""
    return isinstance(node, OneToOne) and node.can_move


def _refuse_idle_balance(graph: Graph, split: Batch | None) -> None:
    used = split.balance if split and not graph.output.sharded else None
    if any(isinstance(node, Balance) and node is not used for node in graph.nodes):
        raise ArgumentError(
            "batch: balance deals each step among the ranks, so it belongs to the last batch, "
            "with only maps, collate, take, skip and repeat after it and no sharding_filter in "
            "the pipe. Move or remove those operations, or leave out balance."
        )


def explain(plan: Plan) -> str:
    """A line for each stage, and then for each place where a rule of the optimizer applies."""
    lines = [
        f"  {name}: {', '.join(node.label for node in nodes)}"
        for name, places in plan.shortcuts.applied.items()
        for nodes in places
    ]
    if not plan.settings.optimizes:
        return f"{_stages(plan)}\nOptimizations are off, since FEEDLINE_OPTIMIZE=0."
    return "\n".join([_stages(plan), *(["Optimizations:", *lines] if lines else [])])


def _stages(plan: Plan) -> str:
    """Where each stage runs, what it reads, and its operations."""
    in_order = f"{'sequencer' if plan.needs_sequencer(False) else 'client'}, in order"
    lines: list[tuple[str, str]] = []

    def add(where: str, inputs: list[int], labels: list[str]) -> int:
        reads = [" and ".join(f"stage {number}" for number in inputs)] if inputs else []
        lines.append((where, " > ".join(reads + labels)))
        return len(lines)

    def add_makers(node: Node) -> int:
        """Add the stages that make this node's elements, and return the number of the last."""
        if node.runs_in_order:
            return add(in_order, list(map(add_makers, node.inputs)), [node.label])
        stage = plan.stages[node]
        labels = [operation.label for operation in stage.operations]
        if stage.input is None:
            return add("one worker, as a long task", [], labels)
        if stage.is_given_elements:
            where = in_order if stage.is_light else "workers, on elements"
            return add(where, [add_makers(stage.input)], labels)
        if stage.operations and (summary := stage.operations[0].summary):
            return add("workers, by block", [], [summary, *labels[1:]])
        read = [source.label for source in Graph(stage.input).nodes]
        return add("workers, by index range", [], read + labels)

    split = [f"{plan.batch.label} (the split)" if plan.batch else "(dealt to the ranks in turn)"]
    if plan.stream and plan.batch and (balance := plan.batch.balance):
        split.insert(0, balance.label)
    split += [node.label for node in reversed(plan.rank_counting + plan.counting)]
    maps = [node.label for node in plan.share_maps + plan.step_maps]
    if plan.stream is None:
        samples = [node.label for node in Graph(plan.samples).nodes]
        add("workers, by range of steps", [], samples + split + maps)
    elif plan.only_collates:
        add(in_order, [add_makers(plan.stream)], split + maps)
    else:
        steps = add(in_order, [add_makers(plan.stream)], split)
        add("workers, on this rank's share", [steps], maps)
    width = max(len(where) for where, _ in lines)
    return "\n".join(f"{n}. {where:{width}}  {what}" for n, (where, what) in enumerate(lines, 1))
