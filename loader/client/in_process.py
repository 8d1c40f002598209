"""Reading a pipe without a loader: epoch 0 under seed 0, on one rank."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.client.epoch import Epoch
from feedline.client.local import LocalExecutor
from feedline.client.meter import Meter
from feedline.pipes.calls import settled
from feedline.pipes.failure import Failure
from feedline.pipes.node import Node
from feedline.pipes.run import Settings
from feedline.plan.plan import Plan
from feedline.plan.spans import Place


def elements(node: Node) -> Iterator[Any]:
    plan = Plan(node, Settings())
    with contextlib.closing(Epoch(plan, LocalExecutor(plan, Meter()), 0, Place())) as epoch:
        while step_and_place := epoch.next():
            yield _checked(step_and_place[0].value)


def element(node: Node, index: int) -> Any:
    plan = Plan(node, Settings())
    with plan.graph.generators.preserved():
        return _checked(settled(lambda: node.read(plan.run(0), np.array([index]), 0)).values[0])


def _checked(value: Any) -> Any:
    if isinstance(value, Failure):
        raise value.error()
    return value
