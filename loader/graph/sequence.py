"""Operations that run in one place, in order, and how all of them resume."""

from collections.abc import Callable, Generator, Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import numpy as np

from feedline.graph.node import Node, OpKind
from feedline.graph.origin_codes import OriginCode, as_origins
from feedline.graph.progress import Progress
from feedline.graph.random_keys import Keys
from feedline.graph.reader import (
    Entry,
    Item,
    Pending,
    Reader,
    ReaderFactory,
    Remaking,
    as_rows,
    ignore,
)
from feedline.graph.rows import Rows
from feedline.graph.snapshot import (
    Address,
    AssembledAddress,
    EndSnapshot,
    ForwardedAddress,
    InputSnapshot,
    SequenceSnapshot,
    Snapshot,
    StageAddress,
)

_KEY_MASK = (1 << 64) - 1
_address_of = itemgetter(Item._fields.index("address"))


class Assembly(NamedTuple):
    """An output that stands for `state.assembled(members, detail)`, and is made when it is taken.

    The split takes many at once, through `SequenceOp.assemble_rows`, and needs no addresses.
    """

    members: Sequence[Entry]
    detail: int = 0


class InRuns:
    """`run = yield InRuns(reader)` takes in the elements that are ready, or None at the end."""

    def __init__(self, reader: Reader) -> None:
        self.poll = reader.poll_run


class Input(Protocol):
    """What a stream yields to take something in: a `Reader`, or a view of one."""

    def poll(self) -> Any: ...


class Asking:
    """An `Input` that answers with a function."""

    def __init__(self, poll: Callable[[], Any]) -> None:
        self.poll = poll


# What `SequenceOp.stream` returns. It is sent an `Item`, a `Run` or None.
Stream = Generator[Item | Assembly | Input, Any, None]


def _addresses(entries: Iterable[Entry]) -> list[Address]:
    return [
        tuple.__new__(StageAddress, address) if type(address) is tuple else address
        for address in map(_address_of, entries)
    ]


class SequenceOp(Node):
    """An operation that is written as a generator over its inputs."""

    kind = OpKind.SEQUENCE

    def __init__(self, *inputs: Node) -> None:
        super().__init__(*inputs)
        self.random_access = False

    def stream(self, state: "SequenceState") -> Stream:
        """`yield item` puts an element out. `item = yield reader` takes one in, or None at the end.

        A resume calls it anew, so whenever it puts an element out, `state` must hold all that it
        needs to go on: numbers in `state.counters`, and elements through `state.holds`.

        Its outputs are either all items or all `Assembly`.
        """
        raise NotImplementedError(f"{self.name} needs random access")

    def assemble(self, members: Sequence[Any], detail: int) -> tuple[Any, OriginCode]:
        """The value and origin of an element from `state.assembled`. A resume calls it again.

        The members are items, or entries if the operation took them from runs.
        """
        raise NotImplementedError(f"{self.name} only passes elements on")

    def assemble_rows(self, keys: Keys, assemblies: Sequence[Assembly]) -> Rows:
        """What `assemble` makes of each, for an operation that has a quicker way to make many."""
        made = [self.assemble(members, detail) for members, detail in assemblies]
        return Rows(keys, as_origins([origin for _, origin in made]), [value for value, _ in made])

    def reads(self, number: int) -> Node:
        """The node behind `state.input(number)`."""
        return self.inputs[number]

    def first_pass_keys(self, pass_key: int) -> dict[int, int]:
        """The inputs to open at once, so that workers can begin on them.

        It maps each one's number to the key of its first pass, with the first to be needed first.
        """
        return dict.fromkeys(range(len(self.inputs)), pass_key)

    def open(self, readers: ReaderFactory, pass_key: int, snapshot: Snapshot | None) -> Reader:
        return SequenceState(self, readers, pass_key, snapshot)


class IndexOp(SequenceOp):
    """Chooses and orders elements without looking at them.

    It has two forms: `read` while its inputs have random access, and otherwise `stream`.
    """

    keeps_random_access = True

    def __init__(self, *inputs: Node) -> None:
        super().__init__(*inputs)
        self.random_access = all(node.random_access for node in inputs)
        self.kind = OpKind.INDEX if self.random_access else OpKind.SEQUENCE


