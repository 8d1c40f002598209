"""Reading a few elements of operations, to see whether they give the same each time and everywhere.

A fork reads them, so that the trainer's objects open no handles and keep their state, and so that
a source which crashes or blocks does no harm.
"""

import contextlib
import json
import os
import sys
import time
import warnings
import weakref
from collections.abc import Generator, Iterator, Mapping
from itertools import islice
from typing import Any, BinaryIO, NamedTuple

from feedline.fingerprint.digests import digest, leaf
from feedline.fingerprint.of_pipes import PortableDescriber
from feedline.graph.contexts import EpochContext, Runtime, Settings, TaskContext
from feedline.graph.graph import Graph
from feedline.graph.node import Node
from feedline.graph.user_context import producing
from feedline.launchers import TASKS
from feedline.ops.iterables import IterableSource
from feedline.protocol import system
from feedline.stream.epoch import element, elements
from feedline.workers.job import TaskResources
from feedline.workers.processes import ForkedChild

RANK_VARIABLES = ("RANK", "LOCAL_RANK", *(tasks.number for tasks in TASKS))
_ELEMENTS = 8
# Of slow elements, only those are read that come this soon after the first.
_SECONDS_AFTER_FIRST = 0.2
_POLL_SECONDS = 0.001
_EFFECTS = frozenset({"socket.connect", "subprocess.Popen", "os.system", "os.remove", "os.rename"})


class Reading(NamedTuple):
    """What an operation gave first. Without `digests`, that is unknown or varies."""

    digests: list[str]
    varies: bool = False
    # Whether it gave other elements when the environment named another rank.
    follows_rank: bool = False


def differ(first: list[str], second: list[str]) -> bool:
    return any(ours != theirs for ours, theirs in zip(first, second, strict=False))


class Readings:
    """A fork that reads operations, given by their numbers. On one rank, `other_rank` is None."""

    def __init__(self, nodes: Mapping[int, Node], other_rank: int | None) -> None:
        self._numbers = list(nodes)
        self._file = open(system.anonymous_file("feedline-readings"), "r+b", 0)  # noqa: SIM115
        with warnings.catch_warnings(action="ignore"):  # of a fork beside threads
            self._child = ForkedChild("reader", _write, self._file.fileno(), nodes, other_rank)
        self.close = weakref.finalize(self, _close, self._child, self._file, os.getpid())

    def result(self, deadline: float) -> dict[int, Reading] | None:
        """Each operation's reading, or None if the fork hasn't finished by the deadline."""
        while self._child.is_running:
            if time.monotonic() >= deadline:
                return None
            time.sleep(_POLL_SECONDS)
        self._file.seek(0)
        found = {
            number: Reading(*rest) for number, *rest in map(json.loads, self._file.readlines())
        }
        return {number: found.get(number, Reading([])) for number in self._numbers}


def _close(child: ForkedChild, file: BinaryIO, owner: int) -> None:
    if os.getpid() == owner:
        child.stop()
        file.close()


def _write(descriptor: int, nodes: Mapping[int, Node], other_rank: int | None) -> None:
    # The real reading shows what there is to print, and raises what there is to raise.
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    for stream in (1, 2):
        os.dup2(sys.stdout.fileno(), stream)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # its pool of threads stayed in the parent
    if other_rank is None:
        sys.dont_write_bytecode = True
        sys.addaudithook(_stop_before_effects)
    for number, node in nodes.items():
        with contextlib.suppress(Exception, SystemExit):
            os.write(descriptor, f"{json.dumps([number, *_reading(node, other_rank)])}\n".encode())


def _stop_before_effects(event: str, arguments: tuple[Any, ...]) -> None:
    """One rank loses nothing until a resume, which isn't worth repeating a download or a write."""
    if event in _EFFECTS or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        raise SystemExit


def _reading(node: Node, other_rank: int | None) -> Reading:
    describer = PortableDescriber(graph := Graph(node))
    for each in graph.nodes:
        describer.operation(each)
    if describer.gaps:  # what the fork took from a queue or an open file, the trainer would lack
        return Reading([])
    if differ(first := _digests(graph), _digests(graph)):
        return Reading([], varies=True)
    if other_rank is None or not describer.reads_environment(RANK_VARIABLES):
        return Reading(first)
    own = {name: os.environ[name] for name in RANK_VARIABLES if name in os.environ}
    os.environ.update(dict.fromkeys(own, str(other_rank)))
    try:
        return Reading(first, follows_rank=differ(first, _digests(graph)))
    except Exception:
        return Reading(first)
    finally:
        os.environ.update(own)


def _digests(graph: Graph) -> list[str]:
    digests, stop = [], None
    with contextlib.closing(_elements(graph)) as first:
        for each in islice(first, _ELEMENTS):
            digests.append(digest(leaf(PortableDescriber(graph).describe(each))))
            stop = stop or time.monotonic() + _SECONDS_AFTER_FIRST
            if time.monotonic() > stop:
                return digests
    return [*digests, "no more"]


def _elements(graph: Graph) -> Generator[Any, None, None]:
    node, epoch = graph.output, EpochContext(graph, Settings(), 0)
    if isinstance(node, IterableSource):
        # Not through a plan, whose first task would ask for hundreds.
        context = TaskContext(epoch, Runtime(graph), TaskResources())
        context.runtime.rngs.seed(0)
        with producing(context), _writes_undone(context.runtime, node):
            yield from node.expand(None)
    elif node.random_access and not node.endless:
        last = epoch.length(node) - 1
        spread = (last * number // (_ELEMENTS - 1) for number in reversed(range(_ELEMENTS)))
        yield from (element(node, index) for index in dict.fromkeys(spread))
    else:
        yield from elements(node)


@contextlib.contextmanager
def _writes_undone(runtime: Runtime, node: Node) -> Iterator[None]:
    """Undoes writes in place as a real reading does, so an iterable may shuffle its own list."""
    runtime.guards.back_up()
    guard = runtime.guards.of(node)
    try:
        yield
    finally:
        if guard and guard.readings:
            guard.readings.after_part()
            guard.readings.restore()
