"""GPT-2's tokenizer, as the peers call it. A library is imported when it is used."""

import os
import subprocess
import sys
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

NAME, EOS, EOS_TEXT = "openai-community/gpt2", 50256, "<|endoftext|>"
_FILES = "tokenizer.json", "tokenizer_config.json", "config.json"
_DOWNLOAD = f"import huggingface_hub as h; h.snapshot_download({NAME!r}, allow_patterns={_FILES})"

Tokens = NDArray[np.int32]


@cache
def tokenizer_file() -> str:
    """Downloaded once, by a process of its own, since this one keeps the Hub's client offline."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if not isinstance(try_to_load_from_cache(NAME, _FILES[0]), str):
        online = os.environ | {"HF_HUB_OFFLINE": "0"}
        subprocess.run([sys.executable, "-c", _DOWNLOAD], env=online, check=True)
    return hf_hub_download(NAME, _FILES[0])


@cache
def _fastokens(file: str) -> Any:
    # The workers are the only parallelism, here as in any loader.
    os.environ.update(RAYON_NUM_THREADS="1", FASTOKENS_BPE_THREADS="1")
    from fastokens import Tokenizer

    return Tokenizer.from_file(file)


def flat_tokens(file: str, texts: list[str]) -> tuple[Tokens, NDArray[np.int64]]:
    """The tokens of all texts, and their bounds, by the fastest call of fastokens."""
    tokens, bounds = _fastokens(file).encode_batch_flat(texts)
    return np.frombuffer(tokens, np.int32), np.frombuffer(bounds, np.int64)


def split(tokens: NDArray[Any], bounds: NDArray[Any]) -> list[NDArray[Any]]:
    return [tokens[start:stop] for start, stop in pairwise(bounds.tolist())]


def encoded(file: str, texts: list[str]) -> list[Tokens]:
    return split(*flat_tokens(file, texts))
