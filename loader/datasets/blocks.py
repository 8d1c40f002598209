"""Pipes of rows that are stored in blocks, each of which is read whole."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from feedline import arguments
from feedline.errors import DataError
from feedline.pipes.elements import FlatMap
from feedline.pipes.failure import BadRow
from feedline.pipes.maps import function_name
from feedline.pipes.node import Node
from feedline.pipes.pipe import Pipe, source

_BLOCKS_TOGETHER = 4
_SEEDS = range(1 << 40)


class BlockRows(Pipe):
    """The rows that `read` gives for each block. With `indexed`, that node's rows instead."""

    def __init__(
        self,
        blocks: Sequence[Any],
        read: Callable[[Any], Iterable[Any]],
        indexed: Node | None = None,
    ) -> None:
        self._blocks, self._read = source(list(blocks)), _UpToDamage(read)
        super().__init__(self._blocks.flat_map(self._read)._node if indexed is None else indexed)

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
        seeded = with_seeds(groups, seed, reshuffle)
        return Pipe(_ShuffledRows(seeded._node, _Shuffler(self._read, size)))


def with_seeds(groups: Pipe, seed: int | None = None, reshuffle: bool = True) -> Pipe:
    """Pairs of a group and a seed for its rows, which depends on just what a shuffle does."""
    return groups.zip(source(_SEEDS).shuffle(seed=seed, reshuffle=reshuffle))


class _UpToDamage:
    """A damaged block must not end those that are read beside it."""

    def __init__(self, read: Callable[[Any], Iterable[Any]]) -> None:
        self.__name__ = function_name(read)
        self._read = read

    def __call__(self, block: Any) -> Iterator[Any]:
        try:
            yield from self._read(block)
        except DataError as error:
            error.args = (f"{error} The rest of this block is lost with it.",)
            yield BadRow(error)


class _Shuffler:
    def __init__(self, read: Callable[[Any], Iterable[Any]], size: int) -> None:
        self.__name__ = "shuffled"
        self._read, self.size = read, size

    def __call__(self, group: tuple[list[Any], int]) -> Iterator[Any]:
        blocks, seed = group
        rng = np.random.default_rng(seed)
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
