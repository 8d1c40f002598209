"""`decode` with a decoding transform as a handler."""

import gzip

import pytest

import feedline as fl
from feedline import decoding
from feedline.transforms.base import RandomTransform, TensorTransform


class First(TensorTransform):
    _extensions = "a b"

    def __call__(self, data):
        return data[0]


class Any(RandomTransform):
    _extensions = "a"

    def _draw(self, data, rng):
        return data[rng.integers(len(data))]


def test_a_decoder_takes_its_extensions_and_leaves_the_rest():
    sample = {"a": b"1", "left.B": b"2", "a.gz": gzip.compress(b"3"), "txt": b"4", "c": b""}
    (found,) = fl.source([sample]).decode(First(), decoding.basichandlers)
    assert found == {"a": 49, "left.B": 50, "a.gz": 51, "txt": "4", "c": b""}


@pytest.mark.parametrize("pair", [("x.a", b""), ("x.a.gz", gzip.compress(b""))])
@pytest.mark.parametrize("handler", [First(), {"a": First()}])
def test_a_decoder_gets_to_refuse_an_empty_file(pair, handler):
    with pytest.raises(fl.SampleError, match=f"{pair[0]} can't be decoded"):
        list(fl.source([pair]).decode(handler))


@pytest.mark.parametrize("handler", [Any(), {"a": Any()}])
def test_a_decoders_draws_follow_from_the_seed_and_the_position(handler):
    samples = fl.source([("x.a", bytes(range(256)))] * 8)

    def drawn(seed):
        return [value for _, value in fl.Loader(samples.decode(handler), workers=0, seed=seed)]

    assert drawn(1) == drawn(1) != drawn(2)
    assert len(set(drawn(1))) > 1
    with pytest.raises(fl.ArgumentError, match="decode"):
        samples.decode(handler).cache()
