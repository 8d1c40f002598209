"""One batchify function for each field of a sample."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from feedline import arguments
from feedline.batchify import containers
from feedline.batchify.base import BatchifyFunction, FieldBatchify
from feedline.batchify.containers import Columns, Kind
from feedline.errors import ArgumentError, BatchError

Function = Callable[[Any], Any]


class Group(FieldBatchify):
    """Batches each field with its own function, and keeps the samples' container type.

    `Group(f, g)` goes by position, for tuples, lists and dataclasses. `Group({"a": f, "b": g})`
    goes by name, for mappings, named tuples and dataclasses. Every field needs a function.
    """

    def __init__(self, *functions: Function | Sequence[Function] | Mapping[Any, Function]) -> None:
        given: Any = functions
        if len(functions) == 1 and isinstance(functions[0], Mapping | list | tuple):
            given = functions[0]
        if not given:
            raise ArgumentError(
                "Group needs a function for each field, as in Group(Pad(), Stack())."
            )
        self._by_name = isinstance(given, Mapping)
        self._functions: dict[Any, Function] = dict(given if self._by_name else enumerate(given))
        for key, function in self._functions.items():
            arguments.function(f"Group: the entry for field {key!r}", function)
            if isinstance(function, type) and issubclass(function, BatchifyFunction):
                name = function.__name__
                raise ArgumentError(f"Group got the class {name}. Pass an instance: {name}().")

    @property
    def builtin(self) -> bool:
        return super().builtin and all(
            isinstance(function, BatchifyFunction) and function.builtin
            for function in self._functions.values()
        )

    def combine(self, values: Sequence[Any], field: str) -> Any:
        first, types = values[0], set(map(type, values))
        kind = containers.common_kind(values, types, field)
        if kind in (Kind.NUMERIC, Kind.OPAQUE):
            raise BatchError(
                f"{field} has type {type(first).__name__}, which has no fields for "
                "batchify.Group. Use the function for it directly, without Group."
            )
        columns = containers.split(values, types, kind, field)
        functions = self._match(first, kind, columns, field)
        fields = {
            key: _apply(function, column, containers.subfield(field, first, key))
            for function, (key, column) in zip(functions, columns.items(), strict=True)
        }
        return containers.rebuild(first, fields)

    def __repr__(self) -> str:
        names = {key: _name(function) for key, function in self._functions.items()}
        if self._by_name:
            entries = ", ".join(f"{key!r}: {name}" for key, name in names.items())
            return f"{type(self).__name__}({{{entries}}})"
        return f"{type(self).__name__}({', '.join(names.values())})"

    def _match(self, first: Any, kind: Kind, columns: Columns, field: str) -> list[Function]:
        """The function for each column, in order."""
        names = list(getattr(first, "_fields", columns) if kind is Kind.SEQUENCE else columns)
        if self._by_name:
            if self._functions.keys() != set(names):
                raise BatchError(
                    f"{field} has the fields {names}, but batchify.Group has functions for "
                    f"{list(self._functions)}. Give it one for each field."
                )
            return [self._functions[name] for name in names]
        if kind is Kind.MAPPING:
            raise BatchError(
                f"{field} is a mapping with the keys {reprlib.repr(names)}, so batchify.Group "
                "needs its functions by key: Group({key: function, ...})."
            )
        if len(names) != len(self._functions):
            raise BatchError(
                f"{field} has {len(names)} fields, but batchify.Group has functions for "
                f"{len(self._functions)}. Give it one for each field."
            )
        return list(self._functions.values())


def _apply(function: Function, column: Sequence[Any], field: str) -> Any:
    if isinstance(function, FieldBatchify) and type(function).__call__ is FieldBatchify.__call__:
        return function.combine(column, field)
    return function(list(column))


def _name(function: Function) -> str:
    if isinstance(function, BatchifyFunction):
        return repr(function)
    return getattr(function, "__name__", type(function).__name__)
