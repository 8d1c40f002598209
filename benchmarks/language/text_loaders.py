"""One pass of the pre-training pipe in each library. A library is imported when it is used.

All call the tokenizer in the same way, its fastest, so what differs is the loader.
"""

import multiprocessing
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import feedline as fl
from benchmarks.ranks.corpus import (
    BATCH_SIZE,
    EOS,
    ROW_LENGTH,
    SHUFFLE_BUFFER,
    Corpus,
    is_long_enough,
    loaded_tokenizer,
    packed,
)
from benchmarks.workload import WORKERS
from feedline import datasets

Batches = Iterator[NDArray[Any]]

_TEXTS_A_CALL = 25
_BATCHES_AHEAD = 4


def encoded(tokenizer: Path, texts: list[str]) -> list[NDArray[np.int32]]:
    encodings = loaded_tokenizer(tokenizer).encode_batch_fast(texts)
    return [np.array(each.ids, np.int32) for each in encodings]


def _tokens(tokenizer: Path, row: dict[str, str]) -> NDArray[np.int32]:
    return encoded(tokenizer, [row["text"]])[0]


def _count(tokenizer: Path, texts: list[str]) -> int:
    return sum(len(each) + 1 for each in encoded(tokenizer, texts) if is_long_enough(each))


def texts_of(corpus: Corpus) -> list[str]:
    return [row["text"] for row in datasets.Parquet(corpus.files)]


def bare_tokenizer(corpus: Corpus) -> Iterator[int]:
    """Processes that tokenize texts from memory, and send back only how many tokens were kept."""
    texts = texts_of(corpus)
    calls = [texts[n : n + _TEXTS_A_CALL] for n in range(0, len(texts), _TEXTS_A_CALL)]
    with multiprocessing.get_context("fork").Pool(WORKERS) as pool:
        yield from pool.imap_unordered(partial(_count, corpus.tokenizer), calls)


def feedline(corpus: Corpus) -> Batches:
    documents = datasets.Parquet(corpus.files).map(partial(_tokens, corpus.tokenizer))
    with fl.Loader(packed(documents), workers=WORKERS) as loader:
        for batch in loader:
            yield batch["tokens"]


def _closed(tokenizer: Path, row: dict[str, str]) -> dict[str, Any] | None:
    tokens = _tokens(tokenizer, row)
    return {"input_ids": np.append(tokens, np.int32(EOS))} if is_long_enough(tokens) else None


def zephon(corpus: Corpus) -> Batches:
    """Threads in a process of its own, as its guide advises for production.

    Its process runner and its own `tokenize`, which goes through transformers, cost more.
    """
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import MixtureSpec, StaticMixtureWorkSource

    files = Dataset.from_path("text", str(corpus.files[0].parent))
    # Several chunks a pass, as a large corpus has, and too few for a flush to drop tokens.
    work = StaticMixtureWorkSource([files], MixtureSpec({"text": 1.0}), corpus.documents // 4)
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


def grain(corpus: Corpus) -> Batches:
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


def _kept(tokenizer: Path, texts: list[str]) -> dict[str, Any]:
    return {"input_ids": list(filter(is_long_enough, encoded(tokenizer, texts)))}


def hugging_face(corpus: Corpus) -> Batches:
    """Under torch's DataLoader. It has no packing, so that is a generator in each worker."""
    from datasets import config, load_dataset
    from torch.utils.data import DataLoader, IterableDataset

    config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
    rows = load_dataset(
        "parquet",
        data_files=list(map(str, corpus.files)),
        split="train",
        streaming=True,
        cache_dir=str(corpus.tokenizer.parent / "cache"),
    )
    # Shuffling first fills the buffer sooner, and is what its guide does.
    documents = rows.shuffle(seed=0, buffer_size=SHUFFLE_BUFFER).map(
        partial(_kept, corpus.tokenizer),
        batched=True,
        batch_size=_TEXTS_A_CALL,
        input_columns="text",
        remove_columns="text",
    )

    class Packed(IterableDataset):
        def __iter__(self) -> Batches:
            parts, count, size = [], 0, BATCH_SIZE * ROW_LENGTH
            for document in documents:
                parts += [document["input_ids"], [np.int32(EOS)]]
                count += len(document["input_ids"]) + 1
                while count >= size:
                    batch, rest = np.split(np.concatenate(parts), [size])
                    parts, count = [rest], len(rest)
                    yield batch.reshape(BATCH_SIZE, ROW_LENGTH)

    options = {"collate_fn": np.asarray, "multiprocessing_context": "fork"}
    yield from DataLoader(Packed(), batch_size=None, num_workers=WORKERS, **options)
