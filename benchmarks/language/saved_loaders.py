"""Shuffled and packed batches from each library's own files of tokens.

The peers store 16 bits a token, and give only the tokens. A library is imported when it is used.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import feedline as fl
from benchmarks.contenders import torch_loader
from benchmarks.formats.data import megatron
from benchmarks.formats.peers import gpt_dataset
from benchmarks.language.gpt2 import EOS, split
from benchmarks.language.packed_rows import Batches, packed_batches
from benchmarks.language.real_text import RealText
from benchmarks.language.save import hugging_face_map
from benchmarks.peers.sharded_photos import import_litdata
from benchmarks.ranks.corpus import BATCH_SIZE, ROW_LENGTH
from benchmarks.workload import WORKERS
from feedline import datasets

# Each call gives an epoch.
Epoch = Callable[[], Iterable[NDArray[Any]]]

_DOCUMENTS_A_READ, _BATCHES_AHEAD, _TOKENS_A_CHUNK = 256, 16, ROW_LENGTH * 8012


def write_peers_files(folder: Path, corpus: RealText) -> None:
    hugging_face_map(corpus, folder / "cache")().save_to_disk(folder / "arrow")
    documents = [np.append(each, np.uint16(EOS)) for each in corpus.documents()]
    builder = megatron("indexed_dataset").IndexedDatasetBuilder(str(folder / "a.bin"), np.uint16)
    for document in documents:
        builder.add_document(document, [len(document)])
    builder.finalize(str(folder / "a.idx"))

    (folder / "litdata").mkdir()
    streaming = import_litdata().streaming
    # The writer behind `optimize`, with the chunk size of its guide to language models.
    chunks = streaming.Cache(
        str(folder / "litdata"), chunk_size=_TOKENS_A_CHUNK, item_loader=streaming.TokensLoader()
    )
    for number, document in enumerate(documents):
        chunks[number] = document
    chunks.done()
    chunks.merge()


@contextmanager
def feedline(folder: Path) -> Iterator[Epoch]:
    rows = datasets.Arrow(folder).shuffle().pack(ROW_LENGTH, eos=EOS, last="drop")
    with fl.Loader(rows.batch(BATCH_SIZE).collate(), workers=WORKERS) as loader:
        yield lambda: (batch["tokens"] for batch in loader)


@contextmanager
def _under_torch(dataset: Any, workers: int = WORKERS, **options: Any) -> Iterator[Epoch]:
    """Small batches travel faster as arrays than as tensors in shared memory."""
    ahead = {"prefetch_factor": _BATCHES_AHEAD} if workers else {}
    with torch_loader(dataset, workers, **options, **ahead) as loader:
        yield partial(iter, loader)


def _packed_by_workers(count: int, read: Callable[[list[int]], Any], workers: int) -> Any:
    """Each worker reads its part of the epoch's permutation, and packs its own rows."""
    from torch.utils.data import IterableDataset, get_worker_info

    class Packed(IterableDataset):
        epoch = 0

        def __iter__(self) -> Batches:
            self.epoch += 1
            order = np.random.default_rng(self.epoch).permutation(count)
            own = (order[get_worker_info().id :: workers] if workers else order).tolist()
            starts = range(0, len(own), _DOCUMENTS_A_READ)
            reads = (read(own[start : start + _DOCUMENTS_A_READ]) for start in starts)
            return packed_batches((each for documents in reads for each in documents), np.uint16)

    return _under_torch(Packed(), workers, batch_size=None, collate_fn=np.asarray)


def hugging_face(folder: Path) -> Any:
    from datasets import load_from_disk

    rows = load_from_disk(folder / "arrow").with_format("arrow")

    def read(numbers: list[int]) -> list[NDArray[Any]]:
        column = rows[numbers]["input_ids"].combine_chunks()
        return split(column.values.to_numpy(), column.offsets.to_numpy())

    return _packed_by_workers(len(rows), read, WORKERS)


def megatron_indexed(folder: Path, workers: int = WORKERS) -> Any:
    """Slices of its memory map and nothing else, which is the least that a data set can do."""
    indexed = megatron("indexed_dataset").IndexedDataset(str(folder / "a"))
    return _packed_by_workers(
        len(indexed), lambda numbers: [indexed.get(number)[:-1] for number in numbers], workers
    )


def megatron_gpt(folder: Path) -> Any:
    """Its index of shuffled documents is built once, and isn't timed."""

    def collate(samples: list[dict[str, Any]]) -> Any:
        return np.array([sample["tokens"].numpy() for sample in samples], np.uint16)

    return _under_torch(gpt_dataset(folder, ROW_LENGTH), batch_size=BATCH_SIZE, collate_fn=collate)


def litdata(folder: Path) -> Any:
    """It shuffles rows that were cut in the files' order, and not documents."""
    library = import_litdata()
    rows = library.StreamingDataset(
        str(folder / "litdata"), item_loader=library.TokensLoader(ROW_LENGTH), shuffle=True
    )
    kind = library.StreamingDataLoader
    return _under_torch(rows, kind=kind, batch_size=BATCH_SIZE, collate_fn=np.array)
