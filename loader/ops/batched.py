"""`map` and `filter` with `batched=True`, whose functions take many elements at once, as columns.

Tasks are cut by timing, so nothing may depend on which rows share a call. The kind of column that a
value arrives in follows from that value alone, and rows that need different kinds get separate
calls. The function's own independence is checked, by giving it some rows alone.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise
from operator import countOf
from typing import Any

import numpy as np

from feedline import arguments
from feedline.batchify.arrays import LARGEST_EXACT_IN_FLOAT64, NUMBER_KINDS, dtype_of
from feedline.columns import kinds
from feedline.columns.deferred import evaluated
from feedline.columns.kinds import Objects, Ragged, Scalars, unstack
from feedline.columns.values import is_tensor, like, must_stay_tensors, safe_copy, to_array
from feedline.errors import ArgumentError
from feedline.graph.call_guards import own_copy
from feedline.graph.calls import call_each, call_whole, fatal_calls
from feedline.graph.contexts import TaskContext
from feedline.graph.failure import Failure
from feedline.graph.node import Node, Selection
from feedline.graph.random_keys import Indices
from feedline.graph.rows import Rows, join
from feedline.ops.maps import Call, Columns
from feedline.ops.sharding import BlockReader
from feedline.protocol import slots
from feedline.transforms import BatchTransform

# Rows on which a call has failed are tried again in so many parts, until they are single.
_PARTS = 16
_ROWS_CHECKED = 6
# A process checks its first calls, and then the calls whose number is a power of two.
_FIRST_CALLS = 4
_TEXT = frozenset({str, bytes, type(None)})

# Rows that get one call, and their columns.
Alike = tuple[Indices, Any]


class _Misuse(BaseException):
    """The function is at fault and no sample is, so no sample is skipped for it."""


class _Batched(Node):
    """Calls a function on columns. Subclasses say what its result must be, and use it."""

    _columns: Columns | None
    _remedy: str

    def _take(self, function: Any, columns: Columns | None) -> None:
        if isinstance(function, BatchTransform):
            raise ArgumentError(
                f"{self.name}: a transform takes examples, not columns. Leave out batched=True."
            )
        self.user_code = (arguments.function(f"{self.name}: fn", function),)
        self._columns = columns

    def order_arguments(self) -> dict[str, Any]:
        # Only there does it decide the stages, which a state names.
        return {"batched": True} if runs_with_reader(self) else {}

    def _checked(self, result: Any, count: int, unused: set[int]) -> Any:
        """The result as columns. `unused` has the ids of arrays that nothing else refers to."""
        raise NotImplementedError

    def _used(self, rows: Rows, results: Any) -> Rows:
        raise NotImplementedError

    def _after_single_calls(self, rows: Rows, outputs: list[Any]) -> Rows:
        """`outputs` has what `_single` gave for each row, or its failure."""
        return rows.with_values(outputs)

    def apply(self, context: TaskContext, rows: Rows) -> Rows:
        try:
            # Without a seed for the batch, draws from the global generators are noticed.
            with context.seeding(None):
                self._refuse_draws(context)
                return join([*self._parts(context, rows)]) if len(rows) else rows
        except _Misuse as misuse:
            # As a failure it reaches the trainer in the same way with and without workers.
            why = f"with batched=True, the function {misuse}"
            failure = Failure.at(context.epoch.graph.codes, rows.origins[0], self.label, why)
            return rows.with_values([replace(failure, can_skip=False)] * len(rows))

    def _refuse_draws(self, context: TaskContext) -> None:
        guard, drawing = context.runtime.guards.of(self), context.runtime.drawing
        if guard and self in drawing:
            if guard.has_drawn:
                raise _Misuse(
                    "draws random numbers, so a row's result would depend on the rows that share "
                    "its call. Draw in a function without batched=True, or in a map after "
                    ".batch(n).collate()."
                )
            # A first call may draw while it sets something up, such as a model.
            guard.has_drawn = True
            drawing.remove(self)

    def _parts(self, context: TaskContext, rows: Rows) -> Iterator[Rows]:
        bounds = sorted({0, len(rows), *(n + end for n in rows.failures() for end in (0, 1))})
        guard = context.runtime.guards.of(self)
        is_careful = fatal_calls(context, self, whole=True) or fatal_calls(context, self)
        if len(rows) == 1 or is_careful or (guard and guard.copies):
            yield self._after_single_calls(rows, call_each(context, self, self._single, rows))
            return
        if len(bounds) == 2:
            if (done := self._whole(context, rows)) is not None:
                yield done
                return
            bounds = [*range(0, len(rows), -(-len(rows) // _PARTS)), len(rows)]
        for start, stop in pairwise(bounds):
            yield from self._parts(context, rows.cut(start, stop))

    def _whole(self, context: TaskContext, rows: Rows) -> Rows | None:
        """None after an exception."""
        guard = context.runtime.guards.of(self)
        assert guard
        guard.whole_calls = number = guard.whole_calls + 1
        is_checked = number <= _FIRST_CALLS or number.bit_count() == 1
        with slots.writing_to(None):
            if rows.columns is not None:
                rows = rows.with_columns(kinds.map_columns(evaluated, rows.columns))
            elements = Objects(rows.values) if rows.columns is None else rows.columns
            work = partial(self._results, elements, len(rows), is_checked)
            results = call_whole(context, self, work, rows.keys)
        try:
            return None if results is None else self._used(rows, results)
        except (LookupError, TypeError):  # an element has no place for `output_col`
            return None

    def _single(self, value: Any) -> Any:
        return unstack(self._results(Objects([value]), 1, False))[0]

    def _results(self, elements: Any, count: int, is_checked: bool) -> Any:
        if self._columns and isinstance(elements, dict | tuple):
            elements = tuple(self._columns.pick(elements))
        elif self._columns:
            elements = Objects([tuple(self._columns.pick(value)) for value in elements])
        parts, places = [], []
        for rows, given in _alike(elements, count, opens=True):
            parts.append(self._call(given, len(rows)))
            places.append(rows)
            if is_checked and len(rows) > 1:
                self._check_alone(given, parts[-1], len(rows))
        if len(parts) == 1:
            return parts[0]
        return kinds.joined(parts, np.argsort(np.concatenate(places)))

    def _call(self, given: Any, count: int) -> Any:
        """On a copy, so that the function may change it, and a second try finds it as it was."""
        given = kinds.map_columns(_as_argument, given)
        parts = (each._parts() if type(each) is Ragged else (each,) for each in kinds.leaves(given))
        unused = {id(array) for arrays in parts for array in arrays}
        try:
            result = self.user_code[0](*given) if self._columns else self.user_code[0](given)
        except (TypeError, AttributeError) as error:
            if "Ragged" not in str(error):
                raise
            raise TypeError(
                f"{error}. Rows that are lists or arrays of numbers come as a feedline.Ragged. "
                "Use its values and offsets, or numpy.asarray(column) if they have one length."
            ) from error
        return self._checked(result, count, unused)

    def _check_alone(self, given: Any, results: Any, count: int) -> None:
        chosen = set(np.linspace(0, count - 1, _ROWS_CHECKED).astype(int).tolist())
        if isinstance(results, np.ndarray) and results.dtype == bool and results.ndim == 1:
            chosen |= {int(results.argmin()), int(results.argmax())}
        for row in sorted(chosen):
            one = slice(row, row + 1)
            try:
                (alone,) = unstack(self._call(kinds.select(given, one), 1))
            except Exception as error:
                raise _Misuse(
                    f"works on {count:,} rows, but fails on one of them alone: {error!r}. It must "
                    "take any number of rows."
                ) from error
            (among,) = unstack(kinds.select(results, one))
            if where := _difference(alone, among, "the result"):
                raise _Misuse(
                    f"gives a row another result alone than among {count:,} rows: {where}. Which "
                    "rows share a call varies from run to run, so each row's result must depend "
                    f"on that row alone. {self._remedy}"
                )


class BatchedMap(_Batched, Call):
    name = "map"
    _remedy = (
        "Pad in collate, with batchify.Pad. Do whatever needs several rows, draws random numbers "
        "or multiplies matrices, whose rounding changes with their size, in a map after "
        ".batch(n).collate()."
    )

    def __init__(self, source: Node, function: Any, columns: Columns | None) -> None:
        super().__init__(source, function)
        self._take(function, columns)

    @property
    def can_move(self) -> bool:  # type: ignore[override]
        return not runs_with_reader(self)

    def _checked(self, result: Any, count: int, unused: set[int]) -> Any:
        return _as_columns(result, count, unused, "its result")

    def _used(self, rows: Rows, results: Any) -> Rows:
        if self._columns and isinstance(rows.columns, dict | tuple):
            return rows.with_columns(self._columns.put(rows.columns, results))
        if self._columns:
            return rows.with_values(list(map(self._columns.put, rows.values, unstack(results))))
        return rows.with_columns(results)

    def _single(self, value: Any) -> Any:
        result = super()._single(value)
        return self._columns.put(value, result) if self._columns else result


class BatchedFilter(_Batched, Selection):
    name = "filter"
    _remedy = "Compare with numbers that you have worked out beforehand."

    def __init__(self, source: Node, function: Any, columns: Columns | None) -> None:
        super().__init__(source)
        self._take(function, columns)

    def _checked(self, result: Any, count: int, unused: set[int]) -> Any:
        with contextlib.suppress(ValueError, TypeError):
            mask = np.array(to_array(result) if is_tensor(result) else result)
            if mask.dtype == bool and mask.shape == (count,):
                return mask
            result = mask if mask.ndim else result
        raise _Misuse(
            f"must return one True or False for each of its {count:,} rows, not "
            f"{_described(result)}. Return a mask, such as column > 0."
        )

    def _used(self, rows: Rows, results: Any) -> Rows:
        return rows if results.all() else rows.select(np.flatnonzero(results))

    def _after_single_calls(self, rows: Rows, outputs: list[Any]) -> Rows:
        pairs = zip(outputs, rows.values, strict=True)
        values = [verdict if type(verdict) is Failure else value for verdict, value in pairs]
        return rows.with_values(values).select([row for row, kept in enumerate(outputs) if kept])


def runs_with_reader(node: Node) -> bool:
    """Whether it is batched, and directly follows a block reader whose columns are all numbers.

    Sending such rows to another stage costs more than the work on them. With text it is the other
    way round, and a stage of its own lets all workers share a tokenizer.
    """
    if not isinstance(node, _Batched):
        return False
    while isinstance(node, _Batched) or (isinstance(node, Selection) and node.reads_ordinals):
        node = node.input
    return isinstance(node, BlockReader) and node.has_only_numbers


def _alike(column: Any, count: int, opens: bool) -> list[Alike]:
    """The rows in groups that each fit one array, `Ragged` or `Objects` for each field.

    With `opens`, dicts and tuples are taken apart into fields. Within a field they are objects.
    """
    if type(column) is Objects:
        return _alike_objects(column.items, opens)
    everything = np.arange(count)
    if not isinstance(column, dict | tuple):
        return [(everything, _as_given(column.array if type(column) is Scalars else column))]
    if not opens:
        return [(everything, Objects(unstack(column)))]
    own = column.values() if isinstance(column, dict) else column
    fields = [_alike(field, count, False) for field in own]
    if mixed := next((groups for groups in fields if len(groups) > 1), None):
        return [
            (rows[inner], columns)
            for rows, _ in mixed
            for inner, columns in _alike(kinds.select(column, rows), len(rows), True)
        ]
    columns = [groups[0][1] for groups in fields]
    if isinstance(column, dict):
        return [(everything, dict(zip(column, columns, strict=True)))]
    return [(everything, like(column, columns))]


def _as_given(column: Any) -> Any:
    """Rows with an axis are `Ragged` even if equally long, which may be so only by chance."""
    if type(column) is Ragged or column.ndim == 1:
        return column
    rows, length, *inner = column.shape
    return Ragged._of(column.reshape(rows * length, *inner), np.arange(rows + 1) * length)


def _alike_objects(items: list[Any], opens: bool) -> list[Alike]:
    if _TEXT.issuperset(map(type, items)):
        return [(np.arange(len(items)), Objects(items))]
    if (columns := _of_one_form(items, opens)) is not None:
        return _alike(columns, len(items), opens)
    by_form, values = defaultdict[Any, list[int]](list), []
    for row, item in enumerate(items):
        form, value = _form_of(item, opens)
        by_form[form].append(row)
        values.append(value)
    groups: list[Alike] = []
    for form, rows in by_form.items():
        some = [values[row] for row in rows]
        if form is None:
            column: Any = Objects(some)
        elif form[0] is Scalars:
            column = np.array(some, form[1])
        elif form[0] is Ragged:
            column = _ragged(some)
        else:
            fields = {key: Objects([value[key] for value in some]) for key in form[1]}
            tree = fields if form[0] is dict else like(some[0], fields.values())
            groups += [(np.take(rows, inner), c) for inner, c in _alike(tree, len(rows), True)]
            continue
        groups.append((np.array(rows), column))
    return groups


def _of_one_form(items: list[Any], opens: bool) -> Any:
    """As columns, if a look at their types shows that `_form_of` says the same of them all."""
    first, kind, count = items[0], type(items[0]), len(items)
    if countOf(map(type, items), kind) < count:
        return None
    if kind in (bool, float, int):
        with contextlib.suppress(OverflowError):
            return np.array(items, kind)
    elif opens and kind is dict and first and countOf(map(list, items), list(first)) == count:
        fields = zip(*map(dict.values, items), strict=True)
        return dict(zip(first, map(Objects, map(list, fields)), strict=True))
    elif opens and kind is tuple and first and countOf(map(len, items), len(first)) == count:
        return tuple(map(Objects, map(list, zip(*items, strict=True))))
    elif kind is np.ndarray and first.ndim and first.dtype.kind in NUMBER_KINDS:
        with contextlib.suppress(ValueError):  # their other axes differ
            if countOf(map(dtype_of, items), first.dtype) == count:
                return _ragged(items)
    return None


def _ragged(arrays: list[Any]) -> Ragged:
    return Ragged._of(np.concatenate(arrays), kinds.offsets_of(list(map(len, arrays))))


def _form_of(value: Any, opens: bool) -> tuple[Any, Any]:
    """What the values of one column have in common, or None for objects; and what goes into it."""
    kind = type(value)
    if kind in (bool, float) or (kind is int and -(1 << 63) <= value < 1 << 63):
        return (Scalars, np.dtype(kind)), value
    if opens and isinstance(value, Mapping) and value:
        return (dict, tuple(value)), value
    if opens and (kind is tuple or hasattr(kind, "_make")) and len(value):
        return (kind, range(len(value))), value
    if (array := _as_numbers(value)) is None:
        return None, value
    dtype = np.result_type(array.dtype)
    return ((Ragged, dtype, array.shape[1:]) if array.ndim else (Scalars, dtype)), array


def _as_numbers(value: Any) -> Any:
    """The value as an array, or None unless that holds all that there is to it."""
    array = None
    if type(value) in (np.ndarray, np.memmap) or isinstance(value, np.number | np.bool_ | complex):
        array = np.asarray(value)
    elif type(value) is list and not value:
        array = np.empty(0, np.int64)
    elif type(value) is list and type(value[0]) not in _TEXT:
        with contextlib.suppress(ValueError, TypeError, RuntimeError):  # such as ragged lists
            array = np.array(value)
            may_round = array.dtype.kind == "f" and (abs(array) >= LARGEST_EXACT_IN_FLOAT64).any()
            array = None if may_round and int in map(type, np.array(value, object).flat) else array
    elif is_tensor(value) and not must_stay_tensors([value]):
        array = to_array(value)
    return array if array is not None and array.dtype.kind in NUMBER_KINDS else None


def _as_argument(column: Any) -> Any:
    return safe_copy(column.items) if type(column) is Objects else column.copy()


def _as_columns(result: Any, count: int, unused: set[int], name: str) -> Any:
    """Each row's type follows from its column's dtype alone, as in a Parquet file."""

    def own(array: Any) -> Any:
        """The function may fill it again, or may have returned it twice."""
        if id(array) not in unused:
            return np.array(array, np.result_type(array.dtype), order="C")
        unused.remove(id(array))
        return array

    if hasattr(result, "iloc"):
        result = result.to_numpy() if result.ndim == 1 else dict(result.items())
    if isinstance(result, Mapping) and result:
        return {k: _as_columns(v, count, unused, f"{name}[{k!r}]") for k, v in result.items()}
    if isinstance(result, tuple) and result:
        fields = enumerate(result)
        return like(result, [_as_columns(v, count, unused, f"{name}[{k}]") for k, v in fields])
    if is_tensor(result) and result.ndim:
        result = list(result) if must_stay_tensors([result]) else to_array(result)
    elif not isinstance(result, list | Ragged | np.ndarray) and hasattr(result, "__array__"):
        result = np.asarray(result)
    has_rows = isinstance(result, list | Ragged) or (isinstance(result, np.ndarray) and result.ndim)
    if not has_rows or len(result) != count:
        raise _Misuse(
            f"was given {count:,} row{'s' * (count != 1)}, but {name} is {_described(result)}. "
            "Return arrays, lists or feedline.Ragged with one entry for each row, alone or in a "
            "dict or tuple. To drop or add rows, use filter or flat_map."
        )
    if type(result) is Ragged:
        return Ragged._of(own(result.values), own(result.offsets))
    if type(result) in (np.ndarray, np.memmap) and result.dtype.kind in NUMBER_KINDS:
        is_python = result.ndim == 1 and result.dtype in (np.int64, np.bool_)
        return Scalars(own(result)) if is_python else own(result)
    # The width of NumPy's text is that of the longest row.
    is_text = isinstance(result, np.ndarray) and result.dtype.kind in "SUT"
    return Objects(result.tolist() if is_text else own_copy(list(result)))


def _described(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} in the shape {value.shape}"
    length = f" of {len(value):,}" if isinstance(value, list | tuple | Ragged) else ""
    return "None" if value is None else f"a {type(value).__name__}{length}"


def _difference(alone: Any, among: Any, name: str) -> str:
    """Where two results differ, if they do. Objects that can't be compared pass."""
    if type(alone) is not type(among):
        return f"{name} has the type {type(alone).__name__} or {type(among).__name__}"
    if isinstance(alone, Mapping | list | tuple):
        keys = list(alone) if isinstance(alone, Mapping) else range(len(alone))
        if len(alone) != len(among):
            return f"{name} has the length {len(alone):,} or {len(among):,}"
        if isinstance(alone, Mapping) and keys != list(among):
            return f"{name} has the keys {keys} or {list(among)}"
        found = (_difference(alone[key], among[key], f"{name}[{key!r}]") for key in keys)
        return next(filter(None, found), "")
    if is_tensor(alone):
        alone, among = to_array(alone), to_array(among)
    if isinstance(alone, np.ndarray):
        if (alone.dtype, alone.shape) != (among.dtype, among.shape):
            return f"{name} is {_described(alone)} or {_described(among)}"
        is_same = alone.dtype.hasobject or np.array_equal(alone, among, alone.dtype.kind in "fcmM")
        return "" if is_same else f"{name} has other values"
    if not isinstance(alone, int | float | complex | str | bytes | np.number | np.bool_):
        return ""
    are_nan = isinstance(alone, float | np.floating) and math.isnan(alone) and math.isnan(among)
    return "" if are_nan or alone == among else f"{name} is {alone!r:.60} or {among!r:.60}"
