"""MXNet's iterator interface, and the last-batch modes."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from support import frozen

import feedline as fl
from feedline.datasets.arrays.array_files import write_idx
from feedline.iterators import DataBatch, DataInst, DataIter, MNISTIter, NDArrayIter

DATA = Path(__file__).resolve().parents[3] / "shared/data/recordio"
RECORDING = Path(os.environ.get("FEEDLINE_TEST_RECORDIO", DATA)) / "last_batch.json"

# Three epochs in batches of 4. A digit is a sample, and each "+" counts one trailing filler.
EXPECTED = {
    (10, "keep"): ["0123 4567 89"] * 3,
    (10, "pad"): ["0123 4567 8901++"] * 3,
    (10, "drop"): ["0123 4567"] * 3,
    (10, "rollover"): ["0123 4567", "8901 2345 6789", "0123 4567"],
    (3, "keep"): ["012"] * 3,
    (3, "pad"): ["0120+"] * 3,
    (3, "drop"): [""] * 3,
    (3, "rollover"): ["", "0120", "1201"],
}
HANDLES = {"pad": "pad", "drop": "discard", "rollover": "roll_over"}
SAMPLER_MODES = {"keep": "keep", "drop": "discard", "rollover": "rollover"}


def spelled(batches):
    return " ".join("".join(map(str, rows)) + "+" * padding for rows, padding in batches)


@pytest.mark.parametrize(("n", "last"), EXPECTED)
def test_last_batch_of_a_pipe(n, last):
    loader = fl.Loader(fl.source(range(n)).batch(4, last=last), workers=0)
    for epoch in EXPECTED[n, last]:
        assert len(loader) == len(epoch.split())
        assert spelled((batch, loader.info.padding) for batch in loader) == epoch


@pytest.mark.parametrize(("n", "last"), [case for case in EXPECTED if case[1] in HANDLES])
def test_last_batch_of_an_iterator(n, last):
    iterator = NDArrayIter(np.arange(n), batch_size=4, last_batch_handle=HANDLES[last])
    for epoch in EXPECTED[n, last]:
        assert iterator.len_hint() == len(epoch.split())
        batches = list(iterator)
        assert spelled((batch.data[0], batch.num_batch_padd) for batch in batches) == epoch
        assert spelled((batch.index, batch.num_batch_padd) for batch in batches) == epoch
        iterator.before_first()


@pytest.mark.skipif(not RECORDING.exists(), reason="needs MXNet's recorded last_batch.json")
@pytest.mark.parametrize(("n", "last"), EXPECTED)
def test_the_expected_batches_are_those_of_mxnet(n, last):
    recorded = json.loads(RECORDING.read_text())
    found = []
    if last in HANDLES:
        epochs = recorded["NDArrayIter"][f"n={n}"][HANDLES[last]]
        # With roll_over, MXNet's pad counts real samples at the front, which aren't filler.
        pads = last != "rollover"
        found.append([spelled((b["indices"], b["pad"] * pads) for b in epoch) for epoch in epochs])
    if last in SAMPLER_MODES:
        epochs = recorded["BatchSampler"][f"n={n}"][SAMPLER_MODES[last]]
        found.append([spelled((batch, 0) for batch in epoch["batches"]) for epoch in epochs])
    assert set(map(tuple, found)) == {tuple(EXPECTED[n, last])}


def test_stepping_and_rewinding():
    iterator = NDArrayIter(np.arange(10), batch_size=4, last_batch_handle="roll_over")
    iterator.before_first()
    with pytest.raises(fl.FeedlineError, match="after next"):
        iterator.value()
    assert iterator.next()
    first = iterator.value()
    iterator.before_first()
    assert iterator.len_hint() == 3
    assert next(iterator).data[0].tolist() == [8, 9, 0, 1]
    assert [iterator.next() for _ in range(4)] == [True, True, False, False]
    assert (first.data[0].tolist(), first.index.dtype) == ([0, 1, 2, 3], np.uint64)


@pytest.mark.parametrize("steps", [0, 1, 3])
def test_hard_reset_forgets_what_was_rolled_over(steps):
    iterator = NDArrayIter(np.arange(10), batch_size=4, last_batch_handle="roll_over")
    for _ in range(steps):
        iterator.next()
    iterator.hard_reset()
    assert [batch.index.tolist() for batch in iterator] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_any_pipe():
    samples = fl.source({"x": np.arange(5) * 2, "y": np.arange(5)})
    iterator = DataIter(samples.filter(lambda sample: sample["y"] > 2))
    values = [(type(value), value.index, value.data) for value in iterator]
    assert values == [(DataInst, 3, [6, 3]), (DataInst, 4, [8, 4])]
    assert (iterator.len_hint(), iterator.data_names) == (-1, ["x", "y"])
    for pipe in (samples.batch(2), samples.batch(2).collate().take(1)):
        batch = next(DataIter(pipe))
        assert (type(batch), [a.tolist() for a in batch.data]) == (DataBatch, [[0, 2], [0, 1]])
    assert next(DataIter(fl.source(["a", "b"]).batch(2))).data == [["a", "b"]]


def test_workers_shuffling_and_resume(service):
    x = np.arange(20).reshape(10, 2)
    given = {"data": [x, -x], "label": np.arange(10), "batch_size": "3", "shuffle": "True"}
    given |= {"seed": "5", "prefetch_buffer": "2"}
    local = NDArrayIter.init(given.items())
    assert local.data_names == ["_0_data", "_1_data", "softmax_label"]
    first, state = next(local), local.state_dict()
    assert (first.data[0] == x[first.data[2]]).all()
    with fl.registry.iterators.create("NDArrayIter", address=service, **given) as served:
        served.load_state_dict(state)
        for batches in (3, 4):
            expected = list(map(frozen, local))
            assert (list(map(frozen, served)), len(expected)) == (expected, batches)
            local.reset()
            served.reset()
    assert frozen(first) != expected[0]


@pytest.fixture
def mnist(tmp_path):
    files = {"image": tmp_path / "images", "label": tmp_path / "labels"}
    write_idx(files["image"], np.arange(66, dtype=np.uint8).reshape(11, 2, 3))
    write_idx(files["label"], np.arange(11, dtype=np.uint8))
    return files


def test_mnist_values(mnist):
    batches = list(MNISTIter(**mnist, batch_size=4, shuffle=False))
    pixels = np.arange(24, 48, dtype=np.float32).reshape(4, 1, 2, 3) / 256
    assert frozen(batches[-1].data) == frozen([pixels, np.arange(4, 8, dtype=np.float32)])
    assert next(MNISTIter(**mnist, batch_size=4, flat=True)).data[0].shape == (4, 6)


def test_mnist_cuts_parts_then_shuffles_once(mnist, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    iterator = MNISTIter(**mnist, batch_size=6, num_parts=2, part_index=1)
    order = next(iterator).index.tolist()
    assert order != sorted(order) == list(range(5, 11))
    iterator.before_first()
    assert next(iterator).data[1].tolist() == order


def test_bad_arguments_are_named(mnist):
    with pytest.raises(fl.ArgumentError, match="MNISTIter doesn't support the argument 'ctx'"):
        MNISTIter(**mnist, ctx="gpu")
    with pytest.raises(fl.ArgumentError, match="Did you mean 'shuffle'"):
        NDArrayIter(np.arange(3), shufle=True)
    with pytest.raises(fl.ArgumentError, match="part_index"):
        MNISTIter(**mnist, part_index=1)
    with pytest.raises(fl.DataError, match="swapped"):
        MNISTIter(mnist["label"], mnist["image"])
    with pytest.raises(fl.ArgumentError, match="data has 3, softmax_label has 2"):
        NDArrayIter(np.arange(3), np.arange(2))
    with pytest.raises(fl.ArgumentError, match="last_batch_handle"):
        NDArrayIter(np.arange(3), last_batch_handle="keep")
    with pytest.raises(fl.ArgumentError, match="several arrays"):
        NDArrayIter([1, 2, 3])


def test_resets_take_effect_at_once():
    iterator = NDArrayIter(np.arange(8), batch_size=4)
    iterator.next()
    within = iterator.state_dict()
    iterator.reset()
    assert (iterator.state_dict()["epoch"], iterator.state_dict()["samples"]) == (1, 0)
    iterator.load_state_dict(within)
    iterator.hard_reset()
    assert next(iterator).index.tolist() == [0, 1, 2, 3]
