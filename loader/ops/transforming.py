"""Transforms as nodes."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from feedline import arguments, batchify, transforms
from feedline.columns import kinds
from feedline.columns.bulk import BulkFunction
from feedline.errors import ArgumentError
from feedline.graph.calls import call_whole
from feedline.graph.concurrency import refuse_concurrency
from feedline.graph.contexts import TaskContext
from feedline.graph.node import Node, function_name
from feedline.graph.rows import Rows
from feedline.ops.batch import Batch
from feedline.ops.maps import Call, Collate, Columns, Map, RandomMap
from feedline.transforms.base import RandomTransform
from feedline.transforms.compose import applied_together, has_only_array_images, ignores_arrays
from feedline.transforms.field_names import DATA_NAMES

_LAMBDAS = transforms.Lambda, transforms.TensorLambda, transforms.BatchLambda


class BareV2:
    """The transform itself on tensors and Pillow images, and `vision.Torchvision` on arrays."""

    def __init__(self, transform: Any) -> None:
        from feedline.vision import Torchvision  # most pipes have no images

        self.__name__ = type(transform).__name__
        self._transform = transform
        self.wrapped = Torchvision(transform)

    def __call__(self, *inputs: Any) -> Any:
        if has_only_array_images(inputs):
            return self.wrapped.apply(*inputs)
        return self._transform(*inputs)


def taking_arrays(function: Any) -> Any:
    """The function, with each v2 transform in it that would pass over arrays made a `BareV2`."""
    if ignores_arrays(function):
        return BareV2(function)
    if isinstance(function, transforms.Compose):
        steps = tuple(map(taking_arrays, function.steps))
        if steps != function.steps:
            function = copy.copy(function)
            function.steps = steps
    elif isinstance(function, _LAMBDAS) and ignores_arrays(function.fn):
        function = copy.copy(function)
        function.fn = BareV2(function.fn)
    return function


class TransformCall(Call):
    """A map of a transform, which the optimizer may give a faster way to its results."""

    name = "map"
    # How a function of one element is called: with or without a generator.
    _call = Call._call_each

    def __init__(self, source: Node, transform: Any, columns: Columns | None) -> None:
        super().__init__(source, transform)
        self.columns = columns

    def apply(self, context: TaskContext, rows: Rows) -> Rows:
        return context.epoch.shortcuts.apply.get(self, self.apply_plainly)(context, rows)

    def apply_plainly(self, context: TaskContext, rows: Rows) -> Rows:
        return self._call(context, self._of_element(), rows)

    def _of_element(self) -> Callable[..., Any]:
        """What transforms one element. It is chosen once a task, to keep each call short."""
        raise NotImplementedError

    def apply_changing(self, change: Callable[..., Any], context: TaskContext, rows: Rows) -> Rows:
        """With `change` in place of what the transform does to an example's data."""
        if self.columns is None:
            return self._call(context, partial(_data_changed, self.function, change), rows)
        return self._call(context, partial(self._columns_changed, self.columns, change), rows)

    def takes_result_of(self, earlier: "TransformCall") -> bool:
        """Whether it replaces the very field that the earlier map has written."""
        own, other = self.columns, earlier.columns
        if own is None or other is None:
            return own is other
        written = other._inputs if other._output is None else [other._output]
        return own._inputs == written and own._output is None

    def _columns_changed(self, columns: Columns, change: Any, example: Any, *rng: Any) -> Any:
        change = change if isinstance(example, (tuple, dict)) else None

        def one(value: Any) -> Any:
            return _data_changed(self.function, change, value, *rng)

        return _on_columns(columns, self.function, example, one, None)


def _data_changed(transform: Any, change: Any, value: Any, *rng: Any) -> Any:
    if change and _may_hold_deferred(value):
        return transform._with_data_changed(value, change, *rng)
    return transform._apply_random(value, *rng) if rng else transform.apply(value)


