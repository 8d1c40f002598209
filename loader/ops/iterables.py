"""Sources without random access: users' iterables, and functions that return one."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from feedline.errors import ArgumentError
from feedline.graph.node import Expansion, Node, OpKind
from feedline.graph.origin_codes import Origins
from feedline.graph.origins import OriginCodes
from feedline.graph.random_keys import Indices, derive
from feedline.graph.user_context import current_epoch
from feedline.ops import hub_streams

# Users add the epoch to a seed, which NumPy's legacy generator wants below 2**32.
_PASS_NUMBERS = 1 << 30


class IterableSource(Expansion):
    """One worker iterates over it, a part at a time.

    It is one long task, which is opened again for each epoch, rank, retry and resume.
    """

    name = "source"
    kind = OpKind.SOURCE
    gives_origins, may_lose_origins = True, False
    index_limit = 1 << 48
    # A node that gives the same elements from all workers, if there is one.
    by_shard: Node | None = None

    def __init__(self, data: Any) -> None:
        super().__init__()
        if isinstance(data, Iterator):
            raise ArgumentError(
                f"source: a {type(data).__name__} can be read only once, but each epoch, retry and "
                "resume reads the source again. Pass the function that makes it: "
                "feedline.source(lambda: ...)."
            )
        if isinstance(data, set | frozenset):
            raise ArgumentError("source: a set's order differs between processes. Pass sorted(it).")
        self.user_code = (data,)
        self.varies = _follows_epoch(data)

    def expand(self, value: int | None) -> Iterable[Any]:
        """`value` is the pass key."""
        data = self.user_code[0]
        is_iterable = hasattr(type(data), "__iter__") and not isinstance(data, type)
        opened: Iterable[Any] = data if is_iterable else data()
        if not (epoch := current_epoch()) or epoch.settings.as_written:
            return opened
        stream = hub_streams.stream_of(opened)
        if stream is not None and epoch.settings.world_size > 1:
            hub_streams.refuse_split_by_node("source", stream)
        if not _follows_epoch(opened):
            return opened
        number = derive(value, epoch.number) % _PASS_NUMBERS if value else epoch.number
        return _at_epoch(opened, number)

    def origins_of(
        self, codes: OriginCodes, inputs: Origins, rows: Indices, ordinals: Sequence[int]
    ) -> Origins:
        return codes.of_source(self, np.array(ordinals, np.int64))


def _follows_epoch(data: Any) -> bool:
    if (stream := hub_streams.stream_of(data)) is not None:
        return hub_streams.may_reshuffle(stream)
    return callable(getattr(type(data), "set_epoch", None))


def _at_epoch(data: Any, number: int) -> Iterable[Any]:
    """A copy, since several passes may be open at once."""
    if hub_streams.stream_of(data) is not None:
        other: Any = hub_streams.at_epoch(data, number)
    else:
        other = copy.copy(data)
        other.set_epoch(number)
    return other  # type: ignore[no-any-return]
