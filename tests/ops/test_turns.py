"""Whose turn it is in `groupby` with a full buffer and in `interleave`, beside plain models."""

import random

import feedline as fl


def test_the_oldest_of_the_largest_groups_leaves_a_full_buffer():
    keys = random.Random(0).choices(range(25), k=400)
    expected, groups = [], {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
        if len(groups[key]) == 3:
            expected.append(groups.pop(key))
        elif sum(map(len, groups.values())) == 20:
            expected.append(groups.pop(max(groups, key=lambda key: len(groups[key]))))
    options = {"buffer_size": 20, "group_size": 3, "guaranteed_group_size": 1}
    found = fl.source(range(400)).groupby(keys.__getitem__, **options)
    assert list(found) == [*expected, *groups.values()]


def test_interleave_passes_over_the_empty_places_of_a_long_cycle():
    found = fl.source(["a", "bbbbb", "", "ddd"]).interleave(list, 10**12, 2)
    assert "".join(found) == "abbddbbdb"
