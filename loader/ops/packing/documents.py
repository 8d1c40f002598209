"""What `pack` takes: arrays of tokens, or dicts of equally long arrays."""

import numbers
import reprlib
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np

from feedline import arguments
from feedline.batchify.arrays import NUMBER_KINDS, Array, dtype_of, holds, ndim_of
from feedline.batchify.packed import IGNORED, LABEL_FIELDS, MASK_FIELDS, PACKED_FIELDS, TOKEN_FIELDS
from feedline.columns.kinds import Ragged, offsets_of
from feedline.errors import AmbiguityError, ArgumentError
from feedline.graph.calls import call_whole
from feedline.graph.contexts import TaskContext
from feedline.graph.node import Node
from feedline.graph.rows import Rows
from feedline.ops.maps import Annotate
from feedline.protocol import slots

Document = Array | dict[str, Array]
# A token, or one number for each field.
ByField = int | Mapping[str, float]

# The name of a bare array in a row.
TOKENS = "tokens"
# The fields for which a single token, as `eos` and as `pad`, has only one meaning.
_ENDED_BY_TOKEN = {*TOKEN_FIELDS, "labels", "attention_mask"}
_PADDED_BY_TOKEN = {*TOKEN_FIELDS, *LABEL_FIELDS, *MASK_FIELDS}


def by_field(name: str, value: Any) -> ByField:
    """A user's `eos` or `pad`, checked."""
    if not isinstance(value, Mapping):
        return arguments.integer(name, value, None)
    if not all(isinstance(each, numbers.Real | np.bool_) for each in value.values()):
        raise ArgumentError(f"{name} must have one number a field, not {reprlib.repr(value)}.")
    return {field: np.asarray(each).item() for field, each in value.items()}


def padding_of(pad: ByField, field: str) -> float:
    neutral = IGNORED if field in LABEL_FIELDS else 0
    if not isinstance(pad, int):
        return pad.get(field, neutral)
    return neutral if field in LABEL_FIELDS or field in MASK_FIELDS else pad


def _end_of(eos: ByField, field: str, array: Array) -> float:
    if not isinstance(eos, int):
        return eos[field]
    if field == "labels" and len(array) and array[-1] == IGNORED:
        return IGNORED  # or the model would learn to stop right after a prompt
    return 1 if field == "attention_mask" else eos


def length_of(document: Document) -> int:
    return len(next(iter(document.values())) if type(document) is dict else document)


