"""The libraries that turn texts into ids. Each is loaded once a process, and uses no threads."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import numpy as np

from feedline.columns.kinds import Ragged, joined, offsets_of
from feedline.lazy import require
from feedline.text.definitions import Definition
from feedline.text.exactness import is_exact_on

Encoder = Callable[[list[str]], Ragged]

_KEPT_TOKENIZERS = 32
_THREADS = "FASTOKENS_BPE_THREADS"


@functools.lru_cache(_KEPT_TOKENIZERS)
def encoder_of(definition: Definition, add_special_tokens: bool) -> Encoder:
    """The fastest that gives the ids of tokenizers."""
    fast = _by_fastokens(definition, add_special_tokens)
    if fast is None or definition.trial is None:
        return _by_tokenizers(definition, add_special_tokens)
    kind = definition.trial.kind

    def encode(texts: list[str]) -> Ragged:
        with _passing_over_failure():
            if is_exact_on(kind, texts):
                return fast(texts)
        # It refuses a byte that the vocabulary lacks, for example, which tokenizers leaves out.
        if len(texts) < 2:
            return _by_tokenizers(definition, add_special_tokens)(texts)
        parts: Ragged = joined([encode([text]) for text in texts])
        return parts

    return encode


class Preload:
    """Loads an encoder when it is unpickled. A job is, before it forks, so workers share one."""

    def __init__(self, definition: Definition, add_special_tokens: bool) -> None:
        self.arguments = definition, add_special_tokens

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        with contextlib.suppress(Exception):  # the first text raises it again, as a bad sample
            encoder_of(*self.arguments)

    def __deepcopy__(self, memo: Any) -> "Preload":
        return self


def _by_fastokens(definition: Definition, add_special_tokens: bool) -> Encoder | None:
    if (trial := definition.trial) is None:
        return None
    if trial.kind == "digits" and hasattr(require("tokenizers", "text"), "CompiledTokenizer"):
        return None  # tokenizers 1.0 is seven times as fast on those

    def encode(texts: list[str]) -> Ragged:
        ids, offsets = tokenizer.encode_batch_flat(texts, add_special_tokens)
        values = np.frombuffer(ids, "<i4").astype(np.int32)  # a copy, which can be written to
        return Ragged._of(values, np.frombuffer(offsets, "<i8").astype(np.int64))

    with _passing_over_failure(), _one_thread():
        tokenizer = import_module("fastokens").Tokenizer.from_json_str(definition.content.decode())
        if [row.tolist() for row in encode(list(trial.texts))] == trial.ids[add_special_tokens]:
            return encode
    return None


@contextlib.contextmanager
def _passing_over_failure() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # A panic in Rust is no `Exception`, and its class can't be imported.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """fastokens sizes its pool at a process's first call."""
    is_chosen = _THREADS in os.environ
    os.environ.setdefault(_THREADS, "1")
    try:
        yield
    finally:
        if not is_chosen:
            os.environ.pop(_THREADS, None)


@functools.lru_cache(_KEPT_TOKENIZERS)
def _by_tokenizers(definition: Definition, add_special_tokens: bool) -> Encoder:
    """Text by text, since a batch would start a pool of threads, which no fork survives."""
    library = require("tokenizers", "text")
    tokenizer = library.Tokenizer.from_str(definition.content.decode())
    if definition.is_unigram:
        # Its JSON parser rounds a quarter of the scores differently, and so breaks ties otherwise.
        model = json.loads(definition.content)["model"]
        scores = list(map(tuple, model["vocab"]))
        has_bytes = model.get("byte_fallback", False)
        tokenizer.model = library.models.Unigram(scores, model.get("unk_id"), has_bytes)
    options, splits = {"add_special_tokens": add_special_tokens}, definition.splits_special_tokens
    if is_compiled := hasattr(tokenizer, "compile"):  # from 1.0 on
        library.set_max_threads(1)
        tokenizer, options["encode_special_tokens"] = tokenizer.compile(), splits
    else:
        tokenizer.encode_special_tokens = splits

    def ids_of(text: str) -> Any:
        encoding = tokenizer.encode(text, **options)
        if is_compiled and len(encoding):
            return np.from_dlpack(encoding.ids_dlpack)
        return np.array(encoding.ids, np.int32)

    def encode(texts: list[str]) -> Ragged:
        rows = list(map(ids_of, texts))
        values = np.concatenate([np.empty(0, np.int32), *rows], dtype=np.int32)
        return Ragged._of(values, offsets_of(list(map(len, rows))))

    return encode
