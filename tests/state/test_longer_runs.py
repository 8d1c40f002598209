"""A state loads after the count of the pipe's final `take` was raised."""

from itertools import islice

import pytest
from sharing import ranks
from support import through_json

import feedline as fl


def numbers(streamed):
    pipe = fl.source(range(90)).shuffle().repeat()
    return pipe.filter(bool).skip(0).shuffle(8) if streamed else pipe


# With 35 samples the last step is short, and a save point is due in it.
PIPES = {
    "steps": lambda p, n: p.batch(2).take(n).map(list),
    "samples": lambda p, n: p.take(n).map(int).batch(3),
    "samples, dropping the rest": lambda p, n: p.take(n).batch(4, drop_last=True),
    "no batch": lambda p, n: p.take(n).map(lambda x: (x,)),
    "shards": lambda p, n: p.sharding_filter(shards=4).batch(2).take(n),
    "ranks": lambda p, n: p.sharding_filter().batch(2).take(n),
}


def loaders(pipe):
    return [fl.Loader(pipe, workers=0, **rank) for rank in ranks(2)]


def samples(group, steps=None):
    found = []
    for step in zip(*(islice(loader, steps) for loader in group), strict=True):
        found += [x for one, b in zip(group, step, strict=True) if not one.info.padding for x in b]
    return found


@pytest.mark.parametrize("when", ["early", "in the last step", "after the loop", "saved again"])
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("name", PIPES)
def test_the_run_goes_on_from_where_it_stood(name, streamed, when):
    short, long = (PIPES[name](numbers(streamed), n) for n in (35, 59))
    old, new = loaders(short), loaders(long)
    last = sum(1 for _ in loaders(short)[0])
    done = samples(old, {"early": 2, "in the last step": last}.get(when))
    states = [through_json(loader) for loader in old]
    if name != "ranks":
        states = [fl.merge_states(states)] * 2
    if when == "saved again":
        for loader, state in zip(old, states, strict=True):
            loader.load_state_dict(state)
        states = [loader.state_dict() for loader in old]
    for loader, state in zip(new, states, strict=True):
        loader.load_state_dict(state)
    rest, expected = samples(new), samples(loaders(long))
    assert rest
    assert done + rest == expected


def after_the_loop(pipe):
    loader = fl.Loader(pipe, workers=0)
    assert list(loader)
    return loader.state_dict()


@pytest.mark.parametrize(("before", "now"), [(5, 5), (50, 60)])
def test_the_next_epoch_begins_if_take_was_not_what_ended_it_or_is_not_raised(before, now):
    batches = fl.source(range(20)).shuffle().batch(2)
    loader = fl.Loader(batches.take(now), workers=0)
    loader.load_state_dict(after_the_loop(batches.take(before)))
    next(iter(loader))
    assert (loader.info.epoch, loader.info.step) == (1, 0)


def test_a_raised_take_goes_on_whatever_strict_is():
    batches = fl.source(range(20)).shuffle().batch(2)
    loader = fl.Loader(batches.take(9), workers=0)
    loader.load_state_dict(after_the_loop(batches.take(5)), strict=False)
    assert list(loader) == list(fl.Loader(batches.take(9), workers=0))[5:]


@pytest.mark.parametrize(
    "build",
    [
        lambda n: numbers(False).batch(2).take(20 - n),
        lambda n: numbers(False).take(n).shuffle().batch(2),
        lambda n: numbers(False).batch(2).take(n).repeat(2),
        lambda n: numbers(False).take(n).batch(2, last="rollover"),
    ],
)
def test_a_lowered_take_or_one_that_is_not_final_is_refused(build):
    with pytest.raises(fl.StateError, match="take"):
        fl.Loader(build(9), workers=0).load_state_dict(after_the_loop(build(5)))


@pytest.mark.parametrize("streamed", [False, True])
def test_choosing_a_later_epoch_than_the_one_that_would_go_on_begins_it(streamed):
    loader, fresh = (fl.Loader(numbers(streamed).batch(2).take(9), workers=0) for _ in range(2))
    loader.load_state_dict(after_the_loop(numbers(streamed).batch(2).take(5)))
    loader.set_epoch(1)
    fresh.set_epoch(1)
    assert list(loader) == list(fresh)


def test_a_finished_run_goes_on_with_more_steps_and_another_mixture():
    def loader(weights, steps):
        inputs = {name: fl.source([(name, n) for n in range(99)]) for name in weights}
        return fl.Loader(fl.mix(inputs, weights, "never", len).batch(4).take(steps), workers=0)

    old, new = loader({"web": 1}, 2), loader({"art": 1, "web": 1}, 3)
    assert len(list(old)) == 2
    new.load_state_dict(old.state_dict(), remix=True)
    assert list(new) == [[("art", 0), ("web", 8), ("art", 1), ("web", 9)]]
