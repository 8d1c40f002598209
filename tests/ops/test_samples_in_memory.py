"""Samples in memory are copied as seldom as possible, and never shared with a batch."""

import contextlib
import copy
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest

import feedline as fl
from feedline.batchify import Append, AsList, Group, Jagged, Pad, Stack
from feedline.ops.sources import CompactList, Source
from feedline.plan import lending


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
    assert reads == list(range(200))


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


def large_samples(form):
    arrays = np.arange(12 * 4096, dtype=np.float32).reshape(12, 4096)
    if form == "list":
        return [{"n": n, "x": x, "tags": ["a"]} for n, x in enumerate(arrays)]
    forms = {
        "arrays": arrays,
        "strided": np.asfortranarray(arrays),
        "swapped": arrays.astype(">f4"),
    }
    return {"n": np.arange(12), "x": forms[form]}


def is_odd(sample):
    return sample["n"] % 2 == 1


AFTER_FILTERS = [
    lambda pipe: pipe.batch(4),
    lambda pipe: pipe.batch(1).collate(),
    lambda pipe: pipe.batch(4).collate(AsList()),
    lambda pipe: pipe.take(5).shuffle(3).batch(2).collate(),
    lambda pipe: pipe.map(lambda sample: sample["x"].__iadd__(1)).batch(4, last="pad").collate(),
]


@pytest.mark.parametrize("form", ["list", "arrays", "strided", "swapped"])
@pytest.mark.parametrize("rest", AFTER_FILTERS)
def test_filters_of_large_samples_give_the_same_batches_and_spare_the_data(form, rest, monkeypatch):
    data = large_samples(form)
    pipe = rest(fl.source(data).shuffle().filter(is_odd))
    for batch in pipe:
        overwrite(batch)
    np.testing.assert_equal(data, large_samples(form))
    optimized = list(pipe)
    monkeypatch.setenv("FEEDLINE_OPTIMIZE", "0")
    np.testing.assert_equal(optimized, list(pipe))
    assert repr(optimized) == repr(list(pipe))


@pytest.mark.parametrize("form", ["list", "arrays"])
def test_large_samples_that_a_filter_keeps_stay_in_their_source(form, monkeypatch):
    lent, make = [], lending.Lent.__init__
    monkeypatch.setattr(lending.Lent, "__init__", lambda *given: lent.append(1) or make(*given))
    assert sum(map(len, fl.source(large_samples(form)).filter(is_odd).batch(4))) == len(lent) == 6


@pytest.mark.parametrize(
    "change",
    [
        lambda sample: np.negative(sample["x"], sample["x"]) is not None,
        lambda sample: sample.__setitem__("n", -1) is None,
        lambda sample: sample["tags"].__iadd__(["b"]) is not None,
    ],
)
def test_what_a_filter_changes_in_a_large_sample_reaches_only_the_batch(change):
    data, changed = large_samples("list"), large_samples("list")
    assert all(map(change, changed))
    np.testing.assert_equal(list(fl.source(data).filter(change).batch(12)), [changed])
    np.testing.assert_equal(data, large_samples("list"))


def is_finite_by_try(sample):
    try:
        return np.isfinite(np.nan_to_num(sample["x"], copy=False)).all()
    except ValueError:
        return False


def is_finite_by_suppress(sample):
    with contextlib.suppress(ValueError):
        return np.isfinite(np.nan_to_num(sample["x"], copy=False)).all()
    return False


@pytest.mark.parametrize("is_finite", [is_finite_by_try, is_finite_by_suppress])
def test_a_filter_that_catches_errors_gets_large_samples_that_it_can_write_to(is_finite):
    data = large_samples("list")
    np.testing.assert_equal(list(fl.source(data).filter(is_finite).batch(12)), [data])


@pytest.mark.parametrize("width", [2, 4096])
def test_arrays_with_text_beside_them_can_be_filtered(width):
    text = np.array(["a", "b", "c", "d"], object)
    data = {"n": np.arange(4), "x": np.ones((4, width)), "text": text}
    (batch,) = fl.source(data).filter(is_odd).batch(2).collate()
    assert (batch["n"].tolist(), batch["text"]) == ([1, 3], ["b", "d"])


@pytest.mark.slow
@pytest.mark.parametrize(("form", "rest"), [("list", 1), ("strided", 3), ("swapped", 4)])
@pytest.mark.parametrize("world_size", [1, 2])
def test_workers_filter_large_samples_alike(form, rest, world_size, monkeypatch):
    pipe = AFTER_FILTERS[rest](fl.source(large_samples(form)).filter(is_odd))
    options = {"workers": 1, "rank": 0, "world_size": world_size, "share": False}
    optimized, plain = with_and_without_rules(pipe, monkeypatch, **options)
    assert optimized == plain


@pytest.mark.parametrize("function", [Stack(), AsList(), Group(default=Pad())])
def test_changing_a_batch_leaves_the_cache_alone(function, capsys):
    pipe = fl.source(range(2)).map(lambda n: {"x": np.full(4096, n)}).cache()
    pipe = pipe.batch(1).collate(function)
    pipe.explain()
    assert "collate without copies: cache" in capsys.readouterr().out
    with fl.Loader(pipe, workers=0) as loader:
        first = copy.deepcopy(list(loader))
        overwrite(list(loader))
        np.testing.assert_equal(list(loader), first)


def test_inner_batches_of_data_in_memory_are_read_together(monkeypatch):
    reads, read = [], Source.read
    monkeypatch.setattr(Source, "read", lambda *given: reads.append(1) or read(*given))
    rows = fl.source(np.arange(601)).batch(2).unbatch()
    assert list(rows) == list(range(601))
    assert len(reads) < 100
