import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.ops.sampling import permute


def order(length, seed):
    pipe = fl.source(np.arange(length)).shuffle().batch(length).collate()
    return next(iter(fl.Loader(pipe, workers=0, seed=seed)))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 70_000), st.integers(0, 2**64 - 1))
@example(1, 0)
@example(2, 0)
@example(8192, 0)
@example(8193, 0)
@example(65536, 0)
@example(65537, 2**64 - 1)
def test_is_a_permutation_however_it_is_read(length, key):
    whole = permute(np.arange(length), length, key)
    np.testing.assert_array_equal(np.sort(whole), np.arange(length))
    parts = [
        permute(part, length, key) for part in np.array_split(np.arange(length), min(length, 11))
    ]
    np.testing.assert_array_equal(np.concatenate(parts), whole)


def test_a_length_beyond_memory():
    pipe = fl.source(range(10**10)).shuffle()
    first = list(pipe.take(1000))
    assert len(set(first)) == 1000
    assert {index // 10**9 for index in first} == set(range(10))
    assert 0 <= pipe[-1] < 10**10


@pytest.mark.parametrize("length", [8192, 8193, 65537])
def test_position_neighbour_and_adjacent_seed_say_nothing_of_the_index(length):
    first, second = order(length, 5), order(length, 6)
    for a, b in (np.arange(length), first), (first[1:], first[:-1]), (first, second):
        # Chi-squared with 225 degrees of freedom: mean 225, deviation 21.
        for cell in (lambda x: x * 16 // length), (lambda x: x % 16):
            counts = np.bincount(cell(a) * 16 + cell(b), minlength=256)
            assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 330
    assert (first == second).sum() < 10


def test_all_orders_of_a_short_pipe_are_equally_likely():
    orders = [permute(np.arange(3), 3, key) for key in range(1200)]
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 6
    assert counts.min() > 150
