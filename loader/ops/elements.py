"""The element operations, which make any number of outputs from each element and keep nothing."""

import reprlib
from collections.abc import Iterable, Mapping
from itertools import compress
from typing import Any

import numpy as np

from feedline import arguments
from feedline.columns.deferred import deferred, evaluated
from feedline.columns.kinds import Ragged, are_arrays, leaves, map_columns, unstack
from feedline.columns.values import is_tensor, like
from feedline.graph.calls import call_each
from feedline.graph.concurrency import MayOverlap, then
from feedline.graph.contexts import TaskContext
from feedline.graph.failure import Failure
from feedline.graph.node import Expansion, Node, Selection, function_name, shared_origin
from feedline.graph.origins import BatchOrigin, OriginCodes, Origins, as_origins
from feedline.graph.random_keys import Indices
from feedline.graph.rows import Rows
from feedline.ops.batch import Batch, Grouping
from feedline.ops.maps import Columns


class Filter(Selection, MayOverlap):
    name = "filter"

    def __init__(
        self, source: Node, function: Any, columns: Columns | None, concurrency: int | None = None
    ) -> None:
        super().__init__(source)
        self.user_code = (arguments.function("filter: filter_fn", function, is_awaited=True),)
        self._set_concurrency(self.name, function, concurrency)
        self._columns = columns

    def apply(self, context: TaskContext, rows: Rows) -> Rows:
        # Only arrays show what the function does to an element, as a plain loop would.
        is_stacked = rows.columns is not None and not isinstance(rows.columns, dict)
        is_stacked = is_stacked and are_arrays(rows.columns)
        columns = map_columns(evaluated, rows.columns) if is_stacked else None
        values = rows.values if columns is None else unstack(columns)
        verdicts = call_each(context, self, self.keeps, rows, values)
        kept = list(compress(range(len(verdicts)), verdicts))
        if Failure in map(type, verdicts):
            pairs = zip(verdicts, values, strict=True)
            values = [verdict if type(verdict) is Failure else value for verdict, value in pairs]
        elif columns is not None:
            return rows.with_columns(map_columns(deferred, columns)).select(kept)
        return rows.with_values(values).select(kept)

    def keeps(self, value: Any) -> Any:
        function = self.user_code[0]
        verdict = function(*self._columns.pick(value)) if self._columns else function(value)
        if type(verdict) is bool:
            return verdict
        return then(verdict, self._checked) if self.is_async else self._checked(verdict)

    @staticmethod
    def _checked(verdict: Any) -> bool:
        if type(verdict) is bool or type(verdict) is np.bool_:
            return bool(verdict)
        is_array = isinstance(verdict, np.ndarray) or is_tensor(verdict)
        if is_array and verdict.ndim == 0 and isinstance(verdict.item(), bool):
            return bool(verdict)
        raise TypeError(
            f"the function must return True or False, not {reprlib.repr(verdict)}. Wrap its result "
            "in bool(...); to choose rows of a data frame, use dataframes_filter."
        )


class Branch(Selection):
    """One output of `demux`. Its input is pairs of a class and an element."""

    name = "demux"

    def __init__(self, source: Node, number: int) -> None:
        super().__init__(source)
        self._number = number

    def order_arguments(self) -> dict[str, Any]:
        return {"branch": self._number}

    def apply(self, context: TaskContext, rows: Rows) -> Rows:
        pairs = [(self._number, v) if type(v) is Failure else v for v in rows.values]
        kept = [row for row, pair in enumerate(pairs) if pair[0] == self._number]
        return rows.with_values([pair[1] for pair in pairs]).select(kept)


class DemuxFunction:
    """The user's function for `demux`, with its answers checked."""

    def __init__(self, function: Any, classes: int, drop_none: bool) -> None:
        self.__name__ = function_name(function)
        self._function = arguments.function("demux: classifier_fn", function)
        self._classes = classes
        self._drop_none = drop_none

    def __call__(self, value: Any) -> int | None:
        number = self._function(value)
        if number is None and self._drop_none:
            return None
        if number not in range(self._classes):
            raise ValueError(
                f"the class must be from 0 to {self._classes - 1}, not {reprlib.repr(number)}. To "
                "leave an element out, return None and pass drop_none=True."
            )
        return int(number)