class Documents(Annotate):
    """Checks each document and ends it with `eos`, so that a bad one is one bad sample."""

    label = "pack"

    def __init__(self, source: Node, eos: ByField | None, pad: ByField) -> None:
        super().__init__(source, "pack", np.asarray)
        self.user_code = ()
        self._eos = eos
        self._pad = pad
        self._has_dicts = isinstance(eos, Mapping) or isinstance(pad, Mapping)

    def apply(self, context: TaskContext, rows: Rows) -> Rows:
        values = rows.values
        if values and (ended := call_whole(context, self, partial(self._all, values), rows.keys)):
            return rows.with_columns(ended)
        return super().apply(context, rows)

    def _all(self, arrays: list[Any]) -> Ragged | None:
        """Vectors of one dtype pass or fail together, and are ended in one copy."""
        if set(map(type, arrays)) != {np.ndarray} or set(map(ndim_of, arrays)) != {1}:
            return None
        if len(set(map(dtype_of, arrays))) > 1 or arrays[0].dtype.kind not in "iu":
            return None
        end = self.annotated(arrays[0][:0])
        pieces: list[Any] = [end] * (2 * len(arrays))
        pieces[::2] = arrays
        lengths = np.fromiter(map(len, arrays), np.int64, len(arrays)) + len(end)
        offsets = offsets_of(lengths)
        tokens = slots.empty((int(offsets[-1]),), arrays[0].dtype.newbyteorder("="))
        return Ragged._of(np.concatenate(pieces, out=tokens), offsets)

    def annotated(self, value: Any) -> Document:
        tokens: Array = value
        if type(value) is not np.ndarray:
            if type(value) is not list and isinstance(value, Mapping):
                return self._fields(value)
            tokens = np.asarray(value)
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
            if tokens.shape != (0,):
                raise TypeError(
                    f"it joins 1-D arrays of integers, and met {_described(value, tokens)}. Pick "
                    "the tokens, or a dict of arrays, with map before it."
                )
            tokens = tokens.astype(np.int64)
        if self._eos is None and not self._pad:
            return tokens
        if self._has_dicts:
            self._check_names({TOKENS: tokens})
        return self._ended(tokens, TOKENS)

    def _fields(self, document: Mapping[str, Any]) -> dict[str, Array]:
        fields = {name: _as_field(name, value) for name, value in document.items()}
        if len(set(map(len, fields.values()))) != 1:
            raise ValueError(
                "it needs fields of one length, and met the lengths "
                f"{ {name: len(array) for name, array in fields.items()} }. Keep only those with "
                "one value a token, with map before it."
            )
        if self._has_dicts:
            self._check_names(fields)
        if len(fields) > 1:  # a single field is the tokens, whatever its name
            if isinstance(self._eos, int) and not fields.keys() <= _ENDED_BY_TOKEN:
                raise _ambiguous("eos", self._eos, fields, _ENDED_BY_TOKEN)
            if isinstance(self._pad, int) and self._pad and not fields.keys() <= _PADDED_BY_TOKEN:
                raise _ambiguous("pad", self._pad, fields, _PADDED_BY_TOKEN)
        return {name: self._ended(array, name) for name, array in fields.items()}

    def _check_names(self, fields: dict[str, Array]) -> None:
        # A field can't go without an end, and a guess could be a label that the model learns.
        if isinstance(self._eos, dict) and self._eos.keys() != fields.keys():
            raise ValueError(
                f"eos names {list(self._eos)}, but the document has the fields {list(fields)}. "
                "Give eos one value for each field."
            )
        if isinstance(self._pad, dict) and not self._pad.keys() <= fields.keys():
            raise ValueError(
                f"pad names {list(self._pad)}, but the document has the fields {list(fields)}. "
                "Name only those."
            )

    def _ended(self, array: Array, field: str) -> Array:
        if self._pad:
            _as_array(padding_of(self._pad, field), array.dtype, "pad", field)
        if self._eos is None:
            return array
        eos = _end_of(self._eos, field, array)
        return np.concatenate([array, _as_array(eos, array.dtype, "eos", field)])


def _ambiguous(argument: str, token: int, fields: dict[str, Array], known: set[str]) -> Exception:
    form = ", ".join(f"{name!r}: {token if name in TOKEN_FIELDS else '...'}" for name in fields)
    return AmbiguityError(
        f"{argument}={token} is a token, and doesn't say what belongs in the fields "
        f"{[name for name in fields if name not in known]}. Give a dict with a value for each, "
        f"{argument}={{{form}}}, or drop those fields with map."
    )


def _as_field(name: str, value: Any) -> Array:
    if name in PACKED_FIELDS:
        raise ValueError(f"it adds the field {name!r} itself. Rename or drop yours with map.")
    array = np.asarray(value)
    if array.ndim != 1 or array.dtype.kind not in NUMBER_KINDS:
        raise TypeError(
            f"it joins 1-D arrays of numbers, and the field {name!r} is "
            f"{_described(value, array)}. Keep only the fields to pack, with map before it."
        )
    if name in LABEL_FIELDS and array.dtype.kind in "ub":  # it must hold -100
        return array.astype(np.int64)
    # An empty list is float64 to NumPy, which must not turn a row of tokens into floats.
    return array if len(array) or hasattr(value, "dtype") else array.astype(np.int64)


def _described(value: Any, array: Array) -> str:
    return f"a {type(value).__name__} that makes {array.dtype} in the shape {array.shape}"


@lru_cache(maxsize=256)
def _as_array(number: float, dtype: np.dtype[Any], argument: str, field: str) -> Array:
    if not holds(dtype, number):
        raise ValueError(
            f"the field {field!r} has dtype {dtype}, which can't hold {argument}={number}. Widen "
            f"it with map, or give {argument} a dict with a value for each field."
        )
    return np.array([number], dtype)
