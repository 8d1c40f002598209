"""One batchify function for each field of a sample."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from feedline import arguments
from feedline.batchify import containers
from feedline.batchify.base import BatchifyFunction, FieldBatchify
from feedline.batchify.containers import Columns, Kind
from feedline.columns.kinds import unstack
from feedline.errors import ArgumentError, BatchError

Function = Callable[[Any], Any]


class Group(FieldBatchify):
    """Batches each field with its own function, and keeps the samples' container type.

    Args:
        *functions: `Group(f, g)` goes by position, for tuples, lists and dataclasses.
            `Group({"a": f, "b": g})` goes by name, for mappings, named tuples and dataclasses.
        default: Batches the fields that have no function of their own. Without it, every field
            needs one.

    Examples:
        >>> collate = batchify.Group({"ids": batchify.Pad()}, default=batchify.Stack())
        >>> collate([{"ids": [5, 6], "label": 0}, {"ids": [7], "label": 1}])
        {'ids': array([[5, 6], [7, 0]]), 'label': array([0, 1])}
    """

    def __init__(
        self,
        *functions: Function | Sequence[Function] | Mapping[Any, Function],
        default: Function | None = None,
    ) -> None:
        given: Any = functions
        if len(functions) == 1 and isinstance(functions[0], Mapping | list | tuple):
            given = functions[0]
        if not given and default is None:
            raise ArgumentError(
                "Group needs a function for each field, as in Group(Pad(), Stack())."
            )
        self._by_name = isinstance(given, Mapping) or not given
        self._functions: dict[Any, Function] = dict(given if self._by_name else enumerate(given))
        self._default = default
        named = {f"the entry for field {key!r}": each for key, each in self._functions.items()}
        for what, function in (named if default is None else named | {"default": default}).items():
            arguments.function(f"Group: {what}", function)
            if isinstance(function, type) and issubclass(function, BatchifyFunction):
                name = function.__name__
                raise ArgumentError(f"Group got the class {name}. Pass an instance: {name}().")

    @property
    def builtin(self) -> bool:
        return super().builtin and all(
            isinstance(function, BatchifyFunction) and function.builtin
            for function in (*self._functions.values(), self._default)
            if function is not None
        )

    def combine(self, values: Sequence[Any], field: str) -> Any:
        first, types = values[0], set(map(type, values))
        kind = containers.common_kind(values, types, field)
        if kind in (Kind.NUMERIC, Kind.OPAQUE):
            raise BatchError(
                f"{field} has type {type(first).__name__}, which has no fields for "
                "batchify.Group. Use the function for it directly, without Group."
            )
        return self._by_field(first, containers.split(values, types, kind, field), field, _apply)

    def combine_column(self, column: Any, field: str) -> Any:
        if not isinstance(column, dict | tuple):
            return super().combine_column(column, field)
        fields = column if isinstance(column, dict) else dict(enumerate(column))
        return self._by_field(column, fields, field, _apply_to_column)

    def __repr__(self) -> str:
        names = {key: _name(function) for key, function in self._functions.items()}
        entries = list(names.values())
        if self._by_name:
            entries = ["{" + ", ".join(f"{key!r}: {name}" for key, name in names.items()) + "}"]
        if self._default is not None:
            entries.append(f"default={_name(self._default)}")
        return f"{type(self).__name__}({', '.join(entries)})"

    def _by_field(self, like: Any, fields: Columns, field: str, apply: Callable[..., Any]) -> Any:
        pairs = zip(self._match(like, fields, field), fields.items(), strict=True)
        batched = {
            key: apply(function, values, containers.subfield(field, like, key))
            for function, (key, values) in pairs
        }
        return containers.rebuild(like, batched)

    def _match(self, like: Any, fields: Columns, field: str) -> list[Any]:
        """The function for each field, in order."""
        kind, functions = containers.kind_of(like.__class__), self._functions
        names = list(getattr(like, "_fields", fields) if kind is Kind.SEQUENCE else fields)
        if kind is Kind.MAPPING and not self._by_name:
            raise BatchError(
                f"{field} is a mapping with the keys {reprlib.repr(names)}, so batchify.Group "
                "needs its functions by key: Group({key: function, ...})."
            )
        keys = names if self._by_name else range(len(names))
        has_strays = functions.keys() - keys
        if has_strays or (self._default is None and len(functions) < len(keys)):
            has = f"the fields {names}" if self._by_name else f"{len(names)} fields"
            raise BatchError(
                f"{field} has {has}, but batchify.Group has functions for "
                f"{list(functions) if self._by_name else len(functions)}. Give it one for each "
                f"field{'' if has_strays else ', or a default= for the others'}."
            )
        return [functions.get(key, self._default) for key in keys]


def _apply_to_column(function: Function, column: Any, field: str) -> Any:
    if isinstance(function, FieldBatchify):
        return function.combine_column(column, field)
    return function(unstack(column))


def _apply(function: Function, column: Sequence[Any], field: str) -> Any:
    if isinstance(function, FieldBatchify) and type(function).__call__ is FieldBatchify.__call__:
        return function.combine(column, field)
    return function(list(column))


def _name(function: Function) -> str:
    if isinstance(function, BatchifyFunction):
        return repr(function)
    return getattr(function, "__name__", type(function).__name__)
