"""`zip`: pairing the elements of several pipes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.errors import ArgumentError, DataError
from feedline.graph import error_policy
from feedline.graph.contexts import EpochContext, TaskContext, plain_epoch
from feedline.graph.failure import BadSampleError, Failure
from feedline.graph.graph import Graph
from feedline.graph.node import ENDLESS, Node
from feedline.graph.origins import BatchOrigin, OriginCode, Origins, as_origins, codes_in
from feedline.graph.random_keys import Indices, Keys, position_keys
from feedline.graph.reader import Item, LeftOut, Reader, Run, round_by_round
from feedline.graph.rows import Rows, join
from feedline.graph.sequence import Input, Planned, SequenceState, Stream
from feedline.graph.snapshot import Addresses
from feedline.ops.combining import Combine
from feedline.ops.sources import FromFiles

_EQUAL_LENGTHS = (
    "If one has lost or gained elements, mend it. To stop with the shortest, put .take(n) on the "
    "longer ones before zip; to go round one as often as needed, put .repeat() on it."
)
_SHIFTS_PAIRS = (
    "Leaving it out would shift one input of zip against another. Mend it, or zip before the "
    "operation that batches, groups or expands the samples. If the inputs are unrelated, put "
    ".repeat() on all but one."
)


def zip_node(inputs: Sequence[Node]) -> "Zip":
    """The node for `pipe.zip`, unless its inputs are known not to line up."""
    node = Zip(*inputs, lines_up=True)
    for code in _code_to_line_up(node):
        if isinstance(code, FromFiles):
            code._check_for_zip()
    node.size(plain_epoch(node))
    return node


def code_to_line_up(epoch: EpochContext) -> list[Any]:
    """The user code and readers whose outputs a `zip` pairs with those of others."""
    zips = [node for node in epoch.graph.nodes if isinstance(node, Zip) and node.checks(epoch)]
    return [code for node in zips for code in _code_to_line_up(node)]


def _code_to_line_up(node: "Zip") -> list[Any]:
    inputs = [node.inputs[number] for number in node.finite] or node.inputs
    each = [{id(code): code for n in Graph(one).nodes for code in n.user_code} for one in inputs]
    return [code for own in each for key, code in own.items() if any(key not in e for e in each)]


class Zip(Combine):
    name = "zip"

    def __init__(self, *inputs: Node, traced: int | None = None, lines_up: bool = False) -> None:
        """Only the first `traced` inputs hold samples, if it is given.

        With `lines_up` the finite inputs must stay in step to their end. Else it ends with the
        shortest.
        """
        super().__init__(*inputs)
        self.endless = all(node.endless for node in inputs)
        self.finite = [number for number, node in enumerate(inputs) if not node.endless]
        self._traced = traced
        self._lines_up = lines_up
        # Under `on_error`, each of these would lose or replace rows of its batches on its own.
        self._batched = [
            number
            for number in self.finite
            if self.random_access and any(node.batched for node in Graph(inputs[number]).nodes)
        ]

    def checks(self, epoch: EpochContext) -> bool:
        return self._lines_up and not epoch.settings.as_written

    def keeps_pairs(self, epoch: EpochContext) -> bool:
        """Whether its inputs must give it their bad samples, and not close the gaps."""
        return self.checks(epoch) and epoch.settings.on_error != "raise"

    def size(self, epoch: EpochContext) -> int | None:
        """Also refuses inputs of unequal lengths, which may depend on the epoch and the rank."""
        lengths = [size for size in map(epoch.size, self.inputs) if size not in (None, ENDLESS)]
        if len(set(lengths)) > 1 and self.checks(epoch):
            listed = " and ".join(map(str, lengths))
            raise ArgumentError(f"zip: the inputs' lengths differ: {listed}. {_EQUAL_LENGTHS}")
        return super().size(epoch)

    def size_given(self, epoch: EpochContext, sizes: list[int]) -> int:
        return min(sizes)

    def read(self, context: TaskContext, index: Indices, pass_key: int) -> Rows:
        if len(self._batched) > 1 and self.keeps_pairs(context.epoch):
            return join([self._read_batches(context, one, pass_key) for one in index[:, None]])
        parts = [node.read(context, index, pass_key) for node in self.inputs]
        return self._tuples(parts, position_keys(index, pass_key))

    def read_ahead(self, context: TaskContext, index: Indices, pass_key: int) -> None:
        for node in () if self._batched else self.inputs:
            node.read_ahead(context, index, pass_key)

    def _read_batches(self, context: TaskContext, index: Indices, pass_key: int) -> Rows:
        parts, lost = list[Rows](), list[Failure]()
        for number, node in enumerate(self.inputs):
            earlier = len(context.tolerated)
            parts.append(node.read(context, index, pass_key))
            lost += context.tolerated[earlier:] if number in self._batched else ()
        zipped = self._tuples(parts, position_keys(index, pass_key))
        # Branches of one pipe that have lost the same rows still line up.
        if lost and len({(*codes_in(parts[n].origins[0]),) for n in self._batched}) > 1:
            return zipped.with_values([lost[0].ending_stream(_SHIFTS_PAIRS)])
        return zipped

    def _tuples(self, parts: list[Rows], keys: Keys) -> Rows:
        origins = _side_by_side([part.origins for part in parts[: self._traced]])
        zipped = Rows(keys, origins)
        if all(part.columns is not None for part in parts):
            return zipped.with_columns(tuple(part.columns for part in parts))
        values: list[Any] = list(zip(*(part.values for part in parts), strict=True))
        for part in reversed(parts):
            for row, failure in part.failures().items():
                values[row] = failure
        return zipped.with_values(values)

    def stream(self, state: SequenceState) -> Stream:
        epoch, left_out = state.readers.epoch, state.readers.left_out
        readers = [state.input(number) for number in range(len(self.inputs))]
        asked = list(map(state.asking, readers))
        may_fail, watched = self.keeps_pairs(epoch), list[_Watched]()
        for number in self.finite if may_fail and len(self.finite) > 1 else ():
            watched.append(_Watched(asked[number], left_out))
            asked[number] = watched[-1]
        while True:
            members = []
            for asking in asked:
                if (found := (yield asking)) is None:
                    break
                members.append(found)
            if len(members) < len(readers):
                break
            if watched:
                _require_same_gaps(watched)
            if state.in_bulk:
                if count := _good_tuples(members):
                    yield self._planned(state, readers, [run.cut(0, count) for run in members])
                    continue
                members = [reader.poll() for reader in readers]
            bad = may_fail and next((each for each in members if type(each.value) is Failure), None)
            if not bad:
                yield state.assembled(members)
            elif state.readers.passes_failures:
                yield state.assembled(members)._replace(value=bad.value)
            else:
                left_out.add(error_policy.admitted(epoch, self, bad.value, (bad.key,)))
        ended = len(members)
        for reader in readers[:ended] if state.in_bulk else ():
            reader.advance(1)
        for number in self.finite if self.checks(epoch) else ():
            if number < ended or (number > ended and (yield asked[number])):
                _require_same_gaps(watched)
                raise DataError(
                    f"zip: input {ended + 1} ended after {state.count} tuples, but input "
                    f"{number + 1} has more. {_EQUAL_LENGTHS} That also marks an iterable that "
                    "never ends."
                )

    def _planned(self, state: SequenceState, readers: list[Reader], runs: list[Run]) -> Planned:
        """The tuples of these equally long runs."""
        width, count = len(runs), len(runs[0])
        tuples = self._tuples([run.rows for run in runs], state.next_keys(count))
        members = Addresses.joined([run.addresses for run in runs])
        members = members.select(round_by_round(width, count))
        starts, details = np.arange(count) * width, np.zeros(count, np.int64)

        def settle(before: int, after: int) -> None:
            for reader in readers:
                reader.advance(after - before)

        return Planned(
            state.assembled_run(tuples, members, starts, starts + width, details), settle
        )

    def assemble(self, members: Sequence[Item], detail: int) -> tuple[Any, OriginCode]:
        origin = _zipped([member.origin for member in members[: self._traced]])
        return tuple([member.value for member in members]), origin


def _good_tuples(runs: list[Run]) -> int:
    """How many tuples the runs make before one of them ends or has a bad sample."""
    count = min(map(len, runs))
    return min([count, *(row for run in runs for row in run.rows.cut(0, count).failures())])


class _Watched:
    """An input, and the bad samples that have no place in it, such as the rest of a file."""

    def __init__(self, asked: Input, left_out: LeftOut) -> None:
        self.gaps: list[Failure] = []
        self._asked = asked
        self._left_out = left_out

    def poll(self) -> Any:
        # `LeftOut.diverted` would cost more than the rest of a tuple.
        left_out, self._outer = self._left_out, self._left_out.add
        left_out.add = self._note
        try:
            return self._asked.poll()
        finally:
            left_out.add = self._outer

    def _note(self, failure: Failure) -> None:
        self.gaps.append(failure)
        self._outer(failure)


def _require_same_gaps(inputs: list[_Watched]) -> None:
    """Only what every input has left out before this tuple shifts none against another."""
    if gaps := [failure for each in inputs for failure in each.gaps]:
        found = [{failure.identity for failure in each.gaps} for each in inputs]
        for failure in gaps:
            if any(failure.identity not in own for own in found):
                raise BadSampleError(failure.ending_stream(_SHIFTS_PAIRS))
        for each in inputs:
            each.gaps.clear()


def _side_by_side(columns: list[Origins]) -> Origins:
    if len(columns) == 1:
        return columns[0]
    forms = {(column.dtype.hasobject, column.ndim) for column in columns}
    if forms == {(False, 1)}:
        return np.array(columns).T  # far quicker than `column_stack`
    if any(has_objects for has_objects, _ in forms):
        rows = zip(*(column.tolist() for column in columns), strict=True)
        return as_origins([_zipped(list(row)) for row in rows])
    return np.column_stack(columns)


def _zipped(origins: list[OriginCode]) -> OriginCode:
    """If the first is a batch, its rows are joined with those of batches that are as long."""
    if not isinstance(first := origins[0], BatchOrigin):
        return origins
    rows = len(first.members)
    columns = [
        origin.members
        if isinstance(origin, BatchOrigin) and len(origin.members) == rows
        else as_origins([origin]).repeat(rows)
        for origin in origins
    ]
    return BatchOrigin(_side_by_side(columns), first.padding)
