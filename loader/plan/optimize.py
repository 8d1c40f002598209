"""The optimizer: named rules that run once for a plan, and choose faster ways to run its nodes.

No rule changes the graph or any result. To add one, write a function that takes the `Optimizer`,
notes its choice in `shortcuts` and yields the nodes concerned, and list it in `RULES`, here or in
`image_rules.py`.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.batchify.containers import rebuild
from feedline.columns.deferred import Deferred, deferred
from feedline.columns.kinds import are_arrays
from feedline.errors import ArgumentError
from feedline.graph.calls import call_whole
from feedline.graph.contexts import TaskContext
from feedline.graph.node import Node
from feedline.graph.rows import Rows
from feedline.ops.batch import Batch, samples_at_once
from feedline.ops.cache import Cache
from feedline.ops.combining import Concat
from feedline.ops.elements import Filter
from feedline.ops.maps import Collate
from feedline.ops.sampling import Reorder
from feedline.ops.sharding import ShardingFilter
from feedline.ops.slicing import Counting
from feedline.ops.sources import Source
from feedline.ops.transforming import TransformCall
from feedline.ops.window_rows import StackWindows
from feedline.ops.windowing import IndexedWindow, Window
from feedline.transforms import Normalize
from feedline.transforms.companions import fields_in, shape_of

if TYPE_CHECKING:
    from feedline.plan.plan import Plan

# For each place where a rule applies, the nodes that run differently there.
Places = Iterator[Sequence[Node]]
Rule = Callable[["Optimizer"], Places]


def is_switched_on() -> bool:
    if (value := os.environ.get("FEEDLINE_OPTIMIZE", "")) not in ("", "0", "1"):
        raise ArgumentError(f"FEEDLINE_OPTIMIZE must be 0 or 1, not {value!r}.")
    return value != "0"


def optimize(plan: "Plan") -> None:
    """Fill in `plan.shortcuts`. A later rule may replace what an earlier one chose for a node."""
    optimizer, rules = Optimizer(plan), RULES
    packages = {type(node.function).__module__.split(".")[1] for node in optimizer.transforms}
    if "vision" in packages:
        from feedline.plan import image_rules  # most pipes have no images

        rules = RULES | image_rules.RULES
    if {"video", "vision"} <= packages:
        from feedline.plan import video_rules

        rules = rules | video_rules.RULES
    for name, rule in rules.items():
        if places := list(rule(optimizer)):
            plan.shortcuts.applied[name] = places


class Optimizer:
    """What rules may ask about a plan."""

    def __init__(self, plan: "Plan") -> None:
        self.plan = plan
        self.shortcuts = plan.shortcuts
        # The maps of built-in transforms that change one field of one sample at a time.
        self.transforms = [
            node
            for node in plan.graph.nodes
            if isinstance(node, TransformCall) and not (node.user_code or node.batched)
            if not (node.columns and node.columns.are_several)
        ]
        chains: list[Sequence[Node | None]] = [stage.before for stage in plan.stages.values()]
        chains += (*plan.share_maps, plan.batch), plan.step_maps
        self._neighbours = {pair for chain in chains for pair in pairwise(chain)}

    def maps_of(self, *kinds: type) -> list[TransformCall]:
        return [node for node in self.transforms if type(node.function) in kinds]

    def reader(self, node: Node) -> Node | None:
        """The only node that gets this node's elements, if it does so within the same task."""
        reader, *others = self.plan.graph.consumers[node] or [node]
        is_in_task = reader.random_access or (node, reader) in self._neighbours
        return reader if is_in_task and reader is not node and not others else None

    def next_transform(self, node: Node) -> TransformCall | None:
        """The first node to look at this node's elements, if it is one of `transforms`."""
        reader = self.reader(node)
        while isinstance(reader, Reorder):
            reader = self.reader(reader)
        return next((each for each in self.transforms if each is reader), None)

    def stack_of(self, batch: Node | None) -> Collate | None:
        """If it is a batch that nothing sees but the default collate, in the same task: that."""
        collate = self.collate_of(batch) if isinstance(batch, Batch) else None
        return collate if collate and collate.only_stacks else None

    def collate_of(self, lists: Node | None) -> Collate | None:
        """If it makes batches or windows that nothing sees but a collate in the same task: that."""
        if not isinstance(lists, Batch | IndexedWindow):
            return None
        if isinstance(lists, IndexedWindow) and not lists.random_access:
            return None
        readers = self.plan.step_maps[:1] if lists is self.plan.batch else [self.reader(lists)]
        return next((reader for reader in readers if isinstance(reader, Collate)), None)


def _collate_at_the_split(optimizer: Optimizer) -> Places:
    """Built-in collation costs less than sending a stream's samples to a worker for it."""
    plan = optimizer.plan
    maps = [*plan.share_maps, *plan.step_maps]
    if plan.stream and maps and all(isinstance(n, Collate) and not n.user_code for n in maps):
        yield maps


def _stack_before_sending(optimizer: Optimizer) -> Places:
    """Workers send small samples as columns, from which batches are cut."""
    plan = optimizer.plan
    collate = optimizer.stack_of(plan.batch)
    if collate and plan.stream and plan.stream in plan.stages and not plan.share_maps:
        yield [plan.stream, collate]


