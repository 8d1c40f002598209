"""The one place where operations call functions on samples.

It seeds the global generators, marks each call so that the sample is known if the process dies,
and turns exceptions into failures. It also times each operation, and weighs its results.
"""

import contextlib
import math
import signal
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, repeat
from types import CoroutineType
from typing import Any, TypeVar

from feedline.columns.deferred import running
from feedline.columns.values import weigh
from feedline.errors import BatchError, OutageError
from feedline.graph import concurrent_calls, strands
from feedline.graph.concurrency import MayOverlap
from feedline.graph.contexts import TaskContext, TooLarge
from feedline.graph.failure import Failure
from feedline.graph.node import Node
from feedline.graph.origins import BatchOrigin, OriginCode
from feedline.graph.random_keys import Keys, derive
from feedline.graph.rows import Rows
from feedline.graph.user_context import producing
from feedline.protocol import slots
from feedline.protocol.messages import NOWHERE, OVERLAPPED, Task
from feedline.workers.job import CALLS, KEY, SITE
from feedline.workers.variables import UnsentError

T = TypeVar("T")

# A call of `sys.exit` on a sample is that sample's failure too.
USER_ERRORS = (Exception, SystemExit)
# Measuring a result's size costs more than a cheap function does, so only one result in this many
# is measured.
WEIGHED_EVERY = 16
_NEVER_AWAITED = (
    "it returned a coroutine, which nothing would await. Make it an async def that awaits that, "
    "for map, filter, map_each, random_map or a source's __getitem__."
)


class RedoTask(Exception):
    """The user's code drew from an unseeded generator, or wrote to memory that it keeps.

    That has been noted, and the next attempt seeds the generators or copies the results.
    """


class CrashError(Exception):
    """Raised in place of a call that is known to kill the process that makes it."""

    def __init__(self, reason: str, stack: str) -> None:
        self.reason = reason
        self.stack = stack


def call_each(
    context: TaskContext,
    node: Node,
    function: Callable[[Any], Any],
    rows: Rows,
    arguments: Iterable[Any] | None = None,
) -> list[Any]:
    """`function` of each argument (by default each value). Failures pass through."""
    if context.last_failure:
        return [context.last_failure] * len(rows)
    fatal = fatal_calls(context, node)
    call_marker = context.resources.call_marker
    is_watched = bool(fatal or context.epoch.settings.timeout)
    guard = context.runtime.guards.of(node)
    if isinstance(node, MayOverlap) and (node.concurrency > 1 or node.is_async):
        arguments = list(rows.values if arguments is None else arguments)
        pairs = zip(rows.keys.tolist(), arguments, strict=True)
        wanted = [pair for pair in pairs if type(pair[1]) is not Failure and pair[0] not in fatal]
        function = _overlapped(context, node, function, wanted)

    def loop(seed_each: bool) -> list[Any]:
        results: list[Any] = []
        count = len(rows)
        calls = guard.begin(function, count, context.epoch.number) if guard else repeat(function)
        if guard and guard.wants_other_draws:
            context.runtime.rngs.seed(derive(context.epoch.key(node), guard.attempts))
            seed_each = False
        keys, values = rows.keys.tolist(), rows.values if arguments is None else arguments
        until_weighing = 1 if context.byte_limit < math.inf else -1
        outages_left = context.most_outages
        for key, argument, call in zip(keys, values, islice(calls, count), strict=True):
            if type(argument) is Failure:
                results.append(argument)
                continue
            if seed_each:
                context.runtime.rngs.seed(derive(context.epoch.key(node), key))
            call_marker[KEY] = key
            try:
                if is_watched:
                    call_marker[CALLS] += 1
                    if key in fatal:
                        raise CrashError(*fatal[key])
                results.append(call(argument))
            except USER_ERRORS as error:
                results.append(failure(context, error, node, rows.origins[len(results)]))
                outages_left -= isinstance(error, OutageError | CrashError)
                if outages_left < 0:
                    if context.on_error == "raise" and isinstance(error, CrashError):
                        context.last_failure = results[-1]
                    return results + results[-1:] * (count - len(results))
            if not (until_weighing := until_weighing - 1):
                until_weighing = min(WEIGHED_EVERY, count - len(results) + 1)
                context.count_bytes(node, weigh(results[-1]) * until_weighing)
        if guard and not guard.end():
            raise RedoTask
        if results and type(results[0]) is CoroutineType:
            return _refuse_coroutines(context, node, rows, results)
        return results

    with slots.writing_to(context.writer_for(node)):
        return seeded(context, node, rows.keys, loop)


def _overlapped(
    context: TaskContext, node: Node, function: Callable[[Any], Any], calls: list[tuple[int, Any]]
) -> Callable[[Any], Any]:
    """What stands for the function in these calls, most of which have been made by then."""
    one_call = function
    if isinstance(node, MayOverlap) and node.is_async:
        from feedline.graph import event_loop  # asyncio takes long to import

        one_call = partial(event_loop.awaited, function)
    if not calls or not concurrent_calls.overlaps_in_task(context, node):
        return one_call
    ahead = concurrent_calls.MadeAhead(context, function, calls)
    concurrent_calls.make_ahead(context, node, _site(context, node, whole=False), ahead)
    # An earlier step's results may have shown meanwhile that the function writes to its data.
    if not ahead.is_good or not concurrent_calls.overlaps(context.runtime, node):
        raise RedoTask
    return partial(ahead.outcome, one_call)


