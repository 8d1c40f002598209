"""Data sets that are stored in chunks, each of which is read whole."""

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from feedline import arguments
from feedline.datasets.any_data import source
from feedline.datasets.blocks import with_seeds
from feedline.errors import ArgumentError, DataError
from feedline.graph.node import Node
from feedline.ops.elements import FlatMap
from feedline.pipes.pipe import Pipe

Policy = Callable[[list[Any]], Iterable[Any] | None]


class ChunkReader(ABC):
    """The base class for your own reader of chunks, which `ChunkDataset` takes.

    Each worker has its own copy of the reader, and may be asked for any chunk.

    Examples:
        >>> class Pairs(datasets.ChunkReader):
        ...     def chunk_count(self):
        ...         return 3
        ...
        ...     def read_chunk(self, index):
        ...         return [2 * index, 2 * index + 1]
        >>> Pairs().read_chunk(1)
        [2, 3]
    """

    @abstractmethod
    def read_chunk(self, index: int) -> Iterable[Any]:
        """The examples of one chunk, the same at every call."""

    @abstractmethod
    def chunk_count(self) -> int:
        """How many chunks there are."""


class ChunkDataset(Pipe):
    """Batches of examples from a format of your own that is read a whole chunk at a time.

    Workers read chunks side by side, and a batch may span chunks. It has no length.

    Args:
        reader: A `ChunkReader`.
        batch_size: The examples in a batch. A batch is a list, until `collate`.
        shuffle_chunks: Whether the chunks come in a new order in each epoch.
        shuffle_examples: Whether the examples of chunks that were joined are shuffled.
        cross_chunk_shuffle_count: How many chunks are joined into one list of examples.
        preprocessing_policy: A function that edits that list in place or returns another, before
            it is shuffled.
        cache_size: The most examples that wait for the trainer. It doesn't change the batches.
        preloader_count: In how many parts those are made side by side. Nor does this.
        drop_last: Whether a last, smaller batch is left out.

    Examples:
        >>> class Pairs(datasets.ChunkReader):
        ...     def chunk_count(self):
        ...         return 3
        ...
        ...     def read_chunk(self, index):
        ...         return [2 * index, 2 * index + 1]
        >>> list(datasets.ChunkDataset(Pairs(), 4, shuffle_chunks=False, shuffle_examples=False))
        [[0, 1, 2, 3], [4, 5]]
    """

    def __init__(
        self,
        reader: ChunkReader,
        batch_size: int,
        *,
        shuffle_chunks: bool = True,
        shuffle_examples: bool = True,
        cross_chunk_shuffle_count: int = 1,
        preprocessing_policy: Policy | None = None,
        cache_size: int = 2048,
        preloader_count: int = 8,
        drop_last: bool = False,
    ) -> None:
        count = _chunk_count(reader)
        batch_size = arguments.integer("ChunkDataset: batch_size", batch_size, 1)
        together = arguments.integer(
            "ChunkDataset: cross_chunk_shuffle_count", cross_chunk_shuffle_count, 1
        )
        cache_size = arguments.integer("ChunkDataset: cache_size", cache_size, 1)
        preloaders = arguments.integer("ChunkDataset: preloader_count", preloader_count, 1)
        arguments.choice("ChunkDataset: shuffle_chunks", shuffle_chunks, (True, False))
        arguments.choice("ChunkDataset: shuffle_examples", shuffle_examples, (True, False))
        if preprocessing_policy is not None:
            arguments.function("ChunkDataset: preprocessing_policy", preprocessing_policy)

        chunks = source(range(count))
        groups = (chunks.shuffle() if shuffle_chunks else chunks).batch(together)
        # Chunks are read inside the flat_map. A map before it would run again for each part that
        # the flat_map sends.
        read = _ReadGroup(reader, preprocessing_policy, bool(shuffle_examples))
        examples = _Examples(with_seeds(groups)._node, read, cache_size, preloaders)
        super().__init__(Pipe(examples).batch(batch_size, drop_last)._node)


def _chunk_count(reader: ChunkReader) -> int:
    methods = (getattr(reader, name, None) for name in ("read_chunk", "chunk_count"))
    if isinstance(reader, type) or not all(map(callable, methods)):
        raise ArgumentError(
            "ChunkDataset: reader must be an object with the methods read_chunk(index) and "
            f"chunk_count(), not {reprlib.repr(reader)}. Pass an instance of a ChunkReader."
        )
    return arguments.integer("ChunkDataset: reader.chunk_count()", reader.chunk_count())


class _ReadGroup:
    def __init__(self, reader: ChunkReader, policy: Policy | None, shuffles: bool) -> None:
        self.__name__ = type(reader).__name__
        self.shuffles = shuffles
        self._reader, self._policy = reader, policy

    def __call__(self, group: tuple[list[int], int]) -> list[Any]:
        chunks, seed = group
        examples: list[Any] = []
        for chunk in chunks:
            try:
                examples.extend(self._reader.read_chunk(chunk))
            except Exception as error:
                raise _blamed(f"read_chunk failed on chunk {chunk}", error) from error
        if self._policy is not None:
            try:
                edited = self._policy(examples)
                examples = examples if edited is None else list(edited)
            except Exception as error:
                raise _blamed(f"preprocessing_policy failed on chunks {chunks}", error) from error
        if self.shuffles:
            np.random.default_rng(seed).shuffle(examples)
        return examples


def _blamed(where: str, error: Exception) -> DataError:
    return DataError(f"{where}: {type(error).__name__}: {error}")


class _Examples(FlatMap):
    name = "read_chunks"

    def __init__(self, groups: Node, read: _ReadGroup, cache_size: int, preloaders: int) -> None:
        super().__init__(groups, read)
        self._shuffles, self.summary = read.shuffles, f"ChunkDataset({read.__name__})"
        self.parts_ahead = min(preloaders, cache_size)
        self.part_size = cache_size // self.parts_ahead

    def order_arguments(self) -> dict[str, Any]:
        return {"shuffle_examples": self._shuffles}
