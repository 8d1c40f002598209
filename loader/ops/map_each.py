"""`map_each`: a map over the members of each list, in which a failure is one bad sample."""

from dataclasses import replace
from typing import Any

import numpy as np

from feedline import transforms
from feedline.errors import ArgumentError
from feedline.graph import error_policy
from feedline.graph.calls import call_each, failure
from feedline.graph.contexts import TaskContext
from feedline.graph.failure import Failure
from feedline.graph.node import Node, function_name
from feedline.graph.origins import BatchOrigin, as_origins
from feedline.graph.random_keys import derive_each
from feedline.graph.rows import Rows, join
from feedline.ops.batch import Batch, Grouping
from feedline.ops.maps import Call, Map
from feedline.ops.packing.samples import PackSamples
from feedline.ops.slicing import Counting
from feedline.ops.transforming import map_node, refuse_concurrent_transform, taking_arrays
from feedline.transforms.base import RandomTransform


def map_each_node(source: Node, function: Any, concurrency: int | None = None) -> Node:
    function = taking_arrays(function)
    refuse_concurrent_transform("map_each", function, concurrency)
    if isinstance(function, transforms.Compose):
        for step in function.steps:
            source = map_each_node(source, step)
        return source
    is_transform = isinstance(function, transforms.Transform)
    if getattr(function, "_takes_batches", False) or (
        isinstance(function, transforms.BatchTransform) and not is_transform
    ):
        name = function_name(function)
        raise ArgumentError(f"map_each: {name} transforms whole batches. Use .map({name}(...)).")
    return _before_batch(source, function, concurrency) or MapEach(source, function, concurrency)


def _before_batch(node: Node, function: Any, concurrency: int | None) -> Node | None:
    """The same as a map before `batch`, where `on_error` has all samples to choose from."""
    if isinstance(node, Counting):
        earlier = _before_batch(node.input, function, concurrency)
        return earlier and node.with_inputs(earlier)
    if not isinstance(node, Batch):
        return None
    if isinstance(function, transforms.Transform):
        return node.over(map_node(node.input, function, None))
    return node.over(_MapBeforeBatch(node.input, function, None, concurrency))


class _MapBeforeBatch(Map):
    name = "map_each"


class MapEach(Call):
    """Calls a function on each member of each list, and applies `on_error` within that list."""

    name = "map_each"
    _awaits = True

    def __init__(self, source: Node, function: Any, concurrency: int | None = None) -> None:
        super().__init__(source, function, concurrency)
        self.varies = isinstance(function, RandomTransform)
        self._is_traceable = _keeps_members(source)
        self._has_full_lists = _are_packed(source)

    @property
    def can_move(self) -> bool:  # type: ignore[override]
        # A shard shares no work with others, so nothing is saved after the split. Before it, a list
        # whose members all fail can be left out, and a later `take` still counts true.
        return not self.sharded

    @property
    def key_name(self) -> str:
        return function_name(self.function) if self.varies else self.name

    def apply(self, context: TaskContext, rows: Rows) -> Rows:
        if not len(rows):
            return rows
        lists = join([self._mapped(context, rows.cut(n, n + 1)) for n in range(len(rows))])
        return Rows(rows.keys, lists.origins, lists.values, positions=rows.positions)

    def _mapped(self, context: TaskContext, row: Rows) -> Rows:
        (values,), (origin,) = row.values, row.origins.tolist()
        row = Rows(row.keys, row.origins, [values])
        if type(values) is Failure:
            return row
        if not isinstance(values, list):
            error = TypeError(
                f"it needs a list, not a {type(values).__name__}. Put it after batch, "
                "batch_by_size, pack_samples, bucket_by_length or groupby without keep_key, and "
                "before collate."
            )
            return row.with_values([failure(context, error, self, origin)])
        if not values:
            return row
        is_traced = self._is_traceable and isinstance(origin, BatchOrigin)
        is_traced = is_traced and len(origin.members) == len(values)
        keys = derive_each(int(row.keys[0]), np.arange(len(values)))
        origins = origin.members if is_traced else as_origins([origin] * len(values))
        members = self._results(context, Rows(keys, origins, values))
        if not is_traced:
            for place, bad in members.failures().items():
                text = f"{bad.message} (in item {place} of a list that was made from this sample)"
                members.values[place] = replace(bad, message=text)
        on_error = context.on_error
        if self._has_full_lists and on_error == "replace":  # a copy of another might not fit
            context.on_error = "skip"
        batch = error_policy.list_of(context, members, origin.padding if is_traced else 0)
        context.on_error = on_error
        return batch if is_traced else row.with_values(batch.values)

    def _results(self, context: TaskContext, members: Rows) -> Rows:
        function = self.function
        if isinstance(function, RandomTransform):
            return self._call_drawing(context, function._apply_random, members)
        call = function.apply if isinstance(function, transforms.Transform) else function
        return members.with_values(call_each(context, self, call, members))


def _are_packed(node: Node) -> bool:
    if isinstance(node, Batch | Grouping) or not node.batched:
        return isinstance(node, PackSamples)
    return any(map(_are_packed, node.inputs))


def _keeps_members(node: Node) -> bool:
    """Whether its lists are in the order in which they were gathered, so that origins fit them."""
    if isinstance(node, Batch | Grouping) or not node.batched:
        return node.batched
    if isinstance(node, MapEach):
        return node._is_traceable
    if isinstance(node, Call) and not node.is_auxiliary:
        is_one_by_one = isinstance(node.function, transforms.Transform)
        if not is_one_by_one or getattr(node.function, "_takes_batches", False):
            return False
    return all(map(_keeps_members, node.inputs))