def _refuse_coroutines(
    context: TaskContext, node: Node, rows: Rows, results: list[Any]
) -> list[Failure]:
    for result in results:
        if type(result) is CoroutineType:
            result.close()
    bad = Failure.at(context.epoch.graph.codes, rows.origins[0], node.label, _NEVER_AWAITED)
    return [replace(bad, can_skip=False)] * len(results)


def call_whole(
    context: TaskContext, node: Node, function: Callable[[], T | None], keys: Keys
) -> T | None:
    """One call that does the work for all of these elements. None means: use `call_each`."""
    context.resources.call_marker[KEY] = first = int(keys[0])
    if context.last_failure or first in fatal_calls(context, node, whole=True):
        return None
    guard = context.runtime.guards.of(node)
    if guard and guard.copies:
        return None

    def attempt(seed_each: bool) -> T | None:
        if seed_each:
            return None
        try:
            results = guard.call_whole(function, context.epoch.number) if guard else function()
        except TooLarge:
            raise
        except USER_ERRORS as error:  # the calls one by one will say which sample is to blame
            _raise_if_signalled(error)
            return None
        if guard and not guard.end():
            raise RedoTask
        return results

    with slots.writing_to(context.writer_for(node)):
        results = seeded(context, node, keys, attempt, whole=True)
    if context.byte_limit < math.inf:
        context.count_bytes(node, weigh(results))
    return results


def _code_of(handler: Any) -> Any:
    function = handler.func if isinstance(handler, partial) else handler
    method = type(function).__call__
    return getattr(function, "__code__", None) or getattr(method, "__code__", None)


def _raise_if_signalled(error: BaseException) -> None:
    """With no workers, a trainer's signal handler may exit in the middle of any sample."""
    if isinstance(error, SystemExit):
        handlers = [_code_of(signal.getsignal(number)) for number in signal.Signals]
        if any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise error


def failure(context: TaskContext, error: BaseException, node: Node, origin: OriginCode) -> Failure:
    _raise_if_signalled(error)
    if isinstance(error, UnsentError):
        raise error
    row = error.row if isinstance(error, BatchError) else None
    if row is not None and isinstance(origin, BatchOrigin) and row < len(origin.members):
        origin = origin.members[row]
    codes = context.epoch.graph.codes
    if isinstance(error, CrashError):
        bad = replace(Failure.at(codes, origin, node.label, error.reason), trace=error.stack)
    else:
        bad = Failure.of(error, codes, origin, node.label)
    bad = bad.naming(_files_read_for(context, origin))
    # An iterable can't go on after an error, so skipping it would drop all the rest.
    return bad if node.inputs or node.random_access else replace(bad, can_skip=False)


def _files_read_for(context: TaskContext, origin: OriginCode) -> list[str]:
    found = (
        path
        for origins, paths in context.files_read
        for own, path in zip(origins.tolist(), paths, strict=True)
        if path and own == origin
    )
    return list(dict.fromkeys(found))


def fatal_calls(
    context: TaskContext, node: Node, whole: bool = False
) -> dict[int, tuple[str, str]]:
    """The node's calls that are known to kill a worker: by element key, the reason and stack."""
    if not (fatal := context.resources.fatal):
        return {}
    return {key: (why, stack) for at, key, why, stack in fatal if at == _site(context, node, whole)}


def has_fatal_calls(task: Task) -> bool:
    """Whether any call is known to kill a worker, and isn't merely a suspect."""
    return any(not site & OVERLAPPED for site, *_ in task.fatal)


def _site(context: TaskContext, node: Node, whole: bool) -> int:
    return 1 + 2 * context.epoch.graph.numbers[node] + whole


def seeded(
    context: TaskContext, node: Node, keys: Keys, work: Callable[[bool], T], whole: bool = False
) -> T:
    """Do `work(seed_each)` so that its draws don't depend on how the epoch was cut into tasks."""
    if node.user_code and (strand := strands.current.get()):
        result: T = strand.ask(partial(seeded, context, node, keys, work, whole))
        return result
    call_marker = context.resources.call_marker
    call_marker[CALLS] += 1
    number = context.epoch.graph.numbers[node]
    outer = running.set((context.resources.seconds, number))
    call_marker[SITE], began = _site(context, node, whole), time.perf_counter()
    try:
        if not node.user_code or not len(keys):
            return work(False)
        with producing(context):
            return _with_generators(context, node, keys, work)
    finally:
        call_marker[SITE] = NOWHERE
        context.resources.charge(number, began)
        running.reset(outer)


@contextlib.contextmanager
def timed(context: TaskContext, node: Node) -> Iterator[None]:
    """Count the time as this node's. `seeded` does the same in line, which is quicker."""
    number = context.epoch.graph.numbers[node]
    outer, began = running.set((context.resources.seconds, number)), time.perf_counter()
    try:
        yield
    finally:
        context.resources.charge(number, began)
        running.reset(outer)


def _with_generators(context: TaskContext, node: Node, keys: Keys, work: Callable[[bool], T]) -> T:
    rngs = context.runtime.rngs
    if context.batch_key is not None:
        rngs.seed(derive(derive(context.epoch.key(node), context.batch_key), int(keys[0])))
        result = work(False)
    elif node in context.runtime.drawing:
        result = work(True)
    else:
        # Seeding for each element costs more than most functions do, and most never draw. So try
        # without it, and start over if a generator turns out to have been used.
        rngs.rest()
        result = work(False)
        if rngs.were_used():
            context.runtime.drawing.add(node)
            raise RedoTask
    if rngs.notice_imports():
        raise RedoTask
    return result


def redo_as_needed(work: Callable[[], T]) -> T:
    """Call `work` until it raises no `RedoTask`. It must read its inputs anew each time."""
    while True:
        try:
            return work()
        except RedoTask:
            continue
