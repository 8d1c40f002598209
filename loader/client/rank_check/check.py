"""Refusing a stream that isn't the same on every rank and each time that it is read.

Each rank takes its share of one stream, so ranks with different streams lose and repeat samples.
At its first batch a rank leaves a claim on a board, and compares it with its two neighbours'.
There is no collective, since only some ranks may read a loader. For the same reason loaders are
paired by the lines that made them, and not by their count.

A claim describes the stream. Feedline's own operations and data must have equal descriptions. The
user's objects may hold a rank, a device or a time that changes no sample, so where they differ,
their first elements decide.
"""

import contextlib
import json
import os
import sys
import time
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import product, zip_longest
from types import FrameType
from typing import Any, TypedDict

from feedline.client.rank_check.boards import board_for
from feedline.client.rank_check.first_elements import RANK_VARIABLES, Reading, Readings, differ
from feedline.errors import ArgumentError, FeedlineError
from feedline.fingerprint.digests import difference, digest
from feedline.fingerprint.of_pipes import PortableDescriber
from feedline.graph.graph import Graph
from feedline.graph.node import Node, OneToOne
from feedline.ops.iterables import IterableSource
from feedline.plan.plan import Plan
from feedline.workers.own_code import is_library

_KNOWN_PACKAGES = frozenset({"feedline", "numpy", "pyarrow", *sys.stdlib_module_names})
_RANK_CALLS = ("get_rank", ".get_rank", "process_index", ".process_index")


class Operation(TypedDict):
    """One operation in a claim."""

    label: str
    is_source: bool
    order: dict[str, str]
    description: Any
    # Whether another description means other elements.
    is_exact: bool
    # Unless this is equal too, only the elements can tell.
    circumstances: str
    collections: str
    # The digests of its first elements: None until they are read, and empty if they can't be.
    first: list[str] | None


class Claim(TypedDict):
    """JSON data, which holds no string of the user's."""

    seed: int
    operations: list[Operation]


def deciding_nodes(plan: Plan) -> list[Node]:
    """The operations that decide which samples a step has, and that all ranks run alike."""
    return [
        node
        for node in Graph(plan.batch or plan.samples).nodes
        if node.is_in_state
        and not isinstance(node, OneToOne)
        and not any(source.sharded for source in node.inputs)
    ]


def claim_of(plan: Plan) -> Claim:
    operations = [_operation(node, plan) for node in deciding_nodes(plan)]
    return Claim(seed=plan.settings.seed, operations=operations)


def _operation(node: Node, plan: Plan) -> Operation:
    describer = PortableDescriber(plan.graph)
    description = describer.operation(node)
    asks_rank = describer.reads(_RANK_CALLS) or describer.reads_environment(RANK_VARIABLES)
    circumstances = sorted(describer.folders), asks_rank and plan.settings.rank, description.digest
    length = node.index_limit if node.random_access and not node.inputs else None
    return Operation(
        label=plan.graph.operations[node].label,
        is_source=not node.inputs,
        order={} if length is None else {"the length": f"{length:,}"},
        description=description,
        is_exact=not node.user_code or describer.packages <= _KNOWN_PACKAGES,
        circumstances=digest(repr(circumstances)) if node.user_code else "",
        collections=digest(repr(describer.collections)),
        first=None,
    )


def are_unrelated(ours: Claim, theirs: Claim) -> bool:
    """Whether they have neither their operations nor their data in common."""

    def labels(claim: Claim) -> list[str]:
        return [each["label"] for each in claim["operations"]]

    def data(claim: Claim) -> list[Any]:
        sources = [each for each in claim["operations"] if each["is_source"]]
        return [(each["label"], each["order"], each["collections"]) for each in sources]

    return labels(ours) != labels(theirs) and data(ours) != data(theirs)


def doubted(ours: Claim, theirs: Claim) -> list[int]:
    """The operations that only their first elements can clear, where either claim lacks those."""
    pairs = enumerate(zip(ours["operations"], theirs["operations"], strict=False))
    return [
        number
        for number, (here, there) in pairs
        if (here["circumstances"] != there["circumstances"] or here["first"] or there["first"])
        and (here["first"] is None or there["first"] is None)
    ]


def disagreement(ours: Claim, theirs: Claim, our_rank: int, their_rank: int) -> str | None:
    """The first difference that is certain."""
    if our_rank < their_rank:  # so that both ranks say the same
        return disagreement(theirs, ours, their_rank, our_rank)
    places = f"on rank {their_rank}", f"on rank {our_rank}"
    if ours["seed"] != theirs["seed"]:
        return f"rank {our_rank} has seed {ours['seed']} and rank {their_rank} has {theirs['seed']}"
    pairs: Any = zip_longest(theirs["operations"], ours["operations"])
    for there, here in pairs:
        labels = [each["label"] if each else "nothing" for each in (there, here)]
        if labels[0] != labels[1]:
            return f"the pipe has {labels[0]} {places[0]}, where it has {labels[1]} {places[1]}"
        if found := next(_differences(there, here, places), None):
            return f"in {labels[0]}, {found}"
    return None


