"""`window`, and the sources that time series come from."""

import dataclasses
import pickle
from itertools import groupby, islice, product

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import feedline as fl
from feedline.workers.bundle import pack

STEPS = [(run % 2, n) for run, length in enumerate([5, 1, 9, 3]) for n in range(length)]
SOURCES = {"indexed": fl.source(STEPS), "stream": fl.source(lambda: iter(STEPS))}
either = pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)


def episode(step):
    return step[0]


def by_loop(size, stride, within, pad):
    runs = [list(run) for _, run in groupby(STEPS, within or (lambda _: 0))]
    cut = [run[n : n + size] for run in runs for n in range(0, len(run), stride)]
    return [each + each[-1:] * (size - len(each)) for each in cut if pad or len(each) == size]


@either
@pytest.mark.parametrize("within", [None, episode])
def test_windows_are_those_of_a_plain_loop(source, within):
    for size, stride, pad in product([1, 3, 20], [1, 2, 4], [False, True]):
        pipe = source.window(size, stride, within=within, pad=pad)
        expected = by_loop(size, stride, within, pad)
        assert list(pipe) == expected
        assert source is SOURCES["stream"] or [pipe[n] for n in range(len(pipe))] == expected


@either
@pytest.mark.parametrize("shape", [(3, 1), (1, 2), (2, 4)])
@pytest.mark.parametrize("within", [None, episode])
def test_a_resume_goes_on_at_any_window(source, shape, within):
    pipe = source.window(*shape, within=within, pad=True).shuffle(3).batch(2)
    expected = list(pipe)
    assert sorted(w for batch in expected for w in batch) == sorted(by_loop(*shape, within, True))
    for done in range(1, len(expected)):
        with fl.Loader(pipe, workers=0) as loader, fl.Loader(pipe, workers=0) as resumed:
            list(islice(loader, done))
            resumed.load_state_dict(loader.state_dict())
            assert list(resumed) == expected[done:]


@pytest.mark.slow
@either
def test_workers_ranks_and_count(source):
    pipe, got = source.window(3, within=episode), []
    for rank in range(2):
        with fl.Loader(pipe.batch(1), workers=1, rank=rank, world_size=2) as loader:
            got += [batch[0] for batch in loader if not loader.info.padding]
    assert sorted(got) == sorted(by_loop(3, 1, episode, False))
    assert pipe.count() == len(got)


@either
def test_each_window_has_its_own_copies_and_its_members_origins(source):
    def bump(window):
        window[-1][0] += 1
        return [int(each[0]) for each in window]

    pipe = source.map(lambda step: np.zeros(1)).window(2).map(bump).batch(8)
    assert {tuple(window) for batch in pipe for window in batch} == {(0, 1)}
    with fl.Loader(SOURCES["indexed"].window(2).batch(2), workers=0) as loader:
        next(iter(loader))
        assert loader.info.index.tolist() == [0, 1]


def test_runs_are_found_once_and_a_bad_sample_fails_only_its_windows():
    calls = []
    numbers = fl.source(range(10)).map(lambda n: n + 0 // (n - 2))
    pipe = numbers.window(2, within=lambda n: calls.append(n) or n // 5)
    with fl.Loader(pipe.batch(4), workers=0, on_error="skip", max_errors=2) as loader:
        assert [window[0] for batch in loader for window in batch] == [0, 3, 5, 6, 7, 8]
        assert {error.index for error in loader.errors} == {2}
    assert len(calls) == 9


def test_windows_of_arrays_collate_and_an_endless_pipe_has_them():
    pipe = fl.source({"x": np.arange(6)}).window(3, 3).collate().batch(2).collate()
    assert pipe[0]["x"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert list(fl.source(range(3)).repeat().window(2).take(3)) == [[0, 1], [1, 2], [2, 0]]


class Stored:
    """Like Zarr's arrays, it has no length."""

    def __init__(self, array):
        self.array, self.shape, self.dtype, self.reads = array, array.shape, array.dtype, 0

    def __getitem__(self, rows):
        self.reads += 1
        return self.array[rows]


def test_a_stored_array_is_read_a_batch_at_a_time():
    stored = Stored(array := np.arange(400).reshape(200, 2))
    got, expected = (
        [batch.tolist() for batch in fl.source(data).shuffle().batch(20).collate()]
        for data in (stored, array)
    )
    assert got == expected
    assert stored.reads < 20


@pytest.mark.slow
def test_an_hdf5_array_reaches_the_workers(tmp_path):
    h5py = pytest.importorskip("h5py")
    array = np.arange(400, dtype=">i4").reshape(200, 2)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = array
    with h5py.File(tmp_path / "a.h5") as file:
        pipe = fl.source({"x": file["x"], "n": np.arange(200)}).shuffle().batch(8).collate()
        with fl.Loader(pipe, workers=2) as loader:
            assert sum((batch["x"] == array[batch["n"]]).sum() for batch in loader) == 400


SERIES = np.arange(40_000, dtype="f4").reshape(-1, 8)


@pytest.mark.parametrize(
    ("view", "most"),
    [
        (sliding_window_view(SERIES, 96, axis=0), SERIES.nbytes),
        (SERIES[::-1, 1:], SERIES.nbytes),
        (np.broadcast_to(SERIES[0], SERIES.shape), SERIES[0].nbytes),
        (SERIES[:, 3], SERIES.nbytes // 8),
    ],
)
def test_a_strided_view_travels_in_buffers_that_workers_share(view, most):
    _, pickled, *buffers = pack(view).frames
    assert len(pickled) < 1000
    assert sum(map(len, buffers)) <= most
    assert np.array_equal(pickle.loads(pickled, buffers=buffers), view)


@dataclasses.dataclass
class Holder:
    x: object


@pytest.mark.slow
def test_an_object_that_holds_a_slice_is_copied_without_the_rest():
    big = pytest.importorskip("torch").zeros(1000, 16)
    copy = fl.source([Holder(big[20:40])])[0]
    copy.x += 1
    assert (copy.x.untyped_storage().nbytes(), big.sum()) == (20 * 16 * 4, 0)


@pytest.mark.slow
def test_windows_go_on_after_a_remix():
    def mixed(weight):
        inputs = {name: source.window(2, within=episode) for name, source in SOURCES.items()}
        inputs = {name: pipe.map(lambda w, name=name: (name, w)) for name, pipe in inputs.items()}
        return fl.mix(inputs, {"indexed": 1, "stream": weight}, "never").batch(1)

    with fl.Loader(mixed(1), workers=0) as first, fl.Loader(mixed(2), workers=0) as second:
        got = list(islice(first, 7))
        second.load_state_dict(first.state_dict(), remix=True)
        got += islice(second, 12)
    for name in SOURCES:
        own = [window for ((source, window),) in got if source == name]
        assert own == by_loop(2, 1, episode, False)[: len(own)] and len(own) > 6
