"""What the tests of Parquet and Arrow share: tables of every type."""

import datetime
import decimal

import numpy as np
import pyarrow as pa

import feedline as fl

TYPES = {
    "bool": (pa.bool_(), lambda n: n % 2 == 0),
    "int8": (pa.int8(), lambda n: n % 100 - 50),
    "uint64": (pa.uint64(), lambda n: 2**64 - 1 - n),
    "float32": (pa.float32(), lambda n: n / 4),
    "text": (pa.string(), lambda n: "é" * (n % 5)),
    "large": (pa.large_string(), str),
    "view": (pa.string_view(), lambda n: "long enough to lie outside " * (n % 2)),
    "bytes": (pa.binary(), lambda n: bytes([n % 256] * (n % 3))),
    "fixed": (pa.binary(2), lambda n: bytes([n % 256, 1])),
    "null": (pa.null(), lambda n: None),
    "date": (pa.date32(), lambda n: datetime.date(2000 + n % 50, 1, 2)),
    "time": (pa.timestamp("us"), lambda n: datetime.datetime(2000, 1, 2, n % 24)),
    "decimal": (pa.decimal128(9, 2), decimal.Decimal),
    "kind": (pa.dictionary(pa.int8(), pa.string()), lambda n: "abc"[n % 3]),
    "ids": (pa.list_(pa.int32()), lambda n: [n] * (n % 4)),
    "gaps": (pa.large_list(pa.int64()), lambda n: [n, None][: n % 3]),
    "pair": (pa.list_(pa.float32(), 2), lambda n: [n, 0.5]),
    "boxes": (pa.list_(pa.list_(pa.int16(), 2)), lambda n: [[n, 1]] * (n % 3)),
    "words": (pa.list_(pa.string()), lambda n: ["a", None, str(n)][: n % 4]),
    "inner": (pa.struct({"a": pa.list_(pa.int8()), "b": pa.string()}), lambda n: {"a": [n % 9]}),
    "turns": (pa.list_(pa.struct({"b": pa.string()})), lambda n: [{"b": str(n)}] * (n % 3)),
    "map": (pa.map_(pa.string(), pa.list_(pa.int8())), lambda n: [("k", [n % 9])]),
}


def random_table(rng, rows, names=TYPES):
    columns = {"n": pa.array(range(rows), pa.int64())}
    for name in names:
        (kind, make), nulls = TYPES[name], rng.choice([0, 0, 0.3])
        values = [None if rng.random() < nulls else make(rng.randrange(999)) for _ in range(rows)]
        columns[name] = pa.array(values, kind)
    return pa.table(columns)


def plain(value):
    """As `to_pylist` gives it: no arrays, and None for NaN."""
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, list | tuple | fl.Pipe):
        return (tuple if isinstance(value, tuple) else list)(map(plain, value))
    return None if value != value else value


def skipping(pipe):
    """The good rows, and the messages of the bad ones."""
    with fl.Loader(pipe, workers=0, on_error="skip") as loader:
        return list(loader), [error.message for error in loader.errors]


def at_once(pipe):
    """The rows of a pipe with a length, from one read of its source."""
    with fl.Loader(pipe.batch(len(pipe)), workers=0) as loader:
        return next(iter(loader))
