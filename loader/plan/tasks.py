"""What the client tells workers about a request, and what they send back."""

import json
from collections.abc import Iterator
from itertools import repeat
from typing import Any, NamedTuple

import msgpack

from feedline.columns.kinds import unstack
from feedline.graph.contexts import Remix, Settings
from feedline.graph.failure import Failure
from feedline.graph.random_keys import Indices


class TaskSpec(NamedTuple):
    """What a lane's positions stand for. The coordinator passes it on as bytes.

    A lane counts its positions from 0, through all of its requests. This request begins at the
    lane's position `base`, which stands for position `first` of the stage's input.
    """

    epoch: int
    pass_key: int
    first: int
    base: int = 0
    settings: bytes = b""

    def to_bytes(self) -> bytes:
        return bytes(msgpack.packb(self))

    @classmethod
    def from_bytes(cls, data: bytes) -> "TaskSpec":
        return cls(*msgpack.unpackb(data))


def encode_settings(settings: Settings) -> bytes:
    # As JSON, since a seed may be too large for msgpack.
    return json.dumps(settings).encode()


def decode_settings(data: bytes) -> Settings:
    settings = Settings(*json.loads(data))
    return settings._replace(remixes=tuple(map(Remix._make, settings.remixes)))


class StageInputs(NamedTuple):
    """The data that comes with a request to a stage before the split, if any does."""

    # Packed rows, or for a stage that reads by index, chosen positions.
    source: Any
    # For each input, the ordinals of the outputs that are wanted. None for all.
    ordinals: list[list[int]] | None = None


class StepInput(NamedTuple):
    """What a request to the last stage brings for one step, unless positions alone say it."""

    pass_key: int
    first: int
    shard: int | None
    # The rank's share as packed rows, or None to read it by index; and how many of it are filler.
    rows: Any
    padding: int


class Step(NamedTuple):
    """What one rank gets in one step. `value` may be a `Failure`, or `LEFT_OUT`."""

    value: Any
    indices: Indices
    padding: int
    tolerated: tuple[Failure, ...]
    # Those of its rows, from `packed_origins`. None if they are the indices.
    origins: Any = None


class StackedSteps(NamedTuple):
    """Steps whose arrays lie together: each column, and `indices`, has one entry a step."""

    columns: Any
    indices: Indices
    origins: Any = None

    def unstacked(self) -> Iterator[Step]:
        origins = repeat(None) if self.origins is None else self.origins
        fields = zip(unstack(self.columns), self.indices, repeat(0), repeat(()), origins)
        return map(tuple.__new__, repeat(Step), fields)


class LEFT_OUT:
    """Stands for an element that was skipped. It is a class so that `is` holds after unpickling."""


class Outcome(NamedTuple):
    """The outputs of a task, and the point at which it stopped."""

    outputs: Any
    position: int
    skip: int = 0
