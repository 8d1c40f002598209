"""The last steps of a pass, whose samples or lists are divided so that no rank needs filler."""

import heapq
from typing import NamedTuple

import numpy as np

from feedline.graph.node import Node
from feedline.graph.origins import BatchOrigin, as_origins
from feedline.graph.random_keys import derive
from feedline.graph.rows import Rows, join
from feedline.ops.batch import share_of
from feedline.ops.combining import Merge
from feedline.ops.elements import Filter
from feedline.ops.map_each import MapEach
from feedline.ops.packing.samples import PackSamples
from feedline.ops.sampling import Shuffle
from feedline.ops.size_batches import Buckets, SizeBatches
from feedline.ops.slicing import Counting


class Tail(NamedTuple):
    """From the sample at `start` on, so many `steps` share `samples`. Earlier steps are full."""

    start: int
    samples: int
    steps: int
    stride: int

    def size_at(self, first: int) -> int:
        """The samples in the step of the pass that begins with the one at `first`."""
        if first < self.start:
            return self.stride
        each, extra = divmod(self.samples, self.steps)
        return each + (first - self.start < extra * (each + 1))

    def samples_in(self, steps: int) -> int:
        """The samples in the first steps of a pass that was read from its start."""
        if (own := steps - self.start // self.stride) <= 0:
            return steps * self.stride
        return self.start + share_of(self.samples, own, self.steps).start


def tail_of_two(first: int, end: int, stride: int, world_size: int) -> Tail | None:
    """The last two steps of those from `first` to `end`, if the last has too few for all ranks."""
    full, rest = divmod(end - first, stride)
    if full < 1 or not 0 < rest < world_size:
        return None
    return Tail(end - rest - stride, rest + stride, 2, stride)


def lengthened_tail(samples: int, batch_size: int, added: int) -> Tail | None:
    """The last batches of a shard that must take `added` steps more: each is divided in two."""
    if not added:
        return None
    batches = -(-samples // batch_size)
    full = max(batches - added, 0)
    # A last batch of one sample can't be divided alone.
    full -= samples - full * batch_size < batches + added - full
    start = full * batch_size
    return Tail(start, samples - start, batches + added - full, batch_size)


def has_divisible_lists(node: Node) -> bool:
    """Whether its elements are batches that may have any size.

    A group of `groupby` is not: its members belong together.
    """
    if isinstance(node, Buckets):
        return node.order_arguments().get("drop_remainder") is False
    if isinstance(node, Counting | Shuffle | Merge | Filter | MapEach):
        return all(map(has_divisible_lists, node.inputs))
    return isinstance(node, SizeBatches | PackSamples)


def members_in(lists: Rows) -> int:
    return sum(map(len, lists.values))


def divided(lists: Rows, count: int) -> Rows:
    """The lists in `count` pieces, in order, or in single members if there are too few."""
    return join([_piece(lists, *cut) for cut in _cuts(lists, count)])


def first_of_two_rounds(lists: Rows, world_size: int) -> tuple[Rows, int, int]:
    """One step's pieces, the whole lists that are then done, and the members done of the next.

    The lists must have two members for each rank.
    """
    cuts = _cuts(lists, 2 * world_size)
    pieces = join([_piece(lists, *cut) for cut in cuts[:world_size]])
    return pieces, *cuts[world_size][:2]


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
