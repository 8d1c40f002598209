"""Pipes of rows that are stored in blocks, each of which is read whole.

A reader of blocks that aren't paths has `start_of(block)`: the block's file, and how many of that
file's rows come before it. If the latter may be None, it also has `rows_in(block)`. One that knows
how many rows all blocks have says so in `rows`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, islice
from typing import Any

import numpy as np

from feedline.datasets.file_sources import files_of_blocks
from feedline.errors import DataError, UnreachableError
from feedline.graph.contexts import EpochContext
from feedline.graph.failure import BadRow, OutputError, may_differ_by_host
from feedline.graph.graph import Graph
from feedline.graph.node import UNKNOWN, Node, function_name
from feedline.graph.origin_codes import Origins, row_origins
from feedline.graph.origins import OriginCodes
from feedline.graph.random_keys import Indices
from feedline.graph.user_context import skips_any_failure
from feedline.ops.sampling import Shuffle, ShuffleOptions
from feedline.ops.sharding import BlockReader, ShardingFilter
from feedline.ops.sources import source_node
from feedline.ops.zipping import Zip
from feedline.pipes.pipe import Pipe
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


_OPEN_BLOCKS = 4
_ROWS_A_TURN = 16
_URLS_AHEAD = 8
_SEEDS = range(1 << 40)


class BlockRows(Pipe):
    """The rows that `read` gives for each block.

    A source that also has random access passes the node for it as `indexed`, which is then used
    instead.
    """

    def __init__(
        self,
        blocks: Sequence[Any],
        read: Callable[[Any], Iterable[Any]],
        indexed: Node | None = None,
    ) -> None:
        places = BlockPlaces(listed := list(blocks), read)
        listing = source_node(listed)
        listing.files = None if indexed else files_of_blocks(listed, read)
        super().__init__(indexed or _Rows(listing, read, places))

    def shuffle(
        self,
        buffer_size: int = 10000,
        seed: int | None = None,
        reshuffle: bool = True,
        *,
        unbatch_level: int = 0,
        open_blocks: int | None = None,
    ) -> Pipe:
        """Without random access: permutes the blocks, and the rows of `open_blocks` at a time."""
        shuffled = super().shuffle(
            buffer_size, seed, reshuffle, unbatch_level=unbatch_level, open_blocks=open_blocks
        )
        node = shuffled._node
        if isinstance(node, Shuffle) and isinstance(node.input, _Rows):
            return Pipe(node.input.shuffled(node.options))
        return shuffled


class _Rows(NumberedRows):
    """Reads one block after another."""

    def __init__(self, blocks: Node, read: Any, places: BlockPlaces) -> None:
        super().__init__(blocks, read, places)
        self._read = read
        # The downloads of whole remote files can begin before their turn.
        if all(isinstance(block, str) and files.is_url(block) for block in places.blocks):
            self.inputs_ahead = _URLS_AHEAD

    def foresee(self, value: Any, later: list[Any]) -> None:
        files.expect([], later)

    def shuffled(self, options: ShuffleOptions) -> Node:
        listed, *others = Graph(self).nodes
        together = options.open_blocks or _OPEN_BLOCKS
        groups = Pipe(Shuffle(listed, options)).batch(together)
        seeded = with_seeds(groups, options.seed, options.reshuffle)
        rows = _ShuffledRows(seeded._node, self._read, options, self._places)
        for node in others:
            if isinstance(node, ShardingFilter):
                return rows.dealt(node.with_inputs)
        return rows


def with_seeds(groups: Pipe, seed: int | None = None, reshuffle: bool = True) -> Pipe:
    """Pairs each group of blocks with a seed for shuffling its rows.

    The seed depends on `seed`, `reshuffle` and the epoch just as the order of `shuffle` does.
    """
    seeds = source_node(_SEEDS)
    seeds.gives_origins = False
    shuffled = Pipe(seeds).shuffle(seed=seed, reshuffle=reshuffle)
    return Pipe(Zip(groups._node, shuffled._node, traced=1))


class _Shuffler:
    def __init__(self, read: Callable[[Any], Iterable[Any]], size: int, together: int) -> None:
        self.__name__ = "shuffled"
        self.read, self.size, self.together = read, size, together

    def __call__(
        self, group: tuple[list[Any], int], step: int, skips_unreachable: bool
    ) -> Iterator[Any]:
        blocks, seed = group
        rng, damage = np.random.default_rng(seed), list[OutputError]()
        opened = [OpenBlock(self.read, block, place, step) for place, block in enumerate(blocks)]
        for rows, numbers in self._windows(opened, damage, skips_unreachable):
            order = rng.permutation(len(rows))[::-1]
            window = [rows[place] for place in order.tolist()]
            rows.clear()
            for number in np.array(numbers)[order[::-1]].tolist():
                yield window.pop(), number  # each row is freed as it goes
        if damage:  # raised last, so that the other blocks' rows aren't lost
            errors = [each.__cause__ for each in damage if each.__cause__]
            error = DataError(" ".join(map(str, errors)))
            error.__cause__ = max(errors, key=may_differ_by_host)  # it decides if ranks may skip it
            raise OutputError(damage[0].number) from error

    def _windows(
        self, blocks: list[OpenBlock], damage: list[OutputError], skips_unreachable: bool
    ) -> Iterator[tuple[list[Any], list[int]]]:
        """Rows from each block in turn. Their numbers are apart, since pairs would cost a tenth."""
        rows, numbers, before = list[Any](), list[int](), -1
        while True:
            while before < len(rows) < self.size:
                before = len(rows)
                for block in blocks:
                    try:
                        block.take(_ROWS_A_TURN, rows, numbers)
                    except OutputError as error:
                        if not _can_wait(error.__cause__, skips_unreachable):
                            raise
                        damage.append(error)
            if not rows:
                return
            window = rows[: self.size], numbers[: self.size]
            del rows[: self.size], numbers[: self.size]
            before = -1
            yield window


def _can_wait(error: BaseException | None, skips_unreachable: bool) -> bool:
    # A loader that is going to stop must do so before it hands out rows in an order that a resume,
    # which may reach the file, wouldn't repeat.
    return (
        skips_unreachable if isinstance(error, UnreachableError) else isinstance(error, DataError)
    )


class _ShuffledRows(_Rows):
    """Reads a group of blocks side by side, and permutes windows of their rows."""

    name = "read_blocks"

    def __init__(
        self, groups: Node, read: Any, options: ShuffleOptions, places: BlockPlaces
    ) -> None:
        together = options.open_blocks or _OPEN_BLOCKS
        super().__init__(groups, _Shuffler(read, options.buffer_size, together), places)
        self._read, self._options = read, options
        count, self.together = self.count, min(together, self.count)
        self.inputs_ahead = self.inputs_ahead and max(self.inputs_ahead // together, 1)
        self.summary = (
            f"{function_name(read)}({count:,} block{'s' * (count != 1)}, shuffled "
            f"{together:,} at a time)"
        )

    @property
    def shuffling(self) -> ShuffleOptions:
        return self._options

    def order_arguments(self) -> dict[str, Any]:
        shuffler = self.user_code[0]
        chosen = {} if shuffler.together == _OPEN_BLOCKS else {"open_blocks": shuffler.together}
        return {"buffer_size": shuffler.size, **chosen}

    def expand(self, value: tuple[list[Any], int]) -> Iterator[Any]:
        rows: Iterator[Any] = self.user_code[0](value, self.together, skips_any_failure(self))
        return rows

    def foresee(self, value: tuple[list[str], int], later: list[tuple[list[str], int]]) -> None:
        files.expect(value[0][1:], [url for urls, _ in later for url in urls])

    def dealt(self, deal: Callable[[Node], Node]) -> Node:
        # Blocks are dealt before they are grouped, so that the shards get equally many.
        groups, seeds = self.input.inputs
        groups = groups.with_inputs(deal(groups.input))
        return self.with_inputs(self.input.with_inputs(groups, deal(seeds)))
