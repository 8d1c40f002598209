"""`FramePipe`: a pipe of data frames that is used as if it were one frame."""

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from feedline.errors import ArgumentError
from feedline.frames import rows
from feedline.frames.tracing import Replay, Traced, TracedFrame
from feedline.graph.node import Node
from feedline.ops import batch, zipping
from feedline.pipes.pipe import Pipe


class FramePipe(TracedFrame, Pipe):
    """Stands for each frame of a pipe, and records what is done to it. Its elements are rows.

    Assigning to a column changes this object, but no pipe that was made from it before.
    """

    @property
    def _node(self) -> Node:
        return self.dataframes_as_tuples()._node

    def as_datapipe(self) -> Pipe:
        """A plain pipe of the frames."""
        frames, step = self._trace
        return Pipe(frames).map(Replay(step)) if step else Pipe(frames)

    def _as_frames(self) -> Pipe:
        return self.as_datapipe()

    def raw_iterator(self) -> Iterator[Any]:
        """An iterator over the frames."""
        return iter(self.as_datapipe())

    @staticmethod
    def _regrouped(records: Pipe, frames: Pipe) -> "FramePipe":
        """These records in frames as long as the first of `frames` that has any rows."""
        sizes = frames.map(len).filter(bool).take(1).flat_map(itertools.repeat)
        sized = Pipe(zipping.Zip(records._node, sizes._node))
        windows = sized.group_by_window(operator.itemgetter(1), rows.one_frame, None, int)
        return windows.trace_as_dataframe()

    def _assign(self, indexer: str | None, key: Any, value: Any) -> None:
        if isinstance(value, Pipe) and not isinstance(value, Traced):
            raise ArgumentError("A column can't be set to a pipe. Compute it from other columns.")
        super()._assign(indexer, key, value)

    def map(  # type: ignore[override]
        self, fn: Callable[..., Any], input_col: Any = None, output_col: Any = None
    ) -> Pipe:
        """Replace each frame by the frame `fn(frame)`."""
        return self.as_datapipe().map(fn, input_col, output_col).trace_as_dataframe()

    filter = Pipe.dataframes_filter  # type: ignore[assignment]
    shuffle = Pipe.dataframes_shuffle  # type: ignore[assignment]

    def concat(self, *others: Pipe) -> Pipe:
        if not all(isinstance(other, FramePipe) for other in others):
            return super().concat(*others)
        frames = [other._as_frames() for other in others]
        return self.as_datapipe().concat(*frames).trace_as_dataframe()

    def groupby(self, group_key_fn: Callable[[Any], Any], **options: Any) -> Pipe:
        """Lists of one-row frames with equal keys."""
        return self.as_datapipe().flat_map(rows.per_row).groupby(group_key_fn, **options)

    def batch(
        self,
        batch_size: int = 10,
        drop_last: bool = False,
        last: batch.Last = "keep",
        *,
        wrapper_class: Callable[[list[Any]], Any] = list,
        balance: Callable[[Any], float] | None = None,
    ) -> Pipe:
        """Lists of rows, each with the attribute `frame`."""
        if balance is not None:
            raise ArgumentError("batch: balance needs plain rows. Use dataframes_as_tuples first.")
        records = self.as_datapipe().flat_map(rows.records)
        batches = records.batch(batch_size, drop_last, last).map(rows.frame_batch)
        return batches if wrapper_class is list else batches.map(wrapper_class)

    def collate(self, *positional: Any, **named: Any) -> NoReturn:
        raise ArgumentError("collate needs batches, not a traced pipe. Put .batch(n) before it.")
