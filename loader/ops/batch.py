"""Batches, and how the samples of one step are shared among ranks."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import Any, Literal, NamedTuple

import numpy as np

from feedline.columns.values import safe_copy
from feedline.errors import ArgumentError
from feedline.graph import error_policy
from feedline.graph.contexts import EpochContext, TaskContext
from feedline.graph.failure import BadSampleError
from feedline.graph.graph import Graph
from feedline.graph.node import ENDLESS, Node
from feedline.graph.origins import BatchOrigin, as_origins
from feedline.graph.random_keys import Indices, derive
from feedline.graph.reader import Item, Run
from feedline.graph.rows import Rows, as_batch, join
from feedline.graph.sequence import Asking, IndexOp, Planned, SequenceOp, SequenceState, Stream
from feedline.ops.balance import Balance, balance_before, dealing_order
from feedline.ops.held_rows import as_batches
from feedline.ops.maps import Call
from feedline.ops.slicing import size_or_endless
from feedline.storage import overlap
from feedline.transforms.base import decodes_files

_DECODED_AT_ONCE = 16
# The files of so many such groups are fetched at a time, which bounds the threads and the memory.
_GROUPS_AHEAD = 8
# So many of them may be the next batch's.
_GROUPS_OF_NEXT = 4


def samples_at_once(source: Node) -> int | None:
    """Decoded files go a few at a time, so that they are cropped before the next. None means all.

    The optimizer has no say in this, since the global generators are seeded for each such group.
    """
    maps = (node for node in Graph(source).nodes if isinstance(node, Call) and node.name == "map")
    return _DECODED_AT_ONCE if any(decodes_files(node.function) for node in maps) else None


Last = Literal["keep", "drop", "pad", "rollover"]


class Share(NamedTuple):
    """A rank's part of a step: `samples` of them from `start`, then `padding` fillers."""

    start: int
    samples: int
    padding: int


class Ahead(NamedTuple):
    """What joins a batch's slow reads to those of the batches before and after it."""

    begun: overlap.Begun
    # Called before each of the batch's last groups, since the next batch may become known late.
    begin_next: Callable[[], None]


def share_of(samples: int, rank: int, world_size: int, pad_to: int = 1) -> Share:
    """The rank's contiguous part of a step of `samples`, spread as evenly as they go."""
    each, extra = divmod(samples, world_size)
    count = each + (rank < extra)
    return Share(rank * each + min(rank, extra), count, max(pad_to - count, 0))