class SequenceState(Reader):
    """One pass of a sequence operation. It drives the generator, and keeps what a resume needs."""

    def __init__(
        self, node: SequenceOp, readers: ReaderFactory, pass_key: int, snapshot: Snapshot | None
    ) -> None:
        self.readers = readers
        self.pass_key = pass_key
        self._node = node
        self._number = readers.epoch.graph.saved_numbers[node]
        self._has_ended = isinstance(snapshot, EndSnapshot)
        if not isinstance(snapshot, SequenceSnapshot):
            passes = {} if self._has_ended else node.first_pass_keys(pass_key)
            inputs = [InputSnapshot(number, key, None) for number, key in passes.items()]
            snapshot = SequenceSnapshot(0, {}, inputs, ())
        # The outputs so far, and whatever other numbers the operation needs.
        self.count = snapshot.outputs
        self.counters = dict(snapshot.counters)
        self._saved_addresses = snapshot.held
        self._remaking: Remaking | None = None
        self._list_held: Callable[[], Iterable[Entry]] = tuple
        # That of the operation itself, if it is a named mix, and that of its closed inputs.
        self.own_progress: tuple[Progress, ...] = ()
        self._closed_progress: tuple[Progress, ...] = ()
        self._follows_mix = not readers.epoch.graph.counted.isdisjoint(node.inputs)
        self._inputs = {
            number: (key, readers.open(node.reads(number), key, saved))
            for number, key, saved in snapshot.inputs
        }
        self._stream = node.stream(self)
        self._awaited: Input | None = None

    def input(self, number: int = 0, pass_key: int | None = None) -> Reader:
        """The reader of an input. Asking for another pass key begins a new pass over it."""
        pass_key = self.pass_key if pass_key is None else pass_key
        if number in self._inputs and self._inputs[number][0] != pass_key:
            self.close_input(number)
        if number not in self._inputs:
            self._inputs[number] = pass_key, self.readers.open(self._node.reads(number), pass_key)
        return self._inputs[number][1]

    def close_input(self, number: int) -> None:
        _, reader = self._inputs.pop(number)
        if self._follows_mix:
            self._closed_progress += reader.progress()
        reader.close()

    def restore(self) -> Input:
        """`held = yield state.restore()` gives what the operation held at the snapshot, made again.

        The list is empty at the start of a pass.
        """
        return Asking(self._poll_restored)

    def _poll_restored(self) -> list[Item] | Pending:
        if not self._saved_addresses:
            return []
        self._remaking = self._remaking or self.readers.recompute(self._saved_addresses)
        try:
            with self.readers.left_out.diverted(ignore):
                return next(self._remaking)
        except StopIteration as end:
            self._saved_addresses, self._remaking = (), None
            return end.value  # type: ignore[no-any-return]

    def holds(self, list_items: Callable[[], Iterable[Entry]]) -> None:
        """Say how to list the elements that the operation needs in order to go on."""
        self._list_held = list_items

    def forwarded(self, item: Entry) -> Item:
        """The next output: this element, with a key of its own for later draws."""
        member = item[3]
        if type(member) is tuple:
            member = tuple.__new__(StageAddress, member)
        elif type(member) is ForwardedAddress:  # or an address would grow with each operation
            member = member.member
        key = (self.pass_key + self.count) & _KEY_MASK
        # `tuple.__new__` skips the named tuple's constructor, which takes twice as long.
        address = tuple.__new__(ForwardedAddress, (self._number, key, member))
        return tuple.__new__(Item, (item[0], key, item[2], address))

    def assembled(self, members: Sequence[Entry], detail: int = 0) -> Item:
        """The next output: what the operation's `assemble` makes of these.

        `detail` is saved and passed to `assemble`, such as an offset into the first member. It must
        not be negative.
        """
        value, origin = self._node.assemble(members, detail)
        key = (self.pass_key + self.count) & _KEY_MASK
        fields = self._number, key, detail, tuple(_addresses(members))
        return tuple.__new__(Item, (value, key, origin, tuple.__new__(AssembledAddress, fields)))

    def poll(self) -> Item | Pending | None:
        if type(found := self._next_output()) is Assembly:
            found = self.assembled(*found)
        if type(found) is Item:
            self.count += 1
        return found  # type: ignore[no-any-return]

    def poll_rows(self, most: int) -> Rows | Pending | None:
        outputs: list[Any] = []
        while len(outputs) < most and (found := self._next_output()):
            if type(found) is Pending:
                break
            outputs.append(found)
            self.count += 1
        if not outputs:
            return found  # type: ignore[no-any-return]
        if type(outputs[0]) is Item:
            return as_rows(outputs)
        end = self.pass_key + self.count
        keys = [key & _KEY_MASK for key in range(end - len(outputs), end)]
        return self._node.assemble_rows(np.array(keys, np.uint64), outputs)

    def _next_output(self) -> Any:
        """An `Item` or an `Assembly`, `Pending`, or None at the end."""
        if self._has_ended:
            return None
        found: Any = self._awaited
        while True:
            arrival: Any = found and found.poll()
            if type(arrival) is Pending:
                self._awaited = found
                return arrival
            try:
                found = self._stream.send(arrival)
            except StopIteration:
                self.close()
                return None
            if type(found) is Item or type(found) is Assembly:
                self._awaited = None
                return found

    def progress(self) -> tuple[Progress, ...]:
        progress = self.own_progress + self._closed_progress
        if self._follows_mix:
            for _, reader in self._inputs.values():
                progress += reader.progress()
        return progress

    def mark(self) -> int | None:
        marks = [reader.mark() for _, reader in self._inputs.values()]
        return None if None in marks else sum(filter(None, marks))

    def snapshot(self) -> Snapshot:
        if self._has_ended:
            return EndSnapshot()
        held: Sequence[Address] = self._saved_addresses or _addresses(self._list_held())
        inputs = [
            InputSnapshot(number, key, reader.snapshot())
            for number, (key, reader) in sorted(self._inputs.items())
        ]
        return SequenceSnapshot(self.count, self.counters.copy(), inputs, held)

    def close(self) -> None:
        self._has_ended = True
        while self._inputs:
            self.close_input(next(iter(self._inputs)))
        self._stream.close()
        if self._remaking:
            self._remaking.close()
        self._list_held = tuple