def _may_hold_deferred(value: Any) -> bool:
    """Whether its data is sure to be found: `Stack` opens tuples and dicts, but not every list."""
    if isinstance(value, tuple):
        return not (value and isinstance(value[0], list))
    if isinstance(value, dict):
        if "data" in value:
            return not isinstance(value["data"], list)
        return not any(map(isinstance, map(value.get, DATA_NAMES), repeat(list)))
    return type(value) is np.ndarray or not isinstance(value, (list, Mapping))


class TransformMap(TransformCall):
    """Applies a `Transform` to each example, or a `BatchTransform` to each batch."""

    def __init__(self, source: Node, transform: Any, columns: Columns | None) -> None:
        super().__init__(source, transform, columns)
        steps = transform.steps if isinstance(transform, transforms.Compose) else ()
        # Such steps draw from NumPy's global generator, which is seeded only for users' code.
        if any(isinstance(step, RandomTransform) for step in steps):
            self.user_code = (transform,)

    def _of_element(self) -> Callable[..., Any]:
        transform, columns = self.function, self.columns
        if not isinstance(transform, transforms.Transform):
            return transform.apply_batch  # type: ignore[no-any-return]

        def of_fields(example: Any) -> Any:
            assert columns
            return _on_columns(columns, transform, example, transform.apply, None)

        def of_batch(batch: Any) -> Any:
            if not isinstance(batch, list):
                return of_example(batch)
            return list(map(of_fields, batch)) if columns else transform.apply_batch(batch)

        of_example = of_fields if columns else transform.apply
        return of_batch if self.batched else of_example


class RandomTransformMap(TransformCall, RandomMap):
    """Applies a `RandomTransform`, with a generator keyed by each example's position."""

    _call = Call._call_drawing

    @property
    def key_name(self) -> str:
        return function_name(self.function)

    def _of_element(self) -> Callable[..., Any]:
        transform, columns, draw = self.function, self.columns, self.function._apply_random

        def of_fields(example: Any, rng: np.random.Generator) -> Any:
            assert columns
            return _on_columns(columns, transform, example, lambda value: draw(value, rng), rng)

        def of_batch(batch: Any, rng: np.random.Generator) -> Any:
            if not isinstance(batch, list):
                return of_example(batch, rng)
            return [of_example(example, rng) for example in batch]

        of_example = of_fields if columns else draw
        return of_batch if self.batched and not transform._takes_batches else of_example


def _on_columns(
    columns: Columns, function: Any, sample: Any, one: Callable[..., Any], rng: Any
) -> Any:
    """The sample after a transform of these fields. `one` transforms a single field."""
    if columns.are_several and hasattr(function, "_apply_together"):
        results = applied_together([function], columns.pick_named(sample), rng)
        return columns.put_each(sample, results)
    fields = columns.pick(sample)
    for step in function.steps if transforms.Compose in type(function).__mro__ else (function,):
        # A second map, for the mask, would draw differently.
        moves = getattr(step, "_moves_data", False) and isinstance(step, RandomTransform)
        if moves and (key := columns.needed_key(sample)) is not None:
            step._check_others(sample, [(key,)])
    return columns.put(sample, one(*fields))


class _BareV2Map(Map):
    """A torchvision transform of some fields, which is `vision.Torchvision` on NumPy images."""

    def _call_on_columns(self, sample: Any) -> Any:
        assert self._columns
        if not has_only_array_images(tuple(self._columns.pick(sample))):
            return super()._call_on_columns(sample)
        wrapped = self.function.wrapped
        return _on_columns(self._columns, wrapped, sample, wrapped.apply, None)


