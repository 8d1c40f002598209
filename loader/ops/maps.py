"""The one-to-one operations."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from feedline import arguments, batchify, transforms
from feedline.batchify.base import WHOLE_SAMPLE, FieldBatchify
from feedline.batchify.packed import call_with_filler
from feedline.columns.kinds import Ragged
from feedline.columns.values import like, safe_copy
from feedline.errors import ArgumentError
from feedline.graph.calls import call_each, call_whole
from feedline.graph.concurrency import MayOverlap, then
from feedline.graph.contexts import TaskContext
from feedline.graph.failure import Failure
from feedline.graph.node import Node, OneToOne, function_name
from feedline.graph.origins import BatchOrigin
from feedline.graph.random_keys import Indices, keyed_generators
from feedline.graph.rows import Rows

# A union of the two would be built anew for each sample.
_SEQUENCES = list, tuple


class Columns:
    """Which fields of a sample a function is given, and where its result goes."""

    def __init__(self, operation: str, input_col: Any, output_col: Any = None) -> None:
        if input_col is None and output_col is not None:
            raise ArgumentError(f"{operation}: output_col needs an input_col to go with it.")
        self._inputs = list(input_col) if isinstance(input_col, list | tuple) else [input_col]
        outputs = list(output_col) if isinstance(output_col, list | tuple) else [output_col]
        if len(outputs) != 1 or not self._inputs:
            raise ArgumentError(f"{operation}: give at least one input_col and one output_col.")
        self._output = outputs[0]
        self._is_list = isinstance(input_col, list | tuple)
        self.are_several = len(self._inputs) > 1

    def needed_key(self, sample: Any) -> Any:
        """The key of the one field that is changed in place, if nothing else could have found it.

        Any other form of `input_col` is a choice, and says that the other fields are to stay.
        """
        is_choice = self._is_list or self._output is not None or self._inputs == ["data"]
        return None if is_choice or not isinstance(sample, Mapping) else self._inputs[0]

    def pick_named(self, sample: Any) -> dict[Any, Any]:
        names = getattr(sample, "_fields", None) if isinstance(sample, tuple) else None
        places = self._positions(sample)
        return {names[place] if names else place: sample[place] for place in places}

    def put_each(self, sample: Any, results: list[Any]) -> Any:
        """A copy of the sample with each result of `pick_named`'s fields in that field's place."""
        if self._output is not None:
            return self.put(sample, tuple(results))
        changed = _changeable(sample)
        for place, result in zip(dict.fromkeys(self._positions(sample)), results, strict=True):
            changed[place] = result
        return like(sample, changed) if isinstance(sample, _SEQUENCES) else changed

    def pick(self, sample: Any) -> list[Any]:
        return [sample[place] for place in self._positions(sample)]

    def _positions(self, sample: Any) -> list[Any]:
        if not isinstance(sample, _SEQUENCES):
            return self._inputs
        return [_position(sample, column) for column in self._inputs]

    def put(self, sample: Any, result: Any) -> Any:
        """A copy of the sample with the result in its place."""
        first, *others = self._positions(sample)
        changed, is_sequence = _changeable(sample), isinstance(sample, _SEQUENCES)
        if self._output is None:
            changed[first] = result
            if others:
                spent = [column for column in dict.fromkeys(others) if column != first]
                for column in sorted(spent, reverse=True) if is_sequence else spent:
                    del changed[column]
        elif is_sequence and self._output == -1:
            changed.append(result)
        else:
            changed[_position(sample, self._output)] = result
        if isinstance(sample, tuple) and len(changed) != len(sample):
            return tuple(changed)  # a named tuple's names no longer fit
        return like(sample, changed) if is_sequence else changed


def _changeable(sample: Any) -> Any:
    if type(sample) is dict:
        return sample.copy()
    if isinstance(sample, _SEQUENCES):
        return list(sample)
    is_view = isinstance(sample, Mapping) and not hasattr(sample, "__setitem__")
    return dict(sample) if is_view else copy.copy(sample)


def _position(sample: Any, column: Any) -> Any:
    if not isinstance(sample, _SEQUENCES):
        return column
    if isinstance(column, str) and column in getattr(sample, "_fields", ()):
        return sample._fields.index(column)  # type: ignore[union-attr]
    return range(len(sample))[column]


class Call(OneToOne, MayOverlap):
    """An operation that calls one function."""

    # Whether its function may be an `async def`.
    _awaits = False

    def __init__(self, source: Node, function: Any, concurrency: int | None = None) -> None:
        super().__init__(source)
        self.function = arguments.function(f"{self.name}: fn", function, self._awaits)
        self._set_concurrency(self.name, function, concurrency)
        is_known = isinstance(function, transforms.BatchTransform | batchify.BatchifyFunction)
        self.user_code = () if is_known and function.builtin else (function,)

    @property
    def label(self) -> str:
        return f"{self.name}({function_name(self.function)})"

    def _call_each(self, context: TaskContext, function: Callable[[Any], Any], rows: Rows) -> Rows:
        """Where the elements are batches, `Packed` learns of their filler."""
        origins = rows.origins.tolist() if self.input.batched else ()
        padded = {
            id(batch): origin.padding
            for batch, origin in zip(rows.values, origins, strict=False)
            if type(origin) is BatchOrigin and origin.padding
            if isinstance(batch, list) and len(batch) == len(origin.members)
        }

        if padded and self.is_async:
            from feedline.graph.event_loop import as_task  # asyncio takes long to import

            function = partial(as_task, function)

        def call(batch: Any) -> Any:
            if count := padded.get(id(batch)):
                return call_with_filler(function, batch, count, keeps_order=not self.user_code)
            return function(batch)

        return rows.with_values(call_each(context, self, call if padded else function, rows))

    def _call_drawing(self, context: TaskContext, function: Callable[..., Any], rows: Rows) -> Rows:
        """The function is also given a generator, seeded for that element and epoch."""
        generators = keyed_generators(context.epoch.key(self), rows.keys)
        pairs = (
            value if type(value) is Failure else (value, generator)
            for value, generator in zip(rows.values, generators, strict=True)
        )
        return rows.with_values(call_each(context, self, lambda pair: function(*pair), rows, pairs))


class Map(Call):
    name = "map"
    _awaits = True

    def __init__(
        self,
        source: Node,
        function: Any,
        columns: Columns | None = None,
        concurrency: int | None = None,
    ) -> None:
        super().__init__(source, function, concurrency)
        self._columns = columns

    def apply(self, context: TaskContext, rows: Rows) -> Rows:
        function = self._call_on_columns if self._columns else self.function
        return self._call_each(context, function, rows)

    def _call_on_columns(self, sample: Any) -> Any:
        assert self._columns
        result = self.function(*self._columns.pick(sample))
        if self.is_async:
            return then(result, partial(self._columns.put, sample))
        return self._columns.put(sample, result)


class RandomMap(Call):
    """A map whose function is also given a generator, seeded for that element and epoch."""

    name = "random_map"
    _awaits = True
    varies = True

    def apply(self, context: TaskContext, rows: Rows) -> Rows:
        return self._call_drawing(context, self.function, rows)


class Annotate(Call):
    """Pairs each element with what a function says of it, for the operation that follows."""

    is_auxiliary = True

    def __init__(self, source: Node, name: str, function: Any, argument: str = "fn") -> None:
        """`argument` is what the user's call names the function."""
        self.name = name
        super().__init__(source, arguments.function(f"{name}: {argument}", function))

    def apply(self, context: TaskContext, rows: Rows) -> Rows:
        return rows.with_values(call_each(context, self, self.annotated, rows))

    def annotated(self, value: Any) -> Any:
        return self.function(value), value