def _differences(there: Operation, here: Operation, places: tuple[str, str]) -> Iterator[str]:
    def named(theirs: Any, ours: Any) -> str:
        text = difference(theirs, ours, *places)
        return text if text.endswith(places[1]) else f"{text} {places[0]} and {places[1]}"

    if there["order"] != here["order"]:
        yield named(there["order"], here["order"])
    is_same = there["description"] == here["description"]
    part = "" if is_same else named(there["description"], here["description"])
    if part and there["is_exact"] and here["is_exact"]:
        yield part
    if there["first"] is None or here["first"] is None:
        return
    if differ(there["first"], here["first"]):
        yield f"the elements {places[0]} are not those {places[1]}{part and f' ({part})'}"
    if not (there["first"] and here["first"]) and there["collections"] != here["collections"]:
        yield f"the lists or arrays {places[0]} are not those {places[1]}"


# The first batch waits this long for the other ranks, and for first elements. What takes longer is
# judged at a later batch.
_PATIENCE_SECONDS, _POLL_SECONDS = 3, 0.01
# One rank loses nothing before a resume, so a source that is slow to open holds it up less.
_PATIENCE_ALONE_SECONDS = 1
# A rank that comes even later still finds this one's claim.
_GIVE_UP_SECONDS = 600
# Each note repeats the earlier claims, and a fault would have shown in those.
_MOST_CLAIMS = 32
_REMEDY = (
    "The loader splits each step among the ranks itself, so this would lose samples. Give all "
    "ranks the same seed and data, with no split of your own; or pass world_size=1 if the data is "
    "split already."
)

# By the place that made them, the checks whose loaders haven't been read.
_unread: dict[str, "weakref.WeakSet[RankCheck]"] = defaultdict(weakref.WeakSet)
# By key on the board, this process's claims.
_claims: dict[str, list[Claim]] = defaultdict(list)
# The keys for which a rank was waited for in vain.
_lonely: set[str] = set()
# The iterables that have given the same twice.
_steady: "weakref.WeakSet[Node]" = weakref.WeakSet()


def _calling_lines() -> str:
    """The user's lines that led here, in terms that are the same on every host."""
    lines = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if not is_library(frame.f_globals.get("__name__")):
            code = frame.f_code
            lines.append((os.path.basename(code.co_filename), code.co_name, frame.f_lineno))
        frame = frame.f_back
    return digest(repr(lines))


class RankCheck:
    """One loader's check. It is made with the loader, and `plan` mustn't keep that alive."""

    def __init__(self, plan: Callable[[], Plan]) -> None:
        self.plan = plan
        self.place = _calling_lines()
        self._comparison: _Comparison | None = None
        self._ranks: tuple[int, int] | None = None
        _unread[self.place].add(self)

    def begin(self, group: Any) -> None:
        """Before an epoch. Raises if the stream is refused."""
        plan = self.plan()
        ranks = plan.settings.rank, plan.settings.world_size
        if ranks == self._ranks:
            return self.poll()
        self.close()
        self._comparison, self._ranks = _Comparison(plan, group, self.place), ranks
        is_alone = plan.settings.world_size == 1
        return self._comparison.go_on(_PATIENCE_ALONE_SECONDS if is_alone else _PATIENCE_SECONDS)

    def poll(self) -> None:
        """Judge what has come since."""
        if self._comparison:
            self._comparison.go_on(0)

    def close(self) -> None:
        _unread[self.place].discard(self)
        if self._comparison:
            self._comparison.drop_readings()


