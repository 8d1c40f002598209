"""`random_split`, and the refusal of splits that would leak."""

import hashlib
import json
import math
import os
import reprlib
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from feedline import arguments
from feedline.errors import ArgumentError
from feedline.graph.contexts import EpochContext, TaskContext, plain_epoch
from feedline.graph.graph import Graph, on_inputs
from feedline.graph.node import Expansion, Node, OneToOne, Selection
from feedline.graph.random_keys import Indices, derive_each, name_key, uniform
from feedline.graph.rows import Rows
from feedline.graph.sequence import IndexOp
from feedline.ops.batch import Batch, Grouping
from feedline.ops.combining import Merge
from feedline.ops.elements import Filter, Unbatch
from feedline.ops.iterables import IterableSource
from feedline.ops.sampling import Reorder, Select, Shuffle, checked_weights, permute
from feedline.ops.sharding import BlockReader, ShardingFilter
from feedline.ops.slicing import Repeat, Skip, Take

_NAME = "random_split"


def refuse_leak(operation: str, source: Node) -> None:
    """`skip` and `select` leave out other samples in each epoch, unless their input stays put."""
    if any(map(_reorders_each_epoch, _sliced([source]))):
        raise ArgumentError(
            f"{operation} after a shuffle leaves out other samples in each epoch, so a "
            "held-out set would leak into training. Split with random_split, or shuffle with "
            "reshuffle=False. To pass over steps, use loader.skip."
        )


def split_by_length(graph: Graph) -> set[Node]:
    """The nodes before a split that would deal all elements anew if they became longer."""
    slices = (
        node.input
        for node in graph.nodes
        if isinstance(node, Take | Select) or (isinstance(node, Skip) and node.count)
    )
    found = set(filter(_has_one_order, _sliced(slices)))
    for node in reversed(graph.nodes):
        if node in found or (isinstance(node, _Split) and node.depends_on_length):
            found.update(node.inputs)
    return found


def _sliced(sources: Iterable[Node]) -> Iterator[Node]:
    """The nodes whose order decides which samples a slice of these holds.

    A slice of batches or passes is one of steps or of a long run, and no part of the data.
    """
    waiting, seen = [(node, False) for node in sources], set[tuple[Node, bool]]()
    while waiting:
        node, is_opened = entry = waiting.pop()
        is_steps = isinstance(node, Batch | Grouping) and not is_opened
        if not (entry in seen or is_steps or node.endless or isinstance(node, Repeat)):
            seen.add(entry)
            yield node
            waiting += [(each, is_opened or isinstance(node, Expansion)) for each in node.inputs]


def _has_one_order(node: Node) -> bool:
    if isinstance(node, BlockReader):
        return bool(node.shuffling and not node.shuffling.reshuffle)
    return isinstance(node, Shuffle) and not node.varies


def _reorders_each_epoch(node: Node) -> bool:
    if isinstance(node, BlockReader):
        return bool(node.shuffling and node.shuffling.reshuffle)
    return isinstance(node, Reorder | IterableSource) and node.varies


class _Share(NamedTuple):
    """One part's stretch of [0, 1)."""

    low: float
    high: float
    seed: int
    # The splits before this one. With their draws, it would find all elements on one side.
    depth: int

    @property
    def key(self) -> int:
        return name_key(_NAME, self.seed, self.depth)


class _Split(Node):
    name = _NAME
    share: _Share
    depends_on_length = False

    def order_arguments(self) -> dict[str, Any]:
        low, high, seed, _ = self.share
        return {"from": round(low, 12), "to": round(high, 12), "seed": seed}


class _Part(_Split, Reorder):
    """With random access: a stretch of one fixed permutation."""

    depends_on_length = True

    def __init__(self, source: Node, share: _Share) -> None:
        super().__init__(source)
        self.share = share

    def size(self, epoch: EpochContext) -> int:
        length = epoch.length(self.input)
        return round(self.share.high * length) - round(self.share.low * length)

    def chosen(self, epoch: EpochContext, index: Indices, pass_key: int) -> Indices:
        length = epoch.length(self.input)
        return permute(index + round(self.share.low * length), length, self.share.key)


class _ByOrigin(_Split, Selection):
    """Of a stream: the elements whose places in the data hash into the share."""

    def __init__(self, source: Node, share: _Share, expansion: Expansion | None) -> None:
        super().__init__(source)
        self.share = share
        # In the reader's own stage, the other parts' rows are never sent anywhere.
        self.reads_ordinals = expansion is not None
        self._shares_origins = expansion is not None and not expansion.gives_origins
        while source.inputs and not isinstance(source, BlockReader | Merge):
            source = source.input
        self._blocks = max(source.count, 1) if isinstance(source, BlockReader) else 1
        # After a merge, it can't tell whose blocks a place counts.
        self.depends_on_length = isinstance(source, Merge)

    def apply(self, context: TaskContext, rows: Rows) -> Rows:
        # Row and block apart, so that a place stays the same when blocks are added.
        row, block = np.divmod(context.epoch.graph.codes.identities(rows.origins), self._blocks)
        places = row + (block << 40)
        if self._shares_origins:
            assert rows.positions is not None
            places = derive_each(0, places) + rows.positions[:, 1].view(np.uint64)
        draws = uniform(self.share.key, places)
        is_kept = (self.share.low <= draws) & (draws < self.share.high)
        is_kept[list(rows.failures())] = True
        return rows.select(np.flatnonzero(is_kept))


