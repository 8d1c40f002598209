"""Pipes of rows that are stored in blocks, each of which is read whole."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from feedline import arguments
from feedline.pipes.elements import FlatMap
from feedline.pipes.node import Node
from feedline.pipes.pipe import Pipe, source

_BLOCKS_TOGETHER = 4


class BlockRows(Pipe):
    """The rows that `read` gives for each block. With `indexed`, that node's rows instead."""

    def __init__(
        self,
        blocks: Sequence[Any],
        read: Callable[[Any], Iterable[Any]],
        indexed: Node | None = None,
    ) -> None:
        self._blocks, self._read = source(list(blocks)), read
        super().__init__(self._blocks.flat_map(read)._node if indexed is None else indexed)

    def shuffle(
        self,
        buffer_size: int = 10000,
        seed: int | None = None,
        reshuffle: bool = True,
        *,
        unbatch_level: int = 0,
    ) -> Pipe:
        """Without random access: permutes the blocks, and the rows of a few blocks at a time."""
        if self._node.random_access or unbatch_level:
            return super().shuffle(buffer_size, seed, reshuffle, unbatch_level=unbatch_level)
        size = arguments.integer("shuffle: buffer_size", buffer_size, 1)
        groups = self._blocks.shuffle(seed=seed, reshuffle=reshuffle).batch(_BLOCKS_TOGETHER)
        seeded = groups.random_map(_with_seed) if reshuffle else groups.map(_with_no_seed)
        return Pipe(_ShuffledRows(seeded._node, _Shuffler(self._read, size, seed or 0)))


def _with_seed(blocks: list[Any], rng: np.random.Generator) -> tuple[list[Any], int]:
    return blocks, int(rng.integers(1 << 63))


def _with_no_seed(blocks: list[Any]) -> tuple[list[Any], int]:
    return blocks, 0


class _Shuffler:
    def __init__(self, read: Callable[[Any], Iterable[Any]], size: int, seed: int) -> None:
        self.__name__ = "shuffled"
        self._read, self.size, self._seed = read, size, seed % (1 << 64)

    def __call__(self, group: tuple[list[Any], int]) -> Iterator[Any]:
        blocks, draw = group
        rng = np.random.default_rng([draw, self._seed])
        rows = _in_turn([iter(self._read(block)) for block in blocks])
        while window := list(islice(rows, self.size)):
            rng.shuffle(window)
            yield from window


def _in_turn(readers: list[Iterator[Any]]) -> Iterator[Any]:
    while rows := list(chain.from_iterable(islice(reader, 16) for reader in readers)):
        yield from rows


class _ShuffledRows(FlatMap):
    name = "read_blocks"

    def order_arguments(self) -> dict[str, Any]:
        return {"buffer_size": self.user_code[0].size}
