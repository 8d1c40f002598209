"""The generated files, each written by its format's own library."""

import warnings
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import import_module
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

PHOTOS_A_TAR = 256
TOKEN_FILES, ROWS_A_FILE, ROW_LENGTH = 16, 1024, 1024
# The inputs in a window, which has one more token for the last target.
WINDOW = 2048
_ROW_GROUP, _VOCABULARY = 512, 50_257


def files_in(folder: Path, suffix: str) -> list[str]:
    return sorted(map(str, folder.glob(f"*{suffix}")))


@cache
def _tokens() -> NDArray[np.int32]:
    """By Zipf's law, so that they compress as a tokenizer's do."""
    weights = 1 / (np.arange(_VOCABULARY) + 2.7)
    shape = TOKEN_FILES * ROWS_A_FILE, ROW_LENGTH
    drawn = np.random.default_rng(0).choice(_VOCABULARY, shape, p=weights / weights.sum())
    return drawn.astype(np.int32)


def _token_table() -> Any:
    import pyarrow as pa

    tokens = _tokens()
    # A list of any length, which is what a tokenizer's output is saved as.
    lists = pa.ListArray.from_arrays(np.arange(0, tokens.size + 1, ROW_LENGTH), tokens.ravel())
    return pa.table({"id": np.arange(len(tokens)), "tokens": lists})


def write_tars(folder: Path, samples: Iterable[dict[str, Any]], samples_a_tar: int) -> None:
    from webdataset import ShardWriter

    with ShardWriter(str(folder / "%03d.tar"), maxcount=samples_a_tar, verbose=0) as writer:
        for number, sample in enumerate(samples):
            writer.write({"__key__": f"{number:06}", "cls": number, **sample})


def write_photo_tars(tars: int, folder: Path, photo_folder: Path) -> None:
    paths: Iterator[Path] = islice(cycle(sorted(photo_folder.rglob("*.jpg"))), tars * PHOTOS_A_TAR)
    write_tars(folder, ({"jpg": path.read_bytes()} for path in paths), PHOTOS_A_TAR)


def write_token_tars(folder: Path, photo_folder: Path) -> None:
    write_tars(folder, ({"npy": row} for row in _tokens()), ROWS_A_FILE)


def write_mds(folder: Path, photo_folder: Path) -> None:
    from streaming import MDSWriter

    # With the shape in the encoding, which is the fastest to read.
    columns = {"id": "int", "tokens": f"ndarray:int32:{ROW_LENGTH}"}
    size = _tokens().nbytes // TOKEN_FILES
    with MDSWriter(out=str(folder), columns=columns, size_limit=size) as writer:
        for number, row in enumerate(_tokens()):
            writer.write({"id": number, "tokens": row})


def write_windows(folder: Path, photo_folder: Path) -> None:
    """The same windows as a Megatron pair and as MDS.

    The pair has one document. So Megatron's data set, which shuffles documents before it cuts
    them, gives those windows too, and at its least cost of one read each.
    """
    from streaming import MDSWriter

    tokens = np.append(_tokens(), 0).astype(np.uint16)
    builder = megatron("indexed_dataset").IndexedDatasetBuilder(str(folder / "a.bin"), np.uint16)
    builder.add_document(tokens, [len(tokens)])
    builder.finalize(str(folder / "a.idx"))
    columns = {"tokens": f"ndarray:uint16:{WINDOW + 1}"}
    with MDSWriter(out=str(folder / "mds"), columns=columns) as writer:
        for start in range(0, len(tokens) - WINDOW, WINDOW):
            writer.write({"tokens": tokens[start : start + WINDOW + 1]})


def megatron(module: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # of libraries for GPUs that it lacks
        return import_module(f"megatron.core.datasets.{module}")


def write_arrow(folder: Path, photo_folder: Path) -> None:
    from datasets import Dataset

    Dataset(_token_table()).save_to_disk(folder, num_shards=TOKEN_FILES)


def write_parquet(folder: Path, photo_folder: Path) -> None:
    import pyarrow.parquet as pq

    table = _token_table()
    for number in range(TOKEN_FILES):
        rows = table.slice(number * ROWS_A_FILE, ROWS_A_FILE)
        pq.write_table(rows, folder / f"{number:03}.parquet", row_group_size=_ROW_GROUP)
