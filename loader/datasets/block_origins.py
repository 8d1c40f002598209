"""The origins of rows that are read block by block.

A reader of blocks that aren't paths has `start_of(block)`: the block's file, and how many of that
file's rows come before it. If the latter may be None, it also has `rows_in(block)`. One that
knows how many rows all blocks have says so in `rows`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, islice
from typing import Any

import numpy as np

from feedline.graph.contexts import EpochContext
from feedline.graph.failure import BadRow, OutputError
from feedline.graph.node import UNKNOWN, Node
from feedline.graph.origin_codes import Origins, row_origins
from feedline.graph.origins import OriginCodes
from feedline.graph.random_keys import Indices
from feedline.ops.sharding import BlockReader
from feedline.storage import files

Read = Callable[[Any], Iterable[Any]]


class OpenBlock:
    """A block's rows, whose numbers go up by `step` for each row of the file."""

    def __init__(self, read: Read, block: Any, first: int = 0, step: int = 1) -> None:
        self._rows = chain.from_iterable(map(read, [block]))  # opened at the first row
        self._number, self._step = first, step

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        number, step = self._number, self._step
        try:
            for row in self._rows:
                yield row, number
                number += step * row.rows if type(row) is BadRow else step
        except Exception as error:
            raise OutputError(number) from error

    def take(self, count: int, rows: list[Any], numbers: list[int]) -> None:
        """Add up to `count` rows and their numbers to the lists, even if it then fails."""
        taken, failure = list[Any](), None
        try:
            taken += islice(self._rows, count)
        except Exception as error:
            self._rows, failure = chain(), error
        rows += taken
        first, step = self._number, self._step
        if BadRow in map(type, taken):
            steps = (step * row.rows if type(row) is BadRow else step for row in taken)
            *own, self._number = accumulate(steps, initial=first)
            numbers += own
        else:
            self._number += step * len(taken)
            numbers += range(first, self._number, step)
        if failure is not None:
            raise OutputError(self._number) from failure


class BlockPlaces:
    """Where each block of a source begins."""

    def __init__(self, blocks: list[Any], read: Any) -> None:
        self.blocks, self._read = blocks, read
        self.rows: int | None = getattr(read, "rows", None)
        self._starts: dict[int, tuple[str | None, int | None]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockPlaces, (self.blocks, self._read)

    def start(self, number: int) -> tuple[str | None, int | None]:
        """The block's file and its first row, as far as they are known without reading."""
        block, start_of = self.blocks[number], getattr(self._read, "start_of", None)
        path, row = start_of(block) if start_of else (block if type(block) is str else None, 0)
        return path and files.shown(path), row

    def counted_start(self, number: int) -> tuple[str | None, int]:
        """If need be, it counts the rows of the file's earlier blocks, once."""
        known = number
        while (start := self._remembered(known))[1] is None:
            known -= 1
        path, row = start[0], start[1]
        for earlier in range(known, number):
            row += self._read.rows_in(self.blocks[earlier])
            self._starts[earlier + 1] = path, row
        return path, row

    def _remembered(self, number: int) -> tuple[str | None, int | None]:
        if number not in self._starts:
            self._starts[number] = self.start(number)
        return self._starts[number]


class NumberedRows(BlockReader):
    """A row's index is that of its input's first block. Its detail is `block + count * row`.

    An input is `together` blocks, and an output's number is `place + together * row`, where `place`
    is its block's among them.
    """

    gives_origins = origins_are_details = numbers_outputs = True
    together = 1

    def __init__(self, blocks: Node, read: Any, places: BlockPlaces) -> None:
        super().__init__(blocks, read, len(places.blocks))
        self._places = places

    def size(self, epoch: EpochContext) -> int | None:
        # A shard's rows depend on which blocks it is dealt.
        return self._places.rows if epoch.settings.counts_stored_rows and not self.sharded else None

    def expand(self, value: Any) -> Iterator[Any]:
        return iter(OpenBlock(self.user_code[0], value))

    def origins_of(
        self, codes: OriginCodes, inputs: Origins, rows: Indices, ordinals: Sequence[int]
    ) -> Origins:
        blocks = np.zeros((len(inputs), self.together), np.int64)
        for line, origin in zip(blocks, inputs.tolist(), strict=True):
            group = codes.indices(row_origins(origin))
            line[: len(group)] = group
        numbers = np.array(ordinals, np.int64)
        in_block, places = np.divmod(numbers.clip(0), self.together)
        details = blocks[rows, places] + self.count * in_block
        origins = codes.of_details(self, blocks[rows, 0], details)
        for row in np.flatnonzero(numbers == UNKNOWN):
            origins[row] = codes.untraced(origins[row])
        return origins

    def origin_at(self, index: int, detail: int) -> tuple[str | None, int]:
        row, block = divmod(detail, self.count)
        path, first = self._places.counted_start(block)
        return path, first + row

    def describe(self, index: int, detail: int) -> tuple[str, str]:
        row, block = divmod(detail, self.count)
        path, first = self._places.start(block)
        if path is None:
            return f"row {row:,} of block {block:,}", ""
        if first is None:  # counting may take minutes, so it waits until someone asks
            return f"a row of {path} (error.origins has its number)", path
        return f"row {first + row:,} of {path}", f"{path}, row {first + row:,}"
