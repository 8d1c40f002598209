"""Taking samples apart into fields, and building a container of the same type again."""

import contextlib
import copy
import dataclasses
import enum
import functools
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter, countOf, itemgetter
from typing import Any

import numpy as np

from feedline.batchify.base import mismatch
from feedline.columns.values import loaded_torch
from feedline.errors import BatchError

_MAKE_ALIKE = (
    "Make the samples alike with a map, or keep the field as a list with batchify.AsList "
    "(batchify.Pad evens out only the lengths of arrays)."
)

_FILL_NULLS = (
    "Fill the missing values with a map or drop their samples with a filter, before batch. To "
    "keep them, keep the field as a list with batchify.AsList."
)

Columns = dict[Any, Sequence[Any]]


class Kind(enum.Enum):
    """What a value is to a batch. The values of one field must all be of one kind."""

    NUMERIC = enum.auto()
    SEQUENCE = enum.auto()
    MAPPING = enum.auto()
    DATACLASS = enum.auto()
    OPAQUE = enum.auto()


@functools.lru_cache(maxsize=256)
def kind_of(cls: type) -> Kind:
    # First, because NumPy's strings are also NumPy scalars.
    if issubclass(cls, str | bytes):
        return Kind.OPAQUE
    if issubclass(cls, np.ndarray | np.generic | int | float | complex):
        return Kind.NUMERIC
    if issubclass(cls, tuple | list):
        return Kind.SEQUENCE
    if issubclass(cls, Mapping):
        return Kind.MAPPING
    if dataclasses.is_dataclass(cls):
        return Kind.DATACLASS
    torch = loaded_torch()
    return Kind.NUMERIC if torch and issubclass(cls, torch.Tensor) else Kind.OPAQUE


def common_kind(values: Sequence[Any], types: set[type], field: str) -> Kind:
    """The kind of all the values, whose `types` the caller has collected."""
    kinds = set(map(kind_of, types))
    if len(kinds) > 1:
        each = list(map(type, values))
        descriptions = [f"has type {cls.__name__}" for cls in each]
        remedy = _FILL_NULLS if type(None) in types else _MAKE_ALIKE
        raise mismatch(field, list(map(kind_of, each)), descriptions, remedy)
    return kinds.pop()


def split(samples: Sequence[Any], types: set[type], kind: Kind, field: str) -> Columns:
    """Each field's values in all the samples, by position, key or attribute name."""
    if kind is Kind.SEQUENCE:
        return _split_sequences(samples, types, field)
    if kind is Kind.MAPPING:
        return _split_mappings(samples, types, field)
    return _split_dataclasses(samples, types, field)


def by_leaf(samples: list[Any], column_of: Callable[[list[Any]], Any], depth: int) -> Any:
    """The plain tuples and dicts of one sample, with `column_of(all samples' values)` as each leaf.

    None if the samples differ in types or fields, are nested deeper, or `column_of` gives None.
    """
    first, kind = samples[0], type(samples[0])
    if countOf(map(type, samples), kind) < len(samples):
        return None
    if kind not in (tuple, dict):
        return column_of(samples)
    form = len if kind is tuple else list
    if not first or not depth or countOf(map(form, samples), form(first)) < len(samples):
        return None
    fields = {}
    for key in first if kind is dict else range(len(first)):
        fields[key] = by_leaf(list(map(itemgetter(key), samples)), column_of, depth - 1)
        if fields[key] is None:
            return None
    return fields if kind is dict else tuple(fields.values())


def subfield(field: str, container: Any, key: Any) -> str:
    """How a user would write the container's field `key`."""
    if type(container) is dict:
        return f"{field}[{key!r}]"
    if isinstance(container, tuple) and hasattr(container, "_fields"):
        return f"{field}.{container._fields[key]}"
    is_dataclass = kind_of(container.__class__) is Kind.DATACLASS
    return f"{field}.{key}" if is_dataclass else f"{field}[{key!r}]"


def rebuild(like: Any, fields: dict[Any, Any]) -> Any:
    """A new container of the type of `like` that holds `fields`, keyed as `split` keys them."""
    cls = type(like)
    if cls is dict:
        return fields
    if isinstance(like, tuple):
        try:
            # A subclass's own constructor may take other arguments, or check them as one sample.
            return tuple.__new__(cls, fields.values())
        except TypeError:  # Types written in C, such as torch.Size, can't hold arrays.
            return tuple(fields.values())
    if isinstance(like, Mapping):
        return _rebuild_mapping(like, fields)
    clone = copy.copy(like)
    if isinstance(like, list):
        clone[:] = fields.values()
    else:
        for name, value in fields.items():
            object.__setattr__(clone, name, value)  # Frozen dataclasses refuse plain setattr.
    return clone


def _split_sequences(samples: Sequence[Any], types: set[type], field: str) -> Columns:
    if len(types) > 1 and len({getattr(cls, "_fields", None) for cls in types} - {None}) > 1:
        raise _other_keys(field, [getattr(sample, "_fields", ()) for sample in samples])
    try:
        return dict(enumerate(zip(*samples, strict=True)))
    except ValueError:
        lengths = list(map(len, samples))
        raise mismatch(field, lengths, [f"has length {length}" for length in lengths]) from None


def _split_mappings(samples: Sequence[Any], types: set[type], field: str) -> Columns:
    keys = samples[0].keys()
    # Only a plain dict is sure to raise for a missing key: a defaultdict would add it.
    if len(set(map(len, samples))) == 1 and (
        types == {dict} or all(sample.keys() == keys for sample in samples)
    ):
        with contextlib.suppress(KeyError):
            return {key: list(map(itemgetter(key), samples)) for key in keys}
    raise _other_keys(field, [tuple(sorted(sample, key=repr)) for sample in samples])


def _split_dataclasses(samples: Sequence[Any], types: set[type], field: str) -> Columns:
    names = _names_set(samples[0])
    if len(types) == 1 or all(_names_set(sample) == names for sample in samples):
        with contextlib.suppress(AttributeError):
            return {name: list(map(attrgetter(name), samples)) for name in names}
    raise _other_keys(field, list(map(_names_set, samples)))


def _names_set(instance: Any) -> tuple[str, ...]:
    # A field with init=False may never have been given a value.
    return tuple(each.name for each in dataclasses.fields(instance) if hasattr(instance, each.name))


def _other_keys(field: str, keys: Sequence[tuple[Any, ...]]) -> BatchError:
    return mismatch(field, keys, [f"has the fields {list(each)}" for each in keys], _MAKE_ALIKE)


def _rebuild_mapping(like: Any, fields: dict[Any, Any]) -> Any:
    # Copying a dict keeps its attributes, such as a defaultdict's factory. Other mappings aren't
    # copied, since the copy may share its storage with the sample. Nor is a dict that is its own
    # `__dict__`, whose copy would keep the old values as attributes.
    if isinstance(like, dict | UserDict) and getattr(like, "__dict__", None) is not like:
        with contextlib.suppress(Exception):
            clone = copy.copy(like)
            for key, value in fields.items():
                clone[key] = value
            return clone
    cls = type(like)
    for arguments, keywords in (((fields,), {}), ((), fields)):
        with contextlib.suppress(Exception):
            built = cls(*arguments, **keywords)
            if built.keys() == fields.keys():
                return built
    return fields
