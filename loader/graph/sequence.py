"""Operations that run in one place, in order, and how all of them resume."""

from collections.abc import Callable, Generator, Iterable, Sequence
from itertools import chain, islice, repeat
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import numpy as np

from feedline import arguments
from feedline.graph.node import ENDLESS, Node, OpKind
from feedline.graph.origins import OriginCode
from feedline.graph.random_keys import Indices, Keys, position_keys
from feedline.graph.reader import Item, Pending, Reader, ReaderFactory, Remaking, Run, ignore
from feedline.graph.rows import Rows
from feedline.graph.snapshot import (
    Address,
    Addresses,
    AssembledAddress,
    EndSnapshot,
    ForwardedAddress,
    InputSnapshot,
    Progress,
    SequenceSnapshot,
    Snapshot,
    named,
    new_named,
)

_KEY_MASK = (1 << 64) - 1
_address_of = attrgetter("address")

Settle = Callable[[int, int], object]


class Planned(NamedTuple):
    """Outputs that an operation has worked out from peeked inputs, without changing its state.

    `settle(before, after)` changes the state from that after the first `before` outputs to that
    after the first `after`, which includes advancing the inputs. It is called when a snapshot needs
    that state, and at the latest when all the outputs are taken.
    """

    run: Run
    settle: Settle


class Input(Protocol):
    """What a stream yields to take something in: a `Reader`, or a view of one."""

    def poll(self) -> Any: ...


class Asking:
    """An `Input` that answers with a function: `run = yield Asking(reader.peek)`."""

    def __init__(self, poll: Callable[[], Any]) -> None:
        self.poll = poll


# What `SequenceOp.stream` returns. It is sent what the `Input` that it has yielded answers.
Stream = Generator[Item | Planned | Input, Any, None]


def reads_in_bulk(node: Node) -> bool:
    """Whether the node's reader has runs: that of a stage does, and may be followed by others."""
    if not node.runs_in_order:
        return True
    return isinstance(node, SequenceOp) and node.in_bulk and all(map(reads_in_bulk, node.inputs))


class SequenceOp(Node):
    """An operation that is written as a generator over its inputs."""

    kind = OpKind.SEQUENCE
    keeps_random_access = False
    # Whether it yields `Planned` runs, given inputs that have runs.
    in_bulk = False

    def stream(self, state: "SequenceState") -> Stream:
        """`yield item` puts an element out. `item = yield reader` takes one in, or None at the end.

        A resume calls it anew, so whenever it puts an element out, `state` must hold all that it
        needs to go on: numbers in `state.counters`, and elements through `state.holds`.

        In bulk, it takes in `Asking(reader.peek)` and puts out `Planned`.
        """
        raise NotImplementedError(f"{self.name} needs random access")

    def assemble(self, members: Sequence[Item], detail: int) -> tuple[Any, OriginCode]:
        """The value and origin of an element from `state.assembled`. A resume calls it again."""
        raise NotImplementedError(f"{self.name} only passes elements on")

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


