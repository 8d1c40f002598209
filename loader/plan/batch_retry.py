"""A function that fails on a whole batch before the split: finding the samples that are to blame.

The batch is read again, and each sample goes through the functions as a batch of one. Then the good
ones go through them together, as if the bad ones had never been there.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from feedline.columns.values import safe_copy
from feedline.graph.calls import call_each
from feedline.graph.contexts import EpochContext, TaskContext
from feedline.graph.failure import Failure
from feedline.graph.node import Expansion, Node, OneToOne
from feedline.graph.origins import BatchOrigin, as_origins, codes_in
from feedline.graph.random_keys import Indices, derive_each
from feedline.graph.rows import Rows, join
from feedline.ops.batch import Batch, Grouping
from feedline.ops.map_each import MapEach
from feedline.plan.stages import Chain, applied, chain_to

_WHOLE_BATCH = (
    "No single sample was found to be at fault, and leaving out the batch would lose good ones. "
    "Catch the error in the function, or make that work on a list of one sample too."
)
# A sample's outputs may never end.
_OUTPUTS_TRIED = 1 << 16


class Sifted(NamedTuple):
    """A batch's bad samples as batches of one, and what the functions make of all the others."""

    bad: Rows
    good: Rows | None
    # How many outputs an expansion made of the first bad sample before it failed.
    outputs_of_bad: int


class BatchRetry:
    """For the functions in `chain`, which get the elements that `read(position)` gives."""

    def __init__(self, context: TaskContext, chain: Chain, read: Callable[[int], Rows]) -> None:
        self._context = context
        self._chain = chain
        self._read = read

    def mended(self, rows: Rows, positions: Indices | range) -> Rows:
        """The chain's results, where a failed batch has lost only its bad samples."""
        has_batches = self._chain and rows.origins.dtype.hasobject
        if not has_batches or self._context.epoch.settings.as_written:
            return rows
        parts, start = list[Rows](), 0
        for row, failure in rows.failures().items():
            if self._hides_others(failure, rows.origins[row]):
                one = self._mended(rows.cut(row, row + 1), int(positions[row]))
                parts += rows.cut(start, row), one
                start = row + 1
            if self._context.on_error == "raise":
                break
        return join([*parts, rows.cut(start, len(rows))]) if parts else rows

    def _hides_others(self, failure: Failure, origin: Any) -> bool:
        if not isinstance(origin, BatchOrigin) or not failure.can_skip or failure.place:
            return False
        listed = {code for bad in self._context.tolerated for code in bad.samples}
        real = origin.members[: len(origin.members) - origin.padding].tolist()
        return sum(not listed.issuperset(codes_in(member)) for member in real) > 1

    def _mended(self, row: Rows, position: int) -> Rows:
        context, failure = self._context, row.values[0]
        is_own = any(node.label == failure.stage for node in self._chain)
        if not is_own or not (sifted := self.sifted(position)):
            return row.with_values([of_whole_batch(context, failure, self._chain[-1])])
        failures, result = sifted.bad.values, sifted.good
        if result is None:  # one that isn't listed yet stands for the batch
            known = {bad.identity for bad in context.tolerated}
            one = next((n for n, bad in enumerate(failures) if bad.identity not in known), 0)
            result, failures = sifted.bad.cut(one, one + 1), failures[:one] + failures[one + 1 :]
        elif again := result.failures():
            result = result.with_values([of_whole_batch(context, again[0], self._chain[-1])])
        self._tolerate(failures)
        kept = row.cut(0, len(result))
        return Rows(kept.keys, result.origins, result.values, positions=kept.positions)

    def sifted(self, position: int, expansion: Expansion | None = None) -> Sifted | None:
        """None unless the element is a list of samples, some of which fail on their own."""
        context = self._context
        tolerated, context.tolerated = context.tolerated, []
        last, context.last_failure = context.last_failure, None
        try:
            batch = self._read(position)
            (values,), (origin,) = batch.values, batch.origins.tolist()
            is_list = isinstance(values, list) and isinstance(origin, BatchOrigin)
            if not is_list or len(values) != len(origin.members):
                return None
            # Each call has a key of its own, by which one that kills its worker is known.
            keys = derive_each(int(batch.keys[0]), np.arange(len(values) + 1))
            places = [[place] for place in range(len(values))]
            counts: list[int] = []
            singles = applied(context, self._chain, _batches(values, origin, places, keys[:-1]))
            if expansion:
                trial = partial(_count_outputs, expansion, counts)
                singles = singles.with_values(call_each(context, expansion, trial, singles))
            assert singles.positions is not None
            failed = {int(singles.positions[row, 0]): row for row in singles.failures()}
            real = [row for place, row in failed.items() if place < len(values) - origin.padding]
            if not real:
                return None
            if context.on_error == "raise":
                return Sifted(singles.select(real[:1]), None, 0)
            good = [place for place in range(len(values)) if place not in failed]
            context.tolerated = []
            result = None
            if good:
                result = applied(context, self._chain, _batches(values, origin, [good], keys[-1:]))
            return Sifted(singles.select(real), result, counts[0] if counts else 0)
        finally:
            context.last_failure = context.last_failure or last
            within, context.tolerated = context.tolerated, tolerated
            self._tolerate(within)

    def _tolerate(self, failures: Iterable[Failure]) -> None:
        """Those that an earlier function of the chain failed on are there already."""
        known = {failure.identity for failure in self._context.tolerated}
        self._context.tolerated += [bad for bad in failures if bad.identity not in known]


