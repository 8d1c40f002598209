"""Several elements at once, as they pass from one operation to the next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from feedline.columns import kinds
from feedline.columns.kinds import unstack
from feedline.columns.values import safe_copy, weigh
from feedline.graph.failure import Failure, has_failure
from feedline.graph.origins import (
    BatchOrigin,
    Origins,
    joined_origins,
    packed_origins,
    unpacked_origins,
)
from feedline.graph.random_keys import Indices, Keys

# In place of the columns, in the packed form.
_ARE_BATCHES = "batches"


@dataclass(slots=True)
class Rows:
    """Elements, with the key and the origin of each.

    They are held in one of three forms, so that work on whole arrays isn't undone between
    operations: `listed`; `columns`, one sample's structure with a column at each leaf; or
    `batches`, where each element is a batch that is still in one of these forms itself.
    """

    keys: Keys
    origins: Origins
    listed: list[Any] | None = None
    columns: Any = None
    batches: "list[Rows] | None" = None
    # Within a stage, for each element: its input's position, and its ordinal from that input.
    positions: Indices | None = None

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def values(self) -> list[Any]:
        """The elements as a plain loop would see them, with a `Failure` for each bad one."""
        if self.listed is None:
            if self.batches is None:
                self.listed = unstack(self.columns)
            else:
                self.listed = [batch.values for batch in self.batches]
            self.columns = self.batches = None
        return self.listed

    def failures(self) -> dict[int, Failure]:
        if self.listed is None or not has_failure(self.listed):
            return {}
        return {row: value for row, value in enumerate(self.listed) if type(value) is Failure}

    def weigh(self) -> int:
        """Roughly how many bytes the elements hold."""
        if self.batches is not None:
            return sum(batch.weigh() for batch in self.batches)
        return weigh(self.columns if self.listed is None else self.listed)

    def with_values(self, values: list[Any]) -> "Rows":
        return Rows(self.keys, self.origins, values, positions=self.positions)

    def with_columns(self, columns: Any) -> "Rows":
        # A failure or a batch among single objects is found only in a list.
        if type(columns) is kinds.Objects:
            return self.with_values(columns.items)
        return Rows(self.keys, self.origins, columns=columns, positions=self.positions)

    def with_keys(self, keys: Keys) -> "Rows":
        return Rows(keys, self.origins, self.listed, self.columns, self.batches, self.positions)

    def copied(self) -> "Rows":
        """These elements, safe to change."""
        if self.columns is not None:
            return self.with_columns(kinds.copied(self.columns))
        if self.batches is not None:
            return replace(self, batches=[batch.copied() for batch in self.batches])
        return self.with_values(list(map(safe_copy, self.values)))

    def packed(self, is_sent: bool = True) -> tuple[Any, ...]:
        """A form for the codec. That is quicker to make if it isn't sent to another process."""
        origins = packed_origins(self.origins) if is_sent else self.origins
        if self.batches is not None:
            batches = [batch.packed(is_sent) for batch in self.batches]
            return self.keys, origins, batches, _ARE_BATCHES, self.positions
        if self.columns is None:
            return self.keys, origins, self.values, None, self.positions
        columns = kinds.packed(self.columns) if is_sent else self.columns
        return self.keys, origins, None, columns, self.positions

    @classmethod
    def unpacked(cls, packed: Sequence[Any]) -> "Rows":
        keys, origins, listed, columns, positions = packed
        if type(columns) is str:
            batches = list(map(cls.unpacked, listed))
            return cls(keys, unpacked_origins(origins), batches=batches, positions=positions)
        columns = kinds.unpacked(columns)
        return cls(keys, unpacked_origins(origins), listed, columns, positions=positions)

    def cut(self, start: int, stop: int) -> "Rows":
        """Consecutive elements, which share their memory with these."""
        part = slice(start, stop)
        positions = None if self.positions is None else self.positions[part]
        rows = Rows(self.keys[part], self.origins[part], positions=positions)
        if self.columns is not None:
            rows.columns = kinds.select(self.columns, part)
        elif self.batches is not None:
            rows.batches = self.batches[part]
        else:
            rows.listed = self.values[part]
        return rows

    def select(self, rows: Sequence[int] | Indices) -> "Rows":
        chosen = np.asarray(rows, np.int64)
        positions = None if self.positions is None else self.positions[chosen]
        selected = Rows(self.keys[chosen], self.origins[chosen], positions=positions)
        if self.columns is not None:
            selected.columns = kinds.select(self.columns, chosen)
        else:
            selected.listed = list(map(self.values.__getitem__, chosen.tolist()))
        return selected


def join(parts: Sequence[Rows]) -> Rows:
    """The elements of all parts, in order."""
    if len(parts) == 1:
        return parts[0]
    positions = [part.positions for part in parts if part.positions is not None]
    joined = Rows(
        np.concatenate([part.keys for part in parts]),
        joined_origins([part.origins for part in parts]),
        positions=np.concatenate(positions) if positions else None,
    )
    if all(part.batches is not None for part in parts):
        joined.batches = [batch for part in parts for batch in part.batches or ()]
    elif all(part.columns is not None for part in parts):
        return joined.with_columns(kinds.joined([part.columns for part in parts]))
    else:
        joined.listed = [value for part in parts for value in part.values]
    return joined


def as_batch(members: Rows, padding: int = 0) -> Rows:
    """One element that is the batch of these rows, or the first failure among them."""
    origin = np.fromiter([BatchOrigin(members.origins, padding)], object, 1)
    if failures := members.failures():
        return Rows(members.keys[:1], origin, [next(iter(failures.values()))])
    return Rows(members.keys[:1], origin, batches=[members])


def gather(groups: Indices, read: Callable[[int, Indices], Rows]) -> Rows:
    """Call `read(group, rows)` once for each distinct group; put the results back in order."""
    if len(groups) == 1 or groups.min() == groups.max():
        return read(int(groups[0]), np.arange(len(groups)))
    order = np.argsort(groups, kind="stable")
    names, starts = np.unique(groups[order], return_index=True)
    bounds = pairwise([*starts.tolist(), len(order)])
    parts = [read(name, order[a:b]) for name, (a, b) in zip(names.tolist(), bounds, strict=True)]
    return join(parts).select(np.argsort(order))
