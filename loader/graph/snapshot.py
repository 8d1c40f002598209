"""What a streamed pipe saves: where each reader stands, and how to make again what it holds.

No element's value is saved. `node` is always a number from `Graph.saved_numbers`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple


class StageAddress(NamedTuple):
    """Output number `ordinal` that a stage makes of one input: a position, or another element."""

    node: int
    pass_key: int
    input: "int | Address"
    ordinal: int


class ForwardedAddress(NamedTuple):
    """The element `member`, passed on unchanged by sequence operations such as a shuffle buffer.

    `node` is the last of those operations, and `key` the key for draws that it gave the element.
    """

    node: int
    key: int
    member: "Address"


class AssembledAddress(NamedTuple):
    """An element that `SequenceOp.assemble` makes of others, such as a batch or a packed row."""

    node: int
    key: int
    detail: int
    members: "tuple[Address, ...]"


class ReplayAddress(NamedTuple):
    """Output number `ordinal` of an operation that can only be run again from its start."""

    node: int
    pass_key: int
    ordinal: int


Address = StageAddress | ForwardedAddress | AssembledAddress | ReplayAddress


class StageSnapshot(NamedTuple):
    """A stage goes on with the input at `position`, whose first `skip` outputs are done."""

    position: int
    skip: int
    # If the stage's inputs come from another reader, the save point from which that one resumes.
    source: "SavePoint | None" = None
    # After a filter: what that reader's mark must be at `position`. See `stream/marks.py`.
    mark: int | None = None


class InputSnapshot(NamedTuple):
    """An open pass over input `number` of a sequence operation. None stands for its start."""

    number: int
    pass_key: int
    snapshot: "Snapshot | None"


class SequenceSnapshot(NamedTuple):
    """A sequence operation after so many `outputs`, with the elements that it has `held` back."""

    outputs: int
    counters: dict[str, Any]
    inputs: Sequence[InputSnapshot]
    held: Sequence[Address]


class ReplaySnapshot(NamedTuple):
    """An operation that resumes by running again and passing over so many `outputs`."""

    outputs: int


class EndSnapshot(NamedTuple):
    """A sequence operation that has ended."""


Snapshot = StageSnapshot | SequenceSnapshot | ReplaySnapshot | EndSnapshot


class SavePoint(NamedTuple):
    """A reader's snapshot, taken after it gave so many `elements`. None stands for its start."""

    elements: int = 0
    snapshot: Snapshot | None = None


def snapshot_size(snapshot: Snapshot | None) -> int:
    """How many addresses and readers it lists, which is what it costs to take."""
    if isinstance(snapshot, SequenceSnapshot):
        return 1 + len(snapshot.held) + sum([snapshot_size(i.snapshot) for i in snapshot.inputs])
    if isinstance(snapshot, StageSnapshot) and snapshot.source:
        return 1 + snapshot_size(snapshot.source.snapshot)
    return 1
