import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import frozen

import feedline as fl
from feedline import transforms


def numbers(*bounds):
    return fl.source(np.arange(*bounds))


def epochs(pipe, count, **options):
    loader = fl.Loader(pipe, workers=0, **options)
    return [list(loader) for _ in range(count)]


def chunks(items, n):
    return [items[start : start + n] for start in range(0, len(items), n)]


def in_turn(rounds):
    return [item for items in rounds for item in items if item is not None]


def padded(items, n):
    return chunks(items + [items[i % len(items)] for i in range(-len(items) % n)], n)


# Each operation with an argument n, on a pipe and on a list.
OPERATIONS = {
    "map": (lambda p, n: p.map(lambda x: (x, n)), lambda s, n: [(x, n) for x in s]),
    "take": (fl.Pipe.take, lambda s, n: s[:n]),
    "skip": (fl.Pipe.skip, lambda s, n: s[n:]),
    "repeat": (lambda p, n: p.repeat(n % 3), lambda s, n: s * (n % 3)),
    "cycle": (lambda p, n: p.repeat().take(n), lambda s, n: (s * n)[:n]),
    "batch": (lambda p, n: p.batch(n + 1), lambda s, n: chunks(s, n + 1)),
    "drop": (lambda p, n: p.batch(n + 1, True), lambda s, n: chunks(s, n + 1)[: len(s) // (n + 1)]),
    "pad": (lambda p, n: p.batch(n + 1, last="pad"), lambda s, n: padded(s, n + 1)),
    "concat": (lambda p, n: p.concat(numbers(n), p), lambda s, n: [*s, *range(n), *s]),
    "zip": (
        lambda p, n: p.take(n).zip(numbers(n).take(len(p))),
        lambda s, n: list(zip(s, range(n), strict=False)),
    ),
    "mux": (lambda p, n: p.mux(numbers(n)), lambda s, n: in_turn(zip(s, range(n), strict=False))),
    "longest": (
        lambda p, n: p.mux(numbers(n), numbers(2), longest=True),
        lambda s, n: in_turn(itertools.zip_longest(s, range(n), range(2))),
    ),
    "select": (lambda p, n: p.select(range(-1, -len(p) - 1, -2)), lambda s, n: s[::-2]),
}


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.sampled_from([np.arange, range]),
    st.integers(0, 9),
    st.lists(st.tuples(st.sampled_from(list(OPERATIONS)), st.integers(0, 5)), max_size=4),
)
def test_operations_mean_what_they_do_in_plain_python(make, length, operations):
    pipe, expected = fl.source(make(length)), list(range(length))
    for name, n in operations:
        if name in ("repeat", "cycle") and not expected:  # which raises
            continue
        on_pipe, on_list = OPERATIONS[name]
        pipe, expected = on_pipe(pipe, n), on_list(expected, n)
    assert list(pipe) == expected
    assert len(pipe) == len(expected)
    if expected:
        assert (pipe[len(pipe) // 2], pipe[-1]) == (expected[len(pipe) // 2], expected[-1])
    with pytest.raises(IndexError):
        pipe[len(expected)]


def test_shuffle_is_new_in_each_epoch_and_pass_unless_fixed():
    passes = [
        part for epoch in epochs(numbers(20).shuffle().repeat(2), 2) for part in chunks(epoch, 20)
    ]
    assert len(set(map(tuple, passes))) == 4
    assert all(sorted(part) == list(range(20)) for part in passes)
    fixed = numbers(20).shuffle(reshuffle=False)
    assert epochs(fixed, 2, seed=3) == [list(fixed)] * 2
    seeded = numbers(20).shuffle(seed=1)
    assert epochs(seeded, 2, seed=3) == epochs(seeded, 2, seed=4)


def test_rollover_opens_the_next_epoch_with_the_rest():
    stream = [x for epoch in epochs(numbers(7).shuffle(), 5) for x in epoch]
    rolled = epochs(numbers(7).shuffle().batch(3, last="rollover"), 5)
    assert [batch for epoch in rolled for batch in epoch] == chunks(stream, 3)[:11]


def test_sample_follows_its_weights_and_is_fresh_each_epoch():
    first, second = epochs(numbers(3).sample(2000, [1, 0, 3]), 2)
    assert first != second
    assert set(first) == {0, 2}
    assert 420 < first.count(0) < 580
    assert sorted(numbers(9).sample(9, replacement=False)) == list(range(9))
    assert sorted(numbers(4).sample(3, [1, 0, 9, 2], replacement=False)) == [0, 2, 3]


def test_mix_keeps_its_proportions():
    pipes = [fl.source(["a"] * 6), fl.source(["b"] * 6)]
    assert Counter(fl.mix(pipes, [2, 1])) == {"a": 6, "b": 3}
    assert Counter(fl.mix(pipes, [2, 1], "all"))["b"] == 6
    assert Counter(fl.mix(pipes, [2, 1], "never").take(300)) == {"a": 200, "b": 100}


@pytest.mark.parametrize(
    ("sample", "columns", "expected"),
    [
        ((1, 2, 3), (1,), (1, "2", 3)),
        ([1, 2, 3], ([2, 0],), [2, "31"]),
        ((1, 2), (0, -1), (1, 2, "1")),
        ((1, 2), (0, 1), (1, "1")),
        ({"a": 1, "b": 2}, (["a", "b"],), {"a": "12"}),
        ({"a": 1}, ("a", "b"), {"a": 1, "b": "1"}),
        (fl.Example(1, 2), ("target",), fl.Example(1, "2")),
    ],
)
def test_map_on_columns(sample, columns, expected):
    pipe = fl.source([sample]).map(lambda *fields: "".join(map(str, fields)), *columns)
    assert frozen(pipe[0]) == frozen(expected)


@pytest.mark.parametrize("dtype", ["u1", "i8", "f2", "f8", ">f4"])
@pytest.mark.parametrize("shape", [(), (2, 3)])
@pytest.mark.parametrize("count", [0, 1, 2])
def test_stacked_reads_equal_reads_one_by_one(dtype, shape, count):
    data = (np.random.default_rng(0).random((7, *shape)) * 200).astype(dtype)
    stacked = fl.source((data, np.arange(7)))
    single = stacked.map(lambda sample: sample)
    for _ in range(count):
        stacked, single = (p.map(transforms.Normalize(0.3, 0.7)) for p in (stacked, single))
    assert frozen(list(stacked)) == frozen(list(single))
    assert frozen(list(stacked.batch(3).collate())) == frozen(list(single.batch(3).collate()))


class Squares(fl.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index * index


class ManySquares(Squares):
    def __init__(self):
        self.calls = []

    def __getitems__(self, indices):
        self.calls.append(indices)
        return [index * index for index in indices]


class TestSources:
    def test_tuples_and_dicts_of_arrays_are_read_row_by_row(self):
        assert list(fl.source((np.arange(2), ["a", "b"]))) == [(0, "a"), (1, "b")]
        assert list(fl.source({"x": np.arange(2)})) == [{"x": 0}, {"x": 1}]
        assert list(fl.source((5, 6))) == [5, 6]

    def test_a_masked_array_keeps_its_mask(self):
        assert fl.source(np.ma.masked_equal([[1, 2]], 2))[0].tolist() == [1, None]

    def test_a_dataset_is_a_pipe(self):
        assert list(Squares().batch(3)) == [[0, 1, 4], [9]]

    def test_a_dataset_may_not_hide_a_method(self):
        with pytest.raises(fl.ArgumentError, match="hide"):
            Squares().shuffle = True
        with pytest.raises(fl.ArgumentError, match="hide"):
            type("Hiding", (Squares,), {"batch": 3})

    def test_getitems_reads_a_batch_at_once(self):
        dataset = ManySquares()
        assert list(dataset.batch(3)) == [[0, 1, 4], [9]]
        assert dataset.calls == [[0, 1, 2], [3]]

    def test_an_inherited_getitems_does_not_bypass_getitem(self):
        class Negated(ManySquares):
            def __getitem__(self, index):
                return -super().__getitem__(index)

        assert list(Negated().batch(4)) == [[0, -1, -4, -9]]

    def test_torch_datasets(self):
        torch = pytest.importorskip("torch")
        dataset = torch.utils.data.TensorDataset(torch.arange(5), torch.arange(5) * 2)
        subset = torch.utils.data.Subset(dataset, [4, 1])
        (batch,) = fl.source(subset).batch(2).collate()
        assert frozen(batch) == frozen((np.array([4, 1]), np.array([8, 2])))

    @pytest.mark.parametrize(
        "data", [{"x": np.zeros((2, 1))}, [{"x": np.zeros(1)}] * 2, {"x": [[0], [0]]}]
    )
    def test_no_map_can_alter_a_built_in_source(self, data):
        def increment(sample):
            sample["x"][0] += 1
            return sample.pop("x")[0]

        assert epochs(fl.source(data).select([0, 0, 1]).map(increment), 2) == [[1, 1, 1]] * 2

    def test_changing_info_changes_no_later_epoch(self):
        pipe = numbers(6).shuffle(reshuffle=False).batch(3).collate()
        expected, loader = frozen(list(pipe)), fl.Loader(pipe, workers=0)
        for _ in loader:
            loader.info.index[:] = 0
        assert frozen(list(loader)) == expected


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: fl.source("path"), "one value"),
        (lambda p: fl.source(([1], [1, 2])), "lengths differ"),
        (lambda p: p.batch(0), "batch_size.*at least 1"),
        (lambda p: p.batch(2, last="wrap"), "rollover"),
        (lambda p: p.batch(2, True, "pad"), "contradicts"),
        (lambda p: p.map(3), "function"),
        (lambda p: p.map(abs, output_col=1), "input_col"),
        (lambda p: p.map(transforms.Stack()), r"Put \.batch"),
        (lambda p: p.take(-1), "take: n"),
        (lambda p: p.zip([1]), "feedline.source"),
        (lambda p: p.repeat().concat(p), "never ends"),
        (lambda p: p.select([3]), "index 3"),
        (lambda p: p.select([True]), "flatnonzero"),
        (lambda p: p.sample(4, replacement=False), "4 from 3"),
        (lambda p: p.sample(1, [1]), "3 weights"),
        (lambda p: fl.mix([p], [0]), "not all zero"),
        (lambda p: p.sharding_filter().sharding_filter(), "only one"),
        (lambda p: p.sharding_filter().select([2]), "before sharding_filter"),
        (lambda p: p.sharding_filter().sample(3, replacement=False), "before sharding_filter"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(fl.ArgumentError, match=message):
        make(numbers(3))
