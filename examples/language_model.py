"""Packed rows of tokens from two Parquet corpora: `python examples/language_model.py`."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import feedline as fl
from feedline import datasets

END_OF_TEXT = 256


def tokenize(row: dict[str, str]) -> np.ndarray:
    """One token a byte. Open a real tokenizer with `fl.per_worker`."""
    return np.frombuffer(row["text"].encode(), np.uint8).astype(np.int32)


def documents(pattern: Path) -> fl.Pipe:
    rows = datasets.Parquet(pattern, columns=["text"]).shuffle()
    return rows.map(tokenize).filter(lambda tokens: len(tokens) >= 20)


def training_pipe(folder: Path) -> fl.Pipe:
    corpora = [documents(folder / "prose-*.parquet"), documents(folder / "code-*.parquet")]
    mixed = fl.mix(corpora, weights=[3, 1], stop="never")
    return mixed.pack(128, eos=END_OF_TEXT).batch(8).collate().take(50)


def write_corpora(folder: Path) -> None:
    for name, line in (("prose", "Sentence number {}. "), ("code", "x = f({})\n")):
        for part in range(2):
            texts = [line.format(number) * (number % 7) for number in range(300)]
            pq.write_table(pa.table({"text": texts}), folder / f"{name}-{part}.parquet", 100)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_corpora(Path(scratch))
        with fl.Loader(training_pipe(Path(scratch)), seed=0) as loader:
            shapes = [batch["tokens"].shape for batch in loader]
        print(f"{len(shapes)} steps of {shapes[0]} tokens")