def _read_many_batches(optimizer: Optimizer) -> Places:
    """One read makes many steps, which spreads the interpreter's overhead over them."""
    plan = optimizer.plan
    if plan.stream or len(plan.step_maps) != 1 or not isinstance(plan.step_maps[0], Collate):
        return
    # The global generators are seeded once a batch for the user's code. Decoded files are never
    # stacked, and an attempt would decode a task's files twice.
    if plan.batch and not plan.has_user_code and not samples_at_once(plan.samples):
        yield [plan.batch, *plan.step_maps]


def _collate_without_copies(optimizer: Optimizer) -> Places:
    """Samples in memory are copied once, into their batch, if no other code sees them first."""
    for node in optimizer.plan.graph.nodes:
        if not (isinstance(node, Cache) or (isinstance(node, Source) and node.can_lend)):
            continue
        batch = optimizer.reader(node)
        while isinstance(batch, Reorder | Counting | Concat | ShardingFilter):
            batch = optimizer.reader(batch)
        collate = optimizer.collate_of(batch)
        if batch and batch.random_access and collate and not collate.user_code:
            optimizer.shortcuts.uncopied.update((node, collate))
            yield [node, collate]


def _filter_without_sending(optimizer: Optimizer) -> Places:
    """Large samples in memory stay there until their batch is made, if only filters see them."""
    plan, last = optimizer.plan, optimizer.plan.stream
    if not (last and plan.batch) or plan.batch.balance:
        return
    stage = plan.stages.get(_before_index_operations(last))
    if not (stage and stage.input and stage.before) or stage.expansion or stage.concurrent:
        return
    source = _before_index_operations(stage.input)
    only_filters = all(isinstance(node, Filter) and not node.is_async for node in stage.before)
    if not (only_filters and isinstance(source, Source) and source.is_in_memory):
        return
    if any(type(each) is not range for each in source.columns):
        optimizer.shortcuts.lenders[stage.output] = source
        if plan.only_collates and plan.step_maps and not plan.share_maps:
            optimizer.shortcuts.uncopied.add(plan.step_maps[0])
        yield [source, *stage.before]


def _before_index_operations(node: Node) -> Node:
    while isinstance(node, Reorder | Counting):
        node = node.input
    return node


def _stack_whole_windows(optimizer: Optimizer) -> Places:
    """Many windows are gathered as one array for each field, if no other code sees them first."""
    for node in optimizer.plan.graph.nodes:
        if isinstance(node, Window) and (collate := _stack_of_windows(optimizer, node)):
            optimizer.shortcuts.stacked.update((node, collate))
            yield [node, collate]


def _stack_of_windows(optimizer: Optimizer, node: Node) -> StackWindows | None:
    """It may run in another task, since it takes stacked windows and lists alike."""
    while len(readers := optimizer.plan.graph.consumers[node]) == 1:
        (node,) = readers
        if not isinstance(node, Reorder | Counting | Concat | ShardingFilter | Batch):
            return node if isinstance(node, StackWindows) else None
    return None


def _normalize_columns(optimizer: Optimizer) -> Places:
    """Where samples come as stacked arrays, the arithmetic is done as those are copied."""
    for node in optimizer.maps_of(Normalize):
        gets_list = isinstance(node.input, TransformCall | Collate)
        if not node.columns and (not gets_list or node.input in optimizer.shortcuts.apply):
            optimizer.shortcuts.apply[node] = partial(_normalized_rows, node)
            yield [node]


def _normalized_rows(node: TransformCall, context: TaskContext, rows: Rows) -> Rows:
    if rows.columns is not None and are_arrays(rows.columns):
        normalize = partial(_normalized_columns, node.function, rows.columns)
        if (columns := call_whole(context, node, normalize, rows.keys)) is not None:
            return rows.with_columns(columns)
    return node.apply_plainly(context, rows)


def _normalized_columns(normalize: Normalize, columns: Any) -> Any | None:
    key = None if isinstance(columns, Deferred) else normalize._data_key(columns)
    data = columns if key is None else columns[key]
    if not isinstance(data, np.ndarray | Deferred):
        return None
    operations = normalize._operations(data.shape[1:], data.dtype)
    result = deferred(data).then(operations[0][1].dtype, *operations)
    if key is None:
        return result
    # Only single samples show whether several fields of images are views, to be changed alike.
    if sum(len(shape_of(value)) > 3 for _, _, value in fields_in(columns)) > 1:
        return None
    return rebuild(columns, dict(enumerate(columns) if key == 0 else columns) | {key: result})


# The transforms of images and sound that neither write to their data nor return a view of it.
_ONLY_READ = "Resize", "CenterCrop", "RandomCrop", "RandomResizedCrop"


def _read_cache_in_place(optimizer: Optimizer) -> Places:
    """A crop or resize reads its data in the cache's own memory, and no copy is made for it."""
    for node in optimizer.plan.graph.nodes:
        reader = optimizer.next_transform(node) if isinstance(node, Cache) else None
        if reader and not reader.columns and type(reader.function).__name__ in _ONLY_READ:
            optimizer.shortcuts.lend[node] = np.asarray
            yield [node, reader]


RULES: dict[str, Rule] = {
    "collate at the split": _collate_at_the_split,
    "stack before sending": _stack_before_sending,
    "read many batches at once": _read_many_batches,
    "collate without copies": _collate_without_copies,
    "filter without sending": _filter_without_sending,
    "stack whole windows": _stack_whole_windows,
    "normalize whole columns": _normalize_columns,
    "read the cache in place": _read_cache_in_place,
}
