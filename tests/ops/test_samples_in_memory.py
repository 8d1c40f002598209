"""Samples in memory are copied as seldom as possible, and never shared with a batch."""

import copy
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest

import feedline as fl
from feedline.batchify import Append, AsList, Group, Jagged, Pad, Stack
from feedline.ops.sources import CompactList


@dataclass
class Record:
    x: np.ndarray
    tags: list


class Pair(NamedTuple):
    x: np.ndarray
    tags: list


def overwrite(value):
    """Change all that can be changed in place."""
    if isinstance(value, fl.Ragged):
        overwrite(value.values)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        value[...] = -1
    elif isinstance(value, dict | Record):
        overwrite(list((value if isinstance(value, dict) else vars(value)).values()))
    elif isinstance(value, list | tuple | np.ndarray):
        for item in value:
            overwrite(item)
    if isinstance(value, list | dict | set):
        value.clear()


def holding(item):
    objects = np.empty(1, object)
    objects[0] = item
    return objects


def described(value):
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape, repr(value.tolist())
    if isinstance(value, dict):
        return {key: described(field) for key, field in value.items()}
    if isinstance(value, list | tuple):
        return type(value), list(map(described, value))
    return repr(value)


def with_and_without_rules(pipe, monkeypatch, **options):
    for setting in "10":
        monkeypatch.setenv("FEEDLINE_OPTIMIZE", setting)
        with fl.Loader(pipe, seed=0, **{"workers": 0} | options) as loader:
            yield [(described(batch), loader.info.origins) for batch in loader]


@pytest.mark.parametrize(
    ("make", "function"),
    [
        (lambda x: {"x": x, "tags": ["a"], "seen": {1}}, Stack()),
        (lambda x: (x, [x, x[:1], "a"]), Stack()),
        (lambda x: Record(x, ["a"]), Stack()),
        (lambda x: Pair(x, ["a"]), Stack()),
        (lambda x: holding([1]), Stack()),
        (lambda x: {"x": x}, AsList()),
        (lambda x: (x, x, x, x), Group(Pad(), Jagged(), Append(expand=False), AsList())),
    ],
)
@pytest.mark.parametrize("batch_size", [1, 2])
def test_changing_a_batch_leaves_the_list_alone(make, function, batch_size, capsys):
    data = [make(np.full(3, n)) for n in range(4)]
    before = copy.deepcopy(data)
    pipe = fl.source(data).shuffle().batch(batch_size).collate(function)
    pipe.explain()
    assert "collate without copies" in capsys.readouterr().out
    for batch in pipe:
        overwrite(batch)
    assert repr(data) == repr(before)


@pytest.mark.parametrize(
    "rest",
    [
        lambda pipe, spoil: pipe.map(spoil).batch(2).collate(),
        lambda pipe, spoil: pipe.batch(2).collate(spoil),
        lambda pipe, spoil: pipe.batch(2).map(spoil).collate(),
        lambda pipe, spoil: pipe.batch(1).collate().zip(pipe.map(spoil)),
    ],
)
def test_a_function_that_changes_its_argument_gets_a_copy(rest):
    def spoil(value):
        overwrite(value)
        return [0]

    data = [np.ones(3) for _ in range(4)]
    assert list(rest(fl.source(data), spoil))
    assert np.all(np.stack(data) == 1)


@pytest.mark.slow
@pytest.mark.parametrize("odd", [7, 7.5])
def test_workers_stack_many_batches_as_they_would_each(odd, monkeypatch):
    data = [{"n": n, "x": np.full(3, n, np.int16)} for n in range(2001)]
    data[1500:1504] = [{**sample, "n": odd} for sample in data[1500:1504]]
    pipe = fl.source(data).batch(4).collate()
    optimized, plain = with_and_without_rules(pipe, monkeypatch, workers=1)
    assert optimized == plain


@pytest.mark.parametrize(
    "data",
    [
        np.arange(24.0).reshape(12, 2),
        {"a": np.arange(12), "b": fl.Ragged(np.arange(24), np.arange(13) * 2)},
        [{"n": n, "x": np.full(2, n), "ok": n > 3} for n in range(12)],
        [(n, str(n)) for n in range(12)],
        [n if n < 8 else n / 2 for n in range(12)],
    ],
)
def test_windows_are_the_same_when_gathered_at_once(data, monkeypatch):
    pipe = fl.source(data).window(3, stride=2, pad=True).collate().shuffle().batch(2).collate()
    optimized, plain = with_and_without_rules(pipe, monkeypatch)
    assert optimized == plain


def test_a_compact_list_gives_many_items_at_once():
    items = [{"a": 1}, "", (2, b"x"), None]
    assert CompactList(items).take(np.array([3, 0, 2, 0])) == [None, items[0], items[2], items[0]]


def test_inputs_are_not_read_again_and_again_for_an_expansion_with_large_outputs():
    reads = []

    def noted(number):
        reads.append(number)
        return number

    pipe = fl.source(range(200)).map(noted).flat_map(lambda _: [bytes(1 << 19)])
    assert sum(1 for _ in pipe) == 200
    assert 200 <= len(reads) < 500


def test_cached_small_arrays_are_writable_and_apart():
    def twice(number):
        array = np.full(2, number)
        array.flags.writeable = False
        return {"a": array, "b": array, "swapped": array.astype(">i4" if number else "<i4")}

    with fl.Loader(fl.source(range(2)).map(twice).cache(), workers=0) as loader:
        list(loader)
        for number, sample in enumerate(loader):
            sample["a"] += 1
            assert sample["b"].tolist() == [number] * 2
            assert sample["swapped"].dtype.isnative == (number == 0)


def test_a_flat_object_is_copied_without_deepcopy(monkeypatch):
    record = Record(np.ones(2), ["a"])
    record.again = record.x
    monkeypatch.delattr(copy, "deepcopy")
    other = fl.source([record])[0]
    assert type(other) is Record and repr(other) == repr(record) and other.again is other.x
    overwrite(other)
    assert (record.x.tolist(), record.tags) == ([1, 1], ["a"])


def test_other_objects_are_still_copied_in_their_own_ways():
    class OwnWay:
        def __deepcopy__(self, memo):
            return "own"

    class Slotted(Record):
        __slots__ = ("extra",)

    slotted, looped = Slotted(np.ones(1), []), Record(np.ones(1), [])
    slotted.extra = 7
    looped.tags.append(looped)
    own, slots, loop = fl.source([OwnWay(), slotted, looped])
    assert (own, slots.extra) == ("own", 7)
    assert loop.tags[0] is loop is not looped


@pytest.mark.slow
def test_a_sparse_matrix_gives_its_rows():
    sparse = pytest.importorskip("scipy.sparse")
    batches = fl.source(sparse.csr_matrix(np.eye(4))).batch(2).collate(sparse.vstack)
    assert np.array_equal(np.concatenate([batch.toarray() for batch in batches]), np.eye(4))


@pytest.mark.parametrize("other", ["text", None, ["a list"]])
def test_an_array_of_objects_beside_numbers_gives_what_its_samples_would(other):
    objects = np.fromiter(["a", other, "c", other], object)
    numbers = np.arange(4, dtype=np.float32)
    samples = [{"x": x, "o": o} for x, o in zip(numbers, objects, strict=True)]
    pipes = [fl.source(data).shuffle() for data in ({"x": numbers, "o": objects}, samples)]
    assert repr(list(pipes[0])) == repr(list(pipes[1]))
    found, expected = (list(fl.Loader(p.batch(3).collate(), workers=0, seed=0)) for p in pipes)
    assert repr(found) == repr(expected)
