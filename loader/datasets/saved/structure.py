"""The structure of saved elements: which types they hold, and whether two structures agree.

It is plain JSON, such as `{"type": "list", "item": {"type": "int"}}`. Any value may also be None.
"""

from collections import UserDict
from collections.abc import Iterator
from functools import reduce
from itertools import chain
from typing import Any

import numpy as np

from feedline.columns.kinds import Objects, Ragged, Scalars
from feedline.columns.values import loaded_torch
from feedline.example import Example

Structure = dict[str, Any]
# The keys and numbers that lead to a field. None stands for a list's items.
Field = tuple[str | int | None, ...]

# Of a field in which no value has been seen.
NONE: Structure = {"type": "none"}
PYTHON_DTYPES = {"bool": "bool", "int": "int64", "float": "float64"}
TUPLES: dict[str, Any] = {"tuple": tuple, "example": Example}
_PLAIN = {bool: "bool", int: "int", float: "float", str: "str", bytes: "bytes"}
_SCALARS = {"b": "bool", "i": "int", "u": "int", "f": "float"}
_DEEPEST = 32

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
# For each dtype, the one of which its bytes are stored. Arrow lacks some, and has bits for bools.
_NUMPY_STORAGE = {name: name for name in (*_INTEGERS, "float16", "float32", "float64")}
_NUMPY_STORAGE |= {"bool": "uint8", "complex64": "float32", "complex128": "float64"}
TORCH_STORAGE = {"bfloat16": "int16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}
STORAGE = _NUMPY_STORAGE | TORCH_STORAGE
# Looking a dtype up is far quicker than asking for its name.
_NAMES = {np.dtype(name): name for name in _NUMPY_STORAGE}


class Misfit(Exception):
    """A value that can't be saved. The caller knows its sample."""

    def __init__(self, field: Field, problem: str, remedy: str) -> None:
        steps = "".join("[...]" if step is None else f"[{step!r}]" for step in field)
        subject = f"its field {steps}" if field else "it"
        super().__init__(f"{subject} {problem}. {remedy}, in a map before save.")


def children(structure: Structure) -> Iterator[tuple[Any, Structure]]:
    """The fields of a dict or tuple, by key or number."""
    fields = structure["fields"]
    return iter(fields.items()) if isinstance(fields, dict) else enumerate(fields)


def structure_of(columns: Any, field: Field = ()) -> Structure:
    """Of the elements that these columns hold. Arrays among them must not be deferred."""
    if isinstance(columns, Objects):
        return _of_values(columns.items, field)
    if isinstance(columns, Scalars):
        return {"type": _SCALARS[columns.array.dtype.kind]}
    if isinstance(columns, Ragged):
        return _of_array(columns.values.dtype, columns.values.ndim, field)
    if isinstance(columns, np.ndarray):
        if columns.dtype not in _NAMES:
            return _of_values(list(columns), field)
        if columns.ndim == 1:
            return {"type": "number", "dtype": _NAMES[columns.dtype]}
        return _of_array(columns.dtype, columns.ndim - 1, field)
    return _of_container(type(columns), columns, field)


def _of_container(kind: type, columns: Any, field: Field) -> Structure:
    if kind is dict:
        if odd := [key for key in columns if type(key) is not str]:
            raise Misfit(field, f"has the key {odd[0]!r}", "Make each key a str")
        fields = {key: structure_of(column, (*field, key)) for key, column in columns.items()}
        return {"type": "dict", "fields": fields}
    if kind not in TUPLES.values():
        raise _unknown(kind, field)
    members = [structure_of(column, (*field, n)) for n, column in enumerate(columns)]
    return {"type": "tuple" if kind is tuple else "example", "fields": members}


def _of_array(dtype: np.dtype[Any], ndim: int, field: Field) -> Structure:
    if dtype not in _NAMES:
        remedy = "Convert it to a list, or with astype to plain numbers in native byte order"
        raise Misfit(field, f"is an array of {dtype}", remedy)
    return {"type": "array", "dtype": _NAMES[dtype], "ndim": ndim}


def _of_tensor(dtype: Any, ndim: int, is_dense: bool, field: Field) -> Structure:
    name = str(dtype).removeprefix("torch.")
    if name not in STORAGE or not is_dense:
        problem = f"is a tensor of {name}" if is_dense else "is a sparse or nested tensor"
        raise Misfit(field, problem, "Convert it to a dense tensor of a usual dtype")
    return {"type": "tensor", "dtype": name, "ndim": ndim}


def _of_values(values: list[Any], field: Field) -> Structure:
    if len(field) > _DEEPEST:
        raise Misfit(field[:1], f"is nested over {_DEEPEST} deep", "Flatten it")
    kinds, structure = dict.fromkeys(map(type, values)), NONE
    for kind in kinds:
        alike = values if len(kinds) == 1 else [each for each in values if type(each) is kind]
        forms = _of_one_type(kind, alike, field)
        structure = reduce(lambda known, new: merged(known, new, field), forms, structure)
    return structure


def _of_one_type(kind: type, values: list[Any], field: Field) -> Iterator[Structure]:
    torch = loaded_torch()
    if kind in _PLAIN:
        yield {"type": _PLAIN[kind]}
    elif kind is list:
        items = list(chain.from_iterable(values))
        yield {"type": "list", "item": _of_values(items, (*field, None))}
    elif kind is dict or issubclass(kind, UserDict):  # such as what a tokenizer returns
        for keys in dict.fromkeys(map(tuple, values)):
            alike = [each for each in values if len(each) == len(keys) and tuple(each) == keys]
            columns = {key: Objects([each[key] for each in alike]) for key in keys}
            yield _of_container(dict, columns, field)
    elif kind in TUPLES.values():
        for length in dict.fromkeys(map(len, values)):
            members = zip(*(each for each in values if len(each) == length), strict=True)
            yield _of_container(kind, [Objects(list(each)) for each in members], field)
    elif kind in (np.ndarray, np.memmap):
        for dtype, ndim in dict.fromkeys((each.dtype, each.ndim) for each in values):
            yield _of_array(dtype, ndim, field)
    elif issubclass(kind, np.generic) and values[0].dtype in _NAMES:
        yield {"type": "number", "dtype": _NAMES[values[0].dtype]}
    elif torch is not None and kind is torch.Tensor:
        forms = ((t.dtype, t.ndim, t.layout == torch.strided and not t.is_nested) for t in values)
        for form in dict.fromkeys(forms):
            yield _of_tensor(*form, field)
    elif values[0] is not None:
        raise _unknown(kind, field)


def _unknown(kind: type, field: Field) -> Misfit:
    return Misfit(
        field,
        f"is of the type {kind.__module__}.{kind.__qualname__}".replace("builtins.", ""),
        "Nothing is pickled, so convert it to an array, a tensor, a number, str, bytes, or a plain "
        "list, tuple or dict of those",
    )


def merged(known: Structure, new: Structure, field: Field = ()) -> Structure:
    """The structure of both. Only None gives way, since any other conversion changes values."""
    if known == new or new == NONE:
        return known
    if known == NONE:
        return new
    if known["type"] == new["type"] == "list":
        return known | {"item": merged(known["item"], new["item"], (*field, None))}
    if known["type"] == new["type"] and "fields" in known:
        own, others = dict(children(known)), dict(children(new))
        if own.keys() == others.keys():
            fields = {key: merged(own[key], others[key], (*field, key)) for key in own}
            return known | {"fields": fields if known["type"] == "dict" else [*fields.values()]}
    remedy = "Give it one type in all samples"
    if known["type"] == new["type"] == "dict":
        remedy = "Give it the same keys in all samples, with None for a missing value"
    elif None in field:
        remedy = "Give a list's items one type in all samples, or use a tuple"
    raise Misfit(field, f"is {_shown(new)}, where earlier values were {_shown(known)}", remedy)


def _shown(structure: Structure) -> str:
    kind: str = structure["type"]
    if "ndim" in structure:
        return f"a {structure['ndim']}-D {kind} of {structure['dtype']}"
    if kind == "dict":
        return f"a dict with the keys {list(structure['fields'])}"
    if kind == "tuple":
        return f"a tuple of {len(structure['fields'])}"
    if kind == "number":
        return f"a numpy.{structure['dtype']}"
    return {"int": "an int", "bytes": "bytes", "example": "an Example"}.get(kind, f"a {kind}")


def check(structure: Structure) -> None:
    """For one that was read from a file. It raises ValueError, LookupError or TypeError."""
    kind = structure["type"]
    if kind == "list":
        check(structure["item"])
    elif kind == "dict" or kind in TUPLES:
        is_whole = type(structure["fields"]) is (dict if kind == "dict" else list)
        if not is_whole or (kind == "example" and len(structure["fields"]) != 2):
            raise ValueError(f"a {kind} has the wrong fields")
        for _, child in children(structure):
            check(child)
    elif kind in ("number", "array", "tensor"):
        dtypes = STORAGE if kind == "tensor" else _NUMPY_STORAGE
        if structure["dtype"] not in dtypes or (kind != "number" and structure["ndim"] < 0):
            raise ValueError(f"{structure} is unknown")
    elif kind != "none" and kind not in _PLAIN.values():
        raise ValueError(f"the type {kind!r} is unknown")
