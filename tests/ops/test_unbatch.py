"""`unbatch` turns collated batches back into rows."""

from collections import UserDict, namedtuple

import numpy as np
import pytest

import feedline as fl

Pair = namedtuple("Pair", "x name")


@pytest.mark.parametrize(
    "make",
    [
        lambda n: np.full(2, n),
        lambda n: {"x": np.full(2, n), "more": {"name": str(n), "n": np.int16(n)}},
        lambda n: (np.full(2, n), str(n)),
        lambda n: Pair(np.full(2, n), str(n)),
    ],
)
def test_it_undoes_collate_and_keeps_each_row_s_origin(make):
    samples = list(map(make, range(7)))
    loader = fl.Loader(fl.source(samples).batch(3).collate().unbatch(), workers=0)
    rows, origins = zip(*((row, loader.info.origins[0][0].index) for row in loader), strict=True)
    assert repr(list(rows)) == repr(samples)
    assert list(origins) == list(range(7))


def test_it_takes_any_mapping_and_ragged_rows():
    batch = UserDict(ids=fl.Ragged([1, 2, 3], [0, 2, 3]))
    assert [row["ids"].tolist() for row in fl.source([batch]).unbatch()] == [[1, 2], [3]]


def test_levels_count_axes_but_all_levels_are_only_lists():
    pipe = fl.source([[np.arange(4).reshape(2, 2)]])
    assert list(pipe.unbatch(3)) == [0, 1, 2, 3]
    assert [each.shape for each in pipe.unbatch(-1)] == [(2, 2)]


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"x": np.ones(2), "name": "ab"}, "met a dict with 'ab'"),
        ((np.ones(2), np.ones(3)), r"lengths \[2, 3\]"),
        ({}, "met a dict. Lower"),
        (np.ones(()), "met a ndarray. Lower"),
    ],
)
def test_it_refuses_what_has_no_rows(batch, message):
    with pytest.raises(fl.FeedlineError, match=message):
        list(fl.source([batch]).unbatch())
