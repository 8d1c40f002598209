"""Small tokenizers that need no download."""

import json

import pytest

BYTES = [*range(33, 127), *range(161, 173), *range(174, 256), *range(256, 324)]


@pytest.fixture(scope="session")
def byte_level():
    """Makes the fields of a tokenizer.json. Its merges show on which side a text was split."""

    def fields(ends="a1!\u0109s\u0120\u010a", **changes):
        singles = list(map(chr, BYTES))
        merges = [[first, end] for end in ends or singles for first in singles]
        vocab = {token: n for n, token in enumerate(singles + list(map("".join, merges)))}
        step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
        model = {"type": "BPE", "vocab": vocab, "merges": merges}
        return {"version": "1.0", "pre_tokenizer": step, "model": model, **changes}

    return fields


@pytest.fixture
def small(byte_level):
    from tokenizers import Tokenizer

    return Tokenizer.from_str(json.dumps(byte_level()))
