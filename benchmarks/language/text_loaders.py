"""One pass of the pre-training pipe in each library. A library is imported when it is used.

The peers call fastokens, as `text.Tokenize` does, so what differs is the loader.
"""

import multiprocessing
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.language import gpt2
from benchmarks.language.gpt2 import EOS, encoded
from benchmarks.language.packed_rows import Batches, packed_batches
from benchmarks.language.real_text import RealText
from benchmarks.ranks.corpus import (
    BATCH_SIZE,
    ROW_LENGTH,
    SHUFFLE_BUFFER,
    is_long_enough,
    packed,
    tokenize,
)
from benchmarks.workload import WORKERS
from feedline import datasets, text

TEXTS_A_CALL = 100
_BATCHES_AHEAD = 16
# Forked processes find them here, so that no text is sent.
_texts_in_memory: list[str] = []


def _count(tokenizer: str, start: int) -> int:
    tokens, bounds = gpt2.flat_tokens(tokenizer, _texts_in_memory[start : start + TEXTS_A_CALL])
    return len(tokens) + len(bounds) - 1


def bare_tokenizer(tokenizer: str, texts: list[str]) -> Iterator[int]:
    """Processes that tokenize texts from memory, and send back only how many tokens they made."""
    _texts_in_memory[:] = texts
    starts = range(0, len(texts), TEXTS_A_CALL)
    with multiprocessing.get_context("fork").Pool(WORKERS) as pool:
        yield from pool.imap_unordered(partial(_count, tokenizer), starts)


def tokenized(corpus: RealText) -> fl.Pipe:
    return datasets.Parquet(corpus.files).map(text.Tokenize(gpt2.NAME))


def pretraining_pipe(corpus: RealText) -> fl.Pipe:
    return packed(tokenized(corpus), EOS)


def _tokens_of(pipe: fl.Pipe) -> Batches:
    with fl.Loader(pipe, workers=WORKERS) as loader:
        for batch in loader:
            yield batch["tokens"]


def feedline(corpus: RealText) -> Batches:
    return _tokens_of(pretraining_pipe(corpus))


def plain_map(corpus: RealText) -> Batches:
    """Feedline with a function that calls `encode` of tokenizers 0.23 on each text."""
    documents = datasets.Parquet(corpus.files).map(partial(tokenize, Path(corpus.tokenizer)))
    return _tokens_of(packed(documents, EOS))


def _closed(tokenizer: str, row: dict[str, str]) -> dict[str, Any] | None:
    (tokens,) = encoded(tokenizer, [row["text"]])
    return {"input_ids": np.append(tokens, np.int32(EOS))} if is_long_enough(tokens) else None


def zephon(corpus: RealText) -> Batches:
    """Threads in a process of its own, as its guide advises for production.

    Its process runner and its own `tokenize`, which goes through transformers, cost more.
    """
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import MixtureSpec, StaticMixtureWorkSource

    files = Dataset.from_path("text", str(corpus.files[0].parent))
    # Several chunks a pass, as a large corpus has, and too few for a flush to drop tokens.
    chunk = len(datasets.Parquet(corpus.files)) // 4
    work = StaticMixtureWorkSource([files], MixtureSpec({"text": 1.0}), chunk)
    pipeline = (
        Pipeline(work)
        .fetch(parallelism=1)
        .map_transform(partial(_closed, corpus.tokenizer), parallelism=WORKERS)
        .shuffle(SHUFFLE_BUFFER, parallelism=1)
        .pack_flat(ROW_LENGTH, algorithm="wrap", parallelism=1)
        .batch(BATCH_SIZE)
        .options(mtp_mode=True)
    )
    for batch in pipeline:
        yield batch.to_training(dtype=np.int32)["input_ids"]


def grain(corpus: RealText) -> Batches:
    """Each process reads its own files, and packs its own rows."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    more = grain.experimental
    files = grain.MapDataset.source(list(map(str, corpus.files))).map(more.ParquetIterDataset)
    rows = more.InterleaveIterDataset(files, cycle_length=1)
    documents = rows.map(partial(_closed, corpus.tokenizer)).filter(bool)
    shuffled = more.WindowShuffleIterDataset(documents, window_size=SHUFFLE_BUFFER, seed=0)
    rows = more.ConcatThenSplitIterDataset(shuffled, length_struct={"input_ids": ROW_LENGTH})
    options = grain.MultiprocessingOptions(WORKERS, _BATCHES_AHEAD)
    with closing(iter(rows.batch(BATCH_SIZE, drop_remainder=True).mp_prefetch(options))) as batches:
        for batch in batches:
            yield batch["input_ids"]


def _kept(tokenizer: str, texts: list[str]) -> dict[str, Any]:
    return {"input_ids": list(filter(is_long_enough, encoded(tokenizer, texts)))}


def hugging_face(corpus: RealText) -> Batches:
    """Under torch's DataLoader. It has no packing, so that is a generator in each worker."""
    from datasets import config, load_dataset
    from torch.utils.data import DataLoader, IterableDataset

    config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
    rows = load_dataset(
        "parquet",
        data_files=list(map(str, corpus.files)),
        split="train",
        streaming=True,
        cache_dir=str(corpus.folder / "streaming"),
    )
    # Shuffling first fills the buffer sooner, and is what its guide does.
    documents = rows.shuffle(seed=0, buffer_size=SHUFFLE_BUFFER).map(
        partial(_kept, corpus.tokenizer),
        batched=True,
        batch_size=TEXTS_A_CALL,
        input_columns="text",
        remove_columns="text",
    )

    class Packed(IterableDataset):
        def __iter__(self) -> Batches:
            return packed_batches((row["input_ids"] for row in documents), np.int32)

    options = {"collate_fn": np.asarray, "multiprocessing_context": "fork"}
    yield from DataLoader(Packed(), batch_size=None, num_workers=WORKERS, **options)
