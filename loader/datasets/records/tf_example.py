"""TensorFlow's `Example` and `SequenceExample`, read from protocol buffers' wire format.

Every field of theirs is a length and that many bytes, except numbers that come unpacked. As in any
message, unknown fields are skipped, and a message that comes twice is the sum of both.
"""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import DataError

# A tag is a field's number, times eight, plus its wire type.
_FIRST, _SECOND, _THIRD = 0x0A, 0x12, 0x1A
_BYTES, _FLOATS, _INTEGERS = _FIRST, _SECOND, _THIRD
_ONE_INTEGER, _ONE_FLOAT = 0x08, 0x0D
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_LONGEST_VARINT = 10
# Up to this many bytes of integers, a loop is quicker than NumPy.
_FEW_BYTES = 96
MOST_FIELDS, MOST_INTEGER_BYTES = 4_000_000, 64 << 20

# The offsets of a message's first byte, and of the one after its last.
Span = tuple[int, int]


class _Record:
    """The bytes, and how much more may be made of them: a field of two bytes takes some 200."""

    __slots__ = ("data", "fields_left", "integer_bytes_left")

    def __init__(self, data: bytes) -> None:
        self.data, self.fields_left, self.integer_bytes_left = data, MOST_FIELDS, MOST_INTEGER_BYTES


def _too_large(limit: str) -> DataError:
    return DataError(f"the record is over the limit of {limit}. Write smaller ones.")


def parse(data: bytes, names: Collection[str] | None = None) -> dict[str, Any]:
    """The features, or those in `names`, with a list of steps for each feature list.

    Raises ValueError if `data` is no such message, and DataError if it is over a limit.
    """
    record = _Record(data)
    fields = _fields(record, [(0, len(data))])
    if fields and not any(tag in (_FIRST, _SECOND) for tag, _ in fields):
        raise ValueError("it has other fields")
    context, lists = (_entries(record, _only(tag, fields), names) for tag in (_FIRST, _SECOND))
    features = {name: _feature(record, spans) for name, spans in context.items()}
    for name, spans in lists.items():
        if name in features:
            raise ValueError(f"{name!r} is both a feature and a feature list")
        steps = _only(_FIRST, _fields(record, spans))
        features[name] = [_feature(record, [step]) for step in steps]
    return features


def _varint(data: bytes, at: int, stop: int) -> tuple[int, int]:
    """A number, and the offset after it."""
    number = 0
    for count, byte in enumerate(data[at : min(at + _LONGEST_VARINT, stop)]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, at + count + 1
    raise ValueError("a number is cut short or too long")


def _fields(record: _Record, spans: Iterable[Span]) -> list[tuple[int, Span]]:
    """The tag and the value of each field in these parts of one message."""
    data, left, fields = record.data, record.fields_left, []
    for at, stop in spans:
        while at < stop:
            tag, start = data[at], at + 1
            if tag >= 0x80:
                tag, start = _varint(data, at, stop)
            kind = tag & 7
            if kind == _DELIMITED:
                if start < stop and (size := data[start]) < 0x80:
                    start += 1
                else:
                    size, start = _varint(data, start, stop)
                at = start + size
            elif kind == _VARINT:
                _, at = _varint(data, start, stop)
            elif kind in _FIXED_SIZES:
                at = start + _FIXED_SIZES[kind]
            else:
                raise ValueError("a field is of no known type")
            if at > stop or tag < 8:
                raise ValueError("a field is cut short or has no number")
            if (left := left - 1) < 0:
                raise _too_large(f"{MOST_FIELDS:,} fields")
            fields.append((tag, (start, at)))
    record.fields_left = left
    return fields


def _only(wanted: int, fields: list[tuple[int, Span]]) -> list[Span]:
    return [span for tag, span in fields if tag == wanted]


def _entries(
    record: _Record, spans: list[Span], names: Collection[str] | None
) -> dict[str, list[Span]]:
    """The values in a map, of which the last with a name counts."""
    entries = {}
    for entry in _only(_FIRST, _fields(record, spans)):
        name, value = "", []
        for tag, span in _fields(record, [entry]):
            if tag == _FIRST:
                name = record.data[span[0] : span[1]].decode()
            elif tag == _SECOND:
                value.append(span)
        if names is None or name in names:
            entries[name] = value
    return entries


def _feature(record: _Record, spans: list[Span]) -> Any:
    data, kind, lists = record.data, _BYTES, list[Span]()
    for tag, span in _fields(record, spans):
        if tag == kind:
            lists.append(span)
        elif tag in (_BYTES, _FLOATS, _INTEGERS):  # the last kind counts
            kind, lists = tag, [span]
    # An unpacked number has the same bytes as a packed run of one.
    unpacked = _ONE_FLOAT if kind == _FLOATS else _ONE_INTEGER if kind == _INTEGERS else _FIRST
    runs = [data[a:b] for tag, (a, b) in _fields(record, lists) if tag in (_FIRST, unpacked)]
    if kind == _BYTES:
        return runs
    for run in runs:
        if len(run) % 4 if kind == _FLOATS else run and run[-1] >= 0x80:
            raise ValueError("a list ends within a number")
    packed = b"".join(runs)
    if kind == _FLOATS:
        return np.frombuffer(packed, "<f4").astype(np.float32)
    record.integer_bytes_left -= len(packed)
    if record.integer_bytes_left < 0:
        raise _too_large("64 MiB of stored integers")
    return _integers(packed)


def _integers(packed: bytes) -> NDArray[np.int64]:
    if packed.isascii():  # each is one byte
        return np.frombuffer(packed, np.uint8).astype(np.int64)
    if len(packed) <= _FEW_BYTES:
        numbers, number, shift = [], 0, 0
        for byte in packed:
            number |= (byte & 0x7F) << shift
            if byte < 0x80:
                numbers.append(number & 0xFFFF_FFFF_FFFF_FFFF)
                number = shift = 0
            elif (shift := shift + 7) == 7 * _LONGEST_VARINT:
                raise ValueError("a number is too long")
        return np.array(numbers, np.uint64).view(np.int64)
    data = np.frombuffer(packed, np.uint8)
    lasts = np.flatnonzero(data < 0x80)
    values = data[lasts].astype(np.int64)
    # From each number's last byte backwards, while it has more. Before the first lies the last
    # number's end, at -1.
    longer = np.arange(len(lasts))
    for back in range(1, _LONGEST_VARINT + 1):
        earlier = data[lasts[longer] - back]
        has_more = earlier >= 0x80
        if not (longer := longer[has_more]).size:
            return values
        values[longer] = values[longer] << 7 | earlier[has_more] & 0x7F
    raise ValueError("a number is too long")
