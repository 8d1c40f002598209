"""`Pipe.count`: one pass over a pipe's tallies, on a service of its own."""

import contextlib
import sys

from feedline.errors import ArgumentError
from feedline.graph.contexts import Runtime, Settings
from feedline.graph.failure import Failure
from feedline.graph.graph import Graph
from feedline.graph.node import ENDLESS, Node
from feedline.ops import tallies
from feedline.ops.batch import Batch
from feedline.ops.sharding import fixed_shards
from feedline.plan.plan import Plan
from feedline.plan.step_ranges import EpochPosition
from feedline.service.launch import Placement, launch
from feedline.stream.epoch import open_epoch
from feedline.stream.lane import Executor
from feedline.stream.meter import Meter

# A step for each element would cost more than most pipes' own work.
_TALLIES_A_STEP = 1024


def require_end(plan: Plan) -> None:
    if plan.graph.output.endless or plan.steps(0) == ENDLESS:
        raise ArgumentError(
            "count: this pipe never ends. Count it before its endless repeat or mix, or end it "
            "with take(n)."
        )


def count(node: Node, size: tallies.Size | None) -> float:
    whole = Plan.of(Graph(node), Settings())
    require_end(whole)
    if size is None and (length := whole.steps(0)) is not None:
        return length
    node = tallies.ones(node) if size is None else tallies.sizes(node, size)
    # With shards a last `take` counts the elements of all, and before a `batch` those of each.
    is_batched = not fixed_shards(whole.graph)
    plan = Plan.of(Graph(Batch(node, _TALLIES_A_STEP, "keep") if is_batched else node), Settings())
    runtime, total = Runtime(plan.graph), 0
    with contextlib.ExitStack() as closing:
        closing.callback(runtime.stores.clear)
        closing.callback((executor := _started(plan, runtime)).close)
        closing.callback((epoch := open_epoch(plan, runtime, executor, 0, EpochPosition())).close)
        while step_and_position := epoch.next():
            if isinstance(value := step_and_position[0].value, Failure):
                raise value.error(plan.graph.codes)
            total += sum(value) if is_batched else value
    return total


def _started(plan: Plan, runtime: Runtime) -> Executor:
    def with_workers(start_method: str) -> Executor:
        placement = Placement.checked(None, None, start_method)
        return launch(plan, runtime, placement, Meter(), lambda: None, False)

    # A fresh process would import the calling module too, and so count again, without end.
    if not _is_within_import():
        with contextlib.suppress(ArgumentError):  # it can't be pickled
            return with_workers("spawn")
    return with_workers("fork")


def _is_within_import() -> bool:
    frame = sys._getframe()
    while frame.f_back:
        if (frame := frame.f_back).f_globals.get("__name__") == "importlib._bootstrap":
            return True
    return False
