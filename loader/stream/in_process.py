"""Reading a pipe without a loader: epoch 0 under seed 0, on one rank."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.graph.calls import redo_as_needed
from feedline.graph.contexts import Runtime, Settings, TaskContext, plain_epoch
from feedline.graph.failure import Failure
from feedline.graph.graph import Graph
from feedline.graph.node import Node
from feedline.plan.plan import Plan
from feedline.plan.step_ranges import EpochPosition
from feedline.stream.epoch import open_epoch
from feedline.stream.lane import Meter
from feedline.stream.local import LocalExecutor
from feedline.workers.job import TaskResources


def elements(node: Node) -> Iterator[Any]:
    plan = Plan.of(Graph(node), Settings())
    runtime = Runtime(plan.graph)
    runtime.open_stores()
    runtime.guards.back_up()
    executor = LocalExecutor(plan, runtime, Meter())
    with contextlib.closing(open_epoch(plan, runtime, executor, 0, EpochPosition())) as epoch:
        while step_and_position := epoch.next():
            yield _checked(step_and_position[0].value, plan.graph)


def element(node: Node, index: int) -> Any:
    epoch = plain_epoch(node)
    context = TaskContext(epoch, Runtime(epoch.graph), TaskResources())
    with context.runtime.rngs.preserved():
        rows = redo_as_needed(lambda: node.read(context, np.array([index]), 0))
    return _checked(rows.values[0], epoch.graph)


def _checked(value: Any, graph: Graph) -> Any:
    if isinstance(value, Failure):
        raise value.error(graph.codes)
    return value