class Batch(IndexOp):
    """Lists of consecutive elements. A pipe's last one is the split, where ranks get shares."""

    name = "batch"
    in_bulk = True

    def __init__(self, source: Node, batch_size: int, last: Last) -> None:
        super().__init__(source)
        if last == "rollover" and not self.random_access:
            raise ArgumentError(
                'batch: last="rollover" needs random access, which an earlier operation has lost. '
                'Use last="drop" or "pad", or put .repeat() before .batch(n).'
            )
        self.batch_size = batch_size
        self.last = last
        self.varies = last == "rollover"
        self.batched = True
        self._at_once = samples_at_once(source)

    def over(self, source: Node) -> "Batch":
        return Batch(source, self.batch_size, self.last)

    def order_arguments(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size, "last": self.last}

    @property
    def balance(self) -> Balance | None:
        return balance_before(self.input)

    def size(self, epoch: EpochContext) -> int | None:
        return self.steps(self.samples(epoch, 1), 1)

    def samples(self, epoch: EpochContext, world_size: int) -> int | None:
        """How many samples enter it, counting those rolled over from the epoch before."""
        size = size_or_endless(epoch, self.input)
        return None if size is None else size + self._carried(epoch, world_size)

    def steps(self, samples: int | None, world_size: int) -> int | None:
        if samples is None or samples == ENDLESS:
            return samples
        whole, rest = divmod(samples, self.batch_size * world_size)
        return whole + bool(rest and self.keeps_rest)

    @property
    def keeps_rest(self) -> bool:
        return self.last in ("keep", "pad")

    def share(self, epoch: EpochContext, samples: int, rank: int, world_size: int) -> Share:
        if world_size > 1 and epoch.settings.short_step == "fill":
            start = min(rank * self.batch_size, samples)
            count = min(samples - start, self.batch_size)
            return Share(start, count, self.batch_size - count)
        return share_of(samples, rank, world_size, 1 if self.last == "keep" else self.batch_size)

    def balanced(self, epoch: EpochContext, costs: Sequence[float], world_size: int) -> Indices:
        """The order of a step's samples in which the ranks' shares have about equal costs."""
        shares = (self.share(epoch, len(costs), rank, world_size) for rank in range(world_size))
        return dealing_order(costs, [share.samples for share in shares])

    def _carried(self, epoch: EpochContext, world_size: int) -> int:
        if self.last != "rollover" or self.endless:
            return 0
        return epoch.number * epoch.length(self.input) % (self.batch_size * world_size)

    def read(self, context: TaskContext, index: Indices, pass_key: int) -> Rows:
        size = self.batch_size
        if len(index) > 1 and self._may_read_together(context, index):
            positions = np.add.outer(index * size, np.arange(size)).ravel()
            members = self.input.read(context, positions, pass_key)
            return join([as_batch(members.cut(n, n + size)) for n in range(0, len(members), size)])
        return join([self.read_step(context, n * size, size, pass_key) for n in index.tolist()])

    def _may_read_together(self, context: TaskContext, index: Indices) -> bool:
        """Whether these batches are full, and none needs a seed or a list of bad samples."""
        if self._at_once or self.varies or context.on_error != "raise":
            return False
        if context.epoch.table(_follows_user_code, self):
            return False
        return (int(index.max()) + 1) * self.batch_size <= context.epoch.length(self.input)

    def reads_once(self, source: Node) -> bool:
        return self.last != "rollover" or source.endless

    def input_counts(self, epoch: EpochContext, count: int) -> list[int]:
        return [min(count * self.batch_size, epoch.length(self.input))]

    def read_step(
        self,
        context: TaskContext,
        first: int,
        most: int,
        pass_key: int,
        ranks: tuple[int, int] | None = None,
        ahead: Ahead | None = None,
    ) -> Rows:
        """One element: a batch of the step that takes up to `most` samples from `first` on.

        At the split, `ranks` are the rank and the world size.
        """
        length = context.epoch.length(self.input)
        start, index, padding = self._members(context.epoch, first, most, ranks or (0, 1))
        if ranks and ranks[1] > 1 and self.balance:
            try:
                positions = self._balanced_step(context, first, most, pass_key, ranks[1])
            except BadSampleError as error:
                keys = np.zeros(1, np.uint64)
                return Rows(keys, as_origins([BatchOrigin(index)]), [error.failure])
            offset = start - self._step(context.epoch, first, most, ranks[1]).start
            index[: len(index) - padding] = positions[offset : offset + len(index) - padding]
            ahead = None  # the next step's share isn't known yet

        def substitute(key: int) -> Rows:
            return self.input.read(context, np.array([key % length]), pass_key)

        make = error_policy.batch_of if ranks else error_policy.inner_batch_of
        with context.seeding(derive(pass_key, start)):
            members = self._read_samples(context, index, pass_key, ahead)
            return make(context, members, padding, substitute)

    def announce_step(
        self, context: TaskContext, first: int, most: int, pass_key: int, ranks: tuple[int, int]
    ) -> None:
        """Begin the first reads of a later `read_step`."""
        _, index, _ = self._members(context.epoch, first, most, ranks)
        for group in self._groups(index)[:_GROUPS_OF_NEXT]:
            self._announce(context.before_its_turn(), group, pass_key)

    def _members(
        self, epoch: EpochContext, first: int, most: int, ranks: tuple[int, int]
    ) -> tuple[int, Indices, int]:
        """Where the rank's share starts, its input positions, and how many of them are filler."""
        step = self._step(epoch, first, most, ranks[1])
        start, count, padding = self.share(epoch, len(step), *ranks)
        index = np.arange(step.start + start, step.start + start + count)
        if padding:
            index = np.concatenate([index, np.arange(padding) % epoch.length(self.input)])
        return step.start + start, index, padding

    def _step(self, epoch: EpochContext, first: int, most: int, world_size: int) -> range:
        """The input positions of all ranks' samples."""
        first -= self._carried(epoch, world_size)
        return range(first, min(first + most, epoch.length(self.input)))

    def _balanced_step(
        self, context: TaskContext, first: int, most: int, pass_key: int, world_size: int
    ) -> Indices:
        """`_step`, in the order of dealing. One batch of its samples is in memory at a time."""
        balance, step = self.balance, self._step(context.epoch, first, most, world_size)
        assert balance

        def read(index: Indices) -> Rows:
            with context.seeding(derive(pass_key, int(index[0]))):
                return _read_group(balance.input, context, index, pass_key)

        positions, size, costs = np.array(step, np.int64), self._at_once or self.batch_size, []
        for start in range(0, len(step), size):
            costs += balance.read_costs(context, partial(read, positions[start : start + size]))
        return positions[self.balanced(context.epoch, costs, world_size)]

    def full_steps(
        self, epoch: EpochContext, first: int, most: int, rank: int, world_size: int
    ) -> Indices:
        """A row of input positions for each full step from `first` on, up to `most` of them."""
        size, stride = self.batch_size, self.batch_size * world_size
        first -= self._carried(epoch, world_size)
        count = 0 if first < 0 else min(most, (epoch.length(self.input) - first) // stride)
        return np.add.outer(first + rank * size + stride * np.arange(count), np.arange(size))

    def stream(self, state: SequenceState) -> Stream:
        source = state.input()
        members: list[Item] = (yield from self._full_batches(state)) if state.in_bulk else []
        while True:
            while len(members) < self.batch_size and (item := (yield source)):
                members.append(item)
            if not members or (len(members) < self.batch_size and not self.keeps_rest):
                return
            padding = self.share(state.readers.epoch, len(members), 0, 1).padding
            yield state.assembled(members, padding)
            members = []

    def _full_batches(self, state: SequenceState) -> Generator[Any, Any, list[Item]]:
        """Returns the elements that are left at the end."""
        source, size, parts, held = state.input(), self.batch_size, list[Run](), 0

        def settle(before: int, after: int) -> None:
            source.advance(after * size - max(before * size, held))

        while run := (yield Asking(source.peek)):
            if count := (held + len(run)) // size:
                members = Run.joined([*parts, run.cut(0, count * size - held)])
                yield Planned(as_batches(state, members, np.arange(count + 1) * size), settle)
                parts, held = [], 0
            else:
                parts.append(run)
                held += len(run)
                source.advance(len(run))
        return Run.joined(parts).items() if parts else []

    def assemble(self, members: Sequence[Item], padding: int) -> tuple[Any, BatchOrigin]:
        fillers = list(islice(cycle(members), padding))
        values = [member.value for member in members]
        values += [safe_copy(filler.value) for filler in fillers]
        origins = as_origins([member.origin for member in (*members, *fillers)])
        return values, BatchOrigin(origins, padding)

    def _groups(self, index: Indices) -> list[Indices]:
        size = self._at_once or len(index)
        return [index[start : start + size] for start in range(0, len(index), size)]

    def _announce(self, context: TaskContext, group: Indices, pass_key: int) -> None:
        if group[0] >= 0:
            self.input.read_ahead(context, group, pass_key)

    def _read_samples(
        self, context: TaskContext, index: Indices, pass_key: int, ahead: Ahead | None
    ) -> Rows:
        """Slow files of the later groups are on their way while the first are decoded."""
        if not self._at_once:
            return _read_group(self.input, context, index, pass_key)
        groups, begun = self._groups(index), ahead.begun if ahead else overlap.Begun()
        unannounced, parts = iter(groups), list[Rows]()
        with overlap.reading_ahead(begun):
            for group in groups:
                for later in islice(unannounced, 1 if parts else _GROUPS_AHEAD):
                    self._announce(context, later, pass_key)
                is_near_end = len(groups) - len(parts) + _GROUPS_OF_NEXT <= _GROUPS_AHEAD
                if ahead and begun.has_slow_reads and is_near_end:
                    ahead.begin_next()
                parts.append(_read_group(self.input, context, group, pass_key))
        return join(parts)


def _follows_user_code(epoch: EpochContext, batch: Batch) -> bool:
    return any(node.user_code for node in Graph(batch).nodes)


def _read_group(source: Node, context: TaskContext, index: Indices, pass_key: int) -> Rows:
    if index[0] >= 0:
        return source.read(context, index, pass_key)
    # Negative positions were rolled over from the end of earlier epochs.
    back, index = np.divmod(index, context.epoch.length(source))
    by_epoch = []
    for epochs in np.unique(back).tolist():
        then = context.at_epoch(context.epoch.number + epochs)
        by_epoch.append(source.read(then, index[back == epochs], pass_key))
    return join(by_epoch)


class Grouping(SequenceOp):
    """Puts out lists of elements that belong together. Its input is an `Annotate`."""

    def __init__(self, pairs: Node) -> None:
        super().__init__(pairs)
        self.batched = True

    def assemble(self, members: Sequence[Item], detail: int) -> tuple[Any, BatchOrigin]:
        origin = BatchOrigin(as_origins([member.origin for member in members]))
        return [member.value[1] for member in members], origin


def as_filler(rows: Rows) -> Rows:
    """These elements, with all the members of those that are lists marked as filler."""
    if not rows.origins.dtype.hasobject or rows.origins.ndim > 1:
        return rows
    origins = [
        origin._replace(padding=len(origin.members)) if type(origin) is BatchOrigin else origin
        for origin in rows.origins
    ]
    return replace(rows, origins=as_origins(origins))
