"""Taking frames apart and building them again, with their labels and dtypes.

A record is a row's layout, label and cells. It costs far less to send than a one-row frame.
"""

import pickle
from collections.abc import Iterator, Sequence
from itertools import groupby, repeat
from operator import itemgetter
from typing import Any

from feedline.frames.rows import cells, checked_frame, pandas

Record = tuple[bytes, Any, tuple[Any, ...]]


def records(frame: Any) -> Iterator[Record]:
    index = checked_frame(frame).index
    label_dtypes = list(index.dtypes) if index.nlevels > 1 else [index.dtype]
    layout = pickle.dumps((frame.columns, list(frame.dtypes), label_dtypes, list(index.names)))
    return zip(repeat(layout), index, cells(frame))


def frame_of(records: Sequence[Record]) -> Any:
    parts = [_part(layout, list(run)) for layout, run in groupby(records, itemgetter(0))]
    return parts[0] if len(parts) == 1 else joined(parts)


def joined(frames: Sequence[Any]) -> Any:
    return pandas().concat(map(checked_frame, frames))


def _part(layout: bytes, records: Sequence[Record]) -> Any:
    pd = pandas()
    columns, dtypes, label_dtypes, label_names = pickle.loads(layout)
    _, labels, rows = zip(*records, strict=True)
    fields = enumerate(zip(zip(*rows, strict=True), dtypes, strict=True))
    series = {number: pd.Series(list(field), dtype=dtype) for number, (field, dtype) in fields}
    frame = pd.DataFrame(series, index=range(len(rows)))
    frame.columns = columns
    if len(label_names) > 1:
        levels = map(pd.Index, map(list, zip(*labels, strict=True)), label_dtypes)
        frame.index = pd.MultiIndex.from_arrays(list(levels), names=label_names)
    else:
        frame.index = pd.Index(
            list(labels), label_dtypes[0], name=label_names[0], tupleize_cols=False
        )
    return frame
