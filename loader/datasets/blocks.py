"""Pipes of rows that are stored in blocks, each of which is read whole.

A reader of blocks that aren't paths has `start_of(block)`: the block's file, and how many of that
file's rows come before it. If the latter may be None, it also has `rows_in(block)`. One that knows
how many rows all blocks have says so in `rows`, and one whose columns are all numbers or lists of
them sets `has_only_numbers`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from feedline.columns.kinds import Objects, Table, joined, unstack
from feedline.columns.values import weigh
from feedline.datasets.file_sources import file_list
from feedline.datasets.printing import PrintsFiles
from feedline.errors import DataError, UnreachableError
from feedline.graph.contexts import EpochContext
from feedline.graph.failure import BadRow, OutputError, may_differ_by_host
from feedline.graph.graph import Graph
from feedline.graph.node import UNKNOWN, Node, function_name
from feedline.graph.origins import OriginCodes, Origins, Resolved, as_origins, row_origins
from feedline.graph.random_keys import Indices
from feedline.graph.user_context import skips_any_failure
from feedline.ops.sampling import USUAL_BUFFER, Shuffle, ShuffleOptions
from feedline.ops.sharding import BlockReader, ShardingFilter
from feedline.ops.sources import FileList, source_node
from feedline.ops.zipping import Zip
from feedline.pipes.pipe import Pipe
from feedline.storage import files

Read = Callable[[Any], Iterable[Any]]
# Rows as columns, with the number of each.
Numbered = tuple[Table, Indices]

_OPEN_BLOCKS = 4
_ROWS_A_TURN = 16
_URLS_AHEAD = 8
# Without `buffer_size`, a window has rows of the first size. If they are large, it still has the
# usual number of them, up to the second size. Saved states depend on these.
_WINDOW_BYTES, _LARGEST_WINDOW_BYTES = 32 << 20, 1 << 30
# A shuffled window leaves in tables of at most about this size, so a usual one leaves whole. Few
# batches then span two parts, and a worker whose blocks come later has credit for more rows.
_TABLE_BYTES = _WINDOW_BYTES
_SEEDS = range(1 << 40)


class BlockRows(PrintsFiles):
    """The rows that `read` gives for each block.

    A source that also has random access passes the node for it as `indexed`, which is then used
    instead.
    """

    def __init__(self, blocks: Sequence[Any], read: Read, indexed: Node | None = None) -> None:
        known = _Blocks(list(blocks), read)
        listing = source_node(known.listed)
        listing.files = None if indexed else known.files()
        super().__init__(indexed or _Rows(listing, read, known))

    def shuffle(
        self,
        buffer_size: int | None = None,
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


def with_seeds(groups: Pipe, seed: int | None = None, reshuffle: bool = True) -> Pipe:
    """Pairs each group of blocks with a seed for shuffling its rows.

    The seed depends on `seed`, `reshuffle` and the epoch just as the order of `shuffle` does.
    """
    seeds = source_node(_SEEDS)
    seeds.gives_origins = False
    shuffled = Pipe(seeds).shuffle(seed=seed, reshuffle=reshuffle)
    return Pipe(Zip(groups._node, shuffled._node, traced=1))


def _numbered(read: Read, block: Any, number: int = 0, step: int = 1) -> Iterator[tuple[Any, Any]]:
    """A block's outputs with their numbers, which go up by `step` for each row of the file."""
    try:
        for output in read(block):
            first = number
            if type(output) is Table:
                number += step * output.length
                yield output, np.arange(first, number, step)
            else:
                number += step * output.rows if type(output) is BadRow else step
                yield output, first
    except Exception as error:
        raise OutputError(number) from error


