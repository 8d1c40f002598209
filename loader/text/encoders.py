"""The libraries that turn texts into ids."""

import functools
from collections.abc import Callable

import numpy as np

from feedline.columns.kinds import Ragged, offsets_of
from feedline.lazy import require
from feedline.text.definitions import Definition

Encoder = Callable[[list[str]], Ragged]


@functools.lru_cache(16)
def encoder_of(definition: Definition, add_special_tokens: bool) -> Encoder:
    tokenizer = require("tokenizers", "text").Tokenizer.from_str(definition.content.decode())
    tokenizer.encode_special_tokens = definition.splits_special_tokens

    def encode(texts: list[str]) -> Ragged:
        ids = [tokenizer.encode(t, add_special_tokens=add_special_tokens).ids for t in texts]
        values = np.concatenate([np.array(row, np.int32) for row in [[], *ids]])
        return Ragged._of(values, offsets_of(list(map(len, ids))))

    return encode
