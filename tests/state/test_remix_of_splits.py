"""A remix moves no sample from one part of a split to another."""

import gzip

import pytest

import feedline as fl
from feedline import datasets


def lines(folder, count, suffix):
    paths = [folder / f"{part}.{suffix}" for part in range(count)]
    for part, path in enumerate(paths):
        text = "".join(f"{part * 20 + n}\n" for n in range(20)).encode()
        if not path.exists():
            path.write_bytes(gzip.compress(text) if suffix == "gz" else text)
    return datasets.TextLines(list(map(str, paths)))


def after_steps(pipe, steps):
    loader = fl.Loader(pipe, workers=0)
    batches = iter(loader)
    return [n for _ in range(steps) for n in next(batches)], loader.state_dict()


def remixed(pipe, state):
    loader = fl.Loader(pipe, workers=0)
    loader.load_state_dict(state, remix=True)
    return loader


def samples(loader):
    return [n for batch in loader for n in batch]


@pytest.mark.parametrize(("suffix", "key"), [("gz", None), ("gz", int), ("txt", int)])
def test_the_parts_keep_their_samples_when_files_are_added(tmp_path, suffix, key):
    train, held_out = lines(tmp_path, 4, suffix).random_split([0.7, 0.3], key=key)
    more, more_held_out = lines(tmp_path, 6, suffix).random_split([0.7, 0.3], key=key)
    seen, state = after_steps(train.shuffle().batch(3), 12)
    loader = remixed(more.shuffle().batch(3), state)
    assert sorted(seen + samples(loader)) == sorted(train)
    assert set(train) < set(samples(loader)) == set(more)
    assert set(held_out) < set(more_held_out)


@pytest.mark.parametrize("steps", [0, 4])
@pytest.mark.parametrize(
    ("suffix", "part"),
    [
        ("txt", lambda pipe: pipe.random_split([0.7, 0.3])[0]),
        ("txt", lambda pipe: pipe.shuffle(reshuffle=False).skip(20)),
        ("gz", lambda pipe: pipe.shuffle(reshuffle=False).map(int).skip(20)),
    ],
)
def test_added_files_are_refused_where_they_would_deal_the_parts_anew(
    tmp_path, suffix, part, steps
):
    _, state = after_steps(part(lines(tmp_path, 4, suffix)).shuffle().batch(3), steps)
    with pytest.raises(fl.StateError, match=r"held-out set.*named mix.*key="):
        remixed(part(lines(tmp_path, 6, suffix)).shuffle().batch(3), state)


def test_a_fixed_order_that_splits_nothing_takes_added_files(tmp_path):
    def pipe(count):
        return lines(tmp_path, count, "txt").shuffle(reshuffle=False).batch(4).take(100)

    seen, state = after_steps(pipe(4), 4)
    loader = remixed(pipe(6), state)
    assert sorted(map(int, seen + samples(loader))) == list(range(80))
    assert sorted(map(int, samples(loader))) == list(range(120))


def test_a_mix_of_one_input_takes_another_filter():
    def pipe(source):
        return fl.mix({"only": source}, {"only": 1}).batch(3)

    source = fl.source(range(30)).filter(bool)
    _, state = after_steps(pipe(source), 3)
    assert samples(remixed(pipe(source.filter(lambda n: n % 2 == 0)), state)) == [*range(10, 30, 2)]