@dataclass
class _OpenBlock:
    """A block's `_numbered` outputs, and the `rest` of a table that was taken in part."""

    outputs: Iterator[tuple[Any, Any]]
    rest: Numbered | None = None
    error: OutputError | None = None
    has_ended: bool = False

    def take(self, count: int) -> list[Numbered]:
        """Up to `count` rows. A failure ends the block, and is its `error`."""
        taken: list[tuple[Any, Any]] = []
        try:
            while count and (pair := self.rest or next(self.outputs, None)):
                (output, numbers), self.rest = pair, None
                if type(output) is Table and output.length > count:
                    self.rest = output.select(slice(count, None)), numbers[count:]
                    output, numbers = output.select(slice(count)), numbers[:count]
                count -= output.length if type(output) is Table else 1
                taken.append((output, numbers))
        except OutputError as error:
            self.error = error
        self.has_ended = bool(count)
        tables: list[Numbered] = []
        for are_tables, run in groupby(taken, lambda pair: type(pair[0]) is Table):
            if are_tables:
                tables += run
            else:
                rows, numbers = zip(*run, strict=True)
                tables.append((Table(Objects(list(rows)), len(rows)), np.array(numbers)))
        return tables


class _Blocks:
    """A source's blocks, and where each of them begins."""

    def __init__(self, listed: list[Any], read: Any) -> None:
        self.listed, self._read = listed, read
        self._counted: dict[int, tuple[str | None, int]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Blocks, (self.listed, self._read)

    def files(self) -> FileList | None:
        if not getattr(self._read, "lists_files", True):
            return None
        paths = [path for path, _ in groupby(self._start_of(block)[0] for block in self.listed)]
        return None if None in paths else file_list(paths)

    def start(self, number: int) -> tuple[str | None, int | None]:
        """The block's file and its first row, as far as they are known without reading."""
        path, row = self._start_of(self.listed[number])
        return path and files.shown(path), row

    def _start_of(self, block: Any) -> Any:
        if hasattr(self._read, "start_of"):
            return self._read.start_of(block)
        return block if isinstance(block, str) else None, 0

    def counted_start(self, number: int) -> tuple[str | None, int]:
        """If need be, it counts the rows of the file's earlier blocks, once."""
        known = number
        while (start := self._counted.get(known) or self.start(known))[1] is None:
            known -= 1
        path, row = self._counted[known] = start[0], start[1]
        for earlier in range(known, number):
            row += self._read.rows_in(self.listed[earlier])
            self._counted[earlier + 1] = path, row
        return path, row


class _Rows(BlockReader):
    """Reads one block after another.

    A row's index is that of its input's first block. Its detail is `block + count * row`.

    An input is `together` blocks, and an output's number is `place + together * row`, where `place`
    is its block's among them.
    """

    gives_origins = origins_are_details = numbers_outputs = True
    together = 1

    def __init__(self, inputs: Node, read: Read, blocks: _Blocks) -> None:
        super().__init__(inputs, read, len(blocks.listed))
        self._read, self._blocks = read, blocks
        self.has_only_numbers = getattr(read, "has_only_numbers", False)
        # The downloads of whole remote files can begin before their turn.
        if all(isinstance(block, str) and files.is_url(block) for block in blocks.listed):
            self.inputs_ahead = _URLS_AHEAD

    def size(self, epoch: EpochContext) -> int | None:
        # A shard's rows depend on which blocks it is dealt.
        is_known = epoch.settings.counts_stored_rows and not self.sharded
        return getattr(self._read, "rows", None) if is_known else None

    def expand(self, value: Any) -> Iterator[Any]:
        return _numbered(self.user_code[0], value)

    def origins_of(
        self, codes: OriginCodes, inputs: Origins, rows: Indices, ordinals: Indices
    ) -> Origins:
        blocks = np.zeros((len(inputs), self.together), np.int64)
        # A task may have many inputs, of which few gave these rows.
        for number in np.flatnonzero(np.bincount(rows)).tolist():
            (origin,) = inputs[number : number + 1].tolist()
            group = codes.indices(row_origins(origin))
            blocks[number, : len(group)] = group
        numbers, firsts = np.maximum(ordinals, 0), rows * self.together
        in_block = numbers // self.together
        details = blocks.take(firsts + numbers - in_block * self.together) + self.count * in_block
        origins = codes.of_details(self, blocks.take(firsts), details)
        for row in np.flatnonzero(ordinals == UNKNOWN):
            origins[row] = codes.untraced(origins[row])
        return origins

    def origins_at(self, index: list[int], details: list[int]) -> Resolved:
        codes = as_origins(details)
        blocks, which = np.unique(codes % self.count, return_inverse=True)
        paths, firsts = zip(*map(self._blocks.counted_start, blocks.tolist()), strict=True)
        numbers = {path: number for number, path in enumerate(dict.fromkeys(paths))}
        return Resolved(
            [(None, path) for path in numbers],
            np.arange(len(codes)),
            np.array([numbers[path] for path in paths]).take(which),
            np.array(firsts).take(which) + codes // self.count,
        )

    def detail_of(self, row: int) -> int:
        block = 0
        while block + 1 < self.count and self._blocks.counted_start(block + 1)[1] <= row:
            block += 1
        return block + self.count * (row - self._blocks.counted_start(block)[1])

    def samples_at(self, details: list[int]) -> list[Any]:
        found: dict[int, Any] = {}
        for block in {detail % self.count for detail in details}:
            wanted = {detail for detail in details if detail % self.count == block}
            error: Any = DataError("the file no longer has this row. Restore it.")
            try:
                for output, at in _numbered(
                    self._read, self._blocks.listed[block], block, self.count
                ):
                    if type(output) is Table:
                        rows = np.flatnonzero(np.isin(at, list(wanted)))
                        samples = unstack(output.select(rows).columns)
                        found.update(zip(at[rows].tolist(), samples, strict=True))
                    elif at in wanted:
                        found[at] = output
                    if wanted <= found.keys():
                        break
            except OutputError as failure:
                error = failure.__cause__
            found |= dict.fromkeys(wanted - found.keys(), BadRow(error))
        return [found[detail] for detail in details]

    def describe(self, index: int, detail: int) -> tuple[str, str]:
        row, block = divmod(detail, self.count)
        path, first = self._blocks.start(block)
        if path is None:
            return f"row {row:,} of block {block:,}", ""
        if first is None:  # counting may take minutes, so it waits until someone asks
            return f"a row of {path} (error.origins has its number)", path
        return f"row {first + row:,} of {path}", f"{path}, row {first + row:,}"

    def foresee(self, value: Any, later: list[Any]) -> None:
        files.expect([value], later)

    def shuffled(self, options: ShuffleOptions) -> Node:
        listed, *others = Graph(self).nodes
        groups = Pipe(Shuffle(listed, options)).batch(options.open_blocks or _OPEN_BLOCKS)
        seeded = with_seeds(groups, options.seed, options.reshuffle)
        rows = _ShuffledRows(seeded._node, self._read, self._blocks, options)
        for node in others:
            if isinstance(node, ShardingFilter):
                return rows.dealt(node.with_inputs)
        return rows


class _Held:
    """Rows that were taken from blocks. `order` has their places among `tables`, turn by turn."""

    def __init__(self) -> None:
        self.tables: list[Numbered] = []
        self.order = np.empty(0, np.int64)

    def take_turns(self, blocks: list[_OpenBlock], turns: int) -> None:
        places = np.full((len(blocks), turns * _ROWS_A_TURN), -1)
        first = sum(table.length for table, _ in self.tables)
        for own, block in zip(places, blocks, strict=True):
            self.tables += (taken := block.take(len(own)))
            count = sum(table.length for table, _ in taken)
            own[:count], first = np.arange(first, first + count), first + count
        by_turn = places.reshape(len(blocks), turns, -1).transpose(1, 0, 2).ravel()
        self.order = np.concatenate([self.order, by_turn[by_turn >= 0]])

    def give(self, permutation: Indices) -> Numbered:
        """The first rows, in this order."""
        count = len(permutation)
        order = np.concatenate([self.order.take(permutation), self.order[count:]])
        table = Table(joined([table.columns for table, _ in self.tables], order), len(order))
        numbers = np.concatenate([numbers for _, numbers in self.tables]).take(order)
        # As a copy, which keeps none of the window in memory.
        rest = np.arange(count, len(order))
        self.tables = [(table.select(rest), numbers[rest])] if len(rest) else []
        self.order = rest - count
        return table.select(slice(count)), numbers[:count]


def _in_pieces(window: Table, numbers: Indices) -> Iterator[tuple[Any, Any]]:
    """Columns leave in tables, and other rows singly, so that each is freed as it goes."""
    if type(window.columns) is Objects:
        (rows := window.columns.items).reverse()
        return ((rows.pop(), number) for number in numbers.tolist())
    step = -(-window.length // (weigh(window.columns) // _TABLE_BYTES + 1))
    cuts = (slice(start, start + step) for start in range(0, window.length, step))
    return ((window.select(cut), numbers[cut]) for cut in cuts)


def _rows_in_window(first_turn: list[Numbered]) -> int:
    rows = [row for table, _ in first_turn for row in unstack(table.columns)]
    size = 64 + _stable_size(rows) // max(len(rows), 1)
    return max(_WINDOW_BYTES // size, min(USUAL_BUFFER, _LARGEST_WINDOW_BYTES // size), 1)


def _stable_size(value: Any) -> int:
    """Unlike `weigh`, it is part of the order, so it depends on no library's version."""
    if isinstance(value, dict | list | tuple):
        return sum(map(_stable_size, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str | bytes):
        return 8 + len(value)
    return 8 + value.nbytes if isinstance(value, np.ndarray) else 8


def _can_wait(error: BaseException | None, skips_any: bool) -> bool:
    # A loader that is going to stop must do so before it hands out rows in an order that a resume,
    # which may reach the file, wouldn't repeat.
    return skips_any if isinstance(error, UnreachableError) else isinstance(error, DataError)


class _ShuffledRows(_Rows):
    """Reads a group of blocks side by side, and permutes windows of their rows."""

    name = "read_blocks"

    def __init__(self, groups: Node, read: Read, blocks: _Blocks, options: ShuffleOptions) -> None:
        super().__init__(groups, read, blocks)
        self._options, together = options, options.open_blocks or _OPEN_BLOCKS
        count, self.together = self.count, min(together, self.count)
        self.inputs_ahead = self.inputs_ahead and max(self.inputs_ahead // together, 1)
        counted = f"{count:,} block{'s' * (count != 1)}"
        self.summary = f"{function_name(read)}({counted}, shuffled {together:,} at a time)"

    @property
    def shuffling(self) -> ShuffleOptions:
        return self._options

    def with_window(self, rows: int) -> Node:
        options = self._options._replace(buffer_size=rows)
        return _ShuffledRows(self.input, self._read, self._blocks, options)

    def order_arguments(self) -> dict[str, Any]:
        size, together = self._options.buffer_size, self._options.open_blocks or _OPEN_BLOCKS
        chosen = {} if together == _OPEN_BLOCKS else {"open_blocks": together}
        return {"buffer_size": size, **chosen}

    def expand(self, value: tuple[list[Any], int]) -> Iterator[tuple[Any, Any]]:
        """Takes rows from each block in turn, and permutes each window of them."""
        (blocks, seed), read, skips_any = value, self.user_code[0], skips_any_failure(self)
        rng, damage = np.random.default_rng(seed), list[OutputError]()
        outputs = (_numbered(read, each, n, self.together) for n, each in enumerate(blocks))
        opened = list(map(_OpenBlock, outputs))
        size, held = self._options.buffer_size, _Held()
        while True:
            while opened and len(held.order) < (size or 1):
                turns = -((len(held.order) - (size or 1)) // (_ROWS_A_TURN * len(opened)))
                held.take_turns(opened, turns)
                for error in filter(None, (block.error for block in opened)):
                    if not _can_wait(error.__cause__, skips_any):
                        raise error
                    damage.append(error)
                opened = [block for block in opened if not block.has_ended]
                size = size or _rows_in_window(held.tables)
            if not len(held.order):
                break
            yield from _in_pieces(*held.give(rng.permutation(min(size or 1, len(held.order)))))
        if damage:  # raised last, so that the other blocks' rows aren't lost
            errors = [each.__cause__ for each in damage if each.__cause__]
            cause = DataError(" ".join(map(str, errors)))
            cause.__cause__ = max(errors, key=may_differ_by_host)  # it decides if ranks may skip it
            raise OutputError(damage[0].number) from cause

    def foresee(self, value: tuple[list[str], int], later: list[tuple[list[str], int]]) -> None:
        files.expect(value[0], [url for urls, _ in later for url in urls])

    def dealt(self, deal: Callable[[Node], Node]) -> Node:
        # Blocks are dealt before they are grouped, so that the shards get equally many.
        groups, seeds = self.input.inputs
        groups = groups.with_inputs(deal(groups.input))
        return self.with_inputs(self.input.with_inputs(groups, deal(seeds)))