class _ByKey(_Split, Filter):
    """The elements whose keys hash into the share."""

    def __init__(self, source: Node, share: _Share, key: Any) -> None:
        super().__init__(source, key, None)
        self.share = share
        self._salt = share.key.to_bytes(8, "little")

    def order_arguments(self) -> dict[str, Any]:
        return {**super().order_arguments(), "by_key": True}

    def keeps(self, value: Any) -> bool:
        text = json.dumps(_plain(self.user_code[0](value)))
        digest = hashlib.blake2b(text.encode(), digest_size=8, key=self._salt).digest()
        draw = (int.from_bytes(digest, "little") >> 11) / 2**53
        return self.share.low <= draw < self.share.high


def _plain(key: Any) -> Any:
    """JSON data that is the same for equal keys, in every process and release."""
    key = key.tolist() if hasattr(key, "tolist") else key
    if isinstance(key, list | tuple):
        return list(map(_plain, key))
    if isinstance(key, bytes | os.PathLike):
        return key.hex() if isinstance(key, bytes) else os.fspath(key)
    if isinstance(key, int | float):
        return int(key) if math.isfinite(key) and key == int(key) else key
    if key is None or isinstance(key, str):
        return key
    raise TypeError(
        f"{reprlib.repr(key)} can't be a key. Return a string, bytes, a number or a tuple of them."
    )


def random_split(source: Node, fractions: Any, seed: int, key: Any) -> list[Node]:
    bounds = _bounds(source, fractions)
    if key is not None:
        arguments.function(f"{_NAME}: key", key)
    # Only splits by key share the draws of another by key.
    rivals = _Split if key is None else _ByKey
    earlier = (node for node in Graph(source).nodes if isinstance(node, rivals))
    depth = 1 + max((n.share.depth for n in earlier), default=-1)
    shares = [_Share(low, high, seed, depth) for low, high in pairwise(bounds)]
    return [_part(source, s) if key is None else _ByKey(source, s, key) for s in shares]


def _bounds(source: Node, fractions: Any) -> list[float]:
    if np.ndim(fractions) != 1:
        raise ArgumentError(f"{_NAME}: give a list of fractions, such as [0.9, 0.1].")
    totals = checked_weights(_NAME, fractions, len(fractions)).cumsum()
    total, length = totals[-1], plain_epoch(source).size(source)
    if not math.isclose(total, 1, abs_tol=1e-6) and total != length:
        raise ArgumentError(
            f"{_NAME}: the fractions add up to {total:g}. They must add up to 1, or be counts that "
            "add up to the pipe's length."
        )
    return [0.0, *(totals / total).tolist()]


def _part(output: Node, share: _Share) -> Node:
    """The pipe over one part of each source, which no later shuffle or pass can change."""

    @cache
    def part(node: Node, is_unbatched: bool) -> Node:
        if _is_fixed(node):
            return _Part(node, share)
        if (expansion := _expansion_of(node)) and _is_traceable(expansion):
            return _ByOrigin(node, share, expansion)
        passes = OneToOne | Selection | Shuffle | Repeat | ShardingFilter | Merge | Unbatch
        if isinstance(node, passes) or (is_unbatched and isinstance(node, Batch)):
            is_unbatched |= isinstance(node, Unbatch)
            return on_inputs(node, *(part(each, is_unbatched) for each in node.inputs))
        expands = any(isinstance(n, Expansion) and not n.gives_origins for n in Graph(node).nodes)
        if _is_traceable(node) and not expands:
            return _ByOrigin(node, share, None)
        raise ArgumentError(
            f"{_NAME}: after {node.label}, an element has no fixed place in the data by which to "
            "tell its part. Split before that operation, or pass key= with a function that names "
            "each element."
        )

    return part(output, False)


def _is_fixed(node: Node) -> bool:
    """Whether each position holds the same sample in every epoch and on every rank, and once."""
    if not node.random_access or node.endless or node.sharded:
        return False
    return not any(
        isinstance(each, Repeat)
        or (isinstance(each, Reorder | Batch) and each.varies)
        or (isinstance(each, Merge) and _repeats_samples(each))
        for each in Graph(node).nodes
    )


def _repeats_samples(merge: Merge) -> bool:
    """Whether it goes round an input, or has several views of one."""
    unmapped = set[Node]()
    for node in merge.inputs:
        while isinstance(node, OneToOne):
            node = node.input
        unmapped.add(node)
    return len(unmapped) < len(merge.inputs) or not all(map(merge.reads_once, merge.inputs))


def _expansion_of(node: Node) -> Expansion | None:
    """The expansion in whose stage a selection after this node can run."""
    while isinstance(node, _ByOrigin) and node.reads_ordinals:
        node = node.input
    return node if isinstance(node, Expansion) and not isinstance(node, Unbatch) else None


def _is_traceable(node: Node) -> bool:
    """Whether its elements have the same origins in whatever order the sources are read."""
    if isinstance(node, BlockReader) or (node.random_access and _is_fixed(node)):
        return True
    if isinstance(node, IterableSource):
        return not node.varies
    if isinstance(node, Batch) or not isinstance(node, OneToOne | Selection | Expansion | IndexOp):
        return False
    return all(map(_is_traceable, node.inputs if isinstance(node, Merge) else node.inputs[:1]))