class Fork(OneToOne):
    """The point up to which several branches see the same samples and the same draws."""

    name = "fork"
    can_move = False

    def read(self, context: TaskContext, index: Indices, pass_key: int) -> Rows:
        # Branches that are read together, as by `zip`, share one read.
        request = context.epoch.number, pass_key, index.tobytes()
        if context.forked.get(self, (None,))[0] != request:
            with context.seeding(None):
                context.forked[self] = request, self.input.read(context, index, pass_key)
        return context.forked[self][1].copied()

    def apply(self, context: TaskContext, rows: Rows) -> Rows:
        return rows


class Collate(Call):
    """Turns each batch, a list of samples, into what the model takes, such as stacked arrays."""

    name = "collate"

    def __init__(self, source: Node, function: Callable[[Sequence[Any]], Any]) -> None:
        super().__init__(source, function)
        self.batched = False
        self.only_stacks = type(function) is batchify.Stack

    def apply(self, context: TaskContext, rows: Rows) -> Rows:
        shortcuts = context.epoch.shortcuts
        if rows.columns is not None and self in shortcuts.stacked:
            return rows
        function, batches = self.function, rows.batches or ()
        takes_columns = isinstance(function, FieldBatchify) and not self.user_code
        finish = _parted_from_samples if self in shortcuts.uncopied else _unchanged
        if takes_columns and batches and all(batch.columns is not None for batch in batches):

            def collate() -> list[Any]:
                columns = (batch.columns for batch in batches)
                return [finish(function.combine_column(each, WHOLE_SAMPLE)) for each in columns]

            # Only `_call_each` tells `Packed` of filler.
            has_filler = any(getattr(origin, "padding", 0) for origin in rows.origins)
            if (self.only_stacks or not has_filler) and (
                collated := call_whole(context, self, collate, rows.keys)
            ):
                return rows.with_values(collated)
        return self._call_each(context, lambda batch: finish(self._collate(batch)), rows)

    def _collate(self, batch: Any) -> Any:
        if not self.user_code and not isinstance(batch, list | tuple):
            raise TypeError(
                f"collate needs a list of samples, not one {type(batch).__name__}. "
                "Put .batch(n) before it."
            )
        return self.function(batch)


def _unchanged(batch: Any) -> Any:
    return batch


def _parted_from_samples(batch: Any) -> Any:
    """A built-in batchify function makes new arrays of numbers, but passes other objects on."""
    kind = type(batch)
    if kind is Ragged or (kind is np.ndarray and not batch.dtype.hasobject):
        return batch
    if kind is dict:
        return {key: _parted_from_samples(field) for key, field in batch.items()}
    if kind is tuple or (isinstance(batch, tuple) and hasattr(batch, "_make")):
        return like(batch, map(_parted_from_samples, batch))
    return safe_copy(batch)
