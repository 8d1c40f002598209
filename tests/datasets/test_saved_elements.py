"""Elements come back from a saved folder as they went in, or are refused."""

from collections import OrderedDict, namedtuple

import numpy as np
import pyarrow as pa
import pytest

import feedline as fl
from feedline.columns.kinds import Objects, Ragged, Scalars, unstack
from feedline.datasets import Arrow
from feedline.errors import AmbiguityError
from tests.support.saved import assert_same, write_elements

DTYPES = ["bool", "uint8", "uint16", "int32", "uint64", "float16", "float64", "complex64"]
MAKERS = {
    "tokens": lambda n: np.arange(128000, 128000 + n % 4, dtype=np.int32),
    "fixed shape": lambda n: np.full((2, 3), n, np.float32),
    "any shape": lambda n: np.arange(n * 6).reshape(2, n, 3).T,
    "no axes": lambda n: np.array(n, np.int8),
    "dtypes": lambda n: {d: (np.arange(n).astype(d), np.dtype(d).type(n % 3)) for d in DTYPES},
    "python": lambda n: (n - 2**63, n / 3, n % 3 == 0, "é\0" * n, b"\xff" * n, None, (), {}),
    "example": lambda n: fl.Example(np.ones((n, 1), bool), {"a": {"b": [n] * n}}),
    "chat": lambda n: [{"role": "user", "parts": [["x"] * k, []]} for k in range(n // 5)],
    "none at first": lambda n: {"a": None if n < 7 else (n, [np.ones((n, 2))], np.complex64(n))},
    "none later": lambda n: {"a": None if n > 2 else {"b": [None, n]}, "c": [None] * n},
    "some none": lambda n: {"a": np.arange(n), "b": True} if n % 3 else None,
    "only none": lambda n: None,
    "empty": lambda n: {},
    "keys of the format": lambda n: {"__origins__": n, "value": "v", "valid": [n], "none": None},
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_elements_come_back_in_any_order(tmp_path, make):
    elements = [make(n) for n in range(11)]
    source = Arrow(write_elements(tmp_path, elements))
    assert_same(list(source), elements)
    order = [10, 0, 7, 7, 3, 5]
    assert_same(list(source.select(order)), [elements[n] for n in order])
    assert_same([source[n] for n in order], [elements[n] for n in order])
    for path in tmp_path.glob("*.arrow"):
        pa.ipc.open_file(path).read_all().validate(full=True)


@pytest.mark.slow
def test_tensors_keep_their_dtypes(tmp_path):
    torch = pytest.importorskip("torch")
    dtypes = torch.bfloat16, torch.int64, torch.bool, torch.float8_e5m2, torch.complex64
    elements = [
        [(torch.ones(n, 2).to(d).T, torch.tensor(n).to(d), torch.arange(n).to(d)) for d in dtypes]
        for n in range(6)
    ]
    elements = list(map(tuple, elements))
    for found, saved in zip(Arrow(write_elements(tmp_path, elements)), elements, strict=True):
        for a, b in zip(sum(found, ()), sum(saved, ()), strict=True):
            assert (a.dtype, a.shape, a.tolist()) == (b.dtype, b.shape, b.tolist())


def test_columns_are_saved_as_their_elements_are(tmp_path):
    columns = {
        "ids": Ragged(np.arange(9, dtype=np.uint16), [0, 2, 2, 5, 8, 9]),
        "boxes": Ragged(np.arange(18.0).reshape(9, 2), [0, 2, 2, 5, 8, 9]),
        "pair": fl.Example(np.arange(30).reshape(3, 2, 5).T, np.arange(5, dtype=np.int8)),
        "rows": np.ones((5, 3), np.complex64),
        "python": (Scalars(np.arange(5)), Scalars(np.ones(5, bool)), Objects(list("abcde"))),
    }
    elements = unstack(columns)
    assert_same(list(Arrow(write_elements(tmp_path, elements, columns=columns))), elements)


def test_keys_may_come_in_another_order(tmp_path):
    elements = [{"a": 1, "b": "x"}, {"b": "y", "a": 2}, {"b": "z", "a": 3}]
    assert list(Arrow(write_elements(tmp_path, elements, rows_a_file=2))) == elements


def test_pyarrow_reads_a_dicts_fields_as_columns(tmp_path):
    write_elements(tmp_path, [{"ids": np.array([128000, 1], np.int32), "text": "a"}])
    assert pa.ipc.open_file(tmp_path / "00000.arrow").read_all().to_pylist() == [
        {"ids": [128000, 1], "text": "a", "__origins__": [{"place": 0, "row": 0}]}
    ]


@pytest.mark.parametrize(
    ("usual", "odd", "message"),
    [
        (1, 0.5, "is a float, where earlier values were an int. Give it one type"),
        (0.5, 2**53 + 1, "is an int, where earlier values were a float"),
        (1, True, "is a bool"),
        (np.ones(1, "u2"), np.array([128000], "i4"), "1-D array of int32, where .* of uint16"),
        (np.ones(1), np.ones((1, 1)), "2-D array"),
        ({"a": 1}, {"b": 1}, r"keys \['b'\], where .* keys \['a'\]. .* None for a missing"),
        ((1, 2), (1, 2, 3), "tuple of 3"),
        ((1, 2), fl.Example(1, 2), "an Example"),
        ([1], ["a"], r"\[\.\.\.\] is a str, .* use a tuple"),
        (1, 2**63, "64 bits"),
        ("a", "\ud800", "surrogate"),
        (None, {1: 2}, "the key 1"),
        (None, {1}, "type set. Nothing is pickled"),
        (None, OrderedDict(a=1), "collections.OrderedDict"),
        (None, namedtuple("Point", "x")(1), "Point"),
        (None, np.array(["a"]), "array of <U1"),
        (None, np.ma.masked_array([1]), "MaskedArray"),
    ],
)
@pytest.mark.parametrize("place", [3, 4], ids=["within a file", "in another file"])
def test_a_misfit_is_refused_by_sample_and_field(tmp_path, usual, odd, message, place):
    elements = [{"x": usual}] * place + [{"x": odd}]
    with pytest.raises(AmbiguityError, match=rf"save: sample {place}\b.*field \['x'\].*{message}"):
        write_elements(tmp_path, elements)
    assert not (tmp_path / "feedline.json").exists()
