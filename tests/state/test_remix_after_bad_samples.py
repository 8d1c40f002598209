"""`remix=True` where a function that comes or goes leaves samples out, by failing or filtering."""

from collections import Counter
from itertools import islice

import pytest

import feedline as fl

COUNT = 60
INDEXED = fl.source(range(COUNT))
STREAMED = fl.source(range(0, COUNT, 6)).flat_map(lambda n: range(n, n + 6)).shuffle(5)
SOURCES = {"indexed": INDEXED, "streamed": STREAMED}


def is_good(number):
    return number % 5 > 0


def failing(number):
    if not is_good(number):
        raise ValueError("bad")
    return number


def all_failing(numbers):
    return list(map(failing, numbers))


def in_batches(pipe, function=None):
    return (pipe.batch(4).map(function) if function else pipe.batch(4)).unbatch()


def in_lists(pipe, function=None):
    lists = pipe.map(lambda n: [n, n + 301, n + 602]).skip(0)
    return (lists.map_each(function) if function else lists).flat_map(iter)


def thrice(number):
    return [number, number + 100, number + 200]


def streaming(pipe):
    return pipe.flat_map(lambda n: [n])


FOLLOWERS = {
    "nothing": lambda p: p,
    "a buffer": lambda p: p.map(int).shuffle(9),
    "a take": lambda p: p.take(1000),
    "a concat": lambda p: p.concat(fl.source([1001, 1002])),
    "an expansion": lambda p: p.flat_map(thrice),
    "a take and an expansion": lambda p: p.take(1000).flat_map(thrice),
    "two expansions": lambda p: streaming(p).flat_map(thrice),
    "a batch, undone": in_batches,
    "a batch, undone, and a buffer": lambda p: in_batches(p).shuffle(9),
    "shards": lambda p: streaming(p).shuffle(3).sharding_filter(shards=2),
}
CHANGES = {
    "a map goes": (lambda p: p.map(failing), lambda p: p),
    "a map is replaced": (lambda p: p.map(failing), lambda p: p.random_map(lambda n, rng: n)),
    "a map comes": (lambda p: p, lambda p: p.map(failing)),
    "a map of batches goes": (lambda p: in_batches(p, all_failing), in_batches),
    "a map of batches comes": (in_batches, lambda p: in_batches(p, all_failing)),
    "a filter goes": (lambda p: p.filter(is_good), lambda p: p),
}


def loader_of(pipe, on_error="skip"):
    return fl.Loader(pipe.batch(2), workers=0, on_error=on_error, max_errors=None)


def remixed(before, after, steps, on_error="skip"):
    """The samples on both sides of the change."""
    first, second = loader_of(before), loader_of(after, on_error)
    done = list(islice(first, steps))
    second.load_state_dict(first.state_dict(), remix=True)
    return [number for batch in (*done, *second) for number in batch]


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("follower", FOLLOWERS)
@pytest.mark.parametrize("source", SOURCES)
def test_each_good_sample_comes_once_or_the_change_is_refused(source, follower, change):
    before, after = (FOLLOWERS[follower](each(SOURCES[source])) for each in CHANGES[change])
    good = Counter(filter(is_good, FOLLOWERS[follower](SOURCES[source])))
    for steps in 1, 2, 5, 19:
        try:
            found = remixed(before, after, steps)
        except fl.StateError as error:
            assert "can't make this change" in str(error)
        except fl.SampleError:  # on a sample that a buffer holds
            assert change.endswith("comes")
        else:
            assert Counter(filter(is_good, found)) == good
            assert len(set(found)) == len(found)


@pytest.mark.parametrize(("old", "new"), [(failing, None), (None, failing)])
def test_a_map_each_that_shortens_lists_can_not_change_within_one(old, new):
    with pytest.raises(fl.StateError, match="changes the lists that flat_map"):
        remixed(in_lists(INDEXED, old), in_lists(INDEXED, new), 2)


@pytest.mark.parametrize("on_error", ["skip", "raise"])
def test_a_map_that_left_out_samples_before_a_buffer_must_stay(on_error):
    before, after = (p.map(int).shuffle(9) for p in (STREAMED.map(failing), STREAMED))
    with pytest.raises(fl.StateError, match=r"a map is gone, which may have left out bad.*Keep it"):
        remixed(before, after, 2, on_error)


def test_a_map_can_go_if_no_sample_was_bad():
    found = remixed(STREAMED.map(int).shuffle(9), STREAMED.shuffle(9), 2)
    assert sorted(found) == list(range(COUNT))


@pytest.mark.parametrize("source", SOURCES)
def test_a_failing_map_can_go_where_bad_samples_kept_their_places(source):
    found = remixed(SOURCES[source].map(failing), SOURCES[source], 7)
    assert sorted(filter(is_good, found)) == list(filter(is_good, range(COUNT)))