class SequenceState(Reader):
    """One pass of a sequence operation. It drives the generator, and keeps what a resume needs."""

    def __init__(
        self, node: SequenceOp, readers: ReaderFactory, pass_key: int, snapshot: Snapshot | None
    ) -> None:
        super().__init__()
        self.in_bulk = reads_in_bulk(node)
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
        self._list_held: Callable[[], Iterable[Item] | Addresses] = tuple
        # How to settle the run that is shown, and for how many of its outputs that has been done.
        self._settle: Settle | None = None
        self._settled = 0
        # The progress of this operation, if it is a named mix, and of the inputs that it closed.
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

    def asking(self, reader: Reader) -> Input:
        """What to yield for the reader's next `Item`, or in bulk for a `Run` that it only shows."""
        return Asking(reader.peek) if self.in_bulk else reader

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

    def holds(self, list_held: Callable[[], Iterable[Item] | Addresses]) -> None:
        """Say how to list the elements that the operation needs in order to go on."""
        self._list_held = list_held

    def forwarded(self, item: Item) -> Item:
        """The next output: this element, with a key of its own for later draws."""
        value, _, origin, member = item
        key = (self.pass_key + self.count) & _KEY_MASK
        address = new_named(ForwardedAddress, (self._number, key, _unforwarded(member)))
        return new_named(Item, (value, key, origin, address))

    def assembled(self, members: Sequence[Item], detail: int = 0) -> Item:
        """The next output: what the operation's `assemble` makes of these.

        `detail` is saved and passed to `assemble`, such as an offset into the first member. It must
        be an integer from 0 to 2**64 - 1.
        """
        if not isinstance(detail, int) or not 0 <= detail <= _KEY_MASK:
            name = f"{self._node.name}: the detail of state.assembled"
            detail = arguments.integer(name, detail)
            arguments.at_most(name, detail, _KEY_MASK, "A state saves it in 64 bits.")
        value, origin = self._node.assemble(members, detail)
        key = (self.pass_key + self.count) & _KEY_MASK
        fields = self._number, key, detail, tuple(map(_address_of, members))
        return new_named(Item, (value, key, origin, new_named(AssembledAddress, fields)))

    def next_keys(self, count: int) -> Keys:
        return position_keys(np.arange(self.count, self.count + count), self.pass_key)

    def forwarded_run(self, run: Run) -> Run:
        """`forwarded`, for the next outputs."""
        number, keys, members = self._number, self.next_keys(len(run)), run.addresses

        def make(rows: Indices) -> list[Address]:
            chosen = map(_unforwarded, members.select(rows))
            return named(ForwardedAddress, repeat(number), keys[rows].tolist(), chosen)

        return Run(run.rows.with_keys(keys), Addresses.made_by(make, members.depths))

    def assembled_run(
        self, made: Rows, members: Addresses, starts: Indices, stops: Indices, details: Indices
    ) -> Run:
        """The next outputs, which have `next_keys`, and equal what `assemble` would make.

        Output `n` is made of `members[starts[n] : stops[n]]`, with `details[n]`.
        """
        number, keys = self._number, made.keys

        def make(rows: Indices) -> list[Address]:
            spans = list(map(range, starts[rows].tolist(), stops[rows].tolist()))
            flat = iter(members.select(np.fromiter(chain.from_iterable(spans), np.int64)))
            own = [tuple(islice(flat, len(span))) for span in spans]
            fields = keys[rows].tolist(), details[rows].tolist(), own
            return named(AssembledAddress, repeat(number), *fields)

        return Run(made, Addresses.made_by(make, members.depths[stops - 1]))

    def relay(self, source: Reader, until: int = ENDLESS, forwards: bool = False) -> Stream:
        """Put out the source's elements, until there have been so many outputs in all."""
        asking = self.asking(source)
        while self.count < until and (found := (yield asking)):
            if type(found) is Item:
                yield self.forwarded(found) if forwards else found
                continue
            run = found.cut(0, until - self.count)
            run = self.forwarded_run(run) if forwards else run
            yield Planned(run, lambda before, after: source.advance(after - before))

    def _next(self) -> Item | Run | Pending | None:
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
            if type(found) is Item:
                self._awaited = None
                self.count += 1
                return found
            if type(found) is Planned:
                self._awaited, self._settle, self._settled = None, found.settle, 0
                return found.run

    def _catch_up(self) -> None:
        """Bring the operation's state to that after the outputs that were taken."""
        if self._settle and (before := self._settled) < self._taken:
            self.count += self._taken - before
            self._settled = self._taken
            self._settle(before, self._taken)

    def _leave_run(self) -> None:
        self._catch_up()
        self._settle = None
        super()._leave_run()

    def progress(self) -> tuple[Progress, ...]:
        self._catch_up()
        progress = self.own_progress + self._closed_progress
        if self._follows_mix:
            for _, reader in self._inputs.values():
                progress += reader.progress()
        return progress

    def mark(self) -> int | None:
        self._catch_up()
        marks = [reader.mark() for _, reader in self._inputs.values()]
        return None if None in marks else sum(filter(None, marks))

    def snapshot(self) -> Snapshot:
        if self._has_ended:
            return EndSnapshot()
        self._catch_up()
        held = self._saved_addresses
        if not held:
            found = self._list_held()
            held = found if isinstance(found, Addresses) else [item.address for item in found]
        inputs = [
            InputSnapshot(number, key, reader.snapshot())
            for number, (key, reader) in sorted(self._inputs.items())
        ]
        return SequenceSnapshot(self.count, self.counters.copy(), inputs, held)

    def close(self) -> None:
        self._leave_run()
        self._has_ended = True
        while self._inputs:
            self.close_input(next(iter(self._inputs)))
        self._stream.close()
        if self._remaking:
            self._remaking.close()
        self._list_held = tuple


def _unforwarded(address: Address) -> Address:
    """Forwarding an element again replaces this wrapper, or its address would keep growing."""
    return address.member if type(address) is ForwardedAddress else address
