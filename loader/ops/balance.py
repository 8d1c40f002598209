"""`batch(n, balance=...)`: dealing a step's samples so that the ranks' costs are about equal."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from feedline import arguments
from feedline.graph.calls import call_each
from feedline.graph.contexts import TaskContext
from feedline.graph.failure import BadSampleError, Failure
from feedline.graph.node import Node, OneToOne
from feedline.graph.random_keys import Indices
from feedline.graph.rows import Rows
from feedline.ops.maps import Call
from feedline.ops.sizes import size_of

_NO_COST = "The ranks can't deal a step without each cost. Have balance return 0 for such a sample."


class Balance(Call):
    """Passes its samples on. It marks where the `Batch` that follows takes their costs.

    A `map_each` that is written after that batch goes between the two, and so runs on a share.
    A stream's earlier maps run before the split, which is why states list this node.
    """

    name = "balance"
    can_move = False

    def __init__(self, source: Node, cost: Any) -> None:
        super().__init__(source, arguments.function("batch: balance", cost))

    def apply(self, context: TaskContext, rows: Rows) -> Rows:
        return rows

    def costs(self, context: TaskContext, rows: Rows) -> list[float]:
        """A bad sample costs nothing. A failure of the function raises `BadSampleError`."""
        rows = rows.cut(0, len(rows))  # since asking for the values would undo the caller's columns
        costs = call_each(context, self, partial(size_of, self.function), rows)
        bad = rows.failures()
        for row, cost in enumerate(costs):
            if type(cost) is Failure and row not in bad:
                raise BadSampleError(cost.ending_stream(_NO_COST))
        return [0 if row in bad else cost for row, cost in enumerate(costs)]

    def read_costs(self, context: TaskContext, read: Callable[[], Rows]) -> list[float]:
        """For samples that every rank reads. All must find the same bad ones, or deal otherwise."""
        rows, met = _with_failures(context, read)
        if met and context.on_error == "raise":
            raise BadSampleError(met[0])
        again = _with_failures(context, read)[1] if met else []
        recurring = {failure.identity for failure in again if failure.is_in_data}
        for failure in met:
            if not failure.is_in_data or failure.identity not in recurring:
                raise BadSampleError(replace(failure, is_in_data=False))
        return self.costs(context, rows)


def _with_failures(context: TaskContext, read: Callable[[], Rows]) -> tuple[Rows, list[Failure]]:
    """The rows, and their failures. Those are listed only by the rank that gets the bad sample."""
    listed, context.tolerated = context.tolerated, []
    try:
        rows = read()
        return rows, [*rows.failures().values(), *context.tolerated]
    finally:
        context.tolerated = listed


def balance_before(node: Node) -> Balance | None:
    """The `Balance` node of the batch whose input is `node`, if that batch has one."""
    while isinstance(node, OneToOne) and not isinstance(node, Balance):
        node = node.input
    return node if isinstance(node, Balance) else None


def dealing_order(costs: Sequence[float], counts: Sequence[int]) -> Indices:
    """The places of the first rank's `counts[0]` samples, then of the next rank's, and so on.

    The costliest sample that is left goes to the rank that has the least so far and still has room.
    """
    shares: list[list[int]] = [[] for _ in counts]
    # Among equals, a rank that takes fewer samples gets the costlier one.
    ranks = sorted((0.0, count, rank) for rank, count in enumerate(counts) if count)
    for place in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        total, room, rank = heapq.heappop(ranks)
        shares[rank].append(place)
        if room > 1:
            heapq.heappush(ranks, (total + costs[place], room - 1, rank))
    return np.fromiter(chain.from_iterable(map(sorted, shares)), np.int64, len(costs))