class FlatMap(Expansion):
    """`flat_map`: gives each item of the iterable that a function returns for an element."""

    name = "flat_map"

    def __init__(self, source: Node, function: Any, columns: Columns | None = None) -> None:
        super().__init__(source)
        self.user_code = (arguments.function(f"{self.name}: fn", function),)
        self._columns = columns
        # Nothing says what its outputs are, so a `Transform` takes each as one example.
        self.batched = False

    def expand(self, value: Any) -> Iterable[Any]:
        function = self.user_code[0]
        outputs = function(*self._columns.pick(value)) if self._columns else function(value)
        if not hasattr(type(outputs), "__iter__") and not hasattr(type(outputs), "__getitem__"):
            raise TypeError(
                f"the function must return something to iterate over, not {reprlib.repr(outputs)}. "
                "Return a list, or use map."
            )
        return outputs  # type: ignore[no-any-return]


class Unbatch(Expansion):
    name = "unbatch"

    def __init__(self, source: Node, levels: int) -> None:
        super().__init__(source)
        self.levels = levels
        self.batched = 0 < levels < _nesting(source)

    def order_arguments(self) -> dict[str, Any]:
        return {"unbatch_level": self.levels}

    def expand(self, value: Any) -> Iterable[Any]:
        return _opened(value, self.levels)

    def traced(self, codes: OriginCodes, inputs: Rows) -> Origins:
        """For each input, a list of the origins of its outputs."""
        pairs = zip(inputs.values, inputs.origins.tolist(), strict=True)
        return as_origins([_opened_origins(codes, *pair, self.levels) for pair in pairs])

    def origins_of(
        self, codes: OriginCodes, inputs: Origins, rows: Indices, ordinals: Indices
    ) -> Origins:
        chosen = zip(map(inputs.__getitem__, rows.tolist()), ordinals.tolist(), strict=True)
        return as_origins([each[min(ordinal, len(each) - 1)] for each, ordinal in chosen])


def _opened_origins(codes: OriginCodes, value: Any, origin: Any, levels: int) -> list[Any]:
    """The origin of each output of `_opened`."""
    if not _is_opened(value, levels):
        return [origin]
    if not isinstance(value, list):
        try:
            value = _rows_of(value) if levels > 1 else range(_count_rows(value))
        except (TypeError, ValueError):  # `expand` raises it
            return [origin]
    if isinstance(origin, BatchOrigin) and len(origin.members) == len(value):
        members: list[Any] = origin.members.tolist()
    else:  # a function has dropped or added rows, and nothing says which
        members = [shared_origin(codes, origin)] * len(value)
    if levels == 1:
        return members
    pairs = zip(value, members, strict=True)
    return [each for pair in pairs for each in _opened_origins(codes, *pair, levels - 1)]


def _nesting(node: Node) -> int:
    """How many levels of batches its elements are."""
    if not node.batched:
        return 0
    inner = max([_nesting(source) for source in node.inputs], default=0)
    if isinstance(node, Unbatch):
        return inner - node.levels
    return max(inner + isinstance(node, Batch | Grouping), 1)


def _opened(value: Any, levels: int) -> Iterable[Any]:
    if not _is_opened(value, levels):
        return [value]
    members = value if isinstance(value, list) else _rows_of(value)
    if levels == 1:
        return members
    return (each for member in members for each in _opened(member, levels - 1))


def _is_opened(value: Any, levels: int) -> bool:
    """With no limit, only lists are, or every sample would be taken apart into its numbers."""
    return levels > 0 or (levels < 0 and isinstance(value, list))


def _rows_of(batch: Any) -> list[Any]:
    """The rows of a collated batch."""
    _count_rows(batch)
    return unstack(_as_tree(batch))


def _count_rows(batch: Any) -> int:
    """It raises unless all fields are columns of one length."""
    columns = leaves(_as_tree(batch)) or [batch]
    if odd := [column for column in columns if not _is_column(column)]:
        found = type(batch).__name__ + ("" if odd[0] is batch else f" with {reprlib.repr(odd[0])}")
        raise TypeError(
            "it opens lists, arrays, and dicts or tuples of those, and met a "
            f"{found}. Lower unbatch_level, or make the rows yourself with flat_map."
        )
    if len(set(lengths := list(map(len, columns)))) > 1:
        raise ValueError(
            f"the fields of this {type(batch).__name__} have the lengths {lengths}, so they aren't "
            "the columns of one batch. Drop the odd fields in a map before it, or use flat_map."
        )
    return lengths[0]


def _as_tree(batch: Any) -> Any:
    """With dicts for all mappings, such as a tokenizer's result."""
    if isinstance(batch, Mapping):
        return {key: _as_tree(field) for key, field in batch.items()}
    if isinstance(batch, tuple):
        fields = tuple(map(_as_tree, batch))
        return like(batch, fields) if hasattr(batch, "_make") else fields
    return batch


def _is_column(field: Any) -> bool:
    if isinstance(field, np.ndarray) or is_tensor(field):
        return bool(field.ndim)
    return isinstance(field, list | Ragged)