def of_whole_batch(context: TaskContext, failure: Failure, node: Node) -> Failure:
    """A group with its key is one element, but a batch is never left out whole."""
    while node.inputs and not isinstance(node, Batch | Grouping):
        node = node.input
    is_group = isinstance(node, Grouping) and not node.batched
    if is_group or context.on_error == "raise":
        return failure
    return failure.ending_stream(_WHOLE_BATCH)


def _batches(values: list[Any], origin: BatchOrigin, places: list[list[int]], keys: Any) -> Rows:
    """For each list of places, a batch of copies of the samples there."""
    real = len(values) - origin.padding
    origins = [BatchOrigin(origin.members[some], sum(n >= real for n in some)) for some in places]
    batches = [[safe_copy(values[place]) for place in some] for some in places]
    positions = np.array([(some[0], 0) for some in places], np.int64)
    return Rows(keys, as_origins(origins), batches, positions=positions)


def _count_outputs(node: Expansion, counts_of_bad: list[int], batch: Any) -> None:
    count = 0
    try:
        for _ in islice(node.expand(batch), _OUTPUTS_TRIED):
            count += 1
    except BaseException:
        counts_of_bad.append(count)
        raise


def mended_read(
    context: TaskContext, node: OneToOne, rows: Rows, index: Indices, pass_key: int
) -> Rows:
    """What a map has read by index, after `BatchRetry.mended`."""
    if not rows.origins.dtype.hasobject or not rows.failures():
        return rows
    maps, source = chain_to(node, lambda each: each.random_access)
    retry = BatchRetry(context, maps, lambda at: source.read(context, np.array([at]), pass_key))
    return retry.mended(rows, index)


def may_lose_rows(context: TaskContext, node: Node) -> bool:
    """Whether `on_error` may take samples out of the node's elements, in the task that makes them.

    These are then made one at a time, so that it is known which one each bad sample belongs to.
    """
    return context.on_error != "raise" and node in context.epoch.table(_with_rows)


def _with_rows(epoch: EpochContext) -> set[Node]:
    nodes: set[Node] = set()
    for node in epoch.graph.nodes:
        earlier = [source for source in node.inputs if not isinstance(source, Expansion)]
        if isinstance(node, Batch | Grouping | MapEach) or nodes.intersection(earlier):
            nodes.add(node)
    return nodes
