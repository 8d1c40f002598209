"""Dividing a pass's last lists, such as those of `batch_by_size`, so that every rank gets one."""

import heapq
from typing import NamedTuple

import numpy as np

from feedline.graph.node import Node
from feedline.graph.origin_codes import BatchOrigin, as_origins
from feedline.graph.random_keys import derive
from feedline.graph.rows import Rows, join
from feedline.ops.batch import share_of
from feedline.ops.combining import Merge
from feedline.ops.elements import Filter
from feedline.ops.grouping import Windows
from feedline.ops.map_each import MapEach
from feedline.ops.sampling import Shuffle
from feedline.ops.size_batches import SizeBatches
from feedline.ops.slicing import Counting


class Round(NamedTuple):
    """One step's pieces. With it, so many whole `lists` are done, and `members` of the next."""

    pieces: Rows
    lists: int
    members: int


def has_divisible_lists(node: Node) -> bool:
    """Whether its elements are batches that may have any size.

    A group of `groupby` is not: its members belong together.
    """
    if isinstance(node, Windows):
        return node.order_arguments().get("drop_remainder") is False
    if isinstance(node, Counting | Shuffle | Merge | Filter | MapEach):
        return all(map(has_divisible_lists, node.inputs))
    return isinstance(node, SizeBatches)


def members_in(lists: Rows) -> int:
    return sum(map(len, lists.values))


def divided(lists: Rows, count: int) -> Rows:
    """The lists in `count` pieces, in order, or in single members if there are too few."""
    cuts = _cuts(lists, count)
    return join([_piece(lists, row, start, stop) for row, start, stop in cuts])


def first_of_two_rounds(lists: Rows, world_size: int) -> Round:
    """The lists must have two members for each rank."""
    cuts = _cuts(lists, 2 * world_size)
    pieces = join([_piece(lists, *cut) for cut in cuts[:world_size]])
    return Round(pieces, *cuts[world_size][:2])


def without_members(lists: Rows, count: int) -> Rows:
    """The lists without the first members of the first."""
    if not count or not len(lists):
        return lists
    rest = _piece(lists, 0, count, len(lists.values[0]))
    return join([rest, *(_piece(lists, row) for row in range(1, len(lists)))])


def _cuts(lists: Rows, count: int) -> list[tuple[int, int, int]]:
    """Each piece's list, start and stop. The list with the longest pieces is cut once more."""
    sizes, pieces = list(map(len, lists.values)), [1] * len(lists)
    longest = sorted((-float(size), row) for row, size in enumerate(sizes))
    for _ in range(min(count, sum(sizes)) - len(sizes)):
        pieces[row := longest[0][1]] += 1
        heapq.heapreplace(longest, (-sizes[row] / pieces[row], row))
    return [
        (row, share.start, share.start + share.samples)
        for row, ways in enumerate(pieces)
        for share in (share_of(sizes[row], number, ways) for number in range(ways))
    ]


def _piece(lists: Rows, row: int, start: int = 0, stop: int | None = None) -> Rows:
    values, key, origin = lists.values[row], int(lists.keys[row]), lists.origins[row]
    stop = len(values) if stop is None else stop
    padding = max(stop - max(len(values) - origin.padding, start), 0)
    keys = np.array([derive(key, start) if start else key], np.uint64)
    origins = as_origins([BatchOrigin(origin.members[start:stop], padding)])
    return Rows(keys, origins, [values[start:stop]])
