"""What operations are given besides their inputs, by how long it lasts: a job, an epoch, a task."""

import contextlib
import copy
import math
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

from feedline.graph.call_guards import CallGuards
from feedline.graph.failure import Failure
from feedline.graph.global_rngs import GlobalRngs
from feedline.graph.graph import Graph
from feedline.graph.node import Node
from feedline.graph.random_keys import name_key
from feedline.graph.rows import Rows
from feedline.protocol.slots import SlotWriter, Store
from feedline.storage.options import DiskOptions
from feedline.workers.job import TaskResources

T = TypeVar("T")

OnError = Literal["raise", "skip", "replace"]
# How a step with too few samples is shared out. "spread" gives the ranks equally many. "fill" gives
# full batches to the first ranks and fills up the others', so that all filler comes last.
ShortStep = Literal["spread", "fill"]


class Remix(NamedTuple):
    """The named mix with the saved number `node` had other `weights` earlier in this epoch.

    `ends` has the number of elements that it gave before they were changed, under `ALL_SHARDS` or
    with fixed shards under each one's number.
    """

    node: int
    weights: list[list[Any]]
    ends: dict[str, int]


ALL_SHARDS = "all"


class Settings(NamedTuple):
    """A loader's arguments that decide its batches. Workers get them with each task."""

    seed: int = 0
    rank: int = 0
    world_size: int = 1
    on_error: OnError = "raise"
    max_errors: int | float | None = 0
    prefetch: int = 0
    short_step: ShortStep = "spread"
    timeout: float | None = None
    # Oldest first. They hold for one epoch, so the next has settings without them.
    remixes: tuple[Remix, ...] = ()
    # True while the epoch of a state from format 1 or 2 is finished: every rewrite is then off.
    as_written: bool = False
    # Only for `len`: a file's own count of its rows is a size. No stream relies on it, since
    # bad samples may be left out of it.
    counts_stored_rows: bool = False
    # False if the ranks never wait for each other, so that sharded ones may end apart.
    equal_steps: bool = True
    # True if a batch with no good sample is still a step on one rank with random access.
    keeps_steps: bool = False
    # Whether the optimizer runs. The trainer's plan replaces None by what its environment says.
    optimizes: bool | None = None


@dataclass(frozen=True)
class Shortcuts:
    """What the optimizer's rules have chosen for a plan (`plan/optimize.py`)."""

    # By the rule's name, the nodes at each place where it applies.
    applied: dict[str, list[Sequence[Node]]] = field(default_factory=dict)
    # What the map of a transform does in place of its `apply_plainly`.
    apply: "dict[Node, Callable[[TaskContext, Rows], Rows]]" = field(default_factory=dict)
    # The caches that give their data uncopied, with the function that each such array goes through.
    lend: dict[Node, Callable[[Any], Any]] = field(default_factory=dict)
    # The sources and caches that give their own memory, and the collates that copy what they pass.
    uncopied: set[Node] = field(default_factory=set)
    # The windows that come stacked where they can, and the collates that then have nothing to do.
    stacked: set[Node] = field(default_factory=set)
    # By the last filter of a stage, the source whose large samples stay in it (`plan/lending.py`).
    lenders: dict[Node, Node] = field(default_factory=dict)


class Runtime:
    """What a process keeps for a job from one task to the next. It never changes the stream."""

    def __init__(self, graph: Graph, disk: DiskOptions | None = None) -> None:
        self._graph = graph
        self.disk = disk or DiskOptions()
        self.began = time.time()
        self.stores: dict[Node, Store] = {}
        # The nodes that this process has seen drawing from the global generators.
        self.drawing: set[Node] = set()
        # Those whose calls it makes one at a time in spite of `concurrency`, and how well making
        # them together has gone (`graph/concurrent_calls.py`).
        self.serial: set[Node] = set()
        self.good_rounds = Counter[Node]()
        # For each source among `Shortcuts.lenders`, whether its samples are worth leaving in it.
        self.lends: dict[Node, bool] = {}
        self.guards = CallGuards(graph)

    def open_stores(self) -> None:
        """Without this call, caches keep nothing. Processes forked after it share them."""
        self.stores = {node: store for node in self._graph.nodes if (store := node.new_store())}

    @cached_property
    def rngs(self) -> GlobalRngs:
        return GlobalRngs([code for node in self._graph.nodes for code in node.user_code])


