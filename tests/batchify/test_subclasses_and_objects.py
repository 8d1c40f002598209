"""Batches that hold more than plain arrays: subclasses, and objects with a `to`."""

import dataclasses

import numpy as np
import pytest
import torch
from marks import one_quick
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import default_collate

import feedline as fl
from feedline.batchify import Append, Pad, Stack
from feedline.errors import BatchError

each_place = pytest.mark.parametrize("workers", one_quick([0, 1]))


class Scan(torch.Tensor):
    """Stacks its `spacing` along with its values."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if function is torch.stack:
            result.spacing = [scan.spacing for scan in args[0]]
        return result


def scan(n):
    result = torch.full((80, 80), n).as_subclass(Scan)
    result.spacing = n / 2
    return result


class Signal(np.ndarray):
    def __array_finalize__(self, other):
        self.rate = getattr(other, "rate", None)


def signal(rate):
    result = np.arange(3.0).view(Signal)
    result.rate = rate
    return result


def masked(n):
    return np.ma.masked_equal(np.array([n, 1, 2], np.int16), 1)


def only_batch(pipe, **options):
    with fl.Loader(pipe, **options) as loader:
        (batch,) = loader
    return batch


@each_place
@pytest.mark.parametrize("is_streamed", [False, True])
def test_collate_keeps_subclasses(workers, is_streamed):
    samples = fl.source(range(5)).map(lambda n: (scan(n), masked(n), signal(8000)))
    samples = samples.filter(bool) if is_streamed else samples
    scans, masks, signals = only_batch(samples.batch(5).collate(), workers=workers)
    expected = default_collate(list(map(scan, range(5))))
    assert (type(scans).__name__, scans.spacing) == ("Scan", expected.spacing)
    assert scans.tolist() == expected.tolist()
    assert masks.tolist() == [masked(n).tolist() for n in range(5)]
    assert (masks.dtype, masks.fill_value) == (np.int16, 1)
    assert (type(signals).__name__, signals.rate, signals.shape) == ("Signal", 8000, (5, 3))


@each_place
@pytest.mark.parametrize("shape", [(6,), (3, 2)])
def test_a_masked_array_as_a_source_keeps_its_mask(workers, shape):
    data = np.ma.masked_equal(np.arange(6, dtype=np.int16).reshape(shape), 0)
    batch = only_batch(fl.source(data).batch(6).collate(), workers=workers)
    assert (batch.tolist(), batch.dtype) == (data.tolist(), np.int16)


@pytest.mark.slow
def test_what_torch_stacks_as_plain_is_an_array(tmp_path):
    from torchvision import tv_tensors

    image = tv_tensors.Image(torch.ones(1, 2, 2))
    mapped = np.memmap(tmp_path / "data", np.float32, "w+", shape=(2,))
    assert type(default_collate([image, image])) is torch.Tensor
    for value in image, torch.nn.Parameter(torch.ones(2)), mapped:
        assert type(Stack()([value, value])) is type(Pad()([value, value])) is np.ndarray
    with tv_tensors.set_return_type("TVTensor"):
        assert type(Stack()([image, image])) is tv_tensors.Image


def test_append_keeps_subclasses():
    masks, signals = Append()([masked(0), signal(5)])
    assert (masks.tolist(), signals.rate) == ([[0, None, 2]], 5)


@pytest.mark.parametrize(
    ("function", "samples", "message"),
    [
        (Stack(), [signal(1), signal(1), signal(2)], "'rate': 2} in row 2"),
        (Stack(), [masked(0), masked(0)[:2]], r"has shape \(2,\)"),
        (Stack(), [scan(0), np.ones((80, 80))], "Scan in row 0 .* would be lost"),
        (Pad(), [np.ones(2), masked(0)], "MaskedArray in row 1 .* would be lost"),
        (Pad(), [scan(0)], "Scan in row 0 .* would be lost"),
    ],
)
def test_what_cannot_be_kept_is_refused(function, samples, message):
    with pytest.raises(BatchError, match=message):
        function(samples)


def test_a_masked_value_does_not_become_a_tensor():
    with pytest.raises(fl.FeedlineError, match=r"masked array.*filled"):
        only_batch(fl.source([masked(0)]), workers=0, output="torch")
    whole = only_batch(fl.source([masked(0)[::2]]), workers=0, output="torch")
    assert whole.tolist() == [0, 2]


class Graph:
    def __init__(self):
        self.nodes = torch.ones(3)

    def to(self, device):
        self.nodes = self.nodes.to(device)
        return self


@dataclasses.dataclass
class Pair:
    values: object
    lengths: object


class Lengths(Pair):
    def to(self, device):
        return Lengths(self.values.to(device), self.lengths)


@each_place
def test_device_moves_objects_as_they_move_themselves(workers):
    sample = {
        "graphs": [Graph()],
        "packed": pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False),
        "plain": Pair(np.ones(2), Graph()),
        "own": Lengths(np.ones(2), np.ones(2)),
        "scan": scan(1),
        "class": Graph,
    }
    batch = only_batch(fl.source([sample]), workers=workers, output="torch", device="meta")
    packed, plain, own = batch["packed"], batch["plain"], batch["own"]
    moved = batch["graphs"][0].nodes, packed.data, plain.values, plain.lengths.nodes, own.values
    assert all(tensor.is_meta for tensor in (*moved, packed.sorted_indices, batch["scan"]))
    assert packed.batch_sizes.tolist() == [2, 1]
    assert own.lengths.is_cpu and sample["graphs"][0].nodes.is_cpu
    assert type(batch["scan"]).__name__ == "Scan"


@pytest.mark.slow
def test_device_moves_a_batch_encoding():
    from transformers import BatchEncoding

    sample = BatchEncoding({"ids": np.ones(2), "mask": torch.ones(2), "text": ["a"]})
    batch = only_batch(fl.source([sample]), workers=0, output="torch", device="meta")
    assert batch.ids.is_meta and batch.mask.is_meta and sample.mask.is_cpu
    assert (type(batch), batch.text) == (BatchEncoding, ["a"])


def test_a_to_that_takes_no_device_is_named():
    class Length:
        def to(self, unit):
            return {"m": 1}[unit]

    assert type(only_batch(fl.source([Length()]), workers=0, output="torch")) is Length
    with pytest.raises(KeyError, match="moving a batch's Length"):
        only_batch(fl.source([Length()]), workers=0, output="torch", device="meta")
