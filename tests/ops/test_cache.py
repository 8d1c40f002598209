"""`cache`: less work, and the same stream."""

import os
import random
import signal
import threading
from functools import partial

import numpy as np
import pytest
from real_processes import descendants
from support import epoch_of, frozen

import feedline as fl
from feedline.protocol.codec import Codec
from feedline.protocol.slots import _WRITING, Store


class Logged:
    """Notes each read in a file, from whichever process."""

    def __init__(self, log, bad=()):
        self.log, self.bad = log, bad
        log.touch()

    def __len__(self):
        return 60

    def __getitem__(self, index):
        with self.log.open("a") as file:
            print(index, file=file)
        if index in self.bad:
            raise ValueError("bad")
        return {"pixels": np.full(20_000, index, np.uint8), "tags": [index]}

    def reads(self):
        return sorted(map(int, self.log.read_text().split()))


def spoil(sample, rng):
    sample["pixels"] += rng.integers(100, dtype=np.uint8)
    sample["tags"].append(random.random())
    return sample


def epochs(pipe, count=3, **options):
    with fl.Loader(pipe.shuffle().random_map(spoil).batch(20).collate(), **options) as loader:
        return [epoch_of(loader) for _ in range(count)]


@pytest.mark.parametrize("workers", [0, 3])
def test_workers_share_one_copy_that_later_maps_cannot_change(tmp_path, workers):
    data = Logged(tmp_path / "cached")
    expected = epochs(fl.source(Logged(tmp_path / "plain")), 5, workers=0)
    assert epochs(fl.source(data).cache(), 5, workers=workers) == expected
    # The next epoch may ask for a sample that another worker is still reading.
    assert 60 <= len(data.reads()) <= 60 + 20 * workers


def test_stops_filling_when_full(tmp_path):
    data = Logged(tmp_path / "cached")
    expected = epochs(fl.source(Logged(tmp_path / "plain")), workers=0)
    assert epochs(fl.source(data).cache(max_bytes=210_000), workers=0) == expected
    assert len(data.reads()) == 60 + 2 * 50


def test_outlives_its_workers(tmp_path):
    data = Logged(tmp_path / "log")
    with fl.Loader(fl.source(data).cache().batch(60), workers=1) as loader:
        first = epoch_of(loader)[0][0]
        for process in descendants(os.getpid()):
            if process.ppid() != os.getpid() and "job process" in process.parent().cmdline():
                process.send_signal(signal.SIGKILL)
        assert [epoch_of(loader)[0][0] for _ in range(3)] == [first] * 3
    assert data.reads() == list(range(60))


def test_keeps_the_draws_of_later_passes():
    def run(pipe):
        return list(pipe.random_map(lambda n, rng: rng.random()).repeat(3))

    assert run(fl.source(range(9)).skip(2).cache()) == run(fl.source(range(9)).skip(2))


def test_bad_samples_are_reported_in_every_epoch(tmp_path):
    pipe = fl.source(Logged(tmp_path / "log", bad=[7])).cache().batch(8)
    loader = fl.Loader(pipe, workers=0, on_error="skip")
    for _ in range(2):
        assert sum(map(len, loader)) == 59
        assert [error.index for error in loader.errors] == [7]


def test_a_function_that_draws_is_not_frozen():
    noisy = fl.source(range(30)).map(lambda n: n + random.random() if n > 20 else n)
    plain, cached = (fl.Loader(pipe.batch(4), workers=0) for pipe in (noisy, noisy.cache()))
    with pytest.warns(fl.FeedlineWarning, match="draws random numbers"):
        assert [list(cached), list(cached)] == [list(plain), list(plain)]


def test_what_cannot_be_stored_is_made_again():
    pipe = fl.source(range(3)).map(lambda n: (n, threading.Lock())).cache().map(lambda p: p[0])
    with pytest.warns(fl.FeedlineWarning, match="can't be stored"):
        assert list(pipe.repeat(2)) == [0, 1, 2] * 2


def test_a_state_loads_with_or_without_it():
    plain = fl.Loader(fl.source(range(9)).shuffle().batch(2), workers=0)
    batches = iter(plain)
    next(batches)
    cached = fl.Loader(fl.source(range(9)).cache().shuffle().batch(2), workers=0)
    cached.load_state_dict(plain.state_dict())
    assert list(cached) == list(batches)


@pytest.mark.parametrize(
    ("before", "named"),
    [
        (lambda pipe: pipe.shuffle().map(str), "shuffle"),
        (lambda pipe: pipe.random_map(max), "random_map"),
        (lambda pipe: pipe.map(fl.vision.RandomCrop(1)), "RandomCrop"),
        (lambda pipe: pipe.sample(2), "sample"),
        (lambda pipe: pipe.filter(bool), "filter.*random access"),
    ],
)
def test_is_refused_after_what_varies(before, named):
    with pytest.raises(fl.ArgumentError, match=f"cache can't follow .*{named}"):
        before(fl.source(range(4))).cache()


def streamed(source, kind):
    """Each holds elements in its state, from stages on both sides of the cache."""
    if kind == "packed":
        documents = source.shuffle().map(lambda n: np.full(1 + n % 7, n))
        return documents.pack(16).map(lambda row: row["tokens"].tolist()).batch(4)
    if kind == "shuffled":
        return source.filter(lambda n: n % 3 > 0).map(lambda n: -n).skip(0).shuffle(8).batch(4)
    twice = source.concat(source.filter(bool)).shuffle(20).flat_map(lambda n: [n, -n])
    return twice.shuffle(20).batch(16)


@pytest.mark.parametrize("kind", ["packed", "shuffled", "deep"])
@pytest.mark.parametrize("is_added", [True, False])
@pytest.mark.slow
def test_a_streamed_state_loads_with_or_without_it(kind, is_added):
    plain = fl.source(range(300)).map(lambda n: n + 1)
    sources = (plain, plain.cache()) if is_added else (plain.cache(), plain)
    saver, loader = (fl.Loader(streamed(source, kind), workers=0) for source in sources)
    steps = [(batch, saver.state_dict()) for batch in saver]
    for step in range(0, len(steps), 5):
        loader.load_state_dict(steps[step][1])
        assert [(batch, loader.state_dict()) for batch in loader] == steps[step + 1 :]


def test_records_are_kept_while_another_process_writes():
    store, (locked, says_locked), (done, says_done) = Store(1 << 22), os.pipe(), os.pipe()
    if not (writer := os.fork()):
        store._try_lock(_WRITING)
        os.write(says_locked, b"1")
        os.read(done, 1)
        os._exit(0)
    try:
        os.read(locked, 1)
        assert not store._try_lock(_WRITING)
        rng, codec = np.random.default_rng(0), Codec()
        values = [(rng.random(size), "label") for size in (0, 5, 70_000, 3000)]
        for number, value in enumerate(values):
            store.put(number, partial(codec.encode, value))
        assert frozen([codec.decode(store.get(number)) for number in range(4)]) == frozen(values)
    finally:
        os.write(says_done, b"1")
        os.waitpid(writer, 0)
        for descriptor in (locked, says_locked, done, says_done):
            os.close(descriptor)


def test_the_remedy_for_a_stream_is_to_save_it():
    with pytest.raises(fl.ArgumentError, match=r"read as a stream\. .*\.save\(folder\)"):
        fl.source(lambda: iter([1])).map(abs).cache()