class EpochContext:
    """The constants of one epoch, such as each node's size and key, worked out when first asked."""

    def __init__(
        self, graph: Graph, settings: Settings, number: int, shortcuts: Shortcuts | None = None
    ) -> None:
        self.graph = graph
        self.settings = settings
        self.number = number
        self.shortcuts = shortcuts or Shortcuts()
        self._sizes: dict[Node, int | None] = {}
        self._keys: dict[Node, int] = {}
        self._tables: dict[tuple[Any, ...], Any] = {}

    def size(self, node: Node) -> int | None:
        if node not in self._sizes:
            self._sizes[node] = node.size(self)
        return self._sizes[node]

    def length(self, node: Node) -> int:
        """The size of a node with random access, which is always known."""
        size = self.size(node)
        assert size is not None
        return size

    def key(self, node: Node) -> int:
        """The key of this node's draws in this epoch."""
        if node not in self._keys:
            rank = self.settings.rank if node.sharded else 0
            name = self.graph.key_names[node]
            self._keys[node] = name_key(self.settings.seed, self.number, rank, name)
        return self._keys[node]

    def table(self, make: Callable[..., T], *arguments: Hashable) -> T:
        """A constant of a node's own, which `make(epoch, *arguments)` makes once an epoch."""
        if (key := (make, arguments)) not in self._tables:
            self._tables[key] = make(self, *arguments)
        table: T = self._tables[key]
        return table

    def is_read_by_all_ranks(self, node: Node) -> bool:
        """Whether several ranks read these elements, and so must leave out the same bad ones."""
        return self.settings.world_size > 1 and not node.sharded


def plain_epoch(node: Node) -> EpochContext:
    """For a pipe that is measured or read without a loader: epoch 0 under seed 0, on one rank."""
    return EpochContext(Graph(node), Settings(), 0)


class TooLarge(Exception):
    """An operation's results have passed the task's `byte_limit`. Read fewer elements at once."""


_count_read: ContextVar[Callable[[int], None] | None] = ContextVar("count_read", default=None)


def count_read(size: int) -> None:
    """A whole file has been read, in any thread. Within `weighing_reads` it may raise TooLarge."""
    if count := _count_read.get():
        count(size)


class TaskContext:
    """The scratch space of one task."""

    def __init__(self, epoch: EpochContext, runtime: Runtime, resources: TaskResources) -> None:
        self.epoch = epoch
        self.runtime = runtime
        self.resources = resources
        self.on_error = epoch.settings.on_error
        # The bad samples that were skipped or replaced.
        self.tolerated: list[Failure] = []
        # One that has killed or stalled workers and ends the stream. No more calls are made.
        self.last_failure: Failure | None = None
        # What retries the samples of a batch that a map fails on (`plan/batch_retry.py`).
        self.mend: Callable[..., Rows] | None = None
        self.was_asked_for_epoch = False
        # True while a later batch is announced. The user's code must not run then: its draws,
        # errors and crashes belong to that batch.
        self.is_early = False
        # For each `Fork` node, the last request and its result, which the other branches reuse.
        self.forked: dict[Node, tuple[object, Rows]] = {}
        # While a batch is being read, its key: the global generators are seeded once for it.
        self.batch_key: int | None = None
        # The node whose results are sent to the client unchanged. Its arrays are allocated in the
        # task's shared-memory slot, which saves a copy.
        self.outgoing: Node | None = None
        # The source that gives its own objects to this task, which protects them itself.
        self.lender: Node | None = None
        # The most bytes that any one operation may produce, and how many each has produced so far.
        self.byte_limit = math.inf
        self.result_bytes: dict[Node, int] = {}
        # For errors: the origins of the elements that `read_files` has filled, and their paths.
        self.files_read: list[tuple[Any, list[str | None]]] = []

    def at_epoch(self, number: int) -> "TaskContext":
        other, epoch = copy.copy(self), self.epoch
        other.epoch = EpochContext(epoch.graph, epoch.settings, number, epoch.shortcuts)
        return other

    def for_strand(self) -> "TaskContext":
        """For a step or position that is under way together with others."""
        other = copy.copy(self)
        other.tolerated, other.forked = [], {}
        return other

    def before_its_turn(self) -> "TaskContext":
        """For announcing a later batch."""
        other = self.for_strand()
        other.is_early = True
        return other

    @property
    def most_outages(self) -> float:
        """After more the loader stops, and each later call would wait out its own retries."""
        most = 0 if self.on_error == "raise" else self.epoch.settings.max_errors
        return most if isinstance(most, int) else math.inf

    def writer_for(self, node: Node) -> SlotWriter | None:
        return self.resources.writer if node is self.outgoing else None

    def count_bytes(self, node: Node, size: int) -> None:
        self.result_bytes[node] = total = self.result_bytes.get(node, 0) + size
        if total > self.byte_limit:
            raise TooLarge

    def weighing_reads(self, node: Node, read: Callable[[], T]) -> T:
        """`read`, which is stopped once its files pass the limit, and not only at its end."""
        room = self.byte_limit - self.result_bytes.get(node, 0)

        def count(size: int) -> None:
            nonlocal room
            room -= size
            if room < 0:
                raise TooLarge

        token = _count_read.set(count)
        try:
            return read()
        finally:
            _count_read.reset(token)

    @contextlib.contextmanager
    def seeding(self, batch_key: int | None) -> Iterator[None]:
        """Seed the global generators once for this batch, or with None for each element."""
        outer, self.batch_key = self.batch_key, batch_key
        try:
            yield
        finally:
            self.batch_key = outer
