"""Making a node's calls ahead, many at a time, in threads or on the event loop.

`call_each` then goes through the samples in order as ever, and is handed each call's outcome in
place of making it. Any call that wasn't made ahead, it makes itself. So order, failures and copies
are decided in one place, and falling back to serial calls only means making none ahead.
"""

import contextvars
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from feedline.errors import OutageError
from feedline.graph import strands
from feedline.graph.concurrency import MayOverlap, concurrency_of
from feedline.graph.contexts import Runtime, TaskContext
from feedline.graph.node import Node
from feedline.graph.user_context import producing
from feedline.protocol import slots
from feedline.protocol.errors import FeedlineWarning
from feedline.protocol.messages import NOWHERE, OVERLAPPED
from feedline.storage.threads import started
from feedline.workers.job import CALLS, KEY, SITE

# One draw may be a client's jitter before a retry. If the same calls draw again, the draw is real.
_TRIES_A_TASK = 2
# Each task that falls back has made its calls in vain first. That counts as this many rounds of
# calls that went well, and a node stays serial once it is more than one such task behind.
_ROUNDS_A_FALLBACK = 8


@dataclass(slots=True)
class _Call:
    key: int
    function: Callable[[Any], Any]
    argument: Any
    variables: contextvars.Context
    is_made: bool = False
    result: Any = None
    error: BaseException | None = None


class MadeAhead:
    """Stands for the function in the calls with these keys and arguments, which come in order."""

    def __init__(
        self, context: TaskContext, function: Callable[[Any], Any], calls: Sequence[tuple[int, Any]]
    ) -> None:
        # The slot's writer has no lock, so these calls don't get it.
        with producing(context), slots.writing_to(None):
            variables = contextvars.copy_context()
        variables.run(strands.current.set, None)
        self.calls = deque(_Call(key, function, argument, variables) for key, argument in calls)
        # False if the calls were made and their results can't be used.
        self.is_good = True

    def outcome(self, one_call: Callable[[Any], Any], argument: Any) -> Any:
        """It lets go of each result, since the guards count who holds on to one."""
        call = self.calls.popleft()
        if call.error is not None:
            raise call.error
        return call.result if call.is_made else one_call(argument)


def overlaps(runtime: Runtime, node: Node) -> bool:
    """Whether this process still makes the node's calls ahead."""
    if concurrency_of(node) == 1 or node in runtime.serial:
        return False
    if (guard := runtime.guards.of(node)) and guard.undoes_writes:
        _keep_serial(runtime, node, "changes its own data in place", "Change a copy.")
    return node not in runtime.serial


def overlaps_in_task(context: TaskContext, node: Node) -> bool:
    tries = context.resources.spoilt_rounds.get(context.epoch.graph.numbers[node], 0)
    return tries < _TRIES_A_TASK and overlaps(context.runtime, node)


def make_ahead(context: TaskContext, node: Node, site: int, ahead: MadeAhead) -> None:
    """Make these calls, together with those that the task's other steps have for this node."""
    do = partial(_make_round, context, node, site | OVERLAPPED)
    strands.jointly(strands.Joint(context.epoch.graph.numbers[node], do, ahead))


