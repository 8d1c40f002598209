"""A trainer's stock collator, which knows nothing of `pack`, made safe for its rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from feedline.batchify.packed import Packed
from feedline.errors import BatchError

PACKED_FIELDS = frozenset({"segment_ids", "positions"})


class PackedOrOther:
    """Gives `other` all but packed rows. Those go to `Packed`, if that does the same job.

    The rows decide and not the pipe, since a map may rename fields or files may hold such rows.
    """

    def __init__(self, other: Callable[[Any], Any], is_replaceable: bool) -> None:
        self.__name__ = getattr(other, "__name__", type(other).__name__)
        self._other, self._is_replaceable, self._packed = other, is_replaceable, Packed()

    def __call__(self, rows: Sequence[Any]) -> Any:
        if not isinstance(rows[0], Mapping) or not rows[0].keys() >= PACKED_FIELDS:
            return self._other(rows)
        if not self._is_replaceable:
            raise BatchError(
                f"{self.__name__} would let the documents of a packed row attend to each other. "
                "Leave data_collator out, which gives batchify.Packed(); or, if they should, drop "
                "segment_ids and positions with a map."
            )
        return self._packed(rows)