class _Comparison:
    def __init__(self, plan: Plan, group: Any, place: str) -> None:
        self._rank, self._world_size = plan.settings.rank, plan.settings.world_size
        self._place, self._began = place, time.monotonic()
        self._refusal: str | None = None
        self._readings: Readings | None = None
        self._nodes = deciding_nodes(plan)
        self._neighbours: set[int] = set()
        has_others = self._world_size > 1
        self._board = board_for(self._rank, self._world_size, group) if has_others else None
        if self._board and len(claims := _claims[self._key(self._rank)]) < _MOST_CLAIMS:
            self._claim, self._number = claim_of(plan), len(claims)
            claims.append(self._claim)
            self._neighbours = {self._rank - 1, self._rank + 1} & set(range(self._world_size))
            self._publish()
        else:
            self._board = None
        self._read(
            number
            for number, node in enumerate(self._nodes)
            if (isinstance(node, IterableSource) and (has_others or node not in _steady))
            # Ranks that run one after another can't ask each other for elements.
            or (self._board and not self._board.is_live and node.user_code)
        )

    def go_on(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._refusal and (self._readings or self._neighbours):
            if self._readings and (found := self._readings.result(deadline)) is not None:
                self._note(found)
            if not self._refusal and self._compare_all():
                deadline = time.monotonic() + _PATIENCE_SECONDS
            if time.monotonic() >= deadline or not (self._readings or self._is_awaited()):
                break
            time.sleep(_POLL_SECONDS)
        if self._refusal:
            self.drop_readings()
            raise ArgumentError(f"Loader: {self._refusal}")
        if seconds and self._neighbours:
            _lonely.add(self._key(self._rank))
        if time.monotonic() - self._began > _GIVE_UP_SECONDS:
            self._neighbours.clear()
            self.drop_readings()

    def _is_awaited(self) -> bool:
        is_live = bool(self._neighbours and self._board and self._board.is_live)
        return is_live and self._key(self._rank) not in _lonely

    def _key(self, rank: int) -> str:
        assert self._board
        return f"{self._board.scope}/{self._place}/{rank} of {self._world_size}"

    def _publish(self) -> None:
        assert self._board
        note = len(_unread[self._place]), _claims[key := self._key(self._rank)]
        try:
            self._board.put(key, zlib.compress(json.dumps(note).encode()))
        except (OSError, RuntimeError):
            self._neighbours.clear()

    def _read(self, numbers: Iterable[int]) -> bool:
        if self._readings or not (nodes := {number: self._nodes[number] for number in numbers}):
            return False
        other_rank = (self._rank + 1) % self._world_size if self._world_size > 1 else None
        try:
            self._readings = Readings(nodes, other_rank)
        except OSError:  # there is no memory or process to spare
            self._note(dict.fromkeys(nodes, Reading([])))
            return False
        return True

    def drop_readings(self) -> None:
        readings, self._readings = self._readings, None
        if readings:
            readings.close()

    def _note(self, readings: dict[int, Reading]) -> None:
        self.drop_readings()
        for number, reading in readings.items():
            node = self._nodes[number]
            if self._board:
                self._claim["operations"][number]["first"] = reading.digests
            if isinstance(node, IterableSource):
                self._refusal = self._refusal or _fault(node, reading)
                if not reading.varies:
                    _steady.add(node)
        if self._board:
            self._publish()

    def _compare_all(self) -> bool:
        """Returns whether it has begun to read elements."""
        doubts: set[int] = set()
        for rank in sorted(self._neighbours):
            assert self._board
            try:
                notes = self._board.get(self._key(rank))
            except (OSError, RuntimeError):  # its host has ended, and so has the run
                self._neighbours.clear()
                return False
            doubts |= self._compare(rank, [json.loads(zlib.decompress(note)) for note in notes])
        unread = [n for n in sorted(doubts) if self._claim["operations"][n]["first"] is None]
        return not self._refusal and self._read(unread)

    def _compare(self, rank: int, notes: list[Any]) -> set[int]:
        """Returns the operations that are in doubt. One of the rank's processes must agree."""
        if not notes or any(len(claims) <= self._number for _, claims in notes):
            return set()
        ours, doubts, found = self._claim, set[int](), None
        for unread, claims in notes:
            theirs = claims[self._number]
            if found := disagreement(ours, theirs, self._rank, rank):
                if not self._is_another_loader(theirs, claims, unread):
                    continue
            elif unclear := doubted(ours, theirs):
                doubts.update(unclear)
                continue
            self._neighbours.discard(rank)
            return set()
        if not doubts:
            self._refusal = self._refusal or f"the ranks disagree: {found}. {_REMEDY}"
        return doubts

    def _is_another_loader(self, theirs: Claim, their_claims: list[Claim], unread: int) -> bool:
        """Whether the same lines have made several loaders, in another number or order there."""
        own, waiting = _claims[self._key(self._rank)], list(_unread[self._place])
        if are_unrelated(self._claim, theirs) or len(their_claims) == _MOST_CLAIMS:
            return True
        if unread and len(their_claims) + unread > len(own) + len(waiting):
            return True
        others = list(own)
        for check in waiting:
            with contextlib.suppress(FeedlineError, ReferenceError):
                others.append(claim_of(check.plan()))
        pairs = [*product([self._claim], their_claims), *product(others, [theirs])]
        return any(not disagreement(here, there, 1, 0) for here, there in pairs)


def _fault(node: Node, reading: Reading) -> str | None:
    if reading.varies:
        return (
            f"{node.label} gave other first elements when it was opened again. Each rank, retry "
            "and resume opens it, so samples would be lost and repeated. Make it start afresh and "
            "yield the same each time: use the pipe's shuffle, seed your own generator from "
            "feedline.context().epoch, and add times or fresh noise in a map."
        )
    if reading.follows_rank:
        return f"{node.label} reads the rank, and gives each rank other elements. {_REMEDY}"
    return None
