"""Damaged messages, samples and states give Feedline's errors, and take little memory."""

import contextlib
import copy
import random
import tracemalloc

import msgpack
import numpy as np
import pytest

import feedline as fl
from feedline.protocol import codec, messages
from feedline.protocol.errors import ProtocolError

ODD_VALUES = [None, True, -1, 0, 1, 4, 9, 2**40, 2**63, 0.5, "", "O", "V0", "<f4", b"x", [], {}]
ODD_VALUES += [[10**9, 0], [-1], [codec._ARRAY, 1, 0, [10**9, 0], "<f4"], [[[]]]]


@pytest.fixture(autouse=True)
def _little_memory():
    tracemalloc.start()
    yield
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 50e6


def with_changed_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.randrange(1, 4)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
    return bytes(data)


def with_changed_node(rng, tree):
    if not isinstance(tree, list | dict) or not tree or rng.random() < 0.1:
        return copy.deepcopy(rng.choice(ODD_VALUES))
    tree = tree.copy()
    key = rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if rng.random() < 0.1:
        del tree[key]
    else:
        tree[key] = with_changed_node(rng, tree[key])
    return tree


def damaged(rng, data):
    if rng.random() < 0.5:
        return with_changed_bytes(rng, data)
    return msgpack.packb(with_changed_node(rng, msgpack.unpackb(data)))


def test_messages():
    rng, refused = random.Random(0), 0
    originals = [
        messages.Task(1, 0, 2, 9, 0, b"order", "arena", 3, ((1, 2, "died", "stack"),)),
        messages.OpenJob("job", ("source", "map"), ""),
        messages.Status({"jobs": ({"name": "a"},)}),
    ]
    for _ in range(10_000):
        try:
            data = damaged(rng, messages.encode(rng.choice(originals), [b"frame"]))
            for message, frames in messages.decode(data):
                assert all(type(frame) is bytes for frame in frames)
                assert type(message) is getattr(messages, type(message).__name__)
        except ProtocolError:
            refused += 1
    assert 5000 < refused < 10_000


def test_a_message_of_lists_that_claim_to_be_long():
    with pytest.raises(ProtocolError):
        messages.decode(b"\xdd\x00\x40\x00\x00" * 20 + bytes(1 << 22))


@pytest.mark.slow
def test_samples():
    """Without pickled objects: whoever can send a pickle can run code, damaged or not."""
    rng, ours, refused = random.Random(0), codec.Codec(), 0
    rows = [(np.float32(n), np.ones(n), {"a": n, "b": "text"}) for n in range(5)]
    tree, *payload = ours.encode({"rows": rows, "large": np.ones(5000), "mixed": [1, (2.0,)]})
    for _ in range(10_000):
        frames = [damaged(rng, tree), *(payload if rng.random() < 0.9 else payload[:1])]
        try:
            ours.decode(frames)
        except ProtocolError:
            refused += 1
    assert 5000 < refused < 10_000


@pytest.mark.parametrize("kind", ["Loader", "drop-in"])
def test_states(kind):
    if kind == "Loader":
        pipe = fl.source(range(99)).filter(bool).skip(0).shuffle(buffer_size=5).batch(4)
        loader = fl.Loader(pipe, workers=0)
    else:
        tracemalloc.stop()  # importing torch is not what is measured
        from feedline.torch import DataLoader

        tracemalloc.start()
        loader = DataLoader(range(99), 4, shuffle=True)
    list(zip(range(12), loader, strict=False))
    rng, state = random.Random(0), loader.state_dict()
    for _ in range(1000):
        changed = with_changed_node(rng, state)
        # The drop-in's state has keys that are only there for torch.distributed.checkpoint.
        with contextlib.suppress(fl.StateError):
            loader.load_state_dict(changed)
            assert kind == "drop-in" or repr(changed) == repr(state)
            assert loader.state_dict() == state