def _make_round(context: TaskContext, node: Node, site: int, parts: list[MadeAhead]) -> None:
    """No other code of the user's runs meanwhile, so any draw is this node's."""
    assert isinstance(node, MayOverlap)
    runtime, resources = context.runtime, context.resources
    suspects = {key for at, key, *_ in resources.fatal if at == site}
    calls = _unsuspected(
        [call for part in parts for call in part.calls], suspects, node.concurrency
    )
    if len(calls) < 2:
        return
    number, began = context.epoch.graph.numbers[node], time.perf_counter()
    runtime.rngs.rest()
    (made := _Round(context, site, calls)).run(node.concurrency, node.is_async)
    resources.charge(number, began)
    has_drawn = runtime.rngs.were_used()
    is_good = not runtime.rngs.notice_imports() and not has_drawn
    guard = runtime.guards.of(node)
    if has_drawn:
        resources.spoilt_rounds[number] = tries = resources.spoilt_rounds.get(number, 0) + 1
        runtime.good_rounds[node] -= _ROUNDS_A_FALLBACK * (tries == _TRIES_A_TASK)
        if runtime.good_rounds[node] < -_ROUNDS_A_FALLBACK:
            remedy = "Draw in a later map, or from the generator that random_map gives."
            _keep_serial(runtime, node, "draws from a generator that all calls share", remedy)
    elif guard and any(guard.shows_one_buffer(a.result, b.result) for a, b in made.pairs):
        is_good = False
        _keep_serial(runtime, node, "returns the same object each time", "Return a new one.")
    else:
        runtime.good_rounds[node] += 1
    for part in parts:
        part.is_good = is_good


def _keep_serial(runtime: Runtime, node: Node, fault: str, remedy: str) -> None:
    runtime.serial.add(node)
    text = f"{node.label} {fault}, so its calls are made one at a time. {remedy}"
    warnings.warn(text, FeedlineWarning, stacklevel=1)


def _unsuspected(calls: list[_Call], suspects: set[int], concurrency: int) -> list[_Call]:
    """A suspect was the oldest call in flight when a worker died.

    It and those that were in flight with it are then made one by one, which shows the culprit.
    """
    if not suspects:
        return calls
    others, held = [], 0
    for call in calls:
        held = concurrency if call.key in suspects else held - 1
        if held <= 0:
            others.append(call)
    return others


class _Round:
    """Calls that start in order. The call marker shows the oldest that hasn't ended."""

    def __init__(self, context: TaskContext, site: int, calls: list[_Call]) -> None:
        self._calls, self._unstarted = calls, iter(calls)
        # Calls whose results would show a buffer: one for all threads, or one for each.
        self.pairs = [calls[:2], calls[:2]]
        self._marker, self._site = context.resources.call_marker, site
        self._lock, self._oldest, self._is_over = threading.Lock(), 0, False
        self._outages_left = context.most_outages

    def run(self, concurrency: int, is_async: bool) -> None:
        count = min(concurrency, len(self._calls))
        self._marker[CALLS] += 1
        self._marker[KEY], self._marker[SITE] = self._calls[0].key, self._site
        try:
            if is_async:
                from feedline.graph import event_loop  # asyncio takes long to import

                event_loop.run_copies(self._await_calls, count)
            else:
                for thread in [started(self._make_calls) for _ in range(count)]:
                    thread.result()
        finally:
            with self._lock:
                self._is_over, self._marker[SITE] = True, NOWHERE

    def _next(self) -> _Call | None:
        return None if self._is_over or self._outages_left < 0 else next(self._unstarted, None)

    def _make_calls(self) -> None:
        previous = None
        while call := self._next():
            try:
                call.result = call.variables.copy().run(call.function, call.argument)
                if previous:
                    self.pairs[1] = [previous, call]
                previous = call
            except BaseException as error:
                call.error = error
            self._note_end(call)

    async def _await_calls(self) -> None:
        from feedline.graph.event_loop import as_failure

        variables = None
        while call := self._next():
            if call.variables is not variables:
                for variable, value in (variables := call.variables).items():
                    variable.set(value)
            try:
                call.result = await call.function(call.argument)
            except BaseException as error:
                call.error = as_failure(error)
            self._note_end(call)

    def _note_end(self, call: _Call) -> None:
        with self._lock:
            call.is_made, call.argument = True, None
            self._outages_left -= isinstance(call.error, OutageError)
            calls, oldest = self._calls, self._oldest
            while oldest < len(calls) - 1 and calls[oldest].is_made:
                oldest += 1
            if oldest > self._oldest and not self._is_over:
                self._oldest, self._marker[KEY] = oldest, calls[oldest].key
                self._marker[CALLS] += 1
