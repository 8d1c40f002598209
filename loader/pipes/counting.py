"""`Pipe.count`: one pass over a pipe's tallies, on a service of its own.

The tallies come from a graph that gives a number in place of each element, without the work that
can't change it.
"""

import contextlib
import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from feedline import arguments
from feedline.errors import ArgumentError
from feedline.graph.calls import call_each
from feedline.graph.contexts import Runtime, Settings, TaskContext
from feedline.graph.failure import Failure
from feedline.graph.graph import Graph
from feedline.graph.node import ENDLESS, Node, OneToOne
from feedline.graph.random_keys import Indices, position_keys
from feedline.graph.rows import Rows
from feedline.graph.sequence import IndexOp
from feedline.ops.batch import Batch
from feedline.ops.sampling import Shuffle
from feedline.ops.sharding import fixed_shards
from feedline.ops.sizes import size_of
from feedline.plan.plan import Plan
from feedline.plan.step_ranges import EpochPosition
from feedline.progress import progress_bar
from feedline.service.launch import Placement, launch
from feedline.stream.epoch import open_epoch
from feedline.stream.lane import Executor, Meter

Size = Callable[[Any], float]
# A step for each element would cost more than most pipes' own work.
_TALLIES_A_STEP = 1024


class _One(OneToOne):
    """Gives 1 for each element. With random access it reads nothing."""

    name = "count"
    is_auxiliary = True
    can_move = False

    def __init__(self, source: Node, stands_for: Node | None = None) -> None:
        super().__init__(source)
        self._key_name = stands_for.key_name if stands_for else self.name

    @property
    def key_name(self) -> str:
        # Draws are keyed by a node's number among those of its name, which must not shift.
        return self._key_name

    def read(self, context: TaskContext, index: Indices, pass_key: int) -> Rows:
        return Rows(position_keys(index, pass_key), np.zeros_like(index), [1] * len(index))

    def apply(self, context: TaskContext, rows: Rows) -> Rows:
        if not rows.failures():
            return rows.with_values([1] * len(rows))
        return rows.with_values([value if type(value) is Failure else 1 for value in rows.values])


class Measure(OneToOne):
    """Gives `size(element)` for each element."""

    name = "count"
    is_auxiliary = True
    can_move = False

    def __init__(self, source: Node, size: Size) -> None:
        super().__init__(source)
        self._size = arguments.function("count: size", size)
        self.user_code = () if size is len else (size,)

    def apply(self, context: TaskContext, rows: Rows) -> Rows:
        return rows.with_values(call_each(context, self, partial(size_of, self._size), rows))


def ones(output: Node) -> Node:
    """A 1 for each element. Only operations on whose results the count depends are run."""
    graph = Graph(output)
    looked_at: set[Node] = set()
    for node in reversed(graph.nodes):
        # The number of such a node's outputs follows from those of its inputs.
        only_arranges = isinstance(node, OneToOne | IndexOp) and not getattr(node, "by_size", False)
        if node in looked_at or not only_arranges:
            looked_at.update((node, *node.inputs))
    made: dict[Node, Node] = {}

    def tally(node: Node) -> Node:
        return _One(node) if node in looked_at else made[node]

    for node in graph.nodes:
        if node in looked_at:
            continue
        if isinstance(node, OneToOne | Shuffle):
            made[node] = _One(tally(node.input), stands_for=node)
        else:
            made[node] = node.with_inputs(*map(tally, node.inputs))
    return _One(tally(output))


def require_end(plan: Plan) -> None:
    if plan.graph.output.endless or plan.steps(0) == ENDLESS:
        raise ArgumentError(
            "count: this pipe never ends. Count it before its endless repeat or mix, or end it "
            "with take(n)."
        )


def count(node: Node, size: Size | None) -> float:
    whole = Plan.of(Graph(node), Settings())
    require_end(whole)
    length = whole.steps(0)
    if size is None and length is not None:
        return length
    while size is not None and isinstance(node, Shuffle):  # a sum is the same in any order
        node = node.input
    node = ones(node) if size is None else Measure(node, size)
    # With shards a last `take` counts the elements of all, and before a `batch` those of each.
    is_batched = not fixed_shards(whole.graph)
    plan = Plan.of(Graph(Batch(node, _TALLIES_A_STEP, "keep") if is_batched else node), Settings())
    runtime, total, elements = Runtime(plan.graph), 0, 0
    with contextlib.ExitStack() as closing:
        closing.callback(runtime.stores.clear)
        closing.callback((executor := started(plan, runtime)).close)
        closing.callback((epoch := open_epoch(plan, runtime, executor, 0, EpochPosition())).close)
        show = closing.enter_context(progress_bar("Counting", length))
        while step_and_position := epoch.next():
            if isinstance(value := step_and_position[0].value, Failure):
                raise value.error(plan.graph.codes)
            total += sum(value) if is_batched else value
            elements += len(value) if is_batched else 1
            show(elements)
    return total


def started(plan: Plan, runtime: Runtime, workers: int | None = None) -> Executor:
    """A service for one pass, with forked workers where fresh ones can't have the pipe."""

    def with_workers(start_method: str) -> Executor:
        placement = Placement.checked(workers, None, start_method)
        return launch(plan, runtime, placement, Meter(), lambda: None, False)

    # Within an import, a fresh process would import that module too, and count again without end.
    stack = traceback.walk_stack(sys._getframe())
    if all(frame.f_globals.get("__name__") != "importlib._bootstrap" for frame, _ in stack):
        with contextlib.suppress(ArgumentError):  # it can't be pickled
            return with_workers("spawn")
    return with_workers("fork")
