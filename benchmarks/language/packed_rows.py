"""Packing for peers that have none, and the check of any loader's rows."""

import mmap
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

from benchmarks.language.gpt2 import EOS
from benchmarks.ranks.corpus import BATCH_SIZE, ROW_LENGTH
from benchmarks.workload import WORKERS

Batches = Iterator[NDArray[Any]]

BATCH_TOKENS = BATCH_SIZE * ROW_LENGTH
_ROWS_SEARCHED = 2000


def packed_batches(documents: Iterable[NDArray[Any]], dtype: Any) -> Batches:
    parts, count, end = [], 0, np.array([EOS], dtype)
    for document in documents:
        parts += document, end
        count += len(document) + 1
        while count >= BATCH_TOKENS:
            joined = np.concatenate(parts)
            parts, count = [joined[BATCH_TOKENS:]], count - BATCH_TOKENS
            yield joined[:BATCH_TOKENS].reshape(BATCH_SIZE, ROW_LENGTH)


class RowCheck:
    """Keeps one pass's batches at little cost, to compare them with the documents afterwards."""

    def __init__(self, name: str, documents: list[NDArray[np.uint16]]) -> None:
        self._name, self._documents, self._count = name, documents, 0
        self.due = sum(map(len, documents)) + len(documents)
        # Shared and touched, so that no write faults, even after a loader has forked.
        memory = mmap.mmap(-1, (self.due // ROW_LENGTH + 1 + WORKERS * BATCH_SIZE) * ROW_LENGTH * 2)
        self._rows = np.frombuffer(memory, np.uint16).reshape(-1, ROW_LENGTH)
        self._rows.fill(0)

    def keep(self, batch: NDArray[Any]) -> None:
        if len(batch) > BATCH_SIZE or batch.shape[1:] != (ROW_LENGTH,):
            raise click.ClickException(f"{self._name} gives batches of shape {batch.shape}.")
        self._rows[self._count : self._count + len(batch)] = batch
        self._count += len(batch)

    def finish(self, shuffles_documents: bool = True) -> None:
        if fault := self._fault(shuffles_documents):
            raise click.ClickException(f"{self._name} {fault}.")

    def _fault(self, shuffles_documents: bool) -> str | None:
        """Loaders shuffle differently, and so cut other documents and leave other remainders."""
        rows, documents = self._rows[: self._count], self._documents
        missing = _counts(np.concatenate(documents)) - _counts(rows.ravel())
        # Grain pads its last rows with zeros.
        missing[[0, EOS]] = 0
        # Each worker may drop a batch, and LitData drops the end of each chunk.
        if missing.min() < 0 or missing.sum() > (WORKERS + 1) * BATCH_TOKENS:
            return "loses, repeats or changes tokens"
        numbers = {document.tobytes(): number for number, document in enumerate(documents)}
        copies = Counter(document.tobytes() for document in documents)
        pieces = [
            piece[1:].tobytes()
            for row in rows[:_ROWS_SEARCHED]
            for piece in np.split(row, np.flatnonzero(row == EOS))[1:-1]
        ]
        if Counter(pieces) - copies or len(pieces) < min(len(rows), _ROWS_SEARCHED) / 4:
            return "changes, repeats or doesn't separate documents"
        neighbours = sum(numbers[b] == numbers[a] + 1 for a, b in pairwise(pieces))
        return "doesn't shuffle" if shuffles_documents and neighbours > len(pieces) / 20 else None


def _counts(tokens: NDArray[np.uint16]) -> NDArray[np.int64]:
    """In parts, since `bincount` widens its whole argument first."""
    parts = np.array_split(tokens, 64)
    return np.sum([np.bincount(part, minlength=1 << 16) for part in parts], axis=0)
