"""Making the outputs of an expansion, such as `flat_map`, a part at a time."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, repeat
from typing import Any, NamedTuple

import numpy as np

from feedline.columns.kinds import Table
from feedline.columns.values import safe_copy, weigh
from feedline.graph import calls
from feedline.graph.contexts import TaskContext
from feedline.graph.failure import BadRow, Failure, OutputError
from feedline.graph.node import ENDLESS, UNKNOWN, Expansion
from feedline.graph.origins import BatchOrigin, Origins
from feedline.graph.random_keys import Indices, derive, derive_each
from feedline.graph.rows import Rows, join
from feedline.plan.batch_retry import Sifted, of_whole_batch
from feedline.workers.job import KEY

_PART_SECONDS = 0.02
# A long element's parts begin small, so that a reader who wants few outputs gets them at once.
_FIRST_PART = 256
# A list is weighed by a few of its items, which saves time only if it has more.
_SHORTEST_LIST, _LARGEST_LIST_BYTES = 8, 256 << 10


class PartLimit:
    """The most outputs and bytes in one part. Its time runs from when this is made."""

    def __init__(self, most_outputs: int, most_bytes: int) -> None:
        self._most_outputs = most_outputs
        self._most_bytes = most_bytes
        self._deadline = time.perf_counter() + _PART_SECONDS

    def is_reached(self, outputs: int, size: int) -> bool:
        return (
            outputs >= self._most_outputs
            or size > self._most_bytes
            or time.perf_counter() > self._deadline
        )

    def fullness(self, outputs: int, size: int) -> float:
        """How near it is to the nearest limit, from 0 to 1."""
        of_time = 1 - (self._deadline - time.perf_counter()) / _PART_SECONDS
        return min(max(outputs / self._most_outputs, size / max(self._most_bytes, 1), of_time), 1)


class Inputs(NamedTuple):
    """The elements to expand, and what `Expansion.traced` says of them."""

    rows: Rows
    traced: Origins

    def without_value(self, row: int) -> "Inputs":
        """All that is needed of one element once its generator is open."""
        return Inputs(self.rows.select([row]).with_values([None]), self.traced[[row]])


@dataclass(eq=False)
class OpenGenerator:
    """The outputs of one element, of which so many have been `made`."""

    outputs: Iterator[Any] | None = None
    made: int = 0
    restore_rngs: Callable[[], None] | None = None
    is_mended: bool = False
    # With it, later parts don't make the element again.
    input: Inputs | None = None


class Mending(NamedTuple):
    """What follows the outputs that were `made` of a batch before the expansion failed on it."""

    made: int
    failures: list[Failure]
    # The batch without its bad samples, if one is left, and how many of its outputs are made.
    rest: list[Any]
    made_of_rest: int

    def outputs(self, node: Expansion, batch: Any) -> Iterator[Any]:
        if self.made:
            yield from islice(node.expand(batch), self.made)
        yield from (replace(failure, is_one_element=False) for failure in self.failures)
        for good in self.rest:
            yield from islice(node.expand(good), self.made_of_rest, None)


class BatchFailed(Exception):
    """The part must be made again, with a `Mending` for the batch at this position."""

    def __init__(self, position: int, made: int, failure: Failure) -> None:
        self.position, self._made, self._failure = position, made, failure

    def mending(self, sifted: Sifted | None, listed: list[Failure]) -> Mending:
        """`listed` are the samples that the functions before the expansion have failed on."""
        if sifted is None or (sifted.good and sifted.good.failures()):
            return Mending(self._made, [self._failure], [], 0)
        known = {failure.identity for failure in listed}
        failures = [failure for failure in sifted.bad.values if failure.identity not in known]
        rest = sifted.good.values if sifted.good else []
        return Mending(self._made, failures, rest, max(self._made - sifted.outputs_of_bad, 0))


@dataclass(eq=False)
class PartBuilder:
    """The outputs of an expansion, up to a limit in count, bytes and time."""

    _context: TaskContext
    _node: Expansion
    _given: Inputs
    _wanted: dict[int, list[int]] | None
    _most_bytes: int
    _mendings: dict[int, Mending]

    def __post_init__(self) -> None:
        self._inputs, self._traced = self._given
        self._fatal = calls.fatal_calls(self._context, self._node)
        self._keys = derive_each(0, self._inputs.keys)
        guard = self._context.runtime.guards.of(self._node)
        self._readings = guard.readings if guard else None
        self._done: list[Rows] = []
        # The single outputs that follow those, each with its input's row, ordinal and number.
        self._values: list[Any] = []
        self._labels: list[tuple[int, int, int]] = []
        self._singles = self._bytes = 0
        self._ends_stream = False
        self._limit = PartLimit(self._node.part_size, self._most_bytes)

    @property
    def fullness(self) -> float:
        return self._limit.fullness(self._singles, self._bytes)

    def rows(self) -> Rows:
        if self._values or not self._done:
            self._close_singles()
        return join(self._done)

    def _close_singles(self) -> None:
        rows, ordinals, numbers = np.array(self._labels, np.int64).reshape(-1, 3).T
        self._done.append(self._labelled(rows, ordinals, numbers).with_values(self._values))
        self._values, self._labels = [], []

    def _labelled(self, rows: Indices, ordinals: Indices, numbers: Indices) -> Rows:
        """Outputs of these inputs, or all of one input, still without their values."""
        inputs = self._inputs
        assert inputs.positions is not None
        positions = np.empty((len(ordinals), 2), np.int64)
        positions[:, 0], positions[:, 1] = inputs.positions[:, 0].take(rows), ordinals
        keys = derive_each(0, self._keys.take(rows) + ordinals.view(np.uint64))
        return Rows(keys, self._origins(rows, numbers), positions=positions)

    def _add_table(
        self, row: int, first: int, table: Table, numbers: Indices, skip: int, only: set[int] | None
    ) -> None:
        """Its rows have the ordinals from `first` on. Those before `skip` are left out."""
        ordinals = np.arange(first, first + table.length)
        if only is not None or skip > first:
            chosen = np.flatnonzero(ordinals >= skip)
            if only is not None:
                chosen = chosen[np.isin(ordinals[chosen], list(only))]
            table, ordinals, numbers = table.select(chosen), ordinals[chosen], numbers[chosen]
        if table.length:
            if self._values:
                self._close_singles()
            rows = self._labelled(np.array([row]), ordinals, numbers)
            self._done.append(rows.with_columns(table.columns))
            self._bytes += weigh(table.columns)

    def _add_list(self, row: int, outputs: list[Any], most: int) -> bool:
        """All outputs of one element at once, if they are small and the part has room for them."""
        count = len(outputs)
        if not _SHORTEST_LIST <= count <= most or (size := weigh(outputs)) > _LARGEST_LIST_BYTES:
            return False
        self._values += outputs
        self._labels += zip(repeat(row), range(count), range(count))
        self._singles += count
        self._bytes += size
        return True

    def _origins(self, rows: Indices, numbers: Indices) -> Origins:
        return self._node.origins_of(self._context.epoch.graph.codes, self._traced, rows, numbers)

    def _failure(self, error: BaseException, row: int, number: int, rows: int = 0) -> Failure:
        """It stands for so many `rows`, if that is known."""
        (origin,) = self._origins(np.array([row]), np.array([number])).tolist()
        failure = calls.failure(self._context, error, self._node, origin)
        return failure if rows == 1 else replace(failure, is_one_element=False)

    def _is_batch(self, row: int) -> bool:
        origin = self._inputs.origins[row]
        if not isinstance(origin, BatchOrigin) or len(origin.members) - origin.padding < 2:
            return False
        # A reader's batch is of files, and it sees to their damage itself.
        return not self._node.gives_origins and not self._context.epoch.settings.as_written

    def fill(
        self, stop: int, skip: int, first: OpenGenerator, seed_each: bool
    ) -> tuple[int, OpenGenerator | None]:
        """Returns the position at which it stopped, and what is unfinished there."""
        rngs, key = self._context.runtime.rngs, self._context.epoch.key(self._node)
        assert self._inputs.positions is not None
        for row, position in enumerate(self._inputs.positions[:, 0].tolist()):
            if row and (self._ends_stream or self._limit.is_reached(self._singles, self._bytes)):
                return position, None
            element = OpenGenerator() if row else first
            if seed_each and element.restore_rngs:
                element.restore_rngs()
            elif seed_each:
                rngs.seed(derive(key, int(self._inputs.keys[row])))
            if not self._expand(row, position, 0 if row else skip, element):
                if seed_each:
                    element.restore_rngs = rngs.snapshot()
                element.input = element.input or self._given.without_value(row)
                return position, element
        return stop, None

    def _expand(self, row: int, position: int, skip: int, element: OpenGenerator) -> bool:
        """Add outputs of one element. True if those were its last."""
        node, value = self._node, self._inputs.values[row]
        key, readings = self._keys.item(row), self._readings
        if readings:
            readings.before_part(element)
        only = set(self._wanted[position]) if self._wanted else None
        earlier, is_full = self._singles, self._limit.is_reached
        room = node.part_size - earlier
        most = min(room, max(skip, _FIRST_PART)) if node.user_code else room
        last = max(only) if only else ENDLESS
        copies = node.user_code and node.may_reuse_outputs
        is_numbered = node.numbers_outputs
        # Each output is a call of its own, so a crash cuts the element short at a fixed place.
        call_marker, fatal = self._context.resources.call_marker, self._fatal
        call_marker[KEY] = key ^ element.made
        is_done = True
        try:
            if key ^ element.made in fatal:
                raise calls.CrashError(*fatal[key ^ element.made])
            if type(value) is Failure:
                value = replace(value, is_one_element=False)
                alone: Any = (value, UNKNOWN) if is_numbered else value
                element.outputs = element.outputs or iter([alone])
            elif element.outputs is None and (mending := self._mendings.get(position)):
                element.outputs, element.is_mended = mending.outputs(node, value), True
            elif element.outputs is None:
                outputs = node.expand(value)
                may_add_all = not (skip or only or is_numbered or fatal or node.user_code)
                if may_add_all and type(outputs) is list and self._add_list(row, outputs, most):
                    outputs = ()
                element.outputs = iter(outputs)
            for output in element.outputs:
                number: Any = (ordinal := element.made)
                if is_numbered:
                    output, number = output
                if is_numbered and type(output) is Table:
                    element.made += output.length
                    self._add_table(row, ordinal, output, number, skip, only)
                else:
                    element.made += 1
                    if ordinal >= skip and (only is None or ordinal in only):
                        if is_numbered and type(output) is BadRow:
                            output = self._failure(output.error, row, number, output.rows)
                        self._values.append(safe_copy(output) if copies else output)
                        self._labels.append((row, ordinal, number))
                        self._singles += 1
                        self._bytes += weigh(output)
                if element.made > last:
                    break
                if element.made > skip and (
                    self._singles - earlier >= most or is_full(earlier, self._bytes)
                ):
                    is_done = False
                    break
                call_marker[KEY] = call = key ^ element.made
                if call in fatal:
                    raise calls.CrashError(*fatal[call])
        except calls.USER_ERRORS as error:
            cause: BaseException = error
            number = UNKNOWN if is_numbered else element.made
            if isinstance(error, OutputError) and error.__cause__:
                cause, number = error.__cause__, error.number
            failure = self._failure(cause, row, number)
            if self._is_batch(row):
                failure = of_whole_batch(self._context, failure, node)
                is_final = element.is_mended or isinstance(error, calls.CrashError)
                if node.user_code and not is_final:
                    raise BatchFailed(position, element.made, failure) from None
            # At or after `skip`, even if a retry fails sooner than the first try did.
            ordinal = max(element.made, skip)
            self._values.append(failure)
            self._labels.append((row, ordinal, number if is_numbered else ordinal))
            self._singles += 1
            self._ends_stream = self._context.on_error == "raise"
        if readings:
            readings.after_part()
        return is_done