class BulkMap(Map):
    """Applies a built-in function to all of a task's rows at once."""

    def __init__(self, source: Node, function: BulkFunction, columns: Columns | None) -> None:
        super().__init__(source, function, columns)
        if type(function).__module__.startswith("feedline."):
            self.user_code = ()

    def apply(self, context: TaskContext, rows: Rows) -> Rows:
        # A subclass of the user's may have changed what a single call does.
        if len(rows) and not self.user_code and not rows.failures():
            done = call_whole(context, self, partial(self._whole, rows), rows.keys)
            if done is not None:
                return done
        return super().apply(context, rows)

    def _whole(self, rows: Rows) -> Rows:
        elements = kinds.Objects(rows.values) if rows.columns is None else rows.columns
        if self._columns is None:
            return rows.with_columns(self.function.apply_columns(elements))
        if isinstance(elements, dict | tuple):
            results = self.function.apply_columns(*self._columns.pick(elements))
            return rows.with_columns(self._columns.put(elements, results))
        fields = [field for (field,) in map(self._columns.pick, rows.values)]
        results = kinds.unstack(self.function.apply_columns(kinds.Objects(fields)))
        return rows.with_values(list(map(self._columns.put, rows.values, results)))


def refuse_concurrent_transform(operation: str, function: Any, concurrency: int | None) -> None:
    """Transforms compute, and some of them seed generators that all threads share."""
    if isinstance(
        function, BareV2 | BulkFunction | transforms.BatchTransform | transforms.Transform
    ):
        name = function_name(function)
        for method in ("apply", "apply_batch"):
            arguments.refuse_async(f"{operation}: {name}.{method}", getattr(function, method, None))
        remedy = "Do the waiting in a map of a plain function, and give that the concurrency."
        refuse_concurrency(operation, concurrency, f"to a transform such as {name}. {remedy}")


def map_node(
    source: Node, function: Any, columns: Columns | None, concurrency: int | None = None
) -> Node:
    """The node for `pipe.map`, which depends on what kind of function it is given."""
    function = taking_arrays(function)
    refuse_concurrent_transform("map", function, concurrency)
    if isinstance(function, BareV2):
        return _BareV2Map(source, function, columns)
    if isinstance(function, BulkFunction):
        return BulkMap(source, function, columns)
    if isinstance(function, transforms.Compose) and columns is None:
        for step in function.steps:
            source = map_node(source, step, None)
        return source
    if isinstance(function, transforms.Transform):
        is_one_by_one = type(function).apply_batch is transforms.Transform.apply_batch
        is_one_by_one &= not getattr(function, "_takes_batches", False)
        if isinstance(source, Batch) and is_one_by_one:
            # Transforming the samples before they are batched gives the same result, and lets
            # whole-array speed-ups and `on_error` apply.
            return source.over(map_node(source.input, function, columns))
        node = RandomTransformMap if isinstance(function, RandomTransform) else TransformMap
        return node(source, function, columns)
    if not isinstance(function, transforms.BatchTransform) or columns is not None:
        return Map(source, function, columns, concurrency)
    if not source.batched:
        name = function_name(function)
        raise ArgumentError(
            f"map: {name} transforms whole batches, but these elements are not batches. "
            f"Put .batch(n) before .map({name}(...)), and any .collate() after it."
        )
    if type(function) is transforms.Stack:
        return collate_node(source, batchify.Stack())
    return TransformMap(source, function, None)


def collate_node(source: Node, function: Any) -> Collate:
    if type(function) is batchify.Stack and isinstance(source, Batch):
        source = source.over(own) if (own := _copy_of_to_tensor(source.input)) else source
    return Collate(source, function)


def _copy_of_to_tensor(node: Node) -> TransformMap | None:
    """A last `ToTensor` and any `Normalize` after it: saved states list them for each `collate`."""
    if not isinstance(node, TransformMap) or node.user_code or node.batched:
        return None
    if node.columns and node.columns.are_several:
        return None
    if type(node.function) is transforms.Normalize:
        earlier = _copy_of_to_tensor(node.input)
        return node.with_inputs(earlier) if earlier and node.takes_result_of(earlier) else None
    return node.with_inputs(node.input) if function_name(node.function) == "ToTensor" else None
